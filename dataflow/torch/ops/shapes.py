"""Operators that reshape, reorder, cut and join. A view is a value like any other."""

from __future__ import annotations

import re
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

from dataflow import dtypes
from dataflow.core import shapes
from dataflow.core.shapes import Size
from dataflow.core.tensor import Tensor
from dataflow.ops import arrays
from dataflow.ops.indexing import gathers
from dataflow.ops.sizes import larger
from dataflow.primitives.elementwise import select
from dataflow.primitives.movement import (
    WHOLE,
    Broadcast,
    Concat,
    Pad,
    Reshape,
    Slice,
    Span,
    Transpose,
    sizes_of,
    spans_along,
)
from dataflow.primitives.shaping import BroadcastLike, ExpandDims
from dataflow.torch.ops.elementwise import is_number
from dataflow.torch.registry import Call, converts
from dataflow.torch.symbols import surely_equal


def axis_of(x: Tensor, dim: int) -> int:
    """A scalar has the axes 0 and -1, as if it were a vector."""
    return shapes.normal_axis(dim, max(x._type.rank, 1))


def at_least_vector(x: Tensor) -> Tensor:
    return x if x._type.rank else ExpandDims(0)(x)


def same_shape(a: Sequence[Any], b: Sequence[Any]) -> bool:
    """Whether two of PyTorch's shapes are the same in every run."""
    return len(a) == len(b) and all(map(surely_equal, a, b))


def reshaped(x: Tensor, sizes: Sequence[Size]) -> Tensor:
    return x if tuple(sizes) == x._type.shape else Reshape(tuple(sizes))(x)


def flattened(x: Tensor) -> Tensor:
    if x._type.rank == 1:
        return x
    return Reshape((x._type.size if x._type.is_fixed else 0 if 0 in x._type.shape else -1,))(x)


def expanded(x: Tensor, sizes: Sequence[Size]) -> Tensor:
    return x if tuple(sizes) == x._type.shape else Broadcast(tuple(sizes))(x)


def permuted(x: Tensor, order: Sequence[int]) -> Tensor:
    """Two transposes become one, since PyTorch's backward pass holds many that cancel."""
    if isinstance(earlier := x.op._primitive, Transpose):
        (x,), order = x.op.inputs, [earlier.permutation[axis] for axis in order]
    return x if list(order) == sorted(order) else Transpose(tuple(order))(x)


def moved(x: Tensor, source: int, target: int) -> Tensor:
    order = list(range(x._type.rank))
    axis = order.pop(source)
    order.insert(target % x._type.rank, axis)
    return permuted(x, order)


def part(x: Tensor, axis: int, start: Size, stop: Size) -> Tensor:
    return Slice(spans_along(x._type.rank, axis % x._type.rank, start, stop))(x)


def and_copies(*names: str) -> list[str]:
    """Each view operator, and the form of it that gives a tensor of its own."""
    return [*names, *(re.sub(r"\w+", r"\g<0>_copy", name, count=1) for name in names)]


@converts(
    *and_copies("alias", "detach", "lift_fresh"),
    *("clone", "lift", "_lazy_clone", "prims::clone", "prims::view_of", "prims::device_put"),
    "prims::copy_strided",
    is_linear=True,
)
def same(call: Call, x: Tensor, *layout: Any) -> Tensor:
    return x


@converts(
    *and_copies("view.default", "_reshape_alias"),
    *("_unsafe_view", "prims::reshape", "prims::collapse", "prims::collapse_view"),
    "prims::split_dim",
    is_linear=True,
)
def view(call: Call, x: Tensor, *sizes: Any) -> Tensor:
    return x if same_shape(call.example(0).shape, call.result.shape) else Reshape(call.shape())(x)


@converts(*and_copies("unsqueeze"), is_linear=True)
def unsqueeze(call: Call, x: Tensor, dim: int) -> Tensor:
    return ExpandDims(dim)(x)


@converts(*and_copies("squeeze"), "prims::squeeze", is_linear=True)
def squeeze(call: Call, x: Tensor, dims: Any = None) -> Tensor:
    return view(call, x)


@converts(*and_copies("expand"), is_linear=True)
def expand(call: Call, x: Tensor, sizes: Any, *, implicit: bool = False) -> Tensor:
    return x if same_shape(call.example(0).shape, call.result.shape) else Broadcast(call.shape())(x)


@converts("prims::broadcast_in_dim", is_linear=True)
def broadcast_in_dim(call: Call, x: Tensor, sizes: Any, axes: Sequence[int]) -> Tensor:
    for axis in range(min(axes, default=len(sizes)), len(sizes)):
        if axis not in axes:
            x = ExpandDims(axis - axes[0])(x)
    return expanded(x, call.shape())


@converts(*and_copies("permute"), "prims::transpose", is_linear=True)
def permute(call: Call, x: Tensor, dims: Sequence[int]) -> Tensor:
    return permuted(x, [axis_of(x, dim) for dim in dims])


@converts(*and_copies("transpose.int", "t"), is_linear=True)
def transpose(call: Call, x: Tensor, first: int = 0, second: int = -1) -> Tensor:
    if x._type.rank < 2:
        return x
    order = list(range(x._type.rank))
    order[first], order[second] = order[second], order[first]
    return permuted(x, order)


@converts(
    *and_copies("split.Tensor", "split_with_sizes"),
    *("unsafe_split.Tensor", "unsafe_split_with_sizes"),
    is_linear=True,
)
def split(call: Call, x: Tensor, sizes: Any, dim: int) -> list[Tensor]:
    lengths = (call.shared.symbols(piece.shape[dim]) for piece in call.result)
    return [part(x, dim, *ends) for ends in pairwise(accumulate(lengths, initial=0))]


@converts("cat", "prims::cat", is_linear=True)
def cat(call: Call, tensors: Sequence[Tensor], dim: int) -> Tensor:
    # An empty vector joins tensors of any rank.
    rank = call.result.dim()
    parts = [call.operand(x, call.dtype) for x in tensors if x._type.rank == rank]
    return parts[0] if len(parts) == 1 else Concat(dim % rank)(*parts)


@converts("stack", is_linear=True)
def stack(call: Call, tensors: Sequence[Tensor], dim: int) -> Tensor:
    return cat(call, list(map(ExpandDims(dim), tensors)), dim)


@converts("repeat", is_linear=True)
def repeat(call: Call, x: Tensor, times: Sequence[Size]) -> Tensor:
    sizes = (*[1] * (len(times) - x._type.rank), *sizes_of(x))
    # Only an axis that is both long and repeated becomes two.
    pairs = [
        [pair for pair in ((1, count), (size, size)) if not is_number(pair[1], 1)] or [(1, 1)]
        for count, size in zip(times, sizes, strict=True)
    ]
    before, after = ([pair[side] for axis in pairs for pair in axis] for side in (0, 1))
    return reshaped(expanded(reshaped(x, before), after), call.shape())


@converts("flip", "prims::rev", is_linear=True)
def flip(call: Call, x: Tensor, dims: Sequence[int]) -> Tensor:
    return arrays.reverse(x, list(dims)) if x._type.rank and dims else x


@converts("roll", is_linear=True)
def roll(call: Call, x: Tensor, shifts: Sequence[Size], dims: Sequence[int]) -> Tensor:
    if dims:
        return gathers.roll(x, list(shifts), list(dims))
    return Reshape(call.shape())(gathers.roll(flattened(x), list(shifts), 0))


@converts("constant_pad_nd")
def constant_pad(call: Call, x: Tensor, amounts: Sequence[Size], value: Any) -> Tensor:
    """The amounts come in pairs from the last axis. One that is negative cuts."""
    pairs = list(zip(amounts[::2], amounts[1::2], strict=True))
    pairs = [(0, 0)] * (x._type.rank - len(pairs)) + pairs[::-1]
    cuts, places = [], []
    for (low, high), old, new in zip(pairs, sizes_of(x), call.shape(), strict=True):
        is_kept = is_number(low, 0) and is_number(high, 0)
        cuts.append(WHOLE if is_kept else _inside(old, -low, -high))
        places.append(WHOLE if is_kept else _inside(new, low, high))
    if all(isinstance(amount, int) and amount >= 0 for amount in amounts):
        kept = x
    else:
        kept = Slice(tuple(cuts))(x)
    place = Pad(tuple(places), call.shape())
    if is_number(value, 0):
        return place(kept)
    inside = place(BroadcastLike()(call.operand(True, dtypes.bool), kept))
    return select(inside, place(kept), call.operand(value, x.dtype))


def _inside(size: Size, before: Size, after: Size) -> Span:
    """What is left of an axis without so much at each end. A negative amount takes nothing."""
    return larger(before, 0), larger(size - larger(after, 0), 0), 1
