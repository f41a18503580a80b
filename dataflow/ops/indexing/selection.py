"""Ops whose results' sizes depend on the data.

The driver finds the positions, and the devices gather the values. What follows one of these ops is
planned once for each size that it gives.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from dataflow import dtypes
from dataflow.core import shapes
from dataflow.core.shapes import TensorType
from dataflow.core.tensor import Tensor
from dataflow.errors import BadValueError
from dataflow.ops.composite import composite
from dataflow.ops.control import checked
from dataflow.ops.creation import convert_to_tensor
from dataflow.ops.sizes import as_int
from dataflow.primitives.base import Primitive
from dataflow.primitives.boundary import CheckRange
from dataflow.primitives.elementwise import Cast, equal, not_equal
from dataflow.primitives.indexing import Gather
from dataflow.primitives.movement import Broadcast, Reshape, SizeOf, sizes_of
from dataflow.primitives.shaping import SameShape, Squeeze


@dataclass(frozen=True)
class NonZero(Primitive):
    """The coordinates of the true elements, one to a row, in row-major order."""

    in_driver = True

    def infer(self, *operands: TensorType) -> TensorType:
        (x,) = operands
        return TensorType(dtypes.int64, (None, None if x.shape is None else x.rank))

    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(np.argwhere(np.asarray(operands[0])), np.int64)


@dataclass(frozen=True)
class Distinct(Primitive):
    """One fact about the distinct values of a vector, taken in the order that they first appear.

    It is each one's first position, each one's count, or each element's number among them.
    """

    fact: str

    in_driver = True

    def infer(self, *operands: TensorType) -> TensorType:
        shape = shapes.merge(operands[0].shape, (None,))
        return TensorType(dtypes.int64, shape if self.fact == "numbers" else (None,))

    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        x = np.asarray(operands[0])
        _, firsts, numbers, counts = np.unique(x, True, True, True, equal_nan=False)
        order = np.argsort(firsts)
        if self.fact == "numbers":
            return np.argsort(order)[numbers].astype(np.int64)
        return (firsts if self.fact == "firsts" else counts)[order].astype(np.int64)


def true_indices(condition: Tensor) -> Tensor:
    """`df.where` with one argument."""
    if condition.dtype is not dtypes.bool:
        condition = not_equal(condition, condition._like(0))
    return NonZero()(condition)


@composite("boolean_mask")
def boolean_mask(tensor: Any, mask: Any, name: str | None = None, axis: Any = None) -> Tensor:
    """The parts of `tensor` at which `mask` is true. The mask covers the axes from `axis` on."""
    x, keep = convert_to_tensor(tensor), convert_to_tensor(mask)
    if not keep._type.rank:
        raise BadValueError("The mask cannot be a scalar.")
    start = 0 if axis is None else shapes.normal_axis(as_int(axis), x._type.rank)
    return _selected(x, keep, start)


@composite("Unique")
def unique(x: Any, out_idx: Any = dtypes.int32, name: str | None = None) -> tuple[Tensor, Tensor]:
    """A vector's distinct values as they first appear, and each element's number among them."""
    x = convert_to_tensor(x)
    numbers = Cast(dtypes.as_dtype(out_idx))(Distinct("numbers")(x))
    return Gather(0)(x, Distinct("firsts")(x)), numbers


@composite("UniqueWithCounts")
def unique_with_counts(
    x: Any, out_idx: Any = dtypes.int32, name: str | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """What `unique` gives, and how often each value occurs."""
    x = convert_to_tensor(x)
    return *unique(x, out_idx), Cast(dtypes.as_dtype(out_idx))(Distinct("counts")(x))


@composite("DynamicPartition")
def dynamic_partition(
    data: Any, partitions: Any, num_partitions: int, name: str | None = None
) -> list[Tensor]:
    """For each number below `num_partitions`, the parts of `data` that `partitions` gives it."""
    x, count = convert_to_tensor(data), as_int(num_partitions)
    if count < 1:
        raise BadValueError(f"There must be at least one partition, not {count}.")
    numbers = checked(convert_to_tensor(partitions), CheckRange("Partition", count))
    return [_selected(x, equal(numbers, numbers._like(at)), 0) for at in range(count)]


def _selected(x: Tensor, mask: Tensor, start: int) -> Tensor:
    stop, sizes = start + mask._type.rank, sizes_of(x)
    mask = SameShape()(mask, Broadcast(sizes[start:stop])(mask._like(0)))
    covered = x._type.shape[start:stop]
    length = SizeOf()(mask) if None in covered else int(np.prod(covered))
    positions = Squeeze((1,))(true_indices(Reshape((length,))(mask)))
    return Gather(start)(Reshape((*sizes[:start], length, *sizes[stop:]))(x), positions)
