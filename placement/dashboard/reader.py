"""Finds the runs under a folder and reads their journals. It opens nothing outside that folder."""

from __future__ import annotations

import io
import json
import os
import threading
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import get_args

import msgspec

from dataflow.errors import DataflowError, DataLossError, NotFoundError
from dataflow.support import stored
from placement.dashboard import records
from placement.dashboard.records import (
    Dropped,
    End,
    Header,
    Point,
    Points,
    Record,
    Time,
    Timing,
    Usage,
)
from placement.explain.described import Described, parse

_DECODER = msgspec.json.Decoder(Record)
_KINDS = {kind.__struct_config__.tag for kind in get_args(Record)}
_UNREADABLE = msgspec.DecodeError, UnicodeError, RecursionError


class _AnyRecord(msgspec.Struct):
    kind: str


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
    time: Time | None = None
    plans: dict[int, PlanLog] = field(default_factory=dict)
    curves: dict[str, list[Point]] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)

    def apply(self, record: Record) -> None:
        self.ended |= isinstance(record, End)
        match record:
            case Usage(plan=number):
                new = PlanLog(f"{self.path.stem}.{number}", self.path, record)
                self.plans.setdefault(number, new).usage = record
            case Time():
                self.time = record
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

    def described(self, plan: PlanLog) -> tuple[str, Described]:
        """A plan's JSON, and what it says."""
        path = self._attachment(plan, "plan")
        if path is None:
            raise DataLossError(f"The file of the plan {plan.id} is missing.")
        with stored.reading(path):
            return _described(path, _stamp(path.stat()))

    def kernels(self, plan: PlanLog) -> records.Kernels | None:
        """None until the plan has run."""
        path = self._attachment(plan, "kernels")
        if path is None:
            return None
        with stored.reading(path):
            return _kernels(path, _stamp(path.stat()))

    def _attachment(self, plan: PlanLog, what: str) -> Path | None:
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
                with stored.reading(path):
                    status = path.stat()
                    if path not in self._journals or self._journals[path][0] != _stamp(status):
                        self._journals[path] = _stamp(status), _read(path, status.st_mtime)
                journals.append(self._journals[path][1])
            except DataflowError as error:
                journals.append(Journal(path, 0.0, ended=True, problems=[str(error)]))
        return Run(name, sorted(journals, key=lambda journal: journal.started))


def _stamp(status: os.stat_result) -> tuple[int, int]:
    return status.st_mtime_ns, status.st_size


@lru_cache(maxsize=8)
def _described(path: Path, stamp: tuple[int, int]) -> tuple[str, Described]:
    with stored.decoding(path.name):
        text = stored.json_bytes(path).decode()
    return text, parse(text, path.name)


@lru_cache(maxsize=8)
def _kernels(path: Path, stamp: tuple[int, int]) -> records.Kernels:
    with stored.decoding(path.name):
        fields = json.loads(stored.json_bytes(path))
        return stored.convert(fields, records.Kernels, records.VERSION, path.name)


def _read(path: Path, updated: float) -> Journal:
    journal, lines = Journal(path, updated), io.BytesIO(stored.json_bytes(path))
    try:
        header = stored.decode(lines.readline(), Header, records.VERSION, path.name)
    except DataLossError:
        header = None
    except DataflowError as error:
        journal.problems.append(str(error))
        return journal
    if header is None or header.format != records.FORMAT:
        journal.problems.append(f"{path.name} is half written or damaged: it has no header.")
        return journal
    journal.started, damaged, first = header.started, 0, 0
    for number, line in enumerate(lines, 2):
        try:
            journal.apply(_DECODER.decode(line))
        except _UNREADABLE:
            if not line.endswith(b"\n"):
                journal.problems.append(
                    f"The last record of {path.name} is half written, as after a crash. "
                    "All that came before it is shown."
                )
            elif not _is_of_a_later_kind(line):
                damaged, first = damaged + 1, first or number
    if damaged:
        journal.problems.append(
            f"{path.name} has damaged records, which are left out: {damaged}, "
            f"the first on line {first}."
        )
    return journal


def _is_of_a_later_kind(line: bytes) -> bool:
    try:
        return msgspec.json.decode(line, type=_AnyRecord).kind not in _KINDS
    except _UNREADABLE:
        return False
