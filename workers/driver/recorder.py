"""Records plans, timings and summaries in a `logdir`.

It acts after a run has committed, so nothing that goes wrong here may fail that run.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from time import monotonic

import numpy as np

from dataflow.errors import DataflowError
from placement.dashboard.records import KEPT_SAMPLES, Timing
from placement.dashboard.writer import LogWriter
from placement.explain.reasons import Decisions
from placement.plan import Plan
from placement.schedule.program import Launch
from workers.driver.runner import Runner
from workers.driver.sampling import Sampler
from workers.planning.planner import Sample

# Seconds between a plan's timed steps, once it has as many as the log keeps.
_LATER_INTERVAL = 2.0
# Describing a plan takes as long as making it.
_LOGGED_SIZES = 4


@dataclass
class _Entry:
    number: int  # in the log
    sizes: tuple[int, ...]
    has_run: bool = False
    samples: int = 0
    sampled: float = 0.0


class Recorder:
    def __init__(
        self,
        folder: Path,
        sampler: Sampler,
        runner: Runner,
        described: Callable[[Plan, Sequence[int]], Plan],
    ) -> None:
        self._log, self._sampler, self._runner = LogWriter(folder), sampler, runner
        self._described = described
        # A plan shares its decisions with the copies of it that `described` makes.
        self._entries: weakref.WeakKeyDictionary[Decisions, dict[tuple[int, ...], _Entry]] = (
            weakref.WeakKeyDictionary()
        )
        self._runs = self._updates = 0
        # This also ends the log of a Session that is never closed.
        self.close = weakref.finalize(self, self._log.close)

    def add_plan(self, plan: Plan, label: Callable[[], str], sizes: tuple[int, ...] = ()) -> _Entry:
        """A plan with symbolic sizes is logged at each of its first few, and then at no more."""
        entries = self._entries.setdefault(plan._decided, {})
        if sizes not in entries and len(entries) >= _LOGGED_SIZES:
            sizes = next(reversed(entries))
        entry = entries.get(sizes)
        if entry is None or entry.number not in self._log:
            described = self._described(plan, sizes).to_json()
            entry = entries[sizes] = _Entry(self._log.add_plan(described, label()), sizes)
        return entry

    def run(
        self,
        label: Callable[[], str],
        plan: Plan,
        feeds: Sequence[np.ndarray],
        sizes: tuple[int, ...] = (),
    ) -> list[np.ndarray]:
        entry, start = self.add_plan(plan, label, sizes), monotonic()
        if entry.sizes != sizes:
            arrays = self._sampler.run(plan, feeds, sizes)
            self._log.add_run(entry.number, None)
            return arrays
        samples: list[Sample] = []
        # Steps are timed only while someone listens.
        listening = entry.samples < KEPT_SAMPLES or start >= entry.sampled + _LATER_INTERVAL
        if listening:
            self._sampler.listeners.append(samples.append)
        try:
            arrays = self._sampler.run(plan, feeds, sizes)
        finally:
            if listening:
                self._sampler.listeners.remove(samples.append)
        seconds: float | None = monotonic() - start
        for sample in samples:
            entry.samples, entry.sampled = entry.samples + 1, sample.end
            self._log.add_timing(_timing(entry.number, sample))
            # Timing slows a run a little, so it stands in only until there is an untimed one.
            seconds = sample.end - sample.start if self._log.is_unmeasured(entry.number) else None
        if not entry.has_run:
            entry.has_run, seconds = True, None
            self._add_kernels(entry.number, plan, sizes)
        self._log.add_run(entry.number, seconds)
        return arrays

    def count_run(self, updates: bool) -> None:
        """Once for each call that returns, however many plans it ran."""
        self._runs += 1
        self._updates += updates

    def add_summary(self, summary: bytes, step: int | None, updates: bool) -> None:
        """One from the run that is about to be counted."""
        if step is None:
            step = self._updates if self._updates or updates else self._runs
        self._log.add_summary(summary, step, thin=True)

    def _add_kernels(self, number: int, plan: Plan, sizes: Sequence[int]) -> None:
        launched = {
            program.device: [x.kernel if isinstance(x, Launch) else None for x in program.steps]
            for program in plan._schedule.programs
        }
        distinct = {d: list(dict.fromkeys(filter(None, each))) for d, each in launched.items()}
        # If a worker has just died, the next run says so.
        with suppress(DataflowError):
            texts = self._runner.worker_group.call(
                "sources", {d: (x, sizes) for d, x in distinct.items()}
            )
            sources = {}
            for device, kernels in launched.items():
                known = dict(zip(distinct[device], texts[device], strict=True))
                sources[device] = [known[kernel] if kernel else None for kernel in kernels]
            self._log.add_kernels(number, sources)


def _timing(number: int, sample: Sample) -> Timing:
    seconds, steps = sample.end - sample.start, {}
    for device, rows in sample.steps.items():
        rows = rows - sample.start
        if rows.size and (rows.min() < 0 or rows.max() > seconds):
            # Another host's clock. The best guess is that orders and reports take equally long.
            rows = rows + (seconds - rows.min() - rows.max()) / 2
        steps[device] = rows.round(7).tolist()
    return Timing(number, sample.run, seconds, steps)
