"""Synchronous parameter servers: where variables go, what travels, and that the result is exact."""

from itertools import pairwise

import numpy as np
import pytest

import dataflow as df
from placement.schedule.program import Commit, Launch
from placement.strategies.servers import allotment
from placement.strategies.servers.strategy import ParameterServerStrategy
from tests.dataflow.oracle import Oracle
from tests.placement.strategies.models import (
    MODELS,
    Model,
    assert_same_state,
    dense,
    numpy_devices,
    weights,
)

SPARSE = [
    df.train.GradientDescentOptimizer(0.1),
    df.train.MomentumOptimizer(0.1, 0.9),
]


@pytest.fixture
def all_large(monkeypatch):
    monkeypatch.setattr(allotment, "SHARDED_FROM_BYTES", 1000)


@pytest.fixture
def open_servers(local_session):
    def open_session(servers=2, workers=2):
        strategy = ParameterServerStrategy(servers=servers)
        return local_session(devices=numpy_devices(servers + workers), strategy=strategy)

    return open_session


def lookups(optimizer, rows=500, width=4):
    """Two lookups in one table, whose indices repeat and reach every shard."""
    ids, others = df.placeholder(df.int32, [None, 3]), df.placeholder(df.int64, [None])
    table = df.Variable(np.linspace(-1, 1, rows * width, dtype="f").reshape(rows, -1), name="table")
    mixed = df.reduce_sum(df.gather(table, ids), 1) @ weights("mix", width, width)
    loss = df.reduce_mean(df.square(mixed - df.gather(table, others)))

    def batch(random, count):
        some = np.linspace(0, rows - 1, 9).astype(int)
        return {ids: random.choice(some, (count, 3)), others: random.choice(some, count)}

    return Model(loss, optimizer.minimize(loss), batch)


def assert_exact(model, session, steps, rows=13):
    oracle = Oracle()
    expected = model.train(oracle, steps, rows)
    np.testing.assert_allclose(model.train(session, steps, rows), expected, rtol=1e-4)
    assert_same_state(model.state(session), model.state(oracle))


@pytest.mark.parametrize("build", MODELS)
def test_sharded_variables_train_as_on_one_device(build, open_servers, all_large):
    session = open_servers(3, 3)
    assert_exact(build(), session, range(4))
    assert any(home.regions for home in session._runner.variables.homes().values())


@pytest.mark.parametrize("optimizer", [*SPARSE, df.train.AdamOptimizer(0.01, epsilon=1e-4)])
@pytest.mark.parametrize("servers", [1, 3])
def test_a_table_trains_as_on_one_device(optimizer, servers, open_servers, all_large):
    assert_exact(lookups(optimizer), open_servers(servers), range(5))


def test_a_worker_may_have_no_rows(open_servers):
    assert_exact(dense(), open_servers(1, 3), range(2), rows=2)


def test_variables_are_balanced_by_bytes_and_every_plan_agrees(open_servers):
    layers = [df.placeholder(df.float32, [None, 8])]
    for number, shape in enumerate(pairwise([8, 300, 300, 60, 150, 70, 40, 30, 1])):
        layers.append(df.tanh(layers[-1] @ weights(f"w{number}", *shape)))
    x, early, hidden = layers[0], layers[4], layers[-1]
    step = df.train.AdamOptimizer().minimize(df.reduce_mean(hidden))
    session, feeds = open_servers(), {x: np.ones((6, 8))}
    variables = session._runner.variables
    session.run(step, feeds)
    version, homes = variables.version, variables.homes()
    for fetch in (early, step, hidden, step):
        session.run(fetch, feeds)
    assert variables.version == version
    held = [sum(home.bytes_on(device) for home in homes.values()) for device in range(4)]
    assert held[2:] == [0, 0] and max(held) < 1.2 * min(held[:2])
    assert homes["w1"].devices == homes["w1/Adam"].devices == (0, 1)
    plan = session.plan(step, feeds)
    assert list(plan.shares.values()) == [0, 0, 3, 3]
    assert "each hold some of its rows" in plan.explain("w1")


@pytest.mark.parametrize("optimizer", SPARSE)
@pytest.mark.parametrize(("servers", "workers"), [(1, 1), (2, 2)])
def test_a_million_rows_move_bytes_in_proportion_to_those_touched(
    optimizer, servers, workers, open_servers
):
    model, session = lookups(optimizer, 1_000_000, 2), open_servers(servers, workers)
    plans = [session.plan(model.step, model.feeds(rows=rows)) for rows in (100, 1000)]
    few, many = (sum(transfer.bytes for transfer in plan.transfers) for plan in plans)
    touched = 4 * 100 * 2 * 4
    assert 2 * touched <= few < 4 * servers**2 * touched
    assert many == pytest.approx(10 * few, rel=0.1)
    # No temporary is as large as a shard, and each update is made in the variable itself.
    for program in plans[0]._schedule.programs:
        assert all(x.variable or x.nbytes < 100_000 for x in program.buffers)
        for step in program.steps[program.steps.index(Commit()) :]:
            if isinstance(step, Launch) and step.outputs[0].type.nbytes > 100_000:
                assert step.outputs[0].buffer in [value.buffer for value in step.inputs]


@pytest.mark.parametrize("index", [-1, 500])
def test_an_index_out_of_range_changes_nothing(index, open_servers, all_large):
    model, session = lookups(SPARSE[1]), open_servers()
    model.train(session, range(1))
    before, feeds = model.state(session), model.feeds()
    next(iter(feeds.values()))[-1, 0] = index
    with pytest.raises(df.errors.InvalidArgumentError, match=rf"{index} is outside .*500"):
        session.run(model.step, feeds)
    np.testing.assert_equal(model.state(session), before)


def test_indices_may_be_computed_from_variables(open_servers, all_large):
    x, table = df.placeholder(df.float32, [None, 3]), weights("table", 400, 2)
    rows = df.gather(table, df.argmax(x @ weights("scores", 3, 400), 1))
    feeds, session = {x: np.random.default_rng(0).normal(size=(7, 3))}, open_servers()
    np.testing.assert_array_equal(session.run(rows, feeds), Oracle().run(rows, feeds))
    assert all(x.bytes < 100 for x in session.plan(rows, feeds).transfers if x.op != "scores")


@pytest.mark.parametrize("is_fed", [True, False])
def test_a_pinned_table_is_looked_up_where_it_lies(is_fed, open_servers):
    with df.device("CPU:1"):
        table = weights("table", 400, 2)
    ids = df.placeholder(df.int64, [None]) if is_fed else df.constant([3, 399, 0])
    rows, session = df.gather(table, ids) * 2, open_servers()
    feeds = {ids: [3, 399, 0]} if is_fed else {}
    np.testing.assert_array_equal(session.run(rows, feeds), Oracle().run(rows, feeds))
    assert sum(x.bytes for x in session.plan(rows, feeds).transfers) <= 3 * 2 * 4


def test_pins_hold(open_servers):
    x = df.placeholder(df.float32, [None, 3])
    with df.device("CPU:3"):
        w = weights("w", 3, 2)
    with df.device("CPU:1"):
        y = df.tanh(x @ w)
    loss = df.reduce_sum(y * y)
    step = df.train.GradientDescentOptimizer(0.1).minimize(loss)
    model, session = Model(loss, step, lambda r, n: {x: r.normal(size=(n, 3))}), open_servers()
    assert_exact(model, session, range(3))
    plan = session.plan(step, model.feeds())
    assert [plan.device_of(each)[-5:] for each in (w, y)] == ["CPU:3", "CPU:1"]


def test_a_graph_may_be_any_depth(open_servers):
    x = y = df.placeholder(df.float32, [None])
    for _ in range(600):
        y = df.sin(y)
    feeds = {x: [1.0, 2.0, 3.0]}
    np.testing.assert_allclose(open_servers(1, 1).run(y, feeds), Oracle().run(y, feeds))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"servers": 0}, "`servers` is at least 1"),
        ({"servers": 1.5}, "`servers` is a whole number"),
        ({"backup_workers": -1}, "`backup_workers` is at least 0"),
        ({"max_staleness": -1}, "`max_staleness` is at least 0"),
        ({"synchronous": "no"}, "True or False"),
        ({"synchronous": False, "backup_workers": 1}, "needs synchronous=True"),
        ({"servers": 3}, "at least 4 devices.* There are 3"),
        ({"backup_workers": 2}, "at least 4 devices.*2 for the backup workers"),
    ],
)
def test_impossible_counts_are_refused(arguments, message, local_session):
    with pytest.raises(df.errors.InvalidArgumentError, match=message):
        local_session(devices=numpy_devices(3), strategy=ParameterServerStrategy(**arguments))


@pytest.mark.parametrize("kept", [[0, 1, 3, 4], [0, 1, 2], [0, 1], [2, 3], [0]])
def test_it_goes_on_with_whatever_devices_are_left(kept, local_session):
    strategy = ParameterServerStrategy(servers=2, backup_workers=2)._among(kept)
    model, session = dense(8), local_session(devices=numpy_devices(len(kept)), strategy=strategy)
    assert np.isfinite(model.train(session, range(2))).all()
    quorum = session.plan(model.step, model.feeds())._schedule.quorum
    assert (quorum and quorum.needed) == (1 if len(kept) == 4 else None)
