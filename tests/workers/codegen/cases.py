"""Hand-built kernels for every primitive but the contractions. Sizes are small and ragged.

Building takes far longer than running, so one kernel has many outputs wherever it can.
"""

import itertools

import numpy as np

from dataflow import dtypes
from dataflow.primitives import elementwise as each
from dataflow.primitives.elementwise import DECLARED, Cast, Philox, Select
from dataflow.primitives.indexing import Gather, ScatterAdd
from dataflow.primitives.movement import WHOLE, Broadcast, Concat, Pad, Reshape, Slice, Transpose
from dataflow.primitives.pooling import Pool, PoolTake, PoolWinner, Unpool
from dataflow.primitives.reduction import ArgReduce, Reduce
from dataflow.primitives.sources import Iota
from dataflow.primitives.window import Window
from tests.workers.codegen.harness import case, given, node, scalar, usable_dtypes


def random(*shape, dtype="float32", seed=0):
    rng = np.random.default_rng([seed, *shape])
    if dtypes.as_dtype(dtype).is_floating:
        return rng.standard_normal(shape).astype(dtype)
    if np.dtype(dtype).kind == "b":
        return rng.random(shape) < 0.5
    return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def awkward(dtype):
    """The values at which arithmetic goes wrong, and a few ordinary ones. Their number is odd."""
    if dtype.is_bool:
        return np.array([False, True, True, False, True])
    if dtype.is_floating:
        special = [0.0, -0.0, np.inf, -np.inf, np.nan, 1, -1, 0.5, -2.5, 3, 1e-20, 300.7, -200.2]
        with np.errstate(over="ignore"):
            return np.array([*special, 2.0**31, -(2.0**31), 2.0**63, 1e30, 0.3, -7], dtype.dtype)
    values = [0, 1, -1, 2, -2, 3, 7, -7, 33, 64, 100]
    limits = np.array([dtype.min, dtype.max], dtype.dtype)
    return np.concatenate([np.array(values).astype(dtype.dtype), limits])


def arity(function):
    return 2 if "{1}" in "".join(function.c.values()) else 1


def elementwise():
    for dtype in dtypes.ALL:
        values = awkward(dtype)
        a, b = given(np.repeat(values, len(values))), given(np.tile(values, len(values)))
        functions = [f for f in DECLARED.values() if dtypes.kind_of(dtype) in "".join(f.c)]
        outputs = [node(f, *(a, b)[: arity(f)]) for f in functions]
        outputs += [node(Cast(other), a) for other in usable_dtypes()]
        outputs.append(node(Select(), given(random(*a.type.shape, dtype="bool")), a, b))
        rtol = 8e-3 if dtype is dtypes.bfloat16 else {8: 1e-12, 2: 1e-3}.get(dtype.size, 2e-6)
        yield case(*outputs, rtol=rtol, atol=1e-37)


def broadcasting():
    x = given(random(5, 3, 19))
    others = [given(random(*shape)) for shape in [(19,), (3, 1), (5, 1, 19), (1, 1, 1), ()]]
    flags = [given(random(*shape, dtype="bool")) for shape in [(19,), (3, 1), ()]]
    yield case(
        *(node(each.subtract, x, other) for other in others),
        *(node(Select(), flag, x, scalar(-2)) for flag in flags),
        node(each.logical_and, node(each.less, x, scalar(0)), flags[1]),
        node(each.logical_or, node(each.less, x, scalar(0)), scalar(False, bool)),
        node(Broadcast((5, 3, 19)), flags[2]),
    )
    yield case(node(each.add, given(random(7, 3)), given(random(3))))
    yield case(node(each.sqrt, node(each.multiply, given(np.float32(3)), scalar(12))))
    positions = node(Iota(dtypes.int64, (3, 37), (37, 1), (1 << 40) + 1))
    key = scalar(-0x123456789ABCDEF, np.int64)
    yield case(
        node(Philox(), positions, given(np.int64((5 << 32) + 9)), key),
        node(Iota(dtypes.int8, (3, 37), (100, -7), 5)),
        node(Iota(dtypes.int64, (3, 37), (1 << 30, 0))),
    )


def movement():
    x = given(random(4, 6, 10))
    reshaped = [
        node(Reshape((24, 10)), node(Transpose(p), x)) for p in itertools.permutations(range(3))
    ]
    yield case(*reshaped[:3])
    yield case(*reshaped[3:])
    flat = node(Reshape((4, 60)), node(each.add, x, given(random(10))))
    yield case(node(each.multiply, flat, given(random(60))))
    yield case(node(Transpose((1, 0)), given(random(19, 21, dtype="bool"))))
    turned = node(Transpose((2, 1, 0)), given(random(19, 2, 37)))
    yield case(node(each.add, turned, given(random(37, 2, 19))))
    for dtype, spans in [
        ("float32", ((1, 4, 1), WHOLE, (2, 21, 1))),
        ("int16", ((None, None, -1), (5, 0, -2), (1, None, 2))),
        ("float64", ((2, 3, 1), (1, None, 3), WHOLE)),
        ("bool", (WHOLE, WHOLE, (20, 1, -1))),
    ]:
        part = node(Slice(spans), given(random(5, 7, 23, dtype=dtype)))
        small = given(random(*part.type.shape, dtype=dtype))
        yield case(part)
        padded = [node(Pad(spans, (5, 7, 23)), y) for y in (small, node(each.equal, small, part))]
        yield case(*padded)
    for axis in range(2):
        shapes = [(n, 17) if axis == 0 else (3, n) for n in (1, 9, 18)]
        pieces = [given(random(*shape)) for shape in shapes]
        yield case(node(Concat(axis), *pieces, pieces[1]))
        yield case(node(each.negative, node(Concat(axis), node(each.exp, pieces[0]), *pieces[1:])))
    yield case(node(Concat(1), *(given(random(2, 1 + n % 3, seed=n)) for n in range(200))))


def reductions():
    for shape, axes in [
        ((37,), (0,)),
        ((5, 10), (1,)),
        ((3, 700), (1,)),
        ((130, 3), (0,)),
        ((9, 150), (0,)),
        ((4, 7, 19), (1,)),
        ((4, 7, 19), (0, 2)),
        ((3, 4, 5, 6), (0, 2)),
        ((9001,), (0,)),
        ((2500, 5), (0,)),
    ]:
        yield case(node(Reduce(each.add, axes), given(random(*shape))), atol=1e-4)
    holed = random(21, 19)
    holed[3, 5], holed[20, 18], holed[7, 0], holed[9] = np.nan, np.inf, -np.inf, -np.inf
    mostly = random(21, 19) > -1.5
    for axis, (combine, array) in enumerate(
        [
            (each.add, holed),
            (each.add, holed),
            (each.maximum, holed),
            (each.minimum, holed),
            (each.multiply, random(21, 19, dtype="float64")),
            (each.maximum, np.full((21, 19), -2, np.float32)),
            (each.add, random(21, 19, dtype="int8")),
            (each.multiply, random(21, 19, dtype="uint16") | 1),
            (each.minimum, random(21, 19, dtype="uint64")),
            (each.maximum, random(21, 19, dtype="int64")),
            (each.logical_and, mostly),
            (each.logical_and, mostly),
            (each.logical_or, ~mostly),
            (each.logical_or, ~mostly),
        ]
    ):
        yield case(node(Reduce(combine, (axis % 2,)), given(array)), atol=1e-5)
    x = given(random(6, 21))
    for axis in range(2):
        shifted = node(each.subtract, x, given(random(6, 1)))
        total = node(Reduce(each.add, (axis,)), node(each.exp, shifted))
        scale = given(random(*total.type.shape))
        yield case(total, node(each.multiply, node(each.log, total), scale), atol=1e-5)
    ties = np.round(holed)
    for largest, axis, array in [
        (True, 1, ties),
        (False, 0, ties),
        (True, 0, random(1500, dtype="uint8")),
        (False, 0, random(3001, 3, dtype="int8")),
        (True, 1, np.round(random(2, 9001))),
        (False, 1, np.full((2, 9, 11), np.iinfo(np.int32).max, np.int32)),
        (True, 1, random(4, 1)),
    ]:
        found = node(ArgReduce(largest, axis), given(array))
        yield case(found, node(each.equal, found, scalar(3, np.int64)))


def several_reductions():
    """Row by row, and side by side."""

    def total(x, *axes):
        return node(Reduce(each.add, axes), x)

    # Rows that are ragged, shorter than a vector, summed in blocks, and too long to keep.
    for shape in [(5, 19), (70, 3), (2, 600), (1, 4100)]:
        x = given(random(*shape))
        weights = node(each.exp, node(each.subtract, x, node(Reduce(each.maximum, (1,)), x)))
        scale = total(weights, 1)
        yield case(node(each.divide, weights, scale), node(each.log, scale), weights, atol=1e-5)
    x, gains = given(random(3, 5, 9)), given(random(5, 1))
    centred = node(each.subtract, x, total(node(each.multiply, x, gains), 1, 2))
    positive = node(Reduce(each.logical_or, (1, 2)), node(each.less, scalar(2), x))
    spread = total(node(each.multiply, centred, centred), 1, 2)
    yield case(node(Select(), positive, node(each.divide, centred, spread), gains), positive)
    for shape, axes in [((9, 70), (0,)), ((3000, 5), (0,)), ((4, 7, 19), (0, 2)), ((9001,), (0,))]:
        x = given(random(*shape))
        first, second = total(x, *axes), total(node(each.multiply, x, x), *axes)
        largest = node(Reduce(each.maximum, axes), x)
        yield case(first, node(each.subtract, second, first), largest, atol=1e-4)


def indexing():
    wild = np.array([[0, 6, 2], [2, -1, 7], [2, 1 << 40, -(1 << 62)]])
    for axis, shape, dtype, indices in [
        (0, (7, 19), "float32", wild),
        (1, (3, 7), "int64", wild.astype(np.uint8)),
        (1, (2, 7, 9), "float64", wild.ravel().astype(np.int32)),
        (0, (7,), "int8", np.int64(4)),
    ]:
        gathered = node(Gather(axis), given(random(*shape, dtype=dtype)), given(indices))
        # Whole numbers add up exactly in any precision.
        values = random(*gathered.type.shape, dtype=dtype)
        updates = given(np.rint(values * 64) if values.dtype.kind == "f" else values)
        yield case(node(each.add, gathered, updates))
        yield case(node(ScatterAdd(axis, 7), updates, given(indices)), rtol=0, atol=0)
    many = given(np.rint(random(1100, 9) * 64)), given(np.arange(1100) % 4)
    yield case(node(ScatterAdd(0, 3), *many), rtol=0, atol=0)
    rows = node(Gather(0), given(random(7, 19)), given(wild))
    yield case(node(Reduce(each.add, (1,)), rows))
    picked = node(Gather(0), given(random(7)), given(np.arange(30) % 7))
    yield case(node(Reduce(each.add, (0,)), picked), atol=1e-5)


def pooling():
    for window, taps, shape in [
        (Window((2, 2)), (2, 2), (2, 7, 6, 19)),
        (Window((2, 1), "SAME"), (3, 2), (2, 6, 5, 8)),
        (Window((3, 2), ((1, 2), (2, 0)), (2, 3)), (2, 3), (1, 7, 9, 3)),
        (Window((3, 3)), (2, 1), (2, 8, 25, 1)),
        (Window(), (17, 17), (1, 18, 17, 2)),
    ]:
        array = np.round(random(*shape) * 2)
        array[0, 1, 1, 0], array[0, -2:, -2:] = np.nan, -np.inf
        images = given(array)
        winner = node(PoolWinner(window, taps), images)
        winners = given(winner.primitive.evaluate(array).astype(winner.type.dtype.dtype))
        pools = [node(Pool(window, taps, combine), images) for combine in (each.add, each.maximum)]
        yield case(*pools, winner, node(PoolTake(window, taps), images, winners))
        pooled, unpool = given(random(*winner.type.shape)), Unpool(window, taps, shape[1:3])
        positive = node(each.less, scalar(0), images)
        masked = node(Select(), positive, node(unpool, pooled, winners), scalar(0))
        yield case(node(unpool, pooled), masked)


FAMILIES = (elementwise, broadcasting, movement, reductions, several_reductions, indexing, pooling)


def everything():
    return [one for family in FAMILIES for one in family()]
