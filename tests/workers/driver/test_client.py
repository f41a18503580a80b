"""A training step written in the IR, as an importer would, with no Graph and no autodiff."""

import gc
import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from types import SimpleNamespace

import numpy as np
import pytest

import dataflow as df
from dataflow.core.origin import Origin, Phase
from dataflow.core.shapes import TensorType
from dataflow.ir.builder import Builder
from dataflow.ir.importing import computation_of
from dataflow.primitives.boundary import Feed, Fetch, Read, Write
from dataflow.primitives.elementwise import add, multiply, subtract, tanh
from dataflow.primitives.matmul import MatMul
from dataflow.primitives.movement import Reshape
from dataflow.primitives.reduction import Reduce
from placement.dashboard.reader import Logs
from tests.workers.driver.test_mishaps import failing, inject_after_commit
from workers.config import ClientOptions
from workers.driver.hosting import OnThreads
from workers.driver.worker_group import WorkerGroup

ROWS, WIDTH, LAYERS, RATE = 512, 16, 12, 1e-5
NAMES = [f"w{n}" for n in range(LAYERS)]
NUMPY = df.LogicalDevice("CPU", driver="numpy")
distribute = df.distribute


def training_step(marks_phases=True):
    """Gradient descent on half the squared output of a stack of tanh layers."""
    emit = Builder()

    def op(name, phase=Phase.FORWARD):
        emit.origin = Origin(name, "op", __file__, phase=phase if marks_phases else Phase.FORWARD)

    def apply(primitive, *operands):
        nodes = (emit.constant(np.array(x, "f")) if isinstance(x, float) else x for x in operands)
        return primitive.lower(emit, *nodes)

    op("x")
    values, weights = [emit(Feed(0, TensorType(df.float32, (ROWS, WIDTH))))], []
    for name in NAMES:
        op(name)
        weights.append(emit(Read(name, TensorType(df.float32, (WIDTH, WIDTH)))))
        op(f"{name}/layer")
        values.append(apply(tanh, apply(MatMul(), values[-1], weights[-1])))
    op("loss")
    grad = values[-1]
    emit(Fetch(0), apply(Reshape(()), apply(Reduce(add, (0, 1)), apply(multiply, grad, grad))))
    for n, name in reversed(list(enumerate(NAMES))):
        op(f"{name}/tanh_backward", Phase.BACKWARD)
        slope = apply(subtract, 1.0, apply(multiply, values[n + 1], values[n + 1]))
        inner = apply(multiply, grad, slope)
        op(f"{name}/input_backward", Phase.BACKWARD)
        grad = apply(MatMul(transpose_b=True), inner, weights[n])
        op(f"{name}/weight_backward", Phase.BACKWARD)
        change = apply(MatMul(transpose_a=True), values[n], inner)
        op(f"{name}/update", Phase.UPDATE)
        new = apply(subtract, weights[n], apply(multiply, change, RATE))
        emit.origin = weights[n].origin
        emit(Write(name), new)
    return computation_of(emit.nodes, batched_feeds=[0])


def first_weights():
    rng = np.random.default_rng(0)
    return {name: rng.normal(0, 0.3, (WIDTH, WIDTH)).astype("f") for name in NAMES}


def batch(number):
    return np.random.default_rng(number).normal(size=(ROWS, WIDTH)).astype("f")


def by_numpy(batches):
    weights, losses = {name: x.astype("d") for name, x in first_weights().items()}, []
    for x in batches:
        values = [x]
        for name in NAMES:
            values.append(np.tanh(values[-1] @ weights[name]))
        losses.append(np.square(grad := values[-1]).sum())
        for n, name in reversed(list(enumerate(NAMES))):
            inner = grad * (1 - values[n + 1] ** 2)
            grad = inner @ weights[name].T
            weights[name] = weights[name] - RATE * values[n].T @ inner
    return losses, weights


def assert_trained(client, losses, batches):
    expected, weights = by_numpy(batches)
    np.testing.assert_allclose(losses, expected, rtol=1e-4)
    for name, value in client.read(NAMES).items():
        np.testing.assert_allclose(value, weights[name], atol=1e-5)


@pytest.fixture
def opened():
    with ExitStack() as stack:

        def open_client(devices, **options):
            client = ClientOptions(devices=devices, **options).open(OnThreads)
            stack.enter_context(closing(client)).write(first_weights())
            return client

        yield open_client


def train(client, monkeypatch):
    """Gives the plan, having seen that later steps call no worker to move a variable."""
    step, batches = client.compile(training_step()), list(map(batch, range(3)))
    losses = step(batches[0])
    with monkeypatch.context() as patch:
        patch.setattr(WorkerGroup, "call", lambda _, method, *__: pytest.fail(method))
        losses += [step(x)[0] for x in batches[1:]]
    assert client.runner.variables.homes().keys() == set(NAMES)
    assert_trained(client, losses, batches)
    return step.plan()


def test_it_is_mirrored(opened, monkeypatch):
    client = opened([NUMPY] * 2, strategy=distribute.MirroredStrategy(), deterministic=True)
    plan = train(client, monkeypatch)
    assert all(set(home.devices) == {0, 1} for home in plan._schedule.homes.values())
    assert [edge.type.shape for edge in plan._schedule.edges if edge.region] == [(256, 16)] * 2


def test_it_runs_on_opencl(opened, monkeypatch):
    train(opened([df.LogicalDevice("CPU")]), monkeypatch)


def test_its_activations_are_recomputed_under_a_memory_limit_by_its_phases(opened, monkeypatch):
    limit = 11 * 4 * ROWS * WIDTH
    devices = [df.LogicalDevice("CPU", driver="numpy", memory_limit=limit)]
    client = opened(devices)
    with pytest.warns(UserWarning, match="smaller batch"):
        assert train(client, monkeypatch)._decisions.recomputed
    assert client.runner.peak_bytes()[0] <= limit
    with pytest.raises(df.errors.ResourceExhaustedError):
        opened(devices).compile(training_step(marks_phases=False)).plan()


def test_it_is_pipelined_with_forward_and_backward_turns_alternating(opened, monkeypatch):
    plan = train(opened([NUMPY] * 2, strategy=distribute.PipelineStrategy()), monkeypatch)
    stages = [plan._schedule.homes[name].devices for name in NAMES]
    assert stages == sorted(stages) and set(stages) == {(0,), (1,)}
    products = (x for x in plan._decisions.placed.nodes if isinstance(x.primitive, MatMul))
    turns = (f"{x.origin.phase.name[0]}{x.microbatch}" for x in products if x.device == 1)
    assert " ".join(dict.fromkeys(turns)) == "F0 B0 F1 B1 F2 B2 F3 B3"


def test_parameter_servers_apply_its_updates(opened, monkeypatch):
    plan = train(opened([NUMPY] * 3, strategy=distribute.ParameterServerStrategy()), monkeypatch)
    nodes = plan._decisions.placed.nodes
    updating = {x.device for x in nodes if x.origin.phase is Phase.UPDATE}
    working = {x.device for x in nodes if isinstance(x.primitive, MatMul)}
    assert len(working) == 2 and updating and updating.isdisjoint(working)


@pytest.mark.parametrize("device", [0, 1])
def test_the_loss_of_a_worker_loses_no_step(opened, device):
    client = opened([NUMPY] * 2, strategy=distribute.MirroredStrategy())
    step, batches = client.compile(training_step()), list(map(batch, range(3)))
    losses = step(batches[0])
    inject_after_commit(SimpleNamespace(_runner=client.runner), device, failing(MemoryError))
    with pytest.warns(UserWarning, match="A new worker has taken over. No step was lost"):
        losses += step(batches[1])
    assert_trained(client, losses + step(batches[2]), batches)


def test_threads_take_turns_and_the_log_counts_their_runs(opened, tmp_path):
    client = opened([NUMPY], logdir=tmp_path)
    step, batches = client.compile(training_step(), "train"), [batch(0)] * 8
    with ThreadPoolExecutor(4) as pool:
        losses = sorted((loss for (loss,) in pool.map(step, batches)), reverse=True)
    assert_trained(client, losses, batches)
    assert len(json.loads(step.plan().to_json())["ops"]) > 4 * LAYERS
    client.close()
    (logged,) = Logs(tmp_path).runs()[0].plans
    assert (logged.usage.label, logged.usage.runs) == ("train", 8)
    with pytest.raises(RuntimeError, match="closed"):
        step(batches[0])


def test_an_executable_keeps_its_client_open_and_no_longer():
    client = ClientOptions(devices=[NUMPY]).open(OnThreads)
    client.write(first_weights())
    step, workers = client.compile(training_step()), client.runner.worker_group
    del client
    gc.collect()
    assert step(batch(0)) == pytest.approx(by_numpy([batch(0)])[0], rel=1e-4)
    del step
    deadline = time.monotonic() + 30
    while not workers.closed and time.monotonic() < deadline:
        time.sleep(0.01)
    assert workers.closed


def test_a_feed_or_a_variable_that_does_not_fit_is_refused():
    with closing(ClientOptions(devices=[NUMPY]).open(OnThreads)) as client:
        step = client.compile(training_step(), "train")
        for feeds in ([], [batch(0)[:1]], [batch(0).astype("d")]):
            with pytest.raises(ValueError, match=r"train takes \(float32\[512,16\]\), not"):
                step(*feeds)
        with pytest.raises(ValueError, match=r"'w\d+' has no value"):
            step(batch(0))
        with pytest.raises(ValueError, match=r"'w0' is float32\[16,16\], so it cannot be float64"):
            client.write({"w0": np.zeros((WIDTH, WIDTH))})
        with pytest.raises(ValueError, match="colon"):
            client.write({"w:0": np.zeros(1)})
        client.write(first_weights())
        assert_trained(client, step(batch(0)), [batch(0)])


def test_feeds_that_are_not_numbered_in_order_are_refused():
    emit = Builder()
    emit(Fetch(0), emit(Feed(1, TensorType(df.float32, ()))))
    with pytest.raises(ValueError, match=r"Feed nodes are numbered .* not \[1\]"):
        computation_of(emit.nodes)
