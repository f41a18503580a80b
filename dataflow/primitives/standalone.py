"""Primitives that are kernels of their own."""

from __future__ import annotations

from typing import ClassVar

import numpy as np

from dataflow.core.shapes import TensorType
from dataflow.primitives.base import Primitive


class Standalone(Primitive):
    """It reads its operands from memory and stores its result. Only reshapes fuse into it."""

    # The operand whose buffer its result may take. It then touches only what it changes.
    overwrites: ClassVar[int | None] = None
    # It has no NumPy definition, so only an OpenCL device can compute it.
    needs_opencl: ClassVar[bool] = False

    def evaluate_in_place(self, *operands: np.ndarray) -> None:
        """By NumPy, turn the operand that it `overwrites`, which is row-major, into the result."""
        raise TypeError(f"{self.kind} overwrites no operand")

    def scratch_bytes(self, result: TensorType, *operands: TensorType) -> int:
        """The most device memory that its kernel uses beside those, under either schedule."""
        return 0

    def bytes_in_place(self, result: TensorType, *operands: TensorType) -> int:
        """How much of the operand that it `overwrites` it touches, when it does."""
        return result.nbytes


def needs_opencl(primitive: Primitive) -> bool:
    return isinstance(primitive, Standalone) and primitive.needs_opencl
