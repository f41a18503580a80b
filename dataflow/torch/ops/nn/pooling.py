"""Pooling. An index counts through one channel of one example, and a tie goes to the first."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from torch.fx import Node

from dataflow import dtypes
from dataflow.core.shapes import Size
from dataflow.core.tensor import Tensor
from dataflow.nn.windows import Windows, averaged, pooled, spatial_sizes, winners
from dataflow.ops.indexing.positions import as_position, counted, merged, wide
from dataflow.ops.math import minimum
from dataflow.ops.precision import as_type, widened
from dataflow.ops.reductions import argmax, reduce_mean, reduce_sum
from dataflow.ops.sizes import smaller
from dataflow.primitives import elementwise as each
from dataflow.primitives.axes import are_known
from dataflow.primitives.elementwise import select
from dataflow.primitives.indexing import Gather, ScatterAdd
from dataflow.primitives.movement import Broadcast, Reshape, ReshapeLike, sizes_of
from dataflow.primitives.shaping import ExpandDims, Squeeze
from dataflow.support.traversal import reachable
from dataflow.torch.ops.nn.gradients import applied, pulled_back
from dataflow.torch.ops.nn.spatial import (
    Ints,
    floating,
    from_images,
    on_images,
    per_axis,
    spatial_rank,
    to_images,
    windows_of,
)
from dataflow.torch.registry import Call, converts


def _windows(call: Call, taps: Ints, strides: Ints, padding: Ints, dilations: Ints = 1) -> Windows:
    return windows_of(per_axis(taps, spatial_rank(call)), strides, padding, dilations)


def _rounded(x: Tensor, windows: Windows, rounds_up: bool) -> Windows:
    return windows.rounded_up(sizes_of(x)[-len(windows.taps) :]) if rounds_up else windows


def _maxima(x: Tensor, asked: Windows, rounds_up: bool) -> Tensor:
    windows = _rounded(x, asked, rounds_up)
    return on_images(floating(x), len(asked.taps), lambda y: pooled(y, windows, each.maximum))


@converts("max_pool2d_with_indices", "max_pool3d_with_indices")
def max_pool(call: Call, x: Tensor, *how: Any) -> list[Tensor | None]:
    asked, rounds_up = _windows(call, *how[:4]), how[4]
    maxima, rank = applied(_maxima, x, asked, rounds_up), len(asked.taps)
    if not _needs_indices(call):
        return [maxima, None]
    images = to_images(floating(x), rank)
    steps = (0, *_steps(spatial_sizes(images)), 0)
    places = winners(images, to_images(maxima, rank), _rounded(x, asked, rounds_up), steps)
    return [maxima, from_images(places, x)]


def _needs_indices(call: Call) -> bool:
    """The backward operator does not, since our gradient keeps a byte for each window."""

    def readers(node: Node) -> list[Node]:
        return [x for x in node.users if "_with_indices_backward" not in str(x.target)]

    after = reachable([x for x in call.node.users if x.args[1:] != (0,)], readers)
    # A node with no value is a check, which always runs.
    return any(x.op == "output" or x.meta.get("val") is None for x in after)


@converts("max_pool2d_with_indices_backward", "max_pool3d_with_indices_backward")
def max_pool_backward(call: Call, grad: Tensor, x: Tensor, *how: Any) -> Any:
    return pulled_back(_maxima, x, _windows(call, *how[:4]), how[4], grads=[grad])[0]


def _means(
    x: Tensor, windows: Windows, rounds_up: bool, counts_padding: bool, divisor: int | None
) -> Tensor:
    def means(images: Tensor) -> Tensor:
        if divisor is None:
            return averaged(images, windows, rounds_up, counts_padding)
        return pooled(images, _rounded(x, windows, rounds_up), each.add) / divisor

    return on_images(widened(floating(x)), len(windows.taps), means)


@converts("avg_pool2d", "avg_pool3d")
def average_pool(call: Call, x: Tensor, *how: Any) -> Tensor:
    return applied(_means, x, _windows(call, *how[:3]), *how[3:])


@converts("avg_pool2d_backward", "avg_pool3d_backward")
def average_pool_backward(call: Call, grad: Tensor, x: Tensor, *how: Any) -> Any:
    return pulled_back(_means, x, _windows(call, *how[:3]), *how[3:], grads=[grad])[0]


def _adaptive_windows(old: Size, new: Size) -> tuple[Tensor, Tensor]:
    """[new, taps] positions from each window's start, and [new, 1] where each window ends."""
    numbers = counted(new)[:, None]
    starts = each.floor_divide(numbers * old, as_position(new))
    stops = -each.floor_divide(-(numbers + 1) * old, as_position(new))
    longest = smaller(-(-old // new) + smaller(old % new, 1), old)
    return starts + counted(longest), stops


def _adaptive_means(x: Tensor, sizes: Sequence[Size]) -> Tensor:
    def means(images: Tensor) -> Tensor:
        pairs = list(zip(spatial_sizes(images), sizes, strict=True))
        if all(are_known(pair) and pair[1] and pair[0] % pair[1] == 0 for pair in pairs):
            return averaged(images, windows_of([a // b for a, b in pairs], (), 0), False, False)
        for axis, (old, new) in enumerate(pairs, 1):
            images = _means_along(images, axis, old, new)
        return images

    return on_images(widened(x), len(sizes), means)


def _means_along(x: Tensor, axis: int, old: Size, new: Size) -> Tensor:
    if isinstance(new, int) and new <= 1:
        return reduce_mean(x, axis, keepdims=True)[(*[slice(None)] * axis, slice(new))]
    positions, stops = _adaptive_windows(old, new)
    is_inside = (positions < stops)[(..., *[None] * (x._type.rank - 1 - axis))]
    total = reduce_sum(select(is_inside, Gather(axis)(x, positions), 0), axis + 1)
    return total / reduce_sum(as_type(is_inside, x.dtype), 1)


@converts("_adaptive_avg_pool2d", "_adaptive_avg_pool3d")
def adaptive_average_pool(call: Call, x: Tensor, sizes: Any) -> Tensor:
    return applied(_adaptive_means, x, call.shape()[-spatial_rank(call) :])


@converts("_adaptive_avg_pool2d_backward", "_adaptive_avg_pool3d_backward")
def adaptive_average_pool_backward(call: Call, grad: Tensor, x: Tensor) -> Any:
    sizes = sizes_of(grad)[-spatial_rank(call) :]
    return pulled_back(_adaptive_means, x, sizes, grads=[grad])[0]


def _steps(sizes: Sequence[Size]) -> list[Size]:
    return [math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))]


def _largest_at(x: Tensor, positions: Sequence[Tensor]) -> list[Tensor]:
    """Maxima and their indices, from [..., windows, taps] positions along each spatial axis.

    Positions have either no further axes or all those of `x` before the spatial ones.
    """
    rank, sizes = len(positions), sizes_of(x)
    leading, indices = x._type.rank - rank, as_position(0)
    for axis, (along, step) in enumerate(zip(positions, _steps(sizes[leading:]), strict=True)):
        *shared, count, taps = sizes_of(along)
        before, after = [1] * axis, [1] * (rank - 1 - axis)
        indices += Reshape((*shared, *before, count, *after, *before, taps, *after))(along) * step
    indices = merged(indices, indices._type.rank - rank, indices._type.rank)
    planes, shared_axes = merged(x, leading, x._type.rank), indices._type.rank - rank - 1
    candidates = Gather(leading, shared_axes)(planes, indices)
    best, last = argmax(candidates, -1), candidates._type.rank - 1
    return [
        Gather(last, last)(y, best) for y in (candidates, Broadcast(sizes_of(candidates))(indices))
    ]


@converts("adaptive_max_pool2d", "adaptive_max_pool3d")
def adaptive_max_pool(call: Call, x: Tensor, sizes: Any) -> list[Tensor]:
    rank = spatial_rank(call)
    windows = map(_adaptive_windows, sizes_of(x)[-rank:], call.shape()[-rank:])
    return _largest_at(x, [minimum(positions, stops - 1) for positions, stops in windows])


@converts("fractional_max_pool2d", "fractional_max_pool3d")
def fractional_max_pool(
    call: Call, x: Tensor, taps: Ints, sizes: Any, samples: Tensor
) -> list[Tensor]:
    """Windows lie a fraction apart, from a random offset for each channel (Graham, 2014)."""
    rank, positions = spatial_rank(call), []
    offsets = samples if x._type.rank == rank + 2 else Squeeze((0,))(samples[:1])
    axes = zip(sizes_of(x)[-rank:], call.shape()[-rank:], per_axis(taps, rank), strict=True)
    for axis, (old, new, width) in enumerate(axes):
        # In two dimensions alone, the width's sample comes first.
        offset = offsets[..., 1 - axis if rank == 2 else axis, None]
        exact = as_type(old - width, dtypes.float64) / as_type(new - 1, dtypes.float64)
        step, numbers = as_type(exact, offset.dtype), counted(new)
        starts = wide((as_type(numbers, offset.dtype) + offset) * step) - wide(offset * step)
        starts = select(numbers < new - 1, starts, as_position(old - width))
        positions.append(ExpandDims(-1)(starts) + counted(width))
    return _largest_at(x, positions)


@converts("adaptive_max_pool2d_backward", "adaptive_max_pool3d_backward")
@converts("fractional_max_pool2d_backward")
def backward_by_indices(call: Call, grad: Tensor, x: Tensor, *others: Any) -> Tensor:
    leading = x._type.rank - spatial_rank(call)
    spread = ScatterAdd(leading, math.prod(sizes_of(x)[leading:]), leading)
    return ReshapeLike()(spread(grad, others[-1]), x)
