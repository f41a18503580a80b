"""The benchmark's table, JSON and chart."""

from __future__ import annotations

import json
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from benchmarks.training.systems import OURS, PEERS

Seconds = Mapping[str, float]  # of one step, for each system


def leads(seconds: Seconds) -> dict[str, float]:
    """Our speed on each driver, as a multiple of the fastest peer's."""
    peers = [seconds[name] for name in PEERS if name in seconds]
    return {name: min(peers) / seconds[name] for name in OURS if peers and name in seconds}


def heading(systems: Sequence[str]) -> str:
    ours = leads(dict.fromkeys(systems, 1))
    return _line("ms a step", [*systems, *(f"lead, {name}" for name in ours)])


def row(workload: str, seconds: Seconds) -> str:
    times = [f"{value * 1e3:.2f}" for value in seconds.values()]
    return _line(workload, [*times, *(f"{lead:.2f}×" for lead in leads(seconds).values())])


def dense_row(workload: str, driver: str, seconds: Seconds) -> str:
    """`seconds` has our time with no zeros skipped."""
    lead = f", a lead of {found[driver]:.2f}×" if (found := leads(seconds)) else ""
    return f"{workload} on {driver}, with no zeros skipped: {seconds[driver] * 1e3:.2f} ms{lead}"


def mean_leads(steps: Mapping[str, Seconds]) -> dict[str, float]:
    each = [leads(seconds) for seconds in steps.values()]
    return {name: statistics.geometric_mean(x[name] for x in each) for name in each[0]}


def _line(label: str, cells: Sequence[str]) -> str:
    return f"{label:16}" + "".join(f"{cell:>17}" for cell in cells)


def save(found: Mapping[str, Any], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "training.json").write_text(json.dumps(found, indent=2) + "\n")
    if found.get("steps"):
        _draw(found["steps"], folder / "training.png")


def _draw(steps: Mapping[str, Seconds], path: Path) -> None:
    """Bars of each system's speed, with the fastest peer's as 1."""
    systems = list(next(iter(steps.values())))
    yardsticks = [name for name in systems if name in PEERS] or systems
    figure = Figure(figsize=(3 + len(steps), 4), layout="constrained")
    axes, width = figure.subplots(), 0.8 / len(systems)
    for number, name in enumerate(systems):
        speeds = [min(map(x.__getitem__, yardsticks)) / x[name] for x in steps.values()]
        label = f"dataflow, {name}" if name in OURS else name
        axes.bar(np.arange(len(steps)) + (number + 0.5) * width - 0.4, speeds, width, label=label)
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set_xticks(range(len(steps)), list(steps), rotation=20)
    axes.set_ylabel("Speed, with the fastest peer's as 1")
    axes.set_title("One Adam step on two cores")
    figure.legend(loc="outside right upper")
    figure.savefig(path, dpi=120)
