"""Rules for elementwise functions, reductions, scans and products."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from dataflow.dtypes import kind_of
from dataflow.onnx.exporting.table import rule, working
from dataflow.onnx.exporting.writer import UnexportableError, Value, Writer
from dataflow.primitives import elementwise as each
from dataflow.primitives.matmul import MatMul
from dataflow.primitives.reduction import ArgReduce, Reduce, SumLike
from dataflow.primitives.scan import Scan

_NAMESAKES = """sign floor ceil sqrt exp log sin cos tan asin acos atan sinh cosh asinh acosh atanh
erf tanh sigmoid add equal less"""
_OPERATORS = {name: name.capitalize() for name in _NAMESAKES.split()} | {
    "copy": "Identity",
    "negative": "Neg",
    "absolute": "Abs",
    "rint": "Round",
    "subtract": "Sub",
    "multiply": "Mul",
    "divide": "Div",
    "power": "Pow",
    "maximum": "Max",
    "minimum": "Min",
    "bitwise_and": "BitwiseAnd",
    "bitwise_or": "BitwiseOr",
    "bitwise_xor": "BitwiseXor",
    "less_equal": "LessOrEqual",
    "logical_and": "And",
    "logical_or": "Or",
    "logical_not": "Not",
}
_REDUCTIONS = {
    each.add: "ReduceSum",
    each.multiply: "ReduceProd",
    each.maximum: "ReduceMax",
    each.minimum: "ReduceMin",
    each.logical_and: "ReduceMin",
    each.logical_or: "ReduceMax",
}


def _log1p(w: Writer, x: Value) -> Value:
    """The quotient undoes the rounding of the sum."""
    total = x + 1
    logarithm = w("Log", total)
    near = w.where(total.equals(1), x, logarithm * (x / (total - 1)))
    return w.where(x > 1, logarithm, near)


def _expm1(w: Writer, x: Value) -> Value:
    half = w("Tanh", x * 0.5)
    return w.where(w("Abs", x) < 1, 2 * half / (1 - half), w("Exp", x) - 1)


def _atan2(w: Writer, y: Value, x: Value) -> Value:
    def is_negative(v: Value) -> Value:
        return (v < 0) | (w("Reciprocal", v) < 0)

    rise, run = w("Abs", y), w("Abs", x)
    slope = w.where(rise.equals(run), w("Sign", rise), rise / run)
    angle = w("Atan", slope)
    angle = w.where(is_negative(x), math.pi - angle, angle)
    return w.where(is_negative(y), w("Neg", angle), angle)


def _floor_divide(w: Writer, a: Value, b: Value) -> Value:
    if a.dtype.kind == "u":
        return a / b
    # A CPU traps on dividing the lowest integer by -1.
    flips = b.equals(-1)
    safe = w.where(flips, 1, b)
    quotient = a / safe
    rounded_up = ~(quotient * safe).equals(a) & ((a < 0) ^ (b < 0))
    return w.where(flips, 0 - a, quotient - rounded_up.cast(a.dtype))


def _floor_modulo(w: Writer, a: Value, b: Value) -> Value:
    if a.dtype.kind != "f":
        return a % (w.where(b.equals(-1), 1, b) if a.dtype.kind == "i" else b)
    rest = w("Mod", a, b, fmod=1)
    return w.where(~rest.equals(0) & ((rest < 0) ^ (b < 0)), rest + b, rest)


def _shift(direction: str, w: Writer, x: Value, by: Value) -> Value:
    """ONNX shifts only unsigned types, and by less than their width."""
    bits, amount = x.cast(np.uint64), by.cast(np.int64)
    inside = (amount >= 0) & (amount < 64)
    sign = w.value(0, np.uint64)
    if direction == "RIGHT" and x.dtype.kind == "i":
        sign = (0 - (x < 0).cast(np.int64)).cast(np.uint64)
    steps = w.where(inside, amount, 0).cast(np.uint64)
    moved = w("BitShift", w("BitwiseXor", bits, sign), steps, direction=direction)
    return w("BitwiseXor", w.where(inside, moved, 0), sign)


_COMPOSED: dict[str, Callable[..., Value]] = {
    "relu": lambda w, x: w("Relu", x) if x.dtype == np.float32 else w("Max", x, 0),
    "not_equal": lambda w, a, b: ~a.equals(b),
    "erfc": lambda w, x: 1 - w("Erf", x),
    "log1p": _log1p,
    "expm1": _expm1,
    "atan2": _atan2,
    "floor_divide": _floor_divide,
    "floor_modulo": _floor_modulo,
    "shift_left": partial(_shift, "LEFT"),
    "shift_right": partial(_shift, "RIGHT"),
}


@rule(each.Function)
def _function(w: Writer, function: each.Function, *operands: Value) -> Value:
    values = [x if x.dtype == bool else working(x) for x in operands]
    if function.name in _OPERATORS:
        return w(_OPERATORS[function.name], *values)
    if function.name in _COMPOSED:
        return _COMPOSED[function.name](w, *values)
    raise UnexportableError(f"ONNX has no {function.name}.")


@rule(each.Select)
def _select(w: Writer, _: Any, condition: Value, a: Value, b: Value) -> Value:
    return w.where(condition, a, b)


@rule(each.Cast)
def _cast(w: Writer, cast: each.Cast, x: Value) -> Value:
    dtype = cast.dtype
    if kind_of(x.dtype) != "f" or not dtype.is_integer:
        return x.cast(dtype.dtype)
    # ONNX leaves undefined what does not fit.
    x = working(x)
    inside = w.where(w("IsNaN", x), 0, x).cast(dtype.dtype)
    inside = w.where(x <= float(dtype.min), dtype.min, inside)
    return w.where(x >= float(dtype.max), dtype.max, inside)


@rule(each.Philox)
def _random_bits(w: Writer, _: Any, position: Value, count: Value, key: Value) -> Value:
    """The runtime's own random numbers, since a model keeps no count of its runs."""
    like = position.cast(np.float32)
    high, low = (
        w("Min", w("RandomUniformLike", like, high=65536.0), 65535).cast(np.int64) for _ in range(2)
    )
    return high * 65536 + low


@rule(Reduce)
def _reduce(w: Writer, reduce: Reduce, x: Value) -> Value:
    if reduce.axes is not None and not len(reduce.axes):
        return x
    axes = reduce.axes
    if axes is not None and x.shape is not None:
        # onnxruntime ignores the negative axes of an empty tensor.
        axes = [axis % x.rank for axis in axes]
    wraps = reduce.combine in (each.add, each.multiply)
    result = w(_REDUCTIONS[reduce.combine], working(x, wraps), axes and w.vector(axes))
    return result > 0 if x.dtype == bool else result


@rule(ArgReduce)
def _arg_reduce(w: Writer, find: ArgReduce, x: Value) -> Value:
    return w("ArgMax" if find.largest else "ArgMin", working(x), dtype=np.int64, axis=find.axis)


@rule(SumLike)
def _sum_like(w: Writer, _: Any, x: Value, like: Value) -> Value:
    sizes = [1] * (x.rank - like.rank) + like.sizes
    if any(isinstance(size, Value) for size in sizes):
        axes = w("NonZero", w.vector(sizes).equals(1), dtype=np.int64).reshaped([-1])
    else:
        axes = w.vector([axis for axis, size in enumerate(sizes) if size == 1])
    total = w("ReduceSum", working(x, moves=True), axes, noop_with_empty_axes=1)
    return total.reshaped(like.sizes)


@rule(MatMul)
def _product(w: Writer, product: MatMul, a: Value, b: Value) -> Value:
    def oriented(x: Value, flips: bool) -> Value:
        rank = x.rank
        return working(x.transposed(*range(rank - 2), rank - 1, rank - 2) if flips else x, True)

    return w("MatMul", oriented(a, product.transpose_a), oriented(b, product.transpose_b))


@rule(Scan)
def _scan(w: Writer, scan: Scan, *operands: Value) -> Value:
    lines = [working(x, moves=True) for x in operands]
    dtype, reverse = lines[0].dtype, int(scan.reverse)
    if scan.of == "sum":
        axis = w.value(scan.axis)
        return w("CumSum", lines[0], axis, exclusive=int(scan.exclusive), reverse=reverse)
    along = scan.axis % operands[0].rank
    rest = [size for axis, size in enumerate(operands[0].sizes) if axis != along]
    first = w.value({"product": 1, "logsumexp": -np.inf}.get(scan.of, 0), dtype).expanded(rest)
    w.open()
    so_far, *row = (w.fresh(dtype) for _ in range(1 + len(lines)))
    if scan.of == "logsumexp":
        top, gap = w("Max", so_far, row[0]), w("Abs", so_far - row[0])
        gap = w.where(so_far.equals(row[0]), 0, gap)
        total = top + _log1p(w, w("Exp", w("Neg", gap)))
    else:
        total = so_far * row[0] + row[1] if scan.of == "recurrence" else so_far * row[0]
    body = w.close_with([so_far, *row], [total, so_far if scan.exclusive else total])
    return w.node(
        "Scan",
        [first, *lines],
        [dtype, dtype],
        body=body,
        num_scan_inputs=len(lines),
        scan_input_axes=[along] * len(lines),
        scan_input_directions=[reverse] * len(lines),
        scan_output_axes=[along],
        scan_output_directions=[reverse],
    )[1]
