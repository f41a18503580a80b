"""The driver's side of a run: load a Schedule once, then feed, start, wait and fetch.

A run that fails, times out or is interrupted is cancelled and left at once. Its workers commit or
give up together, by their own protocol, and whatever touches them next first waits for that.
Nor does it wait for a worker that a Quorum has dropped, or for an asynchronous step: whatever needs
those to have ended calls `drain`. One thread uses a Runner at a time.
"""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from time import monotonic

import numpy as np

from dataflow.errors import DeadlineExceededError, ResourceExhaustedError, UnavailableError
from placement.schedule import Quorum, Schedule
from placement.topology import DRIVER
from workers.crew import Crew
from workers.loaded import Loaded
from workers.overlap import Overlapper
from workers.transport.base import (
    ABSENT,
    ASK,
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
from workers.unawaited import Unawaited
from workers.variables import Initial, Variables
from workers.watch import TICK_SECONDS

# Enough for training, evaluation and a few batch sizes of each. Temporaries are shared among them.
LOADED_SCHEDULES = 32
# A stall is reported only after a stopped or silent worker would have been given up.
_STALL_PATIENCES = 2
# A worker with this many orders unanswered is sent no more, which bounds what is queued for it.
_MOST_ORDERS = 3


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
        self.variables = Variables(crew, initial, self.drain)
        self.unawaited = Unawaited(transport)
        self._overlapper = Overlapper(self)
        self._loaded: dict[int, Loaded] = {}
        self._numbers = itertools.count()
        self.runs = self._plan = 0
        self._unreported: set[int] = set()
        self._last: Loaded | None = None
        # The run that has begun, and of which some worker has not said how it ended.
        self.in_doubt: Schedule | None = None
        self._longest_reported = self._next_reminder = 0.0

    @property
    def has_steps_in_progress(self) -> bool:
        return not self._overlapper.is_settled

    def reseat(self, crew: Crew, transport: DriverTransport) -> None:
        """Go on with other workers, once every variable has left the last."""
        self._loaded.clear()
        self._unreported, self._last, self.in_doubt = set(), None, None
        self._transport.close()
        self.variables.reseat(crew)
        crew.timeout = self._timeout
        self._transport, self.crew, self.unawaited = transport, crew, Unawaited(transport)

    def conclude(self, fetched: Cargo | None) -> list[np.ndarray] | None:
        """End the run in doubt: with the fetches of a worker that committed it, or else undone."""
        self.in_doubt, results = None, None
        self.unawaited.orders.clear()
        if fetched is not None and self._last is not None:
            for edge in fetched:
                self._last.slots[edge][:] = fetched[edge]
            results = self._last.results()
        own = self._overlapper.halt(results)
        # A part of an asynchronous step is not among the loaded schedules.
        return results if self._last in self._loaded.values() else own

    def give_up_steps(self) -> int:
        """Forget the asynchronous steps that a death cut short, and count them."""
        count, self._overlapper.undone = len(self._overlapper.undone), []
        return count

    def run(
        self, schedule: Schedule, feeds: Sequence[np.ndarray], *, timed: bool = False
    ) -> list[np.ndarray]:
        self.settle()
        if schedule.overlap and not timed:
            loaded = self._loaded.get(id(schedule))
            # At first, and after a restore, there are no earlier fetches to give.
            if (
                loaded
                and loaded.latest is not None
                and loaded.arranged_at == self.variables.version
            ):
                return self._overlapper.run(self.prepare_turns(schedule), feeds)
        is_same_quorum = schedule.quorum and self._last and self._last.schedule is schedule
        if (self.unawaited.orders and not is_same_quorum) or not self._overlapper.is_settled:
            self.drain()
        try:
            return self._attempt(schedule, feeds, timed)
        except ResourceExhaustedError:
            self.settle()
            self.drain()
            released = self._release_turns(self._loaded.values())
            if not (self.variables.make_room(schedule) or released):
                raise
        return self._attempt(schedule, feeds, timed)

    def times(self) -> dict[int, np.ndarray]:
        """After a timed run: for each device, a row of (start, end) for each step of its program.

        The clock is `time.monotonic`. A timed run drains the queue after each step.
        """
        devices = set(self._last.fed if self._last else ())
        if self._last and (quorum := self._last.schedule.quorum):
            # Of the workers that may be dropped, only those that finished have times.
            self.listen(until=lambda: len(self._finished(quorum)) >= quorum.needed)
            devices -= set(quorum.workers) - self._finished(quorum)
        return self.crew.call("times", dict.fromkeys(sorted(devices), ()))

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

    def drain(self) -> None:
        """Apply every asynchronous step in progress, and wait until all the workers are idle."""
        if self.unawaited.orders or not self._overlapper.is_settled:
            self.settle()
            self._overlapper.drain()
            self.unawaited.tell(CANCEL, self.unawaited.orders)
            self.listen(until=lambda: not self.unawaited.orders)

    def close(self) -> None:
        self._loaded.clear()
        self.variables.forget()
        self._overlapper = Overlapper(self)
        self._last = None
        self._transport.close()

    def execute(
        self, loaded: Loaded, feeds: Sequence[np.ndarray], kind: int = START
    ) -> list[np.ndarray]:
        """One run of a Schedule that is ready."""
        quorum, post = loaded.schedule.quorum, self._transport.post
        absent = self._too_far_behind(quorum) if quorum else ()
        for argument, part, slot in loaded.feeds:
            slot[...] = feeds[argument][part]
        self.runs += 1
        self._plan, self._last = loaded.number, loaded
        try:
            self._unreported, self.in_doubt = set(loaded.fed), loaded.schedule
            if quorum:
                self._invite(quorum, absent)
            for device, cargo in loaded.fed.items():
                if device not in absent:
                    post(device, kind, self.runs, loaded.number, cargo)
            self._await_reports(loaded)
        except BaseException:
            with suppress(Exception):
                self._cancel()
            raise
        return loaded.results()

    def start(self, loaded: Loaded) -> None:
        """Begin a run on one worker, with no edges, and leave it."""
        (worker,) = loaded.fed
        self.runs += 1
        self._transport.post(worker, START, self.runs, loaded.number, NO_CARGO)
        self.unawaited.add(worker, self.runs)

    def listen(self, until: Callable[[], object] | None = None) -> None:
        """Between runs, take the reports of unawaited workers: those that have come, or more."""
        began = now = monotonic()
        pause = began + min(self._timeout or TICK_SECONDS, TICK_SECONDS)
        while self.unawaited.orders and not (until and until()):
            for kind, run, source, _, _ in self._transport.receive(pause - now if until else 0):
                if kind == GONE:
                    raise self.crew.died(source)
                self.unawaited.hear(source, run, kind)
            if until is None:
                return
            if (now := monotonic()) >= pause and not until():
                self._remind(self.unawaited.orders)
                step = self._review_wait(now - began, "An earlier step")
                pause = (now := monotonic()) + step

    def error_of(self, device: int) -> BaseException:
        error: BaseException = self.crew.call("error", {device: ()})[device]
        return error

    def _attempt(
        self, schedule: Schedule, feeds: Sequence[np.ndarray], timed: bool
    ) -> list[np.ndarray]:
        loaded = self._prepare(schedule)
        loaded.latest = None
        results = self.execute(loaded, feeds, START_TIMED if timed else START)
        if schedule.overlap:
            loaded.latest = [value.copy() for value in results]
            loaded.latest_step = self._overlapper.started
        return results

    def _too_far_behind(self, quorum: Quorum) -> list[int]:
        def behind() -> list[int]:
            return [x for x, runs in self.unawaited.orders.items() if len(runs) >= _MOST_ORDERS]

        if behind():
            self.listen()
            self.listen(until=lambda: len(quorum.workers) - len(behind()) >= quorum.needed)
        if (absent := behind()) and monotonic() >= self._next_reminder:
            # No wait is long now, so nothing else would notice that one has died or stopped.
            self._remind(absent)
            self.crew.look()
        return absent

    def _remind(self, workers: Collection[int]) -> None:
        """Ctrl-C may have lost a report just as it was read."""
        self._next_reminder = monotonic() + TICK_SECONDS
        self.unawaited.tell(ASK, workers)

    def _invite(self, quorum: Quorum, absent: Collection[int]) -> None:
        self._unreported.difference_update(quorum.workers)
        for worker in quorum.workers:
            if worker not in absent:
                self.unawaited.add(worker, self.runs)
                continue
            for device in self._unreported:
                self._transport.post(device, ABSENT, self.runs, worker, NO_CARGO)

    def _finished(self, quorum: Quorum, report: int = DONE) -> set[int]:
        return {x for x in quorum.workers if self.unawaited.endings.get(x) == (self.runs, report)}

    def _await_reports(self, loaded: Loaded | None) -> None:
        """With no `loaded`, the run was abandoned, and how it ended is of no interest."""
        unreported, stopped = self._unreported, False
        began = now = monotonic()
        step = min(self._timeout or TICK_SECONDS, TICK_SECONDS)
        pause = began + step
        while unreported:
            for kind, run, source, pledged, cargo in self._transport.receive(pause - now):
                if kind == GONE:
                    raise self.crew.died(source)
                if run != self.runs or source not in unreported:
                    self.unawaited.hear(source, run, kind)
                    continue
                if kind == FAILED and pledged:
                    # Its variables may be half updated, so it is as good as dead.
                    error = self.error_of(source)
                    raise self.crew.died(source, f"failed while updating variables ({error!r})")
                unreported.discard(source)
                if loaded is None:
                    continue
                if kind == FAILED:
                    self._cancel()
                    raise self.error_of(source)
                stopped |= kind != DONE
                for edge in cargo:
                    loaded.slots[edge][:] = cargo[edge]
            if unreported and (now := monotonic()) >= pause:
                what = "The run" if loaded else "An earlier run that was cancelled"
                step = self._review_wait(now - began, what)
                pause = (now := monotonic()) + step
        if stopped and loaded and (quorum := loaded.schedule.quorum):
            # A worker's error stopped the servers, whose reports may have come before its own.
            self._cancel()
            self.listen(until=lambda: self._finished(quorum, FAILED))
            if failed := self._finished(quorum, FAILED):
                raise self.error_of(min(failed))
        if stopped:
            raise self.crew.disband("A worker left the run, having lost touch with the others.")
        self.in_doubt = None

    def _review_wait(self, waited: float, what: str) -> float:
        """Raises if the wait should end. Otherwise gives the time until the next review."""
        self.crew.watch.severed.update((DRIVER, device) for device in self._transport.severed())
        self.crew.look()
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
        return self.crew.watch.describe(
            self._unreported or self.unawaited.orders, self.crew.pids, edges
        )

    def _cancel(self) -> None:
        for device in self._unreported:
            self._transport.post(device, CANCEL, self.runs, self._plan, NO_CARGO)
        in_it = [worker for worker, runs in self.unawaited.orders.items() if runs[-1] == self.runs]
        self.unawaited.tell(CANCEL, in_it)

    def _prepare(self, schedule: Schedule) -> Loaded:
        # By identity, since comparing schedules costs more than running a small one.
        loaded = self._loaded.pop(id(schedule), None) or self._lay_out(schedule)
        self._loaded[id(schedule)] = loaded
        if loaded.arranged_at != self.variables.version:
            self.variables.arrange(schedule)
            loaded.arranged_at = self.variables.version
        if not loaded.on_workers:
            self.crew.call("load", loaded.assignments())
            loaded.on_workers = True
        return loaded

    def prepare_turns(self, schedule: Schedule) -> Loaded:
        """Load an asynchronous step's parts, too."""
        loaded, overlap = self._prepare(schedule), schedule.overlap
        assert overlap
        if loaded.turns is None:
            loaded.turns = {
                turn.worker: tuple(
                    Loaded.of(part, next(self._numbers), self._transport)
                    for part in (turn.pull, turn.compute, turn.push)
                )
                for turn in overlap.turns
            }
        if not loaded.turns_on_workers:
            self.drain()
            others = [x for x in self._loaded.values() if x.turns_on_workers]
            try:
                self._load_turns(loaded)
                if others:
                    # Its reserved memory may have left too little for the largest of the others.
                    self._load_computes(max(others, key=_worker_bytes))
            except ResourceExhaustedError:
                self._release_turns(self._loaded.values())
                self._load_turns(loaded)
            loaded.turns_on_workers = True
        return loaded

    def _load_turns(self, loaded: Loaded) -> None:
        overlap = loaded.schedule.overlap
        assert loaded.turns and overlap
        self.crew.call("reserve_variables", {x.worker: (x.carried,) for x in overlap.turns})
        self._load_computes(loaded)
        for pull, _, push in loaded.turns.values():
            self.crew.call("load", pull.assignments())
            self.crew.call("load", push.assignments())

    def _load_computes(self, loaded: Loaded) -> None:
        """The workers compile at the same time."""
        computes = [compute.assignments() for _, compute, _ in (loaded.turns or {}).values()]
        self.crew.call("load", {x: part for each in computes for x, part in each.items()})

    def _release_turns(self, plans: Collection[Loaded]) -> bool:
        """Free what these plans' asynchronous steps hold. None may be in progress."""
        for loaded in plans:
            loaded.turns_on_workers = False
        kept = set().union(*(x.carried for x in self._loaded.values() if x.turns_on_workers))
        for loaded in plans:
            for part in loaded.parts:
                self.crew.call("unload", dict.fromkeys(part.fed, ([part.number],)))
            if loaded.turns:
                freed = dict.fromkeys(loaded.turns, (loaded.carried - kept,))
                self.crew.call("discard_variables", freed)
        return any(loaded.turns for loaded in plans)

    def _unload(self, loaded: Loaded) -> None:
        self.crew.call("unload", dict.fromkeys(loaded.fed, ([loaded.number],)))
        self._release_turns([loaded])

    def _lay_out(self, schedule: Schedule) -> Loaded:
        if len(self._loaded) >= LOADED_SCHEDULES:
            self._unload(self._loaded.pop(next(iter(self._loaded))))
        return Loaded.of(schedule, next(self._numbers), self._transport)


def _worker_bytes(loaded: Loaded) -> int:
    """What an asynchronous step needs on its worker, beyond the memory reserved for it."""
    assert loaded.schedule.overlap
    (program,) = loaded.schedule.overlap.turns[0].compute.programs
    return sum(buffer.nbytes for buffer in program.buffers if buffer.variable is None)
