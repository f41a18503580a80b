"""Operators that read images between their pixels, at positions that are data."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal

import dataflow as df
from dataflow.core.shapes import Size
from dataflow.core.tensor import Tensor
from dataflow.image.interpolation import cubic
from dataflow.onnx.known import entries, entry
from dataflow.onnx.ops.convolution import taps_of
from dataflow.onnx.ops.windows import Ints, Windows
from dataflow.onnx.registry import converts
from dataflow.ops.control import checked
from dataflow.ops.indexing.positions import as_position, counted, merged, swapped, wide
from dataflow.ops.precision import as_type, widened
from dataflow.primitives import elementwise as each
from dataflow.primitives.boundary import CheckRange
from dataflow.primitives.elementwise import select
from dataflow.primitives.indexing import Gather
from dataflow.primitives.movement import Reshape, sizes_of

# The pixels that positions along one axis read, and their weights, both along a new last axis.
Taps = tuple[Tensor, Tensor]


def _taps(positions: Tensor, mode: str) -> Taps:
    at = df.expand_dims(positions, -1)
    if mode == "nearest":
        return each.rint(at), df.ones_like(at)
    below = each.floor(at)
    if mode == "linear":
        is_above = df.constant([False, True])
        return below + at._like([0, 1]), select(is_above, at - below, 1 - (at - below))
    pixels = below + at._like([-1, 0, 1, 2])
    return pixels, cubic(pixels - at)


def _weighted(
    images: Tensor, axes: Sequence[Taps], sizes: Sequence[Size], first: Size = 0
) -> Tensor:
    """[batch, channels, ..., taps] terms, from [batch, channels, pixels] and [batch, ...] taps.

    A pixel outside the image is zero. `first` is where the image begins among the pixels.
    """

    def outer(a: Tensor, b: Tensor, combine: each.Function) -> Tensor:
        pairs = combine(df.expand_dims(a, -1), df.expand_dims(b, -2))
        return merged(pairs, pairs._type.rank - 2, pairs._type.rank)

    offsets, weights = df.constant([0], df.int64), images._like([1])
    for (pixels, shares), size in zip(axes, sizes, strict=True):
        is_inside = (pixels >= 0) & (pixels < as_type(size, pixels.dtype))
        offsets = outer(offsets * size, wide(select(is_inside, pixels, 0)), each.add)
        weights = outer(weights, as_type(select(is_inside, shares, 0), images.dtype), each.multiply)
    return Gather(2, 1)(images, offsets + first) * df.expand_dims(weights, 1)


def _reflected(x: Tensor, low: Tensor, high: Tensor) -> Tensor:
    span = high - low
    phase = each.floor_modulo(x - low, select(span > 0, 2 * span, 1))
    return low + select(span > 0, span - abs(phase - span), 0)


@converts("GridSample")
def grid_sample(
    x: Tensor,
    grid: Tensor,
    *,
    align_corners: int,
    mode: Literal["nearest", "linear", "bilinear", "cubic", "bicubic"],
    padding_mode: Literal["zeros", "border", "reflection"],
) -> Tensor:
    sizes, grid, axes = sizes_of(x)[2:], widened(grid), []
    for number, size in enumerate(sizes):
        last = as_type(size, grid.dtype) - 1
        low, high = (last * 0, last) if align_corners else (last._like(-0.5), last + 0.5)
        positions = (grid[..., len(sizes) - 1 - number] + 1) / 2 * (high - low) + low
        if padding_mode == "reflection":
            positions = _reflected(positions, low, high)
        pixels, weights = _taps(positions, mode.removeprefix("bi"))
        if padding_mode == "reflection":
            pixels = _reflected(pixels, low, high)
        axes.append(
            (pixels if padding_mode == "zeros" else df.clip_by_value(pixels, 0, last), weights)
        )
    images = widened(x) if x.dtype.is_floating else as_type(x, df.float64)
    terms = _weighted(merged(images, 2, x._type.rank), axes, sizes)
    return as_type(df.reduce_sum(terms, -1), x.dtype)


@converts("AffineGrid")
def affine_grid(theta: Tensor, size: Tensor, *, align_corners: int) -> Tensor:
    batch, _, *sizes = entries(size)
    rank, matrices = len(sizes), widened(theta)
    columns = df.unstack(Reshape((batch, *[1] * rank, rank, rank + 1))(matrices), rank + 1, -1)
    grid = columns[rank]
    for axis, count in enumerate(sizes):
        at, n = as_type(counted(count), grid.dtype), as_type(count, grid.dtype)
        places = 2 * at / df.maximum(n - 1, 1) - 1 if align_corners else (2 * at + 1) / n - 1
        grid += Reshape((count, *[1] * (rank - axis)))(places) * columns[rank - 1 - axis]
    return as_type(grid, theta.dtype)


@converts("RoiAlign")
def roi_align(
    x: Tensor,
    rois: Tensor,
    batch_indices: Tensor,
    *,
    mode: Literal["avg", "max"],
    output_height: int,
    output_width: int,
    sampling_ratio: int,
    spatial_scale: float,
    coordinate_transformation_mode: Literal[
        "half_pixel", "output_half_pixel"
    ] = "output_half_pixel",
) -> Tensor:
    batch, _, *sizes = sizes_of(x)
    is_centred = coordinate_transformation_mode == "half_pixel"
    # The axes are [1, regions, rows, columns, samples down, samples across].
    corners = widened(rois)[None, :, None, None, None, None] * spatial_scale - 0.5 * is_centred
    axes, counts, used = [], [], []
    for number, (size, bins) in enumerate(zip(sizes, (output_height, output_width), strict=True)):
        start = corners[..., 1 - number]
        extent = corners[..., 3 - number] - start
        step = (extent if is_centred else df.maximum(extent, 1)) / bins
        count = start._like(sampling_ratio) if sampling_ratio > 0 else each.relu(each.ceil(step))
        most = sampling_ratio if sampling_ratio > 0 else entry(df.maximum(df.reduce_max(count), 1))
        cell = as_type(Reshape((bins, *[1] * (3 - number)))(counted(bins)), start.dtype)
        sample = as_type(Reshape((most, *[1] * (1 - number)))(counted(most)), start.dtype)
        counts.append(df.maximum(count, 1))
        used.append(sample < count)
        at, end = (
            start + cell * step + (sample + 0.5) * step / counts[-1],
            as_type(size, start.dtype),
        )
        pixels, weights = _taps(df.clip_by_value(at, 0, end - 1), "linear")
        axes.append((pixels, select(((at >= -1) & (at <= end) & used[-1])[..., None], weights, 0)))
    image = checked(batch_indices, CheckRange("Batch index", batch))
    first = image[:, None, None, None, None, None] * as_position(math.prod(sizes))
    terms = _weighted(merged(swapped(widened(x), 0, 1), 1, 4)[None], axes, sizes, first)[0]
    if mode == "avg":
        result = df.reduce_sum(terms / (counts[0] * counts[1])[..., None], [4, 5, 6])
    else:
        result = df.reduce_max(select((used[0] & used[1])[..., None], terms, -math.inf), [4, 5, 6])
        result = select(df.equal(result, -math.inf), 0, result)
    return as_type(swapped(result, 0, 1), x.dtype)


@converts("DeformConv")
def deformable_conv(
    x: Tensor,
    filters: Tensor,
    offsets: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    group: int,
    offset_group: int,
    kernel_shape: Ints = None,
    strides: Ints = None,
    dilations: Ints = None,
    pads: Ints = None,
) -> Tensor:
    (batch, channels, *sizes), outputs = sizes_of(x), sizes_of(filters)[0]
    windows = Windows.over(sizes, taps_of(filters, kernel_shape), strides, dilations, pads)
    taps, counts, rank = windows.taps, windows.counts(sizes), len(sizes)
    parts = batch * offset_group
    shifts, axes = Reshape((parts, *taps, rank, *counts))(widened(offsets)), []
    for at, (before, _) in enumerate(windows.pads):
        tap = Reshape((taps[at], *[1] * (2 * rank - 1 - at)))(
            counted(taps[at], 0, windows.dilations[at])
        )
        start = Reshape((counts[at], *[1] * (rank - 1 - at)))(
            counted(counts[at], -before, windows.strides[at])
        )
        shift = shifts[(slice(None),) * (1 + rank) + (at,)]
        axes.append(_taps(as_type(tap + start, shift.dtype) + shift, "linear"))
    images = Reshape((parts, channels // offset_group, math.prod(sizes)))(widened(x))
    columns = df.reduce_sum(_weighted(images, axes, sizes), -1)
    if mask is not None:
        columns *= Reshape((parts, 1, *taps, *counts))(widened(mask))
    inner = channels // group * math.prod(taps)
    product = df.matmul(
        Reshape((group, outputs // group, inner))(widened(filters)),
        Reshape((batch, group, inner, math.prod(counts)))(columns),
    )
    result = Reshape((batch, outputs, *counts))(product)
    if bias is not None:
        result += Reshape((outputs, *[1] * rank))(widened(bias))
    return as_type(result, x.dtype)
