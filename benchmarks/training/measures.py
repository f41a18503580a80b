"""What the benchmark measures."""

from __future__ import annotations

import math
import statistics
import sys
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np

from benchmarks.training.on_dataflow import Ours
from benchmarks.training.systems import System, cores
from benchmarks.training.trainers import CHECKED_STEPS, Processes, Steps
from benchmarks.training.workloads import WORKLOADS

# As a share of how far the loss has moved. Adam's epsilon enters at different points, and some
# peers normalise each replica's batch alone.
LOSS_TOLERANCE = 0.03
_FEWEST_STEPS = 3


def step_seconds(
    systems: Mapping[str, System],
    workload: str,
    rounds: int,
    turn: float,
    exact: Sequence[float] | None = None,
) -> dict[str, float]:
    """For each system, the best of the rounds' median steps. A turn lasts about `turn` seconds."""
    first = _first_steps(systems, workload)
    require_same_losses(workload, {name: steps.losses for name, steps in first.items()}, exact)
    best = dict.fromkeys(systems, math.inf)
    for _ in range(rounds):
        for name, system in systems.items():
            count = max(round(turn / min(best[name], *first[name].seconds)), _FEWEST_STEPS)
            best[name] = min(best[name], statistics.median(system.run(workload, count).seconds))
    return best


def loss_error(found: Sequence[float], expected: Sequence[float]) -> float:
    """The largest difference, as a share of how far the loss has moved."""
    return float(np.abs(np.subtract(found, expected)).max() / np.ptp(expected))


def require_same_losses(
    workload: str, losses: Mapping[str, Sequence[float]], exact: Sequence[float] | None = None
) -> None:
    """Systems in half precision round at different places, and a deep network magnifies that.

    So they give the `exact` losses, of float32, and none may be further from those than the first.
    """
    (reference, expected), *others = losses.items()
    exact = expected if exact is None else exact
    for name, found in others:
        if not loss_error(found, exact) < loss_error(expected, exact) + LOSS_TOLERANCE:
            raise SystemExit(
                f"The losses of {workload} differ.\n{reference}: {expected}\n{name}: {found}"
            )


def _first_steps(systems: Mapping[str, System], workload: str) -> dict[str, Steps]:
    """They compile, and are not timed, so other processes take theirs while this one does."""
    with ThreadPoolExecutor(len(systems)) as pool:
        others = {
            name: pool.submit(system.run, workload, CHECKED_STEPS)
            for name, system in systems.items()
            if isinstance(system, Processes)
        }
        own = {
            name: x.run(workload, CHECKED_STEPS)
            for name, x in systems.items()
            if name not in others
        }
        return own | {name: steps.result() for name, steps in others.items()}


def scaling(driver: str, workloads: list[str], rounds: int, turn: float) -> dict[str, float]:
    """Examples a second on two devices, over those of two unconnected one-device processes."""
    apart = Processes(sys.executable, "training.on_dataflow", [[driver, core] for core in cores()])
    with closing(apart), closing(Ours(driver)) as together:
        systems = {"apart": apart, "together": together}
        seconds = {name: step_seconds(systems, name, rounds, turn) for name in workloads}
    return {name: each["apart"] / 2 / each["together"] for name, each in seconds.items()}


def first_step(driver: str, workload: str) -> dict[str, float]:
    """Seconds, once the workers are up: in a process with empty caches, and then in another."""
    found = {}
    with tempfile.TemporaryDirectory() as folder:
        caches = {name: f"{folder}/{name}" for name in ("DATAFLOW_CACHE_DIR", "POCL_CACHE_DIR")}
        for state in ("cold", "warm"):
            fresh = Processes(sys.executable, "training.on_dataflow", [[driver, *cores()]], caches)
            with closing(fresh):
                (found[state],) = fresh.run(workload, 1).seconds
    return found


def peak_bytes(driver: str, pytorch: Processes, workload: str) -> dict[str, int]:
    """The most memory that one of two replicas holds in tensors."""
    ours = Ours(driver).peak_bytes(WORKLOADS[workload])
    return {"ours": ours, "pytorch": pytorch.peak_bytes(workload)}
