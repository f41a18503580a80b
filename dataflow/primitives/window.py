"""The geometry of a window that slides over images laid out as [batch, height, width, channels]."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from dataflow.core.shapes import Shape, TensorType
from dataflow.dtypes import as_dtype
from dataflow.errors import BadValueError

Pair = tuple[int, int]


@dataclass(frozen=True)
class Window:
    """Along each of the two axes, tap `k` of output `i` reads `i*stride + k*dilation - before`."""

    strides: Pair = (1, 1)
    padding: Literal["SAME", "VALID"] | tuple[Pair, Pair] = "VALID"
    dilations: Pair = (1, 1)

    def pads(self, image: Shape, taps: Shape) -> tuple[Pair, Pair]:
        """The padding before and after, for an image and a window of these heights and widths."""
        return self._pad(0, image[0], taps[0]), self._pad(1, image[1], taps[1])

    def output(self, image: Shape, taps: Shape) -> Shape:
        """The result's height and width."""
        return tuple(self._outputs(axis, image[axis], taps[axis]) for axis in (0, 1))

    def _reach(self, axis: int, taps: int) -> int:
        return (taps - 1) * self.dilations[axis] + 1

    def _pad(self, axis: int, size: int, taps: int) -> Pair:
        if not isinstance(self.padding, str):
            return self.padding[axis]
        if self.padding == "VALID":
            return 0, 0
        stride = self.strides[axis]
        total = max(self._reach(axis, taps) - ((size - 1) % stride + 1), 0)
        return total // 2, total - total // 2

    def _outputs(self, axis: int, size: int | None, taps: int | None) -> int | None:
        if size is None or taps is None:
            return None
        padded, reach = size + sum(self._pad(axis, size, taps)), self._reach(axis, taps)
        if size and padded < reach:
            raise BadValueError(f"The window spans {reach} pixels, but the image only {padded}.")
        return max((padded - reach) // self.strides[axis] + 1, 0)

    def padded(self, images: np.ndarray, taps: Shape, fill: Any = 0) -> np.ndarray:
        pads = ((0, 0), *self.pads(images.shape[1:3], taps), (0, 0))
        return np.pad(images, pads, constant_values=np.array(fill, images.dtype))

    def cropped(self, padded: np.ndarray, image: Shape, taps: Shape) -> np.ndarray:
        (top, _), (left, _) = self.pads(image, taps)
        return padded[:, top : top + image[0], left : left + image[1]]

    def views(self, padded: np.ndarray, taps: Shape) -> Iterator[tuple[Any, np.ndarray]]:
        """Each tap in row-major order, with the pixels of `padded` that it reads."""
        for tap in np.ndindex(*taps):
            rows, columns = (
                slice(
                    tap[axis] * self.dilations[axis],
                    padded.shape[1 + axis] - (taps[axis] - 1 - tap[axis]) * self.dilations[axis],
                    self.strides[axis],
                )
                for axis in (0, 1)
            )
            yield tap, padded[:, rows, columns]


def require_images(*operands: TensorType) -> None:
    for operand in operands:
        if operand.rank != 4:
            raise BadValueError(f"It takes operands with four axes, not {operand}.")


def accumulator(dtype: np.dtype) -> np.dtype:
    """The type in which NumPy adds up terms: float32 for half precision, as in a kernel."""
    return np.dtype(np.float32) if as_dtype(dtype).is_half else dtype
