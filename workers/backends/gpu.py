"""A device with memory of its own, whose copies overlap its kernels.

    host -> pinned block -> upload queue ---+
                                            | events, for each block of the device's memory
                              kernel queue -+
                                            |
    host <- pinned block <- download queue -+

Work on one block happens in the order in which it was asked for, but for a kernel and a download
that both only read it. The host waits only for what it reads. Where the driver can pin a slot of
the transport, that slot is the pinned block.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property, partial

import numpy as np
import pyopencl as cl

from dataflow.support import switches
from workers.backends import tuning
from workers.backends.base import Call, Reading
from workers.backends.health import Health, abandon
from workers.backends.opencl import Bound, OpenCLBackend, target_of
from workers.backends.pinning import SMALLEST_PINNED, Pins, pinning_pays
from workers.backends.staging import LARGEST_BLOCK, PendingCopy, Staging, copy_on_host
from workers.codegen.source import Target

# Each flush costs a call into the kernel's driver. Batches double up to this many launches, so an
# idle GPU begins at once.
_LONGEST_BATCH = 32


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
        self._pins = Pins(self.context, self._idle_queue)
        self._unflushed, self._batch = 0, 1

    def allocate(self, nbytes: int) -> cl.Buffer:
        with self._health:
            return super().allocate(nbytes)

    def release(self, memory: cl.Buffer) -> None:
        for events in () if self._health.fault else (self._used, self._uploaded, self._downloaded):
            events.pop(memory.int_ptr, None)
        super().release(memory)

    def pin(self, *hosts: np.ndarray) -> Callable[[], None]:
        if (large := [x for x in hosts if x.nbytes >= SMALLEST_PINNED]) and self.pins_slots:
            with self._translated("pin the host's memory"), self._health:
                return partial(self._unpin, self._pins.add(*large))
        return lambda: None

    @cached_property
    def pins_slots(self) -> bool:
        with self._health:
            return switches.enabled("pinned_slots") and pinning_pays(self._pins, self._idle_queue)

    def write(self, memory: cl.Buffer, array: np.ndarray, offset: int = 0) -> None:
        with self._translated(f"take {array.nbytes:,} bytes"), self._health:
            for start, part in _parts(array):
                block = self.staging.take(part.size)
                copy_on_host(block, part)
                event = self._upload(memory, block[: part.size], offset + start)
                self.staging.hold(PendingCopy(block, event))

    def start_write(self, memory: cl.Buffer, array: np.ndarray) -> None:
        if array not in self._pins:
            self.write(memory, array)
            return
        with self._translated(f"take {array.nbytes:,} bytes"):
            self.staging.hold(PendingCopy(None, self._upload(memory, array, 0)))

    def read(self, memory: cl.Buffer, into: np.ndarray, offset: int = 0) -> None:
        self.start_read(memory, into, offset)
        self.finish()

    def start_read(self, memory: cl.Buffer, into: np.ndarray, offset: int = 0) -> Reading:
        hold, copies = self.staging.hold, []
        with self._translated(f"give back {into.nbytes:,} bytes"), self._health:
            if into in self._pins:
                copies.append(hold(PendingCopy(None, self._download(memory, into, offset))))
            for start, part in () if copies else _parts(into):
                block = self.staging.take(part.size)
                event = self._download(memory, block[: part.size], offset + start)
                copies.append(hold(PendingCopy(block, event, part)))
        return Reading(partial(self._have_ended, copies), partial(self._settle, copies))

    def flush(self) -> None:
        if self._unflushed:
            self._unflushed = 0
            with self._translated("run a kernel"):
                self.queue.flush()

    def finish(self) -> None:
        self._refuse_if_lost()
        # Even after a failure nothing stays pending: work that waits for a failed event fails too.
        for events in (self._used, self._uploaded, self._downloaded):
            events.clear()
        self._batch = 1
        with self._health:
            try:
                self.flush()
                with self._translated("copy its results"):
                    self.staging.settle_all()
            finally:
                super().finish()
        self._health.queued.clear()

    def _upload(self, memory: cl.Buffer, pinned: np.ndarray, offset: int) -> cl.Event:
        earlier = self._flushed(memory, self._used, self._downloaded)
        event = self._uploaded[memory.int_ptr] = cl.enqueue_copy(
            self._uploads, memory, pinned, dst_offset=offset, wait_for=earlier, is_blocking=False
        )
        self._uploads.flush()
        return event

    def _download(self, memory: cl.Buffer, pinned: np.ndarray, offset: int) -> cl.Event:
        earlier = self._flushed(memory, self._used, self._uploaded)
        event = self._downloaded[memory.int_ptr] = cl.enqueue_copy(
            self._downloads, pinned, memory, src_offset=offset, wait_for=earlier, is_blocking=False
        )
        self._downloads.flush()
        return event

    def _flushed(self, memory: cl.Buffer, *kinds: dict[int, cl.Event]) -> list[cl.Event]:
        """The block's events of these kinds. Another queue may wait only for what is flushed."""
        if memory.int_ptr in self._used:
            self.flush()
        return [events[memory.int_ptr] for events in kinds if memory.int_ptr in events]

    def _unpin(self, unpin: Callable[[], None]) -> None:
        if self._health.fault:
            abandon(unpin)
            return
        with self._translated("unpin the host's memory"), self._health:
            unpin()

    def _have_ended(self, transfers: list[PendingCopy]) -> bool:
        """The status of one that has failed is negative."""
        with self._translated("copy its results"):
            return all(x.event.command_execution_status <= 0 for x in transfers[-1:])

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
            self._unflushed += 1
            if self._unflushed >= self._batch:
                self._unflushed, self._batch = 0, min(2 * self._batch, _LONGEST_BATCH)
                self.queue.flush()
        except cl.Error as error:
            raise self._error("run a kernel", error) from None
        self._used.update(dict.fromkeys(used, event))
        self._health.queued.append(call.kernel)


def _parts(array: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """The bytes of a row-major array, in views that each fit a pinned block, with their offsets."""
    data = array.reshape(-1).view(np.uint8)
    for start in range(0, data.size, LARGEST_BLOCK):
        yield start, data[start : start + LARGEST_BLOCK]
