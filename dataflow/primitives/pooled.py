"""A convolution's gradients where a 2 x 2 max-pool follows it.

Three in four of the outputs' gradients are then zero. These take the pool's own gradient and, as a
third operand, its winners, so that the zeros are neither stored nor multiplied. They stand for an
`Unpool` and a gradient primitive, and only `passes/products.py` makes them.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from dataflow.core.shapes import Shape, TensorType
from dataflow.primitives.base import Sharding
from dataflow.primitives.convolution import ConvFilterGrad, ConvInputGrad
from dataflow.primitives.elementwise import add
from dataflow.primitives.pooling import Pooling, Unpool
from dataflow.primitives.window import Window

# A CPU's work-item keeps a few padded rows of an image, and one output's filter, on its stack.
_MOST_STRIP_BYTES = 384 << 10
_MOST_FILTER_BYTES = 64 << 10
_WIDEST = 512
_FEWEST_OUTPUTS = 8


def can_share_a_kernel(
    pooling: Pooling, window: Window, images: TensorType, filters: Shape
) -> bool:
    """Whether there are kernels that do both this pool and the convolution before it."""
    _, _, width, channels = images.shape
    width += sum(window.pads(images.shape[1:3], filters)[1])
    pixel = (channels + 16) * images.dtype.size
    return (
        pooling.taps == pooling.window.strides == (2, 2)
        and pooling.window.dilations == window.strides == window.dilations == (1, 1)
        and pooling.window.padding in ("SAME", "VALID", ((0, 0), (0, 0)))
        and channels == filters[2]
        and filters[3] >= _FEWEST_OUTPUTS
        and width <= _WIDEST
        and (filters[0] + 1) * (width + 1) * pixel <= _MOST_STRIP_BYTES
        and filters[0] * filters[1] * pixel <= _MOST_FILTER_BYTES
    )


@dataclass(frozen=True)
class PooledInputGrad(ConvInputGrad):
    """(the pool's gradient, filters, winners) -> the images' gradient."""

    def infer(self, *operands: TensorType) -> TensorType:
        pooled, filters, _ = operands
        return pooled.with_shape((pooled.shape[0], *self.image, filters.shape[2]))

    def evaluate(self, *operands: np.ndarray) -> Any:
        pooled, filters, winners = operands
        size = self.window.output(self.image, filters.shape)
        return super().evaluate(_unpooled(pooled, winners, size), filters)

    def flops(self, result: TensorType, *operands: TensorType) -> int:
        pooled, filters, _ = operands
        size = self.window.output(self.image, filters.shape)
        return super().flops(result, unpooled_type(pooled, size), filters)

    def shardings(self, result: TensorType, *operands: TensorType) -> Iterator[Sharding]:
        yield Sharding((0, None, 0), 0)


@dataclass(frozen=True)
class PooledFilterGrad(ConvFilterGrad):
    """(images, the pool's gradient, winners) -> the filters' gradient."""

    def infer(self, *operands: TensorType) -> TensorType:
        images, pooled, _ = operands
        return pooled.with_shape((*self.taps, images.shape[3], pooled.shape[3]))

    def evaluate(self, *operands: np.ndarray) -> Any:
        images, pooled, winners = operands
        size = self.window.output(images.shape[1:3], self.taps)
        return super().evaluate(images, _unpooled(pooled, winners, size))

    def flops(self, result: TensorType, *operands: TensorType) -> int:
        images, pooled, _ = operands
        size = self.window.output(images.shape[1:3], self.taps)
        return super().flops(result, images, unpooled_type(pooled, size))

    def shardings(self, result: TensorType, *operands: TensorType) -> Iterator[Sharding]:
        yield Sharding((0, 0, 0), add)


def unpooled_type(pooled: TensorType, size: Shape) -> TensorType:
    return pooled.with_shape((pooled.shape[0], *size, pooled.shape[3]))


def _unpooled(pooled: np.ndarray, winners: np.ndarray, size: Shape) -> Any:
    """A last odd row or column is either left out of the pool, or pooled with padding."""
    down, across = ((0, max(2 * pooled.shape[1 + axis] - size[axis], 0)) for axis in (0, 1))
    return Unpool(Window((2, 2), (down, across)), (2, 2), size).evaluate(pooled, winners)
