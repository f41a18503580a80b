"""Operators that order and search. NaN is larger than any number, and ties keep their order."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from dataflow import dtypes
from dataflow.core.shapes import Size
from dataflow.core.tensor import Tensor
from dataflow.ops.bits import invert
from dataflow.primitives import elementwise as each
from dataflow.primitives.elementwise import select
from dataflow.primitives.movement import sizes_of
from dataflow.primitives.reduction import ArgReduce, Reduce
from dataflow.primitives.scan import Scan
from dataflow.primitives.sorting import ArgSort, Search
from dataflow.torch.ops.creation import filled
from dataflow.torch.ops.elementwise import is_nan
from dataflow.torch.ops.indexing import in_range
from dataflow.torch.ops.logic import promoted
from dataflow.torch.ops.reductions import ordered
from dataflow.torch.ops.scatters import along
from dataflow.torch.ops.shapes import at_least_vector, flattened, moved, part, reshaped
from dataflow.torch.registry import Call, converts

# Ranks this far apart add under 0.5% of a rank to a log-sum-exp. float32 holds so many of them.
_RANK_SPACING = 4
_MOST_SINGLE_RANKS = 2**18


def _picked(call: Call, x: Tensor, dim: int, pick: Callable[[Tensor], Tensor]) -> list[Tensor]:
    """Values and positions along `dim`, given how to pick positions along the last axis."""
    rows = moved(at_least_vector(ordered(call, x)), dim, -1)
    positions = pick(rows)
    found = [moved(y, -1, dim) for y in (along(rows, -1, positions), positions)]
    return (
        found
        if found[0]._type.rank == call.result[0].dim()
        else [reshaped(y, call.shape()) for y in found]
    )


@converts("sort.default", "sort.stable")
def sort(
    call: Call, x: Tensor, dim: int = -1, descending: bool = False, *, stable: bool | None = None
) -> list[Tensor]:
    return _picked(call, x, dim, ArgSort(descending))


@converts("topk")
def topk(call: Call, x: Tensor, k: Size, dim: int, largest: bool, sorted: bool) -> list[Tensor]:
    return _picked(call, x, dim, ArgSort(largest, k if x._type.rank else 1))


@converts("kthvalue")
def kthvalue(call: Call, x: Tensor, k: Size, dim: int, keepdim: bool) -> list[Tensor]:
    return _picked(call, x, dim, lambda rows: part(ArgSort(keep=k)(rows), -1, -1, None))


def _middle(call: Call, rows: Tensor, skips_nan: bool) -> Tensor:
    """The lower of the two middle elements. NaNs are sorted last, so the first follows the rest."""
    count = Reduce(each.add, (-1,))(call.operand(~is_nan(rows), dtypes.int64))
    rank = each.relu(count - 1) // 2
    if not skips_nan:
        rank = select(count < sizes_of(rows)[-1], count, rank)
    return along(ArgSort()(rows), -1, rank)


def _median(name: str, skips_nan: bool) -> None:
    @converts(f"{name}.dim")
    def along_axis(call: Call, x: Tensor, dim: int, keepdim: bool) -> list[Tensor]:
        return _picked(call, x, dim, lambda rows: _middle(call, rows, skips_nan))

    @converts(f"{name}.default")
    def overall(call: Call, x: Tensor) -> Tensor:
        if 0 in x._type.shape:
            return filled(call, float("nan"))
        row = flattened(x)
        return reshaped(along(row, 0, _middle(call, row, skips_nan)), ())


_median("median", skips_nan=False)
_median("nanmedian", skips_nan=True)


def _commonest(rows: Tensor) -> Tensor:
    """The last position of the smallest among the commonest values."""
    order = ArgSort()(rows)
    values = along(rows, -1, order)
    ends = Search(inclusive=True)(values, values)
    counts = select(is_nan(values), 1, ends - Search()(values, values))
    return along(order, -1, along(ends, -1, ArgReduce(True, -1)(counts)) - 1)


@converts("mode")
def mode(call: Call, x: Tensor, dim: int, keepdim: bool) -> list[Tensor]:
    return _picked(call, x, dim, _commonest)


def _running_largest(call: Call, rows: Tensor) -> Tensor:
    """The last position of the largest element so far.

    No scan takes maxima. But no two ranks are equal, so their log-sum-exp rounds to the largest.
    """
    order, length = ArgSort()(rows), rows._type.shape[-1]
    is_short = length is not None and length <= _MOST_SINGLE_RANKS
    ranks = call.operand(ArgSort()(order), dtypes.float32 if is_short else dtypes.float64)
    highest = each.rint(Scan("logsumexp", -1)(ranks * _RANK_SPACING) / _RANK_SPACING)
    return along(order, -1, call.operand(highest, dtypes.int32))


@converts("cummax")
def cummax(call: Call, x: Tensor, dim: int) -> list[Tensor]:
    return _picked(call, x, dim, lambda rows: _running_largest(call, rows))


@converts("cummin")
def cummin(call: Call, x: Tensor, dim: int) -> list[Tensor]:
    reverse = each.negative if x.dtype.is_floating else invert
    return _picked(call, x, dim, lambda rows: _running_largest(call, reverse(rows)))


def _searched(call: Call, rows: Tensor, values: Any, right: bool) -> Tensor:
    dtype = promoted(call.example(0), call.example(1))
    rows, values = (ordered(call, call.operand(x, dtype)) for x in (rows, values))
    is_shared = rows._type.rank == 1 and values._type.rank != 1
    found = Search(inclusive=right)(rows, flattened(values) if is_shared else values)
    if dtype.is_floating and not right:
        found = select(
            is_nan(flattened(values) if is_shared else values),
            call.operand(sizes_of(rows)[-1], found.dtype),
            found,
        )
    return reshaped(found, call.shape()) if is_shared else found


@converts("searchsorted")
def searchsorted(
    call: Call,
    rows: Tensor,
    values: Any,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    if sorter is not None:
        rows = along(rows, -1, in_range(sorter, sizes_of(rows)[-1]))
    return _searched(call, rows, values, right or side == "right")


@converts("bucketize")
def bucketize(
    call: Call, values: Any, rows: Tensor, *, out_int32: bool = False, right: bool = False
) -> Tensor:
    return _searched(call, rows, values, right)
