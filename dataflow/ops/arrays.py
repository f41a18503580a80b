"""Ops that reshape, rearrange and join."""

from __future__ import annotations

import builtins
import math
from collections.abc import Sequence
from typing import Any

from dataflow import dtypes
from dataflow.core import shapes
from dataflow.core.shapes import Size
from dataflow.core.tensor import Tensor
from dataflow.errors import BadTypeError, BadValueError
from dataflow.ops.complex_numbers import conj
from dataflow.ops.composite import composite
from dataflow.ops.creation import convert_to_tensor, convert_together, of_rank
from dataflow.ops.indexing.positions import counted
from dataflow.ops.precision import as_type, widened
from dataflow.ops.sizes import as_axes, as_int, as_size, as_sizes
from dataflow.primitives import elementwise as each
from dataflow.primitives.base import require_kinds
from dataflow.primitives.elementwise import Cast, Select
from dataflow.primitives.movement import (
    Broadcast,
    Concat,
    Pad,
    Reshape,
    SizeOf,
    Slice,
    Transpose,
    sizes_of,
    spans_along,
)
from dataflow.primitives.shaping import BroadcastLike, ExpandDims, ShapeOf, Squeeze


@composite("Shape")
def shape(input: Any, name: str | None = None, out_type: Any = dtypes.int32) -> Tensor:
    """The sizes that `input` has in a run. They are known before anything is computed."""
    dtype = dtypes.as_dtype(out_type)
    return Cast(dtype)(ShapeOf(dtype)(convert_to_tensor(input)))


@composite("Size")
def size(input: Any, name: str | None = None, out_type: Any = dtypes.int32) -> Tensor:
    """The number of elements that `input` has in a run."""
    dtype = dtypes.as_dtype(out_type)
    return Cast(dtype)(SizeOf(None, dtype)(convert_to_tensor(input)))


@composite("Rank")
def rank(input: Any, name: str | None = None) -> Tensor:
    """The number of axes that `input` has in a run."""
    return size(shape(input))


@composite("Reshape")
def reshape(tensor: Any, shape: Any, name: str | None = None) -> Tensor:
    """The same elements in another shape. One size may be -1, for whatever remains."""
    return Reshape(as_sizes(shape))(convert_to_tensor(tensor))


@composite("ExpandDims", dim="axis")
def expand_dims(input: Any, axis: Any, name: str | None = None) -> Tensor:
    """Insert an axis of size one."""
    axes = as_axes(axis) or ()
    if len(axes) != 1:
        raise BadValueError(f"It takes one axis, not {axis!r}.")
    return ExpandDims(axes[0])(convert_to_tensor(input))


@composite("Squeeze", squeeze_dims="axis")
def squeeze(input: Any, axis: Any = None, name: str | None = None) -> Tensor:
    """Drop axes of size one: those in `axis`, or all."""
    return Squeeze(as_axes(axis) or None)(convert_to_tensor(input))


@composite("transpose")
def transpose(a: Any, perm: Any = None, name: str | None = None, conjugate: bool = False) -> Tensor:
    """Reorder the axes; with no `perm`, reverse them. `conjugate` applies `conj` as well."""
    x = convert_to_tensor(a)
    x = conj(x) if conjugate and x.dtype.is_complex else x
    x = x if perm is None else of_rank(x, len(as_sizes(perm)))
    count = x._type.rank
    order = as_axes(perm) or builtins.range(count - 1, -1, -1)
    return Transpose(tuple(shapes.normal_axis(axis, count) for axis in order))(x)


def channels_last(x: Tensor) -> Tensor:
    return transpose(x, [0, *builtins.range(2, x._type.rank), 1])


def channels_first(x: Tensor) -> Tensor:
    return transpose(x, [0, -1, *builtins.range(1, x._type.rank - 1)])


@composite("BroadcastTo")
def broadcast_to(input: Any, shape: Any, name: str | None = None) -> Tensor:
    """Repeat `input` along its axes of size one, and along new leading ones."""
    return Broadcast(as_sizes(shape))(convert_to_tensor(input))


@composite("concat")
def concat(values: Sequence[Any], axis: Any, name: str | None = None) -> Tensor:
    """Join tensors along an axis that they have."""
    if isinstance(values, Tensor):
        values = [values]
    if isinstance(values, int):
        raise BadTypeError("The tensors come first, and then the axis.")
    if not len(values):
        raise BadValueError("It takes at least one tensor.")
    parts = convert_together(*values)
    if ranks := [x._type.rank for x in parts if x._type.shape is not None]:
        parts = [of_rank(x, ranks[0]) for x in parts]
    return Concat(shapes.normal_axis(as_int(axis), parts[0]._type.rank))(*parts)


@composite("stack")
def stack(values: Sequence[Any], axis: int = 0, name: str | None = None) -> Tensor:
    """Join tensors of one shape along a new axis."""
    parts = convert_together(*values) if list(values) else []
    return concat([ExpandDims(as_int(axis))(part) for part in parts], axis)


@composite("Tile")
def tile(input: Any, multiples: Any, name: str | None = None) -> Tensor:
    """Repeat the whole of `input`, `multiples[axis]` times along each axis."""
    x, times = convert_to_tensor(input), as_sizes(multiples)
    x = of_rank(x, len(times))
    if len(times) != x._type.rank:
        raise BadValueError(f"It takes {x._type.rank} multiples, not {len(times)}.")
    pairs = list(zip(times, sizes_of(x), strict=True))
    spaced = Reshape(tuple(size for _, length in pairs for size in (1, length)))(x)
    repeated = Broadcast(tuple(size for pair in pairs for size in pair))(spaced)
    return Reshape(tuple(map(math.prod, pairs)))(repeated)


@composite("Pad")
def pad(
    tensor: Any,
    paddings: Any,
    mode: str = "CONSTANT",
    name: str | None = None,
    constant_values: Any = 0,
) -> Tensor:
    """Add `paddings[axis] = [before, after]` elements around each axis.

    They are `constant_values`, or a reflection without ("REFLECT") or with ("SYMMETRIC") the edge.
    """
    x, pairs = convert_to_tensor(tensor), [as_sizes(pair) for pair in paddings]
    if str(mode).upper() not in ("CONSTANT", "REFLECT", "SYMMETRIC"):
        raise BadValueError(f"`mode` is 'CONSTANT', 'REFLECT' or 'SYMMETRIC', not {mode!r}.")
    x = of_rank(x, len(pairs))
    if len(pairs) != x._type.rank or any(len(pair) != 2 for pair in pairs):
        raise BadValueError(f"It takes {x._type.rank} pairs of paddings.")
    if any(isinstance(amount, int) and amount < 0 for pair in pairs for amount in pair):
        raise BadValueError("A padding cannot be negative.")
    if mode.upper() != "CONSTANT":
        for axis, (before, after) in enumerate(pairs):
            x = _mirrored(x, axis, before, after, int(mode.upper() == "REFLECT"))
        return x
    ends = [(low, low + size, high) for (low, high), size in zip(pairs, sizes_of(x), strict=True)]
    place = Pad(
        tuple((start, stop, 1) for start, stop, _ in ends),
        tuple(stop + high for _, stop, high in ends),
    )
    if isinstance(constant_values, int | float) and constant_values == 0:
        return place(x)
    inside = place(BroadcastLike()(convert_to_tensor(True), x))
    return Select()(inside, place(x), convert_to_tensor(constant_values, x.dtype))


def _mirrored(x: Tensor, axis: int, before: Size, after: Size, skipped: int) -> Tensor:
    """`x` between reversed copies of its ends, each without its `skipped` outermost elements."""
    end = sizes_of(x)[axis] - skipped

    def reversed_part(start: Size, count: Size) -> list[Tensor]:
        if isinstance(count, int) and count == 0:
            return []
        part = Slice(spans_along(x._type.rank, axis, start, start + count), clamps=False)(x)
        return [reverse(part, [axis])]

    return Concat(axis)(*reversed_part(skipped, before), x, *reversed_part(end - after, after))


@composite("ReverseV2")
def reverse(tensor: Any, axis: Any, name: str | None = None) -> Tensor:
    """Reverse the order along each of the axes in `axis`."""
    x = convert_to_tensor(tensor)
    axes = [shapes.normal_axis(one, x._type.rank) for one in as_axes(axis) or ()]
    if len(set(axes)) < len(axes):
        raise BadValueError(f"The axes {axis!r} name one axis twice.")
    steps = (-1 if one in axes else 1 for one in builtins.range(x._type.rank))
    return Slice(tuple((None, None, step) for step in steps))(x)


@composite("one_hot")
def one_hot(
    indices: Any,
    depth: Any,
    on_value: Any = None,
    off_value: Any = None,
    axis: int | None = None,
    dtype: Any = None,
    name: str | None = None,
) -> Tensor:
    """A new axis that is on at each index. An index out of range turns nothing on."""
    given = [value for value in (on_value, off_value) if value is not None]
    if dtype is None:
        dtype = convert_together(*given)[0].dtype if given else dtypes.float32
    on = convert_to_tensor(1 if on_value is None else on_value, dtype)
    off = convert_to_tensor(0 if off_value is None else off_value, dtype)
    labels, classes = convert_to_tensor(indices), counted(as_size(depth))
    require_kinds("iu", labels._type)
    along = -1 if axis is None else as_int(axis)
    if along != -1:
        for _ in builtins.range(
            labels._type.rank - shapes.normal_axis(along, labels._type.rank + 1)
        ):
            classes = ExpandDims(-1)(classes)
    return Select()(each.equal(ExpandDims(along)(Cast(dtypes.int64)(labels)), classes), on, off)


@composite("range")
def range(
    start: Any, limit: Any = None, delta: Any = 1, dtype: Any = None, name: str | None = None
) -> Tensor:
    """The numbers from `start` up to `limit`, `delta` apart; with one argument, from 0 up to it."""
    if limit is None:
        start, limit = 0, start
    if not isinstance(delta, Tensor) and delta == 0:
        raise BadValueError("`delta` cannot be zero.")
    if dtype is None:
        types = [convert_to_tensor(value).dtype for value in (start, limit, delta)]
        dtype = max(types, key=lambda type: (type.is_floating, type.size))
    dtype = dtypes.as_dtype(dtype)
    start, limit, delta = (
        Cast(dtype)(value) if isinstance(value, Tensor) else convert_to_tensor(value, dtype)
        for value in (start, limit, delta)
    )
    start, limit, delta = map(widened, (start, limit, delta))
    if dtype.is_floating:
        steps = Cast(dtypes.int64)(each.ceil((limit - start) / delta))
    else:
        wide = Cast(dtypes.int64)
        steps = -each.floor_divide(wide(start) - wide(limit), wide(delta))
    length = as_size(each.maximum(steps, steps._like(0)))
    return as_type(start + Cast(delta.dtype)(counted(length)) * delta, dtype)
