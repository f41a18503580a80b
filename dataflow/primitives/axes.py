"""Primitives on axes that are known only once lowering has their values. None survives it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from dataflow.core.shapes import Size, TensorType, normal_axis
from dataflow.core.tensor import Tensor
from dataflow.errors import BadValueError
from dataflow.primitives.base import Emit, Primitive
from dataflow.primitives.movement import Transpose
from dataflow.primitives.shaping import Identity

if TYPE_CHECKING:
    from dataflow.ir.nodes import Node
    from dataflow.primitives.batching import Batch, Operand


def are_known(sizes: Sequence[Size]) -> bool:
    return not any(isinstance(size, Tensor) for size in sizes)


def normal_axes(axes: Sequence[int], rank: int) -> tuple[int, ...]:
    normal = tuple(normal_axis(axis, rank) for axis in axes)
    if len(set(normal)) < len(normal):
        raise BadValueError(f"The axes {list(axes)} name one axis twice.")
    return normal


@dataclass(frozen=True)
class AxesLast(Primitive):
    """Its operand with `axes` moved to the end, in that order; or, going `back`, the reverse."""

    axes: tuple[Size, ...]
    back: bool = False

    has_sizes = True

    def infer(self, *operands: TensorType) -> TensorType:
        (x,) = operands
        if not are_known(self.axes):
            return x.with_shape((None,) * x.rank)
        return self._transpose(x.rank).infer(x)

    def gradient(self, index: int, grad: Tensor, result: Tensor, *operands: Tensor) -> Any:
        return AxesLast(self.axes, not self.back)(grad)

    def vmap(self, batch: Batch, *operands: Any) -> Operand | None:
        (x,), rank = operands, operands[0]._type.rank
        if are_known(self.axes):
            return self._transpose(rank).vmap(batch, x)
        checked = x.with_rows(HasAxes(axes=self.axes)(x.rows))
        shifted = replace(self, axes=tuple(axis % rank + 1 for axis in self.axes))
        return batch.on_stacked(shifted, [checked])

    def lower(self, emit: Emit, *operands: Node) -> Node:
        return self._transpose(operands[0].type.rank).lower(emit, *operands)

    def _transpose(self, rank: int) -> Transpose:
        last = normal_axes(self.axes, rank)
        order = [*(axis for axis in range(rank) if axis not in last), *last]
        return Transpose(tuple(np.argsort(order).tolist() if self.back else order))


@dataclass(frozen=True)
class HasAxes(Identity):
    """Its operand, of which `axes` must be distinct axes."""

    axes: tuple[Size, ...] = ()

    has_sizes = True

    def infer(self, *operands: TensorType) -> TensorType:
        if are_known(self.axes):
            normal_axes(self.axes, operands[0].rank)
        return operands[0]
