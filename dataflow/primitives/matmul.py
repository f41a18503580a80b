"""The matrix product."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from dataflow.core import shapes
from dataflow.core.shapes import TensorType
from dataflow.core.tensor import Tensor
from dataflow.errors import BadValueError
from dataflow.primitives.base import Contraction, Emit, Sharding, require_kinds
from dataflow.primitives.elementwise import add
from dataflow.primitives.movement import Broadcast, Reshape, Transpose, sizes_of
from dataflow.primitives.window import accumulator

if TYPE_CHECKING:
    from dataflow.ir.nodes import Node
    from dataflow.primitives.batching import Batch, Operand


@dataclass(frozen=True)
class MatMul(Contraction):
    """Multiplies over the last two axes. Leading axes broadcast; once lowered they are equal.

    Only `passes/products.py` sets `row_axes`, once gradients have been taken.
    """

    transpose_a: bool = False
    transpose_b: bool = False
    # For a, b and the result, where the second last axis is stored. The others keep their order.
    row_axes: tuple[int, int, int] = (-2, -2, -2)

    broadcasts = True

    def infer(self, *operands: TensorType) -> TensorType:
        summed = self.as_summed(operands)
        require_kinds("iuf", *summed)
        if min(x.rank for x in operands) < 2:
            raise BadValueError("Both operands need at least two axes.")
        a, b = (
            x.with_shape(moved(x.shape, axis, -2))
            for x, axis in zip(summed, self.row_axes, strict=False)
        )
        rows, inner = a.shape[:-3:-1] if self.transpose_a else a.shape[-2:]
        other, columns = b.shape[:-3:-1] if self.transpose_b else b.shape[-2:]
        if None not in (inner, other) and inner != other:
            raise BadValueError(f"The inner sizes differ: {inner} and {other}.")
        shape = (*shapes.broadcast(a.shape[:-2], b.shape[:-2]), rows, columns)
        return a.with_shape(moved(shape, -2, self.row_axes[2]))

    def evaluate(self, *operands: np.ndarray) -> Any:
        wide = (x.astype(accumulator(x.dtype), copy=False) for x in operands)
        a, b = (np.moveaxis(x, axis, -2) for x, axis in zip(wide, self.row_axes, strict=False))
        product = (a.mT if self.transpose_a else a) @ (b.mT if self.transpose_b else b)
        return np.moveaxis(product, -2, self.row_axes[2])

    def gradient(self, index: int, grad: Tensor, result: Tensor, *operands: Tensor) -> Any:
        a, b = operands
        flip_a, flip_b = self.transpose_a, self.transpose_b
        if index == 0:
            return MatMul(flip_b, True)(b, grad) if flip_a else MatMul(False, not flip_b)(grad, b)
        return MatMul(True, flip_a)(grad, a) if flip_b else MatMul(not flip_a, False)(a, grad)

    def flops(self, result: TensorType, *operands: TensorType) -> int:
        return 2 * result.size * operands[0].shape[self.row_axes[0] if self.transpose_a else -1]

    def shardings(self, result: TensorType, *operands: TensorType) -> Iterator[Sharding]:
        rows, columns = result.rank - 2, result.rank - 1
        a_rows, a_inner = (columns, rows) if self.transpose_a else (rows, columns)
        b_inner, b_columns = (columns, rows) if self.transpose_b else (rows, columns)
        a, b, out = (moved(range(result.rank), axis, -2) for axis in self.row_axes)
        for axis in range(rows):
            yield Sharding((a[axis], b[axis]), out[axis])
        yield Sharding((a[a_rows], None), out[rows])
        yield Sharding((None, b[b_columns]), out[columns])
        yield Sharding((a[a_inner], b[b_inner]), add)

    def vmap(self, batch: Batch, *operands: Any) -> Operand | None:
        is_plain = not self.transpose_a and operands[1]._type.rank == 2
        if is_plain and (by_rows := batch.on_rows(self, operands, [0])):
            return by_rows
        for at, (x, other) in enumerate([operands, operands[::-1]]):
            # Broadcasting would copy a shared operand for each group.
            is_alone = isinstance(other, Tensor) and other._type.rank >= x._type.rank
            if is_alone and (other._type.rank == 2 or other._type.shape[0] != 1):
                return batch.from_stacked(self._folded(at, x.stacked(other._type.rank), other))
        return batch.broadcasting(self, operands, core=2)

    def _folded(self, at: int, stacked: Tensor, other: Tensor) -> Tensor:
        """One product, with the groups of operand `at` merged into its axis that is not summed."""
        rank, kept = stacked._type.rank, at - 2
        free = -3 - kept if (self.transpose_a, self.transpose_b)[at] else kept
        (groups, *sizes), length = sizes_of(stacked), sizes_of(stacked)[free]
        sizes[free] = groups * length
        x = Reshape(tuple(sizes))(Transpose(moved(range(rank), -rank, free - 1))(stacked))
        product = self(other, x) if at else self(x, other)
        split = shapes.replaced(sizes_of(product), rank - 1 + kept, groups, length)
        return Transpose(moved(range(rank), kept - 1, -rank))(Reshape(split)(product))

    def lower(self, emit: Emit, *operands: Node) -> Node:
        if self.row_axes != MatMul.row_axes:
            return emit(self, *operands)
        batch = shapes.broadcast(*(x.type.shape[:-2] for x in operands))
        return emit(self, *(Broadcast(batch + x.type.shape[-2:]).lower(emit, x) for x in operands))


def moved(items: Iterable[Any], source: int, target: int) -> tuple[Any, ...]:
    """The items, with one of them moved. Both positions count from the end."""
    rest = list(items)
    item = rest.pop(source)
    rest.insert(len(rest) + 1 + target, item)
    return tuple(rest)
