"""The matrix product."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from dataflow import shapes
from dataflow.errors import BadValueError
from dataflow.primitives.base import Emit, Primitive, Sharding, require_kinds
from dataflow.primitives.elementwise import add
from dataflow.primitives.movement import Broadcast
from dataflow.shapes import TensorType
from dataflow.tensor import Tensor

if TYPE_CHECKING:
    from dataflow.ir import Node


@dataclass(frozen=True)
class MatMul(Primitive):
    """Multiplies over the last two axes. Leading axes broadcast; once lowered they are equal."""

    transpose_a: bool = False
    transpose_b: bool = False

    broadcasts = True

    def infer(self, *operands: TensorType) -> TensorType:
        a, b = operands
        require_kinds("iuf", a, b)
        if min(a.rank, b.rank) < 2:
            raise BadValueError("Both operands need at least two axes.")
        rows, inner = a.shape[:-3:-1] if self.transpose_a else a.shape[-2:]
        other, columns = b.shape[:-3:-1] if self.transpose_b else b.shape[-2:]
        if None not in (inner, other) and inner != other:
            raise BadValueError(f"The inner sizes differ: {inner} and {other}.")
        return a.with_shape((*shapes.broadcast(a.shape[:-2], b.shape[:-2]), rows, columns))

    def evaluate(self, *operands: np.ndarray) -> Any:
        a, b = operands
        return (a.mT if self.transpose_a else a) @ (b.mT if self.transpose_b else b)

    def gradient(self, index: int, grad: Tensor, result: Tensor, *operands: Tensor) -> Any:
        a, b = operands
        flip_a, flip_b = self.transpose_a, self.transpose_b
        if index == 0:
            return MatMul(flip_b, True)(b, grad) if flip_a else MatMul(False, not flip_b)(grad, b)
        return MatMul(True, flip_a)(grad, a) if flip_b else MatMul(not flip_a, False)(a, grad)

    def flops(self, result: TensorType, *operands: TensorType) -> int:
        return 2 * result.size * operands[0].shape[-2 if self.transpose_a else -1]

    def shardings(self, result: TensorType, *operands: TensorType) -> Iterator[Sharding]:
        rows, columns = result.rank - 2, result.rank - 1
        a_rows, a_inner = (columns, rows) if self.transpose_a else (rows, columns)
        b_inner, b_columns = (columns, rows) if self.transpose_b else (rows, columns)
        for axis in range(rows):
            yield Sharding((axis, axis), axis)
        yield Sharding((a_rows, None), rows)
        yield Sharding((None, b_columns), columns)
        yield Sharding((a_inner, b_inner), add)

    def lower(self, emit: Emit, *operands: Node) -> Node:
        batch = shapes.broadcast(*(x.type.shape[:-2] for x in operands))
        return emit(self, *(Broadcast(batch + x.type.shape[-2:]).lower(emit, x) for x in operands))
