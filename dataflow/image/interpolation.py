"""Interpolation along one axis, for `df.image.resize`, ONNX's Resize and PyTorch's `interpolate`.

Each of the three rounds positions in its own way, so it brings numbers of its own type. Up to
`resampled`, the functions take tensors or NumPy values alike.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from typing import Any, Literal

import numpy as np

from dataflow.core.shapes import Size
from dataflow.core.tensor import Tensor
from dataflow.ops.indexing.positions import as_position, counted, wide
from dataflow.ops.math import clip_by_value
from dataflow.ops.precision import as_floats, as_type, float_for
from dataflow.ops.reductions import reduce_sum
from dataflow.ops.sizes import larger
from dataflow.primitives import elementwise as each
from dataflow.primitives.indexing import Gather
from dataflow.primitives.movement import Reshape, sizes_of

# What lines up in the old image and the new: the first pixels' centres, those of the first and the
# last, or the outer edges.
Alignment = Literal["first", "corners", "edges"]
# A tap's weight, from its distance in pixels.
Kernel = Callable[[Any], Any]


def _where(condition: Any, a: Any, b: Any) -> Any:
    return (
        each.select(condition, a, b) if isinstance(condition, Tensor) else np.where(condition, a, b)
    )


def spacing(old: Any, new: Any, alignment: Alignment) -> Any:
    """How many old pixels lie between two new ones."""
    if alignment != "corners":
        return old / new
    return _where(new > 1, old - 1, old) / _where(new > 1, new - 1, new)


def source_positions(at: Any, step: Any, alignment: Alignment) -> Any:
    """Where the new pixels numbered `at` lie among the centres of the old ones."""
    return (at + 0.5) * step - 0.5 if alignment == "edges" else at * step


def triangle(distance: Any) -> Any:
    """The kernel of linear interpolation."""
    return _where(abs(distance) < 1, 1 - abs(distance), 0)


def cubic(distance: Any, a: float = -0.75) -> Any:
    """The kernel of cubic convolution (Keys, 1981)."""
    d = abs(distance)
    near, far = ((a + 2) * d - (a + 3)) * d * d + 1, a * (d - 1) * ((d - 2) * (d - 2))
    return _where(d <= 1, near, _where(d < 2, far, 0))


def weighted_taps(
    sources: Any, reach: Size, kernel: Kernel, *, squeeze: Any = None, within: Any = None
) -> tuple[Any, Any]:
    """[new, 2 * reach]: the pixels on either side of each position, and their weights.

    To antialias, distances are multiplied by `squeeze`. Given the old size as `within`, pixels
    outside it have no weight. After either, each position's weights are made to add up to 1.
    """
    at = sources[:, None]
    if isinstance(sources, Tensor):
        taps = each.floor(at) + as_type(counted(2 * reach) + (1 - reach), at.dtype)
    else:
        taps = np.floor(at) + np.arange(1 - reach, 1 + reach)
    weights = kernel(taps - at if squeeze is None else (taps - at) * squeeze)
    if within is not None:
        weights = _where((taps >= 0) & (taps < within), weights, 0)
    if squeeze is None and within is None:
        return taps, weights
    total = reduce_sum(weights, 1) if isinstance(weights, Tensor) else weights.sum(1)
    return taps, weights / _where(abs(total) > 0, total, 1)[:, None]


def clamped(pixels: Tensor, size: Size) -> Tensor:
    """Whole numbers, as positions along an axis of that size."""
    return clip_by_value(wide(pixels), 0, as_position(size - 1))


def resampled(
    x: Tensor, axis: int, positions: Tensor, weights: Tensor, unroll: int | None = None
) -> Tensor:
    """Each new element is a weighted sum of old ones. `positions` and `weights` are [new, taps].

    `unroll` is the number of taps, to gather them one by one. That takes more kernels than one
    gather and a reduction, but half the time on a CPU for images with their channels first.
    """

    def weighted(at: Tensor, by: Tensor) -> Tensor:
        factors = Reshape((*sizes_of(by), *[1] * (x._type.rank - 1 - axis)))(by)
        return as_floats(Gather(axis).densely(x, at)) * factors

    weights = as_type(weights, float_for(x.dtype))
    if unroll is None:
        return reduce_sum(weighted(positions, weights), axis + 1)
    return reduce(each.add, (weighted(positions[:, k], weights[:, k]) for k in range(unroll)))


def folded_in(positions: Tensor, size: Size, mode: str) -> Tensor:
    """Positions beyond an axis's ends, brought inside it. `mode` is "edge", "wrap" or "reflect"."""
    if mode == "edge":
        return clamped(positions, size)
    if mode == "wrap":
        return each.floor_modulo(positions, as_position(size))
    period = larger(2 * size - 2, 1)
    phase = each.floor_modulo(positions, as_position(period))
    return each.minimum(phase, period - phase)
