"""Times a few real steps, and tells whoever listens.

A timed step drains each device's queue after every kernel, and its times come back by a Ray call.
So steps are timed only while someone listens, and seldom enough to cost about one percent.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from time import monotonic
from typing import TypeAlias
from weakref import WeakKeyDictionary

import numpy as np

from dataflow.errors import DataflowError
from placement.plan import Plan
from workers.runner import Runner

_LEAST_INTERVAL = 0.25
_INTERVAL_PER_SECOND_SPENT = 100


@dataclass(frozen=True)
class Sample:
    """One timed run. Times are by `time.monotonic`, which a host's processes share."""

    plan: Plan
    run: int  # how many runs the Session had made before, of any plan
    start: float
    end: float
    # For each device, a row of (start, end) for each step of its program. A receive's includes
    # the wait for its message.
    steps: Mapping[int, np.ndarray]


# Called in the thread of `Session.run`, which holds the Session's lock.
Listener: TypeAlias = Callable[[Sample], None]


class Sampler:
    def __init__(self, runner: Runner) -> None:
        self.listeners: list[Listener] = []
        self._runner = runner
        self._runs = 0
        self._due: WeakKeyDictionary[Plan, float] = WeakKeyDictionary()

    def run(self, plan: Plan, feeds: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Run a plan. Its first run compiles, so its second is the first to be timed."""
        run, self._runs = self._runs, self._runs + 1
        if not self.listeners:
            return self._runner.run(plan._schedule, feeds)
        due, start = self._due.get(plan), monotonic()
        timed = due is not None and start >= due
        results = self._runner.run(plan._schedule, feeds, timed=timed)
        if due is None:
            self._due[plan] = start
        elif timed:
            end = monotonic()
            try:
                sample = Sample(plan, run, start, end, self._runner.times())
            except DataflowError:
                # The run has committed, so it must not raise. The next one meets the same trouble.
                return results
            pause = max((monotonic() - end) * _INTERVAL_PER_SECOND_SPENT, _LEAST_INTERVAL)
            self._due[plan] = end + pause
            for listener in self.listeners:
                listener(sample)
        return results
