"""Reading images between their pixels, at positions that are data. The channels come first."""

from __future__ import annotations

from collections.abc import Sequence

from dataflow import dtypes
from dataflow.core.shapes import Size
from dataflow.core.tensor import Tensor
from dataflow.image.interpolation import cubic
from dataflow.ops.arrays import expand_dims
from dataflow.ops.creation import constant, ones_like
from dataflow.ops.indexing.positions import counted, merged, wide
from dataflow.ops.indexing.splitting import unstack
from dataflow.ops.math import clip_by_value, maximum
from dataflow.ops.precision import as_type, widened
from dataflow.ops.reductions import reduce_sum
from dataflow.primitives import elementwise as each
from dataflow.primitives.elementwise import select
from dataflow.primitives.indexing import Gather
from dataflow.primitives.movement import Reshape, sizes_of

# The pixels that positions along one axis read, and their weights, both along a new last axis.
Taps = tuple[Tensor, Tensor]


def taps_at(positions: Tensor, mode: str) -> Taps:
    at = expand_dims(positions, -1)
    if mode == "nearest":
        return each.rint(at), ones_like(at)
    below = each.floor(at)
    if mode == "linear":
        is_above = constant([False, True])
        return below + at._like([0, 1]), select(is_above, at - below, 1 - (at - below))
    pixels = below + at._like([-1, 0, 1, 2])
    return pixels, cubic(pixels - at)


def weighted_terms(
    images: Tensor, axes: Sequence[Taps], sizes: Sequence[Size], first: Size = 0
) -> Tensor:
    """[batch, channels, ..., taps] terms, from [batch, channels, pixels] and [batch, ...] taps.

    A pixel outside the image is zero. `first` is where the image begins among the pixels.
    """

    def outer(a: Tensor, b: Tensor, combine: each.Function) -> Tensor:
        pairs = combine(expand_dims(a, -1), expand_dims(b, -2))
        return merged(pairs, pairs._type.rank - 2, pairs._type.rank)

    offsets, weights = constant([0], dtypes.int64), images._like([1])
    for (pixels, shares), size in zip(axes, sizes, strict=True):
        is_inside = (pixels >= 0) & (pixels < as_type(size, pixels.dtype))
        offsets = outer(offsets * size, wide(select(is_inside, pixels, 0)), each.add)
        weights = outer(weights, as_type(select(is_inside, shares, 0), images.dtype), each.multiply)
    return Gather(2, 1)(images, offsets + first) * expand_dims(weights, 1)


def _reflected(x: Tensor, low: Tensor, high: Tensor) -> Tensor:
    span = high - low
    phase = each.floor_modulo(x - low, select(span > 0, 2 * span, 1))
    return low + select(span > 0, span - abs(phase - span), 0)


def sampled(x: Tensor, grid: Tensor, mode: str, padding: str, align_corners: bool) -> Tensor:
    """The images at a [batch, ..., axes] grid of coordinates from -1 to 1, the last axis's first.

    `mode` is "nearest", "linear" or "cubic", and `padding` is "zeros", "border" or "reflection".
    """
    sizes, grid, axes = sizes_of(x)[2:], widened(grid), []
    for number, size in enumerate(sizes):
        last = as_type(size, grid.dtype) - 1
        low, high = (last * 0, last) if align_corners else (last._like(-0.5), last + 0.5)
        positions = (grid[..., len(sizes) - 1 - number] + 1) / 2 * (high - low) + low
        if padding == "reflection":
            positions = _reflected(positions, low, high)
        if padding != "zeros" and mode == "linear":
            # No value changes, but the gradient on the border itself is zero, as PyTorch's is.
            positions = select(positions <= 0, 0, select(positions >= last, last, positions))
        pixels, weights = taps_at(positions, mode)
        if padding == "reflection":
            pixels = _reflected(pixels, low, high)
        axes.append((pixels if padding == "zeros" else clip_by_value(pixels, 0, last), weights))
    images = widened(x) if x.dtype.is_floating else as_type(x, dtypes.float64)
    terms = weighted_terms(merged(images, 2, x._type.rank), axes, sizes)
    return as_type(reduce_sum(terms, -1), x.dtype)


def mapped_grid(
    theta: Tensor, sizes: Sequence[Size], align_corners: bool, lone_corner: float
) -> Tensor:
    """The coordinates of each pixel of that size, under [batch, axes, axes + 1] affine maps.

    With the corners aligned, an axis of one pixel has it at `lone_corner`.
    """
    rank, batch = len(sizes), sizes_of(theta)[0]
    columns = unstack(Reshape((batch, *[1] * rank, rank, rank + 1))(widened(theta)), rank + 1, -1)
    grid = columns[rank]
    for axis, count in enumerate(sizes):
        at, n = as_type(counted(count), grid.dtype), as_type(count, grid.dtype)
        if align_corners:
            places = select(n > 1, 2 * at / maximum(n - 1, 1) - 1, lone_corner)
        else:
            places = (2 * at + 1) / n - 1
        grid += Reshape((count, *[1] * (rank - axis)))(places) * columns[rank - 1 - axis]
    return as_type(grid, theta.dtype)
