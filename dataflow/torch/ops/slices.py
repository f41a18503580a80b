"""Slices and single positions along an axis: read, written into a copy, or put among zeros.

A start that follows from sizes is part of the plan. Any other is data for a lookup, so that each
new position in a cache reuses the plan and its kernels.
"""

from __future__ import annotations

from typing import Any

from dataflow import dtypes
from dataflow.core import shapes
from dataflow.core.shapes import Size
from dataflow.core.tensor import Tensor
from dataflow.ops.control import checked
from dataflow.ops.indexing.positions import counted
from dataflow.primitives import elementwise as each
from dataflow.primitives.bounds import CheckWithin
from dataflow.primitives.elementwise import select
from dataflow.primitives.indexing import Gather, Scatter, ScatterAdd
from dataflow.primitives.movement import WHOLE, Concat, Pad, Slice, Span, sizes_of
from dataflow.primitives.shaping import BroadcastLike, ExpandDims, Squeeze
from dataflow.torch.ops.elementwise import is_number
from dataflow.torch.ops.shapes import and_copies, expanded, part
from dataflow.torch.registry import Call, converts
from dataflow.torch.symbols import surely_equal

# PyTorch spells "to the end" as a number this large.
_END = 2**62


def _spans(rank: int, dim: int, start: Size, end: Size, step: int = 1) -> tuple[Span, ...]:
    is_open = isinstance(end, int) and end >= _END
    span = None if is_number(start, 0) else start, None if is_open else end, step
    return shapes.replaced([WHOLE] * rank, dim % rank, span)


def _is_data(call: Call, position: int, start: Size) -> bool:
    """Whether `start`, which is the argument at that position, is data."""
    return isinstance(start, Tensor) and call.shared.symbols.is_data(call.example(position))


def _positions(size: Size, length: Size, start: Size, step: Size) -> Tensor:
    if start is None:
        return counted(length, 0, step)
    if not isinstance(start, Tensor):
        start = counted(1, start)
    return counted(length, each.relu(select(start < 0, start + size, start)), step)


def _position(size: Size, index: Tensor) -> Tensor:
    return checked(index, CheckWithin("Index", -size, size)) % size


@converts(*and_copies("slice.Tensor"), is_linear=True)
def slice_(call: Call, x: Tensor, dim: int, start: Size, end: Size, step: Size) -> Tensor:
    if surely_equal(call.example(0).shape[dim], call.result.shape[dim]):
        return x
    spans = _spans(x._type.rank, dim, start, end, step)
    if not (isinstance(step, Tensor) or _is_data(call, 2, start)):
        return Slice(spans)(x)
    if (length := call.shared.symbols.find(call.result.shape[dim])) is None:
        return x[tuple(slice(*span) for span in spans)]
    return Gather(dim % x._type.rank)(x, _positions(sizes_of(x)[dim], length, start, step))


@converts("slice_backward", is_linear=True)
def slice_backward(
    call: Call, grad: Tensor, sizes: Any, dim: int, start: Size, end: Size, step: Size
) -> Tensor:
    if surely_equal(call.example(0).shape[dim], call.result.shape[dim]):
        return grad
    if isinstance(step, Tensor) or _is_data(call, 3, start):
        rows = _positions(sizes[dim], sizes_of(grad)[dim], start, step)
        return ScatterAdd(dim % len(sizes), sizes[dim])(call.operand(grad), rows)
    return Pad(_spans(len(sizes), dim, start, end, step), call.shape())(grad)


@converts("slice_scatter", is_linear=True)
def slice_scatter(
    call: Call, x: Tensor, source: Tensor, dim: int, start: Size, end: Size, step: Size
) -> Tensor:
    axis, values = dim % x._type.rank, call.operand(source, call.dtype)
    if surely_equal(call.example(1).shape[axis], call.result.shape[axis]):
        return values
    if isinstance(step, Tensor) or _is_data(call, 3, start):
        rows = _positions(call.shape()[axis], sizes_of(values)[axis], start, step)
        return Scatter(axis=axis)(x, values, rows)
    if step == 1:
        return _spliced(x, axis, 0 if start is None else start, values)
    place = Pad(_spans(x._type.rank, axis, start, end, step), call.shape())
    inside = place(BroadcastLike()(call.operand(True, dtypes.bool), values))
    return select(inside, place(values), x)


def _spliced(x: Tensor, axis: int, start: Size, values: Tensor) -> Tensor:
    before = part(x, axis, 0, start)
    after = part(x, axis, sizes_of(before)[axis] + sizes_of(values)[axis], None)
    return Concat(axis)(before, values, after)


def _one_span(rank: int, dim: int, size: Size, index: Size) -> tuple[Span, ...]:
    if isinstance(index, int):
        return _spans(rank, dim, index, index + 1 or None)
    return _spans(rank, dim, index % size, index % size + 1)


@converts(*and_copies("select.int"), is_linear=True)
def select_(call: Call, x: Tensor, dim: int, index: Size) -> Tensor:
    rank, size = x._type.rank, None if isinstance(index, int) else sizes_of(x)[dim]
    if _is_data(call, 2, index):
        return Gather(dim % rank)(x, _position(size, index))
    return Squeeze((dim,))(Slice(_one_span(rank, dim, size, index))(x))


@converts(*and_copies("unbind.int"), is_linear=True)
def unbind(call: Call, x: Tensor, dim: int) -> list[Tensor]:
    return [select_(call, x, dim, index) for index in range(len(call.result))]


@converts("select_backward", is_linear=True)
def select_backward(call: Call, grad: Tensor, sizes: Any, dim: int, index: Size) -> Tensor:
    if _is_data(call, 3, index):
        add = ScatterAdd(dim % len(sizes), sizes[dim])
        return add(call.operand(grad), _position(sizes[dim], index))
    return Pad(_one_span(len(sizes), dim, sizes[dim], index), call.shape())(ExpandDims(dim)(grad))


@converts("select_scatter", is_linear=True)
def select_scatter(call: Call, x: Tensor, source: Tensor, dim: int, index: Size) -> Tensor:
    axis, sizes = dim % x._type.rank, call.shape()
    row = expanded(call.operand(source, call.dtype), shapes.replaced(sizes, axis))
    if _is_data(call, 3, index):
        return Scatter(axis=axis)(x, row, _position(sizes[axis], index))
    return _spliced(x, axis, index, ExpandDims(axis)(row))
