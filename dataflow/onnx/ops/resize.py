"""Resize and Upsample, one axis after another.

Positions are worked out in float64, since a device's float32 division may fall short of a whole
number. They depend on shapes and scales alone, so with constant scales the plan holds them ready.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any, Literal

import dataflow as df
from dataflow.core.shapes import Size, known, replaced
from dataflow.core.tensor import Tensor
from dataflow.errors import BadValueError
from dataflow.image.interpolation import (
    Kernel,
    clamped,
    cubic,
    resampled,
    source_positions,
    spacing,
    triangle,
    weighted_taps,
)
from dataflow.onnx.known import entries, entry, length_of, value_of, with_length
from dataflow.onnx.registry import converts
from dataflow.ops.indexing.positions import counted
from dataflow.ops.precision import as_type, widened
from dataflow.primitives import elementwise as each
from dataflow.primitives.axes import normal_axes
from dataflow.primitives.elementwise import select
from dataflow.primitives.indexing import Gather
from dataflow.primitives.movement import Reshape, sizes_of

_ROUNDINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "round_prefer_floor": lambda x: each.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: each.floor(x + 0.5),
    "floor": each.floor,
    "ceil": each.ceil,
}


def _real(x: Any) -> Tensor:
    return as_type(x, df.float64)


@dataclass(frozen=True)
class _Axis:
    number: int
    old: Size
    new: Size
    scale: Tensor
    # The part to show, as fractions of the whole.
    start: Any = 0.0
    end: Any = 1.0

    def sources(self, transformation: str) -> Tensor:
        """Where in the input each element of the result lies."""
        at, old, new = _real(counted(self.new)), _real(self.old), _real(self.new)
        centred = source_positions(at, 1 / self.scale, "edges")
        match transformation:
            case "half_pixel":
                return centred
            case "half_pixel_symmetric":
                return centred + (old - new / self.scale) / 2
            case "pytorch_half_pixel":
                return select(new > 1, centred, 0)
            case "tf_half_pixel_for_nn":
                return centred + 0.5
            case "asymmetric":
                return source_positions(at, 1 / self.scale, "first")
        cornered = source_positions(at, spacing(old, new, "corners"), "corners")
        if transformation == "align_corners":
            return cornered
        spread = cornered * (self.end - self.start)
        return select(
            new > 1, self.start * (old - 1) + spread, (self.start + self.end) * (old - 1) / 2
        )

    def beside(self, x: Tensor, vector: Tensor) -> Tensor:
        return Reshape((*sizes_of(vector), *[1] * (x._type.rank - 1 - self.number)))(vector)

    def taken(self, x: Tensor, positions: Tensor) -> Tensor:
        return Gather(self.number).densely(x, clamped(positions, self.old))


def _interpolated(
    x: Tensor,
    axis: _Axis,
    sources: Tensor,
    kernel: Kernel,
    radius: int,
    antialias: int,
    exclude_outside: int,
) -> Tensor:
    squeeze = df.minimum(axis.scale, 1) if antialias else None
    reach = radius if squeeze is None else entry(each.ceil(radius / squeeze))
    within = _real(axis.old) if exclude_outside else None
    taps, weights = weighted_taps(sources, reach, kernel, squeeze=squeeze, within=within)
    unroll = None if antialias else 2 * radius
    return resampled(x, axis.number, clamped(taps, axis.old), weights, unroll)


def _planned(
    x: Tensor, axes: Sequence[int], scales: Tensor | None, sizes: Tensor | None, policy: str
) -> list[_Axis]:
    scales, sizes = (None if y is None else with_length(y, len(axes)) for y in (scales, sizes))
    given = [y for y in (scales, sizes) if y is not None and length_of(y)]
    if len(given) != 1 or length_of(given[0]) != len(axes):
        raise BadValueError(f"It takes either {len(axes)} scales or {len(axes)} sizes.")
    olds = [sizes_of(x)[axis] for axis in axes]
    if given[0] is scales:
        factors = [given[0][at] for at in range(len(axes))]
        pairs = zip(olds, factors, strict=True)
        news = [entry(each.floor(as_type(old, factor.dtype) * factor)) for old, factor in pairs]
    else:
        news = list(entries(given[0]))
        factors = [_real(new) / _real(old) for old, new in zip(olds, news, strict=True)]
        if policy != "stretch":
            factor = reduce(each.minimum if policy == "not_larger" else each.maximum, factors)
            factors = [factor] * len(axes)
            news = [entry(each.floor(_real(old) * factor + 0.5)) for old in olds]
    return [_Axis(*row) for row in zip(axes, olds, news, map(_real, factors), strict=True)]


def _unless_unchanged(x: Tensor, axis: _Axis, apply: Callable[[Tensor], Tensor]) -> Tensor:
    """Leave alone an axis such as the batch, so that it can still be split. Each plan decides."""
    is_same = (
        df.equal(axis.scale, 1) & df.equal(_real(axis.start), 0) & df.equal(_real(axis.end), 1)
    )
    if (told := value_of(is_same)) is not None:
        return x if told else apply(x)
    result = df.cond(is_same, lambda: x, lambda: apply(x))
    return df.ensure_shape(result, replaced(x._type.shape, axis.number, *known([axis.new])))


@converts("Resize", since=11, settings=[1, 2])
def resize(
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
    *,
    mode: Literal["nearest", "linear", "cubic"],
    coordinate_transformation_mode: Literal[
        "half_pixel",
        "half_pixel_symmetric",
        "pytorch_half_pixel",
        "tf_half_pixel_for_nn",
        "asymmetric",
        "align_corners",
        "tf_crop_and_resize",
    ],
    nearest_mode: Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"] = "floor",
    keep_aspect_ratio_policy: Literal["stretch", "not_larger", "not_smaller"] = "stretch",
    axes: Sequence[int] | None = None,
    antialias: int = 0,
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0,
) -> Tensor:
    def along(axis: _Axis, x: Tensor) -> Tensor:
        sources = axis.sources(coordinate_transformation_mode)
        if mode == "nearest":
            # As in other runtimes, a position is rounded to float32 first: 3 / 0.6 is then 5.
            return axis.taken(x, _ROUNDINGS[nearest_mode](_real(as_type(sources, df.float32))))
        kernel, radius = (triangle, 1) if mode == "linear" else (partial(cubic, a=cubic_coeff_a), 2)
        return _interpolated(x, axis, sources, kernel, radius, antialias, exclude_outside)

    chosen = normal_axes(axes or range(x._type.rank), x._type.rank)
    plan = _planned(x, chosen, scales, sizes, keep_aspect_ratio_policy)
    crops = coordinate_transformation_mode == "tf_crop_and_resize"
    if crops:
        if roi is None or length_of(roi := with_length(roi, 2 * len(plan))) != 2 * len(plan):
            raise BadValueError(f"To crop, it takes a `roi` of {2 * len(plan)} numbers.")
        ends = _real(roi)
        plan = [replace(a, start=ends[at], end=ends[len(plan) + at]) for at, a in enumerate(plan)]
    rounds = mode != "nearest" and not x.dtype.is_floating
    result = as_type(x, df.float32 if x.dtype.size < 4 else df.float64) if rounds else widened(x)
    for axis in reversed(plan):
        result = _unless_unchanged(result, axis, partial(along, axis))
    for axis in plan if crops else ():
        sources = as_type(axis.sources(coordinate_transformation_mode), df.float32)
        is_inside = (sources >= 0) & (sources <= as_type(axis.old - 1, df.float32))
        result = select(
            axis.beside(x, is_inside), result, df.cast(extrapolation_value, result.dtype)
        )
    return as_type(each.rint(result) if rounds else result, x.dtype)


@converts("Resize", until=10, settings=[1])
@converts("Upsample", settings=[1])
def upsample(
    x: Tensor,
    given: Tensor | None = None,
    *,
    mode: Literal["nearest", "linear"],
    scales: Sequence[float] | None = None,
) -> Tensor:
    def along(axis: _Axis, x: Tensor) -> Tensor:
        sources = axis.sources("asymmetric")
        if mode == "linear":
            return _interpolated(x, axis, sources, triangle, 1, antialias=0, exclude_outside=0)
        sources = as_type(sources, df.float32)
        return axis.taken(x, select(axis.scale < 1, each.ceil(sources), sources))

    factors = df.constant(scales, df.float32) if given is None else given
    result = widened(x) if x.dtype.is_floating or mode == "nearest" else _real(x)
    for axis in reversed(_planned(x, range(x._type.rank), factors, None, "stretch")):
        result = _unless_unchanged(result, axis, partial(along, axis))
    return as_type(result, x.dtype)
