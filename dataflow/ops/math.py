"""Elementwise arithmetic, comparison and logic. Operands broadcast as in NumPy."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

from dataflow import dtypes
from dataflow.errors import BadValueError
from dataflow.ops.composite import composite
from dataflow.ops.control import checked
from dataflow.ops.creation import convert_to_tensor, convert_together
from dataflow.primitives import elementwise as each
from dataflow.primitives.boundary import CheckDivisor
from dataflow.primitives.elementwise import Cast, Select
from dataflow.primitives.shaping import AlignRows, SameShape
from dataflow.primitives.sources import Constant
from dataflow.sparse import IndexedSlices
from dataflow.tensor import Tensor


def unary(public: str, default_name: str, build: Callable[[Tensor], Tensor]) -> Any:
    def op(x: Any, name: str | None = None) -> Tensor:
        return build(convert_to_tensor(x))

    op.__name__ = op.__qualname__ = public
    op.__doc__ = f"`{public}` of each element."
    return composite(default_name)(op)


def binary(public: str, default_name: str, build: Callable[[Tensor, Tensor], Tensor]) -> Any:
    def op(x: Any, y: Any, name: str | None = None) -> Tensor:
        return build(*convert_together(x, y))

    op.__name__ = op.__qualname__ = public
    op.__doc__ = f"`{public}` of each pair of elements, broadcasting."
    return composite(default_name)(op)


def _true_divide(x: Tensor, y: Tensor) -> Tensor:
    if x.dtype.is_integer and x.dtype is y.dtype:
        as_float = Cast(dtypes.float32 if x.dtype.size <= 2 else dtypes.float64)
        x, y = as_float(x), as_float(y)
    return each.divide(x, y)


def _divisor(y: Tensor) -> Tensor:
    source = y.op._primitive
    if not y.dtype.is_integer:
        return y
    if isinstance(source, Constant) and source.value.all():
        y.op._was_folded = True
        return y
    return checked(y, CheckDivisor())


def _floor_divide(x: Tensor, y: Tensor) -> Tensor:
    return (
        each.floor(each.divide(x, y)) if x.dtype.is_floating else each.floor_divide(x, _divisor(y))
    )


def _round(x: Tensor) -> Tensor:
    return x if x.dtype.is_integer else each.rint(x)


negative = unary("negative", "Neg", each.negative)
abs = unary("abs", "Abs", each.absolute)
sign = unary("sign", "Sign", each.sign)
floor = unary("floor", "Floor", each.floor)
ceil = unary("ceil", "Ceil", each.ceil)
round = unary("round", "Round", _round)
square = unary("square", "Square", lambda x: each.multiply(x, x))
sqrt = unary("sqrt", "Sqrt", each.sqrt)
rsqrt = unary("rsqrt", "Rsqrt", lambda x: 1 / each.sqrt(x))
reciprocal = unary("reciprocal", "Reciprocal", lambda x: each.divide(x._like(1), x))
exp = unary("exp", "Exp", each.exp)
expm1 = unary("expm1", "Expm1", each.expm1)
log = unary("log", "Log", each.log)
log1p = unary("log1p", "Log1p", each.log1p)
sin = unary("sin", "Sin", each.sin)
cos = unary("cos", "Cos", each.cos)
tanh = unary("tanh", "Tanh", each.tanh)
sigmoid = unary("sigmoid", "Sigmoid", each.sigmoid)
logical_not = unary("logical_not", "LogicalNot", each.logical_not)

add = binary("add", "add", each.add)
subtract = binary("subtract", "sub", each.subtract)
multiply = binary("multiply", "mul", each.multiply)
divide = binary("divide", "truediv", _true_divide)
floordiv = binary("floordiv", "floordiv", _floor_divide)
floormod = binary("floormod", "mod", lambda x, y: each.floor_modulo(x, _divisor(y)))
pow = binary("pow", "pow", each.power)
maximum = binary("maximum", "Maximum", each.maximum)
minimum = binary("minimum", "Minimum", each.minimum)
squared_difference = binary("squared_difference", "SquaredDifference", lambda x, y: square(x - y))
equal = binary("equal", "Equal", each.equal)
not_equal = binary("not_equal", "NotEqual", each.not_equal)
less = binary("less", "Less", each.less)
less_equal = binary("less_equal", "LessEqual", each.less_equal)
greater = binary("greater", "Greater", lambda x, y: each.less(y, x))
greater_equal = binary("greater_equal", "GreaterEqual", lambda x, y: each.less_equal(y, x))
logical_and = binary("logical_and", "LogicalAnd", each.logical_and)
logical_or = binary("logical_or", "LogicalOr", each.logical_or)
logical_xor = binary("logical_xor", "LogicalXor", lambda x, y: (x | y) & ~(x & y))


@composite("Cast")
def cast(x: Any, dtype: Any, name: str | None = None) -> Tensor:
    """Convert each element. Floats become integers by truncating, and saturate."""
    target = dtypes.as_dtype(dtype)
    # A Python float is a double: going through float32 would lose half of it.
    is_plain = not hasattr(x, "dtype") and not isinstance(x, list | tuple)
    return Cast(target)(convert_to_tensor(x, target if is_plain and target.is_floating else None))


@composite("Select")
def where(condition: Any, x: Any, y: Any, name: str | None = None) -> Tensor:
    """`x` where `condition` holds, else `y`. A vector condition picks rows of `x` and `y`."""
    x, y = convert_together(x, y)
    return Select()(AlignRows()(convert_to_tensor(condition, dtypes.bool), x, y), x, y)


@composite("SelectV2")
def where_v2(condition: Any, x: Any, y: Any, name: str | None = None) -> Tensor:
    """`x` where `condition` holds, else `y`. All three broadcast, as in NumPy."""
    return Select()(convert_to_tensor(condition, dtypes.bool), *convert_together(x, y))


@composite("AddN")
def add_n(inputs: Sequence[Any], name: str | None = None) -> Tensor:
    """The sum of tensors that all have one shape."""
    if not isinstance(inputs, list | tuple) or not inputs:
        raise BadValueError("It takes a list of at least one tensor.")
    return reduce(
        lambda total, x: each.add(total, SameShape()(x, total)), convert_together(*inputs)
    )


@composite("clip_by_value")
def clip_by_value(t: Any, clip_value_min: Any, clip_value_max: Any, name: str | None = None) -> Any:
    """Keep each element between two limits. An IndexedSlices stays one, with its values clipped."""
    if isinstance(t, IndexedSlices):
        values = clip_by_value(t.values, clip_value_min, clip_value_max)
        return IndexedSlices(values, t.indices, t.dense_shape)
    return maximum(minimum(convert_to_tensor(t), clip_value_max), clip_value_min)
