"""Frames, windows, short-time transforms and the mel scale."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from dataflow import dtypes
from dataflow.core import shapes
from dataflow.core.shapes import Size
from dataflow.core.tensor import Tensor
from dataflow.errors import BadTypeError, BadValueError
from dataflow.ops.arrays import pad, reshape, tile
from dataflow.ops.composite import composite
from dataflow.ops.creation import constant, convert_to_tensor
from dataflow.ops.precision import as_type, working_type
from dataflow.ops.reductions import reduce_sum
from dataflow.ops.sizes import as_int, as_size, larger
from dataflow.primitives import elementwise as each
from dataflow.primitives.elementwise import select
from dataflow.primitives.indexing import Gather, ScatterAdd
from dataflow.primitives.movement import sizes_of
from dataflow.primitives.shaping import provided_equal
from dataflow.primitives.sources import Iota
from dataflow.signal.transforms import irfft, resized, rfft

Window = Callable[..., Tensor]


def _positive(x: Tensor, name: str, value: Any) -> tuple[Tensor, Size]:
    size = as_size(value)
    return provided_equal(x, size, larger(size, 1), f"`{name}` is {{}}, not at least {{}}."), size


def _positions(like: Tensor, count: Size, length: Size, step: Size) -> Tensor:
    return like.graph._add(Iota(dtypes.int32, (count, length), (step, 1)))


@composite("frame")
def frame(
    signal: Any,
    frame_length: Any,
    frame_step: Any,
    pad_end: bool = False,
    pad_value: Any = 0,
    axis: int = -1,
    name: str | None = None,
) -> Tensor:
    """The signal with `axis` replaced by [frames, frame_length]: a frame each `frame_step`.

    Frames that would pass the end are left out or, with `pad_end`, filled with `pad_value`.
    """
    x, length = _positive(convert_to_tensor(signal), "frame_length", frame_length)
    x, step = _positive(x, "frame_step", frame_step)
    axis = shapes.normal_axis(as_int(axis), x._type.rank)
    size = sizes_of(x)[axis]
    count = -(-size // step) if pad_end else larger((size - length) // step + 1, 0)
    if pad_end:
        missing = larger((count - 1) * step + length - size, 0)
        paddings = shapes.replaced([[0, 0]] * x._type.rank, axis, [0, missing])
        x = pad(x, list(paddings), constant_values=pad_value)
    return Gather(axis).densely(x, _positions(x, count, length, step))


@composite("overlap_and_add")
def overlap_and_add(signal: Any, frame_step: Any, name: str | None = None) -> Tensor:
    """The sum of [..., frames, frame_length], with each frame `frame_step` after the last."""
    x, step = _positive(convert_to_tensor(signal), "frame_step", frame_step)
    if x._type.rank < 2:
        raise BadValueError("It takes [..., frames, frame_length].")
    count, length = sizes_of(x)[-2:]
    total = larger((count - 1) * step + length, 0)
    return ScatterAdd(x._type.rank - 2, total)(x, _positions(x, count, length, step))


def _raised_cosine(length: Any, periodic: bool, dtype: Any, level: float) -> Tensor:
    size, dtype = as_size(length), dtypes.as_dtype(dtype)
    if not dtype.is_floating:
        raise BadTypeError(f"A window holds floats, not {dtype}.")
    # As in TensorFlow, a window of odd length is symmetric even when it is `periodic`.
    period = larger(size - size % 2 if periodic else size - 1, 1)
    one = constant(1, working_type(dtype))
    steps = as_type(one.graph._add(Iota(dtypes.int32, (size,), (1,))), one.dtype)
    values = level - (1 - level) * each.cos(2 * math.pi * steps / as_type(period, one.dtype))
    return as_type(select(as_type(size, one.dtype) > 1, values, one), dtype)


@composite("hann_window")
def hann_window(
    window_length: Any, periodic: bool = True, dtype: Any = dtypes.float32, name: str | None = None
) -> Tensor:
    """A Hann window: `periodic` for spectra, or symmetric for filters."""
    return _raised_cosine(window_length, periodic, dtype, 0.5)


@composite("hamming_window")
def hamming_window(
    window_length: Any, periodic: bool = True, dtype: Any = dtypes.float32, name: str | None = None
) -> Tensor:
    """A Hamming window: `periodic` for spectra, or symmetric for filters."""
    return _raised_cosine(window_length, periodic, dtype, 0.54)


def _transform_length(frame_length: Any, given: Any) -> list[Any]:
    return [1 << (as_int(frame_length) - 1).bit_length() if given is None else given]


def _windowed(frames: Tensor, length: Any, window_fn: Window | None) -> Tensor:
    return frames if window_fn is None else frames * window_fn(length, dtype=frames.dtype)


@composite("stft")
def stft(
    signals: Any,
    frame_length: Any,
    frame_step: Any,
    fft_length: Any = None,
    window_fn: Window | None = hann_window,
    pad_end: bool = False,
    name: str | None = None,
) -> Tensor:
    """The `rfft` of each windowed frame: [..., frames, fft_length // 2 + 1].

    `fft_length` is by default the first power of two that holds a frame.
    """
    frames = _windowed(frame(signals, frame_length, frame_step, pad_end), frame_length, window_fn)
    return rfft(frames, _transform_length(frame_length, fft_length))


@composite("inverse_stft")
def inverse_stft(
    stfts: Any,
    frame_length: Any,
    frame_step: Any,
    fft_length: Any = None,
    window_fn: Window | None = hann_window,
    name: str | None = None,
) -> Tensor:
    """Each frame's `irfft`, windowed and added up. See `inverse_stft_window_fn`."""
    frames = irfft(stfts, _transform_length(frame_length, fft_length))
    frames = _windowed(resized(frames, as_size(frame_length)), frame_length, window_fn)
    return overlap_and_add(frames, frame_step)


def inverse_stft_window_fn(
    frame_step: Any, forward_window_fn: Window = hann_window, name: str | None = None
) -> Window:
    """The `window_fn` with which `inverse_stft` undoes `stft`, away from the signal's ends."""

    def window(frame_length: Any, dtype: Any = dtypes.float32) -> Tensor:
        length, step = as_size(frame_length), as_size(frame_step)
        forward, overlaps = forward_window_fn(frame_length, dtype=dtype), -(-length // step)
        squares = reshape(resized(forward * forward, overlaps * step), [overlaps, step])
        return forward / resized(tile(reduce_sum(squares, 0), [overlaps]), length)

    return window


@composite("linear_to_mel_weight_matrix")
def linear_to_mel_weight_matrix(
    num_mel_bins: int = 20,
    num_spectrogram_bins: int = 129,
    sample_rate: float = 8000,
    lower_edge_hertz: float = 125.0,
    upper_edge_hertz: float = 3800.0,
    dtype: Any = dtypes.float32,
    name: str | None = None,
) -> Tensor:
    """[spectrogram bins, mel bins]: triangles that are evenly spaced on HTK's mel scale."""
    mels, bins = as_int(num_mel_bins), as_int(num_spectrogram_bins)
    if min(mels, bins) < 1:
        raise BadValueError(f"There must be at least one bin of each kind, not {mels} and {bins}.")
    if not 0 <= lower_edge_hertz < upper_edge_hertz <= sample_rate / 2:
        raise BadValueError(
            f"The edges, {lower_edge_hertz} and {upper_edge_hertz} Hz, must rise, and lie between "
            f"0 and half the sample rate, {sample_rate / 2} Hz."
        )
    # The scale's constant factor cancels.
    centres = np.log1p(np.linspace(0, sample_rate / 2, bins)[:, None] / 700)
    low, high = np.log1p(np.array([lower_edge_hertz, upper_edge_hertz]) / 700)
    peaks, spacing = np.linspace(low, high, mels + 2, retstep=True)
    return constant(np.maximum(1 - np.abs(centres - peaks[1:-1]) / spacing, 0), dtype)


@composite("mfccs_from_log_mel_spectrograms")
def mfccs_from_log_mel_spectrograms(log_mel_spectrograms: Any, name: str | None = None) -> Tensor:
    """The cepstral coefficients of the last axis: its cosine transform, scaled as HTK does."""
    x = convert_to_tensor(log_mel_spectrograms)
    if (count := x._type.shape[-1] if x._type.rank else None) is None:
        raise BadValueError("The number of mel bins must be known while building.")
    angles = np.outer(np.arange(count) + 0.5, np.arange(count)) * math.pi / count
    rows = reshape(x, [-1, count]) @ constant(np.cos(angles) * math.sqrt(2 / count), x.dtype)
    return reshape(rows, sizes_of(x))
