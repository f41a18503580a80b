"""The driver's side of asynchronous steps.

    run 1   pull 1 | compute 1 on worker A ........ |
    run 2            pull 2 | compute 2 on B .....  | push 1 -> fetches
    run 3                                             pull 3 | compute 3 on A ... | push 2

Pulls and pushes are ordinary runs, so each commits or fails whole, and only computing overlaps. A
step's staleness is the number of pushes between its pull and its own push. Pushing the steps in
progress oldest first would always keep the bound, and one may overtake only while that stays so.
The driver keeps each step's feeds until its push, so that a death loses no step.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from dataflow.errors import DeadlineExceededError, UnavailableError
from placement.schedule.schedule import Schedule
from workers.driver.loaded import Loaded
from workers.transport.base import DONE, FAILED

if TYPE_CHECKING:
    from workers.driver.runner import Runner


@dataclass(eq=False)
class _Step:
    plan: Loaded
    worker: int
    push: Loaded
    feeds: list[np.ndarray]
    number: int
    allowance: int  # how many more pushes may come before its own


class AsyncSteps:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self.steps: list[_Step] = []  # in progress, oldest first
        # Those that a death cut short, to be started again by the next workers.
        self.undone: list[tuple[Schedule, list[np.ndarray]]] = []
        self._is_redoing = False
        # The step of the call in progress. If a worker dies, that call makes it again.
        self._own: _Step | None = None
        self._pushing: _Step | None = None
        self._deferred_errors: list[Exception] = []
        self.started = 0
        # The workers that have had a step, the longest ago first.
        self._used: dict[int, None] = {}

    @property
    def is_settled(self) -> bool:
        return not (self.steps or self.undone or self._deferred_errors)

    def can_run(self, schedule: Schedule) -> bool:
        """At first, and after a restore, there are no earlier fetches to give."""
        plan, version = self._runner.loader.find(schedule), self._runner.variables.version
        return plan is not None and plan.latest is not None and plan.arranged_at == version

    def run(self, plan: Loaded, feeds: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Start a step, and give the fetches of the plan's latest step to have been applied."""
        self._catch_up()
        self._own = own = self._start(plan, [np.array(feed) for feed in feeds])
        # A plan that runs often is never further behind. One that runs seldom waits for its own.
        oldest = own.number - 2 * own.allowance - 1
        try:
            while self._is_full(plan) or plan.latest_step < oldest:
                self._apply_one(own)
        finally:
            if not self._runner.worker_group.fault:
                self._own = None
        assert plan.latest is not None
        return [value.copy() for value in plan.latest]

    def drain(self) -> None:
        self._catch_up()
        while self.steps:
            self._apply(self._await_next())

    def halt(self, committed: list[np.ndarray] | None) -> list[np.ndarray] | None:
        """Set aside the steps in progress, now that the run in doubt has `committed` or not.

        Gives the fetches, if that run applied the step of the call in progress.
        """
        pushing, own = self._pushing, self._own
        left = [*([pushing] if pushing and committed is None else []), *self.steps]
        self.undone[:0] = [(step.plan.schedule, step.feeds) for step in left if step is not own]
        self.steps, self._own, self._pushing = [], None, None
        self._used.clear()
        return committed if own and pushing is own else None

    def _is_full(self, plan: Loaded) -> bool:
        assert plan.async_parts and plan.schedule.overlap
        most = min(len(plan.async_parts), plan.schedule.overlap.max_staleness + 1)
        return len(self.steps) >= most

    def _start(self, plan: Loaded, feeds: list[np.ndarray]) -> _Step:
        assert plan.async_parts and plan.schedule.overlap
        self._runner.pending.poll()
        while self._next() or self._is_full(plan):
            self._apply(self._await_next())
        idle = plan.async_parts.keys() - {step.worker for step in self.steps}
        worker = min(idle - self._used.keys() or [next(x for x in self._used if x in idle)])
        pull, compute, push = plan.async_parts[worker]
        self._runner.execute(pull, feeds)
        self._runner.start(compute)
        self.started += 1
        bound = plan.schedule.overlap.max_staleness
        self.steps.append(_Step(plan, worker, push, feeds, self.started, bound))
        self._used.pop(worker, None)
        self._used[worker] = None
        return self.steps[-1]

    def _apply_one(self, own: _Step) -> None:
        """Apply one step. An earlier one's error is for the next call, since this one has begun."""
        step = self._await_next()
        try:
            self._apply(step)
        except Exception as error:
            if step is own or isinstance(error, DeadlineExceededError | UnavailableError):
                raise
            self._deferred_errors.append(error)

    def _catch_up(self) -> None:
        """Raise a deferred error, and start again what a death cut short."""
        if self._deferred_errors:
            raise self._deferred_errors.pop(0)
        # Loading a plan drains, which leads back here.
        while self.undone and not self._is_redoing:
            self._is_redoing = True
            try:
                schedule, feeds = self.undone[0]
                self._start(self._runner.loader.prepare_async(schedule), feeds)
                del self.undone[0]
            finally:
                self._is_redoing = False

    def _next(self) -> _Step | None:
        """The oldest step that has been computed, if it may be applied now."""
        for ahead, step in enumerate(self.steps):
            if step.worker not in self._runner.pending.orders:
                return step
            if step.allowance <= ahead:
                break
        return None

    def _await_next(self) -> _Step:
        self._runner.pending.poll(until=lambda: self._next() is not None)
        step = self._next()
        assert step
        return step

    def _apply(self, step: _Step) -> None:
        _, ending = self._runner.pending.endings[step.worker]
        if ending not in (DONE, FAILED):
            raise self._runner.worker_group.fail("A worker left its step, having lost touch.")
        self.steps.remove(step)
        try:
            if ending == FAILED:
                raise self._runner.error_of(step.worker)
            for other in self.steps:
                other.allowance -= 1
            self._pushing = step
            step.plan.latest = self._runner.execute(step.push, ())
            step.plan.latest_step = step.number
        except BaseException as error:
            if not self._runner.worker_group.fault:
                self._pushing = None
                if step is not self._own and isinstance(error, Exception):
                    error.add_note("It arose in an asynchronous step that an earlier run started.")
            raise
        self._pushing = None
