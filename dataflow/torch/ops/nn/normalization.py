"""Batch, layer and group normalisation. Statistics are the whole batch's under any split.

The gradients are in closed form, with two sums that depend on nothing but the operands. So they
share one pass over memory and, for batch normalisation, one exchange between devices.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from dataflow.core.shapes import Size
from dataflow.core.tensor import Tensor
from dataflow.errors import UnimplementedError
from dataflow.nn.normalization import moments, standardised
from dataflow.ops.creation import zeros
from dataflow.ops.math import rsqrt, square
from dataflow.ops.precision import as_type, widened
from dataflow.ops.reductions import reduce_mean, reduce_sum
from dataflow.primitives import elementwise as each
from dataflow.primitives.movement import Broadcast, Reshape, ReshapeLike, SizeOf, sizes_of
from dataflow.primitives.reduction import Reduce
from dataflow.torch.registry import Call, converts

Maybe = Tensor | None
Wanted = Sequence[bool]


def _scaled(x: Tensor, weight: Maybe) -> Tensor:
    return x if weight is None else x * as_type(weight, x.dtype)


def _shifted(x: Tensor, bias: Maybe) -> Tensor:
    return x if bias is None else x + as_type(bias, x.dtype)


def _per_channel(vector: Maybe, like: Tensor) -> Any:
    """A vector shaped to broadcast along axis 1, or None."""
    if vector is None:
        return None
    shape = (1, *sizes_of(vector), *[1] * (like._type.rank - 2))
    return Reshape(shape)(as_type(vector, like.dtype))


def _as_vector(per_channel: Tensor) -> Tensor:
    return Reshape(sizes_of(per_channel)[1:2])(per_channel)


def _where_wanted(wanted: Wanted, *gradients: Callable[[], Tensor]) -> list[Maybe]:
    return [build() if flag else None for flag, build in zip(wanted, gradients, strict=True)]


def _last_axes(x: Tensor, sizes: Sequence[Size]) -> tuple[int, ...]:
    return tuple(range(x._type.rank - len(sizes), x._type.rank))


@converts("native_layer_norm")
def layer_norm(
    call: Call, x: Tensor, sizes: Sequence[Size], weight: Maybe, bias: Maybe, epsilon: float
) -> list[Tensor]:
    unit, mean, inverse = standardised(widened(x), _last_axes(x, sizes), epsilon)
    return [_shifted(_scaled(unit, weight), bias), mean, inverse]


@converts("native_layer_norm_backward")
def layer_norm_backward(
    call: Call,
    grad: Tensor,
    x: Tensor,
    sizes: Sequence[Size],
    mean: Tensor,
    inverse: Tensor,
    weight: Maybe,
    bias: Maybe,
    wanted: Wanted,
) -> list[Maybe]:
    g, x, mean, inverse = map(widened, (grad, x, mean, inverse))
    unit, axes = (x - mean) * inverse, _last_axes(x, sizes)
    rows = tuple(range(axes[0]))

    def of_input() -> Tensor:
        scaled = _scaled(g, weight)
        shift, slope = (reduce_mean(y, axes, keepdims=True) for y in (scaled, scaled * unit))
        return (scaled - shift - unit * slope) * inverse

    return _where_wanted(
        wanted, of_input, lambda: reduce_sum(g * unit, rows), lambda: reduce_sum(g, rows)
    )


def _other_axes(x: Tensor) -> tuple[int, ...]:
    return (0, *range(2, x._type.rank))


def _batch_normalised(
    given: Tensor,
    weight: Maybe,
    bias: Maybe,
    running: Sequence[Maybe],
    training: bool,
    momentum: float,
    epsilon: float,
) -> list[Any]:
    """The result, the batch's mean and inverse deviation, and the next running statistics."""
    x, axes = widened(given), _other_axes(given)
    kept = [_per_channel(vector, x) for vector in running]
    mean, variance = moments(x, axes, keep_dims=True) if training else kept
    inverse = rsqrt(variance + epsilon)
    scaled = (x - mean) * _scaled(inverse, _per_channel(weight, x))
    result = _shifted(scaled, _per_channel(bias, x))
    if not training:
        return [result, zeros([0], x.dtype), zeros([0], x.dtype), *running]
    count = as_type(SizeOf(axes)(x), x.dtype)
    pairs = zip(kept, (mean, variance * (count / (count - 1))), strict=False)
    updated = [old * (1 - momentum) + new * momentum for old, new in pairs]
    return [result, *map(_as_vector, (mean, inverse, *updated))]


@converts("_native_batch_norm_legit_functional")
def batch_norm(
    call: Call, x: Tensor, weight: Maybe, bias: Maybe, mean: Tensor, variance: Tensor, *how: Any
) -> list[Tensor]:
    return _batch_normalised(x, weight, bias, [mean, variance], *how)


@converts("_native_batch_norm_legit.no_stats")
def untracked_batch_norm(call: Call, x: Tensor, weight: Maybe, bias: Maybe, *how: Any) -> Any:
    return _batch_normalised(x, weight, bias, [], *how)


@converts("_native_batch_norm_legit_no_training")
def frozen_batch_norm(
    call: Call, x: Tensor, weight: Maybe, bias: Maybe, mean: Tensor, variance: Tensor, *how: Any
) -> list[Tensor]:
    return _batch_normalised(x, weight, bias, [mean, variance], False, *how)[:3]


@converts("native_batch_norm")
def undeclared_batch_norm(
    call: Call, x: Tensor, weight: Maybe, bias: Maybe, mean: Maybe, variance: Maybe, *how: Any
) -> list[Tensor]:
    if how[0] and mean is not None:
        raise UnimplementedError(
            "It changes its running statistics without saying so. Trace it under `keep_whole`."
        )
    return _batch_normalised(x, weight, bias, [] if how[0] else [mean, variance], *how)[:3]


@converts("native_batch_norm_backward")
def batch_norm_backward(
    call: Call,
    grad: Tensor,
    x: Tensor,
    weight: Maybe,
    running_mean: Maybe,
    running_variance: Maybe,
    batch_mean: Maybe,
    batch_inverse: Maybe,
    training: bool,
    epsilon: float,
    wanted: Wanted,
) -> list[Maybe]:
    g, x, axes = widened(grad), widened(x), _other_axes(x)
    if training:
        mean, inverse = _per_channel(batch_mean, x), _per_channel(batch_inverse, x)
    else:
        mean = _per_channel(running_mean, x)
        inverse = rsqrt(_per_channel(running_variance, x) + epsilon)
    centred = x - mean
    total, product = (Reduce(each.add, axes)(y) for y in (g, g * centred))

    def of_input() -> Tensor:
        gain = _scaled(inverse, _per_channel(weight, x))
        if not training:
            return g * gain
        count = as_type(SizeOf(axes)(x), x.dtype)
        return (g - total / count - centred * (product * square(inverse) / count)) * gain

    return _where_wanted(
        wanted, of_input, lambda: _as_vector(product * inverse), lambda: _as_vector(total)
    )


class _Groups:
    """Sums go over each channel's pixels and then over its group, so images keep their layout."""

    def __init__(self, x: Tensor, groups: Size) -> None:
        batch, channels, *_ = sizes_of(x)
        self._pixels = tuple(range(2, x._type.rank))
        self._members = batch, groups, channels // groups
        self._channels = batch, channels, *[1] * len(self._pixels)
        self._count = as_type(SizeOf(self._pixels)(x) * (channels // groups), x.dtype)

    def sums(self, x: Tensor) -> Tensor:
        """[batch, channels, 1, ...]."""
        return Reduce(each.add, self._pixels)(x)

    def means(self, sums: Tensor) -> Tensor:
        """[batch, groups], from the channels' sums."""
        return reduce_sum(Reshape(self._members)(sums), 2) / self._count

    def spread(self, of_groups: Tensor) -> Tensor:
        """[batch, channels, 1, ...], in which each channel has its group's value."""
        return Reshape(self._channels)(Broadcast(self._members)(of_groups[:, :, None]))


@converts("native_group_norm")
def group_norm(call: Call, x: Tensor, weight: Maybe, bias: Maybe, *how: Any) -> list[Tensor]:
    *_, count, epsilon = how
    x = widened(x)
    groups = _Groups(x, count)
    mean = groups.means(groups.sums(x))
    centred = x - groups.spread(mean)
    inverse = rsqrt(groups.means(groups.sums(square(centred))) + epsilon)
    scaled = centred * _scaled(groups.spread(inverse), _per_channel(weight, x))
    return [_shifted(scaled, _per_channel(bias, x)), mean, inverse]


@converts("native_group_norm_backward")
def group_norm_backward(
    call: Call, grad: Tensor, x: Tensor, mean: Tensor, inverse: Tensor, weight: Maybe, *how: Any
) -> list[Maybe]:
    *_, count, wanted = how
    g, x = ReshapeLike()(widened(grad), x), widened(x)
    groups, gain = _Groups(x, count), _per_channel(weight, x)
    centred, inverse = x - groups.spread(widened(mean)), groups.spread(widened(inverse))
    total, product = groups.sums(g), groups.sums(g * centred) * inverse

    def of_input() -> Tensor:
        shift, slope = (groups.spread(groups.means(_scaled(y, gain))) for y in (total, product))
        return (_scaled(g, gain) - shift - centred * (slope * inverse)) * inverse

    axes = _other_axes(x)
    return _where_wanted(
        wanted, of_input, lambda: reduce_sum(product, axes), lambda: reduce_sum(total, axes)
    )
