"""Float32 products and convolutions on one OpenCL device, beside other libraries. It needs no Ray.

    python benchmarks/kernels.py                      # the first GPU, or else the CPU
    POCL_DEVICES=basic taskset -c 1 python benchmarks/kernels.py square layers
    python benchmarks/kernels.py --pytorch .venv-peers/bin/python all

Each result is checked against NumPy in float64. The figures are GFLOP/s by the least time, counting
every multiplication of the plain method, and then our speed as a multiple of each library's:
CLBlast on the same device, if it is installed, and on a CPU, OpenBLAS and PyTorch. PYOPENCL_CTX
chooses another device. `python -m benchmarks.gpu` compares a GPU with PyTorch.
"""

import argparse
import ctypes.util
import json
import math
import os
import statistics
import subprocess
import time
from collections import defaultdict
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyopencl as cl

from dataflow import dtypes
from dataflow.core.shapes import TensorType
from dataflow.primitives.base import Primitive
from dataflow.primitives.convolution import Conv, ConvFilterGrad, ConvInputGrad
from dataflow.primitives.matmul import MatMul
from dataflow.primitives.reduction import Reduce
from dataflow.primitives.window import Window
from placement.fusion.kernel import Instruction, Kernel
from placement.targets import winograd
from placement.targets.scratch import scratch_bytes
from placement.targets.sparsity import SparseMatMul
from workers.backends import pocl_threads
from workers.backends.base import Call
from workers.backends.gpu import backend_for

ROUNDS = 3
BURST_SECONDS = 0.03
# A GPU is given this many launches at a time, so that waiting for it counts for little.
GPU_LAUNCHES = 10
# As a share of the largest element of the result.
TOLERANCE = 2e-5


@dataclass(frozen=True)
class Problem:
    label: str
    primitive: Primitive
    shapes: tuple[tuple[int, ...], ...]
    # The share of the sparse operand's elements that are not zero.
    density: float = 1
    dtype: dtypes.DType = dtypes.float32

    @property
    def types(self):
        return tuple(TensorType(self.dtype, shape) for shape in self.shapes)

    @property
    def result(self):
        return self.primitive.infer(*self.types)

    @property
    def flops(self):
        return self.primitive.flops(self.result, *self.types)

    @property
    def kernel(self):
        count = len(self.shapes)
        primitive = winograd.chosen(self.primitive, self.result, *self.types)
        step = Instruction(primitive, tuple(range(count)), self.result)
        return Kernel(self.types, (step,), (count,))

    @property
    def is_tiled(self):
        """Whether a GPU runs it as a tiled product."""
        if isinstance(self.primitive, Conv | ConvInputGrad | ConvFilterGrad):
            filters = self.result if isinstance(self.primitive, ConvFilterGrad) else self.types[1]
            return filters.shape[2] > 1
        return isinstance(self.primitive, MatMul)

    def in_bfloat16(self):
        """Its result is still float32."""
        primitive = replace(self.primitive, wide_result=True)
        return replace(self, primitive=primitive, dtype=dtypes.bfloat16)


def product(rows, inner, columns, flips="NN", batch=(), sparse=None, density=1):
    flip_a, flip_b = (flip == "T" for flip in flips)
    a, b = (rows, inner)[:: -1 if flip_a else 1], (inner, columns)[:: -1 if flip_b else 1]
    label = "×".join(map(str, (*batch, rows, inner, columns))) + f" {flips}"
    label += "" if sparse is None else f", {1 - density:.0%} zeros"
    matmul = MatMul if sparse is None else partial(SparseMatMul, sparse=sparse)
    return Problem(label, matmul(flip_a, flip_b), (batch + a, batch + b), density)


def dense(batch, *widths):
    """The products of a training step through layers of these widths."""
    for number, (before, after) in enumerate(pairwise(widths)):
        yield product(batch, before, after)
        yield product(before, batch, after, "TN")
        if number:
            yield product(batch, after, before, "NT")


def layer(count, side, before, after, taps=3, stride=1, groups=1):
    """A convolution, padded by half its filters on each side, and its gradients."""
    window = Window((stride, stride), ((taps // 2,) * 2,) * 2)
    images, filters = (count, side, side, before), (taps, taps, before // groups, after)
    grad = (count, *window.output(images[1:3], filters), after)
    label = f"{count}×{side}² {before}→{after} {taps}×{taps}/{stride}"
    label += f" in {groups}" if groups > 1 else ""
    yield Problem(label, Conv(window), (images, filters))
    yield Problem(
        f"{label}, to images", ConvInputGrad(window, images[1:3], before), (grad, filters)
    )
    yield Problem(
        f"{label}, to filters", ConvFilterGrad(window, filters[:2], filters[2]), (images, grad)
    )


GROUPS = {
    "square": [product(n, n, n) for n in (128, 256, 512, 1024, 2048)],
    "skinny": [product(128, 2048, 2048), product(2048, 128, 2048), product(2048, 2048, 128)],
    "transposed": [product(n, n, n, flips) for n in (256, 1024) for flips in ("NT", "TN", "TT")],
    "large": [product(4096, 4096, 4096, flips) for flips in ("NN", "NT", "TN")],
    "ragged": [product(777, 301, 1111, "TN"), product(1001, 999, 1003, "NT"), product(9, 57, 99)],
    "vector": [product(1, 1024, 1024), product(1024, 1024, 1)],
    "dense": [*dense(50, 784, 200, 100), *dense(256, 784, 1024, 1024, 10)],
    "attention": [
        product(64, 32, 64, "NT", (64,)),
        *(product(64, 64, 32, flips, (64,)) for flips in ("NN", "TN")),
    ],
    "zeros": [product(256, 1024, 1024, sparse=0, density=share) for share in (1, 0.5, 0.1)],
    "layers": [*layer(32, 32, 16, 16), *layer(32, 32, 16, 32, stride=2), *layer(8, 14, 256, 256)],
    "odd_layers": [
        *layer(61, 13, 29, 50),
        *layer(4, 112, 3, 64, taps=7, stride=2),
        *layer(16, 16, 128, 128, taps=1),
        *layer(16, 28, 128, 128, groups=128),
        *layer(8, 14, 256, 256, groups=8),
    ],
}  # fmt: skip


@lru_cache(1)
def operands(problem):
    rng = np.random.default_rng(0)
    arrays = [rng.standard_normal(shape, np.float32) for shape in problem.shapes]
    if problem.density < 1:
        sparse = arrays[problem.primitive.sparse]
        sparse *= rng.random(sparse.shape) < problem.density
    return [x.astype(problem.dtype.dtype, copy=False) for x in arrays]


@lru_cache(1)
def expected(problem):
    return problem.primitive.evaluate(*(x.astype(np.float64) for x in operands(problem)))


def error_of(actual, exact):
    return float(np.abs(actual - exact).max() / np.abs(exact).max())


def prepared(backend, problem):
    """A call of our kernel on the problem's operands, and the function that queues it."""
    inputs = tuple(backend.allocate(type.nbytes) for type in problem.types)
    for memory, array in zip(inputs, operands(problem), strict=True):
        backend.write(memory, array)
    scratch = backend.allocate(scratch_bytes(problem.kernel))
    call = Call(problem.kernel, inputs, (backend.allocate(problem.result.nbytes),), scratch)
    return call, backend.prepare([call])[0]


def drain(backend):
    """Some drivers' clFinish returns early, and the backend has no event for CLBlast's work."""
    cl.enqueue_marker(backend.queue).wait()
    backend.finish()


def output_of(backend, problem, call, launch, blank=np.nan):
    """What one launch leaves in an output that was filled with `blank`."""
    actual = np.full(problem.result.shape, blank, np.float32)
    backend.write(call.outputs[0], actual)
    backend.finish()
    launch()
    drain(backend)
    backend.read(call.outputs[0], actual)
    return actual


def contenders(backend, problem, clblast):
    """For each library, a function that queues the problem."""
    primitive, (call, ours) = problem.primitive, prepared(backend, problem)
    found, is_product = {"ours": ours}, isinstance(primitive, MatMul)
    if is_product and clblast:
        buffers = call.inputs, call.outputs[0]
        found["CLBlast"] = clblast_product(
            clblast, backend.queue, primitive, problem.types, *buffers
        )

    exact = expected(problem)
    for name, launch in found.items():
        actual = output_of(backend, problem, call, launch, np.nan if name == "ours" else 0)
        error = error_of(actual, exact)
        assert error < TOLERANCE, f"{name} is off by {error} on {problem.label}"
    if is_product and backend.uses_host_memory:
        a, b = operands(problem)
        flipped = a.mT if primitive.transpose_a else a, b.mT if primitive.transpose_b else b
        found["OpenBLAS"] = partial(np.matmul, *flipped, out=actual)
    return found


def clblast_product(library, queue, primitive, types, inputs, output):
    size, handle, real = ctypes.c_size_t, ctypes.c_void_p, ctypes.c_float
    result = primitive.infer(*types)
    *batch, rows, columns = result.shape
    inner = types[0].shape[-2 if primitive.transpose_a else -1]

    def matrix(memory, type):
        stride = [size(math.prod(type.shape[-2:]))] if batch else []
        return handle(memory.int_ptr), size(0), size(type.shape[-1]), *stride

    row_major, plain = 101, 111
    arguments = (
        *(row_major, plain + primitive.transpose_a, plain + primitive.transpose_b),
        *(size(rows), size(columns), size(inner), real(1)),
        *(
            *matrix(inputs[0], types[0]),
            *matrix(inputs[1], types[1]),
            real(0),
            *matrix(output, result),
        ),
        *([size(math.prod(batch))] if batch else []),
        *(ctypes.byref(handle(queue.int_ptr)), None),
    )
    function = library.CLBlastSgemmStridedBatched if batch else library.CLBlastSgemm

    def launch():
        status = function(*arguments)
        assert status == 0, f"CLBlast failed with status {status}"

    return launch


def least_seconds(backend, launch, wait=None):
    times, count = [], 1 if backend.uses_host_memory else GPU_LAUNCHES
    while not times or sum(times) < BURST_SECONDS:
        start = time.perf_counter()
        for _ in range(count):
            launch()
        (wait or backend.finish)()
        times.append(time.perf_counter() - start)
    return min(times) / count


def pytorch_request(problem):
    """The problem in the terms of kernels_on_pytorch.py."""
    primitive = problem.primitive
    request = {"kind": primitive.kind, "shapes": problem.shapes, "result": problem.result.shape}
    if isinstance(primitive, MatMul):
        request["flips"] = primitive.transpose_a, primitive.transpose_b
    elif isinstance(primitive, Conv | ConvInputGrad | ConvFilterGrad):
        request["stride"] = primitive.window.strides[0]
    elif isinstance(primitive, Reduce):
        request["axes"] = primitive.axes
    return request


def pytorch_seconds(pytorch, problem):
    print(json.dumps(pytorch_request(problem)), file=pytorch.stdin, flush=True)
    return float(pytorch.stdout.readline())


def measure(backend, problem, clblast, pytorch):
    """Each library's GFLOP/s. They take turns, so that a change in the machine's load hits all."""
    launches = contenders(backend, problem, clblast)
    waits = {"CLBlast": partial(drain, backend)}
    timers = {x: partial(least_seconds, backend, y, waits.get(x)) for x, y in launches.items()}
    if pytorch:
        timers["PyTorch"] = partial(pytorch_seconds, pytorch, problem)
    rates = defaultdict(float)
    for _ in range(ROUNDS):
        for name, timer in timers.items():
            rates[name] = max(rates[name], problem.flops / timer() / 1e9)
            if name in ("OpenBLAS", "PyTorch") and backend.device.max_compute_units > 1:
                time.sleep(0.15)  # Their threads spin for a while after their work.
    return rates


def start_pytorch(python, backend):
    if not backend.uses_host_memory:
        raise SystemExit("On a GPU, `python -m benchmarks.gpu` compares with PyTorch.")
    script = Path(__file__).with_name("kernels_on_pytorch.py")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    return subprocess.Popen([python, script, str(backend.device.max_compute_units)], **pipes)


def first_device():
    devices = []
    for platform in cl.get_platforms():
        # As a worker starts it.
        with pocl_threads.pinned() if "Portable" in platform.name else nullcontext():
            devices += platform.get_devices()
    gpus = [device for device in devices if device.type & cl.device_type.GPU]
    if gpus and "PYOPENCL_CTX" not in os.environ:
        return gpus[0]
    return cl.choose_devices(interactive=False)[0]


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=f"all, {', '.join(GROUPS)}")
    parser.add_argument("--pytorch", metavar="PYTHON", help="a Python that has PyTorch")
    parser.add_argument(
        "--clblast", action=argparse.BooleanOptionalAction, help="by default, on a GPU only"
    )
    options = parser.parse_args()
    names = (
        list(GROUPS)
        if "all" in options.groups
        else options.groups or ["square", "skinny", "transposed"]
    )
    if unknown := set(names) - set(GROUPS):
        parser.error(f"There is no group called {unknown.pop()}.")

    device = first_device()
    backend = backend_for(device)
    print(f"{device.name}, {device.platform.name}, {device.max_compute_units} compute unit(s)")
    if backend.uses_host_memory:
        from threadpoolctl import threadpool_limits

        threadpool_limits(device.max_compute_units)
    clblast = None
    # On a CPU it is so slow that it would take most of the time.
    if options.clblast or (options.clblast is None and not backend.uses_host_memory):
        path = ctypes.util.find_library("clblast")
        clblast = (
            ctypes.CDLL(path) if path else print("CLBlast is not installed (Debian: libclblast1).")
        )
    pytorch = start_pytorch(options.pytorch, backend) if options.pytorch else None

    ratios = defaultdict(list)
    for name in names:
        print(f"\n{name}")
        for problem in GROUPS[name]:
            rates = measure(backend, problem, clblast, pytorch)
            line = f"  {problem.label:42} {(ours := rates.pop('ours')):8.1f}"
            for library, rate in rates.items():
                ratios[library].append(ours / rate)
                line += f"   {library} {rate:8.1f} {ours / rate:5.2f}×"
            print(line, flush=True)
    for library, each in ratios.items():
        print(f"Geometric mean against {library}: {statistics.geometric_mean(each):.2f}×")
    if pytorch:
        pytorch.communicate()


if __name__ == "__main__":
    main()
