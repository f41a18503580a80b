"""One Session's blocks of memory on one device, counted against its limit.

Runs take turns and a temporary holds nothing between them, so programs share their temporaries.
A block is freed when its last user lets go.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from dataflow.errors import ResourceExhaustedError
from dataflow.primitives.boundary import Piece
from dataflow.support import switches
from workers.backends.base import Backend, Memory

# What a device calls a variable, or a region of one. Plans that cut it differently share nothing.
Key: TypeAlias = str | tuple[str, Piece]

# Each plan keeps copies of its own, so many batch sizes could otherwise fill the device.
_KEPT_PART = 8
_SETS_OF_TEMPORARIES = 8


def key_of(variable: str, region: Piece | None) -> Key:
    return variable if region is None else (variable, region)


@dataclass(eq=False)
class Block:
    memory: Memory
    nbytes: int
    users: int = 1
    # Of a variable: its name, and a number that rises whenever its value may change.
    key: Key | None = None
    version: int = 0


class DeviceMemory:
    def __init__(self, backend: Backend, limit: int) -> None:
        self._backend = backend
        self._limit = limit
        self._temporaries: dict[Block, None] = {}
        self._variables: dict[Key, Block] = {}
        self._kept: dict[Block, None] = {}
        # How to map each variable of which the replicas keep one copy.
        self.shared: Mapping[Key, Callable[[], np.ndarray]] = {}
        self.held = 0
        self.peak = 0

    def allocate(self, nbytes: int, shared: Callable[[], np.ndarray] | None = None) -> Block:
        if self.held + nbytes > self._limit:
            raise ResourceExhaustedError(
                f"{nbytes:,} more bytes do not fit: {self.held:,} are in use, and the limit is "
                f"{self._limit:,}."
            )
        backend = self._backend
        memory = backend.wrap(shared()) if shared else backend.allocate(max(nbytes, 1))
        block = Block(memory, nbytes)
        self.held += nbytes
        self.peak = max(self.peak, self.held)
        return block

    @property
    def free(self) -> int:
        return self._limit - self.held

    @property
    def is_scarce(self) -> bool:
        """Whether the temporaries might not fit beside a second set, with room to grow."""
        return self.free < _SETS_OF_TEMPORARIES * sum(block.nbytes for block in self._temporaries)

    def can_keep(self, nbytes: int) -> bool:
        """Whether there is room for values that only save time."""
        kept = nbytes + sum(block.nbytes for block in self._kept)
        return kept <= self._limit // _KEPT_PART

    def kept(self, nbytes: int) -> Block:
        block = self.allocate(nbytes)
        self._kept[block] = None
        return block

    def variable(self, name: Key, nbytes: int) -> Block:
        """The variable's one block here, with one more user."""
        block = self._variables.get(name)
        if block is None:
            block = self._variables[name] = self.allocate(nbytes, self.shared.get(name))
            block.key = name
        else:
            block.users += 1
        return block

    def temporaries(self, sizes: Sequence[int]) -> list[Block]:
        """A distinct block for each size: the smallest that another program has, or a new one."""
        shared = self._temporaries if switches.enabled("share_temporaries") else {}
        spare = sorted(shared, key=lambda block: block.nbytes)
        taken: dict[int, Block] = {}
        try:
            for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
                position = bisect_left(spare, sizes[index], key=lambda block: block.nbytes)
                if position < len(spare):
                    taken[index] = spare.pop(position)
                    taken[index].users += 1
                else:
                    taken[index] = self.allocate(sizes[index])
                    self._temporaries[taken[index]] = None
        except BaseException:
            self.release(taken.values())
            raise
        return [taken[index] for index in range(len(sizes))]

    def release(self, blocks: Iterable[Block]) -> None:
        for block in blocks:
            block.users -= 1
            if not block.users:
                self._temporaries.pop(block, None)
                self._kept.pop(block, None)
                if block.key is not None:
                    del self._variables[block.key]
                self._backend.release(block.memory)
                block.memory = None
                self.held -= block.nbytes
