"""Convolutions."""

from __future__ import annotations

from dataclasses import replace

import dataflow as df
from dataflow.core.shapes import merge
from dataflow.core.tensor import Tensor
from dataflow.errors import BadValueError
from dataflow.nn.sliding import halves
from dataflow.nn.windows import convolve, convolve_transposed, from_columns, spatial_sizes
from dataflow.onnx.known import entries
from dataflow.onnx.ops.windows import AutoPad, Ints, Windows, per_axis
from dataflow.onnx.registry import converts
from dataflow.ops.arrays import channels_first, channels_last
from dataflow.ops.precision import as_type
from dataflow.ops.sizes import larger
from dataflow.primitives.movement import sizes_of
from dataflow.primitives.shaping import provided_equal


def taps_of(filters: Tensor, kernel_shape: Ints) -> tuple[int, ...]:
    return merge(filters._type.shape[2:], kernel_shape or None)


@converts("Conv")
def conv(
    x: Tensor,
    filters: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: AutoPad,
    group: int,
    kernel_shape: Ints = None,
    strides: Ints = None,
    dilations: Ints = None,
    pads: Ints = None,
) -> Tensor:
    x = df.ensure_shape(x, [None] * filters._type.rank) if x._type.shape is None else x
    images, taps = channels_last(x), taps_of(filters, kernel_shape)
    complaint = "The images have {} channels, but the filters' groups take {}."
    images = provided_equal(images, sizes_of(x)[1], sizes_of(filters)[1] * group, complaint)
    windows = Windows.over(spatial_sizes(images), taps, strides, dilations, pads, auto_pad)
    result = convolve(images, filters, windows)
    return channels_first(result if bias is None else result + bias)


@converts("ConvTranspose")
def conv_transpose(
    x: Tensor,
    filters: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: AutoPad,
    group: int,
    kernel_shape: Ints = None,
    strides: Ints = None,
    dilations: Ints = None,
    pads: Ints = None,
    output_padding: Ints = None,
    output_shape: Ints = None,
) -> Tensor:
    images = channels_last(x)
    sizes, taps = spatial_sizes(images), taps_of(filters, kernel_shape)
    windows, rank = Windows.over(sizes, taps, strides, dilations, pads), len(sizes)
    covered = windows.covered(sizes)
    extras = per_axis(output_padding, rank, 0, "output_padding")
    cuts = windows.pads
    if output_shape or auto_pad.startswith("SAME"):
        scaled = [size * stride for size, stride in zip(sizes, windows.strides, strict=True)]
        wanted = per_axis(output_shape[-rank:], rank, 0, "output_shape") if output_shape else scaled
        totals = [n + extra - size for n, extra, size in zip(covered, extras, wanted, strict=True)]
        befores = [halves(larger(total, 0), auto_pad == "SAME_UPPER")[0] for total in totals]
        cuts = tuple((before, n - before) for before, n in zip(befores, totals, strict=True))
    cuts = tuple((a, b - extra) for (a, b), extra in zip(cuts, extras, strict=True))
    result = convolve_transposed(images, filters, replace(windows, pads=cuts), group)
    return channels_first(result if bias is None else result + bias)


@converts("Col2Im")
def columns_to_image(
    x: Tensor,
    image_shape: Tensor,
    block_shape: Tensor,
    *,
    strides: Ints = None,
    dilations: Ints = None,
    pads: Ints = None,
) -> Tensor:
    taps = entries(block_shape)
    sizes = entries(image_shape, len(taps))
    rank, columns = len(sizes), df.ensure_shape(x, [None] * 3)
    if len(taps) != rank:
        raise BadValueError(f"The image has {rank} axes, but a block has {len(taps)}.")
    steps, gaps = per_axis(strides, rank, 1, "strides"), per_axis(dilations, rank, 1, "dilations")
    amounts = per_axis(pads, 2 * rank, 0, "pads")
    windows = Windows(taps, steps, gaps, tuple(zip(amounts[:rank], amounts[rank:], strict=True)))
    columns = as_type(columns, df.int32) if x.dtype.is_bool else columns
    return as_type(from_columns(columns, windows, sizes), x.dtype)
