"""Norms of vectors and matrices."""

from __future__ import annotations

import math
from typing import Any

from dataflow.core import shapes
from dataflow.core.tensor import Tensor
from dataflow.errors import BadValueError
from dataflow.linalg.solves import svd
from dataflow.ops.arrays import transpose
from dataflow.ops.composite import composite
from dataflow.ops.creation import convert_to_tensor
from dataflow.ops.math import maximum, rsqrt, square
from dataflow.ops.precision import as_type, widened
from dataflow.ops.reductions import dropped, reduce_euclidean_norm, reduce_max, reduce_sum
from dataflow.ops.sizes import as_axes
from dataflow.primitives.movement import Reshape, sizes_of


@composite("norm", keep_dims="keepdims")
def norm(
    tensor: Any,
    ord: Any = "euclidean",
    axis: Any = None,
    keepdims: bool | None = None,
    name: str | None = None,
) -> Tensor:
    """The norm of all the elements, of the vectors along an axis, or of the matrices on two.

    `ord` is "euclidean" or a positive number for vectors, and "fro", 1, 2 or infinity for matrices.
    """
    given, axes = convert_to_tensor(tensor), as_axes(axis)
    x = widened(given)
    if axes is not None and len(axes) not in (1, 2):
        raise BadValueError(f"`axis` is None, one axis or two, not {axis!r}.")
    kept = _of_matrices(x, ord, axes) if axes and len(axes) == 2 else _of_vectors(x, ord, axes)
    return as_type(kept if keepdims else dropped(kept, axes), given.dtype)


def _of_vectors(x: Tensor, order: Any, axes: Any) -> Tensor:
    if order in ("euclidean", 2):
        return reduce_euclidean_norm(x, axes, True)
    if isinstance(order, str) or not order > 0:
        raise BadValueError(f"A vector's `ord` is 'euclidean' or positive, not {order!r}.")
    if order in (1, math.inf):
        return (reduce_sum if order == 1 else reduce_max)(abs(x), axes, True)
    return reduce_sum(abs(x) ** order, axes, True) ** (1 / order)


def _of_matrices(x: Tensor, order: Any, axes: tuple[int, ...]) -> Tensor:
    if order in ("euclidean", "fro"):
        return reduce_euclidean_norm(x, axes, True)
    if order in (1, math.inf):
        summed, other = axes if order == 1 else axes[::-1]
        return reduce_max(reduce_sum(abs(x), summed, True), other, True)
    if order != 2:
        raise BadValueError(f"A matrix's `ord` is 'fro', 1, 2 or infinity, not {order!r}.")
    sizes = sizes_of(x)
    pair = [shapes.normal_axis(axis, len(sizes)) for axis in axes]
    last = transpose(x, [axis for axis in range(len(sizes)) if axis not in pair] + pair)
    kept = tuple(1 if axis in pair else size for axis, size in enumerate(sizes))
    return Reshape(kept)(reduce_max(svd(last, compute_uv=False), -1))


@composite("normalize")
def normalize(
    tensor: Any, ord: Any = "euclidean", axis: Any = None, name: str | None = None
) -> tuple[Tensor, Tensor]:
    """The tensor divided by its `norm`, and that norm with its axes kept."""
    x = convert_to_tensor(tensor)
    size = norm(x, ord, axis, keepdims=True)
    return x / size, size


@composite("l2_normalize", dim="axis")
def l2_normalize(
    x: Any, axis: Any = None, epsilon: float = 1e-12, name: str | None = None
) -> Tensor:
    """Divide by the L2 norm along `axis`, whose square is taken to be at least `epsilon`."""
    given = convert_to_tensor(x)
    wide = widened(given)
    return as_type(
        wide * rsqrt(maximum(reduce_sum(square(wide), axis, True), epsilon)), given.dtype
    )
