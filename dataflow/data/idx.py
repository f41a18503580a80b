"""Reads IDX files, the format of MNIST and Fashion-MNIST."""

from __future__ import annotations

import gzip
import math
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from dataflow.errors import DataLossError
from dataflow.support import limits, stored

_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_CHUNK = 1 << 20


def read(path: Path) -> np.ndarray:
    """The file's array. No more is unpacked than its header promises."""
    with stored.reading(path), path.open("rb") as file:
        # Browsers often unpack a download and keep its name, so the contents decide.
        stream = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
        try:
            dtype, shape = _header(stream, path)
            wanted, data = math.prod(shape) * dtype.itemsize, bytearray()
            while chunk := stream.read(min(_CHUNK, wanted + 1 - len(data))):
                data += chunk
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise DataLossError(f"{path} is damaged: {error}") from None
        if len(data) != wanted:
            found = "more" if len(data) > wanted else f"{len(data) // dtype.itemsize:,}"
            raise DataLossError(f"{path} should hold {math.prod(shape):,} values, but has {found}.")
        return np.frombuffer(data, dtype).reshape(shape).astype(dtype.newbyteorder("="), copy=False)


def _header(stream: Any, path: Path) -> tuple[np.dtype[Any], list[int]]:
    magic = stream.read(4).ljust(4, b"\0")
    rank = magic[3]
    sizes = stream.read(4 * rank)
    if magic[:2] != b"\0\0" or magic[2] not in _TYPES or not rank or len(sizes) < 4 * rank:
        raise DataLossError(f"{path} is not an IDX file.")
    limits.RANK.check(rank, path)
    dtype, shape = np.dtype(_TYPES[magic[2]]), np.frombuffer(sizes, ">u4").tolist()
    nbytes = math.prod(filter(None, shape)) * dtype.itemsize
    limits.IDX_BYTES.check(nbytes, f"The shape {shape} of {path}")
    return dtype, shape
