"""Within one Linux host: tensors lie in shared memory, and a message is a few bytes on a pipe.

Each party reads one pipe, which all the others write. The system calls order memory, so a slot is
whole when its message arrives, on any processor. The segment has no name and is not in /dev/shm:
it ends with the last process that holds it. All the plans of a Session overlay that one segment. A
second such file holds the variables of which replicas keep one copy.

The driver hands out the descriptors over a Unix socket to each worker. The socket then stays
silent, and its closing tells either side that the other has died. On a host without the driver, the
first worker does that part.
"""

from __future__ import annotations

import errno
import hmac
import mmap
import os
import secrets
import socket
import struct
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from time import perf_counter
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import psutil

from dataflow.errors import ResourceExhaustedError
from dataflow.support import switches, system
from placement.schedule.program import Edge
from placement.topology import DRIVER
from workers.transport.base import (
    GONE,
    NO_PAYLOAD,
    WINDOW_BYTES,
    Message,
    Payload,
    Slots,
    WindowedTransport,
)

# The last field unpacks as an empty payload. A write this short is never split or interleaved.
_MESSAGE = struct.Struct("qqqq0s")
_READ_BYTES = 128 * _MESSAGE.size

# Waking a sleeping core costs tens of microseconds, so a wait longer than this gains little.
_SPIN_SECONDS = 1e-3
# A yield that takes this long gave a whole time slice to another process: the core is not free.
_LOST_SLICE_SECONDS = 1e-3
_REST_SECONDS = 0.1

# Whether the driver has a core to spin on, while these devices are busy.
Spins: TypeAlias = Callable[[frozenset[int]], bool]


class Span(NamedTuple):
    """Where a shared variable lies in its file."""

    offset: int
    nbytes: int


class _End(WindowedTransport):
    def __init__(self, party: int, spin: bool) -> None:
        self._party, self._spins = party, spin
        self._spin_from = 0.0
        self._descriptors: list[int] = []
        self._lifelines: dict[int, tuple[int, socket.socket]] = {}
        self._unsent: dict[int, deque[bytes]] = {}
        self._wakeups: set[int] = set()
        self._poll, self._yield = system.poller()
        self._segment = self._variables = -1
        self._pipes: dict[int, int] = {}
        self._slots = Slots(self._map)

    def _attach(
        self, segment: int, inbox: int, pipes: Sequence[int], devices: Sequence[int]
    ) -> None:
        """`pipes` lead to each of the devices and, last, to the driver."""
        self._segment, self._inbox = segment, inbox
        self._pipes = dict(zip([*devices, DRIVER], pipes, strict=True))
        self._poll.register(inbox, system.READABLE)
        self._only_inbox = [(inbox, system.READABLE)]

    def _watch(self, party: int, lifeline: socket.socket) -> None:
        self._lifelines[lifeline.fileno()] = party, lifeline
        self._poll.register(lifeline, system.READABLE)

    def wake_for(self, descriptor: int) -> None:
        """Make `receive` return whenever this can be read."""
        self._wakeups.add(descriptor)
        self._poll.register(descriptor, system.READABLE)

    def slots(self, edges: Sequence[Edge]) -> dict[int, np.ndarray]:
        return self._slots(edges)

    def window(self) -> np.ndarray:
        return self._slots.first(WINDOW_BYTES)

    def _map(self, size: int) -> mmap.mmap:
        # All who grow it at one time are loading one plan, and so agree on the size.
        if os.fstat(self._segment).st_size < size:
            os.ftruncate(self._segment, size)
        return mmap.mmap(self._segment, size)

    def post(self, destination: int, kind: int, run: int, subject: int, payload: Payload) -> None:
        pipe = self._pipes[destination]
        message = _MESSAGE.pack(kind, run, self._party, subject, b"")
        try:
            os.write(pipe, message)
        except BlockingIOError:
            self._unsent.setdefault(pipe, deque()).append(message)
            self._poll.register(pipe, system.WRITABLE)
        except BrokenPipeError:
            pass  # Its reader is gone, which a lifeline reports.

    def receive(self, timeout: float | None) -> Iterable[Message]:
        ready = self._spins and timeout != 0 and self._spin()
        # poll takes milliseconds, as a C int.
        ready = ready or self._poll.poll(None if timeout is None else min(timeout, 1e6) * 1e3)
        if ready == self._only_inbox:
            return _MESSAGE.iter_unpack(os.read(self._inbox, _READ_BYTES))
        messages: list[Any] = []
        for descriptor, _ in ready:
            if descriptor == self._inbox:
                messages += _MESSAGE.iter_unpack(os.read(descriptor, _READ_BYTES))
            elif descriptor in self._lifelines:
                messages.append((GONE, 0, self._lifelines[descriptor][0], 0, NO_PAYLOAD))
            elif descriptor not in self._wakeups:
                self._flush(descriptor)
        return messages

    def severed(self) -> tuple[int, ...]:
        return ()

    def _spin(self) -> list[tuple[int, int]]:
        now = perf_counter()
        if now < self._spin_from:
            return []
        poll, end = self._poll.poll, now + _SPIN_SECONDS
        while not (ready := poll(0)) and now < end:
            self._yield()
            before, now = now, perf_counter()
            if now - before > _LOST_SLICE_SECONDS:
                self._spin_from = now + _REST_SECONDS
        return ready

    def _flush(self, pipe: int) -> None:
        unsent = self._unsent[pipe]
        with suppress(BlockingIOError):
            while unsent:
                with suppress(BrokenPipeError):
                    os.write(pipe, unsent[0])
                unsent.popleft()
            self._poll.unregister(pipe)

    def close(self) -> None:
        # A late call must fail, and not reach whatever file next gets one of these numbers.
        self._segment, self._variables, self._pipes, self._slots.memory = -1, -1, {}, None
        for _, lifeline in self._lifelines.values():
            # Closing alone would tell nobody while a forked child has a copy.
            with suppress(OSError):
                lifeline.shutdown(socket.SHUT_RDWR)
            lifeline.close()
        while self._descriptors:
            os.close(self._descriptors.pop())


@dataclass(frozen=True)
class SharedTicket:
    address: str
    secret: bytes
    device: int
    devices: tuple[int, ...]  # all those of this host
    spin: bool

    def connect(self) -> SharedWorkerEnd:
        return SharedWorkerEnd(self)


class SharedWorkerEnd(_End):
    def __init__(self, ticket: SharedTicket) -> None:
        super().__init__(ticket.device, ticket.spin)
        self._devices = ticket.devices
        self._lifeline = system.local_socket()
        try:
            self._lifeline.connect(ticket.address)
            self._lifeline.sendall(ticket.secret)
        except OSError:
            self._lifeline.close()
            raise
        self._watch(DRIVER, self._lifeline)

    def start(self) -> None:
        count = 4 + len(self._devices)
        descriptors = system.receive_descriptors(self._lifeline, count)
        if descriptors is None:
            raise ConnectionError("the process that holds the shared memory has ended")
        self._descriptors = descriptors
        if len(self._descriptors) < count:
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        segment, self._variables, inbox, *pipes = self._descriptors
        self._attach(segment, inbox, pipes, self._devices)

    def variable(self, span: Span) -> np.ndarray:
        try:
            memory = np.frombuffer(memoryview(system.map_file(self._variables, *span)), np.uint8)
        except OSError as error:
            raise ResourceExhaustedError(
                f"The host cannot map {span.nbytes:,} bytes: {error}"
            ) from None
        if switches.enabled("huge_pages"):
            system.collapse_pages(memory.ctypes.data, span.nbytes)
        return memory

    def interrupt(self) -> None:
        with suppress(OSError):
            self._lifeline.shutdown(socket.SHUT_RDWR)


class SharedDriverEnd(_End):
    hears_all = True

    def __init__(self, workers_spin: Mapping[int, bool], driver_spins: Spins | None = None) -> None:
        """`workers_spin` has an entry for each device of this host."""
        super().__init__(DRIVER, spin=False)
        self._workers_spin, self._driver_spins = workers_spin, driver_spins
        self._secrets = {device: secrets.token_bytes(16) for device in workers_spin}
        self._address = system.abstract_address(f"dataflow-{secrets.token_hex(8)}")
        self._listener = system.local_socket()
        self._listener.bind(self._address)
        self._listener.listen(socket.SOMAXCONN)
        self._listener.setblocking(False)
        self._processes: dict[int, psutil.Process | None] = {}
        self._reserved = 0

    def ticket(self, device: int) -> SharedTicket:
        spin, devices = self._workers_spin[device], tuple(self._secrets)
        return SharedTicket(self._address, self._secrets[device], device, devices, spin)

    def admit(self) -> None:
        self._descriptors.append(segment := system.nameless_file())
        self._descriptors.append(variables := system.nameless_file())
        self._variables = variables
        for _ in range(len(self._secrets) + 1):
            self._descriptors += system.pipe()
        inboxes, pipes = self._descriptors[2::2], self._descriptors[3::2]
        self._attach(segment, inboxes[-1], pipes, list(self._secrets))
        inbox_of = dict(zip(self._secrets, inboxes, strict=False))
        while len(self._lifelines) < len(self._secrets):
            lifeline, _ = self._listener.accept()
            device = self._identify(lifeline)
            if device is None:
                lifeline.close()
                continue
            self._watch(device, lifeline)
            self._processes[device] = system.peer_process(lifeline)
            with suppress(ConnectionError):
                system.send_descriptors(lifeline, [segment, variables, inbox_of[device], *pipes])
        self._listener.close()

    def attend(self, devices: frozenset[int]) -> None:
        self._spins = bool(self._driver_spins and self._driver_spins(devices))

    def reserve(self, sizes: Sequence[int]) -> list[Span]:
        """Room for shared variables. It costs nothing until it is used, and is never used twice."""
        spans, end = [], self._reserved
        for nbytes in sizes:
            page = system.HUGE_PAGE_BYTES if nbytes >= system.HUGE_PAGE_BYTES else mmap.PAGESIZE
            spans.append(Span(end + -end % page, nbytes))
            end = spans[-1].offset + nbytes
        if spans:
            os.ftruncate(self._variables, end)
            self._reserved = end
        return spans

    def free(self, spans: Iterable[Span]) -> None:
        for span in spans:
            system.free_range(self._variables, *span)

    @property
    def can_kill(self) -> bool:
        return all(self._processes.values())

    def kill(self, device: int) -> None:
        """See that a worker that has been given up can never write again."""
        if (process := self._processes[device]) and process.pid != os.getpid():
            system.kill(process)

    def _identify(self, connection: socket.socket) -> int | None:
        """Any local user can connect. A worker has sent its secret already, so nothing waits."""
        with suppress(OSError):
            connection.setblocking(False)
            shown = connection.recv(16)
            for device, secret in self._secrets.items():
                if hmac.compare_digest(shown, secret):
                    return device
        return None

    def close(self) -> None:
        self._listener.close()
        if self._slots.memory is not None:
            # A forked child, such as a data loader's, would otherwise keep the pages in memory.
            system.free_pages(self._slots.memory)
        if self._reserved:
            self.free([Span(0, self._reserved)])
        super().close()
