"""Convolution, pooling and patches as ONNX and PyTorch describe them.

Each axis has its own padding, which may depend on the images' sizes. Images have the channels last.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from dataflow import dtypes
from dataflow.core.shapes import Size
from dataflow.core.tensor import Tensor
from dataflow.nn.convolutions import convolved, transposed
from dataflow.nn.pooling import combined
from dataflow.nn.sliding import Layout, Sliding
from dataflow.ops.arrays import pad
from dataflow.ops.creation import ones
from dataflow.ops.indexing.positions import counted
from dataflow.ops.sizes import larger, smaller
from dataflow.primitives import elementwise as each
from dataflow.primitives.axes import are_known
from dataflow.primitives.elementwise import Function, select
from dataflow.primitives.indexing import Gather, ScatterAdd
from dataflow.primitives.movement import WHOLE, Reshape, Slice, Span, Transpose, sizes_of
from dataflow.primitives.reduction import identity_of
from dataflow.primitives.sources import Iota

Pads = tuple[tuple[Size, Size], ...]


@dataclass(frozen=True)
class Windows:
    """Along each axis, tap `k` of window `i` reads `i*stride + k*dilation - before`."""

    taps: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads: Pads

    @property
    def reaches(self) -> tuple[int, ...]:
        return tuple((n - 1) * gap + 1 for n, gap in zip(self.taps, self.dilations, strict=True))

    def counts(self, sizes: Sequence[Size]) -> tuple[Size, ...]:
        """How many windows fit along each axis."""
        axes = zip(sizes, self.pads, self.reaches, self.strides, strict=True)
        return tuple((size + sum(pads) - reach) // stride + 1 for size, pads, reach, stride in axes)

    def covered(self, counts: Sequence[Size]) -> tuple[Size, ...]:
        """How far that many windows extend along each axis, padding included."""
        axes = zip(counts, self.strides, self.reaches, strict=True)
        return tuple((count - 1) * stride + reach for count, stride, reach in axes)

    def rounded_up(self, sizes: Sequence[Size]) -> Self:
        """With a last window that hangs over the padding's end, unless it starts in the padding."""
        pads = []
        for size, (before, after), reach, stride in zip(
            sizes, self.pads, self.reaches, self.strides, strict=True
        ):
            last = -(-(size + before + after - reach) // stride) * stride
            last = smaller(last, (size + before - 1) // stride * stride)
            pads.append((before, larger(last + reach - size - before, 0)))
        return replace(self, pads=tuple(pads))

    def padded(self, images: Tensor, fill: Any = 0) -> Tensor:
        return pad(images, [(0, 0), *self.pads, (0, 0)], constant_values=fill)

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
        layout = Layout(len(self.taps), channels_first=False)
        return Sliding(layout, self.strides, padding, self.dilations)

    def spans(self, sizes: Sequence[Size]) -> Iterator[tuple[Span, ...]]:
        """For each tap in row-major order, the part of the padded images that it reads."""
        axes = list(zip(self.dilations, self.strides, self.counts(sizes), strict=True))
        for tap in np.ndindex(*self.taps):
            parts = (
                (k * gap, k * gap + (count - 1) * stride + 1, stride)
                for k, (gap, stride, count) in zip(tap, axes, strict=True)
            )
            yield (WHOLE, *parts, WHOLE)


def spatial_sizes(images: Tensor) -> tuple[Size, ...]:
    return sizes_of(images)[1:-1]


def _taps_first(filters: Tensor) -> Tensor:
    return Transpose((*range(2, filters._type.rank), 1, 0))(filters)


def convolve(images: Tensor, filters: Tensor, windows: Windows) -> Tensor:
    """The filters are [out, in / groups, *taps]."""
    return windows.slide(images, lambda x, how: convolved(x, _taps_first(filters), how))


def convolve_transposed(images: Tensor, filters: Tensor, windows: Windows, groups: Size) -> Tensor:
    """The filters are [in, out / groups, *taps], and the windows' pads are cut from the result.

    A negative cut at the end lengthens the result, by places that no tap reaches.
    """
    covered, cuts = windows.covered(spatial_sizes(images)), windows.pads
    is_direct = all(are_known(pair) and min(pair) >= 0 for pair in cuts)
    padding = cuts if is_direct else ((0, 0),) * len(cuts)
    made = [size - sum(pair) for size, pair in zip(covered, padding, strict=True)]
    shape = [-1, *made, sizes_of(filters)[1] * groups]
    result = transposed(images, _taps_first(filters), shape, windows.sliding(padding))
    if is_direct:
        return result
    lengthened = pad(result, [(0, 0), *((0, larger(-b, 0)) for _, b in cuts), (0, 0)])
    spans = [(a, size - b, 1) for (a, b), size in zip(cuts, covered, strict=True)]
    return Slice((WHOLE, *spans, WHOLE))(lengthened)


def pooled(images: Tensor, windows: Windows, combine: Function) -> Tensor:
    return windows.slide(
        images,
        lambda x, how: how.layout.around(x, lambda x: combined(x, how, windows.taps, combine)),
        identity_of(combine, images.dtype),
    )


def averaged(images: Tensor, asked: Windows, rounds_up: bool, counts_padding: bool) -> Tensor:
    """Each window's mean. What rounding up adds to the padding never counts."""
    sizes = spatial_sizes(images)
    windows = asked.rounded_up(sizes) if rounds_up else asked
    total, inside = pooled(images, windows, each.add), ones([1, *sizes, 1], images.dtype)
    if counts_padding:
        inside, pairs = asked.padded(inside, 1), zip(windows.pads, asked.pads, strict=True)
        added = tuple((0, larger(new[1] - old[1], 0) if rounds_up else 0) for new, old in pairs)
        windows = replace(windows, pads=added)
    if all(are_known(pair) and not any(pair) for pair in windows.pads):
        return total / math.prod(windows.taps)
    spans = ((0, size, 1) for size in spatial_sizes(total))
    return total / Slice((WHOLE, *spans, WHOLE))(pooled(inside, windows, each.add))


def winners(images: Tensor, largest: Tensor, windows: Windows, steps: Sequence[Size]) -> Tensor:
    """Where each window's first maximum lies, as the sum of its coordinates times `steps`."""
    sizes = spatial_sizes(images)
    places = images.graph._add(Iota(dtypes.int64, sizes_of(images), tuple(steps)))
    places, values = windows.padded(places, -1), windows.padded(images)
    found = places._like(-1)
    for span in reversed(list(windows.spans(sizes))):
        place, value = Slice(span)(places), Slice(span)(values)
        is_largest = each.equal(value, largest) | each.not_equal(value, value)
        found = select(is_largest & (place >= 0), place, found)
    return found


def to_columns(x: Tensor, windows: Windows) -> Tensor:
    """[batch, channels, *sizes] -> [batch, channels * taps, windows]."""
    (batch, channels, *sizes), rank = sizes_of(x), len(windows.taps)
    counts = windows.counts(sizes)
    x = pad(x, [(0, 0), (0, 0), *windows.pads])
    for axis in reversed(range(rank)):
        x = Gather(2 + axis)(x, _places(windows, counts, axis))
    x = Transpose((0, 1, *range(2, 2 + 2 * rank, 2), *range(3, 2 + 2 * rank, 2)))(x)
    return Reshape((batch, channels * math.prod(windows.taps), math.prod(counts)))(x)


def from_columns(x: Tensor, windows: Windows, sizes: Sequence[Size]) -> Tensor:
    """The reverse of `to_columns`, in which overlapping windows add up."""
    (batch, rows, _), rank, counts = sizes_of(x), len(sizes), windows.counts(sizes)
    x = Reshape((batch, rows // math.prod(windows.taps), *windows.taps, *counts))(x)
    # One axis at a time, each pair of a tap and a window is added to the place that it covers.
    for axis in range(rank):
        order = [at for at in range(x._type.rank) if at not in (2, 2 + rank - axis)]
        pairs = Transpose((*order, 2, 2 + rank - axis))(x)
        places = _places(windows, counts, axis) - windows.pads[axis][0]
        x = ScatterAdd(len(order), sizes[axis])(pairs, places)
    return x


def _places(windows: Windows, counts: Sequence[Size], axis: int) -> Tensor:
    """[taps, windows]: what each reads along one axis of the padded images."""
    taps = counted(windows.taps[axis], 0, windows.dilations[axis])
    return taps[:, None] + counted(counts[axis], 0, windows.strides[axis])
