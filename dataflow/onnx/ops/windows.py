"""The attributes that convolution and pooling share."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, Literal

from dataflow.core.shapes import Size
from dataflow.errors import BadValueError
from dataflow.nn import windows as library
from dataflow.nn.sliding import Sliding, same_padding
from dataflow.onnx.known import unrolled
from dataflow.onnx.types import UnsupportedError
from dataflow.primitives.movement import Span

AutoPad = Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]
Ints = Sequence[int] | None


def per_axis(values: Ints, count: int, default: int, what: str) -> tuple[int, ...]:
    if values and len(values) != count:
        raise BadValueError(f"`{what}` takes {count} numbers, not {len(values)}.")
    return tuple(values or [default] * count)


class Windows(library.Windows):
    """Windows that a file describes, and that are refused past our limits."""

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

    def sliding(self, padding: Any) -> Sliding:
        if len(self.taps) > 3:
            raise UnsupportedError(f"{len(self.taps)} spatial axes")
        return super().sliding(padding)

    def spans(self, sizes: Sequence[Size]) -> Iterator[tuple[Span, ...]]:
        unrolled(math.prod(self.taps))
        return super().spans(sizes)
