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
_ARRAY_BYTES = 128 << 20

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
        if (largest := system.limit("FSIZE")) is not None:
            room = Room(min(room.memory, largest), min(room.disk, largest))
        if room.memory >= min(wanted, room.disk):
            with suppress(OSError):
                self._file, self.limit = spool.in_memory(), room.memory
                return
        self._file, self.limit = spool.on_disk(), room.disk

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
