"""Several hosts: shared memory within each, and a Wire between them.

Connecting takes three rounds, after the one in which each worker opens its port:

    introduce   each gives its endpoint; a host's first worker also gives tickets to its memory
    join        each uses its ticket, and starts connecting to the parties on other hosts
    start       each waits for those connections, so that a blocked port shows before any run
"""

from __future__ import annotations

import secrets
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from placement.schedule.program import Edge
from placement.topology import DRIVER
from workers.transport.base import (
    GET,
    NO_PAYLOAD,
    PUT,
    REPLY,
    WINDOW_BYTES,
    WINDOW_EDGE,
    Call,
    Message,
    Payload,
    WindowedTransport,
)
from workers.transport.shared import SharedDriverEnd, SharedTicket, SharedWorkerEnd
from workers.transport.wire import Wire, allowed_ports


class _End(WindowedTransport):
    _local: SharedDriverEnd | SharedWorkerEnd
    _wire: Wire

    def _reach(self, endpoints: Mapping[int, str], patience: float) -> None:
        self.remote = frozenset(endpoints)
        self._wire.connect(endpoints, patience)
        self._local.wake_for(self._wire.fileno())

    def slots(self, edges: Sequence[Edge]) -> dict[int, np.ndarray]:
        self._wire.expect(edges)
        return self._local.slots(edges)

    def window(self) -> np.ndarray:
        return self._local.window()

    def post(self, destination: int, kind: int, run: int, subject: int, payload: Payload) -> None:
        transport = self._wire if destination in self.remote else self._local
        transport.post(destination, kind, run, subject, payload)

    def receive(self, timeout: float | None) -> Iterable[Message]:
        # ZeroMQ's descriptor signals changes only, so the socket is emptied before each sleep.
        if messages := self._wire.drain():
            return [*messages, *self._local.receive(0)]
        return [*self._local.receive(timeout), *self._wire.drain()]

    def severed(self) -> tuple[int, ...]:
        return self._wire.severed()


@dataclass(frozen=True)
class MeshTicket:
    device: int
    address: str
    secret: bytes = field(repr=False)
    ports: range | None
    # The devices of its host, if this one is to hand out the host's memory.
    members: Sequence[int]

    def connect(self) -> MeshWorkerEnd:
        return MeshWorkerEnd(self)


class MeshWorkerEnd(_End):
    _local: SharedWorkerEnd

    def __init__(self, ticket: MeshTicket) -> None:
        self._wire = Wire(ticket.device, ticket.address, ticket.secret, ticket.ports)
        self._members = ticket.members
        self._hub = _hub(self._members) if self._members else None
        self._joined = False

    def window(self) -> np.ndarray:
        """Away from the driver it is not in the slots: a PUT may come after Ctrl-C, in a run."""
        return self._own_window if DRIVER in self.remote else super().window()

    @cached_property
    def _own_window(self) -> np.ndarray:
        return np.empty(WINDOW_BYTES, np.uint8)

    def receive(self, timeout: float | None) -> Iterable[Message]:
        """The mailbox passes over a PUT or a GET, whose number is below that of any run."""
        messages = super().receive(timeout)
        for kind, number, _, nbytes, payload in messages:
            if kind == PUT:
                self._own_window[:nbytes] = payload[WINDOW_EDGE]
                self.post(DRIVER, REPLY, number, 0, NO_PAYLOAD)
            elif kind == GET:
                self.post(DRIVER, REPLY, number, nbytes, {WINDOW_EDGE: self._own_window[:nbytes]})
        return messages

    def introduce(self) -> tuple[str, dict[int, SharedTicket]]:
        return self._wire.endpoint, {x: self._hub.ticket(x) for x in self._members if self._hub}

    def join(self, ticket: SharedTicket, endpoints: Mapping[int, str], patience: float) -> None:
        self._local, self._joined = ticket.connect(), True
        self._reach(endpoints, patience)

    def start(self) -> None:
        if self._hub:
            self._hub.admit()
        self._local.start()
        self._wire.await_connections()

    def interrupt(self) -> None:
        self._local.interrupt()

    def close(self) -> None:
        for end in (self._wire, self._hub, self._joined and self._local):
            if end:
                end.close()


class MeshDriverEnd(_End):
    _local: SharedDriverEnd
    hears_all = True

    def __init__(
        self,
        hosts: Mapping[int, str],
        addresses: Mapping[int, str],
        call: Call,
        patience: float,
    ) -> None:
        """Each mapping has an entry for every device, and one for DRIVER."""
        self._hosts, self._addresses = hosts, addresses
        self._call, self._patience = call, patience
        self._secret, self._ports = secrets.token_hex(32).encode(), allowed_ports()
        self._wire = Wire(DRIVER, addresses[DRIVER], self._secret, self._ports)
        self._local = _hub(self._on_host_of(DRIVER))

    def ticket(self, device: int) -> MeshTicket:
        local = self._on_host_of(device)
        is_hub = self._hosts[device] != self._hosts[DRIVER] and device == min(local)
        members = local if is_hub else []
        return MeshTicket(device, self._addresses[device], self._secret, self._ports, members)

    def admit(self) -> None:
        devices = [party for party in self._hosts if party != DRIVER]
        endpoints = {DRIVER: self._wire.endpoint}
        tickets = {device: self._local.ticket(device) for device in self._on_host_of(DRIVER)}
        answers = self._call("connect", dict.fromkeys(devices, ("introduce",)))
        for device, (endpoint, given) in answers.items():
            endpoints[device] = endpoint
            tickets.update(given)

        def remote_to(party: int) -> dict[int, str]:
            return {x: at for x, at in endpoints.items() if self._hosts[x] != self._hosts[party]}

        joins = {x: ("join", tickets[x], remote_to(x), self._patience) for x in devices}
        self._call("connect", joins)
        self._local.admit()
        self._reach(remote_to(DRIVER), self._patience)
        self._wire.await_connections()

    def attend(self, devices: frozenset[int]) -> None:
        """It never spins."""

    def close(self) -> None:
        self._wire.close()
        self._local.close()

    def _on_host_of(self, party: int) -> list[int]:
        here = self._hosts[party]
        return [x for x, host in self._hosts.items() if host == here and x != DRIVER]


def _hub(devices: Sequence[int]) -> SharedDriverEnd:
    # Nobody spins, since ZeroMQ's own thread needs the core.
    return SharedDriverEnd(dict.fromkeys(devices, False))
