"""Before its commit, a GPU's casts of weights share launches, and so do the ends of its sums."""

import json

import numpy as np
import pytest

import dataflow as df
from dataflow.primitives.elementwise import Cast, add
from dataflow.primitives.reduction import Reduce
from placement.pipeline import make_plan
from placement.schedule.program import Launch
from tests.placement.schedule.test_batches import joined
from tests.workers.codegen.harness import backend, case, check, given, node, oclgrind_report

NUMPY = df.LogicalDevice("CPU", driver="numpy")
RANDOM = np.random.default_rng(0)


def second_stages():
    shapes = [(16, 1, 1028)] * 3 + [(3, 1, 7)] * 2
    parts = (given(RANDOM.normal(size=shape).astype("f")) for shape in shapes)
    return joined([case(node(Reduce(add, (0,)), x)) for x in parts])


def test_each_member_adds_its_own_parts():
    assert [x.kernel.members for x in second_stages()] == [3, 2]
    check(backend("gpu"), second_stages())
    assert oclgrind_report(__name__, "second_stages") == ""


@pytest.fixture
def run_as_gpu(local_session, monkeypatch):
    """Gives the launches of a GPU's plan, and its values after two steps. NumPy runs them."""
    monkeypatch.setenv("DATAFLOW_SCHEDULE", "gpu")

    def run(fetches, feeds, disabled="", device=NUMPY, **options):
        monkeypatch.setenv("DATAFLOW_DISABLE", disabled)
        session = local_session(devices=[device], **options)
        values = [session.run(fetches, feeds) for _ in range(2)][-1]
        (program,) = session.plan(fetches, feeds)._schedule.programs
        kernels = [x.kernel for x in program.steps if isinstance(x, Launch)]
        return kernels, [values[0], *session.run(df.trainable_variables())]

    return run


def assert_close(found, expected, tolerance=1e-5):
    for got, wanted in zip(found, expected, strict=True):
        np.testing.assert_allclose(got, wanted, tolerance, tolerance)


def normalised_layers(rows, layers=3):
    df.set_random_seed(0)
    x = fed = df.placeholder(df.float32, [4, rows, 8])
    for _ in range(layers):
        x += df.layers.Dense(8)(df.layers.LayerNormalization()(x))
    loss = df.reduce_mean(df.tanh(x) * x)
    step = df.train.GradientDescentOptimizer(0.5).minimize(loss)
    return [loss, step], {fed: RANDOM.normal(size=(4, rows, 8)).astype("f")}


@pytest.mark.parametrize("rows", [256, 393])
def test_the_parts_of_all_the_column_sums_are_added_in_one_launch(run_as_gpu, rows):
    run = normalised_layers(rows)
    (kernels, found), (_, expected) = run_as_gpu(*run), run_as_gpu(*run, "horizontal_fusion")
    sums = [x for x in kernels if x.find(Reduce) and x.type_of(x.outputs[0]).shape[-1] == 8]
    assert [x.members for x in sums if x.members > 1] == [9]
    # A normalisation's two sums and the bias's below it share their first launch.
    assert max(len(x.outputs) for x in sums if x.members == 1) == 3
    assert_close(found, expected)


def test_a_stored_plan_keeps_its_batches_and_lists_all_their_ops(
    run_as_gpu, stored_results, local_session, monkeypatch
):
    run = normalised_layers(256)
    kernels, expected = run_as_gpu(*run)

    def unless_a_step(computation, *others):
        assert not computation.feed_types
        return make_plan(computation, *others)

    monkeypatch.setattr("workers.planning.stored_plans.make_plan", unless_a_step)
    again, found = run_as_gpu(*run)
    assert again == kernels and sum(x.members > 1 for x in again) > 1
    assert_close(found, expected, 0)
    described = json.loads(local_session(devices=[NUMPY]).plan(*run).to_json())
    listed = {op for step in described["programs"][0]["steps"] for op in step["ops"]}
    assert all(any(x.op.name in op for op in listed) for x in df.trainable_variables())


@pytest.mark.long
def test_the_generated_kernels_give_the_same_sums(run_as_gpu):
    run = normalised_layers(393, layers=2)
    assert_close(run_as_gpu(*run, device="CPU:0")[1], run_as_gpu(*run, "horizontal_fusion")[1])


def test_sums_are_whole_when_a_loop_or_its_next_iteration_reads_them(run_as_gpu):
    x, rows = df.placeholder(df.float32, [1024, 4]), RANDOM.normal(size=(1024, 4))

    def sums(shift):
        return [df.reduce_sum(f(x + shift), 0, keepdims=True) for f in (df.tanh, df.sin)]

    def body(n, a, b):
        return n + 1, df.reduce_sum(df.tanh(x + b / 999), 0, keepdims=True), sums(a / 999)[1]

    count = df.placeholder(df.int32, [])
    run = [df.concat(df.while_loop(lambda n, *_: n < count, body, [0, *sums(0.0)])[1:], 0)]
    a = b = 0
    for _ in range(4):
        a, b = np.tanh(rows + b / 999).sum(0), np.sin(rows + a / 999).sum(0)
    assert_close(run_as_gpu(run, {x: rows, count: 3})[1], [[a, b]], 1e-4)


def test_trained_weights_are_cast_in_one_launch_and_frozen_ones_apart(run_as_gpu):
    x = fed = df.placeholder(df.float32, [4, 8])
    for number, width in enumerate((12, 8, 16, 20, 4)):
        initial = RANDOM.normal(size=(x.shape[1], width)).astype("f")
        x = df.tanh(x @ df.Variable(initial, trainable=number % 2 == 0))
    loss = df.reduce_sum(x * x)
    run = [loss, df.train.GradientDescentOptimizer(0.1).minimize(loss)], {fed: np.eye(4, 8)}
    kernels, found = run_as_gpu(*run, precision="bfloat16")
    casts = [x for x in kernels if all(isinstance(step.primitive, Cast) for step in x.body)]
    assert sorted(x.members for x in casts) == [1, 1, 1, 3]
    assert_close(found, run_as_gpu(*run, "horizontal_fusion", precision="bfloat16")[1], 0)


def test_attention_needs_no_launch_to_cast_its_operands_or_its_output(run_as_gpu):
    df.set_random_seed(0)
    x = df.placeholder(df.float32, [2, 16, 8])
    heads = (df.reshape(y, [2, 16, 2, 4]) for y in df.split(df.layers.Dense(24)(x), 3, -1))
    y = df.reshape(df.nn.dot_product_attention(*heads, is_causal=True), [2, 16, 8])
    loss = df.reduce_mean(df.square(df.layers.Dense(8)(y)))
    run = [loss, df.train.AdamOptimizer().minimize(loss)], {x: RANDOM.normal(size=(2, 16, 8))}
    fewer, found = run_as_gpu(*run, precision="bfloat16")
    more, expected = run_as_gpu(*run, "attention_views", precision="bfloat16")
    assert len(fewer) <= len(more) - 2
    assert (0, 1, 2, 3) in [tuple(sorted(x.fused_results)) for x in fewer]
    assert_close(found, expected, 0)
