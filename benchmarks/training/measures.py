"""What the benchmark measures."""

from __future__ import annotations

import math
import statistics
import sys
import tempfile
from collections.abc import Mapping
from contextlib import closing

import numpy as np

from benchmarks.training.on_dataflow import Ours
from benchmarks.training.systems import System, cores
from benchmarks.training.trainers import Processes
from benchmarks.training.workloads import WORKLOADS

_FIRST_STEPS = 5
# Adam's epsilon enters at different points, and some peers normalise each replica's batch alone.
_LOSS_TOLERANCE = 1e-2


def step_seconds(
    systems: Mapping[str, System], workload: str, rounds: int, turn: float
) -> dict[str, float]:
    """For each system, the best of the rounds' median steps. A turn lasts about `turn` seconds."""
    first = {name: system.run(workload, _FIRST_STEPS) for name, system in systems.items()}
    reference, *others = first
    for name in others:
        if not np.allclose(first[name].losses, first[reference].losses, _LOSS_TOLERANCE, 0):
            raise SystemExit(
                f"The losses of {workload} differ.\n"
                + "\n".join(f"{x}: {first[x].losses}" for x in (reference, name))
            )
    best = dict.fromkeys(systems, math.inf)
    for _ in range(rounds):
        for name, system in systems.items():
            count = max(round(turn / min(best[name], *first[name].seconds)), 3)
            best[name] = min(best[name], statistics.median(system.run(workload, count).seconds))
    return best


def scaling(driver: str, workloads: list[str], rounds: int, turn: float) -> dict[str, float]:
    """Examples a second on two devices, over those of two unconnected one-device processes."""
    apart = Processes(sys.executable, "on_dataflow", [[driver, core] for core in cores()])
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
            fresh = Processes(sys.executable, "on_dataflow", [[driver, *cores()]], caches)
            with closing(fresh):
                (found[state],) = fresh.run(workload, 1).seconds
    return found


def peak_bytes(driver: str, pytorch: Processes, workload: str) -> dict[str, int]:
    """The most memory that one of two replicas holds in tensors."""
    ours = Ours(driver).peak_bytes(WORKLOADS[workload])
    return {"ours": ours, "pytorch": pytorch.peak_bytes(workload)}
