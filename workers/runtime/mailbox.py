"""A worker's view of the run in progress: what has arrived, and whether to give up."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from time import sleep
from typing import NamedTuple

import numpy as np

from placement.topology import DRIVER
from workers.transport.base import (
    ABSENT,
    ALL_DONE,
    ASK,
    CANCEL,
    DONE,
    EDGE,
    GONE,
    NO_PAYLOAD,
    START,
    START_TIMED,
    STOPPED,
    Message,
    Payload,
    Transport,
)

_ORDERS = frozenset([START, START_TIMED, CANCEL])


class Stopped(Exception):
    """The run cannot go on, for a reason that the driver hears from someone else."""


class Relay(NamedTuple):
    """What a worker passes on in the tree that starts a run."""

    parent: int
    received: Payload  # the feeds, if it has any children
    feeds: Mapping[int, Payload]  # for each child, and all below it
    fetches: Payload  # its own, and those of all below it


class Mailbox:
    def __init__(self, transport: Transport, device_lock: threading.Lock) -> None:
        self._transport = transport
        self._device_lock = device_lock
        self._run = 0
        self._ended = 0
        self._report = DONE
        self._was_prepared = False
        self._order: Message | None = None
        # The latest run heard of, which is the one that the next six describe.
        self._latest = 0
        self._arrived: dict[int, int] = {}  # how many of each edge's messages are still to be taken
        self._absent: set[int] = set()
        self._payload: dict[int, np.ndarray] = {}
        self._stopped: set[int] = set()
        self._done_below: dict[int, Payload] = {}  # the children that are ALL_DONE, with fetches
        # Until it has reported a run that came by the tree. A CANCEL ends that.
        self._relay: Relay | None = None
        self._may_abort: frozenset[int] | None = None
        self._closed = False
        # The edge that this worker is blocked on, for other threads to read.
        self.awaited: int | None = None

    @property
    def running(self) -> bool:
        return self._order is not None

    @property
    def run(self) -> int:
        return self._run

    def completed(self, run: int) -> bool:
        return self._ended == run and self._report == DONE

    def begin(self) -> tuple[int, int] | None:
        """Sleep until there is a run, and give its kind and plan; None once the Session closes."""
        while self._order is None and not self._closed:
            self._handle(self._transport.receive(None))
        if self._order is None or self._closed:
            return None
        kind, self._run, _, plan, _ = self._order
        return kind, plan

    def pass_on(self, relay: Relay, kind: int, plan: int) -> None:
        """Start the workers below this one, whose reports it is then to gather."""
        self._relay = relay
        self.unload_all(relay.received)
        for child, feeds in relay.feeds.items():
            self._transport.post(child, kind, self._run, plan, feeds)

    def end(self, report: int, payload: Payload, peers: Iterable[int]) -> None:
        self._ended, self._report = self._run, report
        self._was_prepared = self._may_abort is not None
        self._may_abort = None
        if self._order is not None and self._order[1] == self._run:
            self._order = None
        if self._latest == self._run:
            self._payload.clear()
        if self._relay and report == DONE and DRIVER not in self._stopped:
            self._report_subtree(self._relay)
            return
        self._relay = None
        if self._closed and report != DONE:
            # It may have left after its vote. With no report, the driver keeps the run in doubt.
            return
        self._transport.post(DRIVER, report, self._run, int(self._was_prepared), payload)
        if report != DONE:
            for peer in peers:
                self._transport.post(peer, STOPPED, self._run, 0, NO_PAYLOAD)

    def send(self, edge: int, destinations: tuple[int, ...], payload: Payload) -> None:
        for destination in destinations:
            if destination not in self._absent:
                self._transport.post(destination, EDGE, self._run, edge, payload)

    def wait(self, edge: int, slot: np.ndarray | None) -> None:
        """With no slot, a tensor that came with the message is left for `take`."""
        while not self._arrived.get(edge):
            self._sleep(edge)
        self._arrived[edge] -= 1
        if self._payload and slot is not None:
            self.unload(edge, slot)

    def wait_for_first(self, senders: Mapping[int, int], count: int) -> np.ndarray:
        """For each edge in `senders`, whether it is among the first. The others' senders stop."""
        while len(first := [edge for edge in self._arrived if edge in senders]) < count:
            self._sleep(next(edge for edge in senders if edge not in self._arrived))
        dropped = {senders[edge] for edge in senders.keys() - first[:count]}
        for worker in dropped - self._absent:
            self._transport.post(worker, STOPPED, self._run, 0, NO_PAYLOAD)
        self._absent = dropped
        return np.array([worker not in dropped for worker in senders.values()])

    def read_arrivals(self, edge: int, slot: np.ndarray, workers: Sequence[int]) -> None:
        """Learn from another device's `wait_for_first` which workers were dropped."""
        arrivals = self.peek(edge, slot)
        self._absent = {worker for worker, came in zip(workers, arrivals, strict=True) if not came}

    def unless_absent(self, worker: int, actions: Sequence[Callable[[], object]]) -> None:
        for action in () if worker in self._absent else actions:
            action()

    def take(self, edge: int, slot: np.ndarray) -> np.ndarray:
        """The bytes of an edge that has arrived, wherever they are."""
        return self._payload.pop(edge, slot)

    def peek(self, edge: int, slot: np.ndarray) -> np.ndarray:
        """The same, leaving them to be taken."""
        return self._payload.get(edge, slot)

    def unload(self, edge: int, slot: np.ndarray) -> None:
        """Put in its slot a tensor that came with a message, if it did."""
        if edge in self._payload:
            arrived = self._payload.pop(edge)
            slot[: len(arrived)] = arrived

    def unload_all(self, slots: Payload) -> None:
        if self._payload:
            for edge, slot in slots.items():
                self.unload(edge, slot)

    def accept_aborts_from(self, parties: frozenset[int]) -> None:
        """From now on, only these parties can stop the run."""
        self._may_abort = parties

    def check(self) -> None:
        """Give up now, if the run has been stopped."""
        self._handle(self._transport.receive(0))
        self.raise_if_stopped()

    def pause(self) -> None:
        """The same, after giving way to any other Session that waits for the device."""
        self._device_lock.release()
        try:
            sleep(0)
        finally:
            self._device_lock.acquire()
        self.check()

    def raise_if_stopped(self) -> None:
        stopped = self._stopped if self._may_abort is None else self._stopped & self._may_abort
        if stopped or self._closed or self._latest != self._run:
            raise Stopped

    def _report_subtree(self, relay: Relay) -> None:
        """Never waits. It is tried again as each child reports, while this worker is idle."""
        if len(self._done_below) == len(relay.feeds):
            for fetches in self._done_below.values():
                for edge in fetches:
                    relay.fetches[edge][:] = fetches[edge]
            self._relay, self._done_below = None, {}
            self._transport.post(relay.parent, ALL_DONE, self._run, 0, relay.fetches)

    def _sleep(self, edge: int) -> None:
        self.raise_if_stopped()
        # Two Sessions could each hold one device and wait for the other, if waiting held it.
        self._device_lock.release()
        self.awaited = edge
        try:
            self._handle(self._transport.receive(None))
        finally:
            self.awaited = None
            self._device_lock.acquire()
        if self._latest != self._run:
            raise Stopped

    def _handle(self, messages: Iterable[Message]) -> None:
        for message in messages:
            kind, run, source, subject, payload = message
            if run <= self._ended:
                if kind == GONE:
                    self._closed = True
                elif kind in (CANCEL, ASK) and run == self._ended:
                    # Once the driver has this, the slots may be another run's.
                    prepared = int(self._was_prepared)
                    self._relay = self._relay if self._run != run else None
                    self._transport.post(DRIVER, self._report, run, prepared, NO_PAYLOAD)
                elif kind == ALL_DONE and self._relay and run == self._run:
                    self._done_below[source] = payload
                    self._report_subtree(self._relay)
                continue
            if run > self._latest:
                self._latest = run
                self._arrived, self._payload, self._stopped, self._absent = {}, {}, set(), set()
                self._done_below = {}
            if kind in _ORDERS and (self._order is None or run >= self._order[1]):
                self._order = message
            if run < self._latest:
                continue
            if kind == ALL_DONE:
                self._done_below[source] = payload
            elif payload:
                self._payload.update(payload)
            if kind == EDGE:
                self._arrived[subject] = self._arrived.get(subject, 0) + 1
            elif kind in (STOPPED, CANCEL):
                self._stopped.add(source)
            elif kind == ABSENT:
                self._absent.add(subject)
