"""How a kernel and a step are timed, the same for every system."""

from __future__ import annotations

import statistics
from collections.abc import Callable
from typing import Any

from benchmarks.gpu.suites import SUITES
from benchmarks.kernels import ROUNDS, Problem
from benchmarks.training.trainers import CHECKED_STEPS, Step, Trainer
from benchmarks.training.workloads import Workload


def kernel_figures(problem: Problem, least_seconds: Callable[[], float]) -> dict[str, float]:
    """Bytes are those of our operands and results, each counted once."""
    seconds = min(least_seconds() for _ in range(ROUNDS))
    nbytes = sum(type.nbytes for type in (*problem.types, problem.result))
    return {
        "seconds": seconds,
        "gflops": problem.flops / seconds / 1e9,
        "gb_s": nbytes / seconds / 1e9,
    }


def step_figures(build: Callable[[Workload], Step], suite: str, name: str) -> dict[str, Any]:
    trainer = Trainer(build, workloads=SUITES[suite].workloads)
    first = trainer.run(name, CHECKED_STEPS)
    count = round(SUITES[suite].timed_seconds / min(first.seconds))
    # Steps that take as long as that have been timed enough.
    later = first.seconds[2:] if count < 3 else trainer.run(name, count).seconds
    return {
        "seconds": statistics.median(later),
        "quartiles": statistics.quantiles(later, method="inclusive"),
        "first_step_seconds": first.seconds[0],
        "losses": first.losses,
    }
