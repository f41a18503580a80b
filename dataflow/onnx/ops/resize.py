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
from dataflow.image.interpolation import cubic, resampled
from dataflow.onnx.known import entries, entry, length_of, value_of, with_length
from dataflow.onnx.registry import converts
from dataflow.ops.indexing.positions import as_position, counted, wide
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


def triangle(distance: Tensor) -> Tensor:
    return each.relu(1 - abs(distance))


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
        centred = (at + 0.5) / self.scale - 0.5
        match transformation:
            case "half_pixel":
                return centred
            case "half_pixel_symmetric":
                return centred + (old - new / self.scale) / 2
            case "pytorch_half_pixel":
                return select(new > 1, centred, 0)
            case "tf_half_pixel_for_nn":
                return (at + 0.5) / self.scale
            case "asymmetric":
                return at / self.scale
            case "align_corners":
                return at * (old - 1) / df.maximum(new - 1, 1)
        spread = at * (self.end - self.start) * (old - 1) / df.maximum(new - 1, 1)
        return select(
            new > 1, self.start * (old - 1) + spread, (self.start + self.end) * (old - 1) / 2
        )

    def beside(self, x: Tensor, vector: Tensor) -> Tensor:
        return Reshape((*sizes_of(vector), *[1] * (x._type.rank - 1 - self.number)))(vector)

    def clamped(self, positions: Tensor) -> Tensor:
        return df.clip_by_value(wide(positions), 0, as_position(self.old - 1))

    def taken(self, x: Tensor, positions: Tensor) -> Tensor:
        return Gather(self.number).densely(x, self.clamped(positions))


def _interpolated(
    x: Tensor,
    axis: _Axis,
    sources: Tensor,
    kernel: Callable[[Tensor], Tensor],
    radius: int,
    antialias: int,
    exclude_outside: int,
) -> Tensor:
    squeeze = df.minimum(axis.scale, 1) if antialias else _real(1)
    reach = entry(each.ceil(radius / squeeze))
    taps = each.floor(sources)[:, None] + _real(counted(2 * reach) + (1 - reach))
    weights = kernel((taps - sources[:, None]) * squeeze)
    if exclude_outside:
        weights = select((taps >= 0) & (taps < _real(axis.old)), weights, 0)
    if antialias or exclude_outside:
        weights = df.div_no_nan(weights, df.reduce_sum(weights, 1, keepdims=True))
    return resampled(x, axis.number, axis.clamped(taps), weights, None if antialias else 2 * radius)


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
