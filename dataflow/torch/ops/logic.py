"""Comparisons, and the operators on truth values and on bits."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from dataflow import dtypes
from dataflow.core.tensor import Tensor
from dataflow.dtypes import DType
from dataflow.ops.bits import invert
from dataflow.ops.creation import zeros_like
from dataflow.ops.precision import widened
from dataflow.primitives import elementwise as each
from dataflow.torch.ops.elementwise import equals, has_sign_bit, is_nan, of_operands
from dataflow.torch.registry import Call, converts
from dataflow.torch.symbols import SYMBOLIC
from dataflow.torch.types import dtype_of

Binary = Callable[[Tensor, Tensor], Tensor]


def promoted(a: Any, b: Any) -> DType:
    """The common type of two of PyTorch's operands. A number, or a 0-d tensor, has less say."""

    def rank(x: Any) -> int:
        return 2 + (x.dim() > 0) if isinstance(x, torch.Tensor) else 1

    def dtype(x: Any) -> torch.dtype:
        if isinstance(x, torch.Tensor):
            return x.dtype
        kind = x.node.pytype if isinstance(x, SYMBOLIC) else type(x)
        numbers = {float: torch.get_default_dtype(), complex: torch.complex64, bool: torch.bool}
        return numbers.get(kind, torch.int64)

    def category(x: Any) -> int:
        return "bifc".index(dtypes.kind_of(dtype_of(dtype(x))).replace("u", "i"))

    weak, strong = sorted((a, b), key=rank)
    if rank(weak) < rank(strong) and category(weak) <= category(strong):
        return dtype_of(dtype(strong))
    return dtype_of(torch.promote_types(dtype(a), dtype(b)))


def _comparison(name: str, compare: Binary, orders: bool = True) -> None:
    @converts(name, f"prims::{name}")
    def convert(call: Call, x: Any, y: Any) -> Tensor:
        dtype = promoted(call.example(0), call.example(1))
        dtype = dtypes.uint8 if dtype.is_bool and orders else dtype
        return compare(call.operand(x, dtype), call.operand(y, dtype))


_comparison("eq", each.equal, orders=False)
_comparison("ne", each.not_equal, orders=False)
_comparison("lt", each.less)
_comparison("le", each.less_equal)
_comparison("gt", lambda x, y: each.less(y, x))
_comparison("ge", lambda x, y: each.less_equal(y, x))


def _connective(name: str, on_truths: Binary, on_bits: Binary) -> None:
    @converts(f"logical_{name}")
    def logical(call: Call, x: Any, y: Any) -> Tensor:
        return on_truths(call.operand(x, dtypes.bool), call.operand(y, dtypes.bool))

    @converts(f"bitwise_{name}", f"prims::bitwise_{name}", f"__{name}__")
    def bitwise(call: Call, x: Any, y: Any) -> Tensor:
        return logical(call, x, y) if call.dtype.is_bool else on_bits(*call.operands(x, y))


_connective("and", each.logical_and, each.bitwise_and)
_connective("or", each.logical_or, each.bitwise_or)
_connective("xor", each.not_equal, each.bitwise_xor)
of_operands(each.shift_left, "bitwise_left_shift", "__lshift__", "prims::shift_left")
of_operands(each.shift_right, "bitwise_right_shift", "__rshift__", "prims::shift_right_arithmetic")


@converts("logical_not")
def logical_not(call: Call, x: Tensor) -> Tensor:
    return each.logical_not(call.operand(x, dtypes.bool))


@converts("bitwise_not", "prims::bitwise_not")
def bitwise_not(call: Call, x: Tensor) -> Tensor:
    return each.logical_not(x) if x.dtype.is_bool else invert(x)


@converts("isnan")
def isnan(call: Call, x: Tensor) -> Tensor:
    return is_nan(x)


@converts("isinf")
def isinf(call: Call, x: Tensor) -> Tensor:
    return equals(abs(x), math.inf) if x.dtype.is_floating else zeros_like(x, dtypes.bool)


@converts("prims::isfinite")
def isfinite(call: Call, x: Tensor) -> Tensor:
    return abs(x) < math.inf if x.dtype.is_floating else each.equal(x, x)


@converts("signbit", "prims::signbit")
def signbit(call: Call, x: Tensor) -> Tensor:
    return zeros_like(x) if x.dtype.is_bool else has_sign_bit(widened(x))
