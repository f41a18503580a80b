"""Normalisations. Statistics of float16 are taken in float32, and of float64 in float64."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

import dataflow as df
from dataflow.core.shapes import normal_axis
from dataflow.core.tensor import Tensor
from dataflow.core.variables import Variable
from dataflow.layers.base import by_phase
from dataflow.layers.normalization import track_moments
from dataflow.nn.normalization import local_response, standardised
from dataflow.onnx.known import unrolled
from dataflow.onnx.node import Node
from dataflow.onnx.registry import converts
from dataflow.onnx.types import UnsupportedError
from dataflow.ops.arrays import channels_first, channels_last
from dataflow.ops.precision import as_type, widened
from dataflow.primitives import elementwise as each
from dataflow.primitives.elementwise import select
from dataflow.primitives.movement import Reshape, ReshapeLike, sizes_of

# The codes of the types that statistics may be asked for in: float, float16, double and bfloat16.
StashType = Literal[1, 10, 11, 16]


def _stashed(x: Tensor, stash_type: int) -> Tensor:
    return as_type(x, df.float64) if stash_type == 11 else widened(x)


def _per_channel(vector: Tensor, like: Tensor) -> Tensor:
    spread = Reshape((*sizes_of(vector), *[1] * (like._type.rank - 1 - vector._type.rank)))
    return spread(as_type(vector, like.dtype))


@converts("BatchNormalization", statistics=[3, 4], whole_batch=[0])
def batch_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float,
    momentum: float,
    spatial: int = 1,
    training_mode: int = 0,
    node: Node,
) -> list[Tensor]:
    if node.wants(3) or node.wants(4):
        raise UnsupportedError("the outputs saved_mean and saved_var")
    values = widened(x) if x._type.rank > 1 else df.expand_dims(widened(x), 1)
    axes = [0, *range(2, values._type.rank if spatial else 2)]
    # A layer that is frozen keeps to its running statistics, as those of df.layers do.
    asked = node.training if getattr(scale, "trainable", False) else False
    has_own_mode = bool(training_mode or node.wants(1) or node.wants(2))
    kept = [as_type(vector, values.dtype) for vector in (mean, variance)]
    used = by_phase(has_own_mode or asked, lambda: list(df.nn.moments(values, axes)), lambda: kept)
    centre, spread, shift, gain = (_per_channel(y, values) for y in (*used, bias, scale))
    result = as_type(
        df.nn.batch_normalization(values, centre, spread, shift, gain, epsilon), x.dtype
    )
    results = [result if x._type.rank > 1 else df.squeeze(result, 1)]
    if asked is not False:
        if x.graph._scope.body is not None:
            raise UnsupportedError("running statistics to train inside a loop or a branch")
        pairs = [p for p in zip((mean, variance), used, strict=True) if isinstance(p[0], Variable)]
        results[0] = df.identity(results[0])
        track_moments(results[0], x, pairs, momentum, asked)
    for old, new, like in zip(kept, used, (mean, variance), strict=True) if has_own_mode else ():
        results.append(as_type(old * momentum + new * (1 - momentum), like.dtype))
    return results


def _from(axis: int, x: Tensor) -> Sequence[int]:
    return [-1] if axis == -1 else range(normal_axis(axis, x._type.rank), x._type.rank)


@converts("LayerNormalization")
def layer_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int,
    epsilon: float,
    stash_type: Literal[1],
) -> list[Tensor]:
    unit, mean, inverse = standardised(widened(x), _from(axis, x), epsilon)
    result = as_type(unit, x.dtype) * scale
    result = result if bias is None else result + bias
    return [result, as_type(mean, df.float32), as_type(inverse, df.float32)]


@converts("RMSNormalization")
def rms_normalization(
    x: Tensor, scale: Tensor, *, axis: int, epsilon: float, stash_type: StashType
) -> Tensor:
    unit = df.nn.rms_normalization(_stashed(x, stash_type), None, _from(axis, x), epsilon)
    return as_type(unit, scale.dtype) * scale


@converts("InstanceNormalization")
def instance_normalization(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float) -> Tensor:
    unit, _, _ = standardised(widened(x), range(2, x._type.rank), epsilon)
    return as_type(unit * _per_channel(scale, unit) + _per_channel(bias, unit), x.dtype)


@converts("GroupNormalization")
def group_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    num_groups: int,
    epsilon: float,
    stash_type: StashType = 1,
    node: Node,
) -> Tensor:
    batch, channels, *sizes = sizes_of(x)
    groups = Reshape((batch, num_groups, channels // num_groups, *sizes))(_stashed(x, stash_type))
    unit, _, _ = standardised(groups, range(2, groups._type.rank), epsilon)
    # Until opset 21, there is a scale and a bias for each group, and not for each channel.
    unit = Reshape(sizes_of(x))(unit) if node.opset >= 21 else unit
    result = unit * _per_channel(scale, unit) + _per_channel(bias, unit)
    return as_type(ReshapeLike()(result, x), x.dtype)


@converts("MeanVarianceNormalization")
def standardise(x: Tensor, *, axes: Sequence[int], epsilon: float = 1e-9) -> Tensor:
    values = widened(x)
    mean, variance = df.nn.moments(values, axes or None, keep_dims=True)
    return as_type((values - mean) / (each.sqrt(variance) + epsilon), x.dtype)


@converts("LpNormalization")
def lp_normalization(x: Tensor, *, axis: int, p: Literal[1, 2]) -> Tensor:
    values = widened(x)
    length = (df.reduce_sum if p == 1 else df.math.reduce_euclidean_norm)(abs(values), axis, True)
    return as_type(values / select(df.equal(length, 0), 1, length), x.dtype)


@converts("LRN")
def lrn(x: Tensor, *, size: int, alpha: float, beta: float, bias: float) -> Tensor:
    images = local_response(channels_last(x), unrolled(size), bias, alpha / size, beta)
    return channels_first(images)
