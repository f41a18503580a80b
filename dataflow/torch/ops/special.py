"""Special functions, and those of a float's own bits. The rarer ones run on the host."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np

from dataflow import dtypes
from dataflow.core.tensor import Tensor
from dataflow.errors import UnimplementedError
from dataflow.ops.math import is_finite
from dataflow.primitives import elementwise as each
from dataflow.primitives.elementwise import Bitcast, Cast, select
from dataflow.primitives.special import Special
from dataflow.torch.ops.elementwise import bits_of, copysign, equals, is_nan, of_operands
from dataflow.torch.registry import Call, converts


def _inverse_error(x: Tensor, rest: Tensor) -> Tensor:
    """The `y >= 0` with `erf(y) == x`, where `rest` is `1 - x` without its rounding.

    It starts from Winitzki's approximation (2008), and takes steps of Halley's method.
    """
    is_central = x < 0.5
    logarithm = select(is_central, each.log1p(-x * x), each.log(rest * (1 + x)))
    middle = 2 / (math.pi * 0.147) + logarithm / 2
    y = each.sqrt(each.relu(each.sqrt(middle * middle - logarithm / 0.147) - middle))
    for _ in range(5 if x.dtype is dtypes.float64 else 3):
        miss = select(is_central, each.erf(y) - x, rest - each.erfc(y))
        half = each.exp(y * y / 2)
        step = miss * half * half * (math.sqrt(math.pi) / 2)
        y = y - step / (1 + y * step)
    return select(equals(rest, 0), math.inf, y)


def _erfinv(x: Tensor) -> Tensor:
    return copysign(_inverse_error(abs(x), 1 - abs(x)), x)


def _ndtri(p: Tensor) -> Tensor:
    x = 2 * p - 1
    return copysign(_inverse_error(abs(x), 2 * each.minimum(p, 1 - p)), x) * math.sqrt(2)


def _erfcx(x: Tensor) -> Tensor:
    """From 4 on, Laplace's continued fraction."""
    tail = x
    for term in range(24 if x.dtype is dtypes.float64 else 8, 0, -1):
        tail = x + term / 2 / tail
    return select(x < 4, each.exp(x * x) * each.erfc(x), 1 / math.sqrt(math.pi) / tail)


def _digamma(x: Tensor) -> Tensor:
    return select(equals(x, 0), -1 / x, each.digamma(x))


def _spherical_j0(x: Tensor) -> Tensor:
    return select(equals(x, 0), 1, select(equals(abs(x), math.inf), 0, each.sin(x) / x))


of_operands(_digamma, "digamma", "prims::digamma")
of_operands(_erfinv, "erfinv", "prims::erf_inv")
of_operands(_ndtri, "special_ndtri", "prims::ndtri")
of_operands(_erfcx, "special_erfcx", "prims::erfcx")
of_operands(_spherical_j0, "special_spherical_bessel_j0", "prims::spherical_bessel_j0")
of_operands(lambda x: copysign(abs(x) ** (1 / 3), x), "prims::cbrt")
of_operands(lambda x: select(is_nan(x), x, select(x < 0, x._like(math.pi), 0)), "angle")

# By SciPy's name.
_ON_HOST = {
    "airy_ai": "special_airy_ai",
    "gammainc": "igamma prims::igamma",
    "gammaincc": "igammac prims::igammac",
    "gcd": "gcd prims::gcd",
    "i0": "i0 special_modified_bessel_i0 prims::bessel_i0",
    "i0e": "special_i0e prims::bessel_i0e",
    "i1": "special_i1 special_modified_bessel_i1 prims::bessel_i1",
    "i1e": "special_i1e prims::bessel_i1e",
    "j0": "special_bessel_j0 prims::bessel_j0",
    "j1": "special_bessel_j1 prims::bessel_j1",
    "k0": "special_modified_bessel_k0",
    "k0e": "special_scaled_modified_bessel_k0",
    "k1": "special_modified_bessel_k1",
    "k1e": "special_scaled_modified_bessel_k1",
    "y0": "special_bessel_y0",
    "y1": "special_bessel_y1",
    "zeta": "special_zeta prims::zeta",
}
for _name, _operators in _ON_HOST.items():
    of_operands(Special(_name), *_operators.split())


@converts("polygamma")
def polygamma(call: Call, order: int, x: Tensor) -> Tensor:
    if not order:
        return _digamma(call.operand(x))
    return Special("polygamma")(call.operand(order, dtypes.int64), call.operand(x))


def _chebyshev(kind: str, degree: Tensor, x: Tensor) -> Tensor:
    """The third and the fourth kind are a difference and a sum of the second."""
    if kind in "tu":
        return Special(f"eval_cheby{kind}")(degree, x)
    this, last = (Special("eval_chebyu")(n, x) for n in (degree, degree - 1))
    return this - last if kind == "v" else this + last


def _polynomial(name: str, evaluate: Any, is_shifted: bool = False) -> None:
    @converts(f"special_{name}")
    def convert(call: Call, x: Any, n: Any) -> Tensor:
        point, degree = call.operand(x), call.operand(n, dtypes.int64)
        value = evaluate(each.relu(degree), point * 2 - 1 if is_shifted else point)
        return select(degree > 0, value, call.operand(equals(degree, 0)))


for _kind in "tuvw":
    _polynomial(f"chebyshev_polynomial_{_kind}", partial(_chebyshev, _kind))
    _polynomial(f"shifted_chebyshev_polynomial_{_kind}", partial(_chebyshev, _kind), True)
_polynomial("hermite_polynomial_h", Special("eval_hermite"))
_polynomial("hermite_polynomial_he", Special("eval_hermitenorm"))
_polynomial("laguerre_polynomial_l", Special("eval_laguerre"))
_polynomial("legendre_polynomial_p", Special("eval_legendre"))


@converts("nextafter", "prims::nextafter")
def nextafter(call: Call, start: Tensor, target: Tensor) -> Tensor:
    if call.result.itemsize == 2:
        raise UnimplementedError("It takes no float16 or bfloat16. Use float32.")
    x, y = call.operands(start, target)
    bits = bits_of(x)
    moved = Bitcast(x.dtype)(select(each.equal(x < y, x > 0), bits + 1, bits - 1))
    tiniest = copysign(x._like(np.finfo(x.dtype.dtype).smallest_subnormal), y)
    moved = select(each.equal(x, y), y, select(equals(x, 0), tiniest, moved))
    return select(is_nan(x) | is_nan(y), math.nan, moved)


@converts("frexp", "prims::frexp")
def frexp(call: Call, given: Tensor) -> list[Tensor]:
    x = call.operand(given)
    limits = np.finfo(x.dtype.dtype)
    is_subnormal = abs(x) < limits.smallest_normal
    bits = bits_of(abs(select(is_subnormal, x * 2.0**limits.nmant, x)))
    field, half = each.shift_right(bits, bits._like(limits.nmant)), -limits.minexp
    fraction = Bitcast(x.dtype)(bits - (field - half) * 2**limits.nmant)
    exponent = Cast(dtypes.int32)(
        field - select(is_subnormal, bits._like(half + limits.nmant), half)
    )
    is_plain = is_finite(x) & ~equals(x, 0)
    return [select(is_plain, copysign(fraction, x), x), select(is_plain, exponent, 0)]
