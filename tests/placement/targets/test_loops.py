"""Recurrences as one kernel, and the stacks that take a weight's gradient out of its loop."""

import numpy as np
import pytest

import dataflow as df
from dataflow.lowering.request import Request
from dataflow.primitives.matmul import MatMul
from placement.pipeline import Options, make_plan
from placement.schedule.program import Launch, Repeat, regions_of_steps
from placement.targets.loops.persistent import Recurrence
from tests.dataflow.oracle import Oracle
from tests.placement.made_up import cpus

FEATURES = 5
LAYERS = {
    "lstm": lambda **given: df.layers.LSTM(19, **given),
    "gru": lambda **given: df.layers.GRU(13, **given),
    "gru that resets first": lambda **given: df.layers.GRU(9, reset_after=False, **given),
    "plain": lambda **given: df.layers.SimpleRNN(3, "relu", **given),
    "both ways": lambda **given: df.layers.Bidirectional(df.layers.LSTM(8, **given)),
}


class Training:
    """A layer's outputs and last states, and the gradients of a sum of them all."""

    def __init__(self, name, dtype=df.float32, masked=False):
        self.x = df.placeholder(dtype, [None, None, FEATURES])
        self.mask = df.placeholder(df.bool, [None, None]) if masked else None
        layer = LAYERS[name](return_sequences=True, return_state=True, dtype=dtype)
        results = layer(self.x, mask=self.mask)
        loss = df.add_n([df.reduce_sum(df.sin(y)) for y in results])
        self.variables = layer.variables
        self.fetches = [*results, *df.gradients(loss, [self.x, *layer.variables])]

    def feeds(self, batch, steps):
        random = np.random.default_rng(0)
        given = {self.x: random.normal(size=(batch, steps, FEATURES)).astype(np.float32)}
        if self.mask is not None:
            given[self.mask] = np.arange(steps) < np.arange(batch)[:, None] % (steps + 1)
        return given

    def weights(self):
        random = np.random.default_rng(1)
        drawn = (random.normal(0, 0.3, x.shape.as_list()) for x in self.variables)
        return [x.astype(np.float32) for x in drawn]

    def run(self, session, sizes):
        session.run([x.assign(y) for x, y in zip(self.variables, self.weights(), strict=True)])
        return [session.run(self.fetches, self.feeds(*each)) for each in sizes]


def check(session_of, name, sizes, masked=False):
    """Against the loop as it was written, in float64. Gives the last size's programs."""
    with df.Graph().as_default():
        wanted = Training(name, df.float64, masked).run(Oracle(), sizes)
    training, session = Training(name, masked=masked), session_of()
    for found, expected in zip(training.run(session, sizes), wanted, strict=True):
        for x, y in zip(found, expected, strict=True):
            np.testing.assert_allclose(x, y, rtol=1e-4, atol=1e-5 * np.abs(y).max())
    return session.plan(training.fetches, training.feeds(*sizes[-1]))._schedule.programs


def recurrences(program):
    return sum(isinstance(x, Launch) and bool(x.kernel.find(Recurrence)) for x in program.steps)


def loops(program):
    return sum(isinstance(x, Repeat) for x in program.steps)


def on(driver, count=1):
    return [df.LogicalDevice("CPU", driver=driver) for _ in range(count)]


@pytest.mark.parametrize("name", LAYERS)
def test_each_direction_is_one_kernel_and_so_is_its_gradient(local_session, name):
    sizes, masked = [(1, 3), (3, 4), (7, 6)], name in ("gru", "both ways")
    (program,) = check(lambda: local_session(devices=on("numpy")), name, sizes, masked)
    assert (recurrences(program), loops(program)) == (4 if name == "both ways" else 2, 0)


@pytest.mark.parametrize(
    ("name", "schedule", "sizes"),
    [
        ("lstm", "cpu", [(101, 3)]),
        ("gru", "gpu", [(7, 5)]),
    ],
)
def test_its_kernels(local_session, monkeypatch, name, schedule, sizes):
    monkeypatch.setenv("DATAFLOW_SCHEDULE", schedule)
    (program,) = check(lambda: local_session(devices=on("pocl")), name, sizes, name == "gru")
    assert recurrences(program) == 2


@pytest.mark.parametrize("microbatches", [1, 2])
def test_each_replica_and_microbatch_has_its_own(local_session, microbatches):
    strategy = df.distribute.MirroredStrategy(shares=[1, 2], microbatches=microbatches)
    opened = lambda: local_session(devices=on("numpy", 2), strategy=strategy)  # noqa: E731
    for program in check(opened, "lstm", [(13, 4), (17, 5)], masked=True):
        assert (recurrences(program), loops(program)) == (2 * microbatches, 0)


@pytest.mark.parametrize(
    ("disabled", "products"), [("persistent_loops", 2), ("persistent_loops,stacked_gradients", 3)]
)
def test_a_weights_gradient_is_one_product_after_the_loop(
    local_session, monkeypatch, disabled, products
):
    monkeypatch.setenv("DATAFLOW_DISABLE", disabled)
    (program,) = check(lambda: local_session(devices=on("numpy")), "gru", [(3, 4)])
    placed = zip(program.steps, regions_of_steps(program.steps), strict=True)
    inside = [x for x, region in placed if region and isinstance(x, Launch)]
    assert sum(bool(x.kernel.find(MatMul)) for x in inside) == products


@pytest.mark.parametrize(
    ("cell", "fused"),
    [
        (lambda h, x, w: df.tanh(h @ w + x), 2),
        (lambda h, x, w: df.tanh(df.concat([h[:, 1:], x[:, :1]], 1) @ w), 2),
        (lambda h, x, w: df.tanh(h[::-1] @ w + x), 0),
        (lambda h, x, w: df.tanh(h @ w + df.transpose(h) + x), 0),
        (lambda h, x, w: df.tanh(h @ w + x - df.reduce_mean(h, 0)), 0),
        (lambda h, x, w: df.tanh(h @ x + w), 0),
    ],
)
def test_only_a_loop_whose_rows_never_meet_is_one_kernel(local_session, cell, fused):
    random = np.random.default_rng(0)
    feeds = {df.placeholder(df.float64, x): random.normal(size=x) for x in ([6, 4, 4], [4, 4])}
    xs, w = feeds
    ys = df.scan(lambda h, x: cell(h, x, w), xs, xs[0], reverse=True)
    fetches, session = [ys, *df.gradients(ys * ys, [xs, w])], local_session(devices=on("numpy"))
    for x, y in zip(session.run(fetches, feeds), Oracle().run(fetches, feeds), strict=True):
        np.testing.assert_allclose(x, y, rtol=1e-10)
    assert recurrences(session.plan(fetches, feeds)._schedule.programs[0]) == fused


def test_a_plan_does_not_grow_with_the_length(graph):
    training = Training("lstm")

    def steps(length):
        computation = Request(graph, training.fetches, training.feeds(4, length)).lower()
        return len(make_plan(computation, cpus(1), Options())._schedule.programs[0].steps)

    assert steps(3) == steps(3000)


def test_its_kernels_take_bfloat16_operands(local_session):
    x = df.placeholder(df.float32, [7, None, 5])
    feeds = {x: np.random.default_rng(0).normal(size=(7, 3, 5))}
    df.set_random_seed(0)
    outputs = df.layers.LSTM(18, return_sequences=True)(x)
    fetches = [outputs, *df.gradients(df.reduce_sum(outputs**2), df.trainable_variables())]
    ours, defined = (local_session(devices=on(x), precision="bfloat16") for x in ("pocl", "numpy"))
    assert recurrences(ours.plan(fetches, feeds)._schedule.programs[0]) == 2
    for found, expected in zip(ours.run(fetches, feeds), defined.run(fetches, feeds), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-3 * abs(expected).max())


def test_a_kernel_joins_a_cells_input_to_its_state(local_session):
    x = df.placeholder(df.float32, [3, 6, 2])
    y, _ = df.nn.dynamic_rnn(df.nn.rnn_cell.GRUCell(5), x, dtype=df.float32)
    fetches = [y, *df.gradients(df.sin(y), [x, *df.trainable_variables()])]
    feeds = {x: np.random.default_rng(0).normal(size=(3, 6, 2)).astype(np.float32)}
    session = local_session(devices=on("pocl"))
    feeds |= {each: session.run(each) for each in df.trainable_variables()}
    assert recurrences(session.plan(fetches, feeds)._schedule.programs[0]) == 2
    expected = Oracle().run(fetches, feeds)
    for found, wanted in zip(session.run(fetches, feeds), expected, strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-4)
