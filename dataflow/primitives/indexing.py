"""Reading and accumulating by index. A `CheckRange` beside each reports a bad index."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from dataflow import shapes
from dataflow.primitives.base import Primitive, Sharding, require_kinds
from dataflow.primitives.elementwise import add
from dataflow.primitives.movement import sizes_of
from dataflow.shapes import Size, TensorType
from dataflow.tensor import Tensor


@dataclass(frozen=True)
class Gather(Primitive):
    """(table, indices) -> the table with `axis` replaced by the indices' axes.

    An index out of range reads the nearest valid position.
    """

    axis: int

    def infer(self, *operands: TensorType) -> TensorType:
        table, indices = operands
        require_kinds("iu", indices)
        if indices.shape is None:
            return table.with_shape(None)
        return table.with_shape(shapes.replaced(table.shape, self.axis, *indices.shape))

    def evaluate(self, *operands: np.ndarray) -> Any:
        table, indices = operands
        return np.take(table, indices.astype(np.int64), self.axis, mode="clip")

    def gradient(self, index: int, grad: Tensor, result: Tensor, *operands: Tensor) -> Any:
        table, indices = operands
        return ScatterAdd(self.axis, sizes_of(table)[self.axis])(grad, indices)

    def shardings(self, result: TensorType, *operands: TensorType) -> Iterator[Sharding]:
        table, indices = operands
        for axis in range(indices.rank):
            yield Sharding((None, axis), self.axis + axis)
        for in_table, in_gathered in _other_axes(self.axis, table, indices):
            yield Sharding((in_table, None), in_gathered)


@dataclass(frozen=True)
class ScatterAdd(Primitive):
    """(updates, indices) -> a table of zeros, `length` long on `axis`, with the updates added.

    It is the reverse of `Gather`. An update whose index is out of range is dropped.
    """

    axis: int
    length: Size

    has_sizes = True

    def infer(self, *operands: TensorType) -> TensorType:
        updates, indices = operands
        require_kinds("iuf", updates)
        require_kinds("iu", indices)
        if updates.shape is None or indices.shape is None:
            return updates.with_shape(None)
        stop = self.axis + indices.rank
        shapes.merge(updates.shape[self.axis : stop], indices.shape)
        length = shapes.known([self.length])
        return updates.with_shape(updates.shape[: self.axis] + length + updates.shape[stop:])

    def evaluate(self, *operands: np.ndarray) -> Any:
        updates, indices = operands
        before, after = updates.shape[: self.axis], updates.shape[self.axis + indices.ndim :]
        wide = np.float64 if updates.dtype.kind == "f" else updates.dtype
        table = np.zeros((*before, self.length, *after), wide)
        valid = (indices.ravel() >= 0) & (indices.ravel() < self.length)
        kept = updates.reshape(*before, indices.size, *after).compress(valid, self.axis)
        np.add.at(table, (*[slice(None)] * self.axis, indices.ravel()[valid]), kept)  # type: ignore[arg-type]
        return table.astype(updates.dtype, copy=False)

    def gradient(self, index: int, grad: Tensor, result: Tensor, *operands: Tensor) -> Any:
        return Gather(self.axis)(grad, operands[1])

    def flops(self, result: TensorType, *operands: TensorType) -> int:
        return operands[0].size

    def shardings(self, result: TensorType, *operands: TensorType) -> Iterator[Sharding]:
        updates, indices = operands
        # Gathering a few updates moves fewer bytes than adding up a large table from every piece.
        if updates.nbytes >= result.nbytes:
            for axis in range(indices.rank):
                yield Sharding((self.axis + axis, axis), add)
        for in_table, in_gathered in _other_axes(self.axis, result, indices):
            yield Sharding((in_gathered, None), in_table)


def _other_axes(indexed: int, table: TensorType, indices: TensorType) -> Iterator[tuple[int, int]]:
    """Each axis of a table that is not indexed, with its place among the gathered axes."""
    for axis in range(table.rank):
        if axis != indexed:
            yield axis, axis if axis < indexed else axis + indices.rank - 1
