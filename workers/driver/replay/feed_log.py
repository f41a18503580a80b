"""The feeds of the runs since a snapshot, one after another: first in an array, then in a file.

Each snapshot starts both again, since fresh pages cost several times what the copy does.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple, TypeAlias

import numpy as np

from dataflow.support import spool, system

# One Zen 5 core copied 13 GB/s to an array, and 4 GB/s to a file in memory.
_ARRAY_BYTES = 256 << 20
_FILE_EXTRA_SECONDS_PER_BYTE = 1 / 4e9 - 1 / 13e9

# The place, shape and type of each feed that a plan reads.
Layout: TypeAlias = list[tuple[int, tuple[int, ...], np.dtype]]


class Room(NamedTuple):
    """Bytes that may be taken."""

    memory: int
    disk: int


class FeedLog:
    def __init__(self, room: Room, wanted: int) -> None:
        """The file is in memory, unless that has less than is `wanted` and the disk has more."""
        self.size = 0
        # Where addresses are rationed, the runs need them more.
        is_rationed = system.limit("AS") or system.limit("DATA")
        self._array = np.empty(0 if is_rationed else min(_ARRAY_BYTES, room.memory), np.uint8)
        self._bytes = self._array.data
        # The array's size, and how much longer the file takes for so many bytes.
        self.quick_bytes = self._array.size
        self.quick_saving = self.quick_bytes * _FILE_EXTRA_SECONDS_PER_BYTE
        if (largest := system.limit("FSIZE")) is not None:
            room = Room(min(room.memory, largest), min(room.disk, largest))
        if room.memory >= min(wanted, room.disk):
            with suppress(OSError):
                self._file, self.limit = spool.in_memory(), room.memory
                return
        self._file, self.limit = spool.on_disk(), room.disk

    def write_small(self, feeds: Sequence[np.ndarray], layout: Layout, offset: int) -> None:
        """They must fit in the array. A view of it would cost more than their second copy does."""
        for index, _, _ in layout:
            end = offset + feeds[index].nbytes
            self._bytes[offset:end], offset = feeds[index].tobytes(), end

    def write(self, feeds: Sequence[np.ndarray], layout: Layout, offset: int) -> None:
        for index, shape, dtype in layout:
            feed = feeds[index]
            if (end := offset + feed.nbytes) <= self._array.size:
                np.ndarray(shape, dtype, self._array, offset)[...] = feed
            else:
                self._file.write(feed, offset)
            offset = end

    def read(self, layout: Layout, offset: int) -> list[np.ndarray]:
        feeds: list[np.ndarray] = []
        for index, shape, dtype in layout:
            feed = np.empty(shape, dtype)
            if (end := offset + feed.nbytes) <= self._array.size:
                feed[...] = np.ndarray(shape, dtype, self._array, offset)
            else:
                self._file.read(feed, offset)
            feeds += [np.empty(0)] * (index - len(feeds)) + [feed]
            offset = end
        return feeds
