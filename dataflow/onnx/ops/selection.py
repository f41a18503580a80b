"""Operators whose results' sizes depend on the data. Only those sizes reach the driver."""

from __future__ import annotations

import math

import dataflow as df
from dataflow.core.shapes import Size, normal_axis
from dataflow.core.tensor import Tensor
from dataflow.onnx.known import entry, unrolled
from dataflow.onnx.ops.axes import moveaxis
from dataflow.onnx.registry import converts
from dataflow.onnx.types import UnsupportedError
from dataflow.ops.control import checked
from dataflow.ops.indexing.positions import as_position, counted, merged, wide
from dataflow.ops.precision import as_type
from dataflow.ops.sizes import smaller
from dataflow.primitives import elementwise as each
from dataflow.primitives.boundary import CheckRange
from dataflow.primitives.elementwise import select
from dataflow.primitives.indexing import Gather, ScatterAdd
from dataflow.primitives.movement import Reshape, sizes_of
from dataflow.primitives.sorting import ArgSort, Search


def _flat(x: Tensor) -> Tensor:
    return merged(x, 0, x._type.rank)


def _true_positions(mask: Tensor) -> Tensor:
    ones = wide(mask)
    return wide(Search(inclusive=True)(df.cumsum(ones), counted(df.reduce_sum(ones))))


def _coordinates(offsets: Tensor, sizes: tuple[Size, ...]) -> list[Tensor]:
    steps = (as_position(math.prod(sizes[at + 1 :])) for at in range(len(sizes)))
    return [
        each.floor_modulo(each.floor_divide(offsets, step), as_position(size))
        for step, size in zip(steps, sizes, strict=True)
    ]


@converts("NonZero", sized_by_data=True)
def non_zero(x: Tensor) -> Tensor:
    offsets = _true_positions(_flat(as_type(x, df.bool)))
    if not x._type.rank:
        return df.zeros([0, *sizes_of(offsets)], df.int64)
    return df.stack(_coordinates(offsets, sizes_of(x)))


@converts("Compress")
def compress(x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    x, axis = (_flat(x), 0) if axis is None else (x, normal_axis(axis, x._type.rank))
    positions = checked(_true_positions(condition), CheckRange("Position", sizes_of(x)[axis]))
    return Gather(axis).densely(x, positions)


@converts("Unique", sized_by_data=True)
def unique(x: Tensor, *, sorted: int, axis: int | None = None) -> list[Tensor]:
    x, axis = (_flat(x), 0) if axis is None else (x, normal_axis(axis, x._type.rank))
    rows = merged(moveaxis(x, axis, 0), 1, x._type.rank)
    rows = as_type(rows, df.uint8) if x.dtype.is_bool else rows
    count, width = sizes_of(rows)
    if isinstance(width, Tensor):
        raise UnsupportedError("slices whose size varies")
    # Stable sorts by each column, from the last, leave equal rows together and in their order.
    order = counted(count)
    for column in reversed(range(unrolled(width))):
        order = Gather(0)(order, ArgSort()(Gather(0)(rows[:, column], order)))
    this, previous = (Gather(0)(rows, Gather(0)(order, counted(count, at))) for at in (0, -1))
    differs = df.not_equal(this, previous) & ~(df.is_nan(this) & df.is_nan(previous))
    begins = df.reduce_any(differs, 1) | df.equal(counted(count), 0)
    firsts = Gather(0)(order, _true_positions(begins))
    numbers = Gather(0)(df.cumsum(wide(begins)) - 1, ArgSort()(order))
    if not sorted:
        appearance = ArgSort()(firsts)
        firsts = Gather(0)(firsts, appearance)
        numbers = wide(Gather(0)(ArgSort()(appearance), numbers))
    counts = ScatterAdd(0, sizes_of(firsts)[0])(df.ones_like(numbers), numbers)
    return [Gather(axis).densely(x, firsts), firsts, numbers, counts]


@converts("NonMaxSuppression", settings=[2, 3, 4], sized_by_data=True)
def suppress(
    boxes: Tensor,
    scores: Tensor,
    most: Tensor | None = None,
    overlap: Tensor | None = None,
    least: Tensor | None = None,
    *,
    center_point_box: int,
) -> Tensor:
    """Each round takes the best box left of every image and class, and drops those it hides."""
    sizes, first, second = sizes_of(scores), boxes[..., :2], boxes[..., 2:]
    if center_point_box:
        first, second = first - second / 2, first + second / 2
    lows, highs = df.minimum(first, second), df.maximum(first, second)
    threshold, numbers = 0 if overlap is None else Reshape(())(overlap), counted(sizes[2])

    def take_best(turn: Tensor, left: Tensor, turns: Tensor) -> list[Tensor]:
        ranked = select(left, df.maximum(scores, scores.dtype.min), -math.inf)
        best = df.argmax(ranked, 2)[..., None]
        low, high = Gather(1, 1)(lows, best), Gather(1, 1)(highs, best)
        sides = df.minimum(high, highs[:, None]) - df.maximum(low, lows[:, None])
        shared = df.reduce_prod(each.relu(sides), -1)
        areas = df.reduce_prod(high - low, -1) + df.reduce_prod(highs - lows, -1)[:, None]
        is_best = df.equal(numbers, best)
        is_hidden = df.div_no_nan(shared, areas - shared) > threshold
        return [turn + 1, left & ~is_best & ~is_hidden, select(left & is_best, turn, turns)]

    left = df.ones(sizes, df.bool) if least is None else scores > Reshape(())(least)
    _, _, turns = df.while_loop(
        lambda turn, left, turns: df.reduce_any(left),
        take_best,
        [as_position(0), left, df.fill(sizes, as_position(-1))],
        maximum_iterations=0 if most is None else smaller(entry(most), sizes[2]),
    )
    offsets = _true_positions(_flat(turns >= 0))
    keys = offsets - _coordinates(offsets, sizes)[2] + Gather(0)(_flat(turns), offsets)
    return df.stack(_coordinates(Gather(0)(offsets, ArgSort()(keys)), sizes), 1)
