"""Fused kernels on one OpenCL device, beside NumPy and beside a plain copy of as many bytes.

POCL_DEVICES=basic python benchmarks/fused_kernels.py [name ...]
"""

import sys
import time

import numpy as np
import pyopencl as cl

import dataflow as df
from dataflow.core.device_names import DeviceName
from dataflow.core.shapes import TensorType
from dataflow.lowering.request import Request
from placement.fusion.fuse import fuse
from placement.fusion.kernel import Kernel
from placement.targets.scratch import scratch_bytes
from placement.topology import Device
from workers.backends.base import Call
from workers.backends.numpy import NumpyBackend
from workers.backends.opencl import OpenCLBackend

DEVICE = Device(DeviceName(0, "CPU", 0))
MATRIX, IMAGES = (256, 1000), (64, 28, 28, 32)


def pooling_and_its_gradient(x):
    pooled = df.nn.max_pool(x, 2, 2, "VALID")
    return df.gradients(pooled * pooled, x)


def adam(g):
    return df.train.AdamOptimizer().apply_gradients([(g, df.Variable(df.ones(MATRIX)))])


WORK = {
    "bias_relu": (MATRIX, lambda x: df.nn.relu(x + df.Variable(df.ones(MATRIX[1:])))),
    "exp": (MATRIX, df.exp),
    "log": (MATRIX, df.log),
    "tanh": (MATRIX, df.tanh),
    "sigmoid": (MATRIX, df.sigmoid),
    "dropout": (MATRIX, lambda x: df.nn.dropout(x, rate=0.5)),
    "adam": (MATRIX, adam),
    "softmax": (MATRIX, df.nn.softmax),
    "row_sums": (MATRIX, lambda x: df.reduce_sum(x, 1)),
    "column_sums": (MATRIX, lambda x: df.reduce_sum(x, 0)),
    "argmax": (MATRIX, lambda x: df.argmax(x, 1)),
    "transpose": (MATRIX, df.transpose),
    "pad": (MATRIX, lambda x: df.pad(x, [[1, 1], [1, 1]])),
    "channel_sums": (IMAGES, lambda x: df.reduce_sum(x, [0, 1, 2])),
    "max_pool": (IMAGES, pooling_and_its_gradient),
}


def kernels_of(shape, build):
    with df.Graph().as_default() as graph:
        x = df.placeholder(df.float32, shape)
        request = Request(graph, build(x), {x: np.zeros(shape)})
    placed = request.lower().on_devices(lambda node: 0)
    return [group.kernel() for group in fuse(placed)]


def seconds(backend, kernel):
    def filled(type):
        memory = backend.allocate(type.nbytes)
        values = np.random.default_rng(0).uniform(0.1, 3, type.shape)
        backend.write(memory, np.asarray(values, type.dtype.dtype))
        return memory

    outputs = tuple(filled(kernel.type_of(value)) for value in kernel.outputs)
    scratch = backend.allocate(scratch_bytes(kernel))
    (launch,) = backend.prepare([Call(kernel, tuple(map(filled, kernel.inputs)), outputs, scratch)])
    times = []
    for _ in range(10):
        start = time.perf_counter()
        launch()
        backend.finish()
        times.append(time.perf_counter() - start)
    return min(times)


def copy_like(kernel):
    nbytes = sum(type.nbytes for type in (*kernel.inputs, *map(kernel.type_of, kernel.outputs)))
    return Kernel.copying(TensorType(df.float32, (max(nbytes // 8, 2),)))


def main():
    backend = OpenCLBackend(cl.choose_devices(interactive=False)[0])
    print(f"{backend.device.name}: {backend.target}")
    print(f"{'':14}{'kernels':>8}{'µs':>9}{'× copy':>9}{'× NumPy':>9}   (times: lower is better)")
    for name in sys.argv[1:] or WORK:
        kernels = kernels_of(*WORK[name])
        ours = sum(seconds(backend, kernel) for kernel in kernels)
        copy = sum(seconds(backend, copy_like(kernel)) for kernel in kernels)
        numpy = sum(seconds(NumpyBackend(), kernel) for kernel in kernels)
        print(f"{name:14}{len(kernels):8}{ours * 1e6:9.0f}{ours / copy:9.2f}{ours / numpy:9.2f}")


if __name__ == "__main__":
    main()
