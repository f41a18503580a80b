"""What the ops that work by index share: positions as tensors, and axes moved or merged."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from dataflow import dtypes
from dataflow.core.graph import get_default_graph
from dataflow.core.shapes import Size
from dataflow.core.tensor import Tensor
from dataflow.errors import BadValueError
from dataflow.ops.control import checked
from dataflow.ops.creation import convert_to_tensor
from dataflow.primitives.base import require_kinds
from dataflow.primitives.bounds import CheckCoordinates
from dataflow.primitives.elementwise import Cast
from dataflow.primitives.movement import Broadcast, Reshape, Slice, Transpose, sizes_of, spans_along
from dataflow.primitives.shaping import Squeeze
from dataflow.primitives.sources import Iota

wide = Cast(dtypes.int64)


def as_indices(value: Any) -> Tensor:
    """A tensor of integers. An empty list, which has no type of its own, is one too."""
    indices = convert_to_tensor(value)
    if isinstance(value, list | tuple) and 0 in (indices._type.shape or ()):
        return convert_to_tensor(np.empty(indices._type.shape, np.int32))
    require_kinds("iu", indices._type)
    return indices


def as_position(size: Size) -> Tensor:
    """A size, as an int64 scalar tensor."""
    return convert_to_tensor(size, dtypes.int64)


def counted(length: Size, start: Size = 0, step: Size = 1) -> Tensor:
    """`length` int64 positions. Of the three, only `length` is ever worked out while planning."""
    if isinstance(start, Tensor) or isinstance(step, Tensor):
        return counted(length) * step + start
    return get_default_graph()._add(Iota(dtypes.int64, (length,), (step,), start))


def swapped(x: Tensor, first: int, second: int) -> Tensor:
    order = list(range(x._type.rank))
    order[first], order[second] = order[second], order[first]
    return x if order == sorted(order) else Transpose(tuple(order))(x)


def merged(x: Tensor, start: int, stop: int) -> Tensor:
    """`x` with the axes from `start` up to `stop` made into one."""
    if stop == start + 1:
        return x
    sizes = sizes_of(x)
    return Reshape((*sizes[:start], math.prod(sizes[start:stop]), *sizes[stop:]))(x)


def coordinates_in(indices: Tensor, sizes: Sequence[Size]) -> tuple[Tensor, int]:
    """For rows of coordinates along the first few of `sizes`: their checked offsets among those
    axes when merged, and how many axes that is."""
    rank = indices._type.rank
    depth = indices._type.shape[-1] if rank else None
    if depth is None or depth > len(sizes):
        raise BadValueError(
            f"The last axis of the indices holds coordinates: its size must be known while "
            f"building, and at most {len(sizes)}. They are {indices._type}."
        )
    if not depth:
        return Broadcast(sizes_of(indices)[:-1])(as_position(0)), 0
    rows = wide(checked(indices, CheckCoordinates(tuple(sizes[:depth]))))
    offsets, *rest = (Slice(spans_along(rank, rank - 1, k, k + 1))(rows) for k in range(depth))
    for size, coordinate in zip(sizes[1:], rest, strict=False):
        offsets = offsets * size + coordinate
    return Squeeze((-1,))(offsets), depth
