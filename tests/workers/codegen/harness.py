"""Builds kernels by hand, runs them on an OpenCL device, and compares them with NumPy.

a, b = given(ones), given(ones)
check(backend("gpu"), [case(node(add, a, b)), ...])    # one program for all the cases
assert oclgrind_report("tests.workers.codegen.test_x", "cases") == ""

DATAFLOW_TEST_DRIVER names the device, which may be a GPU. By default it is PoCL's.
"""

import importlib
import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np
import pyopencl as cl
import pytest

from dataflow import dtypes
from dataflow.core.device_names import DeviceName
from dataflow.core.origin import Origin
from dataflow.core.shapes import TensorType
from dataflow.ir.nodes import Node
from dataflow.primitives.base import Primitive
from dataflow.primitives.sources import Constant
from placement.fusion.kernel import Group, Kernel
from placement.targets import winograd
from placement.targets.scratch import scratch_bytes
from placement.topology import Device
from workers.backends.base import Call
from workers.backends.numpy import NumpyBackend
from workers.backends.opencl import OpenCLBackend, target_of

SCHEDULES = ("cpu", "gpu")
DEVICE = Device(DeviceName(0, "CPU", 0), driver="opencl")
# Bytes after each output and the scratch, which no kernel may change.
FENCE = np.full(256, 0xA5, np.uint8)


def _devices():
    return [device for platform in cl.get_platforms() for device in platform.get_devices()]


def _is_cpu(device):
    return bool(device.type & cl.device_type.CPU)


def named_device(name, devices):
    """By a CPU driver's short name, by "gpu", or by a part of a platform's or a device's name."""
    word, titles = name.lower(), {x: f"{x.platform.name}: {x.name}" for x in devices}
    found = [x for x in devices if word == (target_of(x).driver if _is_cpu(x) else "gpu")]
    found += [x for x in devices if word != "gpu" and word in titles[x].lower()]
    if not found:
        raise LookupError(f"DATAFLOW_TEST_DRIVER={name} is none of {list(titles.values())}.")
    return found[0]


@cache
def device_under_test():
    name = os.environ.get("DATAFLOW_TEST_DRIVER")
    return named_device(name, _devices()) if name else cpu_device("pocl")


@cache
def cpu_device(wanted=None):
    """The device under test if that is a CPU, or else PoCL's, or else another CPU driver's."""
    if wanted is None and _is_cpu(device_under_test()):
        return device_under_test()
    devices = list(filter(_is_cpu, _devices()))
    if not devices and os.environ.get("DATAFLOW_TEST_DRIVER") and "CI" not in os.environ:
        pytest.skip("It needs an OpenCL CPU driver.")
    assert devices, "These tests need an OpenCL CPU driver."
    return max(devices, key=lambda device: target_of(device).driver == (wanted or "pocl"))


@cache
def backend(schedule, **limits):
    """A shared backend. `limits` replace fields of its Target.

    The GPU schedule runs on the device under test. If that is a CPU, it has a small GPU's limits.
    """
    device = device_under_test() if schedule == "gpu" else cpu_device()
    target = target_of(device, schedule)
    if schedule == "gpu" and _is_cpu(device):
        size, memory = min(target.max_work_group_size, 256), min(target.local_memory, 32 << 10)
        target = replace(target, max_work_group_size=size, local_memory=memory)
    return OpenCLBackend(device, target=replace(target, **limits))


def usable_dtypes():
    """Many GPUs lack float64."""
    has_float64 = target_of(device_under_test()).float64
    return [dtype for dtype in dtypes.ALL if has_float64 or dtype is not dtypes.float64]


def _can_run(backend, case):
    if not isinstance(backend, OpenCLBackend) or _is_cpu(backend.device):
        return True
    types = (*case.kernel.inputs, *(step.type for step in case.kernel.body))
    return target_of(backend.device).float64 or all(x.dtype is not dtypes.float64 for x in types)


@dataclass(frozen=True, eq=False)
class Input(Primitive):
    array: np.ndarray


def given(array):
    """A node that becomes one of a kernel's inputs."""
    array = np.asarray(array, order="C")
    return Node(Input(array), (), Constant(array).infer(), Origin("input"), 0)


def node(primitive, *inputs):
    types = [x.type for x in inputs]
    type = primitive.infer(*types)
    primitive = winograd.chosen(primitive, type, *types)
    return Node(primitive, inputs, type, Origin(primitive.kind), 0)


def scalar(value, dtype=np.float32):
    return node(Constant(np.array(value, dtype)))


@dataclass(frozen=True)
class Case:
    kernel: Kernel
    arrays: tuple
    rtol: float = 1e-5
    atol: float = 1e-6

    def __str__(self):
        steps = "; ".join(f"{s.primitive}{s.operands} -> {s.type}" for s in self.kernel.body)
        return f"({', '.join(map(str, self.kernel.inputs))}): {steps}"


def case(*outputs, **tolerances):
    """One kernel that computes these nodes from the `given` ones behind them."""
    ordered = {}

    def visit(x):
        if x not in ordered:
            for operand in x.inputs:
                visit(operand)
            ordered[x] = None

    for output in outputs:
        visit(output)
    inputs = tuple(x for x in ordered if isinstance(x.primitive, Input))
    nodes = tuple(x for x in ordered if x not in inputs)
    arrays = tuple(x.primitive.array for x in inputs)
    return Case(Group(0, inputs, nodes, outputs).kernel(), arrays, **tolerances)


def run(backend, cases, fenced=True):
    """Each case's outputs."""
    if not all(_can_run(backend, each) for each in cases):
        pytest.skip(f"{backend.device.name} has no float64.")
    fence = FENCE if fenced else FENCE[:0]

    def holding(array):
        memory = backend.allocate(array.nbytes)
        backend.write(memory, array)
        return memory

    def blank(nbytes):
        return holding(np.full(nbytes + fence.size, FENCE[0], np.uint8))

    def contents(memory, nbytes, each):
        data = np.empty(nbytes + fence.size, np.uint8)
        backend.read(memory, data)
        assert (data[nbytes:] == fence).all(), f"It wrote past the end of a buffer: {each}"
        return data[:nbytes]

    calls, results = [], []
    for each in cases:
        outputs = tuple(blank(type.nbytes) for type in _output_types(each.kernel))
        scratch = scratch_bytes(each.kernel)
        inputs = tuple(map(holding, each.arrays))
        calls.append(Call(each.kernel, inputs, outputs, blank(scratch) if scratch else None))
    for each, call, launch in zip(cases, calls, backend.prepare(calls), strict=True):
        launch()
        if call.scratch is not None:
            contents(call.scratch, scratch_bytes(each.kernel), each)
        results.append(
            [
                contents(memory, type.nbytes, each).view(type.dtype.dtype).reshape(type.shape)
                for memory, type in zip(call.outputs, _output_types(each.kernel), strict=True)
            ]
        )
    return results


def _output_types(kernel) -> list[TensorType]:
    return [kernel.type_of(value) for value in kernel.outputs]


def check(backend, cases, fenced=True):
    cases = list(cases)
    assert cases
    cases = [each for each in cases if _can_run(backend, each)] or cases
    results = zip(cases, run(backend, cases, fenced), run(NumpyBackend(), cases), strict=True)
    for each, actual, expected in results:
        for value, got, want in zip(each.kernel.outputs, actual, expected, strict=True):
            message = f"{each.kernel.body[value - len(each.kernel.inputs)]} in {each!s:.600}"
            if want.dtype == dtypes.bfloat16:
                got, want = got.astype(np.float32), want.astype(np.float32)
            if want.dtype.kind == "f":
                np.testing.assert_allclose(got, want, each.rtol, each.atol, err_msg=message)
            else:
                bits = np.uint8 if want.dtype == bool else want.dtype
                np.testing.assert_array_equal(got.view(bits), want.view(bits), err_msg=message)


def oclgrind_report(module, function, timeout=300):
    """All that Oclgrind says while the cases that `function()` returns run in the GPU schedule.

    A function that returns None is taken to have run its own kernels, on `backend("gpu")`.
    """
    if not shutil.which("oclgrind") and "CI" not in os.environ:
        pytest.skip("Oclgrind is not installed.")
    command = ["oclgrind", "--data-races", "--uniform-writes"]
    command += [sys.executable, "-m", "tests.workers.codegen.harness", module, function]
    # pyopencl's wheel has a loader of its own, which a preloaded library does not displace.
    library = next(
        Path(shutil.which("oclgrind")).resolve().parents[1].glob("lib*/**/liboclgrind-rt-icd.so")
    )
    done = subprocess.run(
        command,
        cwd=Path(__file__).parents[3],
        env=os.environ | {"DATAFLOW_TEST_DRIVER": "oclgrind", "OCL_ICD_FILENAMES": str(library)},
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert done.returncode == 0, done.stderr
    # Its compiler counts warnings aloud, as for an integer that is compared with itself.
    return re.sub(r"(?m)^\d+ warnings? generated\.\n", "", done.stderr)


if __name__ == "__main__":
    harness = importlib.import_module("tests.workers.codegen.harness")
    assert harness.backend("gpu").target.driver == "oclgrind"
    found = getattr(importlib.import_module(sys.argv[1]), sys.argv[2])()
    if found is not None:
        harness.check(harness.backend("gpu"), found, fenced=False)
