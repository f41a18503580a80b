"""Operators that select by value. Most give a size that depends on the data."""

from __future__ import annotations

import math
from typing import Any

from dataflow import dtypes
from dataflow.core.shapes import Size
from dataflow.core.tensor import Tensor
from dataflow.errors import UnimplementedError
from dataflow.ops.arrays import concat, pad
from dataflow.ops.control import checked
from dataflow.ops.creation import ones_like, zeros
from dataflow.ops.indexing import segments
from dataflow.ops.indexing.positions import counted
from dataflow.ops.indexing.selection import true_indices
from dataflow.ops.math import is_finite
from dataflow.primitives import elementwise as each
from dataflow.primitives.bounds import CheckWithin
from dataflow.primitives.elementwise import select
from dataflow.primitives.indexing import Gather, Scatter, ScatterAdd
from dataflow.primitives.movement import Reshape, sizes_of
from dataflow.primitives.scan import Scan
from dataflow.primitives.shaping import BroadcastLike, ExpandDims, Squeeze
from dataflow.primitives.sorting import ArgSort, Search
from dataflow.torch.ops.numbers import require
from dataflow.torch.ops.reductions import ordered, reduced
from dataflow.torch.ops.shapes import expanded, flattened, moved, part, reshaped
from dataflow.torch.registry import Call, converts


def _places(truths: Tensor) -> Tensor:
    return Squeeze((1,))(true_indices(flattened(truths)))


def _running_count(call: Call, truths: Tensor) -> Tensor:
    return Scan("sum", 0)(call.operand(flattened(truths), dtypes.int64))


@converts("nonzero")
def nonzero(call: Call, x: Tensor) -> Tensor:
    return true_indices(x)


@converts("nonzero_static")
def nonzero_static(call: Call, x: Tensor, *, size: Size, fill_value: int = -1) -> Tensor:
    sizes = sizes_of(x)
    places = Search(inclusive=True)(
        _running_count(call, call.operand(x, dtypes.bool)), counted(size)
    )
    places = ExpandDims(1)(call.operand(places))
    if not sizes or 0 in sizes:
        return expanded(call.operand(fill_value), call.shape())
    columns = [places // math.prod(sizes[axis + 1 :]) % length for axis, length in enumerate(sizes)]
    return select(places < math.prod(sizes), concat(columns, 1), fill_value)


@converts("masked_select", is_linear=True)
def masked_select(call: Call, x: Tensor, mask: Tensor) -> Tensor:
    both = each.logical_or(call.operand(x, dtypes.bool), mask)
    return Gather(0)(flattened(BroadcastLike()(x, both)), _places(BroadcastLike()(mask, both)))


@converts("masked_scatter", is_linear=True)
def masked_scatter(call: Call, x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    chosen, values = expanded(mask, call.shape()), flattened(source)
    counts = _running_count(call, chosen)
    is_enough = part(counts, 0, -1, None) <= sizes_of(values)[0]
    require(call, is_enough, "The source has fewer elements than the mask selects.")
    return select(chosen, Gather(0)(values, reshaped(counts - 1, call.shape())), x)


@converts("masked_scatter_backward", is_linear=True)
def masked_scatter_backward(call: Call, grad: Tensor, mask: Tensor, sizes: Any) -> Tensor:
    chosen = flattened(BroadcastLike()(mask, grad))
    places = select(chosen, _running_count(call, chosen) - 1, -1)
    totals = ScatterAdd(0, math.prod(sizes))(call.operand(flattened(grad)), places)
    return reshaped(totals, call.shape())


@converts("repeat_interleave.Tensor")
def repeat_interleave(call: Call, repeats: Tensor, *, output_size: Size = None) -> Tensor:
    counts = call.operand(checked(repeats, CheckWithin("Count", 0, None)), dtypes.int64)
    total = reduced(each.add, each.relu(counts), None, False)
    if output_size is not None:
        is_right = each.equal(total, call.operand(output_size, dtypes.int64))
        require(call, is_right, "`output_size` is not the sum of the repeats.")
    places = counted(total if output_size is None else output_size)
    return Search(inclusive=True)(Scan("sum", 0)(counts), places)


@converts("bincount")
def bincount(call: Call, x: Tensor, weights: Tensor | None, minlength: Size) -> Tensor:
    amounts = None if weights is None else call.operand(weights)
    return segments.bincount(x, amounts, minlength, dtype=call.dtype)


@converts("histc")
def histc(call: Call, given: Tensor, bins: int, least: Any, most: Any) -> Tensor:
    x, low, high = (
        call.operand(y, dtypes.float32 if call.working is dtypes.float32 else dtypes.float64)
        for y in (flattened(given), least, most)
    )
    # Equal limits stand for those of the data, and are widened if those are equal too.
    is_open = each.equal(low, high)
    low = select(is_open, reduced(each.minimum, x, None, False), low)
    high = select(is_open, reduced(each.maximum, x, None, False), high)
    is_usable = (is_finite(low) & is_finite(high)) | (is_open & (low > high))
    require(call, is_usable, "The range of the histogram is not finite.")
    margin = call.operand(each.equal(low, high), x.dtype)
    low, high = low - margin, high + margin
    places = call.operand((x - low) * bins / (high - low), dtypes.int64)
    places = select((x >= low) & (x <= high), each.minimum(places, places._like(bins - 1)), -1)
    return ScatterAdd(0, bins)(ones_like(places), places)


def _runs(call: Call, x: Tensor, dim: int | None, sorts: bool) -> list[Tensor]:
    """The first of each run of equal slices, each slice's run, and each run's length."""
    slices = flattened(x) if dim is None else moved(x, dim, 0)
    count, *rest = sizes_of(slices)
    rows, order = Reshape((count, math.prod(rest)))(ordered(call, slices)), counted(count)
    if sorts and (width := rows._type.shape[1]) is None:
        raise UnimplementedError("The size of its slices may not vary. Use a fixed size.")
    for column in reversed(range(width)) if sorts else ():
        order = Gather(0)(order, ArgSort()(Gather(0)(rows[:, column], order)))
    rows = Gather(0)(rows, order)
    differs = reduced(each.logical_or, each.not_equal(rows[1:], rows[:-1]), 1, False)
    is_first = pad(differs, [(1, 0)], constant_values=True)[:count]
    starts, numbers = _places(is_first), _running_count(call, is_first) - 1
    values, inverse = (
        Gather(0)(slices, Gather(0)(order, starts)),
        Scatter()(numbers, numbers, order),
    )
    lengths = ScatterAdd(0, sizes_of(starts)[0])(ones_like(numbers), numbers)
    if dim is None:
        return [values, reshaped(inverse, sizes_of(x)), lengths]
    return [moved(values, 0, dim), inverse, lengths]


def _asked_for(call: Call, results: list[Tensor]) -> list[Tensor]:
    """A result that was not asked for is an empty vector."""
    return [
        zeros([0], x.dtype)
        if example.dim() == 1 and isinstance(size := example.shape[0], int) and not size
        else x
        for x, example in zip(results, call.result, strict=False)
    ]


@converts("_unique", "_unique2")
def unique(call: Call, x: Tensor, *options: bool) -> list[Tensor]:
    return _asked_for(call, _runs(call, x, None, sorts=True))


@converts("unique_dim")
def unique_dim(call: Call, x: Tensor, dim: int, *options: bool) -> list[Tensor]:
    return _asked_for(call, _runs(call, x, dim, sorts=True))


@converts("unique_consecutive")
def unique_consecutive(
    call: Call, x: Tensor, inverse: bool, counts: bool, dim: int | None
) -> list[Tensor]:
    return _asked_for(call, _runs(call, x, dim, sorts=False))
