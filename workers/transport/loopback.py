"""Within one host that is not Linux: messages and their tensors go by a Wire over loopback.

A connection on loopback breaks only when its other end has closed or died, so that gives GONE.
"""

from __future__ import annotations

import math
import secrets
import socket
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from dataflow.support import system
from placement.schedule.program import Edge
from placement.topology import DRIVER
from workers.transport.base import GONE, NO_PAYLOAD, Call, Message, Slots
from workers.transport.wire import Wire


class _End:
    def __init__(self, party: int, secret: bytes, watched: Collection[int]) -> None:
        """`watched` are the parties whose deaths it reports."""
        self._wire = Wire(party, "127.0.0.1", secret, None)
        self.post = self._wire.post
        self._watched, self._slots = watched, Slots(system.private_memory)
        self._wakeup: socket.socket | None = None

    def endpoint(self) -> str:
        return self._wire.endpoint

    def join(self, endpoints: Mapping[int, str]) -> None:
        # A worker that is stopped by a signal must not look like one that has died.
        self._wire.connect(endpoints, patience=math.inf)

    def slots(self, edges: Sequence[Edge]) -> dict[int, np.ndarray]:
        self._wire.expect(edges)
        return self._slots(edges)

    def receive(self, timeout: float | None) -> Iterable[Message]:
        gone = self._wire.wait(timeout, self._watched, self._wakeup)
        return [*self._wire.drain(), *((GONE, 0, party, 0, NO_PAYLOAD) for party in gone)]

    def severed(self) -> tuple[int, ...]:
        return ()

    def close(self) -> None:
        self._wire.close()
        self._slots.memory = None


@dataclass(frozen=True)
class LoopbackTicket:
    device: int
    secret: bytes = field(repr=False)

    def connect(self) -> LoopbackWorkerEnd:
        return LoopbackWorkerEnd(self)


class LoopbackWorkerEnd(_End):
    def __init__(self, ticket: LoopbackTicket) -> None:
        super().__init__(ticket.device, ticket.secret, watched=[DRIVER])
        # Being connected to itself, it hears nobody else.
        self._wakeup = self._self_pipe = socket.socket(type=socket.SOCK_DGRAM)
        self._self_pipe.bind(("127.0.0.1", 0))
        self._self_pipe.connect(self._self_pipe.getsockname())

    def start(self) -> None:
        self._wire.await_connections()

    def interrupt(self) -> None:
        with suppress(OSError):
            self._self_pipe.send(b".")

    def close(self) -> None:
        super().close()
        self._self_pipe.close()


class LoopbackDriverEnd(_End):
    hears_all = True

    def __init__(self, devices: Collection[int], call: Call) -> None:
        self._secret, self._call = secrets.token_hex(32).encode(), call
        super().__init__(DRIVER, self._secret, watched=devices)

    def ticket(self, device: int) -> LoopbackTicket:
        return LoopbackTicket(device, self._secret)

    def admit(self) -> None:
        endpoints = self._call("connect", dict.fromkeys(self._watched, ("endpoint",)))
        endpoints[DRIVER] = self.endpoint()

        def others(party: int) -> dict[int, str]:
            return {x: endpoint for x, endpoint in endpoints.items() if x != party}

        self._call("connect", {device: ("join", others(device)) for device in self._watched})
        self.join(others(DRIVER))
        self._wire.await_connections()

    def attend(self, devices: frozenset[int]) -> None:
        """It never spins."""
