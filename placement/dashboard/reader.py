"""Finds the runs under a folder and reads their journals. It opens nothing outside that folder."""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from dataflow.errors import NotFoundError
from placement.dashboard import records
from placement.dashboard.records import Dropped, End, Header, Point, Points, Record, Timing, Usage

_DECODER = msgspec.json.Decoder(Record)


@dataclass
class PlanLog:
    id: str
    journal: Path
    usage: Usage
    timings: deque[Timing] = field(default_factory=lambda: deque(maxlen=records.KEPT_SAMPLES))
    seconds: list[Point] = field(default_factory=list)


@dataclass
class Journal:
    path: Path
    updated: float
    started: float = 0.0
    ended: bool = False
    plans: dict[int, PlanLog] = field(default_factory=dict)
    curves: dict[str, list[Point]] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)

    def apply(self, record: Record) -> None:
        self.ended |= isinstance(record, End)
        match record:
            case Usage(plan=number):
                new = PlanLog(f"{self.path.stem}.{number}", self.path, record)
                self.plans.setdefault(number, new).usage = record
            case Dropped(plan=number):
                self.plans.pop(number, None)
            case Timing(plan=number) if number in self.plans:
                self.plans[number].timings.append(record)
            case Points(tag=str(tag)):
                self.curves.setdefault(tag, []).extend(record.points)
            case Points(plan=int(number)) if number in self.plans:
                self.plans[number].seconds += record.points


@dataclass(frozen=True)
class Run:
    name: str
    journals: list[Journal]  # the oldest first

    @property
    def updated(self) -> float:
        return max(journal.updated for journal in self.journals)

    @property
    def plans(self) -> list[PlanLog]:
        """The latest Session's first, and among a Session's those that took the most time."""
        return [
            plan
            for journal in reversed(self.journals)
            for plan in sorted(
                journal.plans.values(),
                key=lambda x: (x.usage.total_seconds, x.usage.runs, x.usage.plan),
                reverse=True,
            )
        ]

    @property
    def curves(self) -> dict[str, list[Point]]:
        """Where a later writer goes over steps again, as after a restart, its values count."""
        joined: dict[str, list[Point]] = {}
        for journal in self.journals:
            for tag, points in journal.curves.items():
                if points:
                    joined[tag] = [x for x in joined.get(tag, ()) if x.step < points[0].step]
                    joined[tag] += points
        return joined

    def plan(self, id: str) -> PlanLog:
        for plan in self.plans:
            if plan.id == id:
                return plan
        raise NotFoundError(f"The run {self.name!r} has no plan {id!r}.")


class Logs:
    def __init__(self, root: Path) -> None:
        self.root = root.expanduser().resolve()
        self._folders: dict[str, Path] = {}
        self._journals: dict[Path, tuple[tuple[int, int], Journal]] = {}
        self._lock = threading.Lock()

    def runs(self) -> list[Run]:
        """The most recently written first."""
        with self._lock:
            self._folders = dict(self._find())
            found = [self._read_run(name) for name in self._folders]
            present = {journal.path for run in found for journal in run.journals}
            self._journals = {path: x for path, x in self._journals.items() if path in present}
        return sorted((run for run in found if run.journals), key=lambda run: -run.updated)

    def run(self, name: str) -> Run:
        """A name is only ever looked up among those found, never made into a path."""
        with self._lock:
            if name not in self._folders:
                self._folders = dict(self._find())
            if name in self._folders and (run := self._read_run(name)).journals:
                return run
        raise NotFoundError(f"There is no run named {name!r} under {self.root}.")

    def attachment(self, plan: PlanLog, what: str) -> Path | None:
        path = records.attachment(plan.journal, plan.usage.plan, what)
        return path if self._holds(path) else None

    def _holds(self, path: Path) -> bool:
        return os.path.isfile(path) and Path(os.path.realpath(path)).is_relative_to(self.root)

    def _find(self) -> Iterator[tuple[str, Path]]:
        names = set()
        for parent, folders, _ in os.walk(self.root):
            folders.sort()
            if records.FOLDER in folders:
                folders.remove(records.FOLDER)
                path = Path(parent)
                name = path.name if path == self.root else path.relative_to(self.root).as_posix()
                name = name.encode(errors="backslashreplace").decode()
                name = f"./{name}" if name in names else name
                names.add(name)
                yield name, path / records.FOLDER

    def _read_run(self, name: str) -> Run:
        journals = []
        for path in filter(self._holds, self._folders[name].glob("*.jsonl")):
            try:
                status = path.stat()
                stamp = status.st_mtime_ns, status.st_size
                if path not in self._journals or self._journals[path][0] != stamp:
                    lines = path.read_bytes().splitlines(keepends=True)
                    self._journals[path] = stamp, _read(Journal(path, status.st_mtime), lines)
                journals.append(self._journals[path][1])
            except OSError as error:
                problem = f"Cannot read {path.name}: {error.strerror}."
                journals.append(Journal(path, 0.0, ended=True, problems=[problem]))
        return Run(name, sorted(journals, key=lambda journal: journal.started))


def _read(journal: Journal, lines: Iterable[bytes]) -> Journal:
    name, rest = journal.path.name, iter(lines)
    try:
        header = msgspec.json.decode(next(rest, b""), type=Header)
    except (msgspec.DecodeError, UnicodeError):
        journal.problems.append(f"{name} is half written or damaged: it has no header.")
        return journal
    if (header.format, header.version) != (records.FORMAT, records.VERSION):
        journal.problems.append(
            f"{name} has version {header.version} of the log format, and this is the reader of "
            f"version {records.VERSION}. Upgrade dataflow-cl."
        )
        return journal
    journal.started, damaged = header.started, []
    for number, line in enumerate(rest, 2):
        try:
            journal.apply(_DECODER.decode(line))
        except (msgspec.DecodeError, UnicodeError) as error:
            if not line.endswith(b"\n"):
                journal.problems.append(
                    f"The last record of {name} is half written, as after a crash. "
                    "All that came before it is shown."
                )
            # A kind that was added since is no damage.
            elif not str(error).endswith("`$.kind`"):
                damaged.append(number)
    if damaged:
        journal.problems.append(
            f"{name} has damaged records, which are left out: {len(damaged)}, "
            f"the first on line {damaged[0]}."
        )
    return journal
