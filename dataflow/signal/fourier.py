"""The discrete Fourier transform of real tensors, which hold a complex axis as [..., 2, length]."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from importlib import import_module
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from dataflow import dtypes
from dataflow.core import shapes
from dataflow.core.shapes import Shape, Size, TensorType
from dataflow.core.tensor import Tensor
from dataflow.errors import BadTypeError, BadValueError
from dataflow.primitives.base import Emit, Primitive, Sharding
from dataflow.primitives.matmul import MatMul
from dataflow.primitives.movement import Reshape
from dataflow.support import switches

if TYPE_CHECKING:
    from dataflow.ir.nodes import Node
    from dataflow.primitives.batching import Batch, Operand

Direction = Literal["forward", "backward", "from_real", "to_real"]

_TRANSPOSES: dict[Direction, Direction] = {
    "forward": "backward",
    "backward": "forward",
    "from_real": "to_real",
    "to_real": "from_real",
}
# Up to this many real inputs, the transform is a product with a constant matrix of about a
# mebibyte. That takes more arithmetic than an FFT, but a GPU's tensor need not visit the host.
_LONGEST_PRODUCT = 514


@dataclass(frozen=True)
class Fourier(Primitive):
    """A sum over the last axis, with no factor.

    "from_real" gives the frequencies up to the middle one. "to_real" is its transpose, which counts
    each of those once.
    """

    direction: Direction
    length: Size

    host_only = True
    has_sizes = True

    def vmap(self, batch: Batch, *operands: Any) -> Operand | None:
        return batch.along_last(self, operands, len(self._ends()[0]))

    def _ends(self) -> tuple[Shape, Shape]:
        """The last axes of its operand and of its result."""
        (length,) = shapes.known([self.length])
        if self.direction in ("forward", "backward"):
            return (2, length), (2, length)
        half = 2, None if length is None else length // 2 + 1
        return ((length,), half) if self.direction == "from_real" else (half, (length,))

    def infer(self, *operands: TensorType) -> TensorType:
        (x,), (taken, given) = operands, self._ends()
        if x.dtype not in (dtypes.float32, dtypes.float64):
            raise BadTypeError(f"It takes float32 or float64, not {x.dtype}. Convert with df.cast.")
        if shapes.is_known(self.length) and self.length < 1:
            raise BadValueError(f"A transform has a length of at least 1, not {self.length}.")
        shapes.merge(x.shape[-len(taken) :], taken)
        return x.with_shape((*x.shape[: -len(taken)], *given))

    def evaluate(self, *operands: np.ndarray) -> Any:
        (x,), fft = operands, import_module("scipy.fft")
        if self.direction == "from_real":
            result = fft.rfft(x)
        elif self.direction == "forward":
            result = fft.fft(x[..., 0, :] + 1j * x[..., 1, :])
        else:
            result = fft.ifft(x[..., 0, :] + 1j * x[..., 1, :], self.length, norm="forward")
        if self.direction == "to_real":
            return np.ascontiguousarray(result.real)
        return np.stack([result.real, result.imag], -2)

    def gradient(self, index: int, grad: Tensor, result: Tensor, *operands: Tensor) -> Any:
        return Fourier(_TRANSPOSES[self.direction], self.length)(grad)

    def flops(self, result: TensorType, *operands: TensorType) -> int:
        return 3 * result.size * int(self.length).bit_length()

    def shardings(self, result: TensorType, *operands: TensorType) -> Iterator[Sharding]:
        return (Sharding((axis,), axis) for axis in range(result.rank - len(self._ends()[1])))

    def lower(self, emit: Emit, *operands: Node) -> Node:
        (x,), width = operands, math.prod(self._ends()[0])
        if width > _LONGEST_PRODUCT or not switches.enabled("fourier_products"):
            return emit(self, x)
        rows = Reshape((x.type.size // width, width)).lower(emit, x)
        product = MatMul().lower(emit, rows, emit.constant(_matrix(self, x.type.dtype)))
        return Reshape(self.infer(x.type).shape).lower(emit, product)


@lru_cache(8)
def _matrix(transform: Fourier, dtype: dtypes.DType) -> np.ndarray:
    taken = transform._ends()[0]
    width = math.prod(taken)
    images = transform.evaluate(np.eye(width).reshape(width, *taken))
    return np.array(images.reshape(width, -1), dtype.dtype)
