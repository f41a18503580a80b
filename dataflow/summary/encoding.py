"""Fetched values as TensorBoard's `Summary` message. Its .proto files number the fields."""

from __future__ import annotations

import io
import struct
import sys
import wave
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from dataflow.errors import BadValueError
from dataflow.summary import wire

if TYPE_CHECKING:
    from dataflow.summary.ops import Part

# TensorFlow's buckets: each a tenth wider than the last, from 1e-12 to 1e20, on both sides of zero.
_POSITIVE = np.append(1e-12 * 1.1 ** np.arange(774), sys.float_info.max)
_LIMITS = np.concatenate([-_POSITIVE[::-1], [0.0], _POSITIVE])
_NOT_FINITE = (255, 0, 0, 255)
# A Summary's one field, which repeats, and the fields of that.
_VALUE = 1
_TAG, _SCALAR, _IMAGE, _HISTOGRAM, _AUDIO, _TENSOR, _METADATA = 1, 2, 4, 5, 6, 8, 9
_DT_STRING = 7


class Value(NamedTuple):
    tag: str
    scalar: float | None
    encoded: bytes  # as a Summary that has no other


def encode(parts: Sequence[Part], arrays: Sequence[Any]) -> bytes:
    """`arrays` are the values of the parts that have a tensor."""
    values, fetched = [], iter(arrays)
    for part in parts:
        array: Any = part.strings if part.tensor is None else next(fetched)
        if part.kind == "scalar":
            values.append(of_scalar(part.tag, float(array)))
            continue
        with np.errstate(all="ignore"):
            values += _ENCODERS[part.kind](part, np.asarray(array))
    return b"".join(values)


def of_scalar(tag: str, number: float) -> bytes:
    return _value(tag, wire.float32(_SCALAR, number))


def values_of(summary: bytes) -> list[Value]:
    try:
        found = wire.fields(summary)
        return [_decoded(x) for at, kind, x in found if (at, kind) == (_VALUE, wire.DELIMITED)]
    except ValueError:
        raise BadValueError(
            "These bytes are not a summary. Pass what `run` gave for one."
        ) from None


def _decoded(value: bytes) -> Value:
    found = {(number, kind): content for number, kind, content in wire.fields(value)}
    tag, scalar = found.get((_TAG, wire.DELIMITED), b""), found.get((_SCALAR, wire.FIXED32))
    number = struct.unpack("<f", scalar)[0] if scalar else None
    return Value(tag.decode(), number, wire.delimited(_VALUE, value))


def _value(tag: str, *fields: bytes) -> bytes:
    return wire.delimited(_VALUE, wire.delimited(_TAG, tag.encode(errors="replace")), *fields)


def _histogram(part: Part, array: np.ndarray) -> Iterator[bytes]:
    values = array[np.isfinite(array)].astype(np.float64)
    buckets = np.searchsorted(_LIMITS[:-1], values, side="right")
    counts = np.bincount(buckets, minlength=len(_LIMITS))
    # A stretch of empty buckets is written as its last.
    kept = (counts > 0) | np.append(counts[1:] > 0, True)
    low, high = (values.min(), values.max()) if values.size else (0.0, 0.0)
    figures = low, high, values.size, values.sum(), np.square(values).sum()
    histogram = wire.delimited(
        _HISTOGRAM,
        *(wire.float64(number, x) for number, x in enumerate(figures, 1)),
        wire.delimited(6, _LIMITS[kept].astype("<f8").tobytes()),
        wire.delimited(7, counts[kept].astype("<f8").tobytes()),
    )
    yield _value(part.tag, histogram)
    # No bucket holds them, and an error would come after the run had updated its variables.
    if values.size < array.size:
        yield of_scalar(f"{part.tag}/not_finite", array.size - values.size)


def _images(part: Part, array: np.ndarray) -> Iterator[bytes]:
    # It is slow to import.
    from PIL import Image

    for index, pixels in enumerate(array if array.size else ()):
        pixels = pixels if pixels.dtype == np.uint8 else _scaled(pixels)
        png = io.BytesIO()
        Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels).save(png, "PNG")
        sizes = (wire.integer(number, x) for number, x in enumerate(pixels.shape, 1))
        image = wire.delimited(_IMAGE, *sizes, wire.delimited(4, png.getvalue()))
        yield _value(_numbered(part, index), image)


def _scaled(pixels: np.ndarray) -> np.ndarray:
    """Zero is black, or mid-grey if any value is negative. The largest magnitude is at the end."""
    finite = np.isfinite(pixels).all(axis=-1)
    largest = np.abs(pixels[finite]).max(initial=0)
    span, zero = (127, 128) if pixels[finite].min(initial=0) < 0 else (255, 0)
    scaled = (pixels * (span / largest if largest >= 1e-6 else 0) + zero).astype(np.uint8)
    scaled[~finite] = _NOT_FINITE[: pixels.shape[-1]]
    return scaled


def _clips(part: Part, array: np.ndarray) -> Iterator[bytes]:
    for index, clip in enumerate(array if array.ndim == 3 else array[..., None]):
        frames, channels = clip.shape
        samples = np.clip(np.round(np.nan_to_num(clip * 32768.0)), -32768, 32767).astype(np.int16)
        encoded = io.BytesIO()
        with wave.open(encoded, "wb") as file:
            file.setparams((channels, 2, round(part.sample_rate), frames, "NONE", ""))
            file.writeframes(samples.tobytes())
        audio = wire.delimited(
            _AUDIO,
            wire.float32(1, part.sample_rate),
            wire.integer(2, channels),
            wire.integer(3, frames),
            wire.delimited(4, encoded.getvalue()),
            wire.delimited(5, b"audio/wav"),
        )
        yield _value(_numbered(part, index), audio)


def _text(part: Part, array: np.ndarray) -> Iterator[bytes]:
    strings = [x if isinstance(x, bytes) else str(x).encode(errors="replace") for x in array.flat]
    shape = wire.delimited(2, *(wire.delimited(2, wire.integer(1, x)) for x in array.shape))
    texts = (wire.delimited(8, x) for x in strings)
    tensor = wire.delimited(_TENSOR, wire.integer(1, _DT_STRING), shape, *texts)
    plugin = wire.delimited(1, wire.delimited(1, b"text"))
    yield _value(part.tag, tensor, wire.delimited(_METADATA, plugin))


def _numbered(part: Part, index: int) -> str:
    return f"{part.tag}/{part.kind}" + (f"/{index}" if part.max_outputs > 1 else "")


_ENCODERS = {"histogram": _histogram, "image": _images, "audio": _clips, "text": _text}
