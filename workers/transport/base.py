"""The messages of a run, and what a transport must do with them.

    driver --START, with the feeds--> worker --EDGE--> worker --DONE, with the fetches--> driver

Runs are numbered from 1. Every worker in a run ends it with one report (DONE, FAILED or STOPPED),
and the driver begins no run before it holds all the reports of the last. So one slot for each edge
is enough, and a message about an earlier run can always be dropped.

Among many workers, START goes down a tree and ALL_DONE comes up it. That is only for a run that
goes well: any other report, a CANCEL and the reports that answer it go straight to their readers.

The driver may leave two kinds of worker behind: one that a `Quorum` can do without, and one whose
program has no edge. Such a worker gives up its run on hearing of a later one, and reports only the
last that it was ordered to run.
"""

from __future__ import annotations

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from mmap import PAGESIZE, mmap
from typing import Any, Protocol, TypeAlias

import numpy as np

from dataflow.errors import ResourceExhaustedError
from placement.schedule.program import SLOT_ALIGNMENT, Edge

# Plain integers and tuples, since every step packs and compares them.
START = 0  # run the plan `subject`
START_TIMED = 1  # the same, recording when each step starts and ends
CANCEL = 2  # give up unless prepared to commit, and report even if that was done before
EDGE = 3  # the slot of edge `subject` is filled
DONE = 4
FAILED = 5  # the source holds an error for the driver; `subject` is 1 if it was prepared to commit
STOPPED = 6  # the source has left the run, and will send nothing more in it
GONE = 7  # made by a transport: the source has died, or the Session is closing
ABSENT = 8  # the worker `subject` is too far behind to take part in this run: send it nothing
ASK = 9  # if the run has ended, report it again
ALL_DONE = 10  # the source is DONE, and so is every worker below it in the tree
# Between runs, for a worker on another host. The transport itself replies.
PUT = 11  # put the payload in the window
GET = 12  # send the first `subject` bytes of the window
REPLY = 13

# Slots' bytes, by edge. Empty when they are in the receiver's slots already.
Payload: TypeAlias = Mapping[int, np.ndarray]
# Kind, run, source, subject, payload.
Message: TypeAlias = tuple[int, int, int, int, Payload]
# `WorkerGroup.call`, for a transport that takes several rounds to connect.
Call: TypeAlias = Callable[[str, Mapping[int, tuple[Any, ...]]], dict[int, Any]]

NO_PAYLOAD: Payload = {}
# Variables are copied this much at a time, which stays in a shared cache from one copy to the next.
WINDOW_BYTES = 8 << 20
# What a payload calls the window.
WINDOW_EDGE = -1


class Transport(Protocol):
    """One party's end. Messages may overtake each other. One thread uses it at a time."""

    def slots(self, edges: Sequence[Edge]) -> dict[int, np.ndarray]:
        """Aligned bytes for each of a plan's edges. They hold nothing between runs."""

    def post(self, destination: int, kind: int, run: int, subject: int, payload: Payload) -> None:
        """Send without waiting. `payload` is made of this end's slots."""

    def receive(self, timeout: float | None) -> Iterable[Message]:
        """What has arrived. It may be nothing, even before the timeout."""

    def severed(self) -> tuple[int, ...]:
        """From any thread: the parties to which a message may have been lost."""

    def close(self) -> None: ...


class WorkerTransport(Transport, Protocol):
    def start(self) -> None:
        """Finish connecting, once the driver has admitted every worker."""

    def interrupt(self) -> None:
        """From any thread: make `receive` give GONE."""


class Ticket(Protocol):
    """Travels to a worker, and makes that worker's end there."""

    def connect(self) -> WorkerTransport: ...


class DriverTransport(Transport, Protocol):
    # Whether it hears from a worker that it did not itself tell to start, as a tree needs.
    hears_all: bool

    def ticket(self, device: int) -> Ticket: ...

    def admit(self) -> None:
        """Called once every worker has used its ticket."""

    def attend(self, devices: frozenset[int]) -> None:
        """The next runs keep only these devices busy, which may leave a core to spin on."""


class WindowedTransport(ABC):
    """An end through which variables pass between runs, as bytes in a window."""

    # The parties that do not share this end's window, and are sent PUT and GET.
    remote: frozenset[int] = frozenset()

    @abstractmethod
    def window(self) -> np.ndarray:
        """WINDOW_BYTES bytes. A run may overwrite them."""

    @abstractmethod
    def post(
        self, destination: int, kind: int, run: int, subject: int, payload: Payload
    ) -> None: ...

    @abstractmethod
    def receive(self, timeout: float | None) -> Iterable[Message]: ...


class Slots:
    """The memory of one end's slots. Runs take turns, so all the plans overlay it."""

    def __init__(self, map: Callable[[int], mmap]) -> None:
        """`map` gives that many bytes, which are aligned and cost nothing until touched."""
        self._map = map
        self.memory: mmap | None = None

    def __call__(self, edges: Sequence[Edge]) -> dict[int, np.ndarray]:
        """They are cut the same way in every process."""
        if self.memory is not None:
            # One that no plan uses, as after a run that did not fit, only takes up address space.
            used, self.memory = weakref.ref(self.memory), None
            self.memory = used()
        owners = [edge for edge in edges if edge.reuses is None]
        memory = self.first(sum(padded(edge.nbytes) for edge in owners))
        starts, offset = {}, 0
        for edge in owners:
            starts[edge.index] = offset
            offset += padded(edge.nbytes)
        return {x.index: memory[starts[x.slot] : starts[x.slot] + x.nbytes] for x in edges}

    def first(self, nbytes: int) -> np.ndarray:
        if self.memory is None or nbytes > len(self.memory):
            # A mapping holds a descriptor for as long as a plan uses it, so there must be few.
            size = max(1 << (nbytes - 1).bit_length(), 256 * PAGESIZE)
            try:
                self.memory = self._map(size)
            except OSError as error:
                raise ResourceExhaustedError(
                    f"The host cannot map {nbytes:,} bytes for feeds, fetches and transfers: "
                    f"{error}"
                ) from None
        return np.frombuffer(self.memory, np.uint8)[:nbytes]


def padded(nbytes: int) -> int:
    return -(-nbytes // SLOT_ALIGNMENT) * SLOT_ALIGNMENT
