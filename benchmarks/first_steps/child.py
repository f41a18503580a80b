"""Takes one measurement, and prints it as JSON. Its arguments are a function here, and its own."""

from __future__ import annotations

import json
import math
import resource
import sys
import time
from contextlib import suppress
from typing import Any

import psutil

import dataflow as df
from benchmarks.first_steps import ways
from dataflow.support import progress


def first_step(way: str, problem: dict[str, Any], steps: int) -> dict[str, float]:
    step = ways.WAYS[way](ways.Problem(**problem))
    began, used = time.perf_counter(), _processor_seconds()
    if not math.isfinite(loss := step()):
        raise SystemExit(f"The first loss is {loss}.")
    seconds = time.perf_counter() - began
    figures = {"total": seconds, **progress.seconds, "processor": _processor_seconds() - used}
    figures["the rest"] = seconds - sum(progress.seconds.values())
    for _ in range(steps - 1):
        began = time.perf_counter()
        step()
        figures["next step"] = time.perf_counter() - began
    return figures


def export(problem: dict[str, Any]) -> None:
    ways.export(ways.Problem(**problem))


def random_variable(initialiser: str, nbytes: int, devices: int) -> int:
    """How much higher the script's peak is for a step on a variable that large, than on a small."""
    peaks = []
    options = ways.Problem("", 0, 0, devices, "").options
    for rows in (1, nbytes >> 16):
        with df.Graph().as_default(), df.Session(**options) as session:
            variable = df.Variable(df.initializers.get(initialiser)([rows, 1 << 14]))
            session.run(df.global_variables_initializer())
            session.run(variable.assign(variable * 2).op)
            if not session.run(df.reduce_max(variable)) > 0:
                raise SystemExit("The variable has no positive element.")
        peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10)
    return peaks[1] - peaks[0]


def _processor_seconds() -> float:
    """Of this process and all that it has started."""
    total = 0.0
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        with suppress(psutil.Error):
            total += sum(process.cpu_times()[:4])
    return total


if __name__ == "__main__":
    name, *arguments = json.loads(sys.argv[1])
    print(json.dumps(globals()[name](*arguments)))
