"""Embeddings, and bags of them."""

from __future__ import annotations

from typing import Any

from dataflow import dtypes
from dataflow.core.shapes import Size
from dataflow.core.tensor import Tensor
from dataflow.ops.control import checked
from dataflow.ops.creation import fill, ones_like, zeros
from dataflow.ops.indexing.gathers import gather
from dataflow.ops.indexing.positions import as_position, counted, swapped, wide
from dataflow.ops.math import maximum
from dataflow.ops.precision import as_type, widened
from dataflow.ops.reductions import reduce_max, reduce_sum
from dataflow.primitives import elementwise as each
from dataflow.primitives.boundary import CheckRange
from dataflow.primitives.elementwise import select
from dataflow.primitives.indexing import Gather, Scatter, ScatterAdd
from dataflow.primitives.movement import sizes_of
from dataflow.primitives.shaping import ExpandDims
from dataflow.primitives.sorting import Search
from dataflow.torch.registry import Call, converts

# PyTorch's numbers for a bag's `mode`.
_SUM, _MEAN, _MAX = range(3)
# A scatter drops the updates that have this index.
_NOWHERE = -1

_as_column = ExpandDims(-1)


@converts("embedding")
def embedding(call: Call, table: Tensor, indices: Tensor, *how: Any) -> Tensor:
    return gather(table, indices)


def _unless_padding(x: Tensor, indices: Tensor, padding: Size) -> Tensor:
    if isinstance(padding, int) and padding < 0:
        return x
    return select(each.equal(wide(indices), as_position(padding)), _NOWHERE, x)


@converts("embedding_dense_backward")
def embedding_backward(
    call: Call, grad: Tensor, indices: Tensor, length: Size, padding: Size, by_frequency: bool
) -> Tensor:
    rows, add_up = _unless_padding(indices, indices, padding), ScatterAdd(0, length)
    total = add_up(widened(grad), rows)
    if not by_frequency:
        return total
    return total / _as_column(maximum(add_up(ones_like(rows, total.dtype), rows), 1))


@converts("embedding_renorm")
def renormalised(call: Call, table: Tensor, indices: Tensor, limit: float, p: float) -> Tensor:
    rows = widened(gather(table, indices))
    if p == float("inf"):
        norms = reduce_max(abs(rows), -1, keepdims=True)
    else:
        norms = reduce_sum(abs(rows) ** p, -1, keepdims=True) ** (1 / p)
    shorter = select(norms > limit, rows * (limit / (norms + 1e-7)), rows)
    return Scatter()(table, as_type(shorter, table.dtype), indices)


def _bags_of(indices: Tensor, offsets: Tensor, count: Size, padding: Size) -> Tensor:
    """The bag that each index is in. Padding is in none, nor is what follows a closing offset."""
    length = sizes_of(indices)[0]
    starts = wide(checked(offsets, CheckRange("Offset", length + 1)))
    bags = wide(Search(inclusive=True)(starts, counted(length))) - 1
    return _unless_padding(select(bags < count, bags, _NOWHERE), indices, padding)


@converts("_embedding_bag", "_embedding_bag_forward_only")
def embedding_bag(
    call: Call,
    table: Tensor,
    indices: Tensor,
    offsets: Tensor,
    by_frequency: bool,
    mode: int,
    is_sparse: bool,
    weights: Tensor | None,
    has_last_offset: bool,
    padding: Size,
) -> list[Tensor | None]:
    """The backward operators work the bags out again, and read only where each maximum lay."""
    count, width = call.shape()
    bags, rows = _bags_of(indices, offsets, count, padding), widened(gather(table, indices))
    rows = rows if weights is None else rows * _as_column(widened(weights))
    add_up = ScatterAdd(0, count)
    sizes = _as_column(add_up(ones_like(bags, rows.dtype), bags))
    unread = [zeros(call.shape(number), indices.dtype) for number in (1, 2, 3)]
    if mode != _MAX:
        total = add_up(rows, bags)
        return [total / maximum(sizes, 1) if mode == _MEAN else total, *unread]
    largest = Scatter(each.maximum)(fill([count, width], rows._like(-float("inf"))), rows, bags)
    length = as_position(sizes_of(indices)[0])
    has_won = each.equal(rows, Gather(0)(largest, bags))
    places = select(has_won, _as_column(counted(sizes_of(indices)[0])), length)
    first = Scatter(each.minimum)(fill([count, width], length), places, bags)
    winners = select(sizes > 0, Gather(0)(wide(indices), first), _NOWHERE)
    return [select(sizes > 0, largest, 0), *unread[:2], winners]


@converts("_embedding_bag_backward")
def embedding_bag_backward(
    call: Call,
    grad: Tensor,
    indices: Tensor,
    offsets: Tensor,
    bag_numbers: Tensor,
    bag_sizes: Tensor,
    winners: Tensor,
    length: Size,
    by_frequency: bool,
    mode: int,
    is_sparse: bool,
    weights: Tensor | None,
    padding: Size,
) -> Tensor:
    g, count = widened(grad), sizes_of(grad)[0]
    if mode == _MAX:
        return swapped(ScatterAdd(1, length, 1)(swapped(g, 0, 1), swapped(winners, 0, 1)), 0, 1)
    bags = _bags_of(indices, offsets, count, padding)
    if mode == _MEAN:
        g /= _as_column(maximum(ScatterAdd(0, count)(ones_like(bags, g.dtype), bags), 1))
    rows = Gather(0)(g, bags)
    rows = rows if weights is None else rows * _as_column(widened(weights))
    used = select(bags < 0, _NOWHERE, as_type(indices, dtypes.int64))
    return embedding_backward(call, rows, used, length, _NOWHERE, by_frequency)


@converts("_embedding_bag_per_sample_weights_backward")
def bag_weights_backward(
    call: Call, grad: Tensor, table: Tensor, indices: Tensor, offsets: Tensor, *how: Any
) -> Tensor:
    bags = _bags_of(indices, offsets, sizes_of(grad)[0], how[-1])
    terms = widened(Gather(0)(grad, bags)) * widened(Gather(0)(table, indices))
    return select(bags < 0, 0, reduce_sum(terms, 1))
