"""Products and convolutions of small whole numbers, whose sums are exact in any order."""

import numpy as np

from dataflow import dtypes
from dataflow.primitives import elementwise as each
from dataflow.primitives.convolution import Conv, ConvFilterGrad, ConvInputGrad
from dataflow.primitives.matmul import MatMul
from dataflow.primitives.pooling import Pool, PoolWinner
from dataflow.primitives.window import Window
from placement.targets.pooled import PooledFilterGrad, PooledInputGrad
from placement.targets.sparsity import SparseMatMul
from tests.workers.codegen.harness import case, given, node, scalar

FLIPS = ((False, False), (False, True), (True, False), (True, True))


def small(rng, shape, dtype=np.float32):
    if dtypes.as_dtype(dtype).is_floating:
        return given(rng.integers(-3, 4, shape).astype(dtype))
    # Over the whole range, so that products wrap.
    return given(rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype))


def product(rng, rows, inner, columns, flips=(False, False), batch=(), dtype=np.float32, **more):
    a = small(rng, (*batch, *((inner, rows) if flips[0] else (rows, inner))), dtype)
    b = small(rng, (*batch, *((columns, inner) if flips[1] else (inner, columns))), dtype)
    kind = SparseMatMul if more else MatMul
    return node(kind(*flips, wide_result=a.type.dtype.is_half, **more), a, b)


def heads(rng, rows, inner, columns, flips, row_axes, dtype=np.float32):
    """Two by three products, whose rows may lie before either of the other axes."""
    pair = product(rng, rows, inner, columns, flips, (2, 3), dtype).inputs
    stored = (
        np.moveaxis(x.primitive.array, -2, axis) for x, axis in zip(pair, row_axes[:2], strict=True)
    )
    return node(
        MatMul(*flips, row_axes, wide_result=pair[0].type.dtype.is_half), *map(given, stored)
    )


def convolutions(rng, images, filters, window, dtype=np.float32):
    """A convolution and its two gradients."""
    x, w = small(rng, images, dtype), small(rng, filters, dtype)
    wide = {"wide_result": x.type.dtype.is_half}
    forward = node(Conv(window, **wide), x, w)
    grad = small(rng, forward.type.shape, dtype)
    return [
        forward,
        node(ConvInputGrad(window, images[1:3], images[3], **wide), grad, w),
        node(ConvFilterGrad(window, filters[:2], filters[2], **wide), x, grad),
    ]


def random_product(rng, largest=40):
    rows, inner, columns = (int(largest ** rng.random()) for _ in range(3))
    batch = ((), (), (2,), (2, 3))[rng.integers(4)]
    dtype = (np.float32, np.float32, np.float64, np.int32, np.uint8)[rng.integers(5)]
    return product(rng, rows, inner, columns, FLIPS[rng.integers(4)], batch, dtype)


def random_convolutions(rng, channels=(1, 2, 3, 4, 9)):
    def pair(low, high):
        return tuple(int(n) for n in rng.integers(low, high + 1, 2))

    taps, dilations = pair(1, 3), pair(1, 2)
    padding = ("SAME", "VALID", (pair(0, 4), pair(0, 4)))[rng.integers(3)]
    image = ((t - 1) * d + more for t, d, more in zip(taps, dilations, pair(1, 5), strict=True))
    sizes = [int(n) for n in rng.choice(channels, 2)]
    groups = int(rng.choice((1, 1, 2, 5)))
    images, sizes[1] = (int(rng.integers(1, 4)), *image, groups * sizes[0]), groups * sizes[1]
    dtype = np.float64 if rng.random() < 0.25 else np.float32
    window = Window(pair(1, 3), padding, dilations)
    return convolutions(rng, images, (*taps, *sizes), window, dtype)


def random_image_cases(rng):
    """Large enough for the CPU's kernels that work on rows and squares of pixels."""
    dtype = np.float64 if rng.random() < 0.25 else np.float32
    before, after = (int(rng.choice((1, 3, 4, 8, 12, 13, 21))) for _ in range(2))
    taps = (3, 3) if rng.random() < 0.5 else tuple(int(n) for n in rng.integers(1, 5, 2))
    padding = ("SAME", "VALID", tuple(map(tuple, rng.integers(4, size=(2, 2)).tolist())))
    window = Window((1, 1), padding[rng.integers(3)])
    images = (2, *(int(n) for n in rng.integers(6, 15, 2)), before)
    if rng.random() < 0.4:
        pool = ("SAME", "VALID")[rng.integers(2)]
        return pooled_convolutions(rng, images, (*taps, before, after + 7), window, pool, dtype)
    if taps != (3, 3):
        strides, dilations = (tuple(rng.integers(1, 3, 2).tolist()) for _ in range(2))
        window, images = Window(strides, window.padding, dilations), (1, 9, images[2] + 6, before)
    return alternating(rng, convolutions(rng, images, (*taps, before, after), window, dtype))


def plain(result):
    return case(result, rtol=0, atol=0)


def fused(rng, result):
    """With a bias, a second tensor, a constant, and two outputs of different types."""
    shape, dtype = result.type.shape, result.type.dtype.dtype
    biased = node(each.add, result, small(rng, shape[-1:], dtype))
    lowered = node(each.subtract, biased, scalar(1, dtype))
    scaled = node(each.multiply, lowered, small(rng, shape, dtype))
    return case(scaled, node(each.Cast(dtypes.float64), biased), rtol=0, atol=0)


def alternating(rng, results):
    """Every second one has an epilogue."""
    return [fused(rng, x) if number % 2 else plain(x) for number, x in enumerate(results)]


def pooled_convolutions(rng, images, filters, window, padding="VALID", dtype=np.float32):
    """The cases of a convolution with its bias, ReLU and max-pool, and of its two gradients."""
    x, w = small(rng, images, dtype), small(rng, filters, dtype)
    wide = {"wide_result": x.type.dtype.is_half}
    sums = node(Conv(window, **wide), x, w)
    active = node(each.relu, node(each.add, sums, small(rng, filters[3:], sums.type.dtype.dtype)))
    pool = Window((2, 2), padding), (2, 2)
    maxima, winners = node(Pool(*pool, each.maximum), active), node(PoolWinner(*pool), active)
    grad = small(rng, maxima.type.shape, dtype)
    scales = given(grad.primitive.array.astype(sums.type.dtype.dtype))
    won = given(PoolWinner(*pool).evaluate(rng.random(active.type.shape)).astype(np.uint8))
    return [
        case(node(each.multiply, maxima, scales), winners, rtol=0, atol=0),
        fused(rng, node(PooledInputGrad(window, images[1:3], **wide), grad, w, won)),
        plain(node(PooledFilterGrad(window, filters[:2], **wide), x, grad, won)),
    ]
