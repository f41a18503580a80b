"""Pins the transport's own memory, so that a GPU copies an edge straight to or from its slot.

OpenCL has no call for that. Some drivers pin the memory under a mapped USE_HOST_PTR buffer, and
others stage it themselves, while the host waits. So each GPU is tried once.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from mmap import PAGESIZE
from time import perf_counter
from typing import Any

import numpy as np
import pyopencl as cl

from dataflow.support import system

# Below this, a copy by the host takes less time than the GPU needs to begin one.
SMALLEST_PINNED = 256 << 10
_TRIAL_BYTES = 8 << 20
_TRIAL_ROUNDS = 3


@dataclass(eq=False)
class _Span:
    start: int
    stop: int
    users: set[object] = field(default_factory=set)
    # They keep its memory from being freed while it is pinned.
    arrays: list[np.ndarray] = field(default_factory=list)
    pinned: tuple[cl.Buffer, Any] | None = None  # with its mapping


class Pins:
    """Plans overlay one segment, and a driver may refuse to pin a page twice. So arrays that share
    a page are pinned as one span, which lasts until the last of them is let go."""

    def __init__(self, context: cl.Context, idle_queue: cl.CommandQueue) -> None:
        self._context, self._queue = context, idle_queue
        self._spans: list[_Span] = []

    def __contains__(self, array: np.ndarray) -> bool:
        if not self._spans or array.nbytes < SMALLEST_PINNED:
            return False
        first = array.ctypes.data
        return any(x.pinned and x.start <= first <= x.stop - array.nbytes for x in self._spans)

    def add(self, *hosts: np.ndarray) -> Callable[[], None]:
        """Pin these bytes, and give the function that undoes it. They keep their values.

        No copy of a span that they touch may be in progress. A driver limits what may be pinned,
        and what it refuses is left to be staged.
        """
        user, runs, last_page = object(), list[list[_Span]](), -1
        new = (_Span(x.ctypes.data, x.ctypes.data + x.nbytes, {user}, [x]) for x in hosts)
        for span in sorted((*self._spans, *new), key=lambda x: x.start):
            if span.start // PAGESIZE > last_page:
                runs.append([])
            runs[-1].append(span)
            last_page = max(last_page, (span.stop - 1) // PAGESIZE)
        self._spans = list(map(self._joined, runs))
        for span in self._spans:
            if user in span.users and not span.pinned:
                with suppress(cl.Error):
                    self._pin(span)
        return partial(self._remove, user)

    def _joined(self, spans: list[_Span]) -> _Span:
        """One that holds all the others stays pinned."""
        start, stop = spans[0].start, max(x.stop for x in spans)
        whole = next((x for x in spans if (x.start, x.stop) == (start, stop)), None)
        whole = whole or _Span(start, stop, arrays=[y for x in spans for y in x.arrays])
        for span in spans:
            if span is not whole:
                self._unpin(span)
                whole.users |= span.users
        return whole

    def _remove(self, user: object) -> None:
        for span in [x for x in self._spans if user in x.users]:
            span.users.remove(user)
            if not span.users:
                self._spans.remove(span)
                self._unpin(span)

    def _pin(self, span: _Span) -> None:
        memory = (ctypes.c_ubyte * (span.stop - span.start)).from_address(span.start)
        host = np.frombuffer(memoryview(memory), np.uint8)
        buffer = cl.Buffer(self._context, cl.mem_flags.USE_HOST_PTR, hostbuf=host)
        # With any other flag, a driver that keeps a copy on the GPU would write that over them.
        access = cl.map_flags.WRITE_INVALIDATE_REGION
        mapped: Any = cl.enqueue_map_buffer(self._queue, buffer, access, 0, host.shape, host.dtype)
        span.pinned = buffer, mapped[0].base

    def _unpin(self, span: _Span) -> None:
        if span.pinned:
            (buffer, mapping), span.pinned = span.pinned, None
            mapping.release(self._queue).wait()
            buffer.release()


def pinning_pays(pins: Pins, queue: cl.CommandQueue) -> bool:
    """Whether copies of pinned memory are right, and leave the host free for most of their time."""
    host = np.frombuffer(system.private_memory(_TRIAL_BYTES), np.uint8)
    host.view(np.int32)[:] = np.arange(_TRIAL_BYTES // 4)
    expected, busy = host.copy(), []
    try:
        memory = cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, _TRIAL_BYTES)
        unpin = pins.add(host)
        for _ in range(_TRIAL_ROUNDS if host in pins else 0):
            up = _share_spent_enqueueing(queue, memory, host)
            host[:] = 0
            busy.append(max(up, _share_spent_enqueueing(queue, host, memory)))
        unpin()
        memory.release()
    except cl.Error:
        return False
    return min(busy, default=1) < 0.5 and np.array_equal(host, expected)


def _share_spent_enqueueing(queue: cl.CommandQueue, destination: Any, source: Any) -> float:
    began = perf_counter()
    event = cl.enqueue_copy(queue, destination, source, is_blocking=False)
    queue.flush()
    enqueued = perf_counter()
    event.wait()
    return (enqueued - began) / (perf_counter() - began)
