"""The results, their JSON file, and the table that ends the run."""

from __future__ import annotations

import enum
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

OURS, OURS_HALF = "ours", "ours bfloat16"
SIMULATED = "SIMULATED: a CPU stood in for the GPU, so these times say nothing about any GPU."


class Status(enum.StrEnum):
    PASSED = "passed"
    UNCHECKED = "unchecked"  # it ran, but what it is compared with did not
    WRONG = "wrong"
    FAILED = "failed"  # it raised an error
    CRASHED = "crashed"
    HUNG = "hung"
    OUT_OF_TIME = "out of time"

    @property
    def is_fault(self) -> bool:
        return self not in (Status.PASSED, Status.UNCHECKED, Status.OUT_OF_TIME)


@dataclass
class Result:
    stage: str
    subject: str
    system: str
    status: Status
    detail: str = ""
    figures: dict[str, Any] = field(default_factory=dict)
    wall_seconds: float = 0

    def __str__(self) -> str:
        detail = " ".join(self.detail.split())[:300]
        return f"{self.stage}, {self.subject}, {self.system}: {self.status} {detail}".rstrip()

    def judge(self, error: float, tolerance: float) -> None:
        self.figures["error"] = error
        self.status = Status.PASSED if error < tolerance else Status.WRONG
        self.detail = "" if error < tolerance else f"by {error:.2g}, past {tolerance:.2g}"


@dataclass(frozen=True)
class Target:
    """Our speed as a multiple of PyTorch's in the same precision, if both ran and were right."""

    subject: str
    precision: str
    least: float
    reached: float | None

    def __str__(self) -> str:
        if self.reached is None:
            outcome = "not measured"
        else:
            outcome = f"{self.reached:.2f}×, {'met' if self.reached >= self.least else 'MISSED'}"
        return f"Target of {self.least}× for {self.subject} in {self.precision}: {outcome}"


@dataclass
class Report:
    suite: str | None
    format: int = 1
    simulated: bool | None = None  # unknown until a device is found
    finished: bool = False
    seconds: float = 0
    machine: dict[str, Any] = field(default_factory=dict)
    # All the host's devices with their self-tests, and the one that was measured.
    devices: list[dict[str, Any]] = field(default_factory=list)
    device: dict[str, Any] | None = None
    pytorch: dict[str, Any] | None = None
    results: list[Result] = field(default_factory=list)
    targets: list[Target] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        """A fault of PyTorch's is recorded, and is not ours."""
        faults = any(x.status.is_fault for x in self.results if x.system in (OURS, OURS_HALF))
        return self.finished and self.device is not None and not faults

    def save(self, path: Path) -> None:
        """The file is whole at every moment. A figure that is not finite is written as null."""
        draft = path.with_name(f"{path.name}.part")
        draft.write_bytes(msgspec.json.format(msgspec.json.encode(self)))
        draft.replace(path)

    def lines(self) -> Iterator[str]:
        for stage in ("kernels", "steps"):
            yield from _table([x for x in self.results if x.stage == stage])
        yield from map(str, self.targets)
        yield from (str(x) for x in self.results if x.status.is_fault)
        if late := sum(x.status is Status.OUT_OF_TIME for x in self.results):
            yield f"There was no time for {late} of {len(self.results)} measurements."
        if self.device:
            yield f"Measured on {self.device['model']} ({self.device['driver']})."
        if self.simulated:
            yield SIMULATED


def _table(results: list[Result]) -> Iterator[str]:
    if not results:
        return
    cells = {(x.subject, x.system): x for x in results}
    systems = list(dict.fromkeys(x.system for x in results))
    yield f"\n{results[0].stage.capitalize()}: ms, and in brackets our speed as a multiple of that"
    rows = [["", *systems]]
    for subject in dict.fromkeys(x.subject for x in results):
        pairs = ((cells.get((subject, x)), cells.get((subject, _rival(x)))) for x in systems)
        rows.append([subject, *(_cell(*pair) for pair in pairs)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for first, *others in rows:
        yield "  ".join([first.ljust(widths[0]), *map(str.rjust, others, widths[1:])]).rstrip()


def _rival(system: str) -> str:
    """Which of ours it is compared with."""
    return OURS_HALF if system.endswith(("bfloat16", "compiled")) else OURS


def _cell(result: Result | None, ours: Result | None) -> str:
    """A wrong result's time is not shown, and only checked ones are compared."""
    if result is None:
        return ""
    if result.status not in (Status.PASSED, Status.UNCHECKED):
        return result.status
    seconds = result.figures["seconds"]
    text = f"{seconds * 1e3:.3f}"
    if result.status is Status.UNCHECKED:
        return f"{text}, unchecked"
    if ours and ours is not result and ours.status is Status.PASSED:
        return f"{text} ({seconds / ours.figures['seconds']:.2f}×)"
    return text
