"""Anywhere: each message is a Ray call, and its tensors go through Ray's object store.

Workers call each other. Nobody can call the driver, so it keeps one call open on each worker that
has yet to report, and the report is that call's result.
"""

from __future__ import annotations

import math
import queue
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import ray

from dataflow.support import system
from placement.topology import DRIVER
from workers.cluster import private_ray
from workers.cluster.remote import job, translated
from workers.support.interrupts import uninterrupted
from workers.support.liveness import WorkerDied
from workers.transport.base import GONE, NO_PAYLOAD, Message, Payload, Slots


@dataclass(frozen=True)
class StoreTicket:
    session: int
    device: int
    actors: tuple[Any, ...]

    def connect(self) -> StoreWorkerEnd:
        return StoreWorkerEnd(self)


class StoreWorkerEnd:
    def __init__(self, ticket: StoreTicket) -> None:
        self._ticket, self.slots = ticket, Slots(system.private_memory)
        self._inbox: queue.SimpleQueue[Message] = queue.SimpleQueue()
        # Reading a report does not consume it, so a call that Ctrl-C orphaned does no harm.
        self._report: Message | None = None
        self._reported_run = 0.0
        self._reported = threading.Condition()
        self._severed: set[int] = set()

    def start(self) -> None:
        """The actors can reach each other already."""

    def post(self, destination: int, kind: int, run: int, subject: int, payload: Payload) -> None:
        ticket = self._ticket
        message = kind, run, ticket.device, subject, payload
        if destination == DRIVER:
            self._publish(message, run)
        else:
            call = _relay(ticket.actors[destination], ticket.session, message, False)
            call.future().add_done_callback(partial(self._note_failure, destination))

    def _note_failure(self, destination: int, call: Future[Any]) -> None:
        if call.exception():
            self._severed.add(destination)

    def severed(self) -> tuple[int, ...]:
        return tuple(self._severed)

    def receive(self, timeout: float | None) -> Iterable[Message]:
        messages = []
        with suppress(queue.Empty):
            messages.append(self._inbox.get(timeout=timeout))
            while True:
                messages.append(self._inbox.get_nowait())
        return messages

    def relay(self, message: Message, wants_report: bool) -> Message | None:
        """The other side of a call. It runs in one of the actor's threads."""
        self._inbox.put(message)
        if not wants_report:
            return None
        with self._reported:
            self._reported.wait_for(lambda: self._reported_run >= message[1])
            return self._report

    def interrupt(self) -> None:
        self._inbox.put((GONE, 0, DRIVER, 0, NO_PAYLOAD))
        self.close()

    def close(self) -> None:
        self._publish(None, math.inf)

    def _publish(self, report: Message | None, run: float) -> None:
        with self._reported:
            if run >= self._reported_run:
                self._report, self._reported_run = report, run
                self._reported.notify_all()


class StoreDriverEnd:
    hears_all = False

    def __init__(self, session: int, actors: Sequence[Any]) -> None:
        self._session, self._actors, self._job = session, tuple(actors), job()
        self._private_ray = private_ray.joined()
        self.slots = Slots(system.private_memory)
        self._open_calls: dict[int, ray.ObjectRef] = {}
        self._awaited_runs: dict[int, int] = {}

    def ticket(self, device: int) -> StoreTicket:
        return StoreTicket(self._session, device, self._actors)

    def admit(self) -> None:
        """Ray has authenticated the workers."""

    def attend(self, devices: frozenset[int]) -> None:
        """It never spins."""

    def post(self, destination: int, kind: int, run: int, subject: int, payload: Payload) -> None:
        if self.severed() or self._job != job():
            return
        message = kind, run, DRIVER, subject, payload
        wants_report = destination not in self._open_calls or run > self._awaited_runs[destination]
        with uninterrupted(), self._unless_severed():
            call = _relay(self._actors[destination], self._session, message, wants_report)
            if wants_report:
                self._awaited_runs[destination], self._open_calls[destination] = run, call

    def receive(self, timeout: float | None) -> Iterable[Message]:
        if self.severed():
            time.sleep(max(timeout or 0, 0))
            return []
        if self._job != job():
            # The user has shut Ray down, and a call now might start another, with Ray's defaults.
            return [(GONE, 0, device, 0, NO_PAYLOAD) for device in range(len(self._actors))]
        devices = {call: device for device, call in self._open_calls.items()}
        reports = []
        with self._unless_severed():
            ready, _ = ray.wait(list(devices), timeout=timeout)
            reports = [self._result(devices[call]) for call in ready]
        return [] if self.severed() else reports

    @contextmanager
    def _unless_severed(self) -> Iterator[None]:
        """What a failing Ray raises says nothing of the workers."""
        try:
            yield
        except Exception:
            if not self.severed():
                raise

    def _result(self, device: int) -> Message:
        try:
            report = ray.get(self._open_calls.pop(device))
        except ray.exceptions.RayError as error:
            if not isinstance(meaning := translated(error), WorkerDied):
                raise meaning from None
            report = None
        return report or (GONE, 0, device, 0, NO_PAYLOAD)

    def severed(self) -> tuple[int, ...]:
        """All of them, once a private Ray has failed. Their workers may well be alive."""
        has_failed = self._private_ray and self._private_ray.supervisor.failure()
        return tuple(range(len(self._actors))) if has_failed else ()

    def close(self) -> None:
        self._open_calls.clear()
        self.slots.memory = None


def _relay(actor: Any, session: int, message: Message, wants_report: bool) -> Any:
    try:
        return actor.relay.remote(session, message, wants_report)
    except ray.exceptions.RayError as error:
        raise translated(error) from None
