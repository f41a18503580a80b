"""Convolution and its two gradients. The gradients of each are the other two.

Images are [batch, height, width, channels] and filters [height, width, in, out]. Images with n
times the filters' `in` channels fall into n groups of adjacent channels, and so do the outputs.
Each group of outputs then depends on its own group of the images alone.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from dataflow.core import shapes
from dataflow.core.shapes import Shape, Size, TensorType
from dataflow.core.tensor import Tensor
from dataflow.errors import BadValueError
from dataflow.primitives.base import Contraction, Primitive, Sharding, require_kinds
from dataflow.primitives.elementwise import add
from dataflow.primitives.movement import checked_shape, sizes_of
from dataflow.primitives.window import Window, accumulator, require_images

if TYPE_CHECKING:
    from dataflow.primitives.batching import Batch, Operand


class _PerImage(Contraction):
    def vmap(self, batch: Batch, *operands: Any) -> Operand | None:
        return batch.on_rows(self, operands, [0])


@dataclass(frozen=True)
class Conv(_PerImage):
    """(images, filters) -> outputs."""

    window: Window

    def infer(self, *operands: TensorType) -> TensorType:
        images, filters = self.as_summed(operands)
        require_kinds("f", images, filters)
        require_images(images, filters)
        _require_groups(images.shape[3], filters.shape)
        pixels = self.window.output(images.shape[1:3], filters.shape[:2])
        return images.with_shape((images.shape[0], *pixels, filters.shape[3]))

    def evaluate(self, *operands: np.ndarray) -> Any:
        images, filters = operands
        taps = filters.shape[:2]
        views = self.window.views(self.window.padded(images, taps), taps)
        groups = images.shape[3] // filters.shape[2]
        outputs = sum(_split(view, groups) @ _split(filters[tap], groups) for tap, view in views)
        pixels = self.window.output(images.shape[1:3], taps)
        return _joined(outputs, (len(images), *pixels, -1))

    def gradient(self, index: int, grad: Tensor, result: Tensor, *operands: Tensor) -> Any:
        images, filters = operands
        if index == 0:
            return _to_images(self.window, images)(grad, filters)
        return _to_filters(self.window, filters)(images, grad)

    def flops(self, result: TensorType, *operands: TensorType) -> int:
        return 2 * result.size * math.prod(operands[1].shape[:3])

    def shardings(self, result: TensorType, *operands: TensorType) -> Iterator[Sharding]:
        images, filters = operands
        yield Sharding((0, None), 0)
        yield from _by_channels(images, filters, Sharding((None, 3), 3), Sharding((3, 2), add))


@dataclass(frozen=True)
class ConvInputGrad(_PerImage):
    """(outputs' gradient, filters) -> the gradient of images of height and width `image`.

    It is also the transposed convolution. The images have `channels`, or else the filters' `in`.
    """

    window: Window
    image: tuple[Size, ...]
    channels: Size = None

    has_sizes = True

    def infer(self, *operands: TensorType) -> TensorType:
        grad, filters = self.as_summed(operands)
        require_kinds("f", grad, filters)
        require_images(grad, filters)
        channels = filters.shape[2] if self.channels is None else self.channels
        shape = (grad.shape[0], *checked_shape((*self.image, channels)))
        require_images(grad.with_shape(shape))
        _require_groups(shape[3], filters.shape)
        expected = (*self.window.output(shape[1:3], filters.shape[:2]), filters.shape[3])
        if any(
            None not in (x, y) and x != y for x, y in zip(expected, grad.shape[1:], strict=True)
        ):
            raise BadValueError(
                f"Convolving images of shape {shapes.describe(shape)} with these filters gives "
                f"{shapes.describe((shape[0], *expected))}, not {shapes.describe(grad.shape)}."
            )
        return grad.with_shape(shape)

    def evaluate(self, *operands: np.ndarray) -> Any:
        grad, filters = operands
        taps = filters.shape[:2]
        channels = self.channels or filters.shape[2]
        groups = channels // filters.shape[2]
        images = np.zeros((len(grad), *self.image, channels), accumulator(grad.dtype))
        padded = self.window.padded(images, taps)
        for tap, view in self.window.views(padded, taps):
            view += _joined(_split(grad, groups) @ _split(filters[tap], groups).mT, view.shape)
        return self.window.cropped(padded, self.image, taps)

    def gradient(self, index: int, grad: Tensor, result: Tensor, *operands: Tensor) -> Any:
        outputs, filters = operands
        if index == 0:
            return Conv(self.window)(grad, filters)
        return _to_filters(self.window, filters)(grad, outputs)

    def flops(self, result: TensorType, *operands: TensorType) -> int:
        return 2 * operands[0].size * math.prod(operands[1].shape[:3])

    def shardings(self, result: TensorType, *operands: TensorType) -> Iterator[Sharding]:
        yield Sharding((0, None), 0)
        yield from _by_channels(result, operands[1], Sharding((3, 3), add), Sharding((None, 2), 3))

    def piece(self, shape: Shape, axis: int, start: int) -> Primitive:
        return replace(self, channels=shape[3]) if axis == 3 else self


@dataclass(frozen=True)
class ConvFilterGrad(Contraction):
    """(images, outputs' gradient) -> the gradient of filters of height and width `taps`.

    The filters' `in` is `channels`, or else the images' channels.
    """

    window: Window
    taps: tuple[Size, ...]
    channels: Size = None

    has_sizes = True

    def infer(self, *operands: TensorType) -> TensorType:
        images, grad = self.as_summed(operands)
        require_images(images, grad)
        channels = images.shape[3] if self.channels is None else self.channels
        filters = grad.with_shape((*checked_shape((*self.taps, channels)), grad.shape[3]))
        shapes.merge(Conv(self.window).infer(images, filters).shape, grad.shape)
        return filters

    def evaluate(self, *operands: np.ndarray) -> Any:
        images, grad = operands
        channels = self.channels or images.shape[3]
        groups = images.shape[3] // channels
        result = np.empty((*self.taps, channels, grad.shape[3]), accumulator(grad.dtype))
        for tap, view in self.window.views(self.window.padded(images, self.taps), self.taps):
            result[tap] = _joined(_split(view, groups).mT @ _split(grad, groups), result.shape[2:])
        return result

    def gradient(self, index: int, grad: Tensor, result: Tensor, *operands: Tensor) -> Any:
        images, outputs = operands
        if index == 0:
            return _to_images(self.window, images)(outputs, grad)
        return Conv(self.window)(images, grad)

    def flops(self, result: TensorType, *operands: TensorType) -> int:
        return 2 * operands[1].size * math.prod(result.shape[:3])

    def shardings(self, result: TensorType, *operands: TensorType) -> Iterator[Sharding]:
        yield Sharding((0, 0), add)
        yield from _by_channels(operands[0], result, Sharding((None, 3), 3), Sharding((3, None), 2))

    def piece(self, shape: Shape, axis: int, start: int) -> Primitive:
        return replace(self, channels=shape[2])


def _by_channels(images: TensorType, filters: TensorType, *ungrouped: Sharding) -> list[Sharding]:
    """Groups can be cut only between them, which is anywhere if each has one channel."""
    if images.shape[3] == filters.shape[2]:
        return list(ungrouped)
    return [Sharding((3, 3), 3)] if filters.shape[2] == 1 else []


def _to_images(window: Window, images: Tensor) -> ConvInputGrad:
    _, height, width, channels = sizes_of(images)
    return ConvInputGrad(window, (height, width), channels)


def _to_filters(window: Window, filters: Tensor) -> ConvFilterGrad:
    height, width, channels, _ = sizes_of(filters)
    return ConvFilterGrad(window, (height, width), channels)


def _require_groups(channels: int | None, filters: Shape) -> None:
    taken, made = filters[2:]
    if channels is None or taken is None or channels == taken:
        return
    if not 0 < taken < channels or channels % taken:
        raise BadValueError(
            f"The images have {channels} channels, but the filters take {taken}. "
            "For a grouped convolution the first must be a multiple of the second."
        )
    if made is not None and made % (channels // taken):
        raise BadValueError(
            f"The images have {channels} channels, but the filters take {taken}, and their "
            f"{made} outputs do not fall into {channels // taken} equal groups."
        )


def _split(array: np.ndarray, groups: int) -> np.ndarray:
    """A matrix for each group, whose columns are its share of the last axis."""
    wide = array.astype(accumulator(array.dtype), copy=False)
    return wide.reshape(-1, groups, array.shape[-1] // groups).swapaxes(0, 1)


def _joined(matrices: Any, shape: Shape) -> np.ndarray:
    return np.reshape(matrices.swapaxes(0, 1), shape)
