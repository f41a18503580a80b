"""Graphs that hold some float64, on devices that have none."""

import re
from dataclasses import replace

import numpy as np
import pytest

import dataflow as df
from benchmarks import onnx_cases
from placement.pipeline import Options, make_plan
from placement.schedule.program import HostCall, Launch
from placement.targets.float64 import with_float64_on_hosts
from placement.topology import Topology
from tests.dataflow.onnx.ops.written import floats, real, written
from tests.dataflow.oracle import Oracle
from tests.dataflow.rows import ROWS
from tests.dataflow.rows.row import assert_same, blaming, program, report
from tests.placement.placer.test_place import CPU0, GPU0, cpu, gpu, plan_of
from tests.placement.strategies.models import Model, assert_same_state, numpy_devices
from tests.placement.strategies.test_exact import EXACT
from workers.backends import opencl
from workers.devices import selection
from workers.driver import launch

NARROW = gpu(0, float64=False)


def steps(plan, kind):
    return [x for each in plan._schedule.programs for x in each.steps if isinstance(x, kind)]


def assert_no_float64_in_kernels(plan):
    for kernel in (step.kernel for step in steps(plan, Launch)):
        assert df.float64 not in [x.dtype for x in (*kernel.inputs, *(y.type for y in kernel.body))]


class NarrowOracle(Oracle):
    """Plans each segment that has float64 for a device without it, and evaluates what that runs."""

    planned = 0

    def __init__(self):
        super().__init__(rewrite=self._as_planned)

    def _as_planned(self, computation):
        if all(node.type.dtype is not df.float64 for node in computation.nodes):
            return computation
        topology = Topology((NARROW,))
        assert_no_float64_in_kernels(make_plan(computation, topology, Options()))
        NarrowOracle.planned += 1
        return with_float64_on_hosts(computation.on_devices(lambda _: 0), topology)


def has_float64(graph):
    return any(x.dtype is df.float64 for op in graph.get_operations() for x in op.outputs)


@pytest.fixture
def no_float64(monkeypatch):
    """Every device of the Sessions opened afterwards lacks it, and refuses a kernel that has it."""
    device, target = selection._device, opencl.target_of
    monkeypatch.setattr(selection, "_device", lambda *x: replace(device(*x), float64=False))
    monkeypatch.setattr(
        "workers.backends.gpu.target_of", lambda *x: replace(target(*x), float64=False)
    )
    # Other tests' workers have opened their backends already.
    monkeypatch.setattr(launch, "_local_worker", launch._local_worker.__wrapped__)


def test_every_row_of_the_op_table_with_its_gradients():
    failures, before = [], NarrowOracle.planned
    for row in ROWS:
        if any(spec.dtype is np.float64 for spec in row.inputs):
            continue
        with df.Graph().as_default() as graph, blaming(failures, row):
            made = program(row, orders=1)
            if any(x.dtype is df.float64 for x in made.feeds):
                made.fetches.pop()  # The gradient of a float64 result is fed float64 weights.
            if has_float64(graph):
                ours, theirs = (x.run(made.fetches, made.feeds) for x in (NarrowOracle(), Oracle()))
                assert_same(ours, theirs, 1e-6)
    report(failures)
    assert NarrowOracle.planned - before >= 4


def test_every_node_case_of_onnx_that_is_given_no_float64():
    before = NarrowOracle.planned
    for case in onnx_cases.node_cases():
        inputs = list(map(onnx_cases.as_array, case.data_sets[0][0]))
        if any(x.dtype == np.float64 for x in inputs):
            continue
        with df.Graph().as_default() as graph:
            try:
                model = df.onnx.load(case.model)
            except df.errors.UnimplementedError:
                continue
            if has_float64(graph):
                run = (
                    list(model.outputs.values()),
                    dict(zip(model.inputs.values(), inputs, strict=True)),
                )
                for ours, theirs in zip(NarrowOracle().run(*run), Oracle().run(*run), strict=True):
                    np.testing.assert_array_equal(ours, theirs, case.name, strict=True)
    assert NarrowOracle.planned - before > 50


def resized(images):
    text = 'y = Resize<mode="linear">(a, "", b)'
    proto, _, _ = written(13, text, real(1, 2, 3, 4), floats(1, 1, 2, 2), varying=lambda _: (0,))
    return df.onnx.load(proto, inputs={"a": images}).outputs["y"]


def with_hidden_float64():
    x, counts = df.placeholder(df.float32, [None, 2, 3, 4]), df.placeholder(df.int32, [None])
    features = df.reshape(resized(x * df.Variable(np.ones(4, np.float32))), [-1, 96])
    weights = df.cast(df.linspace(0, 1, 96), df.float32)
    predicted = df.layers.Dense(1)(features * weights)[:, 0]
    loss = df.reduce_mean(df.square(predicted - df.cast(counts / 7, df.float32)))
    step, seen = df.train.get_or_create_global_step(), df.Variable(np.float64(0))
    rate = df.cast(0.01 * 0.5 ** (step / 3), df.float32)
    train = df.train.MomentumOptimizer(rate, 0.5).minimize(loss, step)
    return Model(
        loss,
        df.group(train, seen.assign_add(df.reduce_sum(counts / 3))),
        lambda rng, n: {x: rng.normal(size=(n, 2, 3, 4)), counts: rng.integers(9, size=n)},
    )


def assert_trains_alike(session):
    model, oracle = with_hidden_float64(), Oracle()
    losses, expected = (model.train(x, range(3)) for x in (session, oracle))
    np.testing.assert_allclose(losses, expected, rtol=1e-4)
    assert_same_state(model.state(session), model.state(oracle))
    assert_no_float64_in_kernels(session.plan([model.loss, model.step], model.feeds()))


@pytest.mark.parametrize(("count", "strategy"), [(2, None), *EXACT], ids=str)
def test_training_under_each_exact_strategy(count, strategy, no_float64, local_session):
    assert_trains_alike(local_session(devices=numpy_devices(count), strategy=strategy))


@pytest.mark.parametrize("options", [{"synchronous": False}, {"backup_workers": 1}], ids=str)
def test_training_under_the_other_strategies(options, no_float64, local_session):
    strategy, model = df.distribute.ParameterServerStrategy(**options), with_hidden_float64()
    session = local_session(devices=numpy_devices(3), strategy=strategy)
    assert np.isfinite(model.train(session, range(4))).all()
    assert session.run(df.train.get_global_step()) == 4
    assert_no_float64_in_kernels(session.plan([model.loss, model.step], model.feeds()))


def test_training_on_opencl(no_float64, simulated_gpus, local_session, monkeypatch, capsys):
    simulated_gpus(1)
    monkeypatch.setenv("DATAFLOW_DEBUG", "source")
    assert_trains_alike(local_session(devices=["GPU:0"]))
    source = re.sub("//.*", "", capsys.readouterr().err)
    assert "KERNEL" in source and not re.search("double|fp64", source)


def test_values_that_cross_segments_and_an_iterators_elements(no_float64, local_session):
    counts = df.placeholder(df.int32, [20_000])
    halved = df.while_loop(lambda x: df.reduce_max(x) > 1, lambda x: x / 2, [counts / 3])
    rows = df.data.make_one_shot_iterator(df.data.Dataset.from_tensors(np.arange(3.0))).get_next()
    session = local_session(devices=numpy_devices(1))
    ours, thirds = session.run([halved, rows / 3], {counts: np.arange(20_000) % 13})
    np.testing.assert_array_equal(np.ravel(ours), np.arange(20_000) % 13 / 3 / 4)
    np.testing.assert_array_equal(thirds, np.arange(3) / 3)


def test_a_pinned_resize_stays_in_kernels():
    x = df.placeholder(df.float32, [8, 2, 3, 4])
    with df.device("GPU:0"):
        y = resized(x)
    plan = plan_of(y, {x: real(8, 2, 3, 4)}, [NARROW, cpu(0)])
    assert plan.device_of(y) == GPU0
    assert steps(plan, Launch) and not steps(plan, HostCall)


def test_a_chain_is_one_host_call_and_its_plan_says_so():
    x = df.placeholder(df.int32, [5])
    share = x / df.reduce_sum(x)
    y = df.exp(df.cast(df.sqrt(share) + share, df.float32))
    plan = plan_of(y, {x: range(5)}, [NARROW])
    (call,) = steps(plan, HostCall)
    assert share.op.name in call.ops and y.op.name not in call.ops
    assert "The host computes its float64" in plan.explain(share)
    assert "float64 values" not in plan.explain(y)


def test_the_placer_gives_heavy_work_to_a_device_that_has_float64():
    x = df.placeholder(df.float32, [800, 800])
    wide = df.cast(x, df.float64)
    product = wide @ wide
    assert plan_of(product, {x: np.eye(800)}, [NARROW, cpu(0)]).device_of(product) == CPU0


def test_a_float64_feed_may_be_narrowed_but_a_float64_model_is_refused():
    x = df.placeholder(df.float64, [2, 3], name="x")
    narrowed = df.exp(df.cast(df.transpose(x), df.float32))
    assert_no_float64_in_kernels(plan_of(narrowed, {x: np.ones((2, 3))}, [NARROW]))
    with pytest.raises(df.errors.InvalidArgumentError, match=r"'w'.*float64.*Make it float32"):
        plan_of(df.exp(df.Variable(np.ones(3), name="w")), devices=[NARROW])
