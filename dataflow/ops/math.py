"""Elementwise arithmetic, comparison and logic. Operands broadcast as in NumPy."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

from dataflow import dtypes
from dataflow.core.shapes import TensorType
from dataflow.core.sparse import IndexedSlices
from dataflow.core.tensor import Tensor
from dataflow.errors import BadValueError
from dataflow.ir.evaluator import evaluate_primitive
from dataflow.ops.complex_numbers import ARITHMETIC
from dataflow.ops.composite import composite, declared
from dataflow.ops.control import checked
from dataflow.ops.creation import convert_to_tensor, convert_together, zeros_like
from dataflow.ops.indexing.selection import true_indices
from dataflow.ops.precision import as_type, quotient_type, widened
from dataflow.primitives import elementwise as each
from dataflow.primitives.boundary import CheckDivisor
from dataflow.primitives.elementwise import Cast, Select, select
from dataflow.primitives.shaping import AlignRows, Identity, SameShape
from dataflow.primitives.sources import Constant
from dataflow.support import nest


def _applied(public: str, build: Callable[..., Tensor], *operands: Tensor) -> Tensor:
    return (ARITHMETIC.get(public, build) if operands[0].dtype.is_complex else build)(*operands)


def unary(public: str, default_name: str, build: Callable[[Tensor], Tensor], doc: str = "") -> Any:
    def op(x: Any, name: str | None = None) -> Tensor:
        return _applied(public, build, convert_to_tensor(x))

    return declared(op, public, doc or f"`{public}` of each element.", default_name)


def binary(
    public: str, default_name: str, build: Callable[[Tensor, Tensor], Tensor], doc: str = ""
) -> Any:
    def op(x: Any, y: Any, name: str | None = None) -> Tensor:
        return _applied(public, build, *convert_together(x, y))

    doc = doc or f"`{public}` of each pair of elements, broadcasting."
    return declared(op, public, doc, default_name)


def _true_divide(x: Tensor, y: Tensor) -> Tensor:
    if x.dtype.is_integer and x.dtype is y.dtype:
        as_float = Cast(quotient_type(x.dtype))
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


def _truncated_quotient(x: Tensor, y: Tensor) -> Tensor:
    if x.dtype.is_floating:
        quotient = each.divide(x, y)
        return select(quotient < 0, each.ceil(quotient), each.floor(quotient))
    floored = _floor_divide(x, y)
    return select(_rounds_away(x, y), floored + 1, floored)


def _truncated_remainder(x: Tensor, y: Tensor) -> Tensor:
    if x.dtype.is_floating:
        size = each.floor_modulo(each.absolute(x), each.absolute(y))
        return select(x < 0, -size, size)
    floored = each.floor_modulo(x, _divisor(y))
    return select(_rounds_away(x, y), floored - y, floored)


def _rounds_away(x: Tensor, y: Tensor) -> Tensor:
    """Whether flooring the quotient of two integers takes it away from zero."""
    return ~_is_zero(each.floor_modulo(x, y)) & each.not_equal(x < 0, y < 0)


def _is_zero(x: Tensor) -> Tensor:
    return each.equal(x, x._like(0))


def _unless_zero(guard: Tensor, risky: Tensor, build: Callable[[Tensor], Tensor]) -> Tensor:
    """`build(risky)`, or zero where `guard` is. No NaN reaches the gradient from there either."""
    is_zero = _is_zero(guard)
    return select(is_zero, 0, build(select(is_zero, 1, risky)))


def _times_log(x: Tensor, y: Tensor, logarithm: Callable[[Tensor], Tensor]) -> Tensor:
    """Where `x` is zero but the logarithm is finite, that is still the gradient for `x`."""
    is_void = _is_zero(x) & ~is_finite(logarithm(y))
    return select(is_void, 0, x * logarithm(select(is_void, 1, y)))


def _times_no_nan(x: Tensor, y: Tensor) -> Tensor:
    return select(_is_zero(y) & ~is_finite(x), 0, x) * y


def _round(x: Tensor) -> Tensor:
    return x if x.dtype.is_integer else each.rint(x)


negative = unary("negative", "Neg", each.negative)
abs = unary("abs", "Abs", each.absolute)
sign = unary("sign", "Sign", each.sign)
floor = unary("floor", "Floor", each.floor)
ceil = unary("ceil", "Ceil", each.ceil)
round = unary("round", "Round", _round, "The nearest whole number. A half goes to the even one.")
rint = unary("rint", "Rint", each.rint, "`round`, for floats alone.")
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
tan = unary("tan", "Tan", each.tan)
asin = unary("asin", "Asin", each.asin)
acos = unary("acos", "Acos", each.acos)
atan = unary("atan", "Atan", each.atan)
sinh = unary("sinh", "Sinh", each.sinh)
cosh = unary("cosh", "Cosh", each.cosh)
asinh = unary("asinh", "Asinh", each.asinh)
acosh = unary("acosh", "Acosh", each.acosh)
atanh = unary("atanh", "Atanh", each.atanh)
erf = unary("erf", "Erf", each.erf, "The error function.")
erfc = unary("erfc", "Erfc", each.erfc, "`1 - erf(x)`, accurate for large `x`.")
lgamma = unary("lgamma", "Lgamma", each.lgamma, "The logarithm of the gamma function's size.")
digamma = unary("digamma", "Digamma", each.digamma, "The derivative of `lgamma`.")
is_nan = unary("is_nan", "IsNan", lambda x: each.not_equal(x, x))
is_inf = unary("is_inf", "IsInf", lambda x: each.equal(each.absolute(x), x._like(math.inf)))
is_finite = unary("is_finite", "IsFinite", lambda x: each.absolute(x) < math.inf)
reciprocal_no_nan = unary(
    "reciprocal_no_nan",
    "reciprocal_no_nan",
    lambda x: _unless_zero(x, x, reciprocal),
    "`1 / x`, or zero where `x` is.",
)
tanh = unary("tanh", "Tanh", each.tanh)
sigmoid = unary("sigmoid", "Sigmoid", each.sigmoid)
logical_not = unary("logical_not", "LogicalNot", each.logical_not)

add = binary("add", "add", each.add)
subtract = binary("subtract", "sub", each.subtract)
multiply = binary("multiply", "mul", each.multiply)
divide = binary("divide", "truediv", _true_divide, "`x / y`. Integers give floats.")
realdiv = binary("realdiv", "RealDiv", each.divide, "`x / y`, for floats alone.")
div = binary(
    "div",
    "div",
    lambda x, y: each.divide(x, y) if x.dtype.is_floating else _floor_divide(x, y),
    "`x / y` for floats, and `x // y` for integers.",
)
truncatediv = binary("truncatediv", "TruncateDiv", _truncated_quotient, "`x / y`, cut towards 0.")
truncatemod = binary(
    "truncatemod", "TruncateMod", _truncated_remainder, "The remainder with the sign of `x`."
)
divide_no_nan = binary(
    "divide_no_nan",
    "div_no_nan",
    lambda x, y: _unless_zero(y, y, lambda safe: each.divide(x, safe)),
    "`x / y`, or zero where `y` is.",
)
multiply_no_nan = binary(
    "multiply_no_nan", "multiply_no_nan", _times_no_nan, "`x * y`, or zero where `y` is."
)
xdivy = binary(
    "xdivy",
    "xdivy",
    lambda x, y: _unless_zero(x, y, lambda safe: each.divide(x, safe)),
    "`x / y`, or zero where `x` is.",
)
xlogy = binary(
    "xlogy",
    "xlogy",
    lambda x, y: _times_log(x, y, each.log),
    "`x * log(y)`, or zero where `x` is.",
)
xlog1py = binary(
    "xlog1py",
    "xlog1py",
    lambda x, y: _times_log(x, y, each.log1p),
    "`x * log1p(y)`, or zero where `x` is.",
)
floordiv = binary("floordiv", "floordiv", _floor_divide, "`x // y`, rounded down.")
floormod = binary(
    "floormod",
    "mod",
    lambda x, y: each.floor_modulo(x, _divisor(y)),
    "`x % y`, which has the sign of `y`.",
)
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


@composite("Atan2")
def atan2(y: Any, x: Any, name: str | None = None) -> Tensor:
    """The angle of the point (x, y), in [-pi, pi]."""
    given = convert_together(y, x)
    return as_type(each.atan2(*map(widened, given)), given[0].dtype)


@composite("polyval")
def polyval(coeffs: Sequence[Any], x: Any, name: str | None = None) -> Tensor:
    """A polynomial, whose coefficients begin with the highest power's."""
    point, *terms = convert_together(x, *coeffs)
    return reduce(lambda total, term: total * point + term, terms) if terms else zeros_like(point)


@composite("Cast")
def cast(x: Any, dtype: Any, name: str | None = None) -> Tensor:
    """Convert each element. Floats become integers by truncating, and saturate."""
    target = dtypes.as_dtype(dtype)
    # A Python float is a double: going through float32 would lose half of it.
    kinds = set(map(type, nest.flatten(x)))
    if kinds <= {int, float} and target.is_floating:
        x = convert_to_tensor(x, target)
    elif kinds <= {int, float} and target.is_integer and float in kinds:
        doubles = dtypes.to_array(x, dtypes.float64)
        x = evaluate_primitive(Cast(target), TensorType(target, doubles.shape), [doubles])
    return Cast(target)(convert_to_tensor(x))


@composite("Select")
def where(condition: Any, x: Any = None, y: Any = None, name: str | None = None) -> Tensor:
    """`x` where `condition` holds, else `y`. A vector condition picks rows of `x` and `y`.

    With neither, it gives the position of each true element as a row.
    """
    if x is None or y is None:
        return _positions(condition, x, y)
    x, y = convert_together(x, y)
    return Select()(AlignRows()(convert_to_tensor(condition, dtypes.bool), x, y), x, y)


@composite("SelectV2")
def where_v2(condition: Any, x: Any = None, y: Any = None, name: str | None = None) -> Tensor:
    """`where`, with all three broadcast as in NumPy."""
    if x is None or y is None:
        return _positions(condition, x, y)
    return Select()(convert_to_tensor(condition, dtypes.bool), *convert_together(x, y))


def _positions(condition: Any, x: Any, y: Any) -> Tensor:
    if x is not None or y is not None:
        raise BadValueError("It takes both `x` and `y`, or neither.")
    return true_indices(convert_to_tensor(condition))


@composite("AddN")
def add_n(inputs: Sequence[Any], name: str | None = None) -> Tensor:
    """The sum of tensors that all have one shape."""
    if not isinstance(inputs, list | tuple) or not inputs:
        raise BadValueError("It takes a list of at least one tensor.")
    return reduce(
        lambda total, x: each.add(total, SameShape()(x, total)), convert_together(*inputs)
    )


def values_of(t: Any) -> Tensor:
    return t.values if isinstance(t, IndexedSlices) else convert_to_tensor(t)


def with_values(t: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """Change a tensor, or the values of an IndexedSlices."""
    changed = change(values_of(t))
    return (
        IndexedSlices(changed, t.indices, t.dense_shape)
        if isinstance(t, IndexedSlices)
        else changed
    )


@composite("clip_by_value")
def clip_by_value(t: Any, clip_value_min: Any, clip_value_max: Any, name: str | None = None) -> Any:
    """Keep each element between two limits.

    An IndexedSlices stays one. The sum of each row that it touches is clipped.
    """

    def clipped(x: Tensor) -> Tensor:
        return maximum(minimum(x, clip_value_max), clip_value_min)

    return t._mapped(clipped) if isinstance(t, IndexedSlices) else clipped(convert_to_tensor(t))


@composite("scalar_mul")
def scalar_mul(scalar: Any, x: Any, name: str | None = None) -> Any:
    """`scalar * x`. An IndexedSlices stays one."""
    return with_values(
        x, lambda values: values * Identity(())(convert_to_tensor(scalar, values.dtype))
    )
