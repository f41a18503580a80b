"""Python's subscripts, `slice` and `strided_slice`, and assignment to part of a variable.

A position that is known only at run time is data for a lookup, and never a size. So each new
position reuses the plan and its kernels, and only a new length is planned again.
"""

from __future__ import annotations

import builtins
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from dataflow.core.shapes import Size, known
from dataflow.core.tensor import Tensor
from dataflow.core.variables import Variable, assign
from dataflow.errors import BadTypeError, BadValueError
from dataflow.ops.composite import composite
from dataflow.ops.control import checked
from dataflow.ops.creation import convert_to_tensor, of_rank
from dataflow.ops.indexing.positions import as_position, counted
from dataflow.ops.indexing.scatters import write_rows
from dataflow.ops.indexing.selection import boolean_mask
from dataflow.ops.sizes import as_size, as_sizes
from dataflow.primitives import elementwise as each
from dataflow.primitives.boundary import CheckDivisor
from dataflow.primitives.bounds import CheckWithin, HasPosition
from dataflow.primitives.elementwise import select
from dataflow.primitives.indexing import Gather, Scatter
from dataflow.primitives.movement import WHOLE, Broadcast, Reshape, Slice, Span, sizes_of
from dataflow.primitives.shaping import ExpandDims, Identity, Squeeze


@dataclass(frozen=True)
class _Key:
    """A subscript with one part for each axis: a position, or a span whose step may be a tensor."""

    parts: tuple[Size | Span, ...]
    added: tuple[int, ...]  # the result's new axes

    @classmethod
    def parse(cls, key: Any, rank: int) -> _Key:
        items = list(key) if isinstance(key, tuple) else [key]
        dots = [place for place, item in enumerate(items) if item is Ellipsis]
        missing = rank - sum(item is not None and item is not Ellipsis for item in items)
        if len(dots) > 1:
            raise BadValueError("A subscript may hold only one `...`.")
        if missing < 0:
            raise BadValueError(f"Too many subscripts for a tensor with {rank} axes.")
        place = dots[0] if dots else len(items)
        items[place : place + 1] = [builtins.slice(None)] * missing
        kept = [item for item in items if item is None or isinstance(item, builtins.slice)]
        added = tuple(axis for axis, item in enumerate(kept) if item is None)
        return cls(tuple(_part(item) for item in items if item is not None), added)


def _part(item: Any) -> Size | Span:
    if isinstance(item, builtins.slice):
        step = 1 if item.step is None else as_size(item.step)
        if step == 0:
            raise BadValueError("A slice's step cannot be zero.")
        return *(None if end is None else as_size(end) for end in (item.start, item.stop)), step
    if isinstance(item, list | bool) or tuple(getattr(item, "shape", None) or ()):
        raise BadTypeError("A subscript picks one position or a slice. For several, use df.gather.")
    return as_size(item)


def _is_mask(key: Any) -> bool:
    if isinstance(key, list) and key and not isinstance(key[0], Tensor):
        key = np.asarray(key)
    return isinstance(key, Tensor | np.ndarray) and key.dtype == bool and key.shape != ()


@composite("strided_slice")
def subscript(x: Tensor, key: Any, name: str | None = None) -> Tensor:
    """`x[key]`. The key is a mask, or holds ints, scalar tensors, slices of those, None and `...`.

    Part of a variable has a method `assign(value)`, which writes there.
    """
    if _is_mask(key):
        return boolean_mask(x, key)
    parsed, result = _Key.parse(key, x._type.rank), x
    spans, lookups, picked = [], {}, []
    for axis, part in enumerate(parsed.parts):
        span = WHOLE
        if isinstance(part, int):
            check = HasPosition(axis=axis, index=part)
            result = check(result) if check.infer(x._type).shape[axis] is None else result
            span = part, part + 1 or None, 1
        elif isinstance(part, Tensor) or isinstance(part[0], Tensor) or isinstance(part[2], Tensor):
            lookups[axis] = _positions(part, sizes_of(x)[axis])
        else:
            span = part
        spans.append(span)
        picked += [] if isinstance(part, tuple) else [axis]
    result = _selected(result, Slice(tuple(spans)), lookups)
    if picked:
        result = Squeeze(tuple(picked))(result)
    for axis in parsed.added:
        result = ExpandDims(axis)(result)
    if isinstance(x, Variable):
        vars(result)["assign"] = partial(_assign_part, x, key)
    return result


def _selected(x: Tensor, fixed: Slice, lookups: dict[int, Tensor]) -> Tensor:
    result = fixed(x)
    for axis, positions in lookups.items():
        result = Gather(axis).densely(result, positions)
    return result


def _positions(part: Size | Span, size: Size) -> Tensor:
    """The vector of positions that one part of a subscript selects along an axis of this size."""
    if isinstance(part, int):
        return counted(1, part % size)
    if isinstance(part, Tensor):
        index = checked(part, CheckWithin("Index", -size, size))
        return Reshape((1,))(select(index < 0, index + size, index))
    if not any(isinstance(number, Tensor) for number in (*part, size)):
        selected = range(size)[builtins.slice(*part)]
        return counted(len(selected), selected.start, selected.step)
    step = checked(part[2], CheckDivisor()) if isinstance(part[2], Tensor) else part[2]
    # As in Python, a negative end counts from the far end, and then each is clamped.
    backward = as_position(step) < 0
    low = select(backward, as_position(-1), 0)
    high = low + size

    def end(given: Size, default: Tensor) -> Tensor:
        if given is None:
            return default
        place = as_position(given)
        return each.minimum(each.maximum(select(place < 0, place + size, place), low), high)

    start = end(part[0], select(backward, high, low))
    stop = end(part[1], select(backward, low, high))
    return counted(each.relu(-each.floor_divide(start - stop, as_position(step))), start, step)


@composite("strided_slice_assign")
def _assign_part(ref: Variable, key: Any, value: Any, name: str | None = None) -> Tensor:
    """Write `value`, broadcast, to `ref[key]`, and give the variable's whole new value."""
    parsed, shape = _Key.parse(key, ref._type.rank), ref._type.shape
    for axis, part in enumerate(parsed.parts):
        if isinstance(part, int):
            HasPosition(axis=axis, index=part).infer(ref._type)
    positions = [_positions(*pair) for pair in zip(parsed.parts, shape, strict=True)]
    lengths = [sizes_of(each_axis)[0] for each_axis in positions]
    given = [n for n, part in zip(lengths, parsed.parts, strict=True) if isinstance(part, tuple)]
    for axis in parsed.added:
        given.insert(axis, 1)
    updates = Reshape(tuple(lengths))(Broadcast(tuple(given))(convert_to_tensor(value, ref.dtype)))
    narrowed = [axis for axis, part in enumerate(parsed.parts) if part != WHOLE]
    if not narrowed:
        return assign(ref, updates)
    first, stop = narrowed[0], narrowed[-1] + 1
    offsets = positions[first]
    for axis in range(first + 1, stop):
        offsets = ExpandDims(-1)(offsets) * shape[axis] + positions[axis]
    return write_rows(ref, Scatter(axis=first), stop - first, updates, offsets)


@composite("StridedSlice")
def strided_slice(
    input_: Any,
    begin: Any,
    end: Any,
    strides: Any = None,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
    var: Variable | None = None,
    name: str | None = None,
) -> Tensor:
    """The subscript whose item `i` is `begin[i]:end[i]:strides[i]`, but for what the masks say.

    Bit `i` of a mask leaves out that item's start or its end, or makes the item `...`, None, or the
    single position `begin[i]`. With `var`, the result's `assign` writes to that part of `var`.
    """
    starts, stops = as_sizes(begin), as_sizes(end)
    steps = (1,) * len(starts) if strides is None else as_sizes(strides)
    if not len(starts) == len(stops) == len(steps):
        raise BadValueError("`begin`, `end` and `strides` must have the same length.")
    key: list[Any] = []
    for place, (start, stop, step) in enumerate(zip(starts, stops, steps, strict=True)):
        bit = 1 << place
        if ellipsis_mask & bit:
            key.append(...)
        elif new_axis_mask & bit:
            key.append(None)
        elif shrink_axis_mask & bit:
            key.append(start)
        else:
            ends = None if begin_mask & bit else start, None if end_mask & bit else stop
            key.append(builtins.slice(*ends, step))
    result = subscript(convert_to_tensor(input_), tuple(key))
    if var is not None:
        vars(result)["assign"] = partial(_assign_part, var, tuple(key))
    return result


@composite("Slice")
def slice(input_: Any, begin: Any, size: Any, name: str | None = None) -> Tensor:
    """`size[axis]` elements from `begin[axis]` along each axis. A size of -1 takes the rest.

    The slice must lie inside the input. `begin` may change from run to run at no cost.
    """
    x, starts, lengths = convert_to_tensor(input_), as_sizes(begin), as_sizes(size)
    x = of_rank(x, len(starts))
    if not len(starts) == len(lengths) == x._type.rank:
        raise BadValueError(f"`begin` and `size` each take {x._type.rank} numbers.")
    spans, lookups = [], {}
    for axis, (start, length, whole) in enumerate(zip(starts, lengths, sizes_of(x), strict=True)):
        if isinstance(length, Tensor):
            length = select(each.equal(length, as_position(-1)), whole - start, length)
        if not isinstance(start, Tensor):
            spans.append((start, None if length == -1 else start + length, 1))
            continue
        spans.append(WHOLE)
        last = whole if length == -1 else whole - length
        length = each.relu(whole - start) if length == -1 else length
        lookups[axis] = counted(length, checked(start, CheckWithin("Start", 0, last + 1)))
    shape = tuple(None if length == -1 else length for length in known(lengths))
    return Identity(shape)(_selected(x, Slice(tuple(spans), clamps=False), lookups))
