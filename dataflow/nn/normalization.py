"""Statistics, and the normalisations built on them. They see the whole batch under any split."""

from __future__ import annotations

from functools import reduce
from typing import Any

from dataflow.core import shapes
from dataflow.core.tensor import Tensor
from dataflow.dtypes import DType
from dataflow.errors import BadValueError
from dataflow.ops.arrays import pad
from dataflow.ops.composite import composite
from dataflow.ops.creation import convert_to_tensor
from dataflow.ops.math import maximum, rsqrt, square, squared_difference
from dataflow.ops.precision import as_type, widened
from dataflow.ops.reductions import dropped, reduce_mean, reduce_sum
from dataflow.ops.sizes import as_axes, as_int
from dataflow.primitives import elementwise as each
from dataflow.primitives.movement import Reshape, SizeOf, Slice, sizes_of, spans_along
from dataflow.primitives.shaping import BroadcastLike


@composite("moments", keepdims="keep_dims")
def moments(
    x: Any, axes: Any, shift: Any = None, name: str | None = None, keep_dims: bool | None = None
) -> tuple[Tensor, Tensor]:
    """The mean and the variance along `axes`. As in TensorFlow, `shift` is not used."""
    values, along = convert_to_tensor(x), as_axes(axes)
    return _rounded(*_moments(widened(values), along), values.dtype, along, keep_dims)


class _Variances(dict[Tensor, Tensor]):
    """For each of a graph's float16 variances, the float32 one that it was rounded from."""


def _rounded(
    mean: Tensor, variance: Tensor, dtype: DType, axes: Any, keep_dims: Any
) -> tuple[Tensor, Tensor]:
    if not keep_dims:
        mean, variance = dropped(mean, axes), dropped(variance, axes)
    narrow = as_type(variance, dtype)
    if narrow is not variance:
        narrow.graph._attached(_Variances)[narrow] = variance
    return as_type(mean, dtype), narrow


def _variance_as(variance: Any, dtype: DType) -> Tensor:
    """One that overflowed float16, at a deviation of 256, would normalise everything to zero."""
    given = as_type(variance, dtype)
    wide = given.graph._attached(_Variances).get(variance) if isinstance(variance, Tensor) else None
    if wide is None:
        return given
    return each.select(given > variance.dtype.max, as_type(wide, dtype), given)


def _moments(x: Tensor, axes: Any) -> tuple[Tensor, Tensor]:
    mean = reduce_mean(x, axes, keepdims=True)
    return mean, reduce_mean(squared_difference(x, mean), axes, keepdims=True)


@composite("weighted_moments", keepdims="keep_dims")
def weighted_moments(
    x: Any, axes: Any, frequency_weights: Any, name: str | None = None, keep_dims: Any = None
) -> tuple[Tensor, Tensor]:
    """The mean and the variance along `axes`, with each element counted by its weight."""
    given, along = convert_to_tensor(x), as_axes(axes)
    values = widened(given)
    weights = BroadcastLike()(as_type(frequency_weights, values.dtype), values)
    total = reduce_sum(weights, along, keepdims=True)
    total = each.select(each.equal(total, total._like(0)), 1, total)
    mean = reduce_sum(weights * values, along, keepdims=True) / total
    variance = reduce_sum(weights * squared_difference(values, mean), along, keepdims=True) / total
    return _rounded(mean, variance, given.dtype, along, keep_dims)


@composite("batchnorm")
def batch_normalization(
    x: Any,
    mean: Any,
    variance: Any,
    offset: Any,
    scale: Any,
    variance_epsilon: Any,
    name: str | None = None,
) -> Tensor:
    """`scale * (x - mean) / sqrt(variance + variance_epsilon) + offset`; either may be None."""
    given = convert_to_tensor(x)
    values = widened(given)
    factor = rsqrt(_variance_as(variance, values.dtype) + as_type(variance_epsilon, values.dtype))
    if scale is not None:
        factor *= as_type(scale, values.dtype)
    scaled = (values - as_type(mean, values.dtype)) * factor
    return as_type(
        scaled if offset is None else scaled + as_type(offset, values.dtype), given.dtype
    )


@composite("FusedBatchNorm")
def fused_batch_norm(
    x: Any,
    scale: Any,
    offset: Any,
    mean: Any = None,
    variance: Any = None,
    epsilon: float = 0.001,
    data_format: str = "NHWC",
    is_training: bool = True,
    name: str | None = None,
    exponential_avg_factor: float = 1.0,
) -> tuple[Tensor, Tensor, Tensor]:
    """Normalise each channel. It gives the result, and the mean and variance to keep.

    In training those are the batch's, the variance unbiased, blended into the given ones by
    `exponential_avg_factor`. Otherwise the given ones normalise, and come back.
    """
    images = convert_to_tensor(x)
    if data_format not in ("NHWC", "NCHW", "NDHWC", "NCDHW"):
        raise BadValueError(f"`data_format` is 'NHWC' or 'NCHW', or with a D; got {data_format!r}.")
    if (mean is None or variance is None) and (not is_training or exponential_avg_factor != 1):
        raise BadValueError("It needs `mean` and `variance`, except to train on one batch's alone.")
    values = widened(images)
    axes = tuple(axis for axis, letter in enumerate(data_format) if letter != "C")
    sizes = tuple(-1 if letter == "C" else 1 for letter in data_format)

    def per_channel(vector: Any) -> Tensor:
        return Reshape(sizes)(as_type(vector, values.dtype))

    used = _moments(values, axes) if is_training else (per_channel(mean), per_channel(variance))
    epsilon = max(epsilon, 1.001e-5)  # TensorFlow's floor, which it has from cuDNN
    result = batch_normalization(images, *used, per_channel(offset), per_channel(scale), epsilon)
    new_mean, new_variance = (dropped(kept, axes) for kept in used)
    if is_training:
        count = as_type(SizeOf(axes)(values), values.dtype)
        new_variance *= count / maximum(count - 1, 1)
        if exponential_avg_factor != 1:
            new_mean += (1 - exponential_avg_factor) * (as_type(mean, values.dtype) - new_mean)
            new_variance += (1 - exponential_avg_factor) * (
                as_type(variance, values.dtype) - new_variance
            )
    return result, new_mean, new_variance


def standardised(x: Tensor, axes: Any, epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    """`x` with mean 0 and variance 1 along `axes`, its mean, and the inverse of its deviation."""
    mean, variance = _moments(x, axes)
    inverse = rsqrt(variance + epsilon)
    return (x - mean) * inverse, mean, inverse


@composite("layer_normalization")
def layer_normalization(
    x: Any,
    gamma: Any = None,
    beta: Any = None,
    axis: Any = -1,
    epsilon: float = 1e-7,
    *,
    name: str | None = None,
) -> Tensor:
    """Give each example mean `beta` and deviation `gamma` along `axis`, which may be a list.

    `gamma` and `beta` have the sizes of those axes.
    """
    given, axes = convert_to_tensor(x), as_axes(axis) or ()
    values = widened(given)
    result = _scaled(standardised(values, axes, epsilon)[0], gamma, axes)
    return as_type(result if beta is None else result + _along(beta, values, axes), given.dtype)


@composite("rms_normalization")
def rms_normalization(
    x: Any, scale: Any = None, axis: Any = -1, epsilon: float = 1e-7, *, name: str | None = None
) -> Tensor:
    """Give each example the root mean square `scale` along `axis`, which may be a list."""
    given, axes = convert_to_tensor(x), as_axes(axis) or ()
    values = widened(given)
    unit = values * rsqrt(reduce_mean(square(values), axes, keepdims=True) + epsilon)
    return as_type(_scaled(unit, scale, axes), given.dtype)


def _scaled(x: Tensor, scale: Any, axes: tuple[int, ...]) -> Tensor:
    return x if scale is None else x * _along(scale, x, axes)


def _along(parameter: Any, x: Tensor, axes: tuple[int, ...]) -> Tensor:
    """A parameter that has the sizes of `axes`, shaped to broadcast against `x`."""
    tensor = as_type(parameter, x.dtype)
    if axes == (-1,) or tensor._type.rank != len(axes):
        return tensor
    rank = x._type.rank
    own = dict(
        zip(sorted(shapes.normal_axis(a, rank) for a in axes), sizes_of(tensor), strict=True)
    )
    return Reshape(tuple(own.get(axis, 1) for axis in range(min(own), rank)))(tensor)


@composite("LRN")
def local_response_normalization(
    input: Any,
    depth_radius: int = 5,
    bias: float = 1,
    alpha: float = 1,
    beta: float = 0.5,
    name: str | None = None,
) -> Tensor:
    """Divide by `(bias + alpha * s) ** beta`, where `s` sums the squares of nearby channels."""
    return local_response(convert_to_tensor(input), 2 * as_int(depth_radius) + 1, bias, alpha, beta)


def local_response(given: Tensor, size: int, bias: float, alpha: float, beta: float) -> Tensor:
    """`local_response_normalization` by a window of `size` channels, which may be even."""
    x = widened(given)
    rank, channels = x._type.rank, sizes_of(x)[-1]
    squares = pad(square(x), [*[(0, 0)] * (rank - 1), ((size - 1) // 2, size // 2)])
    spans = (spans_along(rank, rank - 1, i, i + channels) for i in range(size))
    near = reduce(each.add, (Slice(span)(squares) for span in spans))
    return as_type(x * (bias + alpha * near) ** -beta, given.dtype)
