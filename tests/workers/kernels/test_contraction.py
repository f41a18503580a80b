"""Products and convolutions against NumPy, under both schedules."""

import numpy as np
import pytest

from dataflow.primitives import elementwise as each
from dataflow.primitives.convolution import Conv, ConvFilterGrad, ConvInputGrad
from dataflow.primitives.matmul import MatMul
from dataflow.primitives.window import Window
from tests.workers.kernels.harness import backend, case, check, given, node, scalar


def small(rng, shape, dtype=np.float32):
    """Small whole numbers, whose sums are exact in any order."""
    return given(rng.integers(-3, 4, shape).astype(dtype))


def product(rng, rows, inner, columns, flip_a=False, flip_b=False, batch=(), dtype=np.float32):
    a = small(rng, (*batch, *((inner, rows) if flip_a else (rows, inner))), dtype)
    b = small(rng, (*batch, *((columns, inner) if flip_b else (inner, columns))), dtype)
    return node(MatMul(flip_a, flip_b), a, b)


def convolutions(rng, images, filters, window, dtype=np.float32):
    """A convolution and its two gradients."""
    x, w = small(rng, images, dtype), small(rng, filters, dtype)
    forward = node(Conv(window), x, w)
    grad = small(rng, forward.type.shape, dtype)
    return [
        forward,
        node(ConvInputGrad(window, images[1:3]), grad, w),
        node(ConvFilterGrad(window, filters[:2]), x, grad),
    ]


@pytest.mark.parametrize("schedule", ["cpu", "gpu"])
def test_first(schedule):
    rng = np.random.default_rng(0)
    nodes = [product(rng, 37, 600, 45, a, b, (2,)) for a in (False, True) for b in (False, True)]
    nodes += [product(rng, 7, 6000, 8), product(rng, 20, 30, 40, dtype=np.int8)]
    nodes += convolutions(rng, (3, 9, 8, 3), (3, 3, 3, 20), Window((1, 1), "SAME"))
    nodes += convolutions(
        rng, (3, 11, 12, 8), (3, 2, 8, 5), Window((2, 3), ((1, 4), (3, 0)), (1, 2))
    )
    check(backend(schedule), [case(x, rtol=0, atol=0) for x in nodes])
