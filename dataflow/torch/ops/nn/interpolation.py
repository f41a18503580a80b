"""`interpolate`, one axis after another."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from dataflow import dtypes
from dataflow.core.shapes import Size
from dataflow.core.tensor import Tensor
from dataflow.image.interpolation import (
    Alignment,
    Kernel,
    clamped,
    cubic,
    resampled,
    source_positions,
    spacing,
    triangle,
    weighted_taps,
)
from dataflow.nn.windows import spatial_sizes
from dataflow.ops.indexing.positions import counted, wide
from dataflow.ops.math import maximum, minimum
from dataflow.ops.precision import as_floats, as_type, float_for
from dataflow.ops.sizes import as_size
from dataflow.primitives import elementwise as each
from dataflow.primitives.axes import are_known
from dataflow.primitives.elementwise import select
from dataflow.primitives.indexing import Gather
from dataflow.primitives.pooling import Unpool
from dataflow.primitives.window import Window
from dataflow.torch import internals
from dataflow.torch.ops.nn.spatial import on_images
from dataflow.torch.ops.nn.whole import WholeOperator

# For each axis, the factor that was asked for, or zero.
Scales = Sequence[float]

NEAREST = [f"{name}{n}d" for name in ("upsample_nearest", "_upsample_nearest_exact") for n in "123"]


def _lanczos(distance: Tensor) -> Tensor:
    """With three lobes."""
    angle = math.pi * select(abs(distance) > 0, distance, 1)
    weights = 3 * each.sin(angle) * each.sin(angle / 3) / (angle * angle)
    return select(abs(distance) > 0, select(abs(distance) < 3, weights, 0), 1)


# Each operator's kernel, and how many pixels that reaches. Those that end in "aa" antialias.
SMOOTH: dict[str, tuple[Kernel, int]] = {
    "upsample_linear1d": (triangle, 1),
    "upsample_bilinear2d": (triangle, 1),
    "upsample_trilinear3d": (triangle, 1),
    "upsample_bicubic2d": (cubic, 2),
    "_upsample_bilinear2d_aa": (triangle, 1),
    "_upsample_bicubic2d_aa": (partial(cubic, a=-0.5), 2),
    "_upsample_lanczos2d_aa": (_lanczos, 3),
}


def _step(x: Tensor, old: Size, new: Size, scale: float, alignment: Alignment) -> Tensor:
    """It is rounded to the images' type, as PyTorch's is, since that decides the nearest pixel."""
    before, after = (as_type(size, dtypes.float64) for size in (old, new))
    if alignment == "corners":
        step = select(after > 1, spacing(before, after, alignment), 0)
    else:
        step = before._like(1 / scale) if scale else spacing(before, after, alignment)
    return as_type(step, float_for(x.dtype))


def _nearest(images: Tensor, sizes: Sequence[Size], scales: Scales, by_centres: bool) -> Tensor:
    axes = list(zip(spatial_sizes(images), sizes, scales, strict=True))
    factors: Any = tuple(_whole_factor(*axis) for axis in axes)
    if len(axes) == 2 and all(factors) and images.dtype.is_floating:
        # Its gradient is then a pool, which fuses, and not a scatter.
        return Unpool(Window(factors), factors, tuple(sizes))(images)
    for number, (old, new, scale) in enumerate(axes, 1):
        step = _step(images, old, new, scale, "first")
        at = as_type(counted(new), step.dtype) + (0.5 if by_centres else 0)
        images = Gather(number)(images, clamped(source_positions(at, step, "first"), old))
    return images


def _whole_factor(old: Size, new: Size, scale: float) -> int | None:
    """How often each pixel is repeated, if that is a power of two, which no rounding can upset."""
    factor = scale or (new / old if are_known((old, new)) else 0)
    is_whole = factor >= 1 and math.log2(factor).is_integer()
    return int(factor) if is_whole and not (are_known((old, new)) and new != old * factor) else None


def _smooth(
    images: Tensor, name: str, sizes: Sequence[Size], corners: bool, scales: Scales
) -> Tensor:
    (kernel, radius), result = SMOOTH[name], as_floats(images)
    alignment: Alignment = "corners" if corners else "edges"
    axes = list(enumerate(zip(spatial_sizes(images), sizes, scales, strict=True), 1))
    for number, (old, new, scale) in reversed(axes):
        step = _step(result, old, new, scale, alignment)
        if scale and name != "upsample_bicubic2d":
            # These kernels copy an axis that keeps its size, whatever its scale.
            step = select(each.equal(*(as_type(n, step.dtype) for n in (old, new))), 1, step)
        at = as_type(counted(new), step.dtype)
        if name.endswith("aa"):
            reach = as_size(wide(each.ceil(radius * maximum(step, 1))))
            squeeze, within = minimum(1 / step, 1), as_type(old, step.dtype)
            sources = source_positions(at, step, "edges")
            taps, weights = weighted_taps(sources, reach, kernel, squeeze=squeeze, within=within)
            result = resampled(result, number, clamped(taps, old), weights)
        else:
            taps, weights = weighted_taps(source_positions(at, step, alignment), radius, kernel)
            result = resampled(result, number, clamped(taps, old), weights, 2 * radius)
    return result if images.dtype.is_floating else each.rint(result)


def _interpolated(
    x: Tensor, name: str, sizes: Sequence[Size], corners: bool, scales: Scales
) -> list[Tensor]:
    def resize(images: Tensor) -> Tensor:
        if name in NEAREST:
            return _nearest(images, sizes, scales, "exact" in name)
        return _smooth(images, name, sizes, corners, scales)

    return [as_type(on_images(x, len(sizes), resize), x.dtype)]


def _examples(x: torch.Tensor, name: str, sizes: Sequence[Any], *others: Any) -> Any:
    layout = internals.suggest_memory_format(x)
    return [x.new_empty((*x.shape[:2], *sizes)).contiguous(memory_format=layout)]


# PyTorch's own backward operators cannot be traced with symbolic sizes.
_INTERPOLATE = WholeOperator(
    "interpolate",
    "str name, SymInt[] sizes, bool corners, float[] scales",
    _interpolated,
    _examples,
)


def to_sizes(name: str, x: torch.Tensor, sizes: Sequence[Any], *others: Any) -> torch.Tensor:
    """After `name`, it takes the arguments of that operator's default overload."""
    rank = int(next(filter(str.isdigit, name)))
    if (x.dim(), len(sizes)) != (rank + 2, rank) or not all(n > 0 for n in (*x.shape[2:], *sizes)):
        raise RuntimeError(f"{name} cannot resize a tensor of {list(x.shape)} to {list(sizes)}.")
    corners, *given = (False, *others) if name in NEAREST else others
    scales = [max(scale or 0.0, 0.0) for scale in (*given, *[None] * rank)[:rank]]
    return _INTERPOLATE([x], name, list(sizes), corners, scales)[0]


def by_sizes_or_scales(name: str, x: torch.Tensor, sizes: Any, *others: Any) -> torch.Tensor:
    """Likewise, for the overload "vec"."""
    *corners, scales = others
    sizes = internals.upsample_compute_output_size(x.shape, sizes, scales)
    return to_sizes(name, x, sizes, *corners, *(scales or ()))
