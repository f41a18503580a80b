"""Reads IDX files, the format of MNIST and Fashion-MNIST."""

from __future__ import annotations

import gzip
import math
import zlib
from pathlib import Path

import numpy as np

from dataflow.errors import DataLossError, NotFoundError

_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_CHUNK = 1 << 24
_MOST_AXES = 32


def read(path: Path) -> np.ndarray:
    """The file's array. No more is unpacked than its header promises."""
    if not path.is_file():
        raise NotFoundError(f"There is no file {path}.")
    with path.open("rb") as file:
        # Browsers often unpack a download and keep its name, so the contents decide.
        stream = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
        try:
            magic = stream.read(4).ljust(4, b"\xff")
            sizes = stream.read(4 * magic[3])
            is_whole = 0 < magic[3] <= _MOST_AXES and len(sizes) == 4 * magic[3]
            if magic[:2] != b"\0\0" or magic[2] not in _TYPES or not is_whole:
                raise DataLossError(f"{path} is not an IDX file.")
            dtype, shape = np.dtype(_TYPES[magic[2]]), np.frombuffer(sizes, ">u4").tolist()
            wanted, data = math.prod(shape) * dtype.itemsize, bytearray()
            while chunk := stream.read(min(_CHUNK, wanted + 1 - len(data))):
                data += chunk
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise DataLossError(f"{path} is damaged: {error}") from None
    if len(data) != wanted or math.prod(filter(None, shape)) > 1 << 56:
        found = "more" if len(data) > wanted else f"{len(data) // dtype.itemsize:,}"
        raise DataLossError(f"{path} should hold {math.prod(shape):,} values, but has {found}.")
    return np.frombuffer(data, dtype).reshape(shape).astype(dtype.newbyteorder("="), copy=False)
