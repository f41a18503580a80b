"""Operators that read images between their pixels, at positions that are data."""

from __future__ import annotations

import math
from typing import Literal

import dataflow as df
from dataflow.core.tensor import Tensor
from dataflow.image.sampling import mapped_grid, sampled, taps_at, weighted_terms
from dataflow.onnx.known import entries, entry
from dataflow.onnx.ops.convolution import taps_of
from dataflow.onnx.ops.windows import Ints, Windows
from dataflow.onnx.registry import converts
from dataflow.ops.control import checked
from dataflow.ops.indexing.positions import as_position, counted, merged, swapped
from dataflow.ops.precision import as_type, widened
from dataflow.primitives import elementwise as each
from dataflow.primitives.boundary import CheckRange
from dataflow.primitives.elementwise import select
from dataflow.primitives.movement import Reshape, sizes_of


@converts("GridSample")
def grid_sample(
    x: Tensor,
    grid: Tensor,
    *,
    align_corners: int,
    mode: Literal["nearest", "linear", "bilinear", "cubic", "bicubic"],
    padding_mode: Literal["zeros", "border", "reflection"],
) -> Tensor:
    return sampled(x, grid, mode.removeprefix("bi"), padding_mode, bool(align_corners))


@converts("AffineGrid")
def affine_grid(theta: Tensor, size: Tensor, *, align_corners: int) -> Tensor:
    batch, _, *sizes = entries(size)
    matrices = Reshape((batch, len(sizes), len(sizes) + 1))(theta)
    return mapped_grid(matrices, sizes, bool(align_corners), lone_corner=-1)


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
        pixels, weights = taps_at(df.clip_by_value(at, 0, end - 1), "linear")
        axes.append((pixels, select(((at >= -1) & (at <= end) & used[-1])[..., None], weights, 0)))
    image = checked(batch_indices, CheckRange("Batch index", batch))
    first = image[:, None, None, None, None, None] * as_position(math.prod(sizes))
    terms = weighted_terms(merged(swapped(widened(x), 0, 1), 1, 4)[None], axes, sizes, first)[0]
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
        axes.append(taps_at(as_type(tap + start, shift.dtype) + shift, "linear"))
    images = Reshape((parts, channels // offset_group, math.prod(sizes)))(widened(x))
    columns = df.reduce_sum(weighted_terms(images, axes, sizes), -1)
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
