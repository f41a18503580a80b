"""Room outside the process's own memory, for values on their way somewhere and for snapshots.

Its files have no names, so no other user can open them, and they go with the process however that
ends. An array's room is given back as soon as nothing refers to it.
"""

from __future__ import annotations

import math
import mmap
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable
from contextlib import suppress

import numpy as np

from dataflow.errors import ResourceExhaustedError, UnavailableError
from dataflow.support import system
from dataflow.support.file_arrays import Array, File, FileArray, copy

# So many of a spool's bytes are ordinary arrays, and so a small model needs no file.
HEAP_BYTES = 32 << 20
# Others need the disk too.
_LEFT_FREE = 256 << 20


class _Temporary(File):
    """It grows as room is reserved in it."""

    size = 0
    # A forked child shares it, and may need values that this process has finished with. So no room
    # is given back after a fork, unless the child is refused them.
    is_forked = False
    refuses_children = False

    def __init__(self, descriptor: int) -> None:
        super().__init__(descriptor)
        self._process = os.getpid()
        _OPEN.add(self)

    def free(self, start: int, nbytes: int) -> None:
        if os.getpid() == self._process and (self.refuses_children or not self.is_forked):
            system.free_range(self.descriptor, start, nbytes + -nbytes % mmap.PAGESIZE)

    def read(self, into: np.ndarray, offset: int) -> None:
        if self.refuses_children and os.getpid() != self._process:
            raise UnavailableError(
                "A forked process cannot read this value. Use it before the fork."
            )
        super().read(into, offset)

    def reserve(self, nbytes: int) -> int:
        """Where they begin."""
        start, length = self.size, nbytes + -nbytes % mmap.PAGESIZE
        system.allocate(self.descriptor, start, length)
        self.size += length
        return start

    def write(self, array: np.ndarray, offset: int) -> None:
        try:
            super().write(array, offset)
        except OSError as error:
            raise ResourceExhaustedError(f"A temporary file cannot be written: {error}") from None


_OPEN: weakref.WeakSet[_Temporary] = weakref.WeakSet()


def _note_fork() -> None:
    for file in list(_OPEN):
        file.is_forked = True


system.before_fork(_note_fork)


def in_memory() -> _Temporary:
    return _Temporary(system.nameless_file(b"dataflow spool"))


def on_disk() -> _Temporary:
    with tempfile.TemporaryFile(dir=folder()) as file:
        return _Temporary(os.dup(file.fileno()))


def folder() -> str:
    """The temporary folder. Some systems keep /tmp in memory, and /var/tmp on a disk."""
    usual, other = tempfile.gettempdir(), "/var/tmp"
    if usual == "/tmp" and system.is_in_memory(usual) and os.access(other, os.W_OK):
        return other
    return usual


def free_disk() -> int:
    with suppress(OSError):
        return max(shutil.disk_usage(folder()).free - _LEFT_FREE, 0)
    return 0


class _Range:
    """Of a temporary file, which has a hole there afterwards."""

    def __init__(self, file: _Temporary, start: int, nbytes: int) -> None:
        weakref.finalize(self, file.free, start, nbytes).atexit = False


class Spool:
    """Gives out arrays: a few on the heap, then in `memory` bytes of a file, then on the disk.

    With a bound on the `disk` it raises when those are full. With none, the heap takes the rest.
    """

    def __init__(
        self, memory: int = 0, disk: int | None = None, prefers_disk: bool = False
    ) -> None:
        self._heap, self._is_bounded = HEAP_BYTES, disk is not None
        self._room: dict[Callable[[], _Temporary], int | None] = {in_memory: memory, on_disk: disk}
        if prefers_disk:
            self._room = dict(reversed(self._room.items()))
        self._files: dict[Callable[[], _Temporary], _Temporary] = {}

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> Array:
        return self._in_file(shape, dtype) or np.empty(shape, dtype)

    def copy(self, source: Array) -> Array:
        copy(source, target := self.empty(source.shape, source.dtype))
        return target

    def take(self, array: np.ndarray) -> Array:
        """The array itself, if the heap is the place for it."""
        if target := self._in_file(array.shape, array.dtype):
            copy(array, target)
        return target or array

    def _in_file(self, shape: tuple[int, ...], dtype: np.dtype) -> FileArray | None:
        nbytes = math.prod(shape) * dtype.itemsize
        if nbytes <= max(self._heap, mmap.PAGESIZE) or dtype.hasobject:
            self._heap -= nbytes
            return None
        for kind, room in self._room.items():
            if nbytes <= (room := free_disk() if room is None else room):
                with suppress(OSError):
                    file = self._files[kind] = self._files.get(kind) or kind()
                    # A data loader's processes must not keep an old snapshot in memory.
                    file.refuses_children = self._is_bounded
                    start = file.reserve(nbytes)
                    self._room[kind] = room - nbytes
                    return FileArray(file, start, shape, dtype, _Range(file, start, nbytes))
        if self._is_bounded:
            raise ResourceExhaustedError(
                f"Neither spare memory nor {folder()} has room for {nbytes:,} more bytes."
            )
        return None
