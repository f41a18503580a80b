import numpy as np
import pytest

from dataflow.primitives import elementwise as each
from dataflow.primitives.movement import WHOLE, Slice
from tests.workers.codegen import cases
from tests.workers.codegen.harness import SCHEDULES, backend, case, given, node, run
from workers.backends.opencl import OpenCLBackend
from workers.codegen.functions import Functions
from workers.codegen.generate import generate
from workers.codegen.source import Target

both_schedules = pytest.mark.parametrize("schedule", SCHEDULES)


def names(stages):
    return {definition.name for each in stages for _, definition in each}


def test_only_small_kernels_of_one_plan_take_their_sizes_as_arguments(monkeypatch):
    def sum_of(width):
        x, y = given(np.ones((3, width), "f")), given(np.ones(width, "f"))
        return case(node(each.add, x, y)).kernel

    def count(*widths):
        return len(names(Functions(Target("cpu"), generate).for_plan(list(map(sum_of, widths)))))

    assert (count(9, 10, 11), count(9000, 9008, 9016)) == (1, 3)
    monkeypatch.setenv("DATAFLOW_DISABLE", "generic_sizes")
    assert count(9, 10, 11) == 3


def test_the_slices_of_an_unrolled_loop_share_a_function():
    x = given(np.ones((4, 50, 8), "f"))
    steps = [case(node(Slice((WHOLE, (t, t + 1, 1), WHOLE)), x)).kernel for t in range(1, 50)]
    assert len(names(Functions(Target("cpu"), generate).for_plan(steps))) == 1


@both_schedules
def test_sizes_as_arguments_give_the_same_bits(schedule, monkeypatch):
    some = [
        next(cases.broadcasting()),
        *list(cases.movement())[::5],
        *list(cases.reductions())[1:7:2],
        *list(cases.several_reductions())[::4],
        next(cases.indexing()),
    ]
    shared = backend(schedule)
    monkeypatch.setenv("DATAFLOW_DISABLE", "generic_sizes")
    fixed = run(OpenCLBackend(shared.device, target=shared.target), some)
    written = Functions._written
    monkeypatch.setattr(Functions, "_written", lambda self, kernel, _: written(self, kernel, True))
    varying = run(OpenCLBackend(shared.device, target=shared.target), some)
    np.testing.assert_equal(varying, fixed)
