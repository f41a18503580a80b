"""Pins the transport's own memory, so that a GPU copies an edge straight to or from its slot.

OpenCL has no call for that. Some drivers pin the memory under a mapped USE_HOST_PTR buffer, and
others stage it themselves, while the host waits. So each GPU is tried once.
"""

from __future__ import annotations

from collections.abc import Callable
from time import perf_counter
from typing import Any

import numpy as np
import pyopencl as cl

from dataflow.support import system

# Below this, a copy by the host takes less time than the GPU needs to begin one.
SMALLEST_PINNED = 256 << 10
_TRIAL_BYTES = 8 << 20
_TRIAL_ROUNDS = 3


class Pins:
    def __init__(self, context: cl.Context, idle_queue: cl.CommandQueue) -> None:
        self._context, self._queue = context, idle_queue
        self._ranges: list[range] = []

    def __contains__(self, array: np.ndarray) -> bool:
        if not self._ranges or array.nbytes < SMALLEST_PINNED:
            return False
        first = array.ctypes.data
        return any(first in x and first + array.nbytes <= x.stop for x in self._ranges)

    def add(self, host: np.ndarray) -> Callable[[], None]:
        """Pin these bytes, and give the function that undoes it. They keep their values."""
        buffer = cl.Buffer(self._context, cl.mem_flags.USE_HOST_PTR, hostbuf=host)
        # With any other flag, a driver that keeps a copy on the GPU would write that over them.
        access = cl.map_flags.WRITE_INVALIDATE_REGION
        mapped: Any = cl.enqueue_map_buffer(self._queue, buffer, access, 0, host.shape, host.dtype)
        pinned = range(host.ctypes.data, host.ctypes.data + host.nbytes)
        self._ranges.append(pinned)

        def remove() -> None:
            self._ranges.remove(pinned)
            mapped[0].base.release(self._queue).wait()
            buffer.release()

        return remove


def pinning_pays(pins: Pins, queue: cl.CommandQueue) -> bool:
    """Whether copies of pinned memory are right, and leave the host free for most of their time."""
    host = np.frombuffer(system.private_memory(_TRIAL_BYTES), np.uint8)
    host.view(np.int32)[:] = np.arange(_TRIAL_BYTES // 4)
    expected, busy = host.copy(), []
    try:
        memory = cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, _TRIAL_BYTES)
        unpin = pins.add(host)
        for _ in range(_TRIAL_ROUNDS):
            up = _share_spent_enqueueing(queue, memory, host)
            host[:] = 0
            busy.append(max(up, _share_spent_enqueueing(queue, host, memory)))
        unpin()
        memory.release()
    except cl.Error:
        return False
    return min(busy) < 0.5 and np.array_equal(host, expected)


def _share_spent_enqueueing(queue: cl.CommandQueue, destination: Any, source: Any) -> float:
    began = perf_counter()
    event = cl.enqueue_copy(queue, destination, source, is_blocking=False)
    queue.flush()
    enqueued = perf_counter()
    event.wait()
    return (enqueued - began) / (perf_counter() - began)
