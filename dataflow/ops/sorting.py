"""Ops that order and search. NaN counts as larger than any number, and ties keep their order."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from dataflow import dtypes
from dataflow.core import shapes
from dataflow.core.tensor import Tensor
from dataflow.errors import BadValueError
from dataflow.ops.composite import composite
from dataflow.ops.control import checked
from dataflow.ops.creation import convert_to_tensor, convert_together
from dataflow.ops.indexing.positions import as_indices, swapped, wide
from dataflow.ops.sizes import as_int, as_size, positions_fit
from dataflow.primitives import elementwise as each
from dataflow.primitives.base import require_kinds
from dataflow.primitives.boundary import CheckRange
from dataflow.primitives.elementwise import Cast
from dataflow.primitives.indexing import Gather
from dataflow.primitives.movement import sizes_of
from dataflow.primitives.reduction import Reduce
from dataflow.primitives.shaping import ExpandDims, Identity, Squeeze
from dataflow.primitives.sorting import ArgSort, Search


class TopKV2(NamedTuple):
    """What `top_k` gives."""

    values: Any
    indices: Any


def _ordered(values: Any, axis: Any, direction: str) -> tuple[Tensor, Tensor, int]:
    """The values with `axis` last, their order along it, and the axis as a number."""
    if direction not in ("ASCENDING", "DESCENDING"):
        raise BadValueError(f"The direction is 'ASCENDING' or 'DESCENDING', not {direction!r}.")
    x = convert_to_tensor(values)
    along = shapes.normal_axis(as_int(axis), x._type.rank)
    rows = swapped(x, along, -1)
    return rows, ArgSort(descending=direction == "DESCENDING")(rows), along


def _in_order(rows: Tensor, order: Tensor) -> Tensor:
    last = rows._type.rank - 1
    return Gather(last, batch=last).densely(rows, order)


def _as_positions(positions: Tensor, dtype: Any) -> Tensor:
    result = Cast(dtypes.as_dtype(dtype))(positions)
    require_kinds("i", result._type)
    return result


@composite("sort")
def sort(
    values: Any, axis: Any = -1, direction: str = "ASCENDING", name: str | None = None
) -> Tensor:
    """Sort along `axis`, "ASCENDING" or "DESCENDING". NaN counts as larger than any number."""
    rows, order, along = _ordered(values, axis, direction)
    return swapped(_in_order(rows, order), along, -1)


@composite("argsort")
def argsort(
    values: Any,
    axis: Any = -1,
    direction: str = "ASCENDING",
    stable: bool = False,
    name: str | None = None,
) -> Tensor:
    """The int32 positions that `sort` takes its elements from. It is always stable."""
    _, order, along = _ordered(values, axis, direction)
    return swapped(order, along, -1)


@composite("TopKV2")
def top_k(
    input: Any,
    k: Any = 1,
    sorted: bool = True,
    index_type: Any = dtypes.int32,
    name: str | None = None,
) -> TopKV2:
    """The `values` and `indices` of the `k` largest elements along the last axis.

    They always come largest first, and among equals the earliest first.
    """
    rows = convert_to_tensor(input)
    order = ArgSort(descending=True, keep=as_size(k))(rows)
    with rows.graph.control_dependencies(positions_fit(rows, -1, dtypes.as_dtype(index_type))):
        positions = _as_positions(order, index_type)
    return TopKV2(_in_order(rows, order), positions)


@composite("in_top_k")
def in_top_k(predictions: Any, targets: Any, k: Any, name: str | None = None) -> Tensor:
    """For each row of `predictions`, whether fewer than `k` classes score above its target.

    It is false for a row that is not all finite. A target out of range is an error.
    """
    scores = Identity((None, None))(convert_to_tensor(predictions))
    require_kinds("f", scores._type)
    labels = checked(
        Identity((None,))(as_indices(targets)), CheckRange("Target", sizes_of(scores)[1])
    )
    own = Gather(1, 1)(scores, ExpandDims(1)(labels))
    above = Reduce(each.add, (1,))(Cast(dtypes.int32)(scores > own))
    is_finite = Reduce(each.logical_and, (1,))(each.absolute(scores) < np.inf)
    return Squeeze((1,))(is_finite & (wide(above) < as_size(k)))


@composite("searchsorted")
def searchsorted(
    sorted_sequence: Any,
    values: Any,
    side: str = "left",
    out_type: Any = dtypes.int32,
    name: str | None = None,
) -> Tensor:
    """Where each value would go in its row of `sorted_sequence`, to keep that row sorted.

    It goes to the "left" or the "right" of its equals. The two share all axes but the last.
    """
    if side not in ("left", "right"):
        raise BadValueError(f"The side is 'left' or 'right', not {side!r}.")
    found = Search(inclusive=side == "right")(*convert_together(sorted_sequence, values))
    return _as_positions(found, out_type)
