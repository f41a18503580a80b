"""Pinned host memory, which a GPU copies to and from by itself while the host goes on."""

from __future__ import annotations

from collections import defaultdict, deque
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import pyopencl as cl

from dataflow.support import system

# Larger tensors go in parts, so that the host copies one while the GPU copies another.
LARGEST_BLOCK = 8 << 20
_SMALLEST_BLOCK = 4 << 10
# Pinned memory cannot be paged out, so it is kept small.
_MOST_BYTES = 256 << 20
# One core copies less than half of what a GPU's link carries.
_MOST_COPYING_THREADS = 4
_LEAST_BYTES_A_THREAD = 2 << 20


@dataclass(eq=False)
class PendingCopy:
    """A copy that a GPU has been asked for. `into` takes the block's bytes once it is done."""

    block: np.ndarray | None  # None if it is of memory that was pinned where it lay
    event: cl.Event
    into: np.ndarray | None = None
    is_settled: bool = False


class Staging:
    def __init__(self, context: cl.Context, idle_queue: cl.CommandQueue) -> None:
        """Mapping waits for its queue, so it takes one that is always empty."""
        self.nbytes = 0
        self._context, self._queue = context, idle_queue
        self._free: defaultdict[int, list[np.ndarray]] = defaultdict(list)
        self._busy: deque[PendingCopy] = deque()

    def take(self, nbytes: int) -> np.ndarray:
        """A block of at least this size. When there is no room, it waits for the oldest copies."""
        size = max(1 << (nbytes - 1).bit_length(), _SMALLEST_BLOCK)
        while not self._free[size] and self.nbytes + size > _MOST_BYTES:
            if spare := next(filter(None, self._free.values()), None):
                self.nbytes -= spare.pop().nbytes
            elif self._busy:
                self.settle(self._busy[0])
            else:
                # The rest were taken for copies that failed.
                self.nbytes = 0
        if self._free[size]:
            return self._free[size].pop()
        buffer = cl.Buffer(self._context, cl.mem_flags.ALLOC_HOST_PTR, size)
        # pyopencl's annotations allow neither two flags nor the pair that this returns.
        access: Any = cl.map_flags.READ | cl.map_flags.WRITE
        mapped: Any = cl.enqueue_map_buffer(
            self._queue, buffer, access, 0, (size,), np.dtype(np.uint8)
        )
        self.nbytes += size
        return np.asarray(mapped[0])

    def hold(self, transfer: PendingCopy) -> PendingCopy:
        self._busy.append(transfer)
        return transfer

    def settle(self, transfer: PendingCopy) -> None:
        """Wait for a copy, and free its block."""
        if transfer.is_settled:
            return
        transfer.is_settled = True
        self._busy.remove(transfer)
        transfer.event.wait()
        if transfer.block is None:
            return
        if transfer.into is not None:
            copy_on_host(transfer.into, transfer.block[: transfer.into.size])
        self._free[transfer.block.nbytes].append(transfer.block)

    def settle_all(self) -> None:
        """Wait for every copy, even if some fail."""
        failures = []
        while self._busy:
            try:
                self.settle(self._busy[0])
            except cl.Error as error:
                failures.append(error)
        if failures:
            raise failures[0]


def copy_on_host(destination: np.ndarray, source: np.ndarray) -> None:
    """Into the first bytes of `destination`, on several cores if there are many."""
    destination, count = destination[: source.size], source.size // _LEAST_BYTES_A_THREAD
    if count > 1 and (count := min(count, _MOST_COPYING_THREADS, len(system.allowed_cores()))) > 1:
        parts = (np.array_split(x, count) for x in (destination, source))
        deque(_copying_threads().map(np.copyto, *parts), maxlen=0)
    else:
        destination[:] = source


@cache
def _copying_threads() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_MOST_COPYING_THREADS, "dataflow copy")
