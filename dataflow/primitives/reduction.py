"""Reductions. Each keeps the reduced axes, with size one."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from dataflow import dtypes
from dataflow.core import shapes
from dataflow.core.shapes import TensorType
from dataflow.core.tensor import Tensor
from dataflow.errors import BadValueError
from dataflow.primitives import elementwise as each
from dataflow.primitives.base import Emit, Primitive, Sharding, axis_by_axis, require_kinds
from dataflow.primitives.elementwise import Cast, Function, select
from dataflow.primitives.movement import Reshape
from dataflow.primitives.shaping import BroadcastLike

if TYPE_CHECKING:
    from dataflow.ir.nodes import Node
    from dataflow.primitives.batching import Batch, Operand


def identity_of(combine: Function, dtype: dtypes.DType) -> Any:
    """The value that `combine` leaves every other unchanged by."""
    if combine is each.maximum:
        return -np.inf if dtype.is_floating else dtype.min
    if combine is each.minimum:
        return np.inf if dtype.is_floating else dtype.max
    return int(combine in (each.multiply, each.logical_and))


@dataclass(frozen=True)
class Reduce(Primitive):
    """Combines along `axes` by add, multiply, maximum, minimum, logical_and or logical_or.

    Once lowered the axes are sorted, non-negative and longer than one. Before, None means all.
    """

    combine: Function
    axes: Any

    @property
    def kind(self) -> str:
        return f"reduce_{self.combine.name}"

    def infer(self, *operands: TensorType) -> TensorType:
        (x,) = operands
        require_kinds("".join(self.combine.c), x)
        if x.shape is None:
            return x
        axes = self._normal_axes(x)
        return x.with_shape(1 if axis in axes else size for axis, size in enumerate(x.shape))

    def evaluate(self, *operands: np.ndarray) -> Any:
        (x,) = operands
        # NumPy adds along an outer axis one row at a time, which loses float32's accuracy.
        wide = np.float64 if x.dtype.kind == "f" else x.dtype
        ufunc: Any = self.combine.numpy
        return ufunc.reduce(x, self.axes, wide, keepdims=True).astype(x.dtype)

    def gradient(self, index: int, grad: Tensor, result: Tensor, *operands: Tensor) -> Any:
        (x,) = operands
        if self.combine is each.add:
            return BroadcastLike()(grad, x)
        if self.combine is each.multiply:
            return grad * self._product_of_others(x, result)
        winners = Cast(x.dtype)(each.equal(x, result))
        return winners * (grad / Reduce(each.add, self.axes)(winners))

    def vmap(self, batch: Batch, *operands: Any) -> Operand | None:
        axes = self._normal_axes(operands[0]._type)
        by_rows = batch.on_rows(self, operands) if 0 not in axes else None
        return by_rows or batch.on_stacked(replace(self, axes=tuple(a + 1 for a in axes)), operands)

    def _product_of_others(self, x: Tensor, product: Tensor) -> Tensor:
        """Without dividing by zero, and in a form whose own gradient is right at zeros too."""
        total = Reduce(each.add, self.axes)
        is_zero = each.equal(x, x._like(0))
        safe, zeros = select(is_zero, 1, x), select(is_zero, x, 0)
        count = total(Cast(x.dtype)(is_zero))
        other_zeros = select(count < 2, 1, select(count < 3, total(zeros) - zeros, 0))
        return select(is_zero, self(safe) * other_zeros, product / safe)

    def flops(self, result: TensorType, *operands: TensorType) -> int:
        return operands[0].size

    def shardings(self, result: TensorType, *operands: TensorType) -> Iterator[Sharding]:
        for axis in range(result.rank):
            yield Sharding((axis,), self.combine if axis in self.axes else axis)

    def lower(self, emit: Emit, *operands: Node) -> Node:
        (x,) = operands
        axes = tuple(axis for axis in self._normal_axes(x.type) if x.type.shape[axis] != 1)
        return emit(replace(self, axes=axes), x) if axes else x

    def over_nothing(self, result: TensorType) -> Any:
        return identity_of(self.combine, result.dtype)

    def _normal_axes(self, x: TensorType) -> list[int]:
        if self.axes is None:
            return list(range(x.rank))
        axes = sorted(shapes.normal_axis(axis, x.rank) for axis in self.axes)
        if len(set(axes)) < len(axes):
            raise BadValueError(f"The axes {list(self.axes)} name one axis twice.")
        return axes


@dataclass(frozen=True)
class Dot(Reduce):
    """The sums of a product that was written out. Each element of its row serves many of them."""


@dataclass(frozen=True)
class ArgReduce(Primitive):
    """The int64 position of the first largest (or smallest) element. NaN beats any number."""

    largest: bool
    axis: int

    @property
    def kind(self) -> str:
        return "argmax" if self.largest else "argmin"

    def infer(self, *operands: TensorType) -> TensorType:
        (x,) = operands
        require_kinds("iuf", x)
        if x.shape is None:
            return TensorType(dtypes.int64, None)
        axis = shapes.normal_axis(self.axis, x.rank)
        if x.shape[axis] == 0:
            raise BadValueError(f"Axis {axis} is empty.")
        return TensorType(dtypes.int64, shapes.replaced(x.shape, axis, 1))

    def evaluate(self, *operands: np.ndarray) -> Any:
        find = np.argmax if self.largest else np.argmin
        return find(operands[0], self.axis, keepdims=True).astype(np.int64)

    def flops(self, result: TensorType, *operands: TensorType) -> int:
        return 4 * operands[0].size

    def shardings(self, result: TensorType, *operands: TensorType) -> Iterator[Sharding]:
        return axis_by_axis(result, 1, but=[self.axis])

    def vmap(self, batch: Batch, *operands: Any) -> Operand | None:
        return batch.along_axis(self, operands)

    def lower(self, emit: Emit, *operands: Node) -> Node:
        return emit(replace(self, axis=self.axis % operands[0].type.rank), *operands)


@dataclass(frozen=True)
class SumLike(Primitive):
    """The reverse of broadcasting: its first operand, summed down to the shape of its second."""

    shape_operands = (1,)

    def infer(self, *operands: TensorType) -> TensorType:
        return operands[0].with_shape(operands[1].shape)

    def gradient(self, index: int, grad: Tensor, result: Tensor, *operands: Tensor) -> Any:
        return BroadcastLike()(grad, operands[0]) if index == 0 else None

    def lower(self, emit: Emit, *operands: Node) -> Node:
        x, like = operands
        target = (1,) * (x.type.rank - like.type.rank) + like.type.shape
        axes = tuple(axis for axis, size in enumerate(target) if size == 1)
        return Reshape(like.type.shape).lower(emit, Reduce(each.add, axes).lower(emit, x))
