"""A pipe from a folder that has a folder of pictures for each class."""

from __future__ import annotations

import os
from pathlib import Path

import numpy as np

from dataflow import stored
from dataflow.errors import BadValueError, DataLossError, NotFoundError, UnimplementedError
from dataflow.image import pillow

_SUFFIXES = (".bmp", ".gif", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp")
_FORMATS = ("BMP", "GIF", "JPEG", "PNG", "TIFF", "WEBP")
_MODES = {"grayscale": "L", "rgb": "RGB", "rgba": "RGBA"}


def listing(folder: Path) -> tuple[list[str], list[Path], list[int]]:
    """The classes in order, and every picture with its class's number."""
    with stored.reading(folder):
        if not folder.is_dir():
            raise NotFoundError(f"There is no folder {folder}.")
        classes = sorted(x.name for x in folder.iterdir() if x.is_dir() and _is_visible(x.name))
    found = [
        (path, number)
        for number, name in enumerate(classes)
        for path in sorted((folder / name).rglob("*"))
        if path.suffix.lower() in _SUFFIXES
        and all(map(_is_visible, path.relative_to(folder).parts))
        and not os.path.isdir(path)
    ]
    if not found:
        raise NotFoundError(f"{folder} needs a folder of pictures for each class, and has none.")
    return classes, [path for path, _ in found], [number for _, number in found]


def _is_visible(name: str) -> bool:
    """File managers, archivers and notebooks leave folders and files of their own."""
    return not name.startswith(".") and name != "__MACOSX"


def channels(color_mode: str) -> int:
    if color_mode not in _MODES:
        raise BadValueError(f"`color_mode` is one of {list(_MODES)}, not {color_mode!r}.")
    return len(_MODES[color_mode])


def picture(path: Path, size: tuple[int, int], color_mode: str) -> np.ndarray:
    """Upright, resized to (height, width), with values from 0 to 255."""
    from PIL import Image, ImageOps

    with (
        stored.reading(path),
        path.open("rb") as file,
        pillow.opened(file, _FORMATS, str(path), DataLossError) as opened,
    ):
        image = ImageOps.exif_transpose(opened)
        # Pillow would clip any of these at 255.
        if image.mode in ("I", "F"):
            raise UnimplementedError(
                f"{path} has floats or signed or 32-bit integers for pixels, whose range is "
                "unknown. Read such files yourself, in Dataset.map."
            )
        if image.mode.startswith("I;16"):
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        image = image.convert(_MODES[color_mode]).resize(size[::-1], Image.Resampling.BILINEAR)
    return np.asarray(image, np.float32).reshape(*size, -1)
