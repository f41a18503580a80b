"""What matmul.py and convolution.py share: a checked launch, and timing beside NumPy."""

import time

import numpy as np
import pyopencl as cl
from threadpoolctl import threadpool_limits

from dataflow import dtypes
from dataflow.devices import DeviceName
from dataflow.shapes import TensorType
from placement.kernel import Instruction, Kernel, scratch_bytes
from placement.topology import Device
from workers.backends.base import Call
from workers.backends.opencl import OpenCLBackend

ROUNDS = 5
BURST_SECONDS = 0.04


def open_backend():
    """The device that PYOPENCL_CTX names, or else the first. OpenBLAS gets as many cores."""
    device = cl.choose_devices(interactive=False)[0]
    threadpool_limits(device.max_compute_units)
    print(f"{device.name}, {device.platform.name}, {device.max_compute_units} compute unit(s)")
    return OpenCLBackend(device)


def random(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def checked(backend, primitive, a, b):
    """A function that runs the primitive and waits, and the operations that it does."""
    types = tuple(TensorType(dtypes.float32, x.shape) for x in (a, b))
    result = primitive.infer(*types)
    kernel = Kernel(types, (Instruction(primitive, (0, 1), result),), (2,))
    inputs = tuple(backend.allocate(x.nbytes) for x in (a, b))
    for memory, array in zip(inputs, (a, b), strict=True):
        backend.write(memory, array)
    output = backend.allocate(result.nbytes)
    scratch = backend.allocate(scratch_bytes(kernel, Device(DeviceName(0, "CPU", 0))))
    (launch,) = backend.prepare([Call(kernel, inputs, (output,), scratch)])

    def run():
        launch()
        backend.finish()

    run()
    actual = np.empty(result.shape, np.float32)
    backend.read(output, actual)
    expected = primitive.evaluate(a.astype(np.float64), b.astype(np.float64))
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-5 * np.abs(expected).max())
    return run, primitive.flops(result, *types)


def compare(backend, ours, theirs):
    """Each one's least time, and the median over rounds of how many times faster ours is."""
    rounds = []
    for _ in range(ROUNDS):
        rounds.append((_burst(ours), _burst(theirs)))
        if backend.device.max_compute_units > 1:
            time.sleep(0.15)  # OpenBLAS's threads spin for a while after their work.
    times = np.array(rounds)
    return *times.min(axis=0), float(np.median(times[:, 1] / times[:, 0]))


def _burst(run):
    times = []
    while len(times) < 2 or sum(times) < BURST_SECONDS:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return min(times)
