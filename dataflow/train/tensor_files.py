"""The safetensors layout: a header's length in eight bytes, that header as JSON, then the tensors.

Its own library takes and gives only whole tensors in memory, and maps the file. Here each tensor is
a FileArray, which can be filled or read in pieces and in any order.
"""

from __future__ import annotations

import math
import os
import struct
from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec
import numpy as np

from dataflow import dtypes
from dataflow.errors import BadTypeError
from dataflow.support import limits
from dataflow.support.file_arrays import File, FileArray
from dataflow.support.stored import Count

METADATA = "__metadata__"
_LENGTH = struct.Struct("<Q")
_ALIGNMENT = 8
_NAMES = {
    dtypes.bool.dtype: "BOOL",
    dtypes.bfloat16.dtype: "BF16",
    dtypes.complex64.dtype: "C64",
    **{
        x.dtype: f"{x.dtype.kind.upper()}{8 * x.size}"
        for x in dtypes.ALL
        if x not in (dtypes.bool, dtypes.bfloat16)
    },
}
_TYPES = {name: dtype for dtype, name in _NAMES.items()}
# NumPy has no more axes, and counts an empty array's other sizes too.
_MOST_AXES, _MOST_BYTES = 64, 2**63 - 1


class Layout(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class _Entry(msgspec.Struct, frozen=True):
    dtype: str
    shape: tuple[Count, ...]
    data_offsets: tuple[Count, Count]


class Draft:
    """The plan of a file. Its header is written last, and padded with spaces."""

    def __init__(self, layouts: Mapping[str, Layout], longest: Mapping[str, str]) -> None:
        """Its metadata will take no more room than `longest`."""
        self._layouts, self._entries, end = layouts, {}, 0
        # The widest elements come first, so that all are aligned.
        for name in sorted(layouts, key=lambda name: (-layouts[name].dtype.itemsize, name)):
            shape, dtype = layout = layouts[name]
            if dtype not in _NAMES:
                raise BadTypeError(f"'{name}' is {dtype}, which a safetensors file cannot hold.")
            self._entries[name] = _Entry(_NAMES[dtype], shape, (end, end := end + layout.nbytes))
        length = len(self._header(longest))
        self.header_bytes = length + -length % _ALIGNMENT
        self.nbytes = _LENGTH.size + self.header_bytes + end

    def arrays(self, file: File) -> dict[str, FileArray]:
        start = _LENGTH.size + self.header_bytes
        return {
            name: FileArray(file, start + entry.data_offsets[0], *self._layouts[name])
            for name, entry in self._entries.items()
        }

    def finish(self, file: File, metadata: Mapping[str, str]) -> None:
        header = self._header(metadata).ljust(self.header_bytes)
        assert len(header) == self.header_bytes
        file.write(np.frombuffer(_LENGTH.pack(len(header)) + header, np.uint8), 0)

    def _header(self, metadata: Mapping[str, str]) -> bytes:
        return msgspec.json.encode({METADATA: metadata, **self._entries})


class Reader:
    """Whatever is wrong with the file raises a ValueError or msgspec's DecodeError."""

    def __init__(self, file: File) -> None:
        size = os.fstat(file.descriptor).st_size
        if size < _LENGTH.size:
            raise ValueError("it is too short to have a header")
        (length,) = _LENGTH.unpack(_read(file, 0, _LENGTH.size))
        self._file, self._start = file, _LENGTH.size + length
        if self._start > size or length > limits.CHECKPOINT_HEADER.most:
            raise ValueError(f"its header cannot be {length:,} bytes long")
        header = msgspec.json.decode(_read(file, _LENGTH.size, length), type=dict[str, Any])
        self.metadata = msgspec.convert(header.pop(METADATA, None) or {}, dict[str, str])
        self._entries, end = msgspec.convert(header, dict[str, _Entry]), 0
        for start, stop in sorted(entry.data_offsets for entry in self._entries.values()):
            if start != end or stop < start:
                raise ValueError("its tensors overlap, or leave a gap")
            end = stop
        if self._start + end != size:
            raise ValueError(f"it should have {self._start + end:,} bytes, and has {size:,}")

    def array(self, name: str) -> FileArray:
        if (entry := self._entries.get(name)) is None:
            raise ValueError(f"it lacks '{name}'")
        if entry.dtype not in _TYPES:
            raise ValueError(f"'{name}' has the unknown type {entry.dtype!r}")
        layout, (start, stop) = Layout(entry.shape, _TYPES[entry.dtype]), entry.data_offsets
        if (
            len(entry.shape) > _MOST_AXES
            or layout.nbytes != stop - start
            or math.prod(filter(None, entry.shape)) * layout.dtype.itemsize > _MOST_BYTES
        ):
            raise ValueError(f"the shape of '{name}' does not fit its bytes")
        return FileArray(self._file, self._start + start, *layout)


def _read(file: File, offset: int, nbytes: int) -> memoryview:
    file.read(data := np.empty(nbytes, np.uint8), offset)
    return data.data
