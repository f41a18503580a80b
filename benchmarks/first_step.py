"""From the first call of a training step to its result, Ray's start included; and memory.

python benchmarks/first_step.py [time] [memory] [variable] [--models ...] [--ways ...]

Each figure is from a new process. "cold" has no kernel or plan in any cache, and "warm" follows it.
"new" is a machine's very first Session, which also tests and times its devices.
"""

from __future__ import annotations

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, get_args

import psutil

from dataflow.support.progress import Stage
from workers.support.disk_cache import cache_folder

SIZES = {"distilbert": 128, "resnet50": 224}
TARGET_SECONDS = {"cold": 15, "warm": 8}
TARGET_MEMORY_RATIO, TARGET_SCRIPT_MIB = 1.3, 100
# What a machine finds out about its devices once, whatever it runs.
ABOUT_DEVICES = ("drivers", "self-tests", "calibration")
COLUMNS = ("total", *get_args(Stage), "the rest", "next step", "processor")


def measure(
    *task: Any, cache: Path | None = None, watch: Callable[[psutil.Process], None] | None = None
) -> Any:
    """What a function of `first_steps/child.py` gives. `watch` is called while it runs."""
    caches = {"DATAFLOW_CACHE_DIR": f"{cache}", "POCL_CACHE_DIR": f"{cache}/pocl"} if cache else {}
    with subprocess.Popen(
        [sys.executable, "-m", "benchmarks.first_steps.child", json.dumps(task)],
        cwd=Path(__file__).parents[1],
        env=os.environ | caches,
        stdout=subprocess.PIPE,
    ) as child:
        while watch and child.poll() is None:
            watch(psutil.Process(child.pid))
            time.sleep(0.1)
        printed, _ = child.communicate()
    if child.returncode:
        raise SystemExit(f"{task} ended with status {child.returncode}.")
    return json.loads(printed.splitlines()[-1])


def problem_of(options: argparse.Namespace, model: str, way: str, devices: int) -> dict[str, Any]:
    size = options.size or SIZES[model]
    problem = {"model": model, "batch": options.batch, "size": size, "devices": devices}
    problem["folder"] = str(options.folder)
    if way == "onnx" and not (options.folder / f"{model}-{options.batch}-{size}.onnx").exists():
        measure("export", problem)
    return problem


def time_first_steps(options: argparse.Namespace) -> None:
    # A small run leaves what is known of the devices in the usual cache.
    measure("random_variable", "glorot_uniform", 1 << 16, options.devices)
    print(f"{'Seconds':25}", *(f"{name:>9}" for name in COLUMNS))
    for model in options.models:
        for way in options.ways:
            problem = problem_of(options, model, way, options.devices)
            cache = options.folder / f"cache-{model}-{way}"
            for state in options.states:
                if state != "warm":
                    shutil.rmtree(cache, ignore_errors=True)
                for name in ABOUT_DEVICES if state == "cold" else ():
                    with suppress(FileNotFoundError):
                        shutil.copytree(cache_folder() / name, cache / name)
                if state == "warm" and not cache.exists():
                    measure("first_step", way, problem, 1, cache=cache)
                found = measure("first_step", way, problem, 2, cache=cache)
                cells = (f"{found.get(name, 0):{max(len(name), 9)}.2f}" for name in COLUMNS)
                target = f" (target {TARGET_SECONDS[state]})" if state in TARGET_SECONDS else ""
                print(f"{model:11}{way:9}{state:5}", *cells, target, flush=True)


def peak_memory(way: str, problem: dict[str, Any]) -> Counter[str]:
    """MiB for each kind of process when their sum was greatest. Shared pages count once."""
    peak: Counter[str] = Counter()

    def watch(script: psutil.Process) -> None:
        nonlocal peak
        now: Counter[str] = Counter()
        with suppress(psutil.Error):
            for process in (script, *script.children(recursive=True)):
                kind = "workers" if process.name().startswith("ray::") else "Ray"
                now["script" if process is script else kind] += process.memory_full_info().pss >> 20
        peak = max(peak, now, key=Counter.total)

    measure("first_step", way, problem, 3, watch=watch)
    return peak


def compare_memory(options: argparse.Namespace) -> None:
    print(f"DistilBERT's peak MiB on one device (target {TARGET_MEMORY_RATIO}× eager PyTorch's)")
    peer = None
    for way in ("eager", *options.ways):
        peak = peak_memory(way, problem_of(options, "distilbert", way, 1))
        peer = peer or peak.total()
        parts = ", ".join(f"{kind} {size}" for kind, size in peak.items())
        print(f"{way:9}{peak.total():6} {peak.total() / peer:5.2f}×  {parts}", flush=True)


def measure_variable(options: argparse.Namespace) -> None:
    for name in options.initialisers:
        more = measure("random_variable", name, options.mib << 20, options.devices) >> 20
        print(
            f"A variable of {options.mib} MiB from {name} adds {more} MiB to the script's peak "
            f"(target {TARGET_SCRIPT_MIB})"
        )


PARTS = {"time": time_first_steps, "memory": compare_memory, "variable": measure_variable}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(PARTS), help=", ".join(PARTS))
    parser.add_argument("--models", nargs="+", choices=SIZES, default=list(SIZES))
    ways = ["pytorch", "onnx", "graph"]
    parser.add_argument("--ways", nargs="+", choices=ways, default=ways)
    states = ["new", "cold", "warm"]
    parser.add_argument("--states", nargs="+", choices=states, default=states[1:])
    parser.add_argument("--devices", type=int, default=2)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--size", type=int, help="a sequence's length, or an image's side")
    parser.add_argument("--initialisers", nargs="+", default=["glorot_uniform", "truncated_normal"])
    parser.add_argument("--mib", type=int, default=1024, help="the random variable's size")
    parser.add_argument("--folder", type=Path, help="keeps ONNX files and caches between calls")
    options = parser.parse_args()
    if unknown := set(options.parts) - PARTS.keys():
        parser.error(f"There is no part {unknown.pop()!r}.")
    with tempfile.TemporaryDirectory() as folder:
        options.folder = (options.folder or Path(folder)).resolve()
        options.folder.mkdir(parents=True, exist_ok=True)
        for part in options.parts:
            PARTS[part](options)


if __name__ == "__main__":
    main()
