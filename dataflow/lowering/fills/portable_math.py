"""The functions of the Box-Muller transform, from additions, multiplications and bit operations.

Drivers round their own logarithms, roots and sines differently, but those operations alike. These
err by two units in the last place at most, in float32 and in float64, within their `DOMAINS`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import partial

import numpy as np

from dataflow import dtypes
from dataflow.lowering.fills.terms import Term, apply
from dataflow.primitives import elementwise as each
from dataflow.primitives.base import Primitive

# The second term is what a double lacks of it.
_HALF_PI = Fraction(math.pi / 2) + Fraction(6.123233995736766e-17)


def log(x: Term) -> Term:
    """x is 2^e (1 + f), with 1 + f near 1, and log(1 + f) is 2 atanh(f / (2 + f))."""
    digits = np.finfo(x.dtype.dtype).nmant
    bits = _bits(x)
    least = np.array(math.sqrt(0.5), x.dtype.dtype).view(bits.dtype.dtype).item()
    exponent = apply(each.shift_right, bits - least, digits)
    f = apply(each.Bitcast(x.dtype), bits - apply(each.shift_left, exponent, digits)) - 1
    divisor = f + 2
    # Newton's method, from the reciprocal of the middle of the divisor's range.
    reciprocal = (2 - divisor * 0.4853) * 0.4853
    for _ in range(_by_precision(x, 3, 4)):
        reciprocal = (2 - divisor * reciprocal) * reciprocal
    s = f * reciprocal
    square = s * s
    tail = _series(square, [2 / (2 * k + 3) for k in range(_by_precision(x, 4, 10))])
    return apply(each.Cast(x.dtype), exponent) * math.log(2) + (f - s * (f - tail))


def sqrt(x: Term) -> Term:
    """Newton's method for the reciprocal root. Halving the exponent gives it within 4%."""
    info = np.finfo(x.dtype.dtype)
    magic = int(1.5 * (info.maxexp - 1.045) * 2**info.nmant)
    halved = apply(each.shift_right, _bits(apply(each.absolute, x)), 1)
    inverse, half = apply(each.Bitcast(x.dtype), magic - halved), x * 0.5
    for _ in range(_by_precision(x, 2, 3)):
        inverse = inverse * (1.5 - half * inverse * inverse)
    root = x * inverse
    return root + (x - root * root) * inverse * 0.5


def _sine(x: Term, quarter_turns: int) -> Term:
    """Taylor's series about the nearest multiple of π/2."""
    digits = np.finfo(x.dtype.dtype).nmant
    # Adding this rounds to a whole number, which then lies in the low bits.
    shifter = 1.5 * 2**digits
    shifted = x * (2 / math.pi) + shifter
    multiple, rest = shifted - shifter, _HALF_PI
    # π/2 in parts that are short enough for their multiples to be exact (Cody and Waite).
    for scale in (2 ** (part * (digits - 4)) for part in (1, 2, 3)):
        part = Fraction(round(rest * scale), scale)
        x, rest = x - multiple * float(part), rest - part
    square, orders = x * x, range(1, _by_precision(x, 6, 9))
    sine = x + x * _series(square, [(-1) ** k / math.factorial(2 * k + 1) for k in orders])
    cosine = _series(square, [(-1) ** k / math.factorial(2 * k) for k in orders]) + 1
    quadrant = _bits(shifted) + quarter_turns
    is_even, is_upper = (apply(each.equal, apply(each.bitwise_and, quadrant, n), 0) for n in (1, 2))
    value = apply(each.Select(), is_even, sine, cosine)
    return apply(each.Select(), is_upper, value, apply(each.negative, value))


def _series(x: Term, coefficients: Sequence[float]) -> Term:
    """The first multiplies x, the second its square, and so on."""
    total = x * coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        total = (total + coefficient) * x
    return total


def _bits(x: Term) -> Term:
    return apply(each.Bitcast(dtypes.int32 if x.dtype is dtypes.float32 else dtypes.int64), x)


def _by_precision(x: Term, single: int, double: int) -> int:
    return single if x.dtype is dtypes.float32 else double


# For each primitive: its stand-in, and the least and the greatest operand that it takes.
DOMAINS: dict[Primitive, tuple[Callable[[Term], Term], float, float]] = {
    each.log: (log, 1e-37, 1e37),
    each.sqrt: (sqrt, 0.0, 1e37),
    each.sin: (partial(_sine, quarter_turns=0), -10.0, 10.0),
    each.cos: (partial(_sine, quarter_turns=1), -10.0, 10.0),
}
