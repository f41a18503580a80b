"""Ops on pixels' values. Floats run from 0 to 1, and integers over their whole positive range."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from dataflow import dtypes
from dataflow.core.tensor import Tensor
from dataflow.errors import BadTypeError, BadValueError
from dataflow.ops import math
from dataflow.ops.arrays import concat
from dataflow.ops.bits import saturate_cast
from dataflow.ops.composite import composite
from dataflow.ops.creation import convert_to_tensor
from dataflow.ops.precision import as_floats, as_type, float_for
from dataflow.ops.random import in_step_by_seed, random_uniform
from dataflow.ops.reductions import reduce_mean, reduce_sum
from dataflow.primitives.movement import SizeOf, sizes_of
from dataflow.primitives.shaping import provided_equal

# TensorFlow's, which differ a little from the standard's.
_LUMA = [0.2989, 0.587, 0.114]


@composite("convert_image")
def convert_image_dtype(
    image: Any, dtype: Any, saturate: bool = False, name: str | None = None
) -> Tensor:
    """The same image in another type, with its values scaled. Floats always saturate."""
    x, target = convert_to_tensor(image), dtypes.as_dtype(dtype)
    if not all(each.is_floating or each.is_integer for each in (x.dtype, target)):
        raise BadTypeError(f"It converts integers and floats, not {x.dtype} to {target}.")
    if x.dtype is target or (x.dtype.is_floating and target.is_floating):
        return as_type(x, target)
    if target.is_floating:
        return as_type(as_type(x, float_for(target)) * (1 / int(x.dtype.max)), target)
    if x.dtype.is_floating:
        return math.cast(as_type(x, float_for(x.dtype)) * (int(target.max) + 0.5), target)
    old, new = int(x.dtype.max) + 1, int(target.max) + 1
    cast = saturate_cast if saturate else math.cast
    return cast(x // (old // new), target) if old > new else cast(x, target) * (new // old)


def _through_floats(images: Any, change: Callable[[Tensor], Tensor]) -> Tensor:
    x = convert_to_tensor(images)
    return convert_image_dtype(change(convert_image_dtype(x, float_for(x.dtype))), x.dtype)


def _with_channels(x: Tensor, count: int) -> Tensor:
    if x._type.rank < 2:
        raise BadValueError("An image has a last axis for its channels, and others before it.")
    return provided_equal(x, sizes_of(x)[-1], count, "The images have {} channels, not {}.")


@composite("rgb_to_grayscale")
def rgb_to_grayscale(images: Any, name: str | None = None) -> Tensor:
    """The brightness of each pixel, as one channel."""
    x = _with_channels(convert_to_tensor(images), 3)
    return _through_floats(x, lambda y: reduce_sum(y * _LUMA, -1, keepdims=True))


@composite("grayscale_to_rgb")
def grayscale_to_rgb(images: Any, name: str | None = None) -> Tensor:
    """One channel, three times."""
    x = _with_channels(convert_to_tensor(images), 1)
    result = concat([x] * 3, -1)
    result.set_shape([*x._type.shape[:-1], 3])
    return result


@composite("per_image_standardization")
def per_image_standardization(image: Any, *, name: str | None = None) -> Tensor:
    """Each image with mean 0 and deviation 1. The divisor is at least 1 / sqrt(its elements)."""
    x, axes = as_floats(convert_to_tensor(image)), (-3, -2, -1)
    centred = x - reduce_mean(x, axes, keepdims=True)
    variance = reduce_mean(centred * centred, axes, keepdims=True)
    return centred / math.sqrt(math.maximum(variance, 1 / as_type(SizeOf(axes)(x), x.dtype)))


@composite("adjust_brightness")
def adjust_brightness(image: Any, delta: Any, *, name: str | None = None) -> Tensor:
    """The image with `delta` added, on the scale of 0 to 1. Floats are not clipped."""
    return _through_floats(image, lambda x: x + as_type(delta, x.dtype))


@composite("adjust_contrast")
def adjust_contrast(images: Any, contrast_factor: Any, *, name: str | None = None) -> Tensor:
    """Each channel of each image, with its distances from its mean multiplied."""

    def stretched(x: Tensor) -> Tensor:
        mean = reduce_mean(x, (-3, -2), keepdims=True)
        return (x - mean) * as_type(contrast_factor, x.dtype) + mean

    return _through_floats(images, stretched)


@composite("random_brightness")
def random_brightness(
    image: Any, max_delta: float, seed: int | None = None, *, name: str | None = None
) -> Tensor:
    """`adjust_brightness` by one amount from [-max_delta, max_delta), for the whole batch."""
    if max_delta < 0:
        raise BadValueError(f"`max_delta` cannot be negative, but it is {max_delta}.")
    with in_step_by_seed(seed):
        return adjust_brightness(image, random_uniform([], -max_delta, max_delta, seed=seed))


@composite("random_contrast")
def random_contrast(
    image: Any, lower: float, upper: float, seed: int | None = None, *, name: str | None = None
) -> Tensor:
    """`adjust_contrast` by one factor from [lower, upper), for the whole batch."""
    if not 0 <= lower < upper:
        raise BadValueError(f"It needs 0 <= lower < upper, but they are {lower} and {upper}.")
    with in_step_by_seed(seed):
        return adjust_contrast(image, random_uniform([], lower, upper, seed=seed))
