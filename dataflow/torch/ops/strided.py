"""Views that overlap or run across axes, and the operators that write through them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from dataflow import dtypes
from dataflow.core.graph import get_default_graph
from dataflow.core.shapes import Size
from dataflow.core.tensor import Tensor
from dataflow.errors import UnimplementedError
from dataflow.linalg.matrices import diag_part, set_diag
from dataflow.ops.control import checked
from dataflow.ops.creation import zeros
from dataflow.ops.sizes import larger
from dataflow.primitives.boundary import CheckRange
from dataflow.primitives.indexing import Gather, Scatter, ScatterAdd
from dataflow.primitives.movement import sizes_of
from dataflow.primitives.sources import Iota
from dataflow.torch.ops.creation import filled
from dataflow.torch.ops.shapes import (
    and_copies,
    at_least_vector,
    axis_of,
    flattened,
    moved,
    part,
    permuted,
    reshaped,
)
from dataflow.torch.registry import Call, converts
from dataflow.torch.symbols import fixed, surely_equal


def lattice(sizes: Sequence[Size], steps: Sequence[Size], start: Size = 0) -> Tensor:
    """The position of each element of a view."""
    return get_default_graph()._add(Iota(dtypes.int64, tuple(sizes), tuple(steps), start))


def inverse_of(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def _memory_order(example: torch.Tensor) -> list[int] | None:
    """Its axes from the outermost in memory, if its elements leave no gap and do not overlap."""
    left = [axis for axis, size in enumerate(example.shape) if fixed(size) != 1]
    order, stride = [axis for axis in range(example.dim()) if axis not in left], 1
    while left and fixed(example.numel()) != 0:
        axis = next((x for x in left if surely_equal(example.stride(x), stride)), None)
        if axis is None:
            return None
        left.remove(axis)
        order.insert(0, axis)
        stride = stride * example.shape[axis]
    return left + order


@converts(*and_copies("as_strided"), "prims::as_strided")
def as_strided(call: Call, x: Tensor, sizes: Any, steps: Any, offset: Size) -> Tensor:
    """Its operand is all the memory that it may read. Tracing gives it a view's whole base."""
    example = call.example(0)
    if (order := _memory_order(example)) is None:
        raise UnimplementedError("Its operand has gaps in memory. Call .contiguous() first.")
    start = 0 if offset is None else offset - call.shared.symbols(example.storage_offset())
    memory, positions = flattened(permuted(x, order)), lattice(sizes, steps, start)
    (length,) = sizes_of(memory)
    if not all(isinstance(number, int) for number in (*sizes, *steps, start, length)):
        positions = checked(positions, CheckRange("The view's position", length))
    elif all(sizes) and not (start >= 0 and _end_of(sizes, steps, start) <= length):
        raise UnimplementedError("The view reaches outside its operand.")
    return Gather(0)(memory, positions)


def _end_of(sizes: Sequence[Size], steps: Sequence[Size], start: Size) -> Size:
    """The position after a view's last."""
    return start + 1 + sum((size - 1) * step for size, step in zip(sizes, steps, strict=True))


@converts("as_strided_scatter", "prims::as_strided_scatter")
def as_strided_scatter(
    call: Call, x: Tensor, source: Tensor, sizes: Any, steps: Any, offset: Size
) -> Tensor:
    """The result lies in memory as `x` does. What is written around it is lost."""
    *own_steps, own_start = map(
        call.shared.symbols, (*call.result.stride(), call.result.storage_offset())
    )
    own = lattice(call.shape(), own_steps, own_start)
    length = larger(_end_of(call.shape(), own_steps, own_start), 0)
    memory = Scatter()(zeros([length], call.dtype), x, own)
    written = lattice(sizes, steps, own_start if offset is None else offset)
    return Gather(0)(Scatter()(memory, call.operand(source, call.dtype), written), own)


@converts(*and_copies("unfold"), is_linear=True)
def unfold(call: Call, x: Tensor, dim: int, size: Size, step: Size) -> Tensor:
    if not x._type.rank:
        return part(at_least_vector(x), 0, 0, size)
    axis = axis_of(x, dim)
    return moved(Gather(axis)(x, lattice((call.shape()[axis], size), (step, 1))), axis + 1, -1)


@converts("unfold_backward", is_linear=True)
def unfold_backward(
    call: Call, grad: Tensor, sizes: Any, dim: int, size: Size, step: Size
) -> Tensor:
    if not sizes:
        return reshaped(grad, ()) if size else filled(call, 0)
    axis = dim % len(sizes)
    positions = lattice((sizes_of(grad)[axis], size), (step, 1))
    return ScatterAdd(axis, sizes[axis])(moved(call.operand(grad), -1, axis + 1), positions)


def _with_last(x: Tensor, *dims: int) -> list[int]:
    axes = [axis_of(x, dim) for dim in dims]
    return [axis for axis in range(x._type.rank) if axis not in axes] + axes


@converts(*and_copies("diagonal"), is_linear=True)
def diagonal(call: Call, x: Tensor, offset: int, first: int, second: int) -> Tensor:
    return diag_part(permuted(x, _with_last(x, first, second)), k=offset)


@converts("diagonal_scatter", is_linear=True)
def diagonal_scatter(
    call: Call, x: Tensor, source: Tensor, offset: int, first: int, second: int
) -> Tensor:
    order, values = _with_last(x, first, second), call.operand(source, call.dtype)
    return permuted(set_diag(permuted(x, order), values, k=offset), inverse_of(order))
