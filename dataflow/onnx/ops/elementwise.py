"""Arithmetic, comparison, logic and casts."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import reduce
from typing import Literal

import numpy as np

import dataflow as df
from dataflow.core.tensor import Tensor
from dataflow.dtypes import DType
from dataflow.onnx.known import value_of
from dataflow.onnx.registry import converts
from dataflow.onnx.types import UnsupportedError
from dataflow.ops.precision import as_type, widened, working_type
from dataflow.primitives import elementwise as each
from dataflow.primitives.elementwise import Bitcast, Select, select


def _plain(build: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda *inputs: build(*inputs)


def _folded(combine: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    return lambda *inputs: reduce(combine, inputs)


# fmt: off
_PLAIN: dict[str, Callable[..., Tensor]] = {
    "Abs": each.absolute, "Neg": each.negative, "Sign": each.sign, "Reciprocal": df.reciprocal,
    "Floor": each.floor, "Ceil": each.ceil, "Round": each.rint, "Sqrt": each.sqrt,
    "Exp": each.exp, "Expm1": each.expm1, "Log": each.log, "Log1p": each.log1p,
    "Sin": each.sin, "Cos": each.cos, "Tan": each.tan,
    "Asin": each.asin, "Acos": each.acos, "Atan": each.atan,
    "Sinh": each.sinh, "Cosh": each.cosh, "Tanh": each.tanh,
    "Asinh": each.asinh, "Acosh": each.acosh, "Atanh": each.atanh,
    "Add": each.add, "Sub": each.subtract, "Mul": each.multiply,
    "Equal": each.equal, "Less": each.less, "LessOrEqual": each.less_equal,
    "Greater": df.greater, "GreaterOrEqual": df.greater_equal, "IsNaN": df.is_nan,
    "Not": each.logical_not, "And": each.logical_and, "Or": each.logical_or, "Xor": each.not_equal,
    "BitwiseNot": df.bitwise.invert, "BitwiseAnd": each.bitwise_and,
    "BitwiseOr": each.bitwise_or, "BitwiseXor": each.bitwise_xor,
    "Where": Select(),
}
# fmt: on
for _op_type, _build in _PLAIN.items():
    converts(_op_type)(_plain(_build))
for _op_type, _combine in {"Sum": each.add, "Max": each.maximum, "Min": each.minimum}.items():
    converts(_op_type)(_folded(_combine))


@converts("Mean")
def mean(*inputs: Tensor) -> Tensor:
    return as_type(reduce(each.add, map(widened, inputs)) / len(inputs), inputs[0].dtype)


@converts("Erf")
def erf(x: Tensor) -> Tensor:
    return as_type(each.erf(x if x.dtype.is_floating else as_type(x, df.float32)), x.dtype)


def _divisor(y: Tensor) -> Tensor:
    """A constant one needs no check for zero in each run."""
    value = value_of(y) if y.dtype.is_integer else None
    return y if value is None else df.constant(value)


@converts("Div")
def divide(x: Tensor, y: Tensor) -> Tensor:
    return each.divide(x, y) if x.dtype.is_floating else df.truncatediv(x, _divisor(y))


@converts("Mod")
def modulo(x: Tensor, y: Tensor, *, fmod: int) -> Tensor:
    if not fmod:
        return df.floormod(x, _divisor(y))
    rest = df.truncatemod(x, _divisor(y))
    # A zero keeps its sign.
    return select(df.equal(x, 0) & df.equal(rest, 0), x, rest) if x.dtype.is_floating else rest


@converts("Pow", settings=[1])
def power(x: Tensor, y: Tensor) -> Tensor:
    exponent = value_of(y)
    if exponent is not None and not exponent.ndim and exponent in (1, 2, 3):
        return reduce(each.multiply, [x] * int(exponent))
    if x.dtype is y.dtype:
        return each.power(x, y)
    if x.dtype.is_integer and y.dtype.is_integer:
        common = df.int64
    else:
        is_narrow = all(z.dtype.is_floating and z.dtype.size <= 4 for z in (x, y))
        common = df.float32 if is_narrow or working_type(x.dtype) is df.float32 else df.float64
    result = each.power(as_type(x, common), as_type(y, common))
    if x.dtype.is_integer and common.is_floating:
        # OpenCL's power may be a few ulps short of a whole number, which the cast would cut off.
        whole = each.rint(result)
        result = select(abs(result - whole) <= abs(whole) * 2**-48, whole, result)
    return as_type(result, x.dtype)


@converts("BitShift")
def shift(x: Tensor, y: Tensor, *, direction: Literal["LEFT", "RIGHT"]) -> Tensor:
    return (each.shift_left if direction == "LEFT" else each.shift_right)(x, y)


@converts("IsInf")
def is_inf(x: Tensor, *, detect_negative: int, detect_positive: int) -> Tensor:
    if detect_negative and detect_positive:
        return df.is_inf(x)
    if detect_negative or detect_positive:
        return df.equal(x, math.inf if detect_positive else -math.inf)
    return df.zeros_like(x, df.bool)


@converts("Clip", since=11, settings=[1, 2])
def clip(x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    x = x if low is None else each.maximum(x, low)
    return x if high is None else each.minimum(x, high)


@converts("Clip", until=10)
def clip_by_attributes(x: Tensor, *, min: float, max: float) -> Tensor:
    with np.errstate(over="ignore"):
        return clip(x, x._like(min), x._like(max))


# `saturate` and `round_mode` apply only to 8-bit floats, which are refused as types.
@converts("Cast")
def cast(x: Tensor, *, to: DType, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return as_type(x, to)


@converts("CastLike", settings=[1])
def cast_like(x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return as_type(x, like.dtype)


@converts("BitCast")
def bitcast(x: Tensor, *, to: DType) -> Tensor:
    if x.dtype.size != to.size:
        raise df.errors.BadTypeError(f"A {x.dtype} and a {to} differ in size.")
    if x.dtype is to or not (x.dtype.is_floating or to.is_floating):
        return as_type(x, to)
    if to.size == 2:
        raise UnsupportedError("half-precision floats, whose bits no kernel can reach")
    return Bitcast(to)(x)
