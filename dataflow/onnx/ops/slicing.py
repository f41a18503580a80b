"""Slice and Pad."""

from __future__ import annotations

from typing import Any, Literal

import dataflow as df
from dataflow.errors import BadValueError
from dataflow.onnx.known import is_planned
from dataflow.onnx.ops.axes import choose, for_each_axis, listed, same
from dataflow.onnx.registry import converts
from dataflow.ops.positions import as_position, counted
from dataflow.ops.sizes import larger
from dataflow.primitives.axes import are_known
from dataflow.primitives.elementwise import floor_modulo
from dataflow.primitives.indexing import Gather
from dataflow.primitives.movement import Reshape, Slice, sizes_of
from dataflow.shapes import Size
from dataflow.tensor import Tensor


@converts("Slice")
def slice_(
    x: Tensor,
    firsts: Tensor | None = None,
    lasts: Tensor | None = None,
    along: Tensor | None = None,
    strides: Tensor | None = None,
    *,
    starts: Any = None,
    ends: Any = None,
    axes: Any = None,
) -> Tensor:
    starts, ends = listed(firsts, starts), listed(lasts, ends)
    axes, steps = listed(along, axes) or range(len(starts)), listed(strides) or [1] * len(starts)
    if any(same(step, 0) is True for step in steps):
        raise BadValueError("A step cannot be zero.")
    x, columns = for_each_axis(x, axes, (starts, 0), (ends, df.int64.max), (steps, 1))
    spans = []
    for size, start, end, step in zip(sizes_of(x), *columns, strict=True):
        # Python's rule, but that a start before the first element takes it even going backwards.
        if isinstance(step, Tensor) or step < 0:
            start = larger(start, -size)
        is_whole = are_known((start, end, step)) and (start, end, step) == (0, df.int64.max, 1)
        spans.append((None, None, 1) if is_whole else (start, end, step))
    if firsts is not None and are_known(axes) and not is_planned(firsts):
        # A subscript looks such positions up, where a Slice would need a plan for each.
        return x[tuple(slice(*span) for span in spans)]
    return Slice(tuple(spans))(x)


@converts("Pad", settings=[2])
def pad(
    x: Tensor,
    amounts: Tensor | None = None,
    fill: Tensor | None = None,
    along: Tensor | None = None,
    *,
    mode: Literal["constant", "reflect", "edge", "wrap"],
    pads: Any = None,
    value: float = 0,
) -> Tensor:
    pads, axes = listed(amounts, pads), listed(along) or range(x._type.rank)
    x, (befores, afters) = for_each_axis(x, axes, (pads[: len(axes)], 0), (pads[len(axes) :], 0))
    pairs = [(larger(a, 0), larger(b, 0)) for a, b in zip(befores, afters, strict=True)]
    if mode == "constant":
        filler = value if fill is None or fill._type.shape == (0,) else Reshape(())(fill)
        return _cropped(df.pad(x, pairs, constant_values=filler), befores, afters)
    x = _cropped(x, befores, afters)
    for axis, (before, after) in enumerate(pairs):
        if not are_known((before, after)) or before or after:
            size = sizes_of(x)[axis]
            positions = counted(before + size + after, -before)
            x = Gather(axis).densely(x, _folded_in(positions, size, mode))
    return x


def _cropped(x: Tensor, befores: list[Size], afters: list[Size]) -> Tensor:
    """A negative pad removes elements."""
    if are_known(befores + afters) and min(befores + afters, default=0) >= 0:
        return x
    ends = zip(befores, afters, sizes_of(x), strict=True)
    return Slice(tuple((larger(-a, 0), n - larger(-b, 0), 1) for a, b, n in ends), clamps=False)(x)


def _folded_in(positions: Tensor, size: Size, mode: str) -> Tensor:
    if mode == "edge":
        return df.clip_by_value(positions, 0, size - 1)
    if mode == "wrap":
        return floor_modulo(positions, as_position(size))
    period = choose(same(size, 1), 1, 2 * size - 2)
    phase = floor_modulo(positions, as_position(period))
    return df.minimum(phase, period - phase)
