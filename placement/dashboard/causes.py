"""The whole run's time by cause, and what to do about the largest."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from placement.dashboard.analysis import divergences
from placement.dashboard.reader import Run
from placement.explain.findings import SERIOUS, Finding
from placement.explain.reasons import duration

_LABELS = {
    "starting": "Starting workers",
    "setup": "The script, before a plan",
    "tracing": "Tracing",
    "planning": "Planning",
    "compiling": "Compiling",
    "loading weights": "Loading weights",
    "warming": "First steps at a shape",
    "devices": "Steps on the devices",
    "input": "Waiting for input",
    "python": "Python functions",
    "between": "The script, between steps",
    "guards": "Checking guards",
    "copying": "Copying state for Python",
    "saving": "Saving",
    "snapshots": "Snapshots for recovery",
    "recovery": "Recovery",
    "replaying": "Replaying steps after a loss",
    "recording": "Recording for the dashboard",
}
# These grow with the steps, so they will dominate a long run however small a part of this one.
_ADVICE = {
    "input": "Prefetch batches, or make them in more processes (a DataLoader's num_workers).",
    "python": "The devices stand still during a py_func. Use ops, or move it to the input.",
    "between": "If that is loading batches, prefetch them. If not, do more work in each step.",
    "guards": "Do more work in each step.",
    "copying": "The script uses weights or gradients between steps. Move that into the function.",
    "saving": "Save less often.",
    "snapshots": "",
}
_PREPARING = "tracing", "planning", "compiling", "warming"
# A script has a few kinds of step, and a last batch that is shorter.
_USUAL_NEW_CALLS = 5
# Less than this in each step is what any call costs.
_LEAST_SECONDS = 0.002
_LISTED = 3


@dataclass(frozen=True)
class Cause:
    name: str
    label: str
    seconds: float
    share: float
    each: float | None  # in a step, for one that grows with the steps


@dataclass(frozen=True)
class WholeRun:
    seconds: float
    calls: int
    causes: list[Cause]  # the largest first
    findings: list[Finding]


def whole_run(run: Run) -> WholeRun:
    """Over all its Sessions. A log of the first release has no causes."""
    times = [journal.time for journal in run.journals if journal.time]
    spent: dict[str, float] = defaultdict(float)
    for name, seconds in (pair for time in times for pair in time.seconds.items() if pair[1] > 0):
        spent[name] += seconds
    total, calls = sum(spent.values()), sum(time.calls for time in times)
    new_calls = sum(time.new_calls for time in times)
    steps = dict.fromkeys(_ADVICE, calls) | {"devices": calls - new_calls}
    causes = [
        Cause(x, _LABELS.get(x, x), s, s / total, s / steps[x] if steps.get(x, 0) > 0 else None)
        for x, s in sorted(spent.items(), key=lambda pair: -pair[1])
    ]
    diverged = [
        Finding("warning", f"{tag} was NaN or infinite by step {step:,}.", "curves")
        for step, tag in divergences(run.curves)[:_LISTED]
    ]
    most_new = max((time.new_calls for time in times), default=0)
    timed = [*_recurring(causes), *_recovery(causes)]
    if most_new > _USUAL_NEW_CALLS:
        timed += _preparing(causes, calls, new_calls)
    return WholeRun(total, calls, causes, diverged + sorted(timed, key=lambda x: -x.share))


def _recurring(causes: list[Cause]) -> Iterator[Finding]:
    step = sum(cause.each or 0.0 for cause in causes)
    devices = next((x.each for x in causes if x.name == "devices"), None)
    for cause in causes if devices else ():
        if cause.name in _ADVICE and (cause.each or 0) >= max(SERIOUS * step, _LEAST_SECONDS):
            text = (
                f"{cause.label}: {duration(cause.each or 0)} a step, where the devices take "
                f"{duration(devices or 0)}. {_ADVICE[cause.name]}"
            )
            yield Finding("warning", text.rstrip(), "overview", share=cause.share)


def _recovery(causes: list[Cause]) -> Iterator[Finding]:
    if parts := [cause for cause in causes if cause.name in ("recovery", "replaying")]:
        text = (
            f"Recovering from the loss of workers took {duration(sum(x.seconds for x in parts))}."
        )
        yield Finding("warning", text, "overview", share=sum(x.share for x in parts))


def _preparing(causes: list[Cause], calls: int, new_calls: int) -> Iterator[Finding]:
    parts = [cause for cause in causes if cause.name in _PREPARING]
    if (share := sum(cause.share for cause in parts)) >= SERIOUS:
        text = (
            f"{new_calls:,} of {calls:,} steps had a new shape or plan. Tracing, planning, "
            f"compiling and first running them took {duration(sum(x.seconds for x in parts))}. "
            "Pad batches to a few sizes, and build no ops inside the loop."
        )
        yield Finding("warning", text, "overview", share=share)
