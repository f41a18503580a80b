"""Every contraction as a matrix product: result[row, column] = sum of a[row, k] * b[k, column].

                    row                k                  column
    Conv            output pixel       tap, in channel    out channel
    ConvInputGrad   image pixel        tap, out channel   in channel
    ConvFilterGrad  tap, in channel    output pixel       out channel

A convolution's `a` is never built. Its pixels are sorted into bands, along each axis, such that
all the pixels of a band use the same taps. A kernel then skips the taps that would meet padding or
fall between strides, and needs no test in its inner loop.
"""

from __future__ import annotations

import math
import operator
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, replace

from dataflow.core.shapes import TensorType
from dataflow.primitives.base import Primitive
from dataflow.primitives.convolution import Conv, ConvFilterGrad, ConvInputGrad
from dataflow.primitives.matmul import MatMul
from placement.targets.sparsity import SparseMatMul


@dataclass(frozen=True)
class Band:
    """Evenly spaced pixels along one axis, and the evenly spaced taps that they all use."""

    pixel: int  # the first
    pixels: int
    tap: int  # the first
    taps: int
    source: int  # what the first tap of the first pixel reads


@dataclass(frozen=True)
class Axis:
    """Tap `t` of pixel `p` reads the source at (p*stride + t*dilation - before) / spacing.

    Where that is a fraction, or outside the source, it reads zero.
    """

    pixels: int
    taps: int
    sources: int
    stride: int
    dilation: int
    before: int
    spacing: int = 1

    def transposed(self) -> Axis:
        """The axis that carries values back from pixels to sources, with its taps reversed."""
        before = (self.taps - 1) * self.dilation - self.before
        return Axis(self.sources, self.taps, self.pixels, 1, self.dilation, before, self.stride)

    @property
    def span(self) -> int:
        """A bound on every position along the axis."""
        return max(self.pixels * self.stride + self.taps * self.dilation, self.sources, self.before)

    @property
    def tap_step(self) -> int:
        """How far apart a band's taps are. Its pixels are `spacing` apart."""
        return self.spacing // math.gcd(self.spacing, self.dilation)

    @property
    def source_step(self) -> int:
        """How far apart a band's taps read the source. Its pixels read it `stride` apart."""
        return self.tap_step * self.dilation // self.spacing

    def phases(self) -> list[Band]:
        """The fewest bands whose taps read no fraction. They may read outside the source."""
        return [self._phase(pixel) for pixel in range(min(self.spacing, self.pixels))]

    def bands(self) -> list[Band]:
        """Bands whose taps all read the source itself."""
        return [band for phase in self.phases() for band in self._within_source(phase)]

    def _phase(self, pixel: int) -> Band:
        pixels = len(range(pixel, self.pixels, self.spacing))
        for tap in range(self.taps):
            position = pixel * self.stride + tap * self.dilation - self.before
            if position % self.spacing == 0:
                taps = len(range(tap, self.taps, self.tap_step))
                return Band(pixel, pixels, tap, taps, position // self.spacing)
        return Band(pixel, pixels, 0, 0, 0)

    def _within_source(self, phase: Band) -> Iterator[Band]:
        def taps_past(index: int) -> tuple[int, ...]:
            """How many of a pixel's taps read past the source's start, and past its end."""
            last = phase.source + index * self.stride + (phase.taps - 1) * self.source_step
            counts = ((last - edge) // self.source_step + 1 for edge in (0, self.sources))
            return tuple(min(max(count, 0), phase.taps) for count in counts)

        first = 0
        while first < phase.pixels:
            started, ended = taps_past(first)
            end = bisect_right(range(phase.pixels), taps_past(first), key=taps_past)
            skipped = phase.taps - started
            yield Band(
                pixel=phase.pixel + first * self.spacing,
                pixels=end - first,
                tap=phase.tap + skipped * self.tap_step,
                taps=started - ended,
                source=phase.source + first * self.stride + skipped * self.source_step,
            )
            first = end


@dataclass(frozen=True)
class Product:
    """`count` independent products."""

    count: int
    rows: int
    inner: int
    columns: int
    transpose_a: bool
    transpose_b: bool
    # For a, b and the result, how many matrices interleave their rows, as attention's heads do.
    heads: tuple[int, ...] = (1, 1, 1)
    sparse: int | None = None


@dataclass(frozen=True)
class Patches:
    """The matrix with a row for each pixel of each image, and a column for each tap and channel.

    There is one for each of the `groups`, which each have `channels` of a pixel's channels.
    """

    images: int
    y: Axis
    x: Axis
    channels: int
    groups: int = 1

    @property
    def are_plain(self) -> bool:
        """Whether they are just the image's own pixels, as for a 1 x 1 convolution."""
        return self.groups == 1 and all(
            (x.taps, x.stride, x.spacing, x.before, x.pixels) == (1, 1, 1, 0, x.sources)
            for x in (self.y, self.x)
        )

    @property
    def pitch(self) -> int:
        return self.groups * self.channels

    @property
    def taps(self) -> int:
        return self.y.taps * self.x.taps

    @property
    def pixels(self) -> int:
        return self.images * self.y.pixels * self.x.pixels

    @property
    def depth(self) -> int:
        return self.taps * self.channels


@dataclass(frozen=True)
class Convolution:
    """Patches times filters. For an input gradient the filters are reversed and transposed."""

    patches: Patches
    columns: int
    reverse: bool
    # The height and width of a pool's gradient, if that and its winners stand for the patches.
    windows: tuple[int, int] | None = None

    @property
    def is_depthwise(self) -> bool:
        groups = self.patches.groups
        return 1 < groups == (self.columns if self.reverse else self.patches.pitch)

    def as_product(self) -> Product:
        """What it is if its patches are plain."""
        patches = self.patches
        return Product(1, patches.pixels, patches.channels, self.columns, False, self.reverse)


@dataclass(frozen=True)
class FilterGradient:
    """Transposed patches times the outputs' gradient."""

    patches: Patches
    columns: int
    # The height and width of a pool's gradient, if that and its winners stand for the outputs'.
    windows: tuple[int, int] | None = None

    @property
    def is_depthwise(self) -> bool:
        return 1 < self.patches.groups == self.patches.pitch

    def as_product(self) -> Product:
        """What it is if its patches are plain."""
        return Product(1, self.patches.channels, self.patches.pixels, self.columns, True, False)


def geometry_of(
    primitive: Primitive, result: TensorType, a: TensorType, b: TensorType, *winners: TensorType
) -> Product | Convolution | FilterGradient:
    if isinstance(primitive, MatMul):
        axes, flips = primitive.row_axes, (primitive.transpose_a, primitive.transpose_b)
        rows, columns = result.shape[axes[2]], result.shape[-1]
        inner = a.shape[axes[0] if primitive.transpose_a else -1]
        stored = zip((a, b, result), axes, strict=True)
        heads = tuple(math.prod(x.shape[axis + 1 : -1]) for x, axis in stored)
        count = result.size // rows // columns
        sparse = primitive.sparse if isinstance(primitive, SparseMatMul) else None
        return Product(count, rows, inner, columns, *flips, heads, sparse)
    if isinstance(primitive, Conv):
        return Convolution(_patches(primitive, a, b), result.shape[3], reverse=False)
    windows = winners[0].shape[1:3] if winners else None
    if isinstance(primitive, ConvFilterGrad):
        return FilterGradient(_patches(primitive, a, result), result.shape[3], windows)
    assert isinstance(primitive, ConvInputGrad), primitive
    forward = _patches(primitive, result, b)
    channels = a.shape[3] // forward.groups
    back = replace(forward, y=forward.y.transposed(), x=forward.x.transposed(), channels=channels)
    return Convolution(back, result.shape[3], reverse=True, windows=windows)


def _patches(
    primitive: Conv | ConvInputGrad | ConvFilterGrad,
    images: TensorType,
    filters: TensorType,
) -> Patches:
    window = primitive.window
    # Bands and taps are written into the source, so only the number of images may be symbolic.
    for size in (*images.shape[1:], *filters.shape):
        operator.index(size)
    pads = window.pads(images.shape[1:3], filters.shape[:2])
    y, x = (
        Axis(
            pixels=window.output(images.shape[1:3], filters.shape[:2])[axis],
            taps=filters.shape[axis],
            sources=images.shape[1 + axis],
            stride=window.strides[axis],
            dilation=window.dilations[axis],
            before=pads[axis][0],
        )
        for axis in (0, 1)
    )
    return Patches(images.shape[0], y, x, filters.shape[2], images.shape[3] // filters.shape[2])
