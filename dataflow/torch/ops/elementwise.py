"""Arithmetic and the functions of single elements. PyTorch's result tells the promoted type."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from dataflow import dtypes
from dataflow.core.tensor import Tensor
from dataflow.errors import BadValueError
from dataflow.ops import math as ops
from dataflow.primitives import elementwise as each
from dataflow.primitives.elementwise import Bitcast, Select, select
from dataflow.torch.registry import Call, converts


def is_number(value: Any, number: float) -> bool:
    return not isinstance(value, Tensor) and value == number


def scaled(call: Call, x: Any, factor: Any) -> Tensor:
    """`factor * x`, in the working type."""
    return call.operand(x) if is_number(factor, 1) else each.multiply(*call.operands(x, factor))


def is_nan(x: Tensor) -> Tensor:
    return each.not_equal(x, x)


def equals(x: Tensor, number: float) -> Tensor:
    return each.equal(x, x._like(number))


def bits_of(x: Tensor) -> Tensor:
    """A float32 or a float64, as the signed integer that has its bits."""
    return Bitcast(dtypes.int64 if x.dtype is dtypes.float64 else dtypes.int32)(x)


def has_sign_bit(x: Tensor) -> Tensor:
    return (bits_of(x) if x.dtype.is_floating else x) < 0


def copysign(x: Tensor, y: Tensor) -> Tensor:
    return select(has_sign_bit(y), -abs(x), abs(x))


def truncated(x: Tensor) -> Tensor:
    return select(x < 0, each.ceil(x), each.floor(x))


def of_operands(function: Callable[..., Tensor], *operators: str) -> None:
    """Declare operators that are one function of their arguments, all in the working type."""
    converts(*operators)(lambda call, *values: function(*call.operands(*values)))


def _on_floats(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    return lambda x: function(x) if x.dtype.is_floating else x


def _sign(x: Tensor) -> Tensor:
    """Of NaN, and of either zero, it is 0."""
    if not x.dtype.is_floating:
        return each.sign(x)
    return select(x > 0, 1, select(x < 0, x._like(-1), 0))


def _negative(x: Tensor) -> Tensor:
    return x._like(0) - x if x.dtype.is_unsigned else each.negative(x)


def _reciprocal(x: Tensor) -> Tensor:
    return each.divide(x._like(1), x)


def _logarithm(base: int) -> Callable[[Tensor], Tensor]:
    def logarithm(x: Tensor) -> Tensor:
        """Programs round it to count digits, so it is exact at the powers of the base."""
        value = each.log(x) * (1 / math.log(base))
        whole = each.rint(value)
        is_near = abs(value - whole) <= abs(whole) * 2.0 ** (-21 if x.dtype.size == 4 else -50)
        is_power = abs(each.power(x._like(base), whole) / x - 1) <= (
            2.0 ** (-23 if x.dtype.size == 4 else -52)
        )
        return select(is_near & is_power, whole, value)

    return logarithm


def _unless_nan(choose: each.Function) -> Callable[[Tensor, Tensor], Tensor]:
    def chosen(x: Tensor, y: Tensor) -> Tensor:
        if not x.dtype.is_floating:
            return choose(x, y)
        return select(is_nan(x), y, select(is_nan(y), x, choose(x, y)))

    return chosen


def _hypot(x: Tensor, y: Tensor) -> Tensor:
    large, small = each.maximum(abs(x), abs(y)), each.minimum(abs(x), abs(y))
    ratio = select(equals(large, 0), 0, small / large)
    return select(ops.is_inf(x) | ops.is_inf(y), math.inf, large * each.sqrt(1 + ratio * ratio))


def _fmod(x: Tensor, y: Tensor) -> Tensor:
    if not x.dtype.is_floating:
        return ops.truncatemod(x, y)
    return copysign(each.floor_modulo(abs(x), abs(y)), x)


def _remainder(x: Tensor, y: Tensor) -> Tensor:
    """It has the sign of `y`, unless it is zero. Nothing is divided if `x` is empty."""
    rest = (each.floor_modulo if 0 in x._type.shape else ops.floormod)(x, y)
    return select(equals(rest, 0), x * 0, rest) if x.dtype.is_floating else rest


def _floor_divide(x: Tensor, y: Tensor) -> Tensor:
    """As in Python, where 1 // 0.1 is 9 though 1 / 0.1 rounds to 10."""
    if not x.dtype.is_floating:
        return (each.floor_divide if 0 in x._type.shape else ops.floordiv)(x, y)
    rest = _fmod(x, y)
    is_below = ~equals(rest, 0) & each.not_equal(y < 0, rest < 0)
    whole = each.rint((x - rest) / y) - select(is_below, x._like(1), 0)
    return select(equals(y, 0), x / y, select(equals(whole, 0), copysign(whole, x / y), whole))


def _lerp(start: Tensor, end: Tensor, weight: Tensor) -> Tensor:
    """From the nearer end, so that the weights 0 and 1 give the ends exactly."""
    is_near = abs(weight) < 0.5
    return select(is_near, start, end) + select(is_near, weight, weight - 1) * (end - start)


_SAME_NAME = """
    acos acosh asin asinh atan atan2 atanh cos cosh erf erfc exp expm1 lgamma log log1p maximum
    minimum sin sinh sqrt tan tanh
"""
_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(each, name) for name in _SAME_NAME.split()},
    "abs": each.absolute,
    "ceil": _on_floats(each.ceil),
    "exp2": lambda x: each.power(x._like(2), x),
    "floor": _on_floats(each.floor),
    "fmax": _unless_nan(each.maximum),
    "fmin": _unless_nan(each.minimum),
    "fmod": _fmod,
    "hypot": _hypot,
    "log10": _logarithm(10),
    "log2": _logarithm(2),
    "mul": each.multiply,
    "neg": _negative,
    "reciprocal": _reciprocal,
    "remainder": _remainder,
    "rsqrt": lambda x: _reciprocal(each.sqrt(x)),
    "sign": _sign,
    "trunc": _on_floats(truncated),
}
for _name, _function in _FUNCTIONS.items():
    of_operands(_function, _name, f"prims::{_name}")
of_operands(each.sigmoid, "sigmoid")
of_operands(each.relu, "relu")
of_operands(_sign, "sgn")
of_operands(copysign, "copysign")
of_operands(_floor_divide, "floor_divide")
of_operands(each.maximum, "clamp_min")
of_operands(each.minimum, "clamp_max")
of_operands(lambda a, b, c: a * b + c, "prims::fma")


@converts("add", "prims::add")
def add(call: Call, x: Any, y: Any, alpha: Any = 1) -> Tensor:
    return each.add(call.operand(x), scaled(call, y, alpha))


@converts("sub", "prims::sub")
def sub(call: Call, x: Any, y: Any, alpha: Any = 1) -> Tensor:
    return each.subtract(call.operand(x), scaled(call, y, alpha))


@converts("rsub")
def rsub(call: Call, x: Any, y: Any, alpha: Any = 1) -> Tensor:
    return sub(call, y, x, alpha)


@converts("div")
def div(call: Call, x: Any, y: Any, *, rounding_mode: str | None = None) -> Tensor:
    a, b = call.operands(x, y)
    if rounding_mode is None:
        return each.divide(a, b)
    return _floor_divide(a, b) if rounding_mode == "floor" else ops.truncatediv(a, b)


@converts("prims::div")
def divide_in_type(call: Call, x: Any, y: Any) -> Tensor:
    return div(call, x, y, rounding_mode=None if call.dtype.is_floating else "trunc")


@converts("addcmul")
def addcmul(call: Call, x: Tensor, a: Tensor, b: Tensor, *, value: Any = 1) -> Tensor:
    return each.add(call.operand(x), each.multiply(scaled(call, a, value), call.operand(b)))


@converts("addcdiv")
def addcdiv(call: Call, x: Tensor, a: Tensor, b: Tensor, *, value: Any = 1) -> Tensor:
    return each.add(call.operand(x), each.divide(scaled(call, a, value), call.operand(b)))


@converts("lerp")
def lerp(call: Call, start: Tensor, end: Tensor, weight: Any) -> Tensor:
    a, b = call.operands(start, end)
    if isinstance(weight, Tensor):
        return _lerp(a, b, call.operand(weight))
    nearer, factor = (a, weight) if abs(weight) < 0.5 else (b, weight - 1)
    return each.add(nearer, scaled(call, each.subtract(b, a), factor))


# The exponents that PyTorch also treats apart.
_POWERS: dict[float, Callable[[Tensor], Tensor]] = {
    1: lambda x: x,
    2: lambda x: each.multiply(x, x),
    3: lambda x: each.multiply(each.multiply(x, x), x),
    0.5: each.sqrt,
    -0.5: _FUNCTIONS["rsqrt"],
    -1: _reciprocal,
    -2: lambda x: _reciprocal(each.multiply(x, x)),
}


@converts("pow", "prims::pow")
def power(call: Call, base: Any, exponent: Any) -> Tensor:
    if not isinstance(exponent, Tensor):
        if exponent < 0 and not call.dtype.is_floating:
            raise BadValueError("Integers cannot be raised to a negative power.")
        if exponent in _POWERS:
            return _POWERS[exponent](call.operand(base))
    return each.power(*call.operands(base, exponent))


@converts("clamp")
def clamp(call: Call, x: Tensor, low: Any, high: Any) -> Tensor:
    result = call.operand(x)
    for limit, within in (low, each.maximum), (high, each.minimum):
        if limit is not None:
            result = within(result, call.operand(limit))
    return result


@converts("round", "prims::round")
def round_(call: Call, x: Tensor, *, decimals: int = 0) -> Tensor:
    if not x.dtype.is_floating:
        return x
    wide, scale = call.operand(x), 10.0 ** abs(decimals)
    if not decimals:
        return each.rint(wide)
    return each.rint(wide * scale) / scale if decimals > 0 else each.rint(wide / scale) * scale


@converts("where", "prims::where")
def where(call: Call, condition: Tensor, x: Any, y: Any) -> Tensor:
    values = (call.operand(value, call.dtype) for value in (x, y))
    return Select()(call.operand(condition, dtypes.bool), *values)


@converts("masked_fill")
def masked_fill(call: Call, x: Tensor, mask: Tensor, value: Any) -> Tensor:
    return where(call, mask, value, x)


converts("hardtanh")(clamp)
of_operands(lambda grad, y: grad * (1 - y * y), "tanh_backward")
of_operands(lambda grad, y: grad * y * (1 - y), "sigmoid_backward")
of_operands(lambda x, slope: select(x > 0, x, x * slope), "leaky_relu")
of_operands(
    lambda grad, x, low, high: select((x <= low) | (x >= high), 0, grad), "hardtanh_backward"
)


@converts("leaky_relu_backward")
def leaky_relu_backward(call: Call, grad: Tensor, x: Tensor, slope: Any, is_result: bool) -> Tensor:
    return select(x > 0, call.operand(grad), scaled(call, grad, slope))
