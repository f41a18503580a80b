"""Reading and writing by index. A `CheckRange` beside each reports a bad index."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from dataflow import dtypes
from dataflow.core import shapes
from dataflow.core.shapes import Shape, Size, TensorType, describe
from dataflow.core.tensor import Tensor
from dataflow.errors import BadValueError
from dataflow.primitives import elementwise as each
from dataflow.primitives.base import Emit, Primitive, Sharding, require_kinds
from dataflow.primitives.elementwise import Cast, Function, select
from dataflow.primitives.movement import Broadcast, Reshape, ReshapeLike, SizeOf, sizes_of
from dataflow.primitives.shaping import BroadcastLike, ExpandDims, Squeeze
from dataflow.primitives.sorting import sorting_bytes
from dataflow.primitives.sources import Iota
from dataflow.primitives.standalone import Standalone
from dataflow.support.symbolic.size import estimate

if TYPE_CHECKING:
    from dataflow.ir.nodes import Node
    from dataflow.primitives.batching import Batch, Operand

# With more updates than this to a table, sums are compensated and a kernel may sort the indices.
# A running float32 sum of this many equal terms is off by at most 3e-5 of itself.
FEW_UPDATES = 1024
# A GPU combines this many sorted updates to one row ahead, so that no work-item has a long run.
UPDATES_A_BUNDLE = 256


@dataclass(frozen=True)
class Gather(Primitive):
    """(table, indices) -> the table with `axis` replaced by the indices' axes.

    The first `batch` axes of the two are shared: each part of the table has indices of its own.
    An index out of range reads the nearest valid position.
    """

    axis: int
    batch: int = 0

    def infer(self, *operands: TensorType) -> TensorType:
        table, indices = operands
        require_kinds("iu", indices)
        if indices.shape is None:
            return table.with_shape(None)
        _require_axes(self.axis, self.batch, table.rank, indices)
        shared = shapes.merge(table.shape[: self.batch], indices.shape[: self.batch])
        shape = shapes.replaced(table.shape, self.axis, *indices.shape[self.batch :])
        return table.with_shape(shared + shape[self.batch :])

    def evaluate(self, *operands: np.ndarray) -> Any:
        table, indices = operands
        rows = indices.astype(np.int64)
        if not self.batch:
            return np.take(table, rows, self.axis, mode="clip")
        blocks = _in_blocks(table, self.batch, self.axis, self.axis + 1)
        rows = rows.clip(0, blocks.shape[2] - 1).reshape(len(blocks), 1, -1, 1)
        shape = shapes.replaced(table.shape, self.axis, *indices.shape[self.batch :])
        return np.take_along_axis(blocks, rows, 2).reshape(shape)

    def gradient(self, index: int, grad: Tensor, result: Tensor, *operands: Tensor) -> Any:
        table, indices = operands
        return ScatterAdd(self.axis, sizes_of(table)[self.axis], self.batch)(grad, indices)

    def densely(self, table: Tensor, indices: Tensor) -> Tensor:
        """Add it in a form whose gradient is a tensor, and not an IndexedSlices."""
        if self.axis:
            return self(table, indices)
        return Squeeze((0,))(Gather(1)(ExpandDims(0)(table), indices))

    def shardings(self, result: TensorType, *operands: TensorType) -> Iterator[Sharding]:
        table, indices = operands
        for axis in range(self.batch, indices.rank):
            yield Sharding((None, axis), self.axis + axis - self.batch)
        for in_table, in_indices, in_rows in _other_axes(self.axis, self.batch, table, indices):
            yield Sharding((in_table, in_indices), in_rows)

    def vmap(self, batch: Batch, *operands: Any) -> Operand | None:
        table, indices = operands
        if not self.axis and isinstance(indices, Tensor):
            return batch.from_stacked(Gather(1)(table.stacked(), indices))
        if not self.axis and isinstance(table, Tensor):
            by_rows = batch.on_rows(self, operands, [1])
            return by_rows or batch.from_stacked(self(table, indices.stacked()))
        return _batched_by_blocks(self, batch, operands)


@dataclass(frozen=True)
class ScatterAdd(Standalone):
    """(updates, indices) -> a table of zeros, `length` long on `axis`, with the updates added.

    It is the reverse of `Gather`. An update whose index is out of range is dropped.
    """

    axis: int
    length: Size
    batch: int = 0

    has_sizes = True

    def infer(self, *operands: TensorType) -> TensorType:
        updates, indices = operands
        require_kinds("iuf", updates)
        require_kinds("iu", indices)
        length = shapes.known([self.length])
        if (length[0] or 0) < 0:
            raise BadValueError(f"The result cannot have {self.length} rows.")
        if updates.shape is None or indices.shape is None:
            return updates.with_shape(None)
        stop = self.axis + indices.rank - self.batch
        _require_axes(self.axis, self.batch, updates.rank + self.axis - stop + 1, indices)
        shapes.merge(updates.shape[: self.batch] + updates.shape[self.axis : stop], indices.shape)
        return updates.with_shape(updates.shape[: self.axis] + length + updates.shape[stop:])

    def evaluate(self, *operands: np.ndarray) -> Any:
        updates, indices = operands
        stop = self.axis + indices.ndim - self.batch
        blocks = _in_blocks(updates, self.batch, self.axis, stop)
        wide = np.float64 if updates.dtype.kind == "f" else updates.dtype
        table = np.zeros(shapes.replaced(blocks.shape, 2, self.length), wide)
        rows = indices.reshape(len(blocks), -1)
        parts, places = np.nonzero((rows >= 0) & (rows < self.length))
        where: Any = (parts, slice(None), rows[parts, places].astype(np.int64))
        np.add.at(table, where, blocks[parts, :, places].astype(wide))
        shape = (*updates.shape[: self.axis], self.length, *updates.shape[stop:])
        return table.reshape(shape).astype(updates.dtype, copy=False)

    def gradient(self, index: int, grad: Tensor, result: Tensor, *operands: Tensor) -> Any:
        return _rows_or_zeros(Gather(self.axis, self.batch), grad, operands[1])

    def flops(self, result: TensorType, *operands: TensorType) -> int:
        return operands[0].size

    def scratch_bytes(self, result: TensorType, *operands: TensorType) -> int:
        return _scratch_bytes(each.add, result, operands[0], operands[1], self.batch)

    def shardings(self, result: TensorType, *operands: TensorType) -> Iterator[Sharding]:
        updates, indices = operands
        # Gathering a few updates moves fewer bytes than adding up a large table from every piece.
        if estimate(updates.nbytes) >= estimate(result.nbytes):
            for axis in range(self.batch, indices.rank):
                yield Sharding((self.axis + axis - self.batch, axis), each.add)
        for in_table, in_indices, in_rows in _other_axes(self.axis, self.batch, result, indices):
            yield Sharding((in_rows, in_indices), in_table)

    def vmap(self, batch: Batch, *operands: Any) -> Operand | None:
        return _batched_by_blocks(self, batch, operands)


@dataclass(frozen=True)
class Scatter(Standalone):
    """(table, updates, indices) -> the table, with `combine(row, update)` at each index in turn.

    With no `combine` the update replaces the row, so the last one wins. Indices count along `axis`
    from `start`, and an update whose index is outside the table is dropped.
    """

    combine: Function | None = None
    axis: int = 0
    start: int = 0

    overwrites = 0

    @property
    def kind(self) -> str:
        return f"scatter_{self.combine.name if self.combine else 'update'}"

    def infer(self, *operands: TensorType) -> TensorType:
        table, updates, indices = operands
        require_kinds("".join(self.combine.c) if self.combine else "biuf", table, updates)
        shapes.normal_axis(self.axis, table.rank)
        wanted = Gather(self.axis).infer(table, indices).shape
        try:
            shapes.merge(wanted, updates.shape)
        except BadValueError:
            raise BadValueError(
                f"These indices take updates of shape {describe(wanted)}, "
                f"not {describe(updates.shape)}."
            ) from None
        return table

    def evaluate(self, *operands: np.ndarray) -> Any:
        result = operands[0].copy()
        self.evaluate_in_place(result, *operands[1:])
        return result

    def evaluate_in_place(self, *operands: np.ndarray) -> None:
        table, updates, indices = operands
        blocks = _in_blocks(table, 0, self.axis, self.axis + 1)[0].swapaxes(0, 1)
        given = _in_blocks(updates, 0, self.axis, self.axis + indices.ndim)[0].swapaxes(0, 1)
        rows = indices.ravel().astype(np.int64) - self.start
        valid = (rows >= 0) & (rows < len(blocks))
        rows, given = rows[valid], given[valid]
        if self.combine is None:
            touched, from_end = np.unique(rows[::-1], return_index=True)
            blocks[touched] = given[len(rows) - 1 - from_end]
        else:
            touched, places = np.unique(rows, return_inverse=True)
            wide = np.float64 if table.dtype.kind == "f" else table.dtype
            ufunc: Any = self.combine.numpy
            ufunc.at(held := blocks[touched].astype(wide), places, given.astype(wide))
            blocks[touched] = held

    def gradient(self, index: int, grad: Tensor, result: Tensor, *operands: Tensor) -> Any:
        table, updates, indices = operands
        gather = Gather(self.axis)
        if self.combine in (each.maximum, each.minimum):
            return self._share_of_winners(index, grad, result, *operands)
        if index == 0:
            if self.combine is None:
                return self(grad, BroadcastLike()(grad._like(0), updates), indices)
            is_sum = self.combine in (each.add, each.subtract)
            return grad if is_sum else self(grad, updates, indices)
        if self.combine is None:
            is_last = _beside_rows(gather, table, self._is_last(table, indices))
            return select(is_last, gather.densely(grad, indices), 0)
        if self.combine is each.multiply:
            return _rows_or_zeros(gather, grad, indices) * self._other_factors(result, *operands)
        if self.combine is each.divide:
            return -_rows_or_zeros(gather, grad * result, indices) / updates
        return _rows_or_zeros(gather, grad if self.combine is each.add else -grad, indices)

    def vmap(self, batch: Batch, *operands: Any) -> Operand | None:
        """The groups' tables make one, in which each group's indices are offset."""
        if self.axis or self.start:
            return None
        table, updates, indices = map(batch.stack, operands)
        (groups, length, *_), rows = sizes_of(table), Cast(dtypes.int64)(indices)
        ones = (1,) * (rows._type.rank - 1)
        starts = table.graph._add(Iota(dtypes.int64, (groups, *ones), (length, *ones)))
        rows = select((rows >= 0) & (rows < length), rows + starts, -1)
        tables = batch.from_stacked(table)
        return tables.with_rows(self(tables.rows, updates, rows))

    def _is_last(self, table: Tensor, indices: Tensor) -> Tensor:
        """Whether each index is in range, and no later one equals it."""
        numbers = table.graph._add(Iota(dtypes.int64, (SizeOf()(indices),), (1,)))
        numbers = ReshapeLike()(numbers, indices)
        nobody = Broadcast((sizes_of(table)[self.axis],))(numbers._like(-1))
        return each.equal(Gather(0)(Scatter()(nobody, numbers, indices), indices), numbers)

    def _share_of_winners(
        self, index: int, grad: Tensor, result: Tensor, *operands: Tensor
    ) -> Tensor:
        """The elements that tie for a maximum or a minimum share its gradient evenly."""
        table, updates, indices = operands
        gather, number = Gather(self.axis), Cast(table.dtype)
        kept = number(each.equal(table, result))
        won = number(each.equal(updates, gather.densely(result, indices)))
        winners = Scatter(each.add, self.axis)(kept, won, indices)
        share = grad / each.maximum(winners, winners._like(1))
        return kept * share if index == 0 else won * _rows_or_zeros(gather, share, indices)

    def _other_factors(self, product: Tensor, *operands: Tensor) -> Tensor:
        """For each update, the product of the rest, with a gradient that is right at zeros too."""
        table, updates, indices = operands
        gather, add = Gather(self.axis), ScatterAdd(self.axis, sizes_of(table)[self.axis])
        is_zero = each.equal(updates, updates._like(0))
        safe, zeros = select(is_zero, 1, updates), select(is_zero, updates, 0)
        count = gather.densely(add(Cast(table.dtype)(is_zero), indices), indices)
        second_zero = gather.densely(add(zeros, indices), indices) - zeros
        other_zeros = select(count < 2, 1, select(count < 3, second_zero, 0))
        nonzero = gather.densely(self(table, safe, indices), indices)
        return select(is_zero, nonzero * other_zeros, gather.densely(product, indices) / safe)

    def flops(self, result: TensorType, *operands: TensorType) -> int:
        return operands[1].size if self.combine else 0

    def scratch_bytes(self, result: TensorType, *operands: TensorType) -> int:
        return _scratch_bytes(self.combine, result, operands[1], operands[2], 0)

    def bytes_in_place(self, result: TensorType, *operands: TensorType) -> int:
        return min(operands[1].nbytes, result.nbytes)

    def shardings(self, result: TensorType, *operands: TensorType) -> Iterator[Sharding]:
        yield Sharding((self.axis, None, None), self.axis)
        for in_table, _, in_rows in _other_axes(self.axis, 0, result, operands[2]):
            yield Sharding((in_table, in_rows, None), in_table)

    def piece(self, shape: Shape, axis: int, start: int) -> Primitive:
        return replace(self, start=self.start + start) if axis == self.axis else self

    def lower(self, emit: Emit, *operands: Node) -> Node:
        table, updates, indices = operands
        if not updates.type.size:
            return table
        if self.combine is not each.subtract:
            return emit(self, *operands)
        zero = emit.constant(np.zeros((), updates.type.dtype.dtype))
        negated = emit(each.subtract, zero, updates)
        return emit(replace(self, combine=each.add), table, negated, indices)


def keeps_errors(combine: Function | None, table: TensorType, updates: TensorType) -> bool:
    """Whether a long sum has room for a table of rounding errors, which spares a CPU the sort."""
    return combine is each.add and table.dtype.is_floating and table.size <= 4 * updates.size


def _scratch_bytes(
    combine: Function | None,
    table: TensorType,
    updates: TensorType,
    indices: TensorType,
    batch: int,
) -> int:
    if math.prod(indices.shape[batch:]) <= FEW_UPDATES:
        return 0
    errors = table.nbytes if keeps_errors(combine, table, updates) else 0
    return max(errors, sorting_bytes(indices) + updates.nbytes // UPDATES_A_BUNDLE)


def _batched_by_blocks(primitive: Gather | ScatterAdd, batch: Batch, operands: Any) -> Operand:
    """The groups join the rows of an axis before the indexed one, or are one more shared axis."""
    which = [0, 1] if primitive.batch else [0]
    by_rows = batch.on_rows(primitive, operands, which) if primitive.axis else None
    shifted = replace(primitive, axis=primitive.axis + 1, batch=primitive.batch + 1)
    return by_rows or batch.on_stacked(shifted, operands)


def _require_axes(axis: int, batch: int, rank: int, indices: TensorType) -> None:
    """`rank` is the table's."""
    if not 0 <= axis < rank:
        raise BadValueError(f"Axis {axis} is out of range for rank {rank}.")
    if not 0 <= batch <= min(axis, indices.rank):
        raise BadValueError(f"It cannot have {batch} batch axes, with axis {axis} and {indices}.")


def _in_blocks(x: np.ndarray, batch: int, start: int, stop: int) -> np.ndarray:
    """`x` with four axes: the shared ones, those before `start`, those up to `stop`, the rest."""
    parts = x.shape[:batch], x.shape[batch:start], x.shape[start:stop], x.shape[stop:]
    return x.reshape([math.prod(part) for part in parts])


def _rows_or_zeros(gather: Gather, table: Tensor, indices: Tensor) -> Tensor:
    """The rows at these indices, with zeros for those that a scatter drops."""
    rows = Cast(dtypes.int64)(indices)
    inside = (rows >= 0) & (rows < sizes_of(table)[gather.axis])
    return select(_beside_rows(gather, table, inside), gather.densely(table, indices), 0)


def _beside_rows(gather: Gather, table: Tensor, x: Tensor) -> Tensor:
    """`x`, which has the indices' shape, shaped to broadcast against the rows gathered."""
    sizes, batch = sizes_of(x), gather.batch
    before, after = (1,) * (gather.axis - batch), (1,) * (table._type.rank - gather.axis - 1)
    return Reshape((*sizes[:batch], *before, *sizes[batch:], *after))(x)


def _other_axes(
    indexed: int, batch: int, table: TensorType, indices: TensorType
) -> Iterator[tuple[int, int | None, int]]:
    """Each axis of a table that is not indexed, with its place in the indices and in the rows."""
    for axis in range(table.rank):
        if axis != indexed:
            in_rows = axis if axis < indexed else axis + indices.rank - batch - 1
            yield axis, axis if axis < batch else None, in_rows
