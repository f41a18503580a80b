"""Pooling."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal

import dataflow as df
from dataflow.core.tensor import Tensor
from dataflow.nn.windows import averaged, pooled, spatial_sizes, winners
from dataflow.onnx.known import entries
from dataflow.onnx.node import Node
from dataflow.onnx.ops.gathers import positions_in
from dataflow.onnx.ops.windows import AutoPad, Ints, Windows
from dataflow.onnx.registry import converts
from dataflow.onnx.types import UnsupportedError
from dataflow.ops.arrays import channels_first, channels_last
from dataflow.ops.precision import as_type, widened
from dataflow.ops.reductions import root
from dataflow.primitives import elementwise as each
from dataflow.primitives.indexing import Scatter
from dataflow.primitives.movement import Reshape, sizes_of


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
    largest = pooled(images, windows, each.maximum)
    results = [channels_first(as_type(largest, x.dtype))]
    if node.wants(1):
        # They count through the flattened input, whose channels are first.
        steps = [
            math.prod(sizes[:k] if storage_order else sizes[k + 1 :]) for k in range(len(sizes))
        ]
        area = math.prod(sizes)
        places = winners(images, largest, windows, (sizes_of(x)[1] * area, *steps, area))
        results.append(channels_first(places))
    return results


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
    windows = Windows.over(spatial_sizes(images), kernel_shape, strides, dilations, pads, auto_pad)
    means = averaged(images, windows, bool(ceil_mode), bool(count_include_pad))
    return channels_first(as_type(means, x.dtype))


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
    total = pooled(abs(images) ** p, windows.rounded_up(sizes) if ceil_mode else windows, each.add)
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
    axes = zip(windows.covered(sizes), windows.pads, strict=True)
    shape = (batch, channels, *(size - sum(cut) for size, cut in axes))
    shape = shape if output_shape is None else entries(output_shape, len(shape))
    count = math.prod(shape)
    return Reshape(shape)(Scatter()(df.zeros([count], x.dtype), x, positions_in(indices, count)))
