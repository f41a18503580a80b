"""Fourier transforms, as matrix products in float64, and the mel filter bank."""

from __future__ import annotations

import math

import dataflow as df
from dataflow.core.shapes import Size
from dataflow.core.tensor import Tensor
from dataflow.dtypes import DType
from dataflow.onnx.known import entry
from dataflow.onnx.registry import converts
from dataflow.ops.indexing.positions import as_position, counted, swapped
from dataflow.ops.precision import as_type
from dataflow.ops.sizes import larger
from dataflow.primitives import elementwise as each
from dataflow.primitives.axes import AxesLast
from dataflow.primitives.elementwise import select
from dataflow.primitives.indexing import Gather
from dataflow.primitives.movement import Reshape, sizes_of
from dataflow.primitives.shaping import provided_equal

# A real and an imaginary part.
Complex = tuple[Tensor, Tensor]
# A longer transform is made of two shorter ones, where its length is known and has factors.
_LONGEST_DIRECT, _LARGEST_FACTOR = 256, 4096


def _real(x: Size) -> Tensor:
    return as_type(x, df.float64)


def _turns(rows: Size, columns: Size, period: Size, sign: int) -> Complex:
    steps = each.floor_modulo(counted(rows)[:, None] * counted(columns), as_position(period))
    angles = _real(steps) * (sign * 2 * math.pi) / _real(period)
    return each.cos(angles), each.sin(angles)


def _transformed(z: Complex, sign: int) -> Complex:
    """Along the last axis, unscaled."""
    *leading, n = sizes_of(z[0])
    a = 1
    if isinstance(n, int) and n > _LONGEST_DIRECT:
        a = next(
            factor
            for factor in range(min(math.isqrt(n), _LARGEST_FACTOR), 0, -1)
            if n % factor == 0
        )
    if a == 1:
        (re, im), (cos, sin) = (part[None] for part in z), _turns(n, n, n, sign)
        return (re @ cos - im @ sin)[0], (re @ sin + im @ cos)[0]
    # Cooley and Tukey's split of the elements into `a` rows.
    re, im = (swapped(Reshape((*leading, a, n // a))(part), -1, -2) for part in z)
    (re, im), (cos, sin) = _transformed((re, im), sign), _turns(n // a, a, n, sign)
    turned = swapped(re * cos - im * sin, -1, -2), swapped(re * sin + im * cos, -1, -2)
    re, im = (Reshape((*leading, n))(swapped(x, -1, -2)) for x in _transformed(turned, sign))
    return re, im


def _parts(x: Tensor, axis: int) -> Complex:
    """Of a tensor that has a real part, and perhaps an imaginary one, along a late axis."""
    pads = [(0, 0)] * x._type.rank
    pads[axis] = (0, 2 - sizes_of(x)[axis])
    re, im = df.unstack(df.pad(_real(x), pads), 2, axis)
    return re, im


def _fitted(x: Tensor, length: Size) -> Tensor:
    missing = larger(length - sizes_of(x)[-1], 0)
    return df.pad(x, [*[(0, 0)] * (x._type.rank - 1), (0, missing)])[..., :length]


@converts("DFT")
def dft(
    x: Tensor,
    length: Tensor | None = None,
    along: Tensor | None = None,
    *,
    inverse: int,
    onesided: int,
    axis: int = -2,
) -> Tensor:
    axes = (axis if along is None else entry(along),)
    signals = AxesLast(axes)(x)
    re, im = _parts(signals, -2)
    given, is_real = sizes_of(re)[-1], inverse and onesided
    n = entry(length) if length is not None else 2 * (given - 1) if is_real else given
    re, im = _fitted(re, n), _fitted(im, n)
    if is_real:
        # Each frequency below the middle stands for its mirror image too.
        twice = 2 * counted(n)
        share = _real(df.sign(n - twice) + 1) - _real(df.equal(twice, 0))
        re, im = re * share, im * share
    parts = _transformed((re, im), 1 if inverse else -1)
    result = df.stack(parts[:1] if is_real else parts, -2)
    if inverse:
        result /= _real(n)
    elif onesided:
        result = result[..., : n // 2 + 1]
    return as_type(AxesLast(axes, back=True)(result), x.dtype)


@converts("STFT", settings=[2])
def stft(
    x: Tensor,
    step: Tensor,
    window: Tensor | None = None,
    length: Tensor | None = None,
    *,
    onesided: int,
) -> Tensor:
    x = df.expand_dims(x, 2) if x._type.rank == 2 else x
    total, hop = sizes_of(x)[1], entry(step)
    n = entry(length) if length is not None else total if window is None else sizes_of(window)[0]
    positions = counted((total - n) // hop + 1, 0, hop)[:, None] + counted(n)
    frames = _real(Gather(1)(x, positions))
    if window is not None:
        complaint = "The window has {} elements, but a frame has {}."
        frames *= _real(provided_equal(window, sizes_of(window)[0], n, complaint))[:, None]
    spectra = df.stack(_transformed(_parts(frames, -1), -1), -1)
    return as_type(spectra[:, :, : n // 2 + 1] if onesided else spectra, x.dtype)


@converts("MelWeightMatrix", settings=[3, 4])
def mel_weights(
    bands: Tensor,
    length: Tensor,
    rate: Tensor,
    low: Tensor,
    high: Tensor,
    *,
    output_datatype: DType,
) -> Tensor:
    count, n = entry(bands), entry(length)
    first, last = (each.log1p(_real(hertz) / 700) for hertz in (low, high))
    mels = first + _real(counted(count + 2)) * (last - first) / _real(count + 2)
    edges = each.floor(_real(n + 1) * 700 * each.expm1(mels) / _real(rate))
    left, peak, right, bins = (
        edges[:-2],
        edges[1:-1],
        edges[2:],
        _real(counted(n // 2 + 1))[:, None],
    )
    slopes = select(bins < peak, (bins - left) / (peak - left), (right - bins) / (right - peak))
    inside = select((bins > left) & (bins < right), slopes, 0)
    return as_type(select(df.equal(bins, peak), 1, inside), output_datatype)
