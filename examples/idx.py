"""Reads a folder of IDX files, the format of MNIST and Fashion-MNIST."""

import gzip
import math
import re
import zlib
from pathlib import Path

import numpy as np

UNSIGNED_BYTES = b"\0\0\x08"


def read(path: Path, rank: int) -> np.ndarray:
    """An array of bytes with `rank` axes."""
    with path.open("rb") as file:
        # Browsers often unpack a download and keep its name, so the contents decide.
        stream = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
        try:
            header = stream.read(4 + 4 * rank)
            if header[:4] != UNSIGNED_BYTES + bytes([rank]) or len(header) < 4 + 4 * rank:
                raise ValueError(f"{path} is not an IDX file of bytes with {rank} axes.")
            data = stream.read()
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise ValueError(f"{path} is damaged: {error}") from None
    shape = np.frombuffer(header[4:], ">u4").tolist()
    if len(data) != math.prod(shape):
        raise ValueError(f"{path} should hold {math.prod(shape):,} values, but has {len(data):,}.")
    return np.frombuffer(data, np.uint8).reshape(shape)


def load(folder: Path, part: str) -> tuple[np.ndarray, np.ndarray]:
    """The images and labels of one part: "train" or "t10k"."""
    images, labels = read(_find(folder, part, "images"), 3), read(_find(folder, part, "labels"), 1)
    if len(images) != len(labels) or not images.size:
        raise ValueError(f"{folder} has {len(images):,} {part} images and {len(labels):,} labels.")
    return images, labels


def _find(folder: Path, part: str, kind: str) -> Path:
    name = re.compile(rf"{part}-{kind}[-.]idx\d-ubyte(\.gz)?", re.IGNORECASE)
    # Some archives unpack each file into a folder of its own name.
    candidates = sorted(folder.glob("*")) + sorted(folder.glob("*-ubyte/*"))
    for path in candidates:
        if name.fullmatch(path.name) and path.is_file():
            return path
    raise ValueError(f"{folder} has no {part}-{kind}-idx*-ubyte file, gzipped or not.")
