"""Writes one journal of a run, in bounded space and off the training loop's path.

Calls only change what is in memory. A timer then appends the changes, and once the journal has
doubled it is replaced by what still matters.
"""

from __future__ import annotations

import json
import os
import secrets
import threading
import time
import warnings
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from dataflow.errors import BadTypeError, BadValueError
from placement.dashboard import records
from placement.dashboard.records import Dropped, End, Header, Points, Record, Time, Timing, Usage
from placement.dashboard.series import Series
from placement.explain.profile import Spread

if TYPE_CHECKING:
    from placement.dashboard.events import EventFile

KEPT_PLANS = 32
CURVE_POINTS = 2048
_OTHER_POINTS = 256
_RECENT_RUNS = 101
_FLUSH_SECONDS = 0.5
_BATCH = 256
_LARGE_SUMMARY_BYTES = 1 << 16
_LEAST_BYTES_TO_COMPACT = 1 << 18


@dataclass
class _Plan:
    label: str
    runs: int = 0
    total_seconds: float = 0.0
    recent: deque[float] = field(default_factory=lambda: deque(maxlen=_RECENT_RUNS))
    series: Series = field(default_factory=lambda: Series(_OTHER_POINTS))
    timings: deque[Timing] = field(default_factory=lambda: deque(maxlen=records.KEPT_SAMPLES))

    def usage(self, number: int) -> Usage:
        if not self.recent:
            return Usage(number, self.label, self.runs, self.total_seconds)
        median, low, high = Spread.of(self.recent)
        return Usage(number, self.label, self.runs, self.total_seconds, median, (low, high))


def checked_folder(logdir: object) -> Path:
    if not isinstance(logdir, str | os.PathLike):
        raise BadTypeError(f"logdir is the path of a folder, not {logdir!r:.80}.")
    if not os.fspath(logdir) or "://" in os.fsdecode(logdir):
        raise BadValueError(f"logdir is the path of a local folder, not {logdir!r}.")
    folder = Path(os.fsdecode(logdir)).expanduser().absolute()
    try:
        (folder / records.FOLDER).mkdir(parents=True, exist_ok=True)
    except (OSError, ValueError) as error:
        raise BadValueError(f"Cannot record in {folder}: {error}.") from None
    return folder


class LogWriter:
    """Safe to call from any thread. If the disk fails, it warns once and records no more."""

    def __init__(
        self, folder: Path, event_suffix: str = "", time_so_far: Callable[[], Time] | None = None
    ) -> None:
        name = f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{secrets.token_hex(4)}"
        self.folder, self._event_suffix = folder, name + event_suffix
        self._journal = folder / records.FOLDER / f"{name}.jsonl"
        self._header = Header(records.FORMAT, records.VERSION, time.time())
        self._plans: dict[int, _Plan] = {}
        self._numbered = 0
        self._time_so_far = time_so_far
        self._curves: dict[str, Series] = defaultdict(lambda: Series(CURVE_POINTS))
        # Summaries that are not scalars have no curve, but are thinned in the same way.
        self._paces: dict[str, Series] = defaultdict(lambda: Series(_OTHER_POINTS))
        self._summaries: list[tuple[bytes, int, float, bool]] = []
        self._skipped: dict[str, tuple[Any, int, float]] = {}
        self._events: EventFile | None = None
        self._queued: list[Record] = []
        self._used: set[int] = set()
        self._bytes = self._compact_bytes = 0
        self._timer: threading.Timer | None = None
        self._lock = threading.RLock()
        self._pid, self._stopped = os.getpid(), False
        with self._writing():
            self._compact()

    def __contains__(self, plan: int) -> bool:
        return plan in self._plans

    def is_unmeasured(self, plan: int) -> bool:
        return not self._plans[plan].recent

    def add_plan(self, description: str, label: str) -> int:
        """Store a plan's JSON, in place of the one that matters least if there are too many."""
        with self._writing():
            number, self._numbered = self._numbered, self._numbered + 1
            self._plans[number] = _Plan(label)
            if len(self._plans) > KEPT_PLANS:
                # The newer half has not yet had the time to show its worth.
                older = list(self._plans)[: KEPT_PLANS // 2]
                self._drop(min(older, key=lambda x: self._plans[x].total_seconds))
            self._attach(number, "plan", description)
            self._used.add(number)
            self.flush()
        return number

    def add_kernels(self, plan: int, sources: Mapping[int, Sequence[str | None]]) -> None:
        """`sources` has, by device, the source of each step that launches a kernel."""
        distinct: dict[str, int] = {}
        steps = {
            device: [distinct.setdefault(x, len(distinct)) if x else None for x in each]
            for device, each in sources.items()
        }
        stored = msgspec.to_builtins(records.Kernels(records.VERSION, list(distinct), steps))
        with self._writing():
            self._attach(plan, "kernels", json.dumps(stored))

    def add_run(self, plan: int, seconds: float | None) -> None:
        """`seconds` is None for a run whose length is not typical."""
        with self._lock:
            state = self._plans[plan]
            if seconds is not None:
                state.total_seconds += seconds
                state.recent.append(seconds)
                state.series.add(state.runs, time.time(), seconds)
            state.runs += 1
            self._used.add(plan)
            self._flush_soon()

    def add_call(self) -> None:
        """It may have run no plan, but it took time."""
        if self._timer is None:
            with self._lock:
                self._flush_soon()

    def add_timing(self, timing: Timing) -> None:
        with self._lock:
            self._plans[timing.plan].timings.append(timing)
            self._queued.append(timing)
            self._flush_soon()

    def add_summary(self, summary: bytes, step: int, *, thin: bool) -> None:
        """With `thin`, the event file gets fewer and fewer values as a run grows long.

        Summaries are handled in batches: right after a step the processor's caches are cold, and
        one alone takes several times as long.
        """
        with self._writing():
            self._summaries.append((summary, step, time.time(), thin))
            if len(self._summaries) >= _BATCH or len(summary) > _LARGE_SUMMARY_BYTES:
                self._take_summaries()
            self._flush_soon()

    def flush(self) -> None:
        with self._writing():
            if self._timer:
                self._timer.cancel()
                self._timer = None
            self._take_summaries()
            usages = [self._plans[x].usage(x) for x in sorted(self._used) if x in self._plans]
            new = [*usages, *self._queued, *self._points(everything=False), *self._time()]
            self._queued, self._used = [], set()
            if self._stopped:
                return
            if self._events:
                self._events.flush()
            lines = msgspec.json.Encoder().encode_lines(new)
            self._bytes += len(lines)
            if self._bytes > max(2 * self._compact_bytes, _LEAST_BYTES_TO_COMPACT):
                self._compact()
            else:
                self._append(lines)

    def close(self) -> None:
        # A forked child holds a copy of all this, and must not write it again.
        if os.getpid() != self._pid:
            return
        with self._writing():
            if self._stopped:
                return
            self._take_summaries()
            for value, step, when in self._skipped.values():
                self._add_events([value], step, when)
            for series in [*self._curves.values(), *(x.series for x in self._plans.values())]:
                series.complete()
            self.flush()
            self._append(msgspec.json.encode(End()) + b"\n")
            self._stopped = True
            if self._events:
                self._events.close()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        with self._lock:
            try:
                yield
            except OSError as error:
                already, self._stopped = self._stopped, True
                if not already:
                    warnings.warn(f"Recording in {self.folder} has stopped: {error}", stacklevel=2)

    def _flush_soon(self) -> None:
        if self._timer is None:
            self._timer = threading.Timer(_FLUSH_SECONDS, self.flush)
            self._timer.daemon = True
            self._timer.start()

    def _take_summaries(self) -> None:
        batch, self._summaries = self._summaries, []
        if not batch:
            return
        # Protocol buffers are slow to import, and many runs have no summary.
        from placement.dashboard.events import values_of

        for summary, step, when, thin in batch:
            kept = []
            for value in values_of(summary):
                series = self._curves if value.HasField("simple_value") else self._paces
                if series[value.tag].add(step, when, value.simple_value) or not thin:
                    kept.append(value)
                    self._skipped.pop(value.tag, None)
                else:
                    self._skipped[value.tag] = value, step, when
            self._add_events(kept, step, when)

    def _add_events(self, values: Sequence[Any], step: int, when: float) -> None:
        if not values or self._stopped:
            return
        if self._events is None:
            from placement.dashboard.events import EventFile

            self._events = EventFile(self.folder, self._event_suffix)
        self._events.add(values, step, when)

    def _time(self) -> list[Time]:
        return [self._time_so_far()] if self._time_so_far else []

    def _points(self, *, everything: bool) -> Iterator[Points]:
        for series in self._paces.values():
            series.take_new()
        for tag, series in self._curves.items():
            if points := series.points if everything else series.take_new():
                yield Points(points, tag=tag)
        for number, plan in self._plans.items():
            if points := plan.series.points if everything else plan.series.take_new():
                yield Points(points, plan=number)

    def _compact(self) -> None:
        kept: list[Record] = [self._header, *self._time()]
        for number, plan in self._plans.items():
            kept += [plan.usage(number), *plan.timings]
        lines = msgspec.json.Encoder().encode_lines([*kept, *self._points(everything=True)])
        _replace(self._journal, lines)
        self._bytes = self._compact_bytes = len(lines)

    def _append(self, lines: bytes) -> None:
        # Never created here: a journal that has been deleted would come back with no header.
        with open(self._journal, "r+b") as file:
            file.seek(0, os.SEEK_END)
            file.write(lines)

    def _attach(self, plan: int, what: str, text: str) -> None:
        if not self._stopped:
            _replace(records.attachment(self._journal, plan, what), text.encode())

    def _drop(self, plan: int) -> None:
        del self._plans[plan]
        self._queued.append(Dropped(plan))
        self.flush()
        for what in ("plan", "kernels"):
            records.attachment(self._journal, plan, what).unlink(missing_ok=True)


def _replace(path: Path, content: bytes) -> None:
    partial = path.with_suffix(".partial")
    partial.write_bytes(content)
    partial.replace(path)
