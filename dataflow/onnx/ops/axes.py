"""Axes that may be known only when the model runs.

How many there are is always known, and so is every rank. An operator moves such axes to the end,
by a transposition that is settled with the plan, and works on them there.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import dataflow as df
from dataflow.core.shapes import Size, normal_axis
from dataflow.core.tensor import Tensor
from dataflow.errors import BadValueError
from dataflow.onnx.known import entries
from dataflow.ops.indexing.positions import as_position
from dataflow.primitives.axes import AxesLast, HasAxes, are_known, normal_axes

# An attribute, an input, or neither.
Listed = Tensor | Sequence[int] | None


def listed(*given: Listed, length: int | None = None) -> tuple[Size, ...] | None:
    """The numbers in whichever is given: most lists were attributes before they were inputs."""
    found = next((x for x in given if x is not None), None)
    if found is None:
        return None
    return entries(found, length) if isinstance(found, Tensor) else tuple(found)


def choose(condition: Any, a: Size, b: Size) -> Size:
    """One of two sizes, by a bool or a tensor."""
    if not isinstance(condition, Tensor):
        return a if condition else b
    return df.where_v2(condition, as_position(a), as_position(b))


def same(a: Size, b: Size) -> Any:
    return a == b if are_known((a, b)) else df.equal(as_position(a), as_position(b))


def moveaxis(x: Tensor, source: int, target: int) -> Tensor:
    if source == target:
        return x
    order = list(range(rank := x._type.rank))
    order.insert(normal_axis(target, rank), order.pop(normal_axis(source, rank)))
    return df.transpose(x, order)


def along(x: Tensor, axis: Size, apply: Callable[[Tensor, int], Tensor]) -> Tensor:
    """Apply a function that keeps the rank, and needs to know its axis."""
    if not isinstance(axis, Tensor):
        return apply(x, normal_axis(axis, x._type.rank))
    return AxesLast((axis,), back=True)(apply(AxesLast((axis,))(x), x._type.rank - 1))


def for_each_axis(
    x: Tensor, axes: Sequence[Size], *columns: tuple[Sequence[Size], Size]
) -> tuple[Tensor, list[list[Size]]]:
    """Spread lists that have an entry for each of `axes` over all the axes of `x`.

    Each list comes with its value for the other axes. `x` comes back with a check of the axes.
    """
    rank, spread = x._type.rank, []
    normal = normal_axes(axes, rank) if are_known(axes) else [axis % rank for axis in axes]
    for values, default in columns:
        if len(values) != len(axes):
            raise BadValueError(f"There are {len(values)} values for {len(axes)} axes.")
        full = [default] * rank
        for axis, value in zip(normal, values, strict=True):
            full = [choose(same(axis, at), value, old) for at, old in enumerate(full)]
        spread.append(full)
    return x if are_known(axes) else HasAxes(axes=tuple(axes))(x), spread
