"""A pipe from a folder that has a folder of pictures for each class."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from dataflow.errors import BadValueError, DataLossError, NotFoundError, UnimplementedError
from dataflow.image import pillow
from dataflow.support import stored

_MODES = {"grayscale": "L", "rgb": "RGB", "rgba": "RGBA"}
# Pillow hands the first to Ghostscript, and only recognises the others.
_NOT_DECODED = {"EPS", "BUFR", "GRIB", "HDF5", "IPTC", "MPEG", "WMF"}
# Cameras save these, and Pillow reads them only with a plugin.
_NEEDING_PLUGINS = {".avif", ".heic", ".heif", ".jxl"}


def listing(folder: Path) -> tuple[list[str], list[Path], list[int]]:
    """The classes in order, and every picture with its class's number."""
    from PIL import Image

    formats = _formats()
    suffixes = {x for x, format in Image.registered_extensions().items() if format in formats}
    with stored.reading(folder):
        if not folder.is_dir():
            raise NotFoundError(f"There is no folder {folder}.")
        classes = sorted(x.name for x in folder.iterdir() if x.is_dir() and _is_visible(x.name))
    paths: list[Path] = []
    labels: list[int] = []
    for number, name in enumerate(classes):
        files = _files(folder / name)
        found = [x for x in files if x.suffix.lower() in suffixes or _is_picture(x, formats)]
        paths += found
        labels += [number] * len(found)
    if not paths:
        raise NotFoundError(f"{folder} needs a folder of pictures for each class, and has none.")
    return classes, paths, labels


def _formats() -> tuple[str, ...]:
    from PIL import Image

    Image.init()
    return tuple(format for format in Image.ID if format not in _NOT_DECODED)


def _files(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """In sorted order. Links to folders are followed, except back to one that holds them."""
    with stored.reading(folder):
        if (real := folder.resolve()) in above:
            return
        with os.scandir(folder) as entries:
            found = sorted((Path(x), x.is_dir()) for x in entries if _is_visible(x.name))
    for path, is_folder in found:
        yield from _files(path, (*above, real)) if is_folder else [path]


def _is_picture(path: Path, formats: tuple[str, ...]) -> bool:
    """For a file whose name does not say."""
    from PIL import Image

    if not path.is_file():
        return False
    with stored.reading(path), path.open("rb") as file:
        try:
            Image.open(file, formats=formats)
        except Image.DecompressionBombError:
            pass
        # Pillow's parsers raise a dozen types of error on what is not theirs.
        except Exception:
            if path.suffix.lower() in _NEEDING_PLUGINS:
                raise UnimplementedError(
                    f"Pillow cannot read {path}. Convert it, or register a plugin for its format, "
                    "such as pillow-heif."
                ) from None
            return False
    return True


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
        pillow.opened(file, _formats(), str(path), DataLossError) as opened,
    ):
        image = ImageOps.exif_transpose(opened)
        # Pillow gives a 16-bit PGM file as 32-bit integers.
        if image.mode == "I" and opened.format == "PPM":
            image = image.convert("I;16")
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
