"""Times a few real steps, and tells whoever listens.

A timed step drains each device's queue after every kernel, and its times come back by a Ray call.
So steps are timed only while someone listens, and seldom enough to cost about one percent. For a
short while after a plan's steps begin or change pace, they are timed more often.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from time import monotonic
from typing import TypeAlias
from weakref import WeakKeyDictionary

import numpy as np

from dataflow.errors import DataflowError
from dataflow.support.progress import charge_since, uncounted
from placement.plan import Plan
from workers.driver.runner import Runner
from workers.planning.planner import Sample

_LEAST_INTERVAL = 0.25
_INTERVAL_PER_SECOND_SPENT = 100
# A worker that has lost its core is slow to answer too, just when its times are wanted.
_BURST_INTERVAL_PER_SECOND_SPENT = 5
_BURST_SAMPLES = 8
_CHANGE_OF_PACE = 1.4
_SMOOTHING = 0.1


# Called in the thread of `Session.run`, which holds the Session's lock.
Listener: TypeAlias = Callable[[Sample], None]


@dataclass
class _Cadence:
    """When one plan is next to be timed."""

    # When the last timed step ended, and how long its times took to collect.
    last: float = -math.inf
    spent: float = 0.0
    burst: int = _BURST_SAMPLES
    # A step's seconds, smoothed: lately, and when the pace last changed.
    recent: float = 0.0
    usual: float = 0.0
    sizes: Sequence[int] | None = None
    # The quickest untimed step at those sizes since the last timed one.
    least: float = math.inf

    def stepped(self, seconds: float, sizes: Sequence[int] = ()) -> None:
        """A step at other sizes says nothing of the devices' pace."""
        if self.sizes is not None and sizes != self.sizes:
            self.recent = self.usual = self.least = seconds
        self.sizes, self.least = sizes, min(self.least, seconds)
        self.recent += _SMOOTHING * (seconds - self.recent) if self.recent else seconds
        if not self.usual / _CHANGE_OF_PACE < self.recent < self.usual * _CHANGE_OF_PACE:
            self.usual, self.burst = self.recent, _BURST_SAMPLES

    def sampled(self, end: float, spent: float) -> None:
        self.last, self.spent, self.burst = end, spent, max(self.burst - 1, 0)
        self.least = math.inf

    def is_due(self, now: float) -> bool:
        ratio = _INTERVAL_PER_SECOND_SPENT
        if self.burst:
            ratio = min(ratio, _BURST_INTERVAL_PER_SECOND_SPENT)
        return now - self.last >= max(self.spent * ratio, _LEAST_INTERVAL)


class Sampler:
    def __init__(self, runner: Runner) -> None:
        self.listeners: list[Listener] = []
        self._runner = runner
        self._runs = 0
        self._cadences: WeakKeyDictionary[Plan, _Cadence] = WeakKeyDictionary()

    def run(
        self,
        plan: Plan,
        feeds: Sequence[np.ndarray],
        sizes: tuple[int, ...] = (),
        eager: Listener | None = None,
    ) -> list[np.ndarray]:
        """Run a plan. Its first run compiles, so its second is the first to be timed.

        An `eager` listener has it timed even if it is not due, and then only that one is told.
        """
        run, self._runs = self._runs, self._runs + 1
        if not self.listeners:
            return self._runner.run(plan._schedule, feeds, sizes)
        cadence, start = self._cadences.get(plan), monotonic()
        is_due = cadence is not None and cadence.is_due(start)
        timed = is_due or eager is not None
        results = self._runner.run(plan._schedule, feeds, sizes, timed=timed)
        end = monotonic()
        if cadence is None:
            self._cadences[plan] = _Cadence()
        elif not timed:
            cadence.stepped(end - start, sizes)
        else:
            try:
                least = cadence.least if sizes == cadence.sizes else math.inf
                began = uncounted()
                sample = Sample(plan, run, start, end, self._runner.times(), sizes, least)
                charge_since("recording", began)
            except DataflowError:
                # The run has committed, so it must not raise. The next one meets the same trouble.
                return results
            if is_due:
                cadence.sampled(end, monotonic() - end)
            for listener in [eager] if eager and not is_due else self.listeners:
                listener(sample)
        return results
