"""Primitives with no operands, whose values any device can make for itself."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from dataflow.core.shapes import Shape, Size, TensorType
from dataflow.dtypes import DType, as_dtype
from dataflow.errors import BadValueError
from dataflow.primitives.base import DeclaredType, Primitive, Sharding, axis_by_axis, require_kinds
from dataflow.primitives.movement import checked_shape


@dataclass(frozen=True, eq=False, repr=False)
class Constant(Primitive):
    value: np.ndarray  # row-major, and never written to

    @cached_property
    def type(self) -> TensorType:
        return TensorType(as_dtype(self.value.dtype), self.value.shape)

    def infer(self, *operands: TensorType) -> TensorType:
        return self.type

    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        return self.value

    def piece(self, shape: Shape, axis: int, start: int) -> Primitive:
        return Constant(self.value.take(range(start, start + shape[axis]), axis))

    @cached_property
    def _identity(self) -> tuple[object, ...]:
        return self.type, hashlib.sha256(self.value.tobytes()).digest()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Constant) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    def __repr__(self) -> str:
        return f"Constant({self.value.item() if self.value.size == 1 else '...'})"


@dataclass(frozen=True, eq=False, repr=False)
class Empty(Constant):
    """A constant with no elements, in a shape that has symbolic sizes."""

    shape: tuple[Size, ...]

    @cached_property
    def type(self) -> TensorType:
        return TensorType(as_dtype(self.value.dtype), self.shape)

    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        return self.value.reshape(self.shape)


@dataclass(frozen=True)
class Iota(Primitive):
    """Integers that count along axes: element (i, j, ...) is start + i*steps[0] + j*steps[1] ..."""

    dtype: DType
    shape: tuple[Size, ...]
    steps: tuple[Size, ...]
    start: Size = 0

    has_sizes = True

    def infer(self, *operands: TensorType) -> TensorType:
        if len(self.steps) != len(self.shape):
            raise BadValueError("It needs one step for each axis.")
        result = TensorType(self.dtype, checked_shape(self.shape))
        require_kinds("iu", result)
        return result

    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        total = np.full(self.shape, self.start, np.int64)
        positions: tuple[np.ndarray, ...] = np.indices(self.shape, sparse=True)
        for position, step in zip(positions, self.steps, strict=True):
            total += position * step
        return total.astype(self.dtype.dtype, copy=False)

    def shardings(self, result: TensorType, *operands: TensorType) -> Iterator[Sharding]:
        return axis_by_axis(result, 0)

    def piece(self, shape: Shape, axis: int, start: int) -> Primitive:
        return replace(self, shape=shape, start=self.start + start * self.steps[axis])


@dataclass(frozen=True)
class SizeConstant(DeclaredType):
    """One float32 that follows from symbolic sizes, such as the count in a mean, by its bits.

    It is a kernel's argument as a constant is, so that the same functions serve both.
    """

    bits: Size
    type: TensorType

    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        return np.full(self.type.shape, self.bits, np.uint32).view(np.float32)
