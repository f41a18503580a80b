"""Our side. These functions run in a child process, and `index` is the number of a GPU."""

from __future__ import annotations

import json
import subprocess
import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict
from functools import cache, lru_cache, partial
from typing import Any

import dataflow as df
from benchmarks import kernels
from benchmarks.gpu.suites import SUITES
from benchmarks.gpu.timing import kernel_figures, step_figures
from benchmarks.training.on_dataflow import model
from benchmarks.training.trainers import Step
from benchmarks.training.workloads import Workload
from workers.backends import search, tuning
from workers.backends.opencl import OpenCLBackend
from workers.devices import libraries
from workers.devices.hardware import Hardware
from workers.devices.selection import resolve
from workers.runtime.opening import open_backend
from workers.runtime.worker import Settings

# Mesa's drivers that run on a CPU, and may call themselves GPUs.
_SOFTWARE = ("llvmpipe", "softpipe")


def self_test() -> dict[str, Any]:
    command = [sys.executable, "-m", "workers.cli", "devices", "--check", "--json"]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True)
    if not done.stdout:
        raise RuntimeError(f"`dataflow devices --check` ended with status {done.returncode}.")
    return {"devices": json.loads(done.stdout)}


@cache
def _hardware(index: int) -> Hardware:
    (binding,) = resolve([df.LogicalDevice("GPU", index=index)])
    return binding.hardware


@cache
def _backend(index: int) -> OpenCLBackend:
    libraries.expose()
    hardware = _hardware(index)
    return open_backend(hardware, Settings.current(simulated_gpu=hardware.simulated is not None))


def describe(index: int) -> dict[str, Any]:
    hardware, backend = _hardware(index), _backend(index)
    is_software = any(name in hardware.model.lower() for name in _SOFTWARE)
    return asdict(hardware) | {
        "simulated": hardware.simulated is not None or is_software,
        "target": asdict(backend.target),
        "extensions": (extensions := backend.device.extensions.split()),
        "is_hopper": "cl_nv_device_attribute_query" in extensions
        and backend.device.compute_capability_major_nv == 9,
        "blocks": {
            kind: [block.name for block in search.candidates(backend.target, kind)]
            for kind in search.kinds_of(backend.target)
        },
    }


@lru_cache(1)
def _measurer(index: int, suite: str, kind: str) -> Callable[[str], float]:
    backend = _backend(index)
    return search.measurer(backend.device, backend.target, kind, SUITES[suite].tuned_tiles)


def block_rate(index: int, suite: str, kind: str, block: str) -> dict[str, float]:
    return {"gflops": _measurer(index, suite, kind)(block)}


def save_rates(index: int, rates: tuning.Rates) -> dict[str, Any]:
    """Backends that are opened afterwards use them."""
    tuning.add(_backend(index).device, rates)
    _backend.cache_clear()
    return {}


def kernel(index: int, suite: str, number: int, precision: str) -> dict[str, float]:
    backend, problem = _backend(index), SUITES[suite].problems[number]
    problem = problem.in_bfloat16() if precision == "bfloat16" else problem
    call, launch = kernels.prepared(backend, problem)
    error = kernels.error_of(
        kernels.output_of(backend, problem, call, launch), kernels.expected(problem)
    )
    figures = kernel_figures(problem, partial(kernels.least_seconds, backend, launch))
    for memory in (*call.inputs, *call.outputs, call.scratch):
        backend.release(memory)
    return figures | {"error": error}


def steps(index: int | None, suite: str, name: str, precision: str) -> dict[str, Any]:
    """With no index they run on NumPy, by each primitive's definition."""
    on_numpy = df.LogicalDevice("CPU", driver="numpy")
    device = on_numpy if index is None else df.LogicalDevice("GPU", index=index)

    def build(workload: Workload) -> Step:
        graph, fetches, feeds = model(workload)
        session = df.Session(devices=[device], graph=graph, precision=precision)
        sessions.enter_context(session)
        return lambda number: session.run(fetches, feeds[number % len(feeds)])[0]

    with ExitStack() as sessions:
        return step_figures(build, suite, name)
