"""Subscripts by tensors, and the operators that read or write whole slices by index.

An index out of range fails the run, as it raises in PyTorch.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from dataflow import dtypes
from dataflow.core import shapes
from dataflow.core.shapes import Size
from dataflow.core.tensor import Tensor
from dataflow.ops.control import checked
from dataflow.ops.indexing.positions import merged
from dataflow.ops.indexing.selection import true_indices
from dataflow.primitives import elementwise as each
from dataflow.primitives.boundary import CheckRange
from dataflow.primitives.bounds import CheckWithin
from dataflow.primitives.elementwise import Function, select
from dataflow.primitives.indexing import Gather, Scatter, ScatterAdd
from dataflow.primitives.movement import Broadcast, Reshaping, sizes_of
from dataflow.primitives.shaping import ExpandDims, Squeeze
from dataflow.primitives.sources import Constant, Iota
from dataflow.torch.ops.elementwise import is_number, scaled
from dataflow.torch.ops.shapes import (
    at_least_vector,
    axis_of,
    expanded,
    flattened,
    part,
    permuted,
    reshaped,
)
from dataflow.torch.ops.strided import inverse_of
from dataflow.torch.registry import Call, converts
from dataflow.torch.symbols import fixed, surely_equal

Indices = Sequence[Tensor | None]


def _unshaped(x: Tensor) -> Any:
    """The primitive that made the elements of `x`, whatever shape they were then given."""
    while isinstance(x.op._primitive, Reshaping | Broadcast):
        x = x.op.inputs[0]
    return x.op._primitive


def _is_within(index: Tensor, size: Size) -> bool:
    """Whether it is known now to hold only positions from 0 up to `size`."""
    source = _unshaped(index)
    if isinstance(source, Constant):
        return isinstance(size, int) and bool(((source.value >= 0) & (source.value < size)).all())
    if not (isinstance(source, Iota) and source.steps == (1,) and is_number(source.start, 0)):
        return False
    (length,) = source.shape
    return length is size or (isinstance(length, int) and isinstance(size, int) and length <= size)


def in_range(index: Tensor, size: Size) -> Tensor:
    return index if _is_within(index, size) else checked(index, CheckRange("Index", size))


def from_either_end(call: Call, index: Tensor, size: Size) -> Tensor:
    """Checked positions, of which the negative ones count from the end."""
    if _is_within(index, size):
        return call.operand(index, dtypes.int64)
    wide = call.operand(checked(index, CheckWithin("Index", -size, size)), dtypes.int64)
    return select(wide < 0, wide + size, wide)


def sizes_at(call: Call, position: int) -> tuple[Size, ...]:
    """An argument's sizes, in which those that are equal in every run are one tensor."""
    return tuple(map(call.shared.symbols, call.example(position).shape))


def is_zeros(x: Tensor) -> bool:
    source = _unshaped(x)
    return isinstance(source, Constant) and not source.value.any()


def combined(
    combine: Function | None,
    table: Tensor,
    updates: Tensor,
    rows: Tensor,
    axis: int,
    batch: int = 0,
) -> Tensor:
    """A scatter. Only a sum may have `batch` axes, and it takes neither bool nor float16."""
    if combine is not each.add or not (batch or is_zeros(table)):
        return Scatter(combine, axis)(table, updates, rows)
    # Each device can then add up its own part of the updates.
    totals = ScatterAdd(axis, sizes_of(table)[axis], batch)(updates, rows)
    return totals if is_zeros(table) else each.add(table, totals)


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (dtypes.bool, dtypes.uint8)


class _Subscript:
    """`x[indices]`, as one lookup along `axis` of a table in which the indexed axes are merged."""

    def __init__(self, call: Call, x: Tensor, indices: Indices, may_batch: bool = True) -> None:
        sizes, found = sizes_at(call, 0), {}
        self.batch = int(may_batch and _takes_each_row(call, indices))
        place = 0
        for index in indices:
            if index is not None and _is_mask(index):
                coordinates = true_indices(index)
                for column in range(index._type.rank):
                    found[place + column] = Squeeze((1,))(part(coordinates, 1, column, column + 1))
                place += index._type.rank - 1
            elif index is not None:
                found[place] = from_either_end(call, index, sizes[place])
            place += 1
        axes = list(found)
        is_adjacent = axes[-1] - axes[0] < len(axes)
        others = [axis for axis in range(len(sizes)) if axis not in found]
        self._order = list(range(len(sizes))) if is_adjacent else axes + others
        self._sizes = [sizes[axis] for axis in self._order]
        self.axis = self.batch + (axes[0] if is_adjacent else 0)
        first, *rest = axes[self.batch :]
        self.rows = found[first]
        for axis in rest:
            self.rows = self.rows * sizes[axis] + found[axis]
        if self.batch:
            rank = found[0]._type.rank
            trailing = (*[1] * rank, *sizes_of(self.rows))[-rank:][1:]
            self.rows = Broadcast((sizes[0], *trailing))(self.rows)
        self.table = merged(permuted(x, self._order), self.axis, self.axis + 1 + len(rest))

    def selected_sizes(self) -> tuple[Size, ...]:
        return shapes.replaced(sizes_of(self.table), self.axis, *sizes_of(self.rows)[self.batch :])

    def restored(self, table: Tensor) -> Tensor:
        return permuted(reshaped(table, self._sizes), inverse_of(self._order))


def _takes_each_row(call: Call, indices: Indices) -> bool:
    """Whether it is like `x[arange(len(x)), i]`, where each row has indices of its own."""
    examples = [x for x in call.example(1) if x is not None]
    if indices[0] is None or len(examples) < 2 or any(map(_is_mask, indices)):
        return False
    first, source, rows = examples[0], _unshaped(indices[0]), call.example(0).shape[0]
    return (
        _is_within(indices[0], sizes_at(call, 0)[0])
        and isinstance(source, Iota)
        and source.shape == sizes_at(call, 0)[:1]
        and first.dim() == max(x.dim() for x in examples) > 0
        and surely_equal(first.shape[0], rows)
        and fixed(rows) != 1
        and all(fixed(size) == 1 for size in first.shape[1:])
    )


@converts("index.Tensor", "_unsafe_index.Tensor", is_linear=True)
def index(call: Call, x: Tensor, indices: Indices) -> Tensor:
    at = _Subscript(call, x, indices)
    return Gather(at.axis, at.batch)(at.table, at.rows)


@converts("index_put", "_unsafe_index_put", "_index_put_impl", is_linear=True)
def index_put(
    call: Call, x: Tensor, indices: Indices, values: Tensor, accumulate: bool, unsafe: bool = False
) -> Tensor:
    dtype = call.working if accumulate else call.dtype
    table, updates = call.operand(x, dtype), call.operand(values, dtype)
    *skipped, mask = indices
    if mask is not None and _is_mask(mask) and not any(x is not None for x in skipped):
        untouched = x._type.rank - len(skipped) - mask._type.rank
        # Every selected slice gets the same, so their number need not be found.
        if all(size == 1 for size in values._type.shape[: values._type.rank - untouched]):
            updates = reshaped(updates, sizes_of(updates)[max(values._type.rank - untouched, 0) :])
            chosen = call.operand(mask, dtypes.bool)
            for _ in range(untouched):
                chosen = ExpandDims(-1)(chosen)
            return select(chosen, table + updates if accumulate else updates, table)
    at = _Subscript(call, table, indices, may_batch=accumulate and not call.dtype.is_bool)
    sizes = at.selected_sizes()
    if (spare := updates._type.rank - len(sizes)) > 0:
        updates = reshaped(updates, sizes_of(updates)[spare:])
    combine = summing(call) if accumulate else None
    return at.restored(
        combined(combine, at.table, expanded(updates, sizes), at.rows, at.axis, at.batch)
    )


def summing(call: Call) -> Function:
    """Bools are held as uint8, in which a long sum would wrap."""
    return each.maximum if call.dtype.is_bool else each.add


@converts("index_select", is_linear=True)
def index_select(call: Call, x: Tensor, dim: int, index: Tensor) -> Tensor:
    axis, table = axis_of(x, dim), at_least_vector(x)
    rows = in_range(at_least_vector(index), (*sizes_at(call, 0), 1)[axis])
    found = Gather(axis)(table, rows)
    return found if x._type.rank else reshaped(found, ())


def by_slices(
    call: Call, combine: Function | None, x: Tensor, dim: int, index: Tensor, source: Tensor
) -> Tensor:
    """`x`, with each slice of `source` along `dim` put at its checked index."""
    axis, table, rows = axis_of(x, dim), at_least_vector(x), at_least_vector(index)
    updates = expanded(source, shapes.replaced(sizes_of(table), axis, *sizes_of(rows)))
    result = combined(combine, table, updates, rows, axis)
    return result if x._type.rank else reshaped(result, ())


def length_of(call: Call, dim: int) -> Size:
    return (sizes_at(call, 0) or (1,))[dim]


@converts("index_add", is_linear=True)
def index_add(
    call: Call, x: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Any = 1
) -> Tensor:
    rows, updates = in_range(index, length_of(call, dim)), scaled(call, source, alpha)
    return by_slices(call, summing(call), call.operand(x), dim, rows, updates)


@converts("index_copy", is_linear=True)
def index_copy(call: Call, x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return by_slices(call, None, x, dim, in_range(index, length_of(call, dim)), source)


@converts("index_fill")
def index_fill(call: Call, x: Tensor, dim: int, index: Tensor, value: Any) -> Tensor:
    rows = from_either_end(call, index, length_of(call, dim))
    return by_slices(call, None, x, dim, rows, call.operand(value, call.dtype))


@converts("take", is_linear=True)
def take(call: Call, x: Tensor, index: Tensor) -> Tensor:
    return Gather(0)(flattened(x), from_either_end(call, index, math.prod(sizes_at(call, 0))))


@converts("put", is_linear=True)
def put(call: Call, x: Tensor, index: Tensor, source: Tensor, accumulate: bool) -> Tensor:
    rows = from_either_end(call, flattened(index), math.prod(call.shape()))
    table, updates = call.operands(flattened(x), flattened(source))
    combine = summing(call) if accumulate else None
    return reshaped(combined(combine, table, updates, rows, 0), call.shape())
