"""Arrays that lie in files, and pass through memory a block at a time.

They are read and written by system calls, not mapped: mapped pages would count as the process's
own memory, and a full disk would end it with a signal.
"""

from __future__ import annotations

import errno
import itertools
import math
import mmap
import os
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeAlias, TypeVar

import numpy as np

from dataflow.support import system

BLOCK_BYTES = 8 << 20
# A system call costs as much as copying about this many bytes.
_SHORTEST_RUN = 4 << 10

# Slices of the leading axes, then an Ellipsis, so that a scalar's too gives a view.
Index: TypeAlias = tuple[Any, ...]
T = TypeVar("T")


class File:
    """A descriptor, which is closed once nothing refers to it."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self.close = weakref.finalize(self, os.close, descriptor)
        # A script's own exit handler may still read it.
        self.close.atexit = False

    @classmethod
    def open(cls, path: str | os.PathLike[str], writable: bool = False) -> File:
        with open(path, "r+b" if writable else "rb", buffering=0) as file:
            return cls(os.dup(file.fileno()))

    @cached_property
    def mapping(self) -> mmap.mmap:
        """Of all that it has by now, to read."""
        return mmap.mmap(self.descriptor, 0, access=mmap.ACCESS_READ)

    def read(self, into: np.ndarray, offset: int) -> None:
        """`into` is row-major."""
        left = bytes_of(into)
        while left:
            if not (count := system.read_at(self.descriptor, left, offset)):
                raise OSError(errno.EIO, "The file ends too soon")
            left, offset = left[count:], offset + count

    def write(self, array: np.ndarray, offset: int) -> None:
        left = bytes_of(np.ascontiguousarray(array))
        while left:
            count = system.write_at(self.descriptor, left, offset)
            left, offset = left[count:], offset + count


@dataclass(frozen=True, eq=False)
class FileArray:
    """A row-major array at an offset in a file, or a box of one. Indexing gives a view."""

    file: File
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype
    # Whatever must live for as long as its bytes are needed.
    owner: object = None
    # For a box: the whole array's shape, and where the box begins in it.
    within: tuple[int, ...] = ()
    corner: tuple[int, ...] = ()

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __getitem__(self, index: Any) -> FileArray:
        """Only by slices with no step."""
        corner, shape = list(self.corner or (0,) * len(self.shape)), list(self.shape)
        for axis, cut in enumerate(index if isinstance(index, tuple) else (index,)):
            if cut is not ...:
                start, stop, _ = cut.indices(shape[axis])
                corner[axis], shape[axis] = corner[axis] + start, stop - start
        within = self.within or self.shape
        return replace(self, shape=tuple(shape), within=within, corner=tuple(corner))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        self._read(array := np.empty(self.shape, self.dtype))
        return np.asarray(array, dtype)

    def mapped(self) -> np.ndarray:
        """A whole one as a read-only array, which takes no memory until it is read."""
        array = np.ndarray(self.shape, self.dtype, self.file.mapping, self.offset)
        _MAPPED[id(array)] = self
        weakref.finalize(array, _MAPPED.pop, id(array)).atexit = False
        return array

    def _read(self, into: np.ndarray) -> None:
        for index, offset, around, inner in self._stretches():
            part = into[index]
            if around == part.shape and part.flags.c_contiguous:
                self.file.read(part, offset)
            else:
                self.file.read(whole := np.empty(around, self.dtype), offset)
                part[...] = whole[inner]

    def _write(self, array: np.ndarray) -> None:
        for index, offset, around, inner in self._stretches():
            part = array[index]
            if around != part.shape:
                self.file.read(whole := np.empty(around, self.dtype), offset)
                whole[inner], part = part, whole
            self.file.write(part, offset)

    def _stretches(self) -> Iterator[tuple[Index, int, tuple[int, ...], Index]]:
        """Its parts, each with the offset and shape of a stretch of the file, and its place there.

        A stretch holds only that part, unless the box's rows are too short for a call each.
        """
        shape, size, rank = self.shape, self.dtype.itemsize, len(self.shape)
        within, corner = self.within or shape, self.corner or (0,) * rank
        strides = [size * math.prod(within[axis + 1 :]) for axis in range(rank)]
        # Stretches have all of the axes after this one.
        axis = max((x for x in range(rank) if shape[x] != within[x]), default=0)
        while axis and shape[axis] * strides[axis] < _SHORTEST_RUN:
            if strides[axis - 1] > BLOCK_BYTES:
                break
            axis -= 1
        outer = (*shape[: axis + 1], *within[axis + 1 :])
        is_exact = outer == shape
        inner = [slice(corner[x], corner[x] + shape[x]) for x in range(axis + 1, rank)]
        first = self.offset + sum(corner[x] * strides[x] for x in range(min(axis + 1, rank)))
        limit = min(BLOCK_BYTES, math.prod(outer[axis:]) * size)
        for index in blocks(outer, size, limit):
            cuts = index[:-1]
            offset = first + sum(cut.start * step for cut, step in zip(cuts, strides, strict=False))
            around = (*(cut.stop - cut.start for cut in cuts), *outer[len(cuts) :])
            yield index, offset, around, (...,) if is_exact else (..., *inner)


Array: TypeAlias = np.ndarray | FileArray

# By the ids of the arrays that map them, which keep their owners alive in this way.
_MAPPED: dict[int, FileArray] = {}


def as_numpy(array: Array) -> np.ndarray:
    return array.mapped() if isinstance(array, FileArray) else array


def unmapped(value: T) -> T | FileArray:
    """The FileArray that it maps, if any. Reading that brings no page into this process."""
    return _MAPPED.get(id(value), value)


def blocks(shape: Sequence[int], itemsize: int, limit: int = 0) -> Iterator[Index]:
    """Indexes that keep the rank, and give the elements in order, `limit` bytes at a time."""
    row, axis, limit = math.prod(shape) * itemsize, -1, limit or BLOCK_BYTES
    if not row:
        return
    while row > max(limit, itemsize):
        axis += 1
        row //= shape[axis]
    if axis < 0:
        yield (...,)
        return
    count = max(limit // row, 1)
    for leading in itertools.product(*map(range, shape[:axis])):
        for start in range(0, shape[axis], count):
            last = slice(start, min(start + count, shape[axis]))
            yield (*(slice(x, x + 1) for x in leading), last, ...)


def copy(source: Array, target: Array) -> None:
    """They have one shape and one type, and arrays may have any strides."""
    if isinstance(source, np.ndarray):
        if isinstance(target, np.ndarray):
            target[...] = source
        else:
            target._write(source)
    elif isinstance(target, np.ndarray):
        source._read(target)
    else:
        for index in blocks(source.shape, source.dtype.itemsize):
            target[index]._write(np.asarray(source[index]))


def bytes_of(array: np.ndarray) -> memoryview:
    """Of a row-major array. Not every element type can be a buffer itself."""
    return array.reshape(-1).view(np.uint8).data
