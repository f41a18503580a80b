"""How the benchmark drives a system, in this process or in others.

A system's process reads one request a line and answers it. It sleeps in between, so systems can
take many short turns on the same cores, and each is started and compiled only once.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.training.workloads import WORKLOADS, Workload

# Takes a step on the batch with this number, and gives its loss.
Step = Callable[[int], float]
# The first steps repeat one batch, so that its loss falls by what each update has done.
CHECKED_STEPS = 5


@dataclass(frozen=True)
class Steps:
    losses: list[float]
    seconds: list[float]


class Trainer:
    """Trains one workload at a time, from its first weights."""

    def __init__(
        self,
        build: Callable[[Workload], Step],
        peak_bytes: Callable[[Workload], int] | None = None,
        workloads: Mapping[str, Workload] = WORKLOADS,
    ) -> None:
        self._build, self._peak_bytes, self._workloads = build, peak_bytes, workloads
        self._workload, self._taken = "", 0

    def run(self, workload: str, count: int) -> Steps:
        if workload != self._workload:
            self._step = self._build(self._workloads[workload])
            self._workload, self._taken = workload, 0
        steps = Steps([], [])
        for number in range(self._taken, self._taken + count):
            start = time.perf_counter()
            steps.losses.append(float(self._step(number if number >= CHECKED_STEPS else 0)))
            steps.seconds.append(time.perf_counter() - start)
        self._taken += count
        return steps

    def serve(self) -> None:
        answers = os.fdopen(os.dup(1), "w")
        os.dup2(2, 1)  # Whatever a library prints is not an answer.
        for line in sys.stdin:
            workload, count = json.loads(line)
            if count is None and self._peak_bytes:
                answer: Any = self._peak_bytes(self._workloads[workload])
            else:
                answer = asdict(self.run(workload, count))
            print(json.dumps(answer), file=answers, flush=True)


class Processes:
    """A `Trainer` in each of some processes, which all get every request."""

    def __init__(
        self,
        python: str,
        module: str,
        arguments: Sequence[Sequence[object]],
        environment: Mapping[str, str] | None = None,
    ) -> None:
        self._module = module
        # Each system sizes its own pools, whatever the shell has set for other work.
        inherited = {name: x for name, x in os.environ.items() if not name.endswith("_NUM_THREADS")}
        self._processes = [
            subprocess.Popen(
                [python, "-m", f"benchmarks.{module}", *map(str, each)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                cwd=Path(__file__).parents[2],
                env={**inherited, **(environment or {})},
                text=True,
            )
            for each in arguments
        ]

    def run(self, workload: str, count: int) -> Steps:
        answers = self._ask(workload, count)
        return Steps(*(np.mean([x[key] for x in answers], 0).tolist() for key in answers[0]))

    def peak_bytes(self, workload: str) -> int:
        return max(self._ask(workload, None))

    def close(self) -> None:
        for process in self._processes:
            process.stdin.close()
        for process in self._processes:
            try:
                process.wait(30)
            except subprocess.TimeoutExpired:
                process.kill()

    def _ask(self, *request: object) -> list[Any]:
        for process in self._processes:
            print(json.dumps(request), file=process.stdin, flush=True)
        lines = [process.stdout.readline() for process in self._processes]
        if not all(lines):
            raise SystemExit(f"{self._module} ended early. Its own error is above.")
        return list(map(json.loads, lines))
