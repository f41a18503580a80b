"""Operators that read and write by index. A negative index counts from the end."""

from __future__ import annotations

from typing import Literal

import numpy as np

import dataflow as df
from dataflow.core.shapes import Size, normal_axis
from dataflow.core.tensor import Tensor
from dataflow.errors import BadValueError
from dataflow.onnx.known import value_of
from dataflow.onnx.registry import converts
from dataflow.ops.control import checked
from dataflow.ops.indexing.positions import (
    as_position,
    coordinates_in,
    counted,
    merged,
    swapped,
    wide,
)
from dataflow.ops.precision import as_type
from dataflow.primitives import elementwise as each
from dataflow.primitives.bounds import CheckWithin
from dataflow.primitives.elementwise import Function, select
from dataflow.primitives.indexing import Gather, Scatter
from dataflow.primitives.movement import Reshape, SizeOf, Slice, sizes_of, spans_along
from dataflow.primitives.shaping import SameShape, Squeeze

Reduction = Literal["none", "add", "mul", "max", "min", "mean"]
_COMBINED: dict[str, Function | None] = {
    "none": None,
    "add": each.add,
    "mul": each.multiply,
    "max": each.maximum,
    "min": each.minimum,
}


def positions_in(indices: Tensor, size: Size) -> Tensor:
    """Checked, and counted from the start."""
    known = value_of(indices)
    if known is not None and isinstance(size, int) and np.all((-size <= known) & (known < size)):
        return df.constant(np.where(known < 0, known + size, known), df.int64)
    positions = wide(checked(indices, CheckWithin("Index", -size, size)))
    return select(positions < 0, positions + size, positions)


@converts("Gather")
def gather(x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    rank, known = x._type.rank, value_of(indices)
    axis = normal_axis(axis, rank)
    if known is not None and not known.ndim:
        start = int(known)
        return Squeeze((axis,))(Slice(spans_along(rank, axis, start, start + 1 or None))(x))
    return Gather(axis)(x, positions_in(indices, sizes_of(x)[axis]))


@converts("GatherElements")
def gather_elements(x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    axis, last = _axis_of_elements(x, indices, axis), x._type.rank - 1
    # The indices may be shorter than the data along the other axes too.
    ends = [None if at == axis else size for at, size in enumerate(sizes_of(indices))]
    rows = swapped(Slice(tuple((0, end, 1) for end in ends), clamps=False)(x), axis, last)
    positions = swapped(positions_in(indices, sizes_of(x)[axis]), axis, last)
    return swapped(Gather(last, last).densely(rows, positions), axis, last)


def _axis_of_elements(x: Tensor, indices: Tensor, axis: int) -> int:
    if indices._type.rank != x._type.rank:
        raise BadValueError("The data and the indices must have one rank.")
    return normal_axis(axis, x._type.rank)


def _coordinates(indices: Tensor, sizes: tuple[Size, ...]) -> Tensor:
    depth = indices._type.shape[-1] if indices._type.rank else None
    if not depth or depth > len(sizes):
        return indices
    return select(indices < 0, indices + df.stack(list(map(as_position, sizes[:depth]))), indices)


@converts("GatherND")
def gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    coordinates = _coordinates(wide(indices), sizes_of(x)[batch_dims:])
    return df.gather_nd(x, coordinates, batch_dims=batch_dims)


def _scattered(table: Tensor, updates: Tensor, offsets: Tensor, reduction: str) -> Tensor:
    if reduction == "mean":
        working = df.float64 if table.dtype.is_floating else df.int64
        working = df.uint64 if table.dtype.is_unsigned else working
        old, new = as_type(table, working), as_type(updates, working)
        total = Scatter(each.add)(old, new, offsets)
        count = Scatter(each.add)(df.ones_like(old), df.ones_like(new), offsets)
        divide = each.divide if working.is_floating else each.floor_divide
        return as_type(divide(total, count), table.dtype)
    if table.dtype.is_bool and reduction != "none":
        combine = each.maximum if reduction in ("add", "max") else each.minimum
        return Scatter(combine)(df.cast(table, df.uint8), df.cast(updates, df.uint8), offsets) > 0
    return Scatter(_COMBINED[reduction])(table, updates, offsets)


@converts("ScatterND")
def scatter_nd(
    x: Tensor, indices: Tensor, updates: Tensor, *, reduction: Reduction = "none"
) -> Tensor:
    sizes = sizes_of(x)
    offsets, depth = coordinates_in(_coordinates(wide(indices), sizes), sizes)
    return Reshape(sizes)(_scattered(merged(x, 0, depth), updates, offsets, reduction))


@converts("ScatterElements", "Scatter")
def scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, *, axis: int, reduction: Reduction = "none"
) -> Tensor:
    axis, sizes, counts = _axis_of_elements(x, indices, axis), sizes_of(x), sizes_of(indices)
    offsets = as_position(0)
    for at, (size, count) in enumerate(zip(sizes, counts, strict=True)):
        if at == axis:
            offsets = offsets * size + positions_in(indices, size)
        else:
            inside = Slice(((0, count, 1),), clamps=False)(counted(size))
            offsets = offsets * size + Reshape((count, *[1] * (len(sizes) - 1 - at)))(inside)
    flat = Reshape((SizeOf()(x),))(x)
    return Reshape(sizes)(_scattered(flat, SameShape()(updates, indices), offsets, reduction))


@converts("TensorScatter")
def write_to_cache(
    cache: Tensor,
    update: Tensor,
    starts: Tensor | None = None,
    *,
    axis: int,
    mode: Literal["linear", "circular"],
) -> Tensor:
    sizes = sizes_of(cache)
    axis = normal_axis(axis, len(sizes))
    if not axis:
        raise BadValueError("The sequence cannot lie along axis 0, which is the batch.")
    room, length = sizes[axis], sizes_of(update)[axis]
    starts = df.zeros([sizes[0]], df.int64) if starts is None else starts
    if mode == "linear":
        starts = checked(starts, CheckWithin("Write index", 0, room - length + 1))
    # Each place in the cache looks up the step of the update that lands on it, if any does.
    steps = each.floor_modulo(counted(room) - starts[:, None], as_position(room))
    spread = (sizes[0], *(room if at == axis else 1 for at in range(1, len(sizes))))
    return select(Reshape(spread)(steps < length), Gather(axis, 1)(update, steps), cache)


@converts("ReverseSequence")
def reverse_sequence(x: Tensor, lengths: Tensor, *, batch_axis: int, time_axis: int) -> Tensor:
    return df.reverse_sequence(x, lengths, time_axis, batch_axis)
