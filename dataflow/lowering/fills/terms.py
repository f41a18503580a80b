"""Writes a Fill as one would write arithmetic."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from dataflow import dtypes
from dataflow.core.shapes import Shape, TensorType
from dataflow.dtypes import DType, as_dtype
from dataflow.lowering.fills.fill import Fill, HostValue, Step
from dataflow.primitives import elementwise as each
from dataflow.primitives.base import Primitive
from dataflow.primitives.boundary import Piece
from dataflow.primitives.sources import Constant
from dataflow.support.traversal import unvisited

# On floats, OpenCL lets every other function err by some units in the last place.
_CORRECTLY_ROUNDED = frozenset(
    [
        *(each.add, each.subtract, each.multiply, each.negative, each.absolute, each.copy),
        *(each.sign, each.floor, each.ceil, each.rint, each.relu, each.maximum, each.minimum),
        *(each.equal, each.not_equal, each.less, each.less_equal),
    ]
)
_CORRECTLY_ROUNDED_DOUBLES = _CORRECTLY_ROUNDED | {each.divide, each.sqrt}
# A kernel takes each as an argument, and OpenCL promises room for 128.
_MOST_SCALARS = 120


@dataclass(frozen=True, eq=False)
class Term:
    """A primitive of other terms, a scalar, or with neither the position.

    A Python number beside it is a part of the steps, so it must be the same for every variable.
    """

    dtype: DType
    primitive: Primitive | None = None
    operands: tuple[Term, ...] = ()
    scalar: np.ndarray | None = None

    def __add__(self, other: Term | float) -> Term:
        return apply(each.add, self, other)

    def __sub__(self, other: Term | float) -> Term:
        return apply(each.subtract, self, other)

    def __rsub__(self, other: float) -> Term:
        return apply(each.subtract, other, self)

    def __mul__(self, other: Term | float) -> Term:
        return apply(each.multiply, self, other)

    def __floordiv__(self, other: Term) -> Term:
        return apply(each.floor_divide, self, other)

    def __mod__(self, other: Term) -> Term:
        return apply(each.floor_modulo, self, other)


POSITION = Term(dtypes.int64)


def scalar(value: Any, dtype: DType = dtypes.int64) -> Term:
    """A number that may differ between the variables that share a kernel."""
    return Term(dtype, scalar=np.array(value, dtype.dtype).reshape(()))


def apply(primitive: Primitive, *operands: Term | float) -> Term:
    """Python's numbers take the type of the last term."""
    like = next(x.dtype for x in reversed(operands) if isinstance(x, Term))
    terms = tuple(x if isinstance(x, Term) else _literal(x, like) for x in operands)
    return Term(_result(primitive, *(x.dtype for x in terms)), primitive, terms)


@lru_cache(256)
def _literal(value: float, dtype: DType) -> Term:
    return Term(dtype, Constant(np.array(value, dtype.dtype)))


@lru_cache(256)
def _result(primitive: Primitive, *operands: DType) -> DType:
    return primitive.infer(*(TensorType(dtype, ()) for dtype in operands)).dtype


def row_major(shape: Shape) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def strided(position: Term, shape: Shape, steps: Sequence[int], start: int = 0) -> Term:
    """`start`, plus each of an element's indices times the step for its axis."""
    # Neighbouring axes that count on from each other are one.
    axes: list[tuple[int, int]] = []
    for size, step in zip(shape, steps, strict=True):
        if axes and axes[-1][1] == size * step:
            axes[-1] = axes[-1][0] * size, step
        elif size != 1:
            axes.append((size, step))
    parts = [scalar(start)] if start else []
    for axis, inner in enumerate(row_major(tuple(size for size, _ in axes))):
        size, step = axes[axis]
        if step:
            index = position if inner == 1 else position // scalar(inner)
            index = index % scalar(size) if axis else index
            parts.append(index if step == 1 else index * scalar(step))
    return sum(parts[1:], parts[0]) if parts else scalar(0)


def element_of(fill: Fill, position: Term) -> Term:
    values = [position, *(Term(as_dtype(x.dtype), scalar=x) for x in fill.scalars)]
    for primitive, operands, dtype in fill.steps:
        values.append(Term(dtype, primitive, tuple(values[x] for x in operands)))
    return values[-1]


def piece_of(fill: Fill, piece: Piece) -> Fill:
    type, steps = piece.of(fill.type), row_major(fill.type.shape)
    position = strided(POSITION, type.shape, steps, piece.start * steps[piece.axis])
    return as_fill(element_of(fill, position), type)


def part_of(value: HostValue, region: Piece | None) -> HostValue:
    if region is None:
        return value
    return piece_of(value, region) if isinstance(value, Fill) else value[region.index]


def range_of(fill: Fill, start: int, stop: int) -> Fill:
    return as_fill(element_of(fill, POSITION + scalar(start)), fill.type.with_shape([stop - start]))


def as_fill(element: Term, type: TensorType) -> Fill:
    seen, terms = {POSITION}, []
    for term in unvisited(element, seen.__contains__, lambda x: x.operands):
        seen.add(term)
        terms.append(term)
    numbers, scalars = {POSITION: 0}, []
    for term in terms:
        if term.scalar is not None:
            scalars.append(term.scalar)
            numbers[term] = len(scalars)
    # Equal steps are one, as for the sine and the cosine of one angle.
    steps: dict[Step, int] = {}
    for term in terms:
        if term.primitive is not None:
            step = Step(term.primitive, tuple(numbers[x] for x in term.operands), term.dtype)
            numbers[term] = steps.setdefault(step, 1 + len(scalars) + len(steps))
    is_portable = len(scalars) <= _MOST_SCALARS and all(map(_is_portable, terms))
    return Fill(type, tuple(scalars), _interned(tuple(steps)), is_portable)


@lru_cache(32)
def _interned(steps: tuple[Step, ...]) -> tuple[Step, ...]:
    """The Fills of one initialiser share their steps, which are then sent to a worker once."""
    return steps


def _is_portable(term: Term) -> bool:
    if not isinstance(term.primitive, each.Function) or not term.operands[0].dtype.is_floating:
        return True
    is_double = term.operands[0].dtype is dtypes.float64
    return term.primitive in (_CORRECTLY_ROUNDED_DOUBLES if is_double else _CORRECTLY_ROUNDED)
