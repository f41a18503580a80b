"""Float32 matrix products on one OpenCL device, beside OpenBLAS on as many cores.

POCL_DEVICES=basic taskset -c 1 python benchmarks/matmul.py [group ...]
"""

import statistics
import sys
from functools import partial
from itertools import pairwise

import numpy as np
from contractions import checked, compare, open_backend, random

from dataflow.primitives.matmul import MatMul


def dense(batch, *widths):
    """The products of a training step through layers of these widths."""
    for number, (before, after) in enumerate(pairwise(widths)):
        yield batch, before, after, "NN"
        yield before, batch, after, "TN"
        if number:
            yield batch, after, before, "NT"


# Rows, inner size, columns, and which operands are transposed.
GROUPS = {
    "square": [(n, n, n, "NN") for n in (128, 256, 512, 1024, 2048)],
    "skinny": [(128, 2048, 2048, "NN"), (2048, 128, 2048, "NN"), (2048, 2048, 128, "NN")],
    "transposed": [(n, n, n, flips) for n in (256, 1024) for flips in ("NT", "TN", "TT")],
    "ragged": [(131, 257, 199, "NN"), (1001, 999, 1003, "NT"), (777, 301, 1111, "TN")],
    "vector": [(1, 1024, 1024, "NN"), (1024, 1024, 1, "NN")],
    "mlp": list(dense(50, 784, 200, 100, 60, 30, 10)),
    "wide": list(dense(256, 784, 1024, 1024, 10)),
    "cnn": [*dense(64, 3136, 128, 10), (64, 128, 3136, "NT")],
}


def measure(backend, rows, inner, columns, flips):
    flip_a, flip_b = (flip == "T" for flip in flips)
    a = random(inner, rows) if flip_a else random(rows, inner)
    b = random(columns, inner) if flip_b else random(inner, columns)
    ours, flops = checked(backend, MatMul(flip_a, flip_b), a, b)
    out = np.empty((rows, columns), np.float32)
    theirs = partial(np.matmul, a.T if flip_a else a, b.T if flip_b else b, out=out)
    our_time, their_time, ratio = compare(backend, ours, theirs)
    rates = (f"{flops / seconds / 1e9:9.1f}" for seconds in (our_time, their_time))
    print(f"{rows:5} x{inner:5} x{columns:5} {flips}", *rates, f"{ratio:6.2f}", flush=True)
    return ratio


def main():
    backend, everything = open_backend(), []
    for name in sys.argv[1:] or GROUPS:
        print(f"\n{name + ', GFLOP/s':22}      ours  OpenBLAS  ratio")
        ratios = [measure(backend, *shape) for shape in GROUPS[name]]
        print(f"{'geometric mean':42} {statistics.geometric_mean(ratios):6.2f}")
        everything += ratios
    print(f"\n{'geometric mean of all':42} {statistics.geometric_mean(everything):6.2f}")


if __name__ == "__main__":
    main()
