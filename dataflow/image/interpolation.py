"""Interpolation along one axis, for `df.image.resize` and ONNX's Resize.

The two differ in where they sample, down to the rounding, so each brings its own positions.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from typing import Any

from dataflow.core.tensor import Tensor
from dataflow.ops.precision import as_floats, as_type, float_for
from dataflow.ops.reductions import reduce_sum
from dataflow.primitives import elementwise as each
from dataflow.primitives.indexing import Gather
from dataflow.primitives.movement import Reshape, sizes_of


def cubic(distance: Any, a: float = -0.75, where: Callable[..., Any] = each.select) -> Any:
    """The kernel of cubic convolution (Keys, 1981), of a tensor or, with `np.where`, an array."""
    d = abs(distance)
    near, far = ((a + 2) * d - (a + 3)) * d * d + 1, a * (d - 1) * ((d - 2) * (d - 2))
    return where(d <= 1, near, where(d < 2, far, 0))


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
