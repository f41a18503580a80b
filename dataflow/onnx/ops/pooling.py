"""Pooling."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

import dataflow as df
from dataflow.core.tensor import Tensor
from dataflow.nn.pooling import combined
from dataflow.onnx.known import entries
from dataflow.onnx.node import Node
from dataflow.onnx.ops.gathers import positions_in
from dataflow.onnx.ops.windows import AutoPad, Ints, Windows, spatial_sizes
from dataflow.onnx.registry import converts
from dataflow.onnx.types import UnsupportedError
from dataflow.ops.arrays import channels_first, channels_last
from dataflow.ops.precision import as_type, widened
from dataflow.ops.reductions import root
from dataflow.ops.sizes import larger
from dataflow.primitives import elementwise as each
from dataflow.primitives.axes import are_known
from dataflow.primitives.elementwise import Function, select
from dataflow.primitives.indexing import Scatter
from dataflow.primitives.movement import WHOLE, Reshape, Slice, sizes_of
from dataflow.primitives.reduction import identity_of
from dataflow.primitives.sources import Iota


def _pooled(images: Tensor, windows: Windows, combine: Function) -> Tensor:
    return windows.slide(
        images,
        lambda x, how: how.layout.around(x, lambda x: combined(x, how, windows.taps, combine)),
        identity_of(combine, images.dtype),
    )


@converts("MaxPool")
def max_pool(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    auto_pad: AutoPad,
    strides: Ints = None,
    dilations: Ints = None,
    pads: Ints = None,
    ceil_mode: int = 0,
    storage_order: Literal[0, 1] = 0,
    node: Node,
) -> list[Tensor]:
    # Its integer types have eight bits, so floats hold them exactly.
    images = channels_last(x if x.dtype.is_floating else as_type(x, df.float32))
    sizes = spatial_sizes(images)
    windows = Windows.over(sizes, kernel_shape, strides, dilations, pads, auto_pad)
    windows = windows.rounded_up(sizes) if ceil_mode else windows
    largest = _pooled(images, windows, each.maximum)
    results = [channels_first(as_type(largest, x.dtype))]
    if node.wants(1):
        results.append(channels_first(_winners(images, largest, windows, storage_order)))
    return results


def _winners(images: Tensor, largest: Tensor, windows: Windows, by_columns: int) -> Tensor:
    """Where each window's first maximum lies in the flattened input, whose channels are first."""
    _, *sizes, channels = shape = sizes_of(images)
    steps = [math.prod(sizes[:at] if by_columns else sizes[at + 1 :]) for at in range(len(sizes))]
    area = math.prod(sizes)
    places = images.graph._add(Iota(df.int64, shape, (channels * area, *steps, area)))
    places, values = windows.padded(places, -1), windows.padded(images)
    found = places._like(-1)
    for span in reversed(list(windows.spans(sizes))):
        place, value = Slice(span)(places), Slice(span)(values)
        found = select((df.equal(value, largest) | df.is_nan(value)) & (place >= 0), place, found)
    return found


@converts("AveragePool")
def average_pool(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    auto_pad: AutoPad,
    count_include_pad: int,
    strides: Ints = None,
    dilations: Ints = None,
    pads: Ints = None,
    ceil_mode: int = 0,
) -> Tensor:
    if count_include_pad and ceil_mode and max(dilations or [1]) > 1:
        raise UnsupportedError(
            "count_include_pad, ceil_mode and dilations, where runtimes disagree"
        )
    images = channels_last(widened(x))
    sizes = spatial_sizes(images)
    asked = Windows.over(sizes, kernel_shape, strides, dilations, pads, auto_pad)
    windows = asked.rounded_up(sizes) if ceil_mode else asked
    total, inside = _pooled(images, windows, each.add), df.ones([1, *sizes, 1], images.dtype)
    if count_include_pad:
        # What rounding up adds to the padding never counts.
        inside, pairs = asked.padded(inside, 1), zip(windows.pads, asked.pads, strict=True)
        added = tuple((0, larger(new[1] - old[1], 0) if ceil_mode else 0) for new, old in pairs)
        windows = replace(windows, pads=added)
    count: Tensor | int = math.prod(kernel_shape)
    if not all(are_known(pair) and not any(pair) for pair in windows.pads):
        spans = ((0, size, 1) for size in spatial_sizes(total))
        count = Slice((WHOLE, *spans, WHOLE))(_pooled(inside, windows, each.add))
    return channels_first(as_type(total / count, x.dtype))


@converts("LpPool")
def lp_pool(
    x: Tensor,
    *,
    p: int,
    kernel_shape: Sequence[int],
    auto_pad: AutoPad,
    strides: Ints = None,
    dilations: Ints = None,
    pads: Ints = None,
    ceil_mode: int = 0,
) -> Tensor:
    images = channels_last(widened(x))
    sizes = spatial_sizes(images)
    windows = Windows.over(sizes, kernel_shape, strides, dilations, pads, auto_pad)
    total = _pooled(abs(images) ** p, windows.rounded_up(sizes) if ceil_mode else windows, each.add)
    return channels_first(as_type(root(total, p), x.dtype))


@converts("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    return df.reduce_mean(x, range(2, x._type.rank), keepdims=True)


@converts("GlobalMaxPool")
def global_max_pool(x: Tensor) -> Tensor:
    return df.reduce_max(x, range(2, x._type.rank), keepdims=True)


@converts("GlobalLpPool")
def global_lp_pool(x: Tensor, *, p: int) -> Tensor:
    total = df.reduce_sum(abs(widened(x)) ** p, range(2, x._type.rank), keepdims=True)
    return as_type(root(total, p), x.dtype)


@converts("MaxUnpool")
def max_unpool(
    x: Tensor,
    indices: Tensor,
    output_shape: Tensor | None = None,
    *,
    kernel_shape: Sequence[int],
    strides: Ints = None,
    pads: Ints = None,
) -> Tensor:
    batch, channels, *sizes = sizes_of(x)
    windows = Windows.over(sizes, kernel_shape, strides, None, pads)
    axes = zip(sizes, windows.strides, windows.taps, windows.pads, strict=True)
    shape = (batch, channels, *((n - 1) * step + taps - sum(cut) for n, step, taps, cut in axes))
    shape = shape if output_shape is None else entries(output_shape, len(shape))
    count = math.prod(shape)
    return Reshape(shape)(Scatter()(df.zeros([count], x.dtype), x, positions_in(indices, count)))
