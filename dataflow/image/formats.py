"""Images to and from the bytes of files."""

from __future__ import annotations

from typing import Any

from dataflow import dtypes
from dataflow.core.tensor import Tensor
from dataflow.errors import BadValueError
from dataflow.image.codecs import Decode, Encode
from dataflow.image.colours import convert_image_dtype, grayscale_to_rgb, rgb_to_grayscale
from dataflow.ops.composite import composite
from dataflow.ops.creation import convert_to_tensor
from dataflow.ops.sizes import as_int


def _decoded(contents: Any, channels: Any, dtype: Any, animates: bool = False) -> Tensor:
    decode = Decode(as_int(channels or 0), dtypes.as_dtype(dtype), animates)
    return decode(convert_to_tensor(contents, dtypes.string))


@composite("DecodePng")
def decode_png(
    contents: Any, channels: int = 0, dtype: Any = dtypes.uint8, name: str | None = None
) -> Tensor:
    """A PNG's pixels, [height, width, channels], as uint8 or uint16. It reads a JPEG too.

    `channels` is 1 for grey, 2 for grey and alpha, 3 for RGB, 4 for RGBA, or 0 for what the file
    has. A palette is looked up.
    """
    return _decoded(contents, channels, dtype)


@composite("DecodeJpeg", fancy_upscaling=None, dct_method=None)
def decode_jpeg(contents: Any, channels: int = 0, *, name: str | None = None) -> Tensor:
    """A JPEG's pixels, as in `decode_png`. CMYK becomes RGB, and EXIF's rotation is ignored."""
    return _decoded(contents, channels, dtypes.uint8)


@composite("decode_image")
def decode_image(
    contents: Any,
    channels: int | None = None,
    dtype: Any = dtypes.uint8,
    name: str | None = None,
    expand_animations: bool = True,
) -> Tensor:
    """The pixels of a PNG, JPEG, GIF, BMP or WebP, scaled to `dtype`.

    With `expand_animations` a GIF gives [frames, height, width, channels], so the rank is unknown
    while building. Otherwise it gives its first frame.
    """
    stored = dtypes.uint8 if dtypes.as_dtype(dtype) is dtypes.uint8 else dtypes.uint16
    return convert_image_dtype(_decoded(contents, channels, stored, bool(expand_animations)), dtype)


@composite("EncodePng")
def encode_png(image: Any, compression: int = -1, name: str | None = None) -> Tensor:
    """A PNG of [height, width, 1 to 4 channels] of uint8, or of one channel of uint16."""
    return Encode("PNG", as_int(compression))(convert_to_tensor(image))


@composite("EncodeJpeg")
def encode_jpeg(
    image: Any,
    format: str = "",
    quality: int = 95,
    progressive: bool = False,
    optimize_size: bool = False,
    chroma_downsampling: bool = True,
    *,
    name: str | None = None,
) -> Tensor:
    """A JPEG of [height, width, 1 or 3 channels] of uint8. `format` may be "grayscale" or "rgb"."""
    x = convert_to_tensor(image)
    if format not in ("", "grayscale", "rgb"):
        raise BadValueError(f"`format` is '', 'grayscale' or 'rgb', not {format!r}.")
    channels = x._type.shape[-1] if x._type.shape else None
    if (format, channels) in (("grayscale", 3), ("rgb", 1)):
        x = rgb_to_grayscale(x) if channels == 3 else grayscale_to_rgb(x)
    flags = map(bool, (progressive, optimize_size, chroma_downsampling))
    return Encode("JPEG", as_int(quality), *flags)(x)
