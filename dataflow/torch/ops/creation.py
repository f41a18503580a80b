"""Operators that make tensors, or copy them into another type."""

from __future__ import annotations

from typing import Any

from dataflow import dtypes
from dataflow.core.tensor import Tensor
from dataflow.linalg import matrices
from dataflow.ops.bits import bitcast
from dataflow.ops.indexing.positions import counted
from dataflow.primitives import elementwise as each
from dataflow.primitives.elementwise import select
from dataflow.primitives.movement import Reshape, sizes_of
from dataflow.primitives.shaping import ExpandDims
from dataflow.torch.ops.elementwise import is_number
from dataflow.torch.ops.shapes import and_copies, expanded, reshaped, same_shape
from dataflow.torch.registry import Call, converts
from dataflow.torch.types import dtype_of


def filled(call: Call, value: Any) -> Tensor:
    return expanded(call.operand(value, call.dtype), call.shape())


# Memory that PyTorch leaves as it finds it is zeros here.
@converts(
    *("zeros", "zeros_like", "new_zeros", "zero", "_efficientzerotensor"),
    *("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"),
    *("prims::empty", "prims::empty_strided", "prims::empty_permuted"),
    is_linear=True,
)
def zeros(call: Call, *unread: Any) -> Tensor:
    return filled(call, 0)


@converts("ones", "ones_like", "new_ones")
def ones(call: Call, *unread: Any) -> Tensor:
    return filled(call, 1)


@converts(
    *("full", "full_like", "new_full", "fill", "scalar_tensor"),
    *("prims::full", "prims::full_like", "prims::fill", "prims::scalar_tensor"),
)
def full(call: Call, *arguments: Any) -> Tensor:
    return filled(call, arguments[-1])


@converts("_to_copy", "prims::convert_element_type")
def to_copy(call: Call, x: Any, dtype: Any = None) -> Tensor:
    is_narrow = call.dtype.is_integer and call.dtype.size < 4
    if is_narrow and isinstance(x, Tensor) and x.dtype.is_floating:
        # It wraps, as -1.0 does to 255, where our own cast would saturate.
        x = call.operand(x, dtypes.int32)
    return call.operand(x, call.dtype)


@converts("copy")
def copy(call: Call, target: Tensor, source: Any, non_blocking: bool = False) -> Tensor:
    value, shape = to_copy(call, source), getattr(call.example(1), "shape", ())
    if same_shape(shape, call.result.shape):
        return value
    if (spare := len(shape) - call.result.dim()) > 0:
        value = Reshape(sizes_of(value)[spare:])(value)
    return expanded(value, call.shape())


@converts(*and_copies("view.dtype"), "prims::view_of_dtype")
def view_as_type(call: Call, x: Tensor, dtype: Any) -> Tensor:
    target = dtypes.uint8 if call.dtype.is_bool else dtype_of(call.result.dtype)
    x = call.operand(x, dtypes.uint8 if x.dtype.is_bool else dtype_of(call.example(0).dtype))
    if target.size > x.dtype.size:
        x = Reshape((*call.shape(), target.size // x.dtype.size))(x)
    return reshaped(bitcast(x, target), call.shape())


@converts("arange")
def arange(call: Call, *numbers: Any) -> Tensor:
    start, step = numbers[0] if len(numbers) > 1 else 0, numbers[2] if len(numbers) > 2 else 1
    start, step = (int(x) if isinstance(x, float) and x.is_integer() else x for x in (start, step))
    (length,) = call.shape()
    if all(isinstance(x, int) or getattr(x, "dtype", None) is dtypes.int64 for x in (start, step)):
        return counted(length, start, step)
    if not call.dtype.is_floating:
        return counted(length, *(call.operand(x, dtypes.int64) for x in (start, step)))
    # As in PyTorch, it is rounded only once. A device that lacks float64 is given a constant.
    start, step = (call.operand(x, dtypes.float64) for x in (start, step))
    return start + call.operand(counted(length), dtypes.float64) * step


@converts("prims::iota")
def iota(call: Call, length: Any, *, start: Any, step: Any) -> Tensor:
    return counted(length, start, step)


@converts("linspace")
def linspace(call: Call, start: Any, end: Any, count: Any) -> Tensor:
    """Each half counts from its own end, so both ends are exact."""
    dtype = call.working if call.dtype.is_floating else dtypes.float64
    first, last = (call.operand(call.operand(x), dtype) for x in (start, end))
    if is_number(count, 1):
        return expanded(first, (1,))
    position, gaps = call.operand(counted(count), dtype), call.operand(count - 1, dtype)
    step = (last - first) / each.maximum(gaps, gaps._like(1))
    return select(position * 2 <= gaps, first + position * step, last - (gaps - position) * step)


@converts("eye")
def eye(call: Call, *sizes: Any) -> Tensor:
    rows, columns = call.shape()
    return matrices.eye(rows, columns, dtype=call.dtype)


def _diagonals(x: Tensor) -> Tensor:
    """Each element's column, less its row."""
    rows, columns = map(counted, sizes_of(x)[-2:])
    return columns - ExpandDims(1)(rows)


@converts("tril", is_linear=True)
def tril(call: Call, x: Tensor, diagonal: Any) -> Tensor:
    return select(_diagonals(x) <= diagonal, x, 0)


@converts("triu", is_linear=True)
def triu(call: Call, x: Tensor, diagonal: Any) -> Tensor:
    return select(_diagonals(x) >= diagonal, x, 0)
