"""An array that is described and not stored: each element is a function of its position.

Zeros and random initial values are such arrays. The steps say nothing of shapes, seeds or scales,
which are scalars beside them, so one kernel serves all the variables that one initialiser makes.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from dataflow.core.shapes import TensorType
from dataflow.dtypes import DType
from dataflow.primitives.base import Primitive
from dataflow.support import file_arrays
from dataflow.support.file_arrays import Array, FileArray

# NumPy works on this many elements at a time, whose intermediate values fit a core's cache.
_BLOCK = 1 << 14


class Step(NamedTuple):
    primitive: Primitive
    operands: tuple[int, ...]
    dtype: DType


@dataclass(frozen=True, eq=False)
class Fill:
    """Values are numbered: the row-major position (int64), the scalars, then each step's result.

    The last is the element.
    """

    type: TensorType
    scalars: tuple[np.ndarray, ...]
    steps: tuple[Step, ...]
    # Whether OpenCL defines every step to the bit, so that NumPy and all devices agree.
    is_portable: bool

    @property
    def shape(self) -> tuple[int, ...]:
        return self.type.shape

    @property
    def dtype(self) -> np.dtype:
        return self.type.dtype.dtype

    @property
    def nbytes(self) -> int:
        return self.type.nbytes

    @property
    def is_uniform(self) -> bool:
        """Whether the element does not depend on its position, as in `ones(shape) * 0.1`."""
        is_position = not (self.scalars or self.steps)
        return not (is_position or any(0 in step.operands for step in self.steps))

    @property
    def flops(self) -> int:
        each, count = TensorType(self.type.dtype, ()), 1 if self.is_uniform else self.type.size
        return count * sum(step.primitive.flops(each) for step in self.steps)

    def elements(self, start: int, stop: int) -> np.ndarray:
        """Those at a range of positions."""
        result = np.empty(stop - start, self.type.dtype.dtype)
        for first in range(start, stop, _BLOCK):
            positions = np.arange(first, min(first + _BLOCK, stop), dtype=np.int64)
            result[first - start :][:_BLOCK] = self.at(positions)
        return result

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.elements(0, self.type.size).reshape(self.type.shape), dtype)

    @np.errstate(all="ignore")
    def at(self, positions: np.ndarray) -> np.ndarray:
        """The elements there, or one that stands for them all."""
        values: list[Any] = [positions, *self.scalars]
        for (primitive, operands, dtype), dead in zip(self.steps, self._last_uses, strict=True):
            values.append(
                np.asarray(primitive.evaluate(*(values[x] for x in operands)), dtype.dtype)
            )
            for number in dead:
                values[number] = None
        return values[-1]

    @cached_property
    def _last_uses(self) -> list[list[int]]:
        readers = {x: at for at, step in enumerate(self.steps) for x in step.operands}
        dead: list[list[int]] = [[] for _ in self.steps]
        for value, at in readers.items():
            dead[at].append(value)
        return dead


Value: TypeAlias = np.ndarray | Fill
# A variable's value while it is on no device. Nobody changes one.
HostValue: TypeAlias = Value | FileArray


def ranges(array: Array, limit: int = 0) -> Iterator[tuple[int, int, Array]]:
    """Its blocks, each with the range of row-major positions that it has."""
    start, size = 0, array.dtype.itemsize
    for index in file_arrays.blocks(array.shape, size, limit):
        part = array[index]
        yield start, (start := start + part.nbytes // size), part


def copy_value(value: HostValue, target: Array) -> None:
    if not isinstance(value, Fill):
        file_arrays.copy(value, target)
        return
    for start, stop, part in ranges(target):
        file_arrays.copy(value.elements(start, stop).reshape(part.shape), part)
