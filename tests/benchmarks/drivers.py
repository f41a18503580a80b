"""Our side of the GPU benchmark, on a driver with faults. These run in its child process."""

import resource
import subprocess
import sys
import time
from pathlib import Path

import pyopencl as cl

from benchmarks.gpu.suites import SUITES


def self_test():
    checks = {"products": "passed", "copies": "3 of 8 values differ"}
    return {"devices": [{"model": "GPU", "driver": "made-up", "checks": checks}]}


def describe(index):
    blocks = dict.fromkeys(("product_nn", "product_nt"), ("a", "b", "c"))
    return {"model": "GPU", "driver": "made-up", "simulated": False, "blocks": blocks}


def block_rate(index, suite, kind, block):
    return {"gflops": {"b": float("nan"), "c": 7.0}[block]}


def save_rates(index, rates):
    return {"rates": rates}


def _crash_the_driver():
    from tests.workers.codegen.harness import cpu_device

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    queue = cl.CommandQueue(cl.Context([cpu_device()]))
    source = "kernel void wild(global int *nothing) { *nothing = 1; }"
    cl.Program(queue.context, source).build(cache_dir=False).wild(queue, (1,), None, None).wait()


def kernel(index, suite, number, precision):
    if precision == "bfloat16":
        return {"seconds": 1, "error": 0}
    print("A driver's own line")
    if number == 0:
        _crash_the_driver()
    if number == 1:
        raise MemoryError("no room")
    error = {2: 1e-3, 3: float("nan")}.get(number, 0)
    return {"seconds": 1, "error": error, "label": SUITES[suite].problems[number].label}


def steps(index, suite, name, precision):
    return {"seconds": 1, "losses": [2.3, 2.2, 2.1 if index is None else 2.2]}


def hang(file):
    sleeper = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
    Path(file).write_text(str(sleeper.pid))
    time.sleep(600)
