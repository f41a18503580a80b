"""Fetched values as TensorBoard's `Summary` message."""

from __future__ import annotations

import io
import sys
import wave
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from tensorboardX.proto.summary_pb2 import Summary

if TYPE_CHECKING:
    from dataflow.summary.ops import Part

# TensorFlow's buckets: each a tenth wider than the last, from 1e-12 to 1e20, on both sides of zero.
_POSITIVE = np.append(1e-12 * 1.1 ** np.arange(774), sys.float_info.max)
_LIMITS = np.concatenate([-_POSITIVE[::-1], [0.0], _POSITIVE])
_NOT_FINITE = (255, 0, 0, 255)


def encode(parts: Sequence[Part], arrays: Sequence[Any]) -> bytes:
    """`arrays` are the values of the parts that have a tensor."""
    message, fetched = Summary(), iter(arrays)
    for part in parts:
        array: Any = part.strings if part.tensor is None else next(fetched)
        if part.kind == "scalar":
            message.value.add(tag=part.tag, simple_value=float(array))
            continue
        with np.errstate(all="ignore"):
            for fields in _ENCODERS[part.kind](part, np.asarray(array)):
                message.value.add(**fields)
    return message.SerializeToString()


def _histogram(part: Part, array: np.ndarray) -> Iterator[dict[str, Any]]:
    values = array[np.isfinite(array)].astype(np.float64)
    buckets = np.searchsorted(_LIMITS[:-1], values, side="right")
    counts = np.bincount(buckets, minlength=len(_LIMITS))
    # A stretch of empty buckets is written as its last.
    kept = (counts > 0) | np.append(counts[1:] > 0, True)
    low, high = (values.min(), values.max()) if values.size else (0.0, 0.0)
    histogram = {
        "min": low,
        "max": high,
        "num": values.size,
        "sum": values.sum(),
        "sum_squares": np.square(values).sum(),
        "bucket_limit": _LIMITS[kept].tolist(),
        "bucket": counts[kept].tolist(),
    }
    yield {"tag": part.tag, "histo": histogram}
    # No bucket holds them, and an error would come after the run had updated its variables.
    if values.size < array.size:
        yield {"tag": f"{part.tag}/not_finite", "simple_value": array.size - values.size}


def _images(part: Part, array: np.ndarray) -> Iterator[dict[str, Any]]:
    from PIL import Image

    for index, pixels in enumerate(array if array.size else ()):
        height, width, channels = pixels.shape
        pixels = pixels if pixels.dtype == np.uint8 else _scaled(pixels)
        png = io.BytesIO()
        Image.fromarray(pixels[..., 0] if channels == 1 else pixels).save(png, "PNG")
        image = {"height": height, "width": width, "colorspace": channels}
        yield {
            "tag": _numbered(part, index),
            "image": image | {"encoded_image_string": png.getvalue()},
        }


def _scaled(pixels: np.ndarray) -> np.ndarray:
    """Zero is black, or mid-grey if any value is negative. The largest magnitude is at the end."""
    finite = np.isfinite(pixels).all(axis=-1)
    largest = np.abs(pixels[finite]).max(initial=0)
    span, zero = (127, 128) if pixels[finite].min(initial=0) < 0 else (255, 0)
    scaled = (pixels * (span / largest if largest >= 1e-6 else 0) + zero).astype(np.uint8)
    scaled[~finite] = _NOT_FINITE[: pixels.shape[-1]]
    return scaled


def _clips(part: Part, array: np.ndarray) -> Iterator[dict[str, Any]]:
    for index, clip in enumerate(array if array.ndim == 3 else array[..., None]):
        frames, channels = clip.shape
        samples = np.clip(np.round(np.nan_to_num(clip * 32768.0)), -32768, 32767).astype(np.int16)
        encoded = io.BytesIO()
        with wave.open(encoded, "wb") as file:
            file.setparams((channels, 2, round(part.sample_rate), frames, "NONE", ""))
            file.writeframes(samples.tobytes())
        audio = {
            "sample_rate": part.sample_rate,
            "num_channels": channels,
            "length_frames": frames,
            "content_type": "audio/wav",
            "encoded_audio_string": encoded.getvalue(),
        }
        yield {"tag": _numbered(part, index), "audio": audio}


def _text(part: Part, array: np.ndarray) -> Iterator[dict[str, Any]]:
    strings = [x if isinstance(x, bytes) else str(x).encode(errors="replace") for x in array.flat]
    shape = {"dim": [{"size": size} for size in array.shape]}
    yield {
        "tag": part.tag,
        "metadata": {"plugin_data": {"plugin_name": "text"}},
        "tensor": {"dtype": "DT_STRING", "tensor_shape": shape, "string_val": strings},
    }


def _numbered(part: Part, index: int) -> str:
    return f"{part.tag}/{part.kind}" + (f"/{index}" if part.max_outputs > 1 else "")


_ENCODERS = {"histogram": _histogram, "image": _images, "audio": _clips, "text": _text}
