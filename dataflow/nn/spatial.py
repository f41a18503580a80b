"""Convolution and pooling over images."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from dataflow.errors import BadTypeError, BadValueError
from dataflow.ops.arrays import transpose
from dataflow.ops.composite import composite
from dataflow.ops.creation import convert_to_tensor, convert_together, ones
from dataflow.ops.sizes import as_axes
from dataflow.primitives import elementwise as each
from dataflow.primitives.convolution import Conv
from dataflow.primitives.movement import sizes_of
from dataflow.primitives.pooling import Pool
from dataflow.primitives.shaping import Identity
from dataflow.primitives.window import Pair, Window
from dataflow.tensor import Tensor


@composite("Conv2D")
def conv2d(
    input: Any,
    filter: Any = None,
    strides: Any = None,
    padding: Any = None,
    *,
    data_format: str = "NHWC",
    dilations: Any = 1,
    name: str | None = None,
    filters: Any = None,
) -> Tensor:
    """Slide [height, width, in, out] filters over images.

    `padding` is "SAME", "VALID", or a [before, after] pair for each of the four axes.
    """
    if (filter is None) == (filters is None):
        raise BadTypeError("It takes one of `filter` and `filters`.")
    images, weights = convert_together(input, filters if filter is None else filter)
    window = _window(1 if strides is None else strides, padding, dilations, data_format)
    return _channels_last(images, data_format, lambda x: Conv(window)(x, weights))


@composite("MaxPool")
def max_pool(
    value: Any,
    ksize: Any,
    strides: Any,
    padding: Any,
    data_format: str = "NHWC",
    name: str | None = None,
) -> Tensor:
    """The maximum of each window. Its gradient goes to the first element that holds it."""
    window = _window(strides, padding, 1, data_format)
    pool = Pool(window, _pair("ksize", ksize, data_format), each.maximum)
    return _channels_last(convert_to_tensor(value), data_format, pool)


@composite("AvgPool")
def avg_pool(
    value: Any,
    ksize: Any,
    strides: Any,
    padding: Any,
    data_format: str = "NHWC",
    name: str | None = None,
) -> Tensor:
    """The mean of each window, not counting padding."""
    window = _window(strides, padding, 1, data_format)
    total = Pool(window, _pair("ksize", ksize, data_format), each.add)

    def mean(images: Tensor) -> Tensor:
        if window.padding == "VALID":
            return total(images) / math.prod(total.taps)
        return total(images) / total(ones([1, *sizes_of(images)[1:3], 1], images.dtype))

    return _channels_last(convert_to_tensor(value), data_format, mean)


def _channels_last(images: Tensor, data_format: str, apply: Callable[[Tensor], Tensor]) -> Tensor:
    if not images.shape:
        images = Identity((None,) * 4)(images)
    if data_format == "NHWC":
        return apply(images)
    return transpose(apply(transpose(images, [0, 2, 3, 1])), [0, 3, 1, 2])


def _window(strides: Any, padding: Any, dilations: Any, data_format: str) -> Window:
    if data_format not in ("NHWC", "NCHW"):
        raise BadValueError(f"`data_format` is 'NHWC' or 'NCHW', not {data_format!r}.")
    if isinstance(padding, list | tuple) and len(padding) == 4:
        pairs = [as_axes(pair) or () for pair in padding]
        is_valid = all(len(pair) == 2 and min(pair) >= 0 for pair in pairs)
        padding = _spatial(pairs, (0, 0), data_format) if is_valid else None
    elif padding not in ("SAME", "VALID"):
        padding = None
    if padding is None:
        raise BadValueError(
            "`padding` is 'SAME', 'VALID', or four [before, after] pairs that pad only the height "
            "and the width."
        )
    return Window(
        _pair("strides", strides, data_format), padding, _pair("dilations", dilations, data_format)
    )


def _pair(argument: str, value: Any, data_format: str) -> Pair:
    numbers = as_axes(value) or ()
    pair = _spatial(numbers, 1, data_format) if len(numbers) == 4 else (numbers * 2)[:2]
    if len(numbers) not in (1, 2, 4) or pair is None or min(pair) < 1:
        raise BadValueError(
            f"`{argument}` takes one, two or four positive numbers, and of four, those for the "
            f"batch and the channels are 1; got {value!r}."
        )
    return pair[0], pair[1]


def _spatial(per_axis: Any, neutral: Any, data_format: str) -> Any:
    """The entries for height and width, or None if the other two are not `neutral`."""
    by_axis = dict(zip(data_format, per_axis, strict=True))
    return (by_axis["H"], by_axis["W"]) if by_axis["N"] == by_axis["C"] == neutral else None
