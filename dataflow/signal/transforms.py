"""Fourier transforms over the last axis, or the last two."""

from __future__ import annotations

from typing import Any

from dataflow import dtypes
from dataflow.core.shapes import Size, replaced
from dataflow.core.tensor import Tensor
from dataflow.errors import BadTypeError, BadValueError
from dataflow.linalg.matrices import matrix_transpose
from dataflow.ops.arrays import stack
from dataflow.ops.complex_numbers import Complex, Pair, parts
from dataflow.ops.composite import composite
from dataflow.ops.creation import convert_to_tensor
from dataflow.ops.indexing.positions import counted
from dataflow.ops.precision import as_type
from dataflow.ops.sizes import as_sizes, smaller
from dataflow.primitives.elementwise import select
from dataflow.primitives.movement import Pad, Slice, sizes_of, spans_along
from dataflow.signal.fourier import Fourier


def resized(x: Tensor, length: Size, axis: int = -1) -> Tensor:
    """Cut short, or with zeros after it."""
    sizes, axis = sizes_of(x), axis % x._type.rank
    spans = spans_along(len(sizes), axis, 0, smaller(sizes[axis], length))
    return Pad(spans, replaced(sizes, axis, length))(Slice(spans)(x))


def _operand(value: Any, axes: int, is_complex: bool) -> Tensor:
    plain = dtypes.complex64 if is_complex else dtypes.float32
    is_typed = hasattr(value, "dtype") or (isinstance(value, list) and hasattr(value[0], "dtype"))
    x = convert_to_tensor(value, None if is_typed else plain)
    if x.dtype.is_complex != is_complex:
        wanted = "complex" if is_complex else "real"
        raise BadTypeError(f"It takes {wanted} numbers, not {x.dtype}. Convert with df.cast.")
    if x._type.rank < axes:
        raise BadValueError(f"It takes at least {axes} axes.")
    return x


def _lengths(given: Any, default: tuple[Size, ...]) -> tuple[Size, ...]:
    lengths = default if given is None else as_sizes(given)
    if len(lengths) != len(default):
        raise BadValueError(f"`fft_length` takes {len(default)} numbers, not {len(lengths)}.")
    return lengths


def _apart(x: Tensor) -> Pair:
    return x[..., 0, :], x[..., 1, :]


def _swapped(pair: Pair) -> Pair:
    return matrix_transpose(pair[0]), matrix_transpose(pair[1])


def complex_dft(x: Tensor, inverse: bool) -> Tensor:
    """Along the last axis of [..., 2, length]: the real parts, and then the imaginary ones."""
    length = sizes_of(x)[-1]
    result = Fourier("backward" if inverse else "forward", length)(x)
    return result / as_type(length, result.dtype) if inverse else result


def real_dft(x: Tensor, length: Size) -> Tensor:
    """From [..., any length], which is cut or padded, to [..., 2, length // 2 + 1]."""
    return Fourier("from_real", length)(resized(x, length))


def inverse_real_dft(x: Tensor, length: Size, *, divides: bool = True) -> Tensor:
    count = length // 2 + 1
    # Each frequency stands for its mirror image too, unless that is itself.
    bins = counted(count)
    times = select((bins > 0) & (bins * 2 < length), x._like(2), 1)
    weights = times / as_type(length, x.dtype) if divides else times
    return Fourier("to_real", length)(resized(x, count) * weights)


def _complex(pair: Pair, inverse: bool) -> Pair:
    return _apart(complex_dft(stack(pair, -2), inverse))


def _down_columns(pair: Pair, inverse: bool) -> Pair:
    return _swapped(_complex(_swapped(pair), inverse))


@composite("FFT")
def fft(input: Any, name: str | None = None) -> Tensor:
    """The discrete Fourier transform of complex numbers, over the last axis."""
    return Complex()(*_complex(parts(_operand(input, 1, True)), False))


@composite("IFFT")
def ifft(input: Any, name: str | None = None) -> Tensor:
    """The inverse of `fft`."""
    return Complex()(*_complex(parts(_operand(input, 1, True)), True))


@composite("FFT2D")
def fft2d(input: Any, name: str | None = None) -> Tensor:
    """`fft` over the last two axes."""
    return Complex()(*_down_columns(_complex(parts(_operand(input, 2, True)), False), False))


@composite("IFFT2D")
def ifft2d(input: Any, name: str | None = None) -> Tensor:
    """The inverse of `fft2d`."""
    return Complex()(*_down_columns(_complex(parts(_operand(input, 2, True)), True), True))


@composite("rfft")
def rfft(input_tensor: Any, fft_length: Any = None, name: str | None = None) -> Tensor:
    """The first `n // 2 + 1` frequencies of real numbers, cut or padded to `fft_length`, `[n]`."""
    x = _operand(input_tensor, 1, False)
    return Complex()(*_apart(real_dft(x, *_lengths(fft_length, sizes_of(x)[-1:]))))


@composite("irfft")
def irfft(input_tensor: Any, fft_length: Any = None, name: str | None = None) -> Tensor:
    """The inverse of `rfft`. Without `fft_length`, the length is taken to be even."""
    x = stack(parts(_operand(input_tensor, 1, True)), -2)
    return inverse_real_dft(x, *_lengths(fft_length, (2 * (sizes_of(x)[-1] - 1),)))


@composite("rfft2d")
def rfft2d(input_tensor: Any, fft_length: Any = None, name: str | None = None) -> Tensor:
    """`rfft` over the last axis, and `fft` over the one before."""
    x = _operand(input_tensor, 2, False)
    rows, columns = _lengths(fft_length, sizes_of(x)[-2:])
    return Complex()(*_down_columns(_apart(real_dft(resized(x, rows, -2), columns)), False))


@composite("irfft2d")
def irfft2d(input_tensor: Any, fft_length: Any = None, name: str | None = None) -> Tensor:
    """The inverse of `rfft2d`."""
    real, imaginary = parts(_operand(input_tensor, 2, True))
    height, bins = sizes_of(real)[-2:]
    rows, columns = _lengths(fft_length, (height, 2 * (bins - 1)))
    pair = resized(real, rows, -2), resized(imaginary, rows, -2)
    return inverse_real_dft(stack(_down_columns(pair, True), -2), columns)
