"""Decoding and encoding, by Pillow. Strings never leave the driver, so this runs there."""

from __future__ import annotations

import io
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from dataflow import dtypes
from dataflow.core import shapes
from dataflow.core.shapes import TensorType
from dataflow.dtypes import DType
from dataflow.errors import BadTypeError, BadValueError, InvalidArgumentError
from dataflow.flow.effects import require_one_string
from dataflow.image import pillow
from dataflow.primitives.base import Primitive
from dataflow.support import limits

_FORMATS = ("PNG", "JPEG", "GIF", "BMP", "WEBP")
_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}
# The weights of ITU-R BT.601.
LUMA = (0.299, 0.587, 0.114)
# How Pillow reads the high bytes of a deep PNG, and a way to read the low ones.
_LOW_BYTES = {"RGB;16B": "RGB;16L", "RGBA;16B": "RGBA;16L"}


@dataclass(frozen=True)
class Decode(Primitive):
    """(string) -> [height, width, channels]. With no `channels`, as many as the file has."""

    channels: int
    dtype: DType
    # A GIF gives all its frames, along a first axis.
    animates: bool = False

    in_driver = True

    def infer(self, *operands: TensorType) -> TensorType:
        require_one_string(operands[0])
        if self.channels not in range(5):
            raise BadValueError(f"`channels` is from 0 to 4, not {self.channels}.")
        if self.dtype not in (dtypes.uint8, dtypes.uint16):
            raise BadTypeError(f"It gives uint8 or uint16, not {self.dtype}.")
        shape = None if self.animates else (None, None, self.channels or None)
        return TensorType(self.dtype, shape)

    def evaluate(self, *operands: np.ndarray) -> Any:
        from PIL import ImageSequence

        data = operands[0].item()
        subject = f"The image of {len(data):,} bytes, which begin {data[:24]!r},"
        try:
            with pillow.opened(io.BytesIO(data), _FORMATS, subject, InvalidArgumentError) as image:
                if image.format != "GIF":
                    return self._converted(_pixels(image, data, self.channels))
                count = image.n_frames if self.animates else 1
                mode, found = "RGBA" if self.channels in (2, 4) else "RGB", []
                for frame in ImageSequence.Iterator(image) if self.animates else [image]:
                    # For each frame, since one may enlarge the canvas.
                    limits.PIXELS.check(count * frame.width * frame.height, subject)
                    found.append(self._converted(np.asarray(frame.convert(mode))))
                return np.stack(found) if self.animates else found[0]
        except InvalidArgumentError as error:
            advice = " If that is a file's name, use df.io.read_file first."
            raise type(error)(f"{error}{advice * (0 not in data)}") from None

    def _converted(self, pixels: np.ndarray) -> np.ndarray:
        held, wanted = pixels.shape[-1], self.channels or pixels.shape[-1]
        colour = pixels[..., : 3 if held >= 3 else 1]
        if wanted >= 3 > held:
            colour = colour.repeat(3, -1)
        elif held >= 3 > wanted:
            colour = np.rint(colour @ np.array(LUMA)[:, None]).astype(pixels.dtype)
        if wanted % 2 == 0:
            opaque = np.full_like(pixels[..., :1], np.iinfo(pixels.dtype).max)
            colour = np.concatenate([colour, opaque if held % 2 else pixels[..., -1:]], -1)
        if colour.dtype.itemsize > self.dtype.size:
            colour = colour >> 8
        elif colour.dtype.itemsize < self.dtype.size:
            colour = colour * np.uint16(257)
        return np.array(colour, self.dtype.dtype, order="C")


def _pixels(image: Any, data: bytes, channels: int) -> np.ndarray:
    """Grey or RGB, then any alpha, at the file's own depth."""
    layout = image.tile[0][3] if image.format == "PNG" and image.tile else None
    if layout in _LOW_BYTES:
        return np.asarray(image).astype(np.uint16) << 8 | _read_as(data, _LOW_BYTES[layout])
    if layout == "LA;16B":
        return _read_as(data, "RGBA").view(">u2").astype(np.uint16)
    if image.mode.startswith("I"):
        return np.asarray(image).astype(np.uint16)[..., None]
    if image.format == "JPEG" and channels == 1:
        # The file holds its brightness apart from its colour.
        image.draft("L", None)
    is_grey = image.mode in ("1", "L", "LA")
    has_alpha = "A" in image.mode or "transparency" in image.info
    return np.atleast_3d(np.asarray(image.convert(_MODES[(1 if is_grey else 3) + has_alpha])))


def _read_as(data: bytes, layout: str) -> np.ndarray:
    from PIL import Image

    with Image.open(io.BytesIO(data), formats=["PNG"]) as opened:
        image: Any = opened
        image.tile = [tile._replace(args=layout) for tile in image.tile]
        return np.asarray(image)


@dataclass(frozen=True)
class Encode(Primitive):
    """([height, width, channels]) -> a string. `level` is PNG's compression, or JPEG's quality."""

    format: Literal["PNG", "JPEG"]
    level: int
    progressive: bool = False
    optimize: bool = False
    subsample: bool = True

    in_driver = True

    def infer(self, *operands: TensorType) -> TensorType:
        (x,) = operands
        is_png, (*_, channels) = self.format == "PNG", shapes.merge(x.shape, (None,) * 3)
        if x.dtype is not dtypes.uint8 and not (
            is_png and x.dtype is dtypes.uint16 and channels in (1, None)
        ):
            raise BadTypeError(
                "It takes uint8, or for a grey PNG uint16. Use df.image.convert_image_dtype."
            )
        if channels is not None and channels not in (_MODES if is_png else (1, 3)):
            raise BadValueError(f"A {self.format} cannot have {channels} channels.")
        if self.level not in (range(-1, 10) if is_png else range(101)):
            rule = "`compression` is from -1 to 9" if is_png else "`quality` is from 0 to 100"
            raise BadValueError(f"{rule}, not {self.level}.")
        return TensorType(dtypes.string, ())

    def evaluate(self, *operands: np.ndarray) -> Any:
        from PIL import Image

        (x,), file = operands, io.BytesIO()
        if not x.size:
            raise InvalidArgumentError("An image with no pixels cannot be encoded.")
        options: dict[str, Any] = {"compress_level": self.level}
        if self.format == "JPEG":
            options = {"quality": self.level, "progressive": self.progressive}
            options |= {"optimize": self.optimize, "subsampling": 2 * self.subsample}
        pixels = np.ascontiguousarray(x[..., 0] if x.shape[-1] == 1 else x)
        Image.fromarray(pixels).save(file, self.format, **options)
        return np.array(file.getvalue(), object)
