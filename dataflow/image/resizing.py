"""Resizing. Along each axis in turn, a new pixel is a weighted sum of a few gathered old ones."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from dataflow import dtypes
from dataflow.core import shapes
from dataflow.core.shapes import Size, TensorType
from dataflow.core.tensor import Tensor
from dataflow.errors import BadValueError
from dataflow.image.geometry import as_images
from dataflow.image.interpolation import (
    Alignment,
    cubic,
    resampled,
    source_positions,
    spacing,
    triangle,
    weighted_taps,
)
from dataflow.ops.composite import composite, declared
from dataflow.ops.precision import as_type
from dataflow.ops.sizes import as_sizes
from dataflow.primitives import elementwise as each
from dataflow.primitives.base import Emit, Primitive
from dataflow.primitives.indexing import Gather
from dataflow.primitives.movement import sizes_of
from dataflow.primitives.shaping import Squeeze

if TYPE_CHECKING:
    from dataflow.ir.nodes import Node

Method = Literal["bilinear", "nearest", "bicubic", "area"]

_METHODS: tuple[Method, ...] = ("bilinear", "nearest", "bicubic", "area")
_TAPS = {"bilinear": 2, "nearest": 1, "bicubic": 4}
# TensorFlow looks cubic weights up in a table of this many steps, so its values depend on that.
_CUBIC_STEPS = 1024


class ResizeMethod:
    """The methods of `resize`."""

    BILINEAR, NEAREST_NEIGHBOR, BICUBIC, AREA = range(4)


@dataclass(frozen=True)
class Taps(Primitive):
    """[new, taps]: the old pixels that each new one reads, or their weights.

    It lowers to a constant, so that no device's rounding can choose another pixel.
    """

    method: Method
    alignment: Alignment
    old: Size
    new: Size
    weights: bool

    has_sizes = True

    def infer(self, *operands: TensorType) -> TensorType:
        old, new = shapes.known((self.old, self.new))
        if any(size is not None and size < 1 for size in (old, new)):
            raise BadValueError("The old size and the new must each be at least one pixel.")
        dtype = dtypes.float32 if self.weights else dtypes.int32
        return TensorType(dtype, (new, _TAPS.get(self.method)))

    def lower(self, emit: Emit, *operands: Node) -> Node:
        positions, weights = self._taps()
        if self.weights:
            return emit.constant(np.array(weights, np.float32))
        return emit.constant(np.clip(positions, 0, self.old - 1).astype(np.int32))

    def _taps(self) -> tuple[np.ndarray, np.ndarray]:
        """In float32, as TensorFlow works them out."""
        step = spacing(np.float32(self.old), np.float32(self.new), self.alignment)
        at, by_edges = np.arange(self.new, dtype=np.float32), self.alignment == "edges"
        if self.method == "nearest":
            centres = source_positions(at + (0.5 if by_edges else 0), step, "first")[:, None]
            nudge = 0.5 if self.alignment == "corners" else 0
            return np.floor(centres.astype(np.float64) + nudge), np.ones_like(centres)
        places = source_positions(at, step, self.alignment)
        if self.method == "bilinear":
            return weighted_taps(places, 1, triangle)
        if self.method == "bicubic":
            places = np.rint(places.astype(np.float64) * _CUBIC_STEPS) / _CUBIC_STEPS
            kernel = partial(cubic, a=-0.5 if by_edges else -0.75)
            return weighted_taps(places, 2, kernel, within=self.old if by_edges else None)
        starts, stops = places[:, None], source_positions(at + 1, step, "first")[:, None]
        first = np.floor(starts)
        positions = first + np.arange(max(int((np.ceil(stops) - first).max()), 1))
        covered = np.minimum(positions + 1, stops) - np.maximum(positions, starts)
        return positions, np.maximum(covered, 0) / step if step else np.ones_like(covered)


def _resized(images: Any, size: Any, method: Method, corners: bool, edges: bool) -> Tensor:
    if corners and edges:
        raise BadValueError("`align_corners` and `half_pixel_centers` exclude each other.")
    x, targets = as_images(images), _two_sizes(size)
    alignment: Alignment = "corners" if corners else "edges" if edges else "first"
    for axis, new in enumerate(targets, x._type.rank - 3):
        old = sizes_of(x)[axis]
        positions, weights = (Taps(method, alignment, old, new, kind) for kind in (False, True))
        if method == "nearest":
            x = Gather(axis).densely(x, Squeeze((1,))(x.graph._add(positions)))
        else:
            x = resampled(x, axis, x.graph._add(positions), x.graph._add(weights))
    return x


def _two_sizes(size: Any) -> tuple[Size, ...]:
    if len(sizes := as_sizes(size)) != 2:
        raise BadValueError(f"`size` is a height and a width, not {len(sizes)} numbers.")
    return sizes


def _fitted(old: tuple[Size, ...], box: tuple[Size, ...]) -> list[Size]:
    """The largest size of the same proportions that fits the box."""
    if not any(isinstance(size, Tensor) for size in (*old, *box)):
        floats = np.array(old, np.float32)
        scale = (np.array(box, np.float32) / floats).min(initial=math.inf)
        return [int(size) for size in np.rint(scale * floats)]
    height, width, *most = (as_type(size, dtypes.float32) for size in (*old, *box))
    factor = each.minimum(most[0] / height, most[1] / width)
    return [as_type(each.rint(factor * size), dtypes.int64) for size in (height, width)]


@composite("resize")
def resize(
    images: Any,
    size: Any,
    method: int | str = ResizeMethod.BILINEAR,
    align_corners: bool = False,
    preserve_aspect_ratio: bool = False,
    name: str | None = None,
    *,
    half_pixel_centers: bool = False,
) -> Tensor:
    """An image, or a batch, at the height and width `size`; or fitted inside that.

    `method` is a `ResizeMethod`, or "bilinear", "nearest", "bicubic" or "area". All but "nearest"
    give floats, unscaled. By default the first pixels' centres line up, as in TensorFlow 1; with
    `align_corners` the last do too; with `half_pixel_centers` the edges do, as in TensorFlow 2.
    """
    if method not in (*_METHODS, *range(len(_METHODS))):
        raise BadValueError(f"`method` is a ResizeMethod or one of {_METHODS}, not {method!r}.")
    chosen = _METHODS[_METHODS.index(method) if isinstance(method, str) else method]
    x, sizes = as_images(images), _two_sizes(size)
    target = _fitted(sizes_of(x)[-3:-1], sizes) if preserve_aspect_ratio else sizes
    return _resized(x, target, chosen, align_corners, half_pixel_centers and chosen != "area")


def _by(method: Method, public: str, default_name: str) -> Any:
    def op(
        images: Any,
        size: Any,
        align_corners: bool = False,
        name: str | None = None,
        half_pixel_centers: bool = False,
    ) -> Tensor:
        return resize(images, size, method, align_corners, half_pixel_centers=half_pixel_centers)

    return declared(op, public, f'`resize` by the method "{method}".', default_name)


resize_bilinear = _by("bilinear", "resize_bilinear", "ResizeBilinear")
resize_nearest_neighbor = _by("nearest", "resize_nearest_neighbor", "ResizeNearestNeighbor")
resize_bicubic = _by("bicubic", "resize_bicubic", "ResizeBicubic")


@composite("ResizeArea")
def resize_area(
    images: Any, size: Any, align_corners: bool = False, name: str | None = None
) -> Tensor:
    """`resize` by the method "area"."""
    return resize(images, size, "area", align_corners)
