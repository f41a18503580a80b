"""`gather` and the scatters, whose index has one position for each element."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from dataflow import dtypes
from dataflow.core import shapes
from dataflow.core.tensor import Tensor
from dataflow.ops.creation import ones_like, zeros_like
from dataflow.primitives import elementwise as each
from dataflow.primitives.elementwise import Function, select
from dataflow.primitives.indexing import Gather, ScatterAdd
from dataflow.primitives.movement import WHOLE, Slice, sizes_of
from dataflow.primitives.reduction import identity_of
from dataflow.signal.transforms import resized
from dataflow.torch.ops.creation import filled
from dataflow.torch.ops.indexing import (
    by_slices,
    combined,
    in_range,
    is_zeros,
    length_of,
    sizes_at,
    summing,
)
from dataflow.torch.ops.shapes import (
    at_least_vector,
    axis_of,
    expanded,
    flattened,
    moved,
    part,
    reshaped,
)
from dataflow.torch.ops.strided import lattice
from dataflow.torch.registry import Call, converts
from dataflow.torch.symbols import fixed, surely_equal

# Up to this many updates to a row are comparisons, which fuse and which split by the batch.
_MOST_COMPARED = 8
_COMBINES = {
    "add": each.add,
    "sum": each.add,
    "mean": each.add,
    "multiply": each.multiply,
    "prod": each.multiply,
    "amax": each.maximum,
    "amin": each.minimum,
}


def along(x: Tensor, axis: int, positions: Tensor) -> Tensor:
    """The elements of `x` at these positions along one axis. The other axes are shared."""
    last = x._type.rank - 1
    return moved(Gather(last, last)(moved(x, axis, -1), moved(positions, axis, -1)), -1, axis)


def _spare_axes(call: Call, position: int, but: int | None = None) -> list[int]:
    """Those along which an argument may be longer than the index."""
    pairs = zip(call.example(position).shape, call.example(2).shape, strict=False)
    return [axis for axis, pair in enumerate(pairs) if axis != but and not surely_equal(*pair)]


def _cut_to_index(call: Call, x: Tensor, position: int, but: int | None = None) -> Tensor:
    spare, sizes = _spare_axes(call, position, but), sizes_at(call, 2)
    spans = ((0, sizes[axis], 1) if axis in spare else WHOLE for axis in range(x._type.rank))
    return at_least_vector(Slice(tuple(spans))(x) if spare else x)


@converts("gather", is_linear=True)
def gather(call: Call, x: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False) -> Tensor:
    if fixed(call.result.numel()) == 0:
        return filled(call, 0)
    axis = axis_of(x, dim)
    positions = at_least_vector(in_range(index, length_of(call, dim)))
    found = along(_cut_to_index(call, x, 0, axis), axis, positions)
    return found if index._type.rank else reshaped(found, ())


def _scattered(
    call: Call, combine: Function | None, x: Tensor, dim: int, index: Tensor, source: Tensor
) -> Tensor:
    """`index` is checked, and `source` has its shape or is a scalar."""
    axis, table, positions = axis_of(x, dim), at_least_vector(x), at_least_vector(index)
    sizes, count = sizes_at(call, 0) or (1,), positions._type.shape[axis]
    wide, last, spare = (
        call.operand(positions, dtypes.int64),
        len(sizes) - 1,
        _spare_axes(call, 0, axis),
    )

    def padded(y: Tensor) -> Tensor:
        """With zeros where the table is longer than the index. Most often it is not."""
        for other in spare if y._type.rank else ():
            y = resized(y, sizes[other], other)
        return y

    if count is not None and count <= (1 if combine else _MOST_COMPARED):
        places = lattice((sizes[axis], *[1] * (last - axis)), (1,) * (last - axis + 1))
        wide, source = padded(wide + 1) - 1 if spare else wide, padded(source)
        for turn in range(count):
            update = part(source, axis, turn, turn + 1) if source._type.rank else source
            is_hit = each.equal(places, part(wide, axis, turn, turn + 1))
            table = select(is_hit, combine(table, update) if combine else update, table)
        return table if x._type.rank else reshaped(table, ())
    if combine is None and not source._type.rank:
        hits = zeros_like(x, dtypes.int32)
        return select(_scattered(call, each.add, hits, dim, index, hits._like(1)) > 0, source, x)
    updates = source if source._type.rank else expanded(source, sizes_of(positions))
    if combine is each.add and x._type.rank:
        rows = (moved(operand, axis, -1) for operand in (updates, positions))
        totals = padded(moved(ScatterAdd(last, sizes[axis], last)(*rows), -1, axis))
        return totals if is_zeros(table) else each.add(table, totals)
    steps = [math.prod(sizes[later + 1 :]) for later in range(len(sizes))]
    offsets = lattice(sizes_of(positions), shapes.replaced(steps, axis, 0)) + wide * steps[axis]
    return reshaped(combined(combine, flattened(table), updates, offsets, 0), call.shape())


def _combine(call: Call, name: str) -> Function:
    return summing(call) if _COMBINES[name] is each.add else _COMBINES[name]


def _operands(call: Call, dim: int, index: Tensor, source: Any) -> tuple[Tensor, Tensor]:
    """The checked index, and the part of the source that it covers."""
    is_whole_tensor = isinstance(source, Tensor) and source._type.rank
    updates = call.operand(_cut_to_index(call, source, 3) if is_whole_tensor else source)
    return in_range(index, length_of(call, dim)), updates


@converts("scatter")
def scatter(
    call: Call, x: Tensor, dim: int, index: Tensor, source: Any, *, reduce: str | None = None
) -> Tensor:
    if 0 in index._type.shape:
        return x
    combine = _combine(call, reduce) if reduce else None
    return _scattered(call, combine, call.operand(x), dim, *_operands(call, dim, index, source))


@converts("scatter_add", is_linear=True)
def scatter_add(call: Call, x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return scatter(call, x, dim, index, source, reduce="add")


def _reduced(
    call: Call,
    write: Callable[[Function | None, Tensor, Tensor], Tensor],
    x: Tensor,
    source: Tensor,
    reduce: str,
    include_self: bool,
) -> Tensor:
    """`write` takes a way to combine, a table and updates."""
    combine, table = _combine(call, reduce), call.operand(x)
    if not include_self:
        table = write(None, table, call.operand(identity_of(combine, table.dtype)))
    result = write(combine, table, source)
    if reduce != "mean":
        return result
    counts = (ones_like if include_self else zeros_like)(table, dtypes.int32)
    count = call.operand(each.maximum(write(each.add, counts, counts._like(1)), counts._like(1)))
    return result / count if result.dtype.is_floating else each.floor_divide(result, count)


@converts("scatter_reduce")
def scatter_reduce(
    call: Call,
    x: Tensor,
    dim: int,
    index: Tensor,
    source: Tensor,
    reduce: str,
    *,
    include_self: bool = True,
) -> Tensor:
    if 0 in index._type.shape:
        return x
    positions, updates = _operands(call, dim, index, source)

    def write(combine: Function | None, table: Tensor, values: Tensor) -> Tensor:
        return _scattered(call, combine, table, dim, positions, values)

    return _reduced(call, write, x, updates, reduce, include_self)


@converts("index_reduce")
def index_reduce(
    call: Call,
    x: Tensor,
    dim: int,
    index: Tensor,
    source: Tensor,
    reduce: str,
    *,
    include_self: bool = True,
) -> Tensor:
    rows = in_range(index, length_of(call, dim))

    def write(combine: Function | None, table: Tensor, values: Tensor) -> Tensor:
        return by_slices(call, combine, table, dim, rows, values)

    return _reduced(call, write, x, call.operand(source), reduce, include_self)
