"""Combinations of parallelism, and like groups that are planned once, against one device."""

import json

import numpy as np
import pytest

import dataflow as df
from benchmarks.large_plans import cluster, llama, planned
from placement.schedule.program import Launch, Recv, Send
from placement.schedule.verify import verify
from placement.sharding.folding import fold
from placement.strategies.combined import Combined, Layout
from tests.dataflow.oracle import Oracle
from tests.placement.made_up import between_devices
from tests.placement.strategies.models import (
    Model,
    assert_same_state,
    convolutional,
    dense,
    numpy_devices,
    tied_embedding,
    weights,
)


@pytest.fixture
def folding(monkeypatch):
    """Small runs are folded too, in levels of at most three, and small tensors are cut."""
    monkeypatch.setattr(fold, "LEAST_NODES_SPARED", 1)
    monkeypatch.setattr(fold, "_LEAST_CUT_BYTES", 1000)
    monkeypatch.setattr("placement.sharding.folding.symmetry._WIDEST_LEVEL", 3)


def equal_layers():
    x = hidden = df.placeholder(df.float32, [None, 24])
    for layer in range(9):
        wide = df.tanh(hidden @ weights(f"up{layer}", 24, 48))
        hidden = 0.7 * hidden + 0.3 * (wide @ weights(f"down{layer}", 48, 24))
    loss = df.reduce_mean(df.square(hidden - x))
    step = df.train.AdamOptimizer(0.01, epsilon=1e-4).minimize(loss)
    return Model(loss, step, lambda random, rows: {x: random.normal(size=(rows, 24))})


def sparse_updates():
    """Each group updates only the rows that it holds, and the batch is read in another order."""
    tokens, table = df.placeholder(df.int32, [None]), weights("table", 120, 8)
    found = df.gather(table, tokens)
    loss = df.reduce_mean(df.square(found - 0.5 * df.reverse(found, [0]) - 1))
    step = df.train.AdagradOptimizer(0.5).minimize(loss)
    return Model(loss, step, lambda random, rows: {tokens: random.integers(120, size=rows)})


def _named(value):
    return getattr(value, "__name__", str(value))


def check(build, layout, local_session, rows):
    model, oracle = build(), Oracle()
    count = layout.groups * layout.stages * layout.lanes
    session = local_session(devices=numpy_devices(count), strategy=Combined(layout))
    steps = range(2)
    np.testing.assert_allclose(
        model.train(session, steps, rows), model.train(oracle, steps, rows), rtol=1e-4
    )
    assert_same_state(model.state(session), model.state(oracle))
    return session.plan([model.loss, model.step], model.feeds(0, rows))


@pytest.mark.parametrize(
    ("build", "layout"),
    [
        (dense, Layout(2, 2, 2, 2)),
        (convolutional, Layout(2, 2, 1, 3, shards=True)),
        (tied_embedding, Layout(1, 2, 2, 2, shards=True)),
        (tied_embedding, Layout(3, 2, 1, 2, shards=True)),
        (equal_layers, Layout(2, 1, 2)),
    ],
    ids=_named,
)
def test_a_combination_trains_as_one_device_does(build, layout, local_session):
    assert not check(build, layout, local_session, 13)._first_group


@pytest.mark.parametrize(("hinted", "stage"), [(1, (0, 1)), (3, (2, 3))])
def test_a_hint_chooses_the_stage_that_has_its_device(hinted, stage, local_session):
    def build():
        x = df.placeholder(df.float32, [None, 8])
        with df.device(f"CPU:{hinted}", soft=True):
            hidden = df.tanh(x @ weights("hinted", 8, 8))
        loss = df.reduce_mean(df.square(hidden @ weights("w", 8, 8)))
        step = df.train.GradientDescentOptimizer(0.1).minimize(loss)
        return Model(loss, step, lambda random, rows: {x: random.normal(size=(rows, 8))})

    plan = check(build, Layout(2, 2), local_session, 6)
    assert tuple(plan._schedule.homes["hinted"].devices) == stage


@pytest.mark.usefixtures("folding")
@pytest.mark.parametrize(
    ("build", "layout"),
    [
        (dense, Layout(6)),
        (dense, Layout(2, 2, 2, 2, shards=True)),
        (convolutional, Layout(6, microbatches=2, shards=True)),
        (convolutional, Layout(3, 2, 1, 3)),
        (tied_embedding, Layout(4, shards=True)),
        (tied_embedding, Layout(2, 2, 1, 2, shards=True)),
        (equal_layers, Layout(6, shards=True)),
        (equal_layers, Layout(2, 1, 2, shards=True)),
        (sparse_updates, Layout(6, shards=True)),
        (sparse_updates, Layout(3)),
    ],
    ids=_named,
)
def test_groups_that_are_planned_once_train_as_one_device_does(build, layout, local_session):
    plan = check(build, layout, local_session, 12)
    assert plan._first_group
    verify(plan._schedule)
    assert len(json.loads(plan.to_json())["programs"]) == len(plan._topology.devices)


@pytest.mark.usefixtures("folding")
@pytest.mark.parametrize(
    ("build", "layout", "rows"),
    [
        (dense, Layout(5), 13),
        (dense, Layout(5, lanes=2, shards=True), 3),
        (convolutional, Layout(7, microbatches=2, shards=True), 16),
        (convolutional, Layout(3, 2, 1, 3), 11),
        (tied_embedding, Layout(7, shards=True), 10),
        (equal_layers, Layout(5, shards=True), 13),
        (sparse_updates, Layout(7, shards=True), 17),
    ],
    ids=_named,
)
def test_groups_are_planned_once_where_nothing_divides(build, layout, rows, local_session):
    plan = check(build, layout, local_session, rows)
    assert plan._first_group
    verify(plan._schedule)
    homes = plan._schedule.homes.values()
    assert any(len(home.devices) > len(set(home.devices)) for home in homes) == layout.shards


@pytest.mark.usefixtures("folding")
@pytest.mark.parametrize(
    "layout", [Layout(3, microbatches=2, shards=True), Layout(4, lanes=2, shards=True)], ids=str
)
def test_groups_that_are_planned_once_take_turns_in_slots(layout, local_session):
    schedule = check(equal_layers, layout, local_session, 12)._schedule
    verify(schedule)
    edges = between_devices(schedule)
    assert sum(x.nbytes for x in edges if x.reuses is None) < sum(x.nbytes for x in edges) / 2
    # Each receiver has answered since the slot's last edge came, and before the next one leaves.
    at = {
        (program.device, step.edge): position
        for program in schedule.programs
        for position, step in enumerate(program.steps)
        if isinstance(step, Send | Recv)
    }
    latest = {}
    for edge in sorted(edges, key=lambda x: at[x.source, x.index]):
        old, latest[edge.slot] = latest.get(edge.slot), edge
        for reader in edge.destinations if old else ():
            assert any(
                at[reader, old.index] < at[reader, x.index]
                and at[edge.source, x.index] < at[edge.source, edge.index]
                for x in edges
                if x.source == reader and edge.source in x.destinations
            )


@pytest.mark.usefixtures("folding")
def test_each_group_gives_its_own_rows_of_a_fetch_at_any_batch_size(local_session):
    x = df.placeholder(df.float32, [None, 24])
    kept = df.nn.dropout(df.tanh(x @ weights("w", 24, 48)), rate=0.5, seed=1)
    fetches, oracle = [kept, df.cumsum(kept) + kept, df.reduce_max(kept, 0)], Oracle()
    strategy = df.distribute.ShardedStrategy(microbatches=2)
    session = local_session(devices=numpy_devices(4), strategy=strategy)
    for rows in (12, 20, 7, 9, 2, 1):
        feeds = {x: np.random.default_rng(rows).normal(size=(rows, 24))}
        for got, wanted in zip(
            session.run(fetches, feeds), oracle.run(fetches, feeds), strict=True
        ):
            np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-5)
        plan = session.plan(fetches, feeds)
        assert plan._first_group and sum(plan.shares.values()) == rows
        assert plan.explain(kept).count("CPU:") >= 4


@pytest.mark.usefixtures("folding")
def test_two_views_of_one_value_are_both_gathered(local_session):
    x = df.placeholder(df.float32, [None, 4])
    y = df.tanh(x)
    fetches = [df.cumsum(y), df.cumsum(df.reshape(y, [-1]))]
    session = local_session(devices=numpy_devices(3), strategy=df.distribute.ShardedStrategy())
    feeds = {x: np.random.default_rng(0).normal(size=(6, 4))}
    plan = session.plan(fetches, feeds)
    assert plan._first_group
    verify(plan._schedule)
    for got, wanted in zip(session.run(fetches, feeds), Oracle().run(fetches, feeds), strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-5)


@pytest.mark.usefixtures("folding", "stored_results")
def test_a_folded_plan_serves_other_lengths_and_is_stored(local_session, monkeypatch):
    x, w = df.placeholder(df.float32, [None, None, 24]), weights("w", 24, 48)
    loss = df.reduce_mean(df.nn.dropout(df.tanh(x @ w), rate=0.5, seed=1))
    step = [loss, df.train.AdamOptimizer(0.1, epsilon=1e-3).minimize(loss)]
    for _ in range(2):
        oracle, strategy = Oracle(), df.distribute.ShardedStrategy()
        session = local_session(devices=numpy_devices(3), strategy=strategy)
        for length in (5, 7, 9):
            feeds = {x: np.random.default_rng(length).normal(size=(6, length, 24))}
            assert session.run(step, feeds)[0] == pytest.approx(oracle.run(step, feeds)[0], 1e-4)
        assert session._runner._last.sizes
        assert "3 groups" in session.plan(step, feeds).explain(w)
        monkeypatch.setattr("placement.pipeline.unfolded", None)


@pytest.mark.usefixtures("folding")
def test_one_groups_simulation_stands_for_all_and_they_share_their_launches(monkeypatch):
    step, topology = llama(layers=1, rows=16, tokens=512), cluster(2, 100, 80)
    plan, _ = planned(step, topology, df.distribute.ShardedStrategy())
    verify(plan._schedule)
    assert plan.predicted_seconds == pytest.approx(plan._simulation.seconds, rel=0.05)
    launches = [[x for x in p.steps if isinstance(x, Launch)] for p in plan._schedule.programs]
    assert all(a is b for a, b in zip(launches[0], launches[-1], strict=True))
    monkeypatch.setenv("DATAFLOW_DISABLE", "like_devices")
    with df.Graph().as_default():
        model = dense()
        step = [model.loss, model.step], model.feeds(0, 16)
        assert not planned(step, topology, df.distribute.ShardedStrategy())[0]._first_group
