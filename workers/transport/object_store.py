"""Anywhere: each message is a Ray call, and its tensors go through Ray's object store.

Workers call each other. Nobody can call the driver, so it keeps one call open on each worker that
owes it a report, and the report is that call's result.
"""

from __future__ import annotations

import mmap
import queue
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import ray

from placement.program import Edge
from placement.topology import DRIVER
from workers.transport.base import GONE, NO_CARGO, Cargo, Message, divide, span


def _private_slots(edges: Sequence[Edge]) -> dict[int, np.ndarray]:
    # Mapped pages are aligned, and cost nothing until they are touched.
    return divide(np.frombuffer(mmap.mmap(-1, max(span(edges), 1)), np.uint8), edges)


@dataclass(frozen=True)
class StoreTicket:
    session: int
    device: int
    actors: tuple[Any, ...]

    def connect(self) -> StoreWorkerEnd:
        return StoreWorkerEnd(self)


class StoreWorkerEnd:
    slots = staticmethod(_private_slots)

    def __init__(self, ticket: StoreTicket) -> None:
        self._ticket = ticket
        self._inbox: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self._reports: queue.SimpleQueue[Message] = queue.SimpleQueue()

    def start(self) -> None:
        """The actors can reach each other already."""

    def post(self, destination: int, kind: int, run: int, subject: int, cargo: Cargo) -> None:
        ticket = self._ticket
        message = kind, run, ticket.device, subject, cargo
        if destination == DRIVER:
            self._reports.put(message)
        else:
            ticket.actors[destination].relay.remote(ticket.session, message, False)

    def receive(self, timeout: float | None) -> Iterable[Message]:
        messages = []
        with suppress(queue.Empty):
            messages.append(self._inbox.get(timeout=timeout))
            while True:
                messages.append(self._inbox.get_nowait())
        return messages

    def relay(self, message: Message | None, wants_report: bool) -> Message | None:
        """The other side of a call. It runs in one of the actor's threads."""
        if message is not None:
            self._inbox.put(message)
        return self._reports.get() if wants_report else None

    def interrupt(self) -> None:
        self._inbox.put((GONE, 0, DRIVER, 0, NO_CARGO))
        self.close()

    def close(self) -> None:
        self._reports.put((GONE, 0, self._ticket.device, 0, NO_CARGO))


class StoreDriverEnd:
    slots = staticmethod(_private_slots)

    def __init__(self, session: int, actors: Sequence[Any]) -> None:
        self._session, self._actors = session, tuple(actors)
        self._open_calls: dict[int, ray.ObjectRef] = {}
        self._run = 0

    def ticket(self, device: int) -> StoreTicket:
        return StoreTicket(self._session, device, self._actors)

    def admit(self) -> None:
        """Ray has authenticated the workers."""

    def post(self, destination: int, kind: int, run: int, subject: int, cargo: Cargo) -> None:
        self._run = run
        self._call(destination, (kind, run, DRIVER, subject, cargo))

    def _call(self, device: int, message: Message | None) -> None:
        wants_report = device not in self._open_calls
        call = self._actors[device].relay.remote(self._session, message, wants_report)
        self._open_calls.setdefault(device, call)

    def receive(self, timeout: float | None) -> Iterable[Message]:
        devices = {call: device for device, call in self._open_calls.items()}
        ready, _ = ray.wait(list(devices), timeout=timeout)
        return [self._result(devices[call]) for call in ready]

    def _result(self, device: int) -> Message:
        try:
            report = ray.get(self._open_calls.pop(device))
        except ray.exceptions.RayError:
            report = None
        if report is None:
            return GONE, 0, device, 0, NO_CARGO
        if report[0] != GONE and report[1] < self._run:
            self._call(device, None)
        return report

    def close(self) -> None:
        self._open_calls.clear()
