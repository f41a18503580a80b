"""What the generated kernels promise, beyond agreeing with NumPy on small inputs."""

import os
from dataclasses import replace

import numpy as np
import pytest

import dataflow as df
from dataflow.lowering.request import Request
from dataflow.primitives import elementwise as each
from dataflow.primitives.indexing import ScatterAdd
from dataflow.primitives.movement import Concat
from dataflow.primitives.reduction import Reduce
from placement.fusion.fuse import fuse
from placement.fusion.kernel import CONTRACTIONS
from tests.workers.codegen import cases
from tests.workers.codegen.cases import random
from tests.workers.codegen.graphs import check_fused, random_graph
from tests.workers.codegen.harness import (
    SCHEDULES,
    backend,
    case,
    check,
    cpu_device,
    given,
    node,
    run,
)
from workers.backends.opencl import OpenCLBackend
from workers.codegen.generate import generate
from workers.codegen.source import Target, define

both_schedules = pytest.mark.parametrize("schedule", SCHEDULES)


@both_schedules
def test_fused_random_graphs_agree_with_the_oracle(schedule):
    check_fused(backend(schedule), [random_graph(seed) for seed in range(6)])


@both_schedules
@pytest.mark.parametrize("units", [1, 8])
def test_long_sums_stay_accurate(schedule, units):
    tenths = given(np.full((1_000_000, 3), 0.1, np.float32))
    sums = [case(node(Reduce(each.add, axes), tenths)) for axes in [(0,), (0, 1)]]
    (columns,), (total,) = run(backend(schedule, compute_units=units), sums)
    np.testing.assert_allclose(columns / 1e6, 0.1, rtol=2e-6)
    np.testing.assert_allclose(total / 3e6, 0.1, rtol=2e-6)


def test_large_work_is_shared_among_a_cpus_cores():
    wide, x = given(random(2, 150_001)), given(random(7001, 41))
    # Whole numbers add up exactly in any precision.
    whole = given(np.rint(random(7001, 41) * 64))
    large = [
        case(node(each.negative, wide)),
        case(node(each.add, wide, given(random(2, 1)))),
        case(node(each.add, x, given(random(41)))),
        case(node(Concat(1), wide, wide)),
        case(node(ScatterAdd(0, 50), whole, given(np.arange(7001) % 53)), rtol=0, atol=0),
        *(case(node(Reduce(each.add, (a,)), y), atol=2e-3) for y in (wide, x) for a in (0, 1)),
    ]
    four = backend("cpu", compute_units=4)
    for one in large:
        assert max(np.prod(stage.global_size) for stage in generate(one.kernel, four.target)) >= 4
    check(four, large)


@pytest.mark.parametrize("width", [1, 16])
def test_other_vector_widths(width):
    some = [*cases.broadcasting(), *list(cases.reductions())[1:8:2], next(cases.pooling())]
    check(backend("cpu", vector_width=width), some)


def test_a_gpus_limits_are_kept():
    small = backend("gpu", max_work_group_size=48, local_memory=2048)
    some = list(cases.reductions())[2:5]
    assert {stage.local_size for one in some for stage in generate(one.kernel, small.target)} == {
        (32, 1)
    }
    check(small, some)


@both_schedules
def test_an_update_rounds_exactly_as_numpy_does(schedule):
    w, m, v = (given(random(1001, seed=seed)) for seed in range(3))
    scale = node(each.sqrt, node(each.add, node(each.multiply, v, v), node(each.multiply, m, m)))
    check(
        backend(schedule),
        [case(node(each.subtract, w, node(each.divide, m, scale)), rtol=0, atol=0)],
    )


@both_schedules
def test_a_new_batch_size_needs_no_new_function(schedule):
    x, labels = df.placeholder(df.float32, [None, 6, 6, 1]), df.placeholder(df.int64, [None])
    features = df.nn.conv2d(x, df.Variable(df.ones([3, 3, 1, 10])), [1, 1, 1, 1], "SAME")
    pooled = df.nn.max_pool(df.nn.relu(features + df.Variable(df.ones([10]))), 2, 2, "VALID")
    flat = df.nn.dropout(df.reshape(pooled, [-1, 90]), rate=0.5)
    logits = df.matmul(flat, df.Variable(df.ones([90, 7]))) + df.Variable(df.ones([7]))
    loss = df.reduce_mean(
        df.nn.sparse_softmax_cross_entropy_with_logits(labels=labels, logits=logits)
    )
    fetches = [loss, df.argmax(logits, 1), df.train.AdamOptimizer().minimize(loss)]

    def functions(batch):
        feeds = {x: np.zeros((batch, 6, 6, 1)), labels: np.zeros(batch, int)}
        computation = Request(x.graph, fetches, feeds).lower().on_devices(lambda node: 0)
        kernels = [group.kernel() for group in fuse(computation)]
        ours = [kernel for kernel in kernels if not kernel.find(*CONTRACTIONS)]
        return {define(k, stage).name for k in ours for stage in generate(k, Target(schedule))}

    assert functions(64) == functions(50)
    assert (functions(13) | functions(2)) - functions(64) == set()


def test_the_cpu_schedule_has_vectors_and_no_barriers_and_the_gpu_schedule_the_reverse():
    kernel = case(node(Reduce(each.add, (1,)), given(random(5, 100)))).kernel
    target = Target("cpu", vector_width=4)
    ((cpu,), (gpu,)) = generate(kernel, target), generate(kernel, replace(target, schedule="gpu"))
    assert "vload4" in cpu.body and "barrier" not in cpu.body
    assert "vload" not in gpu.body and "barrier" in gpu.body


@pytest.mark.long
def test_intels_driver_keeps_a_value_across_barriers():
    intel = OpenCLBackend(cpu_device("intel"), schedule="gpu")
    if intel.target.driver != "intel":
        (pytest.fail if os.environ.get("CI") else pytest.skip)("It needs the `cpu` extra.")

    def reduced(y, combine=each.add):
        return node(Reduce(combine, (1,)), y)

    x = given(np.random.default_rng(0).random((1, 17)) / 9)
    y = node(each.add, x, node(each.tanh, node(each.negative, reduced(x))))
    top = reduced(y, each.maximum)
    total = reduced(node(each.exp, node(each.subtract, y, top)))
    last = node(each.tanh, node(each.add, node(each.log, total), top))
    check(intel, [case(last, node(each.tanh, y), reduced(node(each.sin, y)))])
