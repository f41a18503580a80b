"""A step that commits with its first workers' gradients."""

from dataclasses import replace

import numpy as np
import pytest

import dataflow as df
from placement.cost.simulate import simulate
from placement.schedule.program import ReceiveFirst, Recv
from placement.schedule.verify import BadScheduleError, verify
from placement.strategies.servers import allotment
from placement.strategies.servers.strategy import ParameterServerStrategy
from tests.dataflow.oracle import Oracle
from tests.placement.strategies.models import (
    assert_same_state,
    convolutional,
    dense,
    numpy_devices,
    tied_embedding,
    weights,
)
from tests.placement.strategies.servers.slow import held
from tests.placement.strategies.servers.test_synchronous import SPARSE, lookups

DESCENT, ADAM = SPARSE[0], df.train.AdamOptimizer(0.01, epsilon=1e-4)


@pytest.fixture
def open_backups(local_session, monkeypatch):
    monkeypatch.setattr(allotment, "SHARDED_FROM_BYTES", 1000)

    def open_session(servers=2, workers=3, backups=1, **arguments):
        strategy = ParameterServerStrategy(servers=servers, backup_workers=backups)
        devices = numpy_devices(servers + workers)
        return local_session(devices=devices, strategy=strategy, timeout=20, **arguments)

    return open_session


@pytest.mark.parametrize("build", [dense, lambda: lookups(DESCENT), lambda: lookups(ADAM)])
def test_a_step_is_one_on_the_rows_that_came_and_the_straggler_rejoins(build, open_backups):
    model, oracle, session = build(), Oracle(), open_backups()
    fetches = [model.loss, model.step]
    # Thirteen rows are shared as five, four and four.
    for straggler, rows in ((2, slice(5, 13)), (4, slice(9)), (2, slice(5, 13))):
        with held(session, straggler):
            for number in range(5):
                feeds = model.feeds(number)
                loss, _ = oracle.run(fetches, {x: value[rows] for x, value in feeds.items()})
                assert session.run(fetches, feeds)[0] == pytest.approx(loss, rel=1e-4)
            assert len(session._runner.pending.orders[straggler]) <= 3
        assert_same_state(model.state(session), model.state(oracle))


def test_sums_are_scaled_up_and_extremes_are_of_the_rows_that_came(open_backups):
    x, w = df.placeholder(df.float32, [None]), df.Variable(1.0)
    y = w * x
    step = DESCENT.minimize(df.reduce_sum(y))
    positive = df.reduce_sum(df.cast(y > 0, df.int32))
    fetches = [df.reduce_sum(y), df.reduce_mean(y), df.reduce_max(y), positive, df.reduce_max(x)]
    session = open_backups(1)
    with held(session, 3):
        got = session.run([*fetches, step], {x: [-1, 2, 3, 4, 50, 60]})
    assert got[:5] == [12, 2, 4, 5, 60]
    assert session.run(w) == pytest.approx(1 - 0.1 * 12)


def test_dropout_and_a_sparse_momentum_need_no_other_worker(open_backups):
    ids, table = df.placeholder(df.int64, [None]), weights("table", 400, 2)
    loss = df.reduce_sum(df.nn.dropout(df.gather(table, ids), rate=0.5, seed=3) ** 2)
    step, session, oracle = SPARSE[1].minimize(loss), open_backups(), Oracle()
    before, feeds = session.run(table), {ids: np.arange(0, 360, 30)}
    with held(session, 4):
        session.run(step, feeds)
    oracle.run(step, feeds)
    moved, expected = session.run(table) - before, 1.5 * (oracle.run(table) - before)
    np.testing.assert_allclose(moved[:240], expected[:240], atol=1e-6)
    assert moved[:240].any() and not moved[240:].any()


def test_a_masked_mean_needs_no_other_worker(open_backups):
    model, session = tied_embedding(), open_backups()
    with held(session, 3):
        losses = model.train(session)
    assert losses[-5:].mean() < losses[0] / 2


def test_a_run_that_needs_every_row_is_exact(open_backups):
    x, w = df.placeholder(df.float32, [None]), df.Variable(2.0)
    total = df.Variable(0.0, trainable=False)
    y, session, feeds = w * x, open_backups(1), {x: [1, 2, 6]}
    step = DESCENT.minimize(df.reduce_mean(y))
    assert session.run(df.reduce_mean(y), feeds) == 6
    assert session.run(total.assign_add(df.reduce_sum(y)), feeds) == 18
    np.testing.assert_array_equal(session.run([y, step], feeds)[0], [2, 4, 12])
    assert session.run(w) == pytest.approx(1.7)
    assert "waits for every worker" in session.plan([y, step], feeds).to_json()


def test_batch_statistics_and_pins_to_workers_are_refused_by_name(open_backups):
    model, session = convolutional(), open_backups()
    with pytest.raises(df.errors.UnimplementedError, match=r"moments.*models\.py.*every row"):
        model.train(session)
    with df.device("CPU:3"):
        w = weights("pinned", 2)
    with pytest.raises(df.errors.UnimplementedError, match=r"'pinned'.*CPU:3"):
        session.run(DESCENT.minimize(df.reduce_sum(w * w)))


def test_a_bad_index_among_the_stragglers_rows_is_still_an_error(open_backups):
    model, session = lookups(SPARSE[1]), open_backups()
    before, feeds = model.state(session), model.feeds()
    next(iter(feeds.values()))[-1, 0] = 500
    with held(session, 4), pytest.raises(df.errors.InvalidArgumentError, match="500 is outside"):
        session.run(model.step, feeds)
    np.testing.assert_equal(model.state(session), before)


def test_an_error_in_the_workers_fails_the_step(open_backups):
    x, w = df.placeholder(df.float32, [None]), df.Variable(1.0)
    rows = df.gather(df.constant([1.0, 2.0]), df.cast(w * x, df.int32))
    step, session = DESCENT.minimize(df.reduce_sum(rows * w)), open_backups(1)
    for _ in range(3):
        with pytest.raises(df.errors.InvalidArgumentError, match="7 is outside"):
            session.run(step, {x: [7, 7, 7]})
    session.run(step, {x: [0, 0, 0]})
    assert session.run(w) == pytest.approx(0.7)


def test_a_run_is_recorded_without_its_straggler(open_backups, tmp_path):
    model, session = dense(8), open_backups(logdir=tmp_path)
    model.train(session, range(1))
    samples = []
    session._device_set.sampler.listeners.append(samples.append)
    with held(session, 3):
        model.train(session, range(2))
    assert list(samples[0].steps) == [0, 1, 2, 4]


def test_the_simulator_and_the_verifier_know_the_quorum(open_backups):
    model = dense(8)
    plan = open_backups(1).plan(model.step, model.feeds())
    schedule, topology = plan._schedule, plan._topology
    apart = [replace(x, processors=frozenset([str(x.name)])) for x in topology.devices]

    def seconds(*slow):
        devices = (replace(x, rates=x.rates.times(1e-3)) for x in apart)
        mixed = (b if n in slow else a for n, (a, b) in enumerate(zip(apart, devices, strict=True)))
        return simulate(schedule, replace(topology, devices=tuple(mixed))).seconds

    assert seconds(2) < 1.2 * seconds() < seconds(2, 3) / 10

    server, *workers = schedule.programs
    first = next(step for step in server.steps if isinstance(step, ReceiveFirst))
    steps = [step for step in server.steps if step is not first]
    last = max(n for n, step in enumerate(steps) if isinstance(step, Recv))
    steps.insert(last + 1, first)
    with pytest.raises(BadScheduleError, match="may be dropped, but its edge"):
        verify(replace(schedule, programs=(replace(server, steps=tuple(steps)), *workers)))
