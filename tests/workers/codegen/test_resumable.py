"""Parts of an update in place, with their logs. The oracle is the whole update, in NumPy."""

import numpy as np
import pytest

from dataflow.primitives.elementwise import Cast, add, multiply
from dataflow.primitives.movement import Transpose
from placement.schedule.program import Division
from tests.workers.codegen.harness import backend, case, given, node, run, scalar
from workers.backends.base import Call
from workers.backends.numpy import NumpyBackend
from workers.codegen.cpu.resumable import log_bytes, resumable

DIVISION = Division(parts=3, items=2)


def updating(shape, gradient, dtype):
    """Its first two inputs are also its outputs."""
    rng = np.random.default_rng(0)
    speed, weights = (given(rng.uniform(1, 2, shape).astype(x)) for x in (np.float32, dtype))
    slower = node(multiply, speed, scalar(3))
    wide = node(Cast(speed.type.dtype), weights)
    change = gradient(lambda *sizes: given(rng.uniform(1, 2, sizes).astype(np.float32)))
    faster = node(add, node(add, slower, wide), change)
    return case(faster, node(Cast(weights.type.dtype), node(add, wide, faster)))


@pytest.mark.parametrize(
    ("shape", "gradient", "dtype"),
    [
        ((70001,), lambda random: random(70001), np.float32),
        ((1201, 59), lambda random: random(59), np.float16),
        ((301, 243), lambda random: node(Transpose((1, 0)), random(243, 301)), np.float32),
    ],
)
def test_each_part_does_its_share_once_however_often_it_is_launched(shape, gradient, dtype):
    each, device = updating(shape, gradient, dtype), backend("cpu")
    (expected,), old = run(NumpyBackend(), [each]), each.arrays[:2]
    logs = np.zeros(DIVISION.parts * DIVISION.items * log_bytes(each.kernel), np.uint8)
    arrays = (*each.arrays, np.int32(0), logs)
    *inputs, scratch = memories = [device.allocate(x.nbytes) for x in arrays]
    for memory, array in zip(memories, arrays, strict=True):
        device.write(memory, np.asarray(array))
    call = Call(resumable(each.kernel, DIVISION), tuple(inputs), tuple(inputs[:2]), scratch)
    (launch,) = device.prepare([call])

    def after(part):
        device.write(inputs[-1], np.array(part, np.int32))
        launch()
        values = [np.empty_like(x) for x in old]
        for memory, value in zip(inputs, values, strict=False):
            device.read(memory, value)
        return values

    for done, part in enumerate((2, 0, 1), 1):
        first, again = after(part), after(part)
        np.testing.assert_equal(again, first)
        assert np.mean(first[0] != old[0]) == pytest.approx(done / 3, abs=0.1)
    np.testing.assert_equal(first, expected)

    # As if each work-item had died after counting its last vector, and before storing it.
    for memory, array in zip(inputs, old, strict=False):
        device.write(memory, array)
    redone = after(1)
    changed = redone[0] != old[0]
    assert DIVISION.items <= changed.sum() <= DIVISION.items * device.target.vector_width
    np.testing.assert_equal([x[changed] for x in redone], [x[changed] for x in expected])
