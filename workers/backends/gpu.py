"""A device with memory of its own, whose copies overlap its kernels.

    host -> pinned block -> upload queue ---+
                                            | events, for each block of the device's memory
                              kernel queue -+
                                            |
    host <- pinned block <- download queue -+

Work on one block happens in the order in which it was asked for, but for a kernel and a download
that both only read it. The host waits only for what it reads.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import pyopencl as cl

from dataflow.support import switches
from workers.backends import tuning
from workers.backends.base import Call
from workers.backends.health import Health
from workers.backends.opencl import Bound, OpenCLBackend, target_of
from workers.backends.staging import LARGEST_BLOCK, PendingCopy, Staging
from workers.codegen.source import Target


def backend_for(
    device: cl.Device, schedule: str | None = None, own_memory: bool = False
) -> OpenCLBackend:
    """The backend that suits a device, with whatever tuning has measured on it."""
    target = target_of(device, schedule)
    if target.schedule == "gpu" and switches.enabled("tuning"):
        target = replace(target, rates=tuning.load(device))
    is_gpu = own_memory or not device.type & cl.device_type.CPU
    if is_gpu and switches.enabled("overlapped_copies"):
        return GpuBackend(device, target)
    return OpenCLBackend(device, own_memory=own_memory, target=target)


class GpuBackend(OpenCLBackend):
    _health: Health

    def __init__(self, device: cl.Device, target: Target) -> None:
        super().__init__(device, own_memory=True, target=target)
        with self._translated("start"):
            self._uploads, self._downloads = (cl.CommandQueue(self.context) for _ in range(2))
            self.staging = Staging(self.context, self._idle_queue)
        # For each block of memory, the last of each kind of work on it that may be unfinished.
        self._used: dict[int, cl.Event] = {}
        self._uploaded: dict[int, cl.Event] = {}
        self._downloaded: dict[int, cl.Event] = {}

    def allocate(self, nbytes: int) -> cl.Buffer:
        with self._health:
            return super().allocate(nbytes)

    def release(self, memory: cl.Buffer) -> None:
        for events in () if self._health.fault else (self._used, self._uploaded, self._downloaded):
            events.pop(memory.int_ptr, None)
        super().release(memory)

    def write(self, memory: cl.Buffer, array: np.ndarray, offset: int = 0) -> None:
        earlier = _events(memory, self._used, self._downloaded)
        with self._translated(f"take {array.nbytes:,} bytes"), self._health:
            for start, part in _parts(array):
                block = self.staging.take(part.size)
                block[: part.size] = part
                event = self._uploaded[memory.int_ptr] = cl.enqueue_copy(
                    self._uploads,
                    memory,
                    block[: part.size],
                    dst_offset=offset + start,
                    wait_for=earlier,
                    is_blocking=False,
                )
                self.staging.hold(PendingCopy(block, event))
                self._uploads.flush()

    def read(self, memory: cl.Buffer, into: np.ndarray, offset: int = 0) -> None:
        self.start_read(memory, into, offset)
        self.finish()

    def start_read(
        self, memory: cl.Buffer, into: np.ndarray, offset: int = 0
    ) -> Callable[[], object]:
        earlier, transfers = _events(memory, self._used, self._uploaded), []
        with self._translated(f"give back {into.nbytes:,} bytes"), self._health:
            for start, part in _parts(into):
                block = self.staging.take(part.size)
                event = self._downloaded[memory.int_ptr] = cl.enqueue_copy(
                    self._downloads,
                    block[: part.size],
                    memory,
                    src_offset=offset + start,
                    wait_for=earlier,
                    is_blocking=False,
                )
                transfers.append(self.staging.hold(PendingCopy(block, event, part)))
                self._downloads.flush()
        return partial(self._settle, transfers)

    def finish(self) -> None:
        self._refuse_if_lost()
        # Even after a failure nothing stays pending: work that waits for a failed event fails too.
        for events in (self._used, self._uploaded, self._downloaded):
            events.clear()
        with self._health:
            try:
                with self._translated("copy its results"):
                    self.staging.settle_all()
            finally:
                super().finish()
        self._health.queued.clear()

    def _settle(self, transfers: list[PendingCopy]) -> None:
        with self._translated("copy its results"), self._health:
            for transfer in transfers:
                self.staging.settle(transfer)

    def _launch(self, stages: list[Bound], call: Call) -> None:
        written = [x.int_ptr for x in (*call.outputs, call.scratch) if x is not None]
        used = [*written, *(x.int_ptr for x in call.inputs)]
        earlier = [self._uploaded[x] for x in used if x in self._uploaded]
        earlier += [self._downloaded[x] for x in written if x in self._downloaded]
        try:
            for function, global_size, local_size in stages:
                event = self._last_launch = cl.enqueue_nd_range_kernel(
                    self.queue, function, global_size, local_size, wait_for=earlier
                )
                earlier = []
            # Another queue may wait only for what has been flushed, and the GPU should start now.
            self.queue.flush()
        except cl.Error as error:
            raise self._error("run a kernel", error) from None
        self._used.update(dict.fromkeys(used, event))
        self._health.queued.append(call.kernel)


def _events(memory: cl.Buffer, *kinds: dict[int, cl.Event]) -> list[cl.Event]:
    return [events[memory.int_ptr] for events in kinds if memory.int_ptr in events]


def _parts(array: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """The bytes of a row-major array, in views that each fit a pinned block, with their offsets."""
    data = array.reshape(-1).view(np.uint8)
    for start in range(0, data.size, LARGEST_BLOCK):
        yield start, data[start : start + LARGEST_BLOCK]
