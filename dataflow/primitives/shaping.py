"""Shape operations that need not know a rank while building. None survives lowering."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from dataflow import dtypes
from dataflow.core import shapes
from dataflow.core.shapes import Shape, Size, TensorType
from dataflow.core.tensor import Tensor
from dataflow.errors import BadValueError
from dataflow.primitives.base import Emit, Primitive
from dataflow.primitives.movement import Broadcast, Concat, Reshape, Reshaping, sizes_of
from dataflow.support.symbolic.size import varies

if TYPE_CHECKING:
    from dataflow.ir.nodes import Node
    from dataflow.primitives.batching import Batch, Operand


@dataclass(frozen=True)
class Identity(Primitive):
    """Its operand, which must fit `shape`."""

    shape: Shape = None
    differentiable: bool = True

    def infer(self, *operands: TensorType) -> TensorType:
        return operands[0].with_shape(shapes.merge(operands[0].shape, self.shape))

    def gradient(self, index: int, grad: Tensor, result: Tensor, *operands: Tensor) -> Any:
        return grad if self.differentiable and index == 0 else None

    def vmap(self, batch: Batch, *operands: Any) -> Operand | None:
        (x,), shape = operands, (None, *self.shape[1:]) if self.shape else None
        return x.with_rows(replace(self, shape=shape)(x.rows))

    def lower(self, emit: Emit, *operands: Node) -> Node:
        return operands[0]


@dataclass(frozen=True)
class SameShape(Identity):
    """Its first operand, which must have the shape of its second."""

    shape_operands = (1,)

    def infer(self, *operands: TensorType) -> TensorType:
        return operands[0].with_shape(shapes.merge(operands[0].shape, operands[1].shape))

    def vmap(self, batch: Batch, *operands: Any) -> Operand | None:
        return batch.on_stacked(self, operands)


@dataclass(frozen=True)
class SameSizes(Identity):
    """Its operand, provided that two sizes are equal. `complaint` is formatted with them."""

    sizes: tuple[Size, Size] = (0, 0)
    complaint: str = ""

    has_sizes = True

    def infer(self, *operands: TensorType) -> TensorType:
        first, second = shapes.known(self.sizes)
        if None not in (first, second) and first != second:
            raise BadValueError(self.complaint.format(first, second))
        return operands[0]


def provided_equal(x: Tensor, first: Size, second: Size, complaint: str) -> Tensor:
    """`x`, after a check of two sizes: now where both are known, and otherwise in each plan."""
    check = SameSizes(sizes=(first, second), complaint=complaint)
    check.infer(x._type)
    return x if isinstance(first, int) and isinstance(second, int) else check(x)


@dataclass(frozen=True)
class ShapeOf(Primitive):
    # The type that its result is cast to, and must not wrap in.
    fits: dtypes.DType = dtypes.int64

    shape_operands = (0,)

    def infer(self, *operands: TensorType) -> TensorType:
        (x,) = operands
        for size in filter(None, x.shape or ()):
            shapes.require_held(size, self.fits)
        return TensorType(dtypes.int64, (None if x.shape is None else x.rank,))

    def lower(self, emit: Emit, *operands: Node) -> Node:
        shape = operands[0].type.shape
        if not any(map(varies, shape)):
            return emit.constant(np.array(shape, np.int64))
        return Concat(0).lower(emit, *(emit(Reshape((1,)), emit.scalar_of(size)) for size in shape))


@dataclass(frozen=True)
class Squeeze(Reshaping):
    """Drops axes of size one: those given, or all."""

    axes: tuple[int, ...] | None

    def infer(self, *operands: TensorType) -> TensorType:
        (x,) = operands
        if self.axes is None:
            return x.with_shape([size for size in x.shape if size != 1] if x.is_fixed else None)
        if x.shape is None:
            return x
        axes = {shapes.normal_axis(axis, x.rank) for axis in self.axes}
        for axis in axes:
            if x.shape[axis] not in (1, None):
                raise BadValueError(f"Axis {axis} has size {x.shape[axis]}, not 1.")
        return x.with_shape(size for axis, size in enumerate(x.shape) if axis not in axes)


@dataclass(frozen=True)
class ExpandDims(Reshaping):
    axis: int

    def infer(self, *operands: TensorType) -> TensorType:
        (x,) = operands
        if x.shape is None:
            return x
        axis = shapes.normal_axis(self.axis, x.rank + 1)
        return x.with_shape((*x.shape[:axis], 1, *x.shape[axis:]))


@dataclass(frozen=True)
class AlignRows(Reshaping):
    """Its first operand; if that is a vector, shaped to broadcast along the others' rows."""

    shape_operands = (1, 2)

    def infer(self, *operands: TensorType) -> TensorType:
        first, *others = operands
        if first.shape is not None and first.rank != 1:
            return first
        shape = shapes.broadcast(*(other.shape for other in others))
        if first.shape is None or shape is None:
            return first.with_shape(None)
        return first.with_shape(first.shape + (1,) * (len(shape) - 1))


@dataclass(frozen=True)
class BroadcastLike(Primitive):
    """Its first operand, broadcast to the shape of its second."""

    broadcasts = True
    shape_operands = (1,)

    def infer(self, *operands: TensorType) -> TensorType:
        return operands[0].with_shape(operands[1].shape)

    def gradient(self, index: int, grad: Tensor, result: Tensor, *operands: Tensor) -> Any:
        return grad if index == 0 else None

    def vmap(self, batch: Batch, *operands: Any) -> Operand | None:
        x, like = operands
        if isinstance(x, Tensor):
            return batch.broadcasting(self, operands)
        sizes = sizes_of(like) if isinstance(like, Tensor) else like.sizes
        return Broadcast(sizes).vmap(batch, x)

    def lower(self, emit: Emit, *operands: Node) -> Node:
        return Broadcast(operands[1].type.shape).lower(emit, operands[0])
