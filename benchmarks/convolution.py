"""Float32 SAME convolutions and their gradients on one OpenCL device.

POCL_DEVICES=basic taskset -c 1 python benchmarks/convolution.py [layer ...]

The ratio is to OpenBLAS's rate on a square product, which stands for the cores' peak. Operations
are counted in the usual way, with the taps that meet padding. The CPU schedule skips those, so a
ratio can pass 1.
"""

import sys
from functools import partial

import numpy as np
from contractions import checked, compare, open_backend, random

from dataflow.primitives.convolution import Conv, ConvFilterGrad, ConvInputGrad
from dataflow.primitives.window import Window

# Images, their side, channels in and out, the filters' side, and the stride.
LAYERS = {
    "cnn_first": (64, 28, 1, 32, 3, 1),
    "cnn_second": (64, 14, 32, 64, 3, 1),
    "odd": (61, 13, 29, 50, 3, 1),
    "stem": (4, 112, 3, 64, 7, 2),
    "narrow": (16, 32, 16, 16, 3, 1),
    "strided": (16, 32, 32, 64, 3, 2),
    "pointwise": (16, 16, 128, 128, 1, 1),
    "deep": (8, 14, 256, 256, 3, 1),
    "one_image": (1, 56, 64, 64, 3, 1),
}
PEAK_SIZE = 768


def passes(count, side, before, after, taps, stride):
    window, result = Window((stride, stride), "SAME"), -(-side // stride)
    images, filters = random(count, side, side, before), random(taps, taps, before, after)
    grad = random(count, result, result, after)
    yield Conv(window), images, filters
    yield ConvInputGrad(window, (side, side)), grad, filters
    yield ConvFilterGrad(window, (taps, taps)), images, grad


def main():
    backend, square = open_backend(), random(PEAK_SIZE, PEAK_SIZE)
    peak = partial(np.matmul, square, square.copy(), out=np.empty_like(square))
    print(f"{'':28}      ms  GFLOP/s  ratio")
    for name in sys.argv[1:] or LAYERS:
        for primitive, a, b in passes(*LAYERS[name]):
            ours, flops = checked(backend, primitive, a, b)
            seconds, _, ratio = compare(backend, ours, peak)
            ratio *= flops / (2 * PEAK_SIZE**3)
            label = f"{name:12} {type(primitive).__name__:15}"
            print(f"{label} {seconds * 1e3:7.2f} {flops / seconds / 1e9:8.1f} {ratio:6.2f}")


if __name__ == "__main__":
    main()
