"""Convolution and its two gradients. The gradients of each are the other two.

Images are [batch, height, width, channels] and filters [height, width, in, out].
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from dataflow import shapes
from dataflow.errors import BadValueError
from dataflow.primitives.base import Primitive, Sharding, require_kinds
from dataflow.primitives.elementwise import add
from dataflow.primitives.movement import sizes_of
from dataflow.primitives.window import Window, require_images
from dataflow.shapes import Size, TensorType
from dataflow.tensor import Tensor


@dataclass(frozen=True)
class Conv(Primitive):
    """(images, filters) -> outputs."""

    window: Window

    def infer(self, *operands: TensorType) -> TensorType:
        images, filters = operands
        require_kinds("f", images, filters)
        require_images(images, filters)
        channels, expected = images.shape[3], filters.shape[2]
        if None not in (channels, expected) and channels != expected:
            raise BadValueError(
                f"The images have {channels} channels, but the filters take {expected}."
            )
        pixels = self.window.output(images.shape[1:3], filters.shape[:2])
        return images.with_shape((images.shape[0], *pixels, filters.shape[3]))

    def evaluate(self, *operands: np.ndarray) -> Any:
        images, filters = operands
        taps = filters.shape[:2]
        views = self.window.views(self.window.padded(images, taps), taps)
        return sum(np.tensordot(view, filters[tap], 1) for tap, view in views)

    def gradient(self, index: int, grad: Tensor, result: Tensor, *operands: Tensor) -> Any:
        images, filters = operands
        if index == 0:
            return ConvInputGrad(self.window, sizes_of(images)[1:3])(grad, filters)
        return ConvFilterGrad(self.window, sizes_of(filters)[:2])(images, grad)

    def flops(self, result: TensorType, *operands: TensorType) -> int:
        return 2 * result.size * math.prod(operands[1].shape[:3])

    def shardings(self, result: TensorType, *operands: TensorType) -> Iterator[Sharding]:
        yield Sharding((0, None), 0)


@dataclass(frozen=True)
class ConvInputGrad(Primitive):
    """(outputs' gradient, filters) -> the gradient of images of height and width `image`."""

    window: Window
    image: tuple[Size, ...]

    has_sizes = True

    def infer(self, *operands: TensorType) -> TensorType:
        grad, filters = operands
        return grad.with_shape((grad.shape[0], *shapes.known(self.image), filters.shape[2]))

    def evaluate(self, *operands: np.ndarray) -> Any:
        grad, filters = operands
        taps = filters.shape[:2]
        images = np.zeros((len(grad), *self.image, filters.shape[2]), grad.dtype)
        padded = self.window.padded(images, taps)
        for tap, view in self.window.views(padded, taps):
            view += np.tensordot(grad, filters[tap].T, 1)
        return self.window.cropped(padded, self.image, taps)

    def gradient(self, index: int, grad: Tensor, result: Tensor, *operands: Tensor) -> Any:
        outputs, filters = operands
        if index == 0:
            return Conv(self.window)(grad, filters)
        return ConvFilterGrad(self.window, sizes_of(filters)[:2])(grad, outputs)

    def flops(self, result: TensorType, *operands: TensorType) -> int:
        return 2 * operands[0].size * math.prod(operands[1].shape[:3])

    def shardings(self, result: TensorType, *operands: TensorType) -> Iterator[Sharding]:
        yield Sharding((0, None), 0)


@dataclass(frozen=True)
class ConvFilterGrad(Primitive):
    """(images, outputs' gradient) -> the gradient of filters of height and width `taps`."""

    window: Window
    taps: tuple[Size, ...]

    has_sizes = True

    def infer(self, *operands: TensorType) -> TensorType:
        images, grad = operands
        return grad.with_shape((*shapes.known(self.taps), images.shape[3], grad.shape[3]))

    def evaluate(self, *operands: np.ndarray) -> Any:
        images, grad = operands
        result = np.empty((*self.taps, images.shape[3], grad.shape[3]), grad.dtype)
        for tap, view in self.window.views(self.window.padded(images, self.taps), self.taps):
            result[tap] = np.tensordot(view, grad, ((0, 1, 2), (0, 1, 2)))
        return result

    def gradient(self, index: int, grad: Tensor, result: Tensor, *operands: Tensor) -> Any:
        images, outputs = operands
        if index == 0:
            return ConvInputGrad(self.window, sizes_of(images)[1:3])(outputs, grad)
        return Conv(self.window)(images, grad)

    def flops(self, result: TensorType, *operands: TensorType) -> int:
        return 2 * operands[1].size * math.prod(result.shape[:3])

    def shardings(self, result: TensorType, *operands: TensorType) -> Iterator[Sharding]:
        yield Sharding((0, 0), add)
