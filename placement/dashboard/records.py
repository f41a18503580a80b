"""The log format, which docs/formats.md defines.

A run is a folder. Each Session or FileWriter that records there has a journal of its own, so no
file has two writers. A journal is only appended to or replaced whole, and the other files appear
whole, so a reader needs no lock and a crash costs at most the last line.
"""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

import msgspec

from dataflow.support.stored import Count, Int
from placement.explain.described import Seconds

FORMAT = "dataflow-log"
VERSION = 1
FOLDER = "dataflow-log"
# Timed steps that are kept for each plan: the newest.
KEPT_SAMPLES = 9


class Point(NamedTuple):
    """Consecutive values of a series, as one. The numbers are None if any was not finite."""

    step: Int  # of the last value
    time: Seconds  # of the last value, in seconds since the epoch
    mean: float | None
    low: float | None
    high: float | None


class _Record(msgspec.Struct, tag_field="kind", frozen=True):
    pass


class Header(_Record, tag="header", frozen=True):
    format: str
    version: int
    started: Seconds


class Usage(_Record, tag="plan", frozen=True):
    """How a plan has been used so far. It replaces earlier records of the same plan."""

    plan: Count
    label: str
    runs: Count = 0
    total_seconds: Seconds = 0.0
    # The median of recent runs. This and the total leave out the first run, which compiles.
    seconds: Seconds | None = None
    quartiles: tuple[Seconds, Seconds] | None = None


class Time(_Record, tag="time", frozen=True):
    """Where the Session's time has gone so far. It replaces the last such record."""

    seconds: dict[str, Seconds]  # by cause
    calls: Count
    # Of those calls, how many first ran a plan or a size.
    new_calls: Count = 0


class Dropped(_Record, tag="dropped", frozen=True):
    plan: int


class Timing(_Record, tag="timing", frozen=True):
    """One run, timed step by step. Times are seconds from its start."""

    plan: int
    run: int
    seconds: Seconds
    # By device: the start and end of each step of its program. A receive's includes its wait.
    steps: dict[int, list[tuple[Seconds, Seconds]]]


class Points(_Record, tag="points", frozen=True, omit_defaults=True):
    """More of a scalar summary's curve, or of the time of a plan's runs."""

    points: list[Point]
    tag: str | None = None
    plan: int | None = None


class End(_Record, tag="end", frozen=True):
    pass


Record = Header | Usage | Time | Dropped | Timing | Points | End


class Kernels(msgspec.Struct, frozen=True):
    """The file of a plan's kernels."""

    version: int
    sources: list[str]
    # By device: for each step of its program, an index into `sources` if it launches a kernel.
    steps: dict[int, list[Count | None]]

    def __post_init__(self) -> None:
        used = [index for each in self.steps.values() for index in each if index is not None]
        if max(used, default=-1) >= len(self.sources):
            raise ValueError("it names a source that it does not have")


def attachment(journal: Path, plan: int, what: str) -> Path:
    """The file of a plan's description ("plan") or of its kernels' source ("kernels")."""
    return journal.with_suffix(f".{plan}.{what}.json")
