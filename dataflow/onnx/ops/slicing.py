"""Slice and Pad."""

from __future__ import annotations

from typing import Any, Literal

import dataflow as df
from dataflow.core.shapes import Size
from dataflow.core.tensor import Tensor
from dataflow.errors import BadValueError
from dataflow.image.interpolation import folded_in
from dataflow.onnx.expected import expect, expected_type
from dataflow.onnx.known import is_planned, value_of
from dataflow.onnx.ops.axes import for_each_axis, listed, same
from dataflow.onnx.registry import converts
from dataflow.ops.indexing.positions import counted, wide
from dataflow.ops.sizes import larger
from dataflow.primitives.axes import are_known
from dataflow.primitives.elementwise import Cast, add, subtract
from dataflow.primitives.indexing import Gather
from dataflow.primitives.movement import Movement, Reshape, Slice, sizes_of
from dataflow.primitives.shaping import ExpandDims, Identity, Squeeze

_KEEPING_THE_VALUE = (Movement, Squeeze, ExpandDims, Identity, Cast)


@converts("Slice")
def slice_(
    x: Tensor,
    firsts: Tensor | None = None,
    lasts: Tensor | None = None,
    along: Tensor | None = None,
    strides: Tensor | None = None,
    *,
    starts: Any = None,
    ends: Any = None,
    axes: Any = None,
) -> Tensor:
    if firsts is not None and lasts is not None:
        starts, ends, axes, steps = _bounds(x, firsts, lasts, along, strides)
    else:
        steps = ()
    axes, steps = axes or range(len(starts)), steps or (1,) * len(starts)
    if any(same(step, 0) is True for step in steps):
        raise BadValueError("A step cannot be zero.")
    x, columns = for_each_axis(x, axes, (starts, 0), (ends, df.int64.max), (steps, 1))
    spans = []
    for size, start, end, step in zip(sizes_of(x), *columns, strict=True):
        # Python's rule, but that a start before the first element takes it even going backwards.
        if isinstance(step, Tensor) or step < 0:
            start = larger(start, -size)
        is_whole = are_known((start, end, step)) and (start, end, step) == (0, df.int64.max, 1)
        spans.append((None, None, 1) if is_whole else (start, end, step))
    if firsts is not None and are_known(axes) and not is_planned(firsts):
        # A subscript looks such positions up, where a Slice would need a plan for each.
        result = x[tuple(slice(*span) for span in spans)]
    else:
        result = Slice(tuple(spans))(x)
    if x._type.rank == 1:
        expect(result, (_expected_length(*(column[0] for column in columns)),))
    return result


def _bounds(x: Tensor, *lists: Tensor | None) -> list[tuple[Size, ...]]:
    """The starts, ends, axes and steps, which are equally many: any one of them tells how many."""
    types = [expected_type(y) for y in lists if y is not None]
    fixed = [y._type for y in lists if y is not None and y._type.is_fixed]
    length = next((type.size for type in (*fixed, *types) if type.is_fixed and type.size), None)
    if length is None and lists[2] is None and not fixed:
        # They are for the first axes, however many, so the others can be sliced whole.
        length, wholes = x._type.rank, (0, df.int64.max, 0, 1)
        lists = tuple(
            None if y is None else df.concat([wide(y), [whole] * length], 0)[:length]
            for y, whole in zip(lists, wholes, strict=True)
        )
    return [listed(y, length=length) or () for y in lists]


def _expected_length(start: Size, end: Size, step: Size) -> int | None:
    """How many elements a slice takes from a vector that is long enough."""
    (base, first), (other, last) = _base_and_offset(start), _base_and_offset(end)
    if base is not other or isinstance(step, Tensor):
        return None
    if base is None and max(abs(first), abs(last)) >= df.int32.max:
        return len(range(first, 0, step)) if first < 0 < last and first > df.int32.min else None
    is_from_both_ends = base is None and (first < 0) != (last < 0)
    return None if is_from_both_ends else len(range(first, last, step)) or None


def _base_and_offset(position: Size) -> tuple[Tensor | None, int]:
    """A position as the sum of a tensor that has one element, and a number."""
    offset = 0
    while isinstance(position, Tensor):
        primitive, operands = position.op._primitive, position.op.inputs
        if not operands or any(expected_type(x).shape not in ((), (1,)) for x in operands):
            return position, offset
        values = [value_of(x) for x in operands]
        if primitive in (add, subtract) and (number := values[1]) is not None:
            sign = 1 if primitive is add else -1
            position, offset = operands[0], offset + sign * int(number.item())
        elif primitive is add and (number := values[0]) is not None:
            position, offset = operands[1], offset + int(number.item())
        elif len(operands) == 1 and isinstance(primitive, _KEEPING_THE_VALUE):
            position = operands[0]
        else:
            return position, offset
    return None, position


@converts("Pad", settings=[2])
def pad(
    x: Tensor,
    amounts: Tensor | None = None,
    fill: Tensor | None = None,
    along: Tensor | None = None,
    *,
    mode: Literal["constant", "reflect", "edge", "wrap"],
    pads: Any = None,
    value: float = 0,
) -> Tensor:
    axes = listed(along) or range(x._type.rank)
    pads = listed(amounts, pads, length=2 * len(axes))
    x, (befores, afters) = for_each_axis(x, axes, (pads[: len(axes)], 0), (pads[len(axes) :], 0))
    pairs = [(larger(a, 0), larger(b, 0)) for a, b in zip(befores, afters, strict=True)]
    if mode == "constant":
        filler = value if fill is None or fill._type.shape == (0,) else Reshape(())(fill)
        return _cropped(df.pad(x, pairs, constant_values=filler), befores, afters)
    x = _cropped(x, befores, afters)
    for axis, (before, after) in enumerate(pairs):
        if not are_known((before, after)) or before or after:
            size = sizes_of(x)[axis]
            positions = counted(before + size + after, -before)
            x = Gather(axis).densely(x, folded_in(positions, size, mode))
    return x


def _cropped(x: Tensor, befores: list[Size], afters: list[Size]) -> Tensor:
    """A negative pad removes elements."""
    if are_known(befores + afters) and min(befores + afters, default=0) >= 0:
        return x
    ends = zip(befores, afters, sizes_of(x), strict=True)
    return Slice(tuple((larger(-a, 0), n - larger(-b, 0), 1) for a, b, n in ends), clamps=False)(x)
