"""Records plans, timings and summaries in a `logdir`.

It acts after a run has committed, so nothing that goes wrong here may fail that run.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from time import monotonic

import numpy as np

from dataflow.errors import DataflowError, UnavailableError
from dataflow.support.progress import charged, stage
from placement.dashboard.ledger import Ledger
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
_REMEMBERED_SIZES = 4096
# Every other step is timed until there are this many, so that a short run has medians too.
_FIRST_SAMPLES = 5
# Every step this long may be a timed one, and timing adds little to it.
_LONG_STEP = 0.1


@dataclass
class _Entry:
    number: int  # in the log
    sizes: tuple[int, ...]
    runs: int = 0
    samples: int = 0
    sampled: float = 0.0
    seen: set[tuple[int, ...]] = field(default_factory=set)  # the sizes that it has run at


class Recorder:
    def __init__(
        self,
        folder: Path,
        sampler: Sampler,
        runner: Runner,
        described: Callable[[Plan, Sequence[int]], Plan],
    ) -> None:
        self._sampler, self._runner, self._ledger = sampler, runner, Ledger()
        self._log = LogWriter(folder, time_so_far=self._ledger.so_far)
        self._described = described
        # A plan shares its decisions with the copies of it that `described` makes.
        self._entries: weakref.WeakKeyDictionary[Decisions, dict[tuple[int, ...], _Entry]] = (
            weakref.WeakKeyDictionary()
        )
        self._runs = self._updates = 0
        # This also ends the log of a Session that is never closed.
        self.close = weakref.finalize(self, _close, self._ledger, self._log)

    def add_plan(self, plan: Plan, label: Callable[[], str], sizes: tuple[int, ...] = ()) -> _Entry:
        """A plan with symbolic sizes is logged at each of its first few, and then at no more."""
        entries = self._entries.setdefault(plan._decided, {})
        if sizes not in entries and len(entries) >= _LOGGED_SIZES:
            sizes = next(reversed(entries))
        entry = entries.get(sizes)
        if entry is None or entry.number not in self._log:
            self._ledger.take_totals()
            with stage("planning"):
                described = self._described(plan, sizes)
            with charged("recording"):
                number = self._log.add_plan(described.to_json(), label())
            entry = entries[sizes] = _Entry(number, sizes)
        return entry

    def run(
        self,
        label: Callable[[], str],
        plan: Plan,
        feeds: Sequence[np.ndarray],
        sizes: tuple[int, ...] = (),
    ) -> list[np.ndarray]:
        entry, ledger = self.add_plan(plan, label, sizes), self._ledger
        ledger.enter(is_first=not entry.seen and len(self._entries[plan._decided]) == 1)
        try:
            if entry.sizes == sizes:
                arrays = self._run_timed(entry, plan, feeds)
            else:
                arrays = self._sampler.run(plan, feeds, sizes)
                self._log.add_run(entry.number, None)
        except BaseException as error:
            ledger.leave("recovery" if isinstance(error, UnavailableError) else "devices")
            raise
        if sizes in entry.seen:
            ledger.leave("devices")
        else:
            ledger.leave("warming")
            if len(entry.seen) >= _REMEMBERED_SIZES:
                entry.seen.clear()
            entry.seen.add(sizes)
        return arrays

    def _run_timed(
        self, entry: _Entry, plan: Plan, feeds: Sequence[np.ndarray]
    ) -> list[np.ndarray]:
        samples: list[Sample] = []
        start = monotonic()
        # Steps are timed only while someone listens.
        listening = entry.samples < KEPT_SAMPLES or start >= entry.sampled + _LATER_INTERVAL
        # Timing an asynchronous step would make it wait for the others.
        is_eager = entry.runs % 2 and entry.samples < _FIRST_SAMPLES and not plan._schedule.overlap
        if listening:
            self._sampler.listeners.append(samples.append)
        try:
            arrays = self._sampler.run(
                plan, feeds, entry.sizes, samples.append if is_eager else None
            )
        finally:
            if listening:
                self._sampler.listeners.remove(samples.append)
        seconds: float | None = monotonic() - start
        for sample in samples:
            entry.samples, entry.sampled = entry.samples + 1, sample.end
            self._log.add_timing(_timing(entry.number, sample))
            # Timing slows a run a little, so a short one stands in only until there is another.
            length = sample.end - sample.start
            counts = length > _LONG_STEP or self._log.is_unmeasured(entry.number)
            seconds = length if counts else None
        if not entry.runs:
            seconds = None
            self._add_kernels(entry.number, plan, entry.sizes)
        entry.runs += 1
        self._log.add_run(entry.number, seconds)
        return arrays

    def count_run(self, updates: bool) -> None:
        """Once for each call that returns, however many plans it ran."""
        self._runs += 1
        self._updates += updates
        self._ledger.count_call()
        self._log.add_call()

    def add_summary(self, summary: bytes, step: int | None, updates: bool) -> None:
        """One from the run that is about to be counted."""
        if step is None:
            step = self._updates if self._updates or updates else self._runs
        self._log.add_summary(summary, step, thin=True)

    @charged("recording")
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


def _close(ledger: Ledger, log: LogWriter) -> None:
    ledger.close()
    log.close()


def _timing(number: int, sample: Sample) -> Timing:
    seconds, steps = sample.end - sample.start, {}
    for device, rows in sample.steps.items():
        rows = rows - sample.start
        if rows.size and (rows.min() < 0 or rows.max() > seconds):
            # Another host's clock. The best guess is that orders and reports take equally long.
            rows = rows + (seconds - rows.min() - rows.max()) / 2
        steps[device] = rows.round(7).tolist()
    return Timing(number, sample.run, seconds, steps)
