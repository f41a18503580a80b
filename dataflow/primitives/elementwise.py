"""Primitives that map elements to elements, broadcasting as NumPy does.

A new one is one declaration here and one row in tests/dataflow/rows/.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING, Any

import numpy as np

from dataflow import dtypes
from dataflow.core import shapes
from dataflow.core.shapes import TensorType
from dataflow.core.tensor import Tensor
from dataflow.dtypes import DType
from dataflow.errors import BadTypeError
from dataflow.primitives.base import (
    Emit,
    Primitive,
    Sharding,
    broadcast_shardings,
    require_kinds,
)

if TYPE_CHECKING:
    from dataflow.ir.nodes import Node
    from dataflow.primitives.batching import Batch, Operand

DECLARED: dict[str, Function] = {}


class Elementwise(Primitive):
    broadcasts = True

    def flops(self, result: TensorType, *operands: TensorType) -> int:
        return result.size

    def shardings(self, result: TensorType, *operands: TensorType) -> Iterator[Sharding]:
        return broadcast_shardings(result, *operands)

    def vmap(self, batch: Batch, *operands: Any) -> Operand | None:
        return batch.broadcasting(self, operands)


@dataclass(frozen=True, eq=False, repr=False)
class Function(Elementwise):
    """A function of operands that share one element type.

    `c` maps the NumPy kinds that it accepts to an OpenCL C expression, valid for scalars and for
    vectors, in the operands {0} and {1}, their C type {T}, its size in {bits} and an unsigned type
    {U} that holds it. Text with a `return` in it is instead the body of a function on scalars.
    `derivatives` has, for each operand, a function of the incoming gradient, the result and the
    operands.
    """

    name: str
    numpy: Callable[..., Any]
    c: Mapping[str, str]
    derivatives: tuple[Callable[..., Tensor | None], ...] = ()
    predicate: bool = False  # the result is bool
    cost: int = 1  # in additions, roughly
    host_kinds: str = ""  # further kinds, which no device holds

    def __post_init__(self) -> None:
        DECLARED[self.name] = self

    @property
    def kind(self) -> str:
        return self.name

    def infer(self, *operands: TensorType) -> TensorType:
        require_kinds("".join(self.c) + self.host_kinds, *operands)
        shape = shapes.broadcast(*(operand.shape for operand in operands))
        return TensorType(dtypes.bool if self.predicate else operands[0].dtype, shape)

    def evaluate(self, *operands: np.ndarray) -> Any:
        return self.numpy(*operands)

    def gradient(self, index: int, grad: Tensor, result: Tensor, *operands: Tensor) -> Any:
        return self.derivatives[index](grad, result, *operands) if self.derivatives else None

    def flops(self, result: TensorType, *operands: TensorType) -> int:
        return self.cost * result.size

    def __reduce__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return self.name


class RunningSum(Function):
    """An add that is always stored, so that a sum's terms need not all exist at once."""

    def __post_init__(self) -> None:
        """Only passes emit it."""


@dataclass(frozen=True)
class Select(Elementwise):
    """Its second operand where the first is true, and otherwise its third."""

    def infer(self, *operands: TensorType) -> TensorType:
        require_kinds("b", operands[0])
        require_kinds("biufcO", *operands[1:])
        return operands[1].with_shape(shapes.broadcast(*(operand.shape for operand in operands)))

    def evaluate(self, *operands: np.ndarray) -> Any:
        return np.where(*operands)

    def gradient(self, index: int, grad: Tensor, result: Tensor, *operands: Tensor) -> Any:
        return select(operands[0], grad, 0) if index == 1 else select(operands[0], 0, grad)


@dataclass(frozen=True)
class Cast(Elementwise):
    """Integers wrap. Floats become integers by truncating and saturating, with NaN as zero.

    Anything becomes bfloat16 by way of float32, as in PyTorch.
    """

    dtype: DType

    def infer(self, *operands: TensorType) -> TensorType:
        if (self.dtype is dtypes.string) != (operands[0].dtype is dtypes.string):
            raise BadTypeError("A string cannot be cast. Parse or format it in df.py_func.")
        return TensorType(self.dtype, operands[0].shape)

    def evaluate(self, *operands: np.ndarray) -> Any:
        (x,) = operands
        if self.dtype is dtypes.bfloat16:
            x = x.astype(np.float32, copy=False)
        if dtypes.kind_of(x.dtype) != "f" or not self.dtype.is_integer:
            return x.astype(self.dtype.dtype)
        low, high = (
            np.array(limit, self.dtype.dtype) for limit in (self.dtype.min, self.dtype.max)
        )
        inside = np.where(np.isnan(x), 0, x).astype(self.dtype.dtype)
        return np.where(x >= float(high), high, np.where(x <= float(low), low, inside))

    def gradient(self, index: int, grad: Tensor, result: Tensor, *operands: Tensor) -> Any:
        return Cast(operands[0].dtype)(grad)

    def lower(self, emit: Emit, *operands: Node) -> Node:
        return operands[0] if operands[0].type.dtype is self.dtype else emit(self, *operands)


@dataclass(frozen=True)
class Bitcast(Elementwise):
    """The same bits, as another type of the same size. Neither is bool or a half float."""

    dtype: DType

    def infer(self, *operands: TensorType) -> TensorType:
        return TensorType(self.dtype, operands[0].shape)

    def evaluate(self, *operands: np.ndarray) -> Any:
        return np.asarray(operands[0]).view(self.dtype.dtype)


@dataclass(frozen=True)
class Philox(Elementwise):
    """32 random bits from three int64 operands: a position, a count of runs and a key.

    They are word `position % 4` of Philox-4x32-10 (Salmon et al., 2011) for the counter
    (position // 4, count) and that key, each of the three split into its low and high word.
    """

    def infer(self, *operands: TensorType) -> TensorType:
        return TensorType(dtypes.uint32, shapes.broadcast(*(o.shape for o in operands)))

    def evaluate(self, *operands: np.ndarray) -> Any:
        position, count, key = (operand.astype(np.uint64) for operand in operands)
        low: Any = np.uint64(0xFFFFFFFF)
        a, b, c, d = (position >> 2) & low, position >> 34, count & low, count >> 32
        key0, key1 = key & low, key >> 32
        for _ in range(10):
            first, second = a * np.uint64(0xD2511F53), c * np.uint64(0xCD9E8D57)
            a, b, c, d = (
                (second >> 32) ^ b ^ key0,
                second & low,
                (first >> 32) ^ d ^ key1,
                first & low,
            )
            key0, key1 = (key0 + 0x9E3779B9) & low, (key1 + 0xBB67AE85) & low
        return np.choose((position & 3).astype(np.intp), [a, b, c, d]).astype(np.uint32)

    def flops(self, result: TensorType, *operands: TensorType) -> int:
        return 100 * result.size


def select(condition: Tensor, a: Tensor | float, b: Tensor | float) -> Tensor:
    """`Select`, where one of the two values may be a plain number."""
    like = a if isinstance(a, Tensor) else b
    assert isinstance(like, Tensor)
    return Select()(condition, *(v if isinstance(v, Tensor) else like._like(v) for v in (a, b)))


def _power(x: np.ndarray, y: np.ndarray) -> Any:
    """For integers, a negative power is truncated towards zero."""
    if x.dtype.kind != "i":
        return np.power(x, y)
    return np.where(y >= 0, np.power(x, np.maximum(y, 0)), np.power(x, y & 1) * (np.abs(x) == 1))


def _log_or_zero(x: Tensor) -> Tensor:
    return log(select(x > 0, x, 1))


def _scipy(name: str) -> Callable[..., Any]:
    """SciPy is slow to load, and only the evaluator needs it."""
    return lambda x: getattr(import_module("scipy.special"), name)(x)


def _erf_slope(x: Tensor) -> Tensor:
    return exp(-x * x) * (2 / math.sqrt(math.pi))


def digamma(x: Tensor) -> Tensor:
    """The derivative of `lgamma`. It is composed, so it has derivatives of every order."""
    reflects = x < 0
    z = select(reflects, 1 - x, x)
    # From 10 upwards, these terms of the asymptotic series reach the precision of a double.
    far = z + 10
    small, series = 1 / (far * far), x._like(0)
    for term in (1 / 12, -691 / 32760, 1 / 132, -1 / 240, 1 / 252, -1 / 120, 1 / 12):
        series = (series + term) * small
    value = log(far) - 0.5 / far - series
    for step in range(10):
        value -= 1 / (z + step)
    fraction = select(reflects, x - rint(x), 0.25)
    mirrored = select(
        equal(fraction, x._like(0)), math.nan, value - math.pi / tan(math.pi * fraction)
    )
    return select(reflects, mirrored, value)


def _wrapping(c: str, integers: str = "iu") -> dict[str, str]:
    """C leaves signed overflow undefined, so integers do this arithmetic unsigned."""
    unsigned = c.format("convert_{U}({0})", "convert_{U}({1})")
    return {"f": c, integers: f"convert_{{T}}({unsigned})"}


# A CPU traps on dividing by zero, and on dividing the lowest integer by -1.
_SIGNED_QUOTIENT = """
if ({1} == 0 || {1} == -1)
    return ({U}){0} * ({U}){1};
return {0} / {1} - ({0} % {1} != 0 && ({0} < 0) != ({1} < 0));
"""
_SIGNED_REMAINDER = """
const {T} rest = {1} == 0 || {1} == -1 ? 0 : {0} % {1};
return rest != 0 && (rest < 0) != ({1} < 0) ? rest + {1} : rest;
"""
_FLOAT_REMAINDER = """
const {T} rest = fmod({0}, {1});
return rest == 0 ? copysign(rest, {1}) : (rest < 0) != ({1} < 0) ? rest + {1} : rest;
"""
_NEGATIVE_POWER = """
if ({1} < 0)
    return {0} != 1 && {0} != -1 ? 0 : {1} & 1 ? {0} : 1;"""
_POWER = """
{U} result = 1;
for ({U} square = {0}; {1} != 0; {1} >>= 1, square *= square)
    result *= {1} & 1 ? square : 1;
return result;
"""

# fmt: off
copy = Function("copy", np.asarray, {"biuf": "{0}"}, (lambda g, y, x: g,), cost=0)
negative = Function("negative", np.negative, _wrapping("-{0}", "i"), (lambda g, y, x: -g,))
absolute = Function(
    "absolute", np.abs,
    {"f": "fabs({0})", "iu": "{0} < ({T})0 ? convert_{T}(-convert_{U}({0})) : {0}"},
    (lambda g, y, x: g * sign(x),))
# Here and in relu, integers use built-ins: the comparisons crash rusticl 22.3 on int8.
sign: Function = Function(
    "sign", np.sign,
    {"f": "{0} > ({T})0 ? ({T})1 : {0} < ({T})0 ? ({T})-1 : {0}",
     "i": "clamp({0}, ({T})-1, ({T})1)", "u": "min({0}, ({T})1)"},
    (lambda g, y, x: y * 0,))
floor = Function("floor", np.floor, {"f": "floor({0})"})
ceil = Function("ceil", np.ceil, {"f": "ceil({0})"})
rint = Function("rint", np.rint, {"f": "rint({0})"})
sqrt = Function("sqrt", np.sqrt, {"f": "sqrt({0})"}, (lambda g, y, x: g * 0.5 / y,), cost=6)
exp: Function = Function("exp", np.exp, {"f": "exp({0})"}, (lambda g, y, x: g * y,), cost=20)
log = Function("log", np.log, {"f": "log({0})"}, (lambda g, y, x: g / x,), cost=25)
log1p = Function("log1p", np.log1p, {"f": "log1p({0})"}, (lambda g, y, x: g / (1 + x),), cost=30)
expm1 = Function("expm1", np.expm1, {"f": "expm1({0})"}, (lambda g, y, x: g * exp(x),), cost=30)
# Lane by lane: PoCL 3.1's vector sin and cos get small lanes wrong beside one of 2**23 or more.
sin = Function("sin", np.sin, {"f": "return sin({0});"}, (lambda g, y, x: g * cos(x),), cost=80)
cos: Function = Function(
    "cos", np.cos, {"f": "return cos({0});"}, (lambda g, y, x: -g * sin(x),), cost=80)
tan: Function = Function(
    "tan", np.tan, {"f": "return tan({0});"}, (lambda g, y, x: g * (1 + y * y),), cost=100)
asin = Function(
    "asin", np.arcsin, {"f": "asin({0})"}, (lambda g, y, x: g / sqrt(1 - x * x),), cost=40)
acos = Function(
    "acos", np.arccos, {"f": "acos({0})"}, (lambda g, y, x: -g / sqrt(1 - x * x),), cost=40)
atan = Function("atan", np.arctan, {"f": "atan({0})"}, (lambda g, y, x: g / (1 + x * x),), cost=40)
sinh = Function("sinh", np.sinh, {"f": "sinh({0})"}, (lambda g, y, x: g * cosh(x),), cost=60)
cosh: Function = Function(
    "cosh", np.cosh, {"f": "cosh({0})"}, (lambda g, y, x: g * sinh(x),), cost=60)
asinh = Function("asinh", np.arcsinh, {"f": "asinh({0})"}, (lambda g, y, x: g / cosh(y),), cost=60)
acosh = Function("acosh", np.arccosh, {"f": "acosh({0})"}, (lambda g, y, x: g / sinh(y),), cost=60)
atanh = Function(
    "atanh", np.arctanh, {"f": "atanh({0})"}, (lambda g, y, x: g / (1 - x * x),), cost=60)
erf = Function(
    "erf", _scipy("erf"), {"f": "erf({0})"}, (lambda g, y, x: g * _erf_slope(x),), cost=40)
erfc = Function(
    "erfc", _scipy("erfc"), {"f": "erfc({0})"}, (lambda g, y, x: -g * _erf_slope(x),), cost=80)
lgamma = Function(
    "lgamma", lambda x: np.where(np.isinf(x), np.inf, _scipy("gammaln")(x)),
    {"f": "return isinf({0}) ? ({T})INFINITY : lgamma({0});"},
    (lambda g, y, x: g * digamma(x),), cost=150)
tanh = Function("tanh", np.tanh, {"f": "tanh({0})"}, (lambda g, y, x: g * (1 - y * y),), cost=40)
sigmoid = Function(
    "sigmoid", lambda x: 1 / (1 + np.exp(-x)), {"f": "({T})1 / (({T})1 + exp(-{0}))"},
    (lambda g, y, x: g * y * (1 - y),), cost=25)
# The gradient reads the result, not the operand, so that the operand need never be stored.
relu = Function(
    "relu", lambda x: np.maximum(x, 0),
    {"f": "{0} < ({T})0 ? ({T})0 : {0}", "iu": "max({0}, ({T})0)"},
    (lambda g, y, x: select(y > 0, g, 0),))

add = Function(
    "add", np.add, _wrapping("{0} + {1}"), (lambda g, y, a, b: g, lambda g, y, a, b: g),
    host_kinds="c")
accumulate = RunningSum("accumulate", np.add, add.c)
subtract = Function(
    "subtract", np.subtract, _wrapping("{0} - {1}"), (lambda g, y, a, b: g, lambda g, y, a, b: -g))
multiply = Function(
    "multiply", np.multiply, _wrapping("{0} * {1}"),
    (lambda g, y, a, b: g * b, lambda g, y, a, b: g * a))
divide = Function(
    "divide", np.divide, {"f": "{0} / {1}"},
    (lambda g, y, a, b: g / b, lambda g, y, a, b: -g * y / b), cost=4)
# An integer divided by zero gives zero, and so does the remainder; a CheckDivisor reports it.
floor_divide = Function(
    "floor_divide", np.floor_divide,
    {"i": _SIGNED_QUOTIENT, "u": "return {1} ? {0} / {1} : 0;"}, cost=20)
floor_modulo = Function(
    "floor_modulo", np.mod,
    {"i": _SIGNED_REMAINDER, "u": "return {1} ? {0} % {1} : 0;", "f": _FLOAT_REMAINDER},
    (lambda g, y, a, b: g, lambda g, y, a, b: -g * floor(a / b)), cost=20)
power = Function(
    "power", _power, {"f": "pow({0}, {1})", "i": _NEGATIVE_POWER + _POWER, "u": _POWER},
    (lambda g, y, a, b: g * b * a ** select(equal(b, b._like(0)), 1, b - 1),
     lambda g, y, a, b: g * y * _log_or_zero(a)), cost=80)
# NaN wins, and a tie sends the gradient to the first operand.
maximum = Function(
    "maximum", np.maximum,
    {"f": "{0} > {1} || {0} != {0} ? {0} : {1}", "iu": "{0} > {1} ? {0} : {1}"},
    (lambda g, y, a, b: select(a >= b, g, 0), lambda g, y, a, b: select(a >= b, 0, g)))
minimum = Function(
    "minimum", np.minimum,
    {"f": "{0} < {1} || {0} != {0} ? {0} : {1}", "iu": "{0} < {1} ? {0} : {1}"},
    (lambda g, y, a, b: select(a <= b, g, 0), lambda g, y, a, b: select(a <= b, 0, g)))
atan2 = Function(
    "atan2", np.arctan2, {"f": "atan2({0}, {1})"},
    (lambda g, y, a, b: g * b / (a * a + b * b), lambda g, y, a, b: -g * a / (a * a + b * b)),
    cost=60)
# A shift by a negative amount, or by the type's width or more, pushes every bit out.
shift_right = Function(
    "shift_right", np.right_shift,
    {"u": "{1} < ({T}){bits} ? {0} >> {1} : ({T})0",
     "i": "{0} >> ({1} >= ({T})0 && {1} < ({T}){bits} ? {1} : ({T})({bits} - 1))"})
shift_left = Function(
    "shift_left", np.left_shift,
    {"iu": "convert_{U}({1}) < ({U}){bits} ? convert_{T}(convert_{U}({0}) << convert_{U}({1}))"
           " : ({T})0"})
bitwise_and = Function("bitwise_and", np.bitwise_and, {"iu": "{0} & {1}"})
bitwise_or = Function("bitwise_or", np.bitwise_or, {"iu": "{0} | {1}"})
bitwise_xor = Function("bitwise_xor", np.bitwise_xor, {"iu": "{0} ^ {1}"})

equal: Function = Function(
    "equal", np.equal, {"biuf": "{0} == {1}"}, predicate=True, host_kinds="cO")
not_equal = Function(
    "not_equal", np.not_equal, {"biuf": "{0} != {1}"}, predicate=True, host_kinds="cO")
less = Function("less", np.less, {"iuf": "{0} < {1}"}, predicate=True)
less_equal = Function("less_equal", np.less_equal, {"iuf": "{0} <= {1}"}, predicate=True)
logical_and = Function("logical_and", np.logical_and, {"b": "{0} && {1}"}, predicate=True)
logical_or = Function("logical_or", np.logical_or, {"b": "{0} || {1}"}, predicate=True)
logical_not = Function("logical_not", np.logical_not, {"b": "!{0}"}, predicate=True)
# fmt: on
