"""The driver's side of a run: load a Schedule once, then feed, start, wait and fetch.

A run that fails, times out or is interrupted is cancelled and left at once. Its workers commit or
give up together, by their own protocol, and whatever touches them next first waits for that.
One thread uses a Runner at a time.
"""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from time import monotonic
from typing import Any

import numpy as np

from dataflow.errors import DeadlineExceededError, ResourceExhaustedError, UnavailableError
from placement.program import Edge
from placement.schedule import Schedule
from placement.topology import DRIVER
from workers.crew import Crew
from workers.executor import Assignment
from workers.transport.base import (
    CANCEL,
    DONE,
    FAILED,
    GONE,
    NO_CARGO,
    START,
    START_TIMED,
    Cargo,
    DriverTransport,
)
from workers.variables import Initial, Variables
from workers.watch import TICK_SECONDS

# Enough for training, evaluation and a few batch sizes of each. Temporaries are shared among them.
LOADED_SCHEDULES = 32
# A stall is reported only after a stopped or silent worker would have been given up.
_STALL_PATIENCES = 2


@dataclass(eq=False)
class _Loaded:
    number: int
    schedule: Schedule
    slots: dict[int, np.ndarray]
    # Which argument, which part of it, and its slot as a tensor.
    feeds: list[tuple[int, Any, np.ndarray]]
    fetches: list[tuple[int, Any, np.ndarray]]
    fed: dict[int, Cargo]  # for each device that has a program
    on_workers: bool = False
    arranged_at: int = -1


class Runner:
    def __init__(
        self,
        crew: Crew,
        transport: DriverTransport,
        initial: Initial,
        timeout: float | None = None,
    ) -> None:
        self.crew, self._transport, self._timeout = crew, transport, timeout
        crew.timeout = timeout
        self.variables = Variables(crew, initial)
        self._loaded: dict[int, _Loaded] = {}
        self._numbers = itertools.count()
        self.runs = self._plan = 0
        self._unreported: set[int] = set()
        self._last: _Loaded | None = None
        # The run that has begun, and of which some worker has not said how it ended.
        self.in_doubt: Schedule | None = None
        self._longest_reported = 0.0

    def reseat(self, crew: Crew, transport: DriverTransport) -> None:
        """Go on with other workers, once every variable has left the last."""
        self._loaded.clear()
        self._unreported, self._last, self.in_doubt = set(), None, None
        self._transport.close()
        self.variables.reseat(crew)
        crew.timeout = self._timeout
        self._transport, self.crew = transport, crew

    def conclude(self, fetched: Cargo | None) -> list[np.ndarray] | None:
        """End the run in doubt: with the fetches of a worker that committed it, or else undone."""
        self.in_doubt = None
        if fetched is None or self._last is None:
            return None
        for edge in fetched:
            self._last.slots[edge][:] = fetched[edge]
        return _results(self._last)

    def run(
        self, schedule: Schedule, feeds: Sequence[np.ndarray], *, timed: bool = False
    ) -> list[np.ndarray]:
        self.settle()
        try:
            return self._attempt(schedule, feeds, timed)
        except ResourceExhaustedError:
            self.settle()
            if not self.variables.make_room(schedule):
                raise
        return self._attempt(schedule, feeds, timed)

    def times(self) -> dict[int, np.ndarray]:
        """After a timed run: for each device, a row of (start, end) for each step of its program.

        The clock is `time.monotonic`. A timed run drains the queue after each step.
        """
        return self.crew.call("times", dict.fromkeys(self._last.fed if self._last else (), ()))

    def peak_bytes(self) -> list[int]:
        """The most that each device has held for this Session, transport aside."""
        return self.crew.call_all("peak_bytes")

    def settle(self) -> None:
        """Wait until no worker is still in an abandoned run."""
        if self.crew.fault:
            raise UnavailableError(self.crew.fault)
        if self.in_doubt is not None:
            self._cancel()
            self._await_reports(None)

    def close(self) -> None:
        self._loaded.clear()
        self.variables.forget()
        self._last = None
        self._transport.close()

    def _attempt(
        self, schedule: Schedule, feeds: Sequence[np.ndarray], timed: bool
    ) -> list[np.ndarray]:
        loaded = self._prepare(schedule)
        for argument, part, slot in loaded.feeds:
            slot[...] = feeds[argument][part]
        kind, post = START_TIMED if timed else START, self._transport.post
        self.runs += 1
        self._plan, self._last = loaded.number, loaded
        try:
            self._unreported, self.in_doubt = set(loaded.fed), schedule
            for device, cargo in loaded.fed.items():
                post(device, kind, self.runs, loaded.number, cargo)
            self._await_reports(loaded)
        except BaseException:
            with suppress(Exception):
                self._cancel()
            raise
        return _results(loaded)

    def _await_reports(self, loaded: _Loaded | None) -> None:
        """With no `loaded`, the run was abandoned, and how it ended is of no interest."""
        unreported, stopped = self._unreported, False
        began = now = monotonic()
        step = min(self._timeout or TICK_SECONDS, TICK_SECONDS)
        pause = began + step
        while unreported:
            for kind, run, source, pledged, cargo in self._transport.receive(pause - now):
                if kind == GONE:
                    raise self.crew.died(source)
                if run != self.runs:
                    continue
                if kind == FAILED and pledged:
                    # Its variables may be half updated, so it is as good as dead.
                    error = self.crew.call("error", {source: ()})[source]
                    raise self.crew.died(source, f"failed while updating variables ({error!r})")
                unreported.discard(source)
                if loaded is None:
                    continue
                if kind == FAILED:
                    self._cancel()
                    raise self.crew.call("error", {source: ()})[source]
                stopped |= kind != DONE
                for edge in cargo:
                    loaded.slots[edge][:] = cargo[edge]
            if unreported and (now := monotonic()) >= pause:
                step = self._review_wait(now - began, cancelled=loaded is None)
                pause = (now := monotonic()) + step
        if stopped:
            raise self.crew.disband("A worker left the run, having lost touch with the others.")
        self.in_doubt = None

    def _review_wait(self, waited: float, *, cancelled: bool) -> float:
        """Raises if the wait should end. Otherwise gives the time until the next review."""
        self.crew.watch.severed.update((DRIVER, device) for device in self._transport.severed())
        self.crew.look()
        what = "An earlier run that was cancelled" if cancelled else "The run"
        if self._timeout is not None and waited >= self._timeout:
            raise DeadlineExceededError(
                f"{what} had not ended after the timeout of {self._timeout:g} s. {self._stall()}"
            )
        # Only a wait far longer than any reported before is news: steps may simply be long.
        if waited >= max(_STALL_PATIENCES * self.crew.watch.patience, 4 * self._longest_reported):
            self._longest_reported = waited
            warnings.warn(f"{what} has taken {waited:.0f} s so far. {self._stall()}", stacklevel=1)
        return min((self._timeout or float("inf")) - waited, TICK_SECONDS)

    def _stall(self) -> str:
        edges = self.in_doubt.edges if self.in_doubt else ()
        return self.crew.watch.describe(self._unreported, self.crew.pids, edges)

    def _cancel(self) -> None:
        for device in self._unreported:
            self._transport.post(device, CANCEL, self.runs, self._plan, NO_CARGO)

    def _prepare(self, schedule: Schedule) -> _Loaded:
        # By identity, since comparing schedules costs more than running a small one.
        loaded = self._loaded.pop(id(schedule), None) or self._lay_out(schedule)
        self._loaded[id(schedule)] = loaded
        if loaded.arranged_at != self.variables.version:
            self.variables.arrange(schedule)
            loaded.arranged_at = self.variables.version
        if not loaded.on_workers:
            parts = {x.program.device: (loaded.number, x) for x in Assignment.all_of(schedule)}
            self.crew.call("load", parts)
            loaded.on_workers = True
        return loaded

    def _lay_out(self, schedule: Schedule) -> _Loaded:
        if len(self._loaded) >= LOADED_SCHEDULES:
            oldest = self._loaded.pop(next(iter(self._loaded)))
            self.crew.call("unload", dict.fromkeys(oldest.fed, ([oldest.number],)))
        slots = self._transport.slots(schedule.edges)
        feeds = [edge for edge in schedule.edges if edge.source == DRIVER]
        fed: dict[int, dict[int, np.ndarray]] = {x.device: {} for x in schedule.programs}
        for edge in feeds:
            for device in edge.destinations:
                fed[device][edge.index] = slots[edge.index]
        return _Loaded(
            next(self._numbers),
            schedule,
            slots,
            [_argument(edge, slots) for edge in feeds],
            [_argument(edge, slots) for edge in schedule.edges if DRIVER in edge.destinations],
            dict(fed),
        )


def _results(loaded: _Loaded) -> list[np.ndarray]:
    results = [np.empty(type.shape, type.dtype.dtype) for type in loaded.schedule.fetch_types]
    for argument, part, slot in loaded.fetches:
        results[argument][part] = slot
    return results


def _argument(edge: Edge, slots: dict[int, np.ndarray]) -> tuple[int, Any, np.ndarray]:
    assert edge.argument is not None and edge.type is not None
    tensor = slots[edge.index].view(edge.type.dtype.dtype).reshape(edge.type.shape)
    return edge.argument, edge.region.index if edge.region else ..., tensor
