"""The driver's side of one Schedule's run: feed, start, wait and fetch.

A run that fails, times out or is interrupted is cancelled and left at once. Its workers commit or
give up together, by their own protocol, and whatever touches them next first waits for that.
Nor does it wait for a worker that a Quorum has dropped, or for an asynchronous step: whatever needs
those to have ended calls `drain`. One thread uses a Runner at a time.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import compress
from time import monotonic
from typing import Any

import numpy as np

from dataflow.errors import ResourceExhaustedError, UnavailableError
from placement.schedule.schedule import Quorum, Schedule
from workers.driver.async_steps import AsyncSteps
from workers.driver.loaded import Loaded
from workers.driver.loader import Loader
from workers.driver.pending_runs import PendingRuns
from workers.driver.variables import Initial, Variables
from workers.driver.worker_group import WorkerGroup
from workers.transport.base import (
    ABSENT,
    ALL_DONE,
    CANCEL,
    DONE,
    FAILED,
    GONE,
    NO_PAYLOAD,
    START,
    START_TIMED,
    DriverTransport,
    Payload,
)
from workers.transport.feed_ring import ForeseenFeeds


class Runner:
    worker_group: WorkerGroup
    loader: Loader
    pending: PendingRuns
    _transport: DriverTransport
    is_connected = False
    _last: Loaded | None
    # The run that has begun, and the workers that have not said how it ended.
    in_doubt: Schedule | None
    _unreported: set[int]

    def __init__(
        self,
        worker_group: WorkerGroup,
        transport: DriverTransport | None,
        initial: Initial,
        timeout: float | None = None,
    ) -> None:
        self._timeout = timeout
        self.variables = Variables(worker_group, initial, self.drain, self.connect)
        self._async_steps = AsyncSteps(self)
        self.runs = 0
        # The latest run that every worker finished, and the latest that one did not.
        self.last_finished = self._last_undone = 0
        # For each device, the latest run that it finished.
        self.finished_by: dict[int, int] = {}
        # The driver's own work, for while the workers are in a run.
        self.meanwhile: Callable[[], None] | None = None
        self._last, self.in_doubt = None, None
        if transport:
            self._adopt(worker_group, transport)

    def connect(self) -> None:
        """Wait for workers that are still starting."""

    @property
    def has_steps_in_progress(self) -> bool:
        return not self._async_steps.is_settled

    @property
    def last_plan(self) -> int:
        """The workers' number for the Schedule that ran last."""
        return self._last.number if self._last else 0

    def rebind(self, worker_group: WorkerGroup, transport: DriverTransport) -> None:
        """Go on with other workers, once every variable has left the last."""
        if self.is_connected:
            self._transport.close()
        self.variables.rebind(worker_group)
        self._adopt(worker_group, transport)

    def conclude(self, fetched: Payload | None) -> list[np.ndarray] | None:
        """End the run in doubt: with the fetches of a worker that committed it, or else undone."""
        self.in_doubt, results = None, None
        self.pending.orders.clear()
        if fetched is not None and self._last is not None:
            self.last_finished = self.runs
            for edge in fetched:
                self._last.slots[edge][:] = fetched[edge]
            results = self._last.fill(self._last.empty_results())
        own = self._async_steps.halt(results)
        # A part of an asynchronous step is not among the loaded schedules.
        return results if self._last and self.loader.find(self._last.schedule) else own

    def give_up_steps(self) -> int:
        """Forget the asynchronous steps that a death cut short, and count them."""
        count, self._async_steps.undone = len(self._async_steps.undone), []
        return count

    def run(
        self,
        schedule: Schedule,
        feeds: Sequence[np.ndarray],
        sizes: tuple[int, ...] = (),
        *,
        timed: bool = False,
    ) -> list[np.ndarray]:
        """`sizes` are the values of the Schedule's symbols, if it has any."""
        self.settle()
        if schedule.overlap and not timed and self._async_steps.can_run(schedule):
            return self._async_steps.run(self.loader.prepare_async(schedule), feeds)
        is_same_quorum = schedule.quorum and self._last and self._last.schedule is schedule
        if (self.pending.orders and not is_same_quorum) or not self._async_steps.is_settled:
            self.drain()
        try:
            return self._attempt(schedule, feeds, sizes, timed)
        except ResourceExhaustedError:
            self.settle()
            self.drain()
            released = self.loader.release_async()
            if not (self.variables.make_room(schedule) or released):
                raise
        return self._attempt(schedule, feeds, sizes, timed)

    def times(self) -> dict[int, np.ndarray]:
        """After a timed run: for each device, a row of (start, end) for each step of its program.

        The clock is `time.monotonic`. A timed run drains the queue after each step.
        """
        devices = set(self._last.fed if self._last else ())
        if self._last and (quorum := self._last.schedule.quorum):
            # Of the workers that may be dropped, only those that finished have times.
            self.pending.poll(until=lambda: len(self._finished(quorum)) >= quorum.needed)
            devices -= set(quorum.workers) - self._finished(quorum)
        return self.worker_group.call("times", dict.fromkeys(sorted(devices), ()))

    def peak_bytes(self) -> list[int]:
        """The most that each device has held for this Session, transport aside."""
        return self.worker_group.call_all("peak_bytes")

    def settle(self) -> None:
        """Wait until no worker is still in an abandoned run or call."""
        if not self.is_connected:
            return
        if self.worker_group.fault:
            raise UnavailableError(self.worker_group.fault)
        self.worker_group.settle()
        if self.in_doubt is not None:
            self._cancel()
            self._await_reports(None)

    def drain(self) -> None:
        """Apply every asynchronous step in progress, and wait until all the workers are idle."""
        if self.is_connected and (self.pending.orders or not self._async_steps.is_settled):
            self.settle()
            self._async_steps.drain()
            self.pending.cancel_all()

    def close(self) -> None:
        if self.is_connected:
            self.worker_group.close()
            self.loader.forget()
            self._transport.close()
        self.variables.forget()
        self._async_steps = AsyncSteps(self)
        self._last = None

    def execute(
        self, loaded: Loaded, feeds: Sequence[np.ndarray], kind: int = START
    ) -> list[np.ndarray]:
        """One run of a Schedule that is ready."""
        quorum, post = loaded.schedule.quorum, self._transport.post
        absent = self.pending.too_far_behind(quorum) if quorum else ()
        # Once the run has committed, it is too late to find no memory for these.
        results = loaded.empty_results()
        if (last := self._last) and last is not loaded and last.ahead:
            # Our feeds go where its ring is, even if this run never begins.
            last.ahead.forget()
        ahead = loaded.ahead
        copies: Iterable[tuple[int, Any, np.ndarray]] = loaded.joined_feeds or loaded.feeds
        if ahead:
            copies = compress(loaded.feeds, ahead.begin(self.runs + 1, self.last_finished, feeds))
        for argument, part, slot in copies:
            slot[...] = feeds[argument][part]
        if loaded.sizer:
            loaded.sizer.write(loaded.sizes)
        if loaded is not self._last:
            self._transport.attend(frozenset([*loaded.fed, *self.pending.orders]))
        self.runs += 1
        self._last = loaded
        try:
            self._unreported, self.in_doubt = set(loaded.fed), loaded.schedule
            if quorum:
                self._start_quorum(quorum, absent)
            for device, payload in loaded.orders().items():
                if device not in absent:
                    post(device, kind, self.runs, loaded.number, payload)
            if self.meanwhile:
                self.meanwhile()
            if ahead:
                ahead.copy_later(self.runs, feeds)
            self._await_reports(loaded)
        except BaseException:
            with suppress(Exception):
                self._cancel()
            raise
        return loaded.fill(results)

    def start(self, loaded: Loaded) -> None:
        """Begin a run on one worker, with no edges, and leave it."""
        (worker,) = loaded.fed
        self.runs += 1
        self._transport.post(worker, START, self.runs, loaded.number, NO_PAYLOAD)
        self.pending.add(worker, self.runs)

    def error_of(self, device: int) -> BaseException:
        error: BaseException = self.worker_group.call("error", {device: ()})[device]
        return error

    def _adopt(self, worker_group: WorkerGroup, transport: DriverTransport) -> None:
        worker_group.timeout = self._timeout
        self.worker_group, self._transport = worker_group, transport
        self.loader = Loader(worker_group, transport, self.variables, self.drain)
        self.pending = PendingRuns(worker_group, transport)
        self._last, self.in_doubt, self._unreported = None, None, set()
        self.is_connected = True

    def _attempt(
        self, schedule: Schedule, feeds: Sequence[np.ndarray], sizes: tuple[int, ...], timed: bool
    ) -> list[np.ndarray]:
        gpus = feeds.gpus if isinstance(feeds, ForeseenFeeds) else ()
        loaded = self.loader.prepare(schedule, sizes, gpus)
        loaded.latest = None
        results = self.execute(loaded, feeds, START_TIMED if timed else START)
        if schedule.overlap:
            loaded.latest = [value.copy() for value in results]
            loaded.latest_step = self._async_steps.started
        return results

    def _start_quorum(self, quorum: Quorum, absent: Sequence[int]) -> None:
        self._unreported.difference_update(quorum.workers)
        for worker in quorum.workers:
            if worker not in absent:
                self.pending.add(worker, self.runs)
                continue
            for device in self._unreported:
                self._transport.post(device, ABSENT, self.runs, worker, NO_PAYLOAD)

    def _finished(self, quorum: Quorum, report: int = DONE) -> set[int]:
        return {x for x in quorum.workers if self.pending.endings.get(x) == (self.runs, report)}

    def _await_reports(self, loaded: Loaded | None) -> None:
        """With no `loaded`, the run was abandoned, and how it ended is of no interest."""
        unreported, stopped = self._unreported, False
        tree = self._last and self._last.tree
        began = now = monotonic()
        pause = began + self.worker_group.next_tick()
        while unreported:
            for kind, run, source, prepared, payload in self._transport.receive(pause - now):
                if kind == GONE:
                    raise self.worker_group.died(source)
                if kind == ALL_DONE and run == self.runs and tree:
                    kind = DONE
                    self.finished_by.update(dict.fromkeys(below := tree.subtree(source)[1:], run))
                    unreported.difference_update(below)
                if run != self.runs or source not in unreported:
                    self.pending.record_report(source, run, kind)
                    continue
                if kind == FAILED and prepared:
                    # Its variables may be half updated, so it is as good as dead.
                    error = self.error_of(source)
                    raise self.worker_group.died(
                        source, f"failed while updating variables ({error!r})"
                    )
                if kind == DONE:
                    self.finished_by[source] = run
                else:
                    self._last_undone = run
                unreported.discard(source)
                if loaded is None:
                    continue
                if kind == FAILED:
                    self._cancel()
                    raise self.error_of(source)
                if tree and kind != DONE and not stopped:
                    # Those above it would wait for ever to report for it.
                    self._cancel()
                stopped |= kind != DONE
                for edge in payload:
                    loaded.slots[edge][:] = payload[edge]
            if unreported and (now := monotonic()) >= pause:
                what = "The run" if loaded else "An earlier run that was cancelled"
                edges = self.in_doubt.edges if self.in_doubt else ()
                step = self.worker_group.review(what, now - began, unreported, edges)
                pause = (now := monotonic()) + step
        if stopped and loaded and (quorum := loaded.schedule.quorum):
            # A worker's error stopped the servers, whose reports may have come before its own.
            self._cancel()
            self.pending.poll(until=lambda: self._finished(quorum, FAILED))
            if failed := self._finished(quorum, FAILED):
                raise self.error_of(min(failed))
        if stopped:
            raise self.worker_group.fail(
                "A worker left the run, having lost touch with the others."
            )
        if self._last_undone != self.runs:
            self.last_finished = self.runs
        self.in_doubt = None

    def _cancel(self) -> None:
        # A worker that never got the order to start needs the plan, to tell its peers.
        for device in self._unreported:
            self._transport.post(device, CANCEL, self.runs, self.last_plan, NO_PAYLOAD)
        in_it = [worker for worker, runs in self.pending.orders.items() if runs[-1] == self.runs]
        self.pending.post(CANCEL, in_it)
