"""Convolutions. Filters are [*taps, in, out], and no filter is flipped.

Strides and dilations are one number, one for each spatial axis, or one for every axis. `padding`
is "SAME", "VALID", or a [before, after] pair for every axis.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from typing import Any

from dataflow.core.tensor import Tensor
from dataflow.errors import BadValueError
from dataflow.nn.sliding import Sliding, each_plane, in_plane
from dataflow.ops.composite import composite, declared
from dataflow.ops.creation import convert_together
from dataflow.ops.indexing.splitting import unstack
from dataflow.ops.sizes import as_sizes
from dataflow.primitives import elementwise as each
from dataflow.primitives.base import Primitive
from dataflow.primitives.convolution import Conv, ConvInputGrad
from dataflow.primitives.movement import Reshape, sizes_of
from dataflow.primitives.shaping import ExpandDims, provided_equal


def convolved(input: Any, filters: Any, sliding: Sliding) -> Tensor:
    x, weights = convert_together(input, filters)
    layout, conv = sliding.layout, Conv(sliding.window)
    weights = layout.ranked(weights)
    if layout.rank < 3:
        weights = ExpandDims(0)(weights) if layout.rank == 1 else weights
        return layout.around(x, lambda images: conv(images, weights))

    def over_volumes(volumes: Tensor) -> Tensor:
        slabs = unstack(weights)
        pairs = zip(sliding.planes(volumes, len(slabs)), slabs, strict=True)
        return reduce(each.add, [_over_planes(conv, planes, slab) for planes, slab in pairs])

    return layout.around(x, over_volumes)


def _over_planes(conv: Primitive, planes: Tensor, filters: Tensor) -> Tensor:
    return each_plane(planes, lambda images: conv(images, filters))


def transposed(input: Any, filters: Any, output_shape: Any, sliding: Sliding) -> Tensor:
    x, weights = convert_together(input, filters)
    layout, sizes = sliding.layout, as_sizes(output_shape)
    if len(sizes) != layout.rank + 2:
        raise BadValueError(f"`output_shape` takes {layout.rank + 2} sizes, not {len(sizes)}.")
    batch, spatial, channels = layout.parted(sizes)
    weights = layout.ranked(weights)
    weights = ExpandDims(0)(weights) if layout.rank == 1 else weights
    spread = ConvInputGrad(sliding.window, in_plane(spatial, 1), channels)

    def over_volumes(volumes: Tensor) -> Tensor:
        parts = [_over_planes(spread, volumes, slab) for slab in unstack(weights)]
        return sliding.overlaid(parts, spatial[0])

    result = layout.around(x, over_volumes if layout.rank == 3 else lambda x: spread(x, weights))
    if isinstance(batch, int) and batch == -1:
        return result
    message = "`output_shape` has a batch of {}, but the input has {}."
    return provided_equal(result, batch, sizes_of(result)[0], message)


@composite("conv1d", input="value", use_cudnn_on_gpu=None)
def conv1d(
    value: Any,
    filters: Any,
    stride: Any,
    padding: Any,
    *,
    data_format: str | None = None,
    name: str | None = None,
    dilations: Any = None,
) -> Tensor:
    """Slide [width, in, out] filters along [batch, width, in] signals."""
    return convolved(value, filters, Sliding.parse(1, stride, padding, dilations, data_format))


@composite("Conv2D", filters="filter", use_cudnn_on_gpu=None)
def conv2d(
    input: Any,
    filter: Any,
    strides: Any = None,
    padding: Any = None,
    *,
    data_format: str = "NHWC",
    dilations: Any = None,
    name: str | None = None,
) -> Tensor:
    """Slide [height, width, in, out] filters over images.

    `padding` is "SAME", "VALID", or a [before, after] pair for each of the four axes. Images with
    a multiple of `in` channels are convolved in that many groups.
    """
    return convolved(input, filter, Sliding.parse(2, strides, padding, dilations, data_format))


@composite("Conv3D", filters="filter")
def conv3d(
    input: Any,
    filter: Any,
    strides: Any,
    padding: Any,
    data_format: str = "NDHWC",
    dilations: Any = None,
    name: str | None = None,
) -> Tensor:
    """Slide [depth, height, width, in, out] filters through volumes."""
    return convolved(input, filter, Sliding.parse(3, strides, padding, dilations, data_format))


@composite("convolution", filters="filter", dilations="dilation_rate")
def convolution(
    input: Any,
    filter: Any,
    padding: Any,
    strides: Any = None,
    dilation_rate: Any = None,
    name: str | None = None,
    data_format: str | None = None,
) -> Tensor:
    """`conv1d`, `conv2d` or `conv3d`, by the filters' rank."""
    x, weights = convert_together(input, filter)
    rank = weights._type.rank - 2
    return convolved(x, weights, Sliding.parse(rank, strides, padding, dilation_rate, data_format))


@composite("atrous_conv2d")
def atrous_conv2d(
    value: Any, filters: Any, rate: Any, padding: Any, name: str | None = None
) -> Tensor:
    """`conv2d` whose taps lie `rate` pixels apart."""
    return convolved(value, filters, Sliding.parse(2, 1, padding, rate, None))


@composite("depthwise", dilations="rate", filters="filter")
def depthwise_conv2d(
    input: Any,
    filter: Any,
    strides: Any,
    padding: Any,
    rate: Any = None,
    name: str | None = None,
    data_format: str | None = None,
) -> Tensor:
    """Convolve each channel alone, with [height, width, channels, multiplier] filters."""
    sliding = Sliding.parse(2, strides, padding, rate, data_format)
    images, weights = map(sliding.layout.ranked, convert_together(input, filter))
    height, width, channels, multiplier = sizes_of(weights)
    _, _, found = sliding.layout.parted(sizes_of(images))
    message = "The images have {} channels, but the filters take {}."
    grouped = Reshape((height, width, 1, channels * multiplier))(weights)
    return convolved(images, provided_equal(grouped, found, channels, message), sliding)


@composite("separable_conv2d", dilations="rate")
def separable_conv2d(
    input: Any,
    depthwise_filter: Any,
    pointwise_filter: Any,
    strides: Any,
    padding: Any,
    rate: Any = None,
    name: str | None = None,
    data_format: str | None = None,
) -> Tensor:
    """`depthwise_conv2d`, then [1, 1, channels * multiplier, out] filters that mix the channels."""
    apart = depthwise_conv2d(input, depthwise_filter, strides, padding, rate, None, data_format)
    return convolved(apart, pointwise_filter, Sliding.parse(2, 1, "VALID", 1, data_format))


@composite("conv1d_transpose")
def conv1d_transpose(
    input: Any,
    filters: Any,
    output_shape: Any,
    strides: Any,
    padding: Any = "SAME",
    data_format: str = "NWC",
    dilations: Any = None,
    name: str | None = None,
) -> Tensor:
    """The gradient of `conv1d` for signals of `output_shape`. Filters are [width, out, in]."""
    sliding = Sliding.parse(1, strides, padding, dilations, data_format)
    return transposed(input, filters, output_shape, sliding)


def _transposing(rank: int, usual_format: str, operands: str) -> Callable[..., Tensor]:
    def op(
        value: Any,
        filter: Any,
        output_shape: Any,
        strides: Any,
        padding: Any = "SAME",
        data_format: str = usual_format,
        name: str | None = None,
        *,
        dilations: Any = None,
    ) -> Tensor:
        sliding = Sliding.parse(rank, strides, padding, dilations, data_format)
        return transposed(value, filter, output_shape, sliding)

    conv, public = f"conv{rank}d", f"conv{rank}d_transpose"
    doc = f"The gradient of `{conv}` for {operands} of `output_shape`, by [*taps, out, in] filters."
    return declared(op, public, doc, public, input="value", filters="filter")


conv2d_transpose = _transposing(2, "NHWC", "images")
conv3d_transpose = _transposing(3, "NDHWC", "volumes")


@composite("atrous_conv2d_transpose")
def atrous_conv2d_transpose(
    value: Any, filters: Any, output_shape: Any, rate: Any, padding: Any, name: str | None = None
) -> Tensor:
    """The gradient of `atrous_conv2d` for images of `output_shape`."""
    return transposed(value, filters, output_shape, Sliding.parse(2, 1, padding, rate, None))
