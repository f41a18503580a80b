"""Complex numbers and Fourier transforms, on pairs of real tensors.

An operator that only moves or adds elements needs nothing here: it is applied to each part.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from dataflow import dtypes
from dataflow.core.shapes import Size
from dataflow.core.tensor import Tensor
from dataflow.ops import complex_numbers as pairs
from dataflow.ops.arrays import stack
from dataflow.ops.complex_numbers import ARITHMETIC, Pair, parts, real_type
from dataflow.primitives import elementwise as each
from dataflow.primitives.elementwise import select
from dataflow.primitives.movement import sizes_of
from dataflow.signal.fourier import Fourier
from dataflow.signal.transforms import inverse_real_dft
from dataflow.torch.ops import creation, elementwise, products, reductions, shapes
from dataflow.torch.ops.elementwise import equals, is_nan, is_number
from dataflow.torch.ops.shapes import and_copies, moved
from dataflow.torch.registry import Call, converts


def on_complex(*operators: str) -> Any:
    return converts(*operators, on_complex=True)


def _pair(call: Call, value: Any, dtype: dtypes.DType | None = None) -> Pair:
    """The parts of a tensor or of a number, by default in the result's precision."""
    both = parts(value) if isinstance(value, Tensor) else (value.real, value.imag)
    real, imaginary = (call.operand(x, dtype or real_type(call.dtype)) for x in both)
    return real, imaginary


def _joined(both: Iterable[Tensor]) -> Tensor:
    real, imaginary = both
    return pairs.complex(real, imaginary)


def _whole(call: Call, value: Any) -> Tensor:
    return pairs.complex(*_pair(call, value))


def _is_real(value: Any) -> bool:
    return not (value.dtype.is_complex if isinstance(value, Tensor) else isinstance(value, complex))


def _by_parts(build: Callable[..., Tensor], *positions: int) -> Callable[..., Tensor]:
    """For an operator that is linear in the arguments at these positions together."""

    def convert(call: Call, *arguments: Any) -> Tensor:
        split = {at % len(arguments): _pair(call, arguments[at]) for at in positions}
        of_part = replace(call, is_part=True)
        real, imaginary = (
            build(of_part, *(split[at][x] if at in split else y for at, y in enumerate(arguments)))
            for x in (0, 1)
        )
        return pairs.complex(real, imaginary)

    return convert


on_complex("where")(_by_parts(elementwise.where, 1, 2))
on_complex("masked_fill")(_by_parts(elementwise.masked_fill, 0, 2))
on_complex("constant_pad_nd")(_by_parts(shapes.constant_pad, 0, 2))
on_complex("full", "full_like", "new_full", "fill", "scalar_tensor")(_by_parts(creation.full, -1))
on_complex("complex")(lambda call, real, imaginary: pairs.complex(real, imaginary))
on_complex("polar")(lambda call, r, angle: pairs.complex(r * each.cos(angle), r * each.sin(angle)))
on_complex("ones", "ones_like", "new_ones")(lambda call, *_: creation.filled(call, 1))
on_complex(*and_copies("view_as_real"))(lambda call, z: stack(parts(z), -1))
on_complex(*and_copies("view_as_complex"))(lambda call, x: pairs.complex(x[..., 0], x[..., 1]))
on_complex("prims::real")(lambda call, z: parts(z)[0])
on_complex("prims::imag")(lambda call, z: parts(z)[1])
on_complex("abs")(lambda call, z: abs(z))
on_complex("angle")(lambda call, z: each.atan2(*parts(z)[::-1]))
on_complex("exp")(lambda call, z: ARITHMETIC["exp"](z))
on_complex("log")(lambda call, z: _logarithm(z))
on_complex("isnan")(lambda call, z: each.logical_or(*map(is_nan, parts(z))))
on_complex("reciprocal")(lambda call, z: div(call, 1, z))

_CONJUGATES = (*and_copies("_conj"), "conj_physical", "_conj_physical")
_CONJUGATES += ("prims::conj", "prims::conj_physical")
converts(*_CONJUGATES)(shapes.same)
on_complex(*_CONJUGATES)(lambda call, z: pairs.conj(z))
converts(*and_copies("_neg_view"))(lambda call, x: -x)
on_complex("neg", *and_copies("_neg_view"))(lambda call, z: -z)


def _logarithm(z: Tensor) -> Tensor:
    return pairs.complex(each.log(abs(z)), each.atan2(*parts(z)[::-1]))


@on_complex("_to_copy", "prims::convert_element_type")
def to_copy(call: Call, x: Any, dtype: Any = None) -> Tensor:
    if call.dtype.is_bool:
        return ~equal(call, x, 0)
    return _whole(call, x) if call.dtype.is_complex else parts(x)[0]


@on_complex("copy")
def copy(call: Call, target: Tensor, source: Any, non_blocking: bool) -> Tensor:
    return shapes.expanded(to_copy(call, source), call.shape())


@on_complex("eq")
def equal(call: Call, x: Any, y: Any) -> Tensor:
    widths = (real_type(z.dtype) for z in (x, y) if isinstance(z, Tensor))
    dtype = dtypes.float64 if dtypes.float64 in widths else dtypes.float32
    return each.logical_and(*map(each.equal, _pair(call, x, dtype), _pair(call, y, dtype)))


@on_complex("ne")
def not_equal(call: Call, x: Any, y: Any) -> Tensor:
    return ~equal(call, x, y)


@on_complex("mul")
def mul(call: Call, x: Any, y: Any) -> Tensor:
    for factor, z in (x, y), (y, x):
        if _is_real(factor):
            scale = call.operand(factor, real_type(call.dtype))
            return _joined(part * scale for part in _pair(call, z))
    return _whole(call, x) * _whole(call, y)


@on_complex("div.Tensor", "div.Scalar")
def div(call: Call, x: Any, y: Any) -> Tensor:
    if _is_real(y):
        return _joined(part / call.operand(y, part.dtype) for part in _pair(call, x))
    return _whole(call, x) / _whole(call, y)


@on_complex("add")
def add(call: Call, x: Any, y: Any, alpha: Any = 1) -> Tensor:
    return _whole(call, x) + (_whole(call, y) if is_number(alpha, 1) else mul(call, y, alpha))


@on_complex("sub")
def sub(call: Call, x: Any, y: Any, alpha: Any = 1) -> Tensor:
    return add(call, x, y, -alpha)


@on_complex("rsub")
def rsub(call: Call, x: Any, y: Any, alpha: Any = 1) -> Tensor:
    return add(call, y, x, -alpha)


@on_complex("sgn")
def sgn(call: Call, z: Tensor) -> Tensor:
    size = abs(z)
    return div(call, z, select(equals(size, 0), 1, size))


@on_complex("pow")
def power(call: Call, base: Any, exponent: Any) -> Tensor:
    if is_number(exponent, 2):
        return mul(call, base, base)
    value = ARITHMETIC["exp"](mul(call, _logarithm(_whole(call, base)), exponent))
    at_zero = _pair(call, equal(call, _whole(call, exponent), 0))
    is_zero = equal(call, _whole(call, base), 0)
    return _joined(select(is_zero, *x) for x in zip(at_zero, parts(value), strict=True))


@on_complex("sqrt")
def sqrt(call: Call, z: Tensor) -> Tensor:
    return power(call, z, 0.5)


@on_complex("mm", "bmm")
def mm(call: Call, x: Tensor, y: Tensor) -> Tensor:
    (a, b), (c, d), real = parts(x), parts(y), replace(call, is_part=True)
    ac, bd, ad, bc = (products.mm(real, *pair) for pair in ((a, c), (b, d), (a, d), (b, c)))
    return pairs.complex(ac - bd, ad + bc)


@on_complex("linalg_vector_norm")
def vector_norm(call: Call, z: Tensor, *arguments: Any) -> Tensor:
    return reductions.vector_norm(call, abs(z), *arguments)


def _transformed(pair: Pair, dims: Sequence[int], direction: Any) -> Pair:
    for dim in dims:
        rows = stack([moved(x, dim, -1) for x in pair], -2)
        pair = _apart(Fourier(direction, sizes_of(rows)[-1])(rows), dim)
    return pair


def _apart(rows: Tensor, dim: int) -> Pair:
    return moved(rows[..., 0, :], -1, dim), moved(rows[..., 1, :], -1, dim)


def _normalised(call: Call, x: Tensor, lengths: Sequence[Size], normalization: int) -> Tensor:
    """It is divided by nothing, by the square root of the count of points, or by that count."""
    count = call.operand(math.prod(lengths), x.dtype)
    return x / (each.sqrt(count) if normalization == 1 else count) if normalization else x


@on_complex("_fft_c2c")
def fft(call: Call, z: Tensor, dims: Sequence[int], normalization: int, forward: bool) -> Tensor:
    pair = _transformed(parts(z), dims, "forward" if forward else "backward")
    lengths = [sizes_of(pair[0])[dim] for dim in dims]
    return _joined(_normalised(call, x, lengths, normalization) for x in pair)


@on_complex("_fft_r2c")
def rfft(call: Call, x: Tensor, dims: Sequence[int], normalization: int, onesided: bool) -> Tensor:
    if not onesided:
        return fft(call, x, dims, normalization, True)
    lengths = [sizes_of(x)[dim] for dim in dims]
    half = Fourier("from_real", lengths[-1])(moved(x, dims[-1], -1))
    half = _normalised(call, half, lengths, normalization)
    return pairs.complex(*_transformed(_apart(half, dims[-1]), dims[:-1], "forward"))


@on_complex("_fft_c2r")
def irfft(call: Call, z: Tensor, dims: Sequence[int], normalization: int, length: Size) -> Tensor:
    pair = _transformed(parts(z), dims[:-1], "backward")
    half = stack([moved(x, dims[-1], -1) for x in pair], -2)
    x = moved(inverse_real_dft(half, length, divides=False), -1, dims[-1])
    return _normalised(call, x, [sizes_of(x)[dim] for dim in dims], normalization)
