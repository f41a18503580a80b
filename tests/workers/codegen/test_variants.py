import numpy as np
import pytest

import dataflow as df
from benchmarks.compilation import model
from dataflow.lowering.request import Request
from dataflow.primitives import elementwise as each
from dataflow.primitives.movement import WHOLE, Slice
from placement.fusion.fuse import fuse
from placement.fusion.kernel import CONTRACTIONS
from tests.workers.codegen import cases
from tests.workers.codegen.harness import SCHEDULES, backend, case, given, node, run
from workers.backends.opencl import OpenCLBackend
from workers.codegen import variants
from workers.codegen.generate import generate
from workers.codegen.source import Target

both_schedules = pytest.mark.parametrize("schedule", SCHEDULES)


def names(stages):
    return {definition.name for each in stages for _, definition in each}


@both_schedules
def test_new_lengths_soon_need_no_new_function(schedule):
    tokens, labels, step, following = model()
    chooser, built = variants.Variants(Target(schedule), generate), set()

    def new_functions(fetch, batch, length):
        feeds = dict.fromkeys((tokens, labels), np.zeros((batch, length), np.int32))
        placed = Request(df.get_default_graph(), fetch, feeds).lower().on_devices(lambda node: 0)
        kernels = [group.kernel() for group in fuse(placed)]
        if schedule == "gpu":  # A product's tile follows its sizes, in a few classes.
            kernels = [kernel for kernel in kernels if not kernel.find(*CONTRACTIONS)]
        fresh = names(chooser.for_plan(kernels)) - built
        built.update(fresh)
        return len(fresh)

    for fetch, batch in ((step, 4), (following, 1)):
        assert all(new_functions(fetch, batch, length) for length in (17, 18, 19, 20))
        assert sum(new_functions(fetch, batch, length) for length in (21, 40, 64, 77, 200)) == 0


def test_sizes_stay_in_the_source_until_they_have_varied(monkeypatch):
    def takes_sizes(chooser, width):
        x, y = given(np.ones((3, width), "f")), given(np.ones(width, "f"))
        (((stage, _),),) = chooser.for_plan([case(node(each.add, x, y)).kernel])
        return any(argument.name == "size0" for argument in stage.arguments)

    chooser = variants.Variants(Target("cpu"), generate)
    found = [takes_sizes(chooser, width) for width in (9, 9, 10, 11, 12, 9)]
    assert found == [False, False, False, False, True, False]
    monkeypatch.setenv("DATAFLOW_DISABLE", "generic_sizes")
    assert not takes_sizes(chooser, 13)


def test_the_slices_of_an_unrolled_loop_share_a_function():
    x = given(np.ones((4, 50, 8), "f"))
    steps = [case(node(Slice((WHOLE, (t, t + 1, 1), WHOLE)), x)).kernel for t in range(1, 50)]
    assert len(names(variants.Variants(Target("cpu"), generate).for_plan(steps))) == 1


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
    fixed = run(OpenCLBackend(shared.device, target=shared.target), some)
    monkeypatch.setattr(variants, "_PLANS_WITH_FIXED_SIZES", 0)
    varying = run(OpenCLBackend(shared.device, target=shared.target), some)
    np.testing.assert_equal(varying, fixed)
