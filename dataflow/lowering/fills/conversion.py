"""Finds the Fill that a computation amounts to.

Elementwise primitives become steps, and those that move elements change the position at which
their operand is asked for. Whatever else there is, NumPy computes whole.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np

from dataflow import dtypes
from dataflow.core.shapes import TensorType
from dataflow.dtypes import finfo
from dataflow.errors import DataflowError
from dataflow.ir.evaluator import evaluate_primitive
from dataflow.ir.nodes import Computation, Node
from dataflow.lowering.fills import portable_math
from dataflow.lowering.fills.fill import Fill, Value
from dataflow.lowering.fills.terms import (
    POSITION,
    Term,
    apply,
    as_fill,
    element_of,
    row_major,
    scalar,
    strided,
)
from dataflow.primitives import elementwise as each
from dataflow.primitives.boundary import Feed, Fetch, Read, Write
from dataflow.primitives.movement import Broadcast, Concat, Reshape, Slice, Transpose
from dataflow.primitives.sources import Iota

_Bounds: TypeAlias = tuple[Any, Any]

# Up to this many elements, computing an array costs less than describing it.
_SMALL = 1 << 12
# These keep the recursion shallow and the kernels small. A truncated normal has a quarter of each.
_MOST_DEPTH, _MOST_TERMS = 100, 600
_BY_POSITION = each.Elementwise, Broadcast, Concat, Iota, Reshape, Slice, Transpose
# Their extremes are at their operands' extremes, after rounding too.
_MONOTONIC = each.add, each.subtract, each.multiply, each.negative, each.log, each.sqrt

# After one of these, an error in the last bit can become a large one.
_STEPS = (
    *(each.floor, each.ceil, each.rint, each.floor_divide, each.floor_modulo),
    *(each.equal, each.not_equal),
)


class _TooLong(Exception):
    """Each element would take too many steps, as when many random parts are joined."""


def is_convertible(computation: Computation) -> bool:
    """Whether it gives one array, has fixed sizes, and is not too deep."""
    depths: dict[Node, int] = {}
    for node in computation.nodes:
        depths[node] = 1 + max((depths[operand] for operand in node.inputs), default=0)
        is_fixed = type(node.type) is TensorType and all(type(x) is int for x in node.type.shape)
        if not (is_fixed and node.type.size and depths[node] <= _MOST_DEPTH):
            return False
    return len(computation.fetch_types) == 1


def result_of(
    computation: Computation, feeds: Sequence[np.ndarray], read: Callable[[str], Value]
) -> Value:
    """Its one fetch. Its checks are made, and its writes are not."""
    conversion = _Conversion(computation, feeds, read)
    (fetch,) = (node for node in computation.nodes if isinstance(node.primitive, Fetch))
    for node in computation.nodes:
        if node.primitive.effect and not isinstance(node.primitive, Fetch | Write):
            conversion.array(node)
    value = conversion.value(fetch.inputs[0])
    # It may be a feed, or a part of another variable.
    return value if isinstance(value, Fill) else np.array(value, order="C")


class _Conversion:
    def __init__(
        self, computation: Computation, feeds: Sequence[np.ndarray], read: Callable[[str], Value]
    ) -> None:
        self._values: dict[Node, Value] = {}
        self._sources: dict[Node, Fill] = {}
        self._terms: dict[tuple[Node, Term], Term] = {}
        self._bounds: dict[Node, _Bounds | None] = {}
        self._readers = Counter(operand for node in computation.nodes for operand in node.inputs)
        # The nodes that are functions of position.
        self._fills: set[Node] = set()
        # The nodes that depend on random bits, and whose last bit hardly matters.
        self._random: set[Node] = set()
        for node in computation.nodes:
            if isinstance(node.primitive, Feed):
                self._values[node] = feeds[node.primitive.index]
            elif isinstance(node.primitive, Read):
                value = self._values[node] = read(node.primitive.variable)
                if isinstance(value, Fill):
                    self._sources[node] = value
            if self._is_fill(node):
                self._fills.add(node)
            if isinstance(node.primitive, each.Philox) or not self._random.isdisjoint(node.inputs):
                self._random.add(node)
        self._random -= _before_steps(computation)

    def value(self, node: Node) -> Value:
        if node in self._values:
            return self._values[node]
        is_repeated = isinstance(node.primitive, Broadcast) and node.inputs[0].type.size == 1
        if node in self._fills and node.type.size > (1 if is_repeated else _SMALL):
            with suppress(_TooLong):
                return self._fill(node)
        operands = [self.array(operand) for operand in node.inputs]
        try:
            return evaluate_primitive(node.primitive, node.type, operands)
        except DataflowError as error:
            raise type(error)(f"{node.origin}: {error}") from None

    def array(self, node: Node) -> np.ndarray:
        array = np.asarray(self.value(node))
        if array.size <= _SMALL or self._readers[node] > 1:
            self._values[node] = array
        return array

    def _fill(self, node: Node) -> Fill:
        """One of its scalars may take a Fill of its own to compute."""
        outer, self._terms = self._terms, {}
        try:
            return as_fill(self._term(node, POSITION), node.type)
        finally:
            self._terms = outer

    def _is_fill(self, node: Node) -> bool:
        if node in self._values:
            return node in self._sources
        return (
            isinstance(node.primitive, _BY_POSITION)
            and all(dtypes.kind_of(x.type.dtype) in "biuf" for x in (node, *node.inputs))
            and all(x in self._fills or x.type.size == 1 for x in node.inputs)
        )

    def _term(self, node: Node, position: Term) -> Term:
        """The node's element at a position."""
        key = node, POSITION if node.type.size == 1 else position
        if key not in self._terms:
            if len(self._terms) > _MOST_TERMS:
                raise _TooLong
            self._terms[key] = self._new_term(node, position)
        return self._terms[key]

    def _new_term(self, node: Node, position: Term) -> Term:
        shape = node.type.shape
        if node.type.size == 1:
            return scalar(self.array(node), node.type.dtype)
        match node.primitive:
            case Read():
                return element_of(self._sources[node], position)
            case Iota(steps=steps, start=start):
                count = strided(position, shape, steps, start)
                is_int64 = node.type.dtype is dtypes.int64
                return count if is_int64 else apply(each.Cast(node.type.dtype), count)
            case Concat(axis=axis):
                return self._concatenated(node, axis, position)
            case Reshape():
                return self._term(node.inputs[0], position)
            case Transpose(permutation=order):
                strides = row_major(node.inputs[0].type.shape)
                moved = strided(position, shape, [strides[axis] for axis in order])
                return self._term(node.inputs[0], moved)
            case Slice(index=index):
                whole = node.inputs[0].type.shape
                spans = [
                    (range(n)[at], x)
                    for at, n, x in zip(index, whole, row_major(whole), strict=True)
                ]
                first = sum(span.start * stride for span, stride in spans)
                moved = strided(position, shape, [span.step * x for span, x in spans], first)
                return self._term(node.inputs[0], moved)
            case Broadcast():
                return self._broadcast(node.inputs[0], node, position)
        return self._elementwise(node, [self._broadcast(x, node, position) for x in node.inputs])

    def _broadcast(self, operand: Node, to: Node, position: Term) -> Term:
        if operand.type.size in (1, to.type.size):
            return self._term(operand, position)
        own = (1,) * (to.type.rank - operand.type.rank) + operand.type.shape
        steps = [stride * (size > 1) for stride, size in zip(row_major(own), own, strict=True)]
        return self._term(operand, strided(position, to.type.shape, steps))

    def _concatenated(self, node: Node, axis: int, position: Term) -> Term:
        """Every operand is asked, even at positions that it does not have, and one is chosen."""
        length = scalar(math.prod(node.type.shape[axis:]))
        row, within = position // length, position % length
        widths = [math.prod(operand.type.shape[axis:]) for operand in node.inputs]
        chosen = self._term(node.inputs[0], row * scalar(widths[0]) + within)
        starts = map(scalar, itertools.accumulate(widths))
        for operand, width, start in zip(node.inputs[1:], widths[1:], starts, strict=False):
            element = self._term(operand, row * scalar(width) + (within - start))
            chosen = apply(each.Select(), apply(each.less, within, start), chosen, element)
        return chosen

    def _elementwise(self, node: Node, operands: list[Term]) -> Term:
        primitive, dtype = node.primitive, node.type.dtype
        if primitive in portable_math.DOMAINS and not dtype.is_half:
            function, least, greatest = portable_math.DOMAINS[primitive]
            if (bounds := self._bounds_of(node.inputs[0])) and (
                least <= bounds[0] and bounds[1] <= greatest
            ):
                return function(*operands)
        divisor = operands[-1].scalar
        # A random number may as well be rounded otherwise, where 9 / 3 must be 3.
        if primitive is each.divide and divisor is not None and node in self._random:
            info = finfo(dtype)
            if info.tiny <= abs(divisor) <= 1 / info.tiny:
                return operands[0] * scalar(1 / divisor, dtype)
        return apply(primitive, *operands)

    def _bounds_of(self, node: Node) -> _Bounds | None:
        if node not in self._bounds:
            self._bounds[node] = self._new_bounds(node)
        return self._bounds[node]

    def _new_bounds(self, node: Node) -> _Bounds | None:
        """Interval arithmetic. It gives None unless all the elements are surely finite."""
        primitive, dtype = node.primitive, node.type.dtype
        if node.type.size == 1:
            extremes = [self.array(node)]
        elif primitive is each.shift_right or (
            dtype.is_floating and (primitive in _MONOTONIC or isinstance(primitive, each.Cast))
        ):
            operands = [self._bounds_of(operand) or () for operand in node.inputs]
            corners = (list(map(np.asarray, x)) for x in itertools.product(*operands))
            extremes = [evaluate_primitive(primitive, node.type, corner) for corner in corners]
        else:
            extremes = [np.array([dtype.min, dtype.max], dtype.dtype)] if dtype.is_integer else []
        return (
            (np.min(extremes), np.max(extremes))
            if extremes and np.isfinite(extremes).all()
            else None
        )


def _before_steps(computation: Computation) -> set[Node]:
    """The nodes from which something is rounded to a whole number, or tested for equality."""
    found: set[Node] = set()
    for node in reversed(computation.nodes):
        truncates = isinstance(node.primitive, each.Cast) and not node.type.dtype.is_floating
        if node in found or truncates or node.primitive in _STEPS:
            found.update(node.inputs)
    return found
