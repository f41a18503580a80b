"""The geometry that convolution and pooling share. Both work with the channels last."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

import dataflow as df
from dataflow.core.shapes import Size
from dataflow.core.tensor import Tensor
from dataflow.errors import BadValueError
from dataflow.nn.sliding import Layout, Sliding, same_padding
from dataflow.onnx.known import unrolled
from dataflow.onnx.ops.axes import choose
from dataflow.onnx.types import UnsupportedError
from dataflow.ops.sizes import larger
from dataflow.primitives.axes import are_known
from dataflow.primitives.movement import WHOLE, Span, sizes_of

AutoPad = Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]
Ints = Sequence[int] | None
Pads = tuple[tuple[Size, Size], ...]


def per_axis(values: Ints, count: int, default: int, what: str) -> tuple[int, ...]:
    if values and len(values) != count:
        raise BadValueError(f"`{what}` takes {count} numbers, not {len(values)}.")
    return tuple(values or [default] * count)


@dataclass(frozen=True)
class Windows:
    """Windows over images that have the channels last."""

    taps: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads: Pads

    @classmethod
    def over(
        cls,
        sizes: Sequence[Size],
        taps: Sequence[Any],
        strides: Ints,
        dilations: Ints,
        pads: Ints,
        auto_pad: str = "NOTSET",
    ) -> Windows:
        rank = len(sizes)
        if not rank:
            raise BadValueError("It takes at least one axis after the batch and the channels.")
        if None in taps:
            raise UnsupportedError("a window whose size varies")
        amounts = per_axis(pads if auto_pad == "NOTSET" else None, 2 * rank, 0, "pads")
        windows = cls(
            per_axis(taps, rank, 0, "kernel_shape"),
            per_axis(strides, rank, 1, "strides"),
            per_axis(dilations, rank, 1, "dilations"),
            tuple(zip(amounts[:rank], amounts[rank:], strict=True)),
        )
        if min(*windows.taps, *windows.strides, *windows.dilations) < 1 or min(amounts) < 0:
            raise BadValueError("Windows, strides and dilations are positive; pads, not negative.")
        if not auto_pad.startswith("SAME"):
            return windows
        axes = zip(sizes, windows.reaches, windows.strides, strict=True)
        same = tuple(same_padding(*axis, auto_pad == "SAME_UPPER") for axis in axes)
        return replace(windows, pads=same)

    @property
    def reaches(self) -> tuple[int, ...]:
        return tuple((n - 1) * gap + 1 for n, gap in zip(self.taps, self.dilations, strict=True))

    def counts(self, sizes: Sequence[Size]) -> tuple[Size, ...]:
        """How many windows fit along each axis."""
        axes = zip(sizes, self.pads, self.reaches, self.strides, strict=True)
        return tuple((size + sum(pads) - reach) // stride + 1 for size, pads, reach, stride in axes)

    def rounded_up(self, sizes: Sequence[Size]) -> Windows:
        """With a last window that hangs over the padding's end, unless it starts in the padding."""
        pads = []
        for size, (before, after), reach, stride in zip(
            sizes, self.pads, self.reaches, self.strides, strict=True
        ):
            last = -(-(size + before + after - reach) // stride) * stride
            last = choose(last >= size + before, last - stride, last)
            pads.append((before, larger(last + reach - size - before, 0)))
        return replace(self, pads=tuple(pads))

    def padded(self, images: Tensor, fill: Any = 0) -> Tensor:
        return df.pad(images, [(0, 0), *self.pads, (0, 0)], constant_values=fill)

    def slide(
        self, images: Tensor, apply: Callable[[Tensor, Sliding], Tensor], fill: Any = 0
    ) -> Tensor:
        """Apply a sliding op. It pads for itself unless the amounts wait for the images' sizes."""
        padding: Any = self.pads
        if not all(map(are_known, self.pads)):
            images, padding = self.padded(images, fill), "VALID"
        elif not any(map(any, self.pads)):
            padding = "VALID"
        return apply(images, self.sliding(padding))

    def sliding(self, padding: Any) -> Sliding:
        if len(self.taps) > 3:
            raise UnsupportedError(f"{len(self.taps)} spatial axes")
        layout = Layout(len(self.taps), channels_first=False)
        return Sliding(layout, self.strides, padding, self.dilations)

    def spans(self, sizes: Sequence[Size]) -> Iterator[tuple[Span, ...]]:
        """For each tap in row-major order, the part of the padded images that it reads."""
        axes = list(zip(self.dilations, self.strides, self.counts(sizes), strict=True))
        unrolled(math.prod(self.taps))
        for tap in np.ndindex(*self.taps):
            parts = (
                (k * gap, k * gap + (count - 1) * stride + 1, stride)
                for k, (gap, stride, count) in zip(tap, axes, strict=True)
            )
            yield (WHOLE, *parts, WHOLE)


def spatial_sizes(images: Tensor) -> tuple[Size, ...]:
    return sizes_of(images)[1:-1]
