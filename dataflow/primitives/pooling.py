"""Pooling over windows of [batch, height, width, channels] images. Padding never counts.

A maximum's gradient goes through `PoolWinner`, a small tensor that says which tap won, so the
backward pass need not keep the images.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from typing import TYPE_CHECKING, Any

import numpy as np

from dataflow import dtypes
from dataflow.core import shapes
from dataflow.core.shapes import Size, TensorType
from dataflow.core.tensor import Tensor
from dataflow.primitives.base import Primitive, Sharding, axis_by_axis, require_kinds
from dataflow.primitives.elementwise import Function, add
from dataflow.primitives.movement import checked_shape, sizes_of
from dataflow.primitives.reduction import identity_of
from dataflow.primitives.window import Pair, Window, accumulator, require_images
from dataflow.support.symbolic.arithmetic import smaller

if TYPE_CHECKING:
    from dataflow.primitives.batching import Batch, Operand


@dataclass(frozen=True)
class Pooling(Primitive):
    window: Window
    taps: Pair

    def infer(self, *operands: TensorType) -> TensorType:
        images = operands[0]
        require_kinds("f", images)
        require_images(images)
        batch, height, width, channels = images.shape
        return images.with_shape((batch, *self.window.output((height, width), self.taps), channels))

    def flops(self, result: TensorType, *operands: TensorType) -> int:
        return math.prod(self.taps) * smaller(result.size, operands[0].size)

    def shardings(self, result: TensorType, *operands: TensorType) -> Iterator[Sharding]:
        return axis_by_axis(result, len(operands), but=(1, 2))

    def vmap(self, batch: Batch, *operands: Any) -> Operand | None:
        return batch.on_rows(self, operands)

    def _views(self, images: np.ndarray, fill: Any) -> list[np.ndarray]:
        padded = self.window.padded(images, self.taps, fill)
        return [view for _, view in self.window.views(padded, self.taps)]


@dataclass(frozen=True)
class Pool(Pooling):
    """(images) -> each window's sum or maximum."""

    combine: Function

    def evaluate(self, *operands: np.ndarray) -> Any:
        (images,) = operands
        fill = identity_of(self.combine, dtypes.as_dtype(images.dtype))
        return reduce(self.combine.numpy, self._views(images, fill))

    def gradient(self, index: int, grad: Tensor, result: Tensor, *operands: Tensor) -> Any:
        (images,) = operands
        unpool = Unpool(self.window, self.taps, sizes_of(images)[1:3])
        if self.combine is add:
            return unpool(grad)
        return unpool(grad, PoolWinner(self.window, self.taps)(images))


@dataclass(frozen=True)
class PoolWinner(Pooling):
    """(images) -> the row-major number of the first tap that holds each window's maximum.

    NaN beats any number. Where the maximum is -inf the winner is tap 0, which may be padding.
    """

    def infer(self, *operands: TensorType) -> TensorType:
        dtype = dtypes.uint8 if math.prod(self.taps) <= 256 else dtypes.int32
        return TensorType(dtype, super().infer(*operands).shape)

    def evaluate(self, *operands: np.ndarray) -> Any:
        return np.argmax(self._views(operands[0], -np.inf), 0)


@dataclass(frozen=True)
class PoolTake(Pooling):
    """(images, winners) -> each window's element at its winning tap; padding reads as zero."""

    def infer(self, *operands: TensorType) -> TensorType:
        images, winners = operands
        _require_winners(winners, taken := super().infer(images))
        return taken

    def evaluate(self, *operands: np.ndarray) -> Any:
        images, winners = operands
        return np.take_along_axis(np.array(self._views(images, 0)), winners[None], 0)[0]

    def gradient(self, index: int, grad: Tensor, result: Tensor, *operands: Tensor) -> Any:
        images, winners = operands
        return Unpool(self.window, self.taps, sizes_of(images)[1:3])(grad, winners)


@dataclass(frozen=True)
class Unpool(Pooling):
    """(pooled[, winners]) -> images of height and width `image`.

    Each pooled element is added to its window's winning tap or, without winners, to every tap.
    """

    image: tuple[Size, ...]

    has_sizes = True

    def infer(self, *operands: TensorType) -> TensorType:
        pooled, *winners = operands
        require_images(pooled)
        images = pooled.with_shape((pooled.shape[0], *checked_shape(self.image), pooled.shape[3]))
        shapes.merge(super().infer(images).shape, pooled.shape)
        for each in winners:
            _require_winners(each, pooled)
        return images

    def evaluate(self, *operands: np.ndarray) -> Any:
        pooled, *winners = operands
        images = np.zeros((len(pooled), *self.image, pooled.shape[3]), accumulator(pooled.dtype))
        padded = self.window.padded(images, self.taps)
        for number, (_, view) in enumerate(self.window.views(padded, self.taps)):
            view += np.where(winners[0] == number, pooled, 0) if winners else pooled
        return self.window.cropped(padded, self.image, self.taps)

    def gradient(self, index: int, grad: Tensor, result: Tensor, *operands: Tensor) -> Any:
        if len(operands) == 1:
            return Pool(self.window, self.taps, add)(grad)
        return PoolTake(self.window, self.taps)(grad, operands[1])


def _require_winners(winners: TensorType, pooled: TensorType) -> None:
    require_kinds("iu", winners)
    shapes.merge(winners.shape, pooled.shape)
