"""Python's arithmetic on symbolic numbers, and the checks that a trace leaves in its graph.

A number is an int64, float64 or bool scalar, as Python would hold it. One that was fed as float32
stays that, so that a learning rate costs a device no float64.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from dataflow import dtypes
from dataflow.core.tensor import Tensor
from dataflow.dtypes import DType
from dataflow.ops import math as ops
from dataflow.primitives import elementwise as each
from dataflow.primitives.assertions import CheckTrue
from dataflow.primitives.elementwise import Select
from dataflow.primitives.movement import SizeOf
from dataflow.torch import internals
from dataflow.torch.ops.elementwise import truncated
from dataflow.torch.ops.shapes import reshaped
from dataflow.torch.registry import Call, converts


def _is_float(value: Any) -> bool:
    return value.dtype.is_floating if isinstance(value, Tensor) else isinstance(value, float)


def _on_numbers(target: Any, function: Callable[..., Tensor], dtype: DType | None = None) -> None:
    @converts(target)
    def convert(call: Call, *numbers: Any) -> Any:
        if not any(isinstance(x, Tensor) for x in numbers):
            return target(*numbers)
        common = dtype or (dtypes.float64 if any(map(_is_float, numbers)) else dtypes.int64)
        held = {x.dtype for x in numbers if isinstance(x, Tensor) and _is_float(x)}
        if common.is_floating and held == {dtypes.float32}:
            common = dtypes.float32
        return function(*(call.operand(x, common) for x in numbers))


def _whole(rounding: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    return lambda x: rounding(x) if x.dtype.is_floating else x


def _round(x: Tensor, digits: Tensor | None = None) -> Tensor:
    if digits is None or not x.dtype.is_floating:
        return ops.round(x)
    return each.rint(x * 10**digits) / 10**digits


for _name in "abs add floordiv ge gt le lt mod mul neg pow sub".split():  # noqa: SIM905
    _on_numbers(getattr(operator, _name), getattr(operator, _name))
for _name in "acos asin atan cos cosh sin sinh sqrt tan tanh".split():  # noqa: SIM905
    _on_numbers(getattr(math, _name), getattr(each, _name), dtypes.float64)
    _on_numbers(internals.symbolic_function(_name), getattr(each, _name), dtypes.float64)
_on_numbers(operator.eq, each.equal)
_on_numbers(operator.ne, each.not_equal)
_on_numbers(operator.pos, lambda x: x)
_on_numbers(operator.and_, each.bitwise_and)
_on_numbers(operator.or_, each.bitwise_or)
_on_numbers(operator.xor, each.bitwise_xor)
_on_numbers(operator.lshift, each.shift_left)
_on_numbers(operator.rshift, each.shift_right)
_on_numbers(operator.truediv, each.divide, dtypes.float64)
_on_numbers(operator.not_, each.logical_not, dtypes.bool)
_on_numbers(math.pow, each.power, dtypes.float64)
_on_numbers(math.floor, _whole(each.floor))
_on_numbers(math.ceil, _whole(each.ceil))
_on_numbers(math.trunc, _whole(truncated))
_on_numbers(round, _round)
_on_numbers(torch.sym_int, _whole(truncated))
_on_numbers(torch.sym_float, lambda x: x, dtypes.float64)
_on_numbers(torch.sym_max, each.maximum)
_on_numbers(torch.sym_min, each.minimum)
_on_numbers(torch.sym_not, each.logical_not, dtypes.bool)
_on_numbers(torch.sym_ite, lambda test, a, b: Select()(each.not_equal(test, test._like(0)), a, b))


@converts(torch.sym_sum)
def sym_sum(call: Call, terms: Any) -> Any:
    return sum(terms[1:], terms[0])


@converts("sym_size.int")
def sym_size(call: Call, x: Tensor, dim: int) -> Any:
    return SizeOf((dim,))(x) if x._type.shape[dim] is None else x._type.shape[dim]


@converts("sym_numel")
def sym_numel(call: Call, x: Tensor) -> Any:
    return x._type.size if x._type.is_fixed else SizeOf()(x)


@converts("sym_stride.int", "sym_storage_offset")
def of_layout(call: Call, x: Tensor, dim: int = 0) -> Any:
    return call.shared.symbols(call.result)


@converts("_local_scalar_dense", "prims::item")
def item(call: Call, x: Tensor) -> Tensor:
    return reshaped(x, ())


@converts("_assert_async", "_assert_scalar", is_check=True)
def require(call: Call, condition: Any, message: str = "An assertion failed.") -> None:
    if condition is not True:
        holds = call.operand(condition, dtypes.bool)
        call.shared.checks.append(CheckTrue((message,), 0)(holds))


# They tell a compiler what the trace has already made sure of.
@converts("_assert_tensor_metadata", "sym_constrain_range", "sym_constrain_range_for_size")
def assumed(call: Call, *arguments: Any, **keywords: Any) -> None:
    return None
