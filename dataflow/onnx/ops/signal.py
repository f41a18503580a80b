"""Fourier transforms, in float64, and the mel filter bank."""

from __future__ import annotations

import dataflow as df
from dataflow.core.shapes import Size
from dataflow.core.tensor import Tensor
from dataflow.dtypes import DType
from dataflow.onnx.known import entry
from dataflow.onnx.registry import converts
from dataflow.ops.indexing.positions import counted, swapped
from dataflow.ops.precision import as_type
from dataflow.primitives import elementwise as each
from dataflow.primitives.axes import AxesLast
from dataflow.primitives.elementwise import select
from dataflow.primitives.indexing import Gather
from dataflow.primitives.movement import sizes_of
from dataflow.primitives.shaping import provided_equal
from dataflow.signal.transforms import complex_dft, inverse_real_dft, real_dft, resized


def _real(x: Size) -> Tensor:
    return as_type(x, df.float64)


def _transformed(x: Tensor, length: Size, inverse: int, onesided: int) -> Tensor:
    """Of [..., parts, any length]: a real part, and perhaps an imaginary one."""
    if x._type.shape[-2] == 1 and onesided and not inverse:
        return real_dft(df.squeeze(x, -2), length)
    x = df.pad(x, [*[(0, 0)] * (x._type.rank - 2), (0, 2 - sizes_of(x)[-2]), (0, 0)])
    if onesided and inverse:
        return df.expand_dims(inverse_real_dft(x, length), -2)
    result = complex_dft(resized(x, length), bool(inverse))
    return result[..., : length // 2 + 1] if onesided else result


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
    signals = _real(AxesLast(axes)(x))
    given = sizes_of(signals)[-1]
    n = entry(length) if length is not None else 2 * (given - 1) if inverse and onesided else given
    result = _transformed(signals, n, inverse, onesided)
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
    spectra = _transformed(swapped(frames, -1, -2), n, inverse=0, onesided=onesided)
    return as_type(swapped(spectra, -1, -2), x.dtype)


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
