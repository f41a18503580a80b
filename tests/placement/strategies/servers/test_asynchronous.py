"""Steps that overlap, each on its own worker."""

import numpy as np
import pytest

import dataflow as df
from placement.strategies.servers import allotment
from placement.strategies.servers.strategy import ParameterServerStrategy
from tests.dataflow.oracle import Oracle
from tests.placement.models import Deep
from tests.placement.strategies.models import (
    MODELS,
    assert_same_state,
    cross_entropy,
    numpy_devices,
    weights,
)
from tests.placement.strategies.servers.slow import held, slow_down
from tests.placement.strategies.servers.test_synchronous import SPARSE, lookups


@pytest.fixture
def open_asynchronous(local_session, monkeypatch):
    monkeypatch.setattr(allotment, "SHARDED_FROM_BYTES", 1000)

    def open_session(servers=1, workers=3, bound=4, timeout=20, **arguments):
        strategy = ParameterServerStrategy(servers=servers, synchronous=False, max_staleness=bound)
        devices = numpy_devices(servers + workers)
        return local_session(devices=devices, strategy=strategy, timeout=timeout, **arguments)

    return open_session


class Ledger:
    """A step that writes down, under its own number, how many updates old its gradient is."""

    def __init__(self, steps):
        self.number = df.placeholder(df.int32, [1])
        self.clock, self.ages = df.Variable(0.0), df.Variable(np.zeros(steps, "f"))
        own = df.one_hot(self.number[0], steps)
        # The gradient is the clock as the worker saw it.
        (seen,) = df.gradients(df.square(self.clock) / 2 * df.reduce_sum(own), self.clock)
        self.step = df.group(
            self.ages.assign_add(own * (1 + self.clock - seen)), self.clock.assign_add(1.0)
        )

    def staleness(self, session):
        return session.run(self.ages) - 1


@pytest.mark.parametrize("build", [*MODELS, lambda: lookups(SPARSE[1])])
def test_with_no_staleness_it_is_exact(build, open_asynchronous):
    model, oracle, session = build(), Oracle(), open_asynchronous(2, 2, bound=0)
    np.testing.assert_allclose(model.train(session, range(6)), model.train(oracle, range(6)), 1e-4)
    assert session.plan([model.loss, model.step], model.feeds())._schedule.overlap
    assert_same_state(model.state(session), model.state(oracle))


@pytest.mark.parametrize("drawn", [2, 600], ids=["looked up in place", "table sent whole"])
def test_rows_drawn_at_random_are_the_rows_that_are_updated(drawn, open_asynchronous):
    table = weights("table", 400, 2)
    ids = df.random_uniform([drawn], maxval=400, dtype=df.int64, seed=1)
    step = SPARSE[1].minimize(df.reduce_sum(df.gather(table, ids) ** 2))
    session, oracle = open_asynchronous(2, 2, bound=0), Oracle()
    for each in (session, oracle) * 3:
        each.run(step)
    assert session.plan(step)._schedule.overlap
    np.testing.assert_allclose(session.run(table), oracle.run(table), rtol=1e-5, atol=1e-7)


def test_a_server_makes_what_an_op_pinned_to_it_needs(open_asynchronous):
    x = df.placeholder(df.float32, [None, 3])
    hidden = x @ weights("first", 3, 4)
    with df.device("CPU:0"):
        hidden = df.tanh(hidden)
    step = SPARSE[0].minimize(df.reduce_sum((hidden @ weights("last", 4, 2)) ** 2))
    session, oracle, feeds = open_asynchronous(1, 2, bound=0), Oracle(), {x: np.eye(3)}
    for each in (session, oracle) * 3:
        each.run(step, feeds)
    assert session.plan(step, feeds)._schedule.overlap
    variables = df.global_variables()
    for ours, theirs in zip(session.run(variables), oracle.run(variables), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5)


@pytest.mark.parametrize("bound", [1, 2, 5])
def test_every_step_counts_once_and_none_is_staler_than_the_bound(bound, open_asynchronous):
    ledger, session = Ledger(40), open_asynchronous(bound=bound)
    slow_down(session, 2, 0.05)
    for number in range(40):
        session.run(ledger.step, {ledger.number: [number]})
    staleness = ledger.staleness(session)
    assert session.run(ledger.clock) == 40
    assert staleness.min() == 0 and staleness.max() == bound


def test_runs_return_while_their_steps_are_in_progress(open_asynchronous, tmp_path):
    x, w = df.placeholder(df.float32, [None]), df.Variable(0.0)
    loss = df.reduce_sum(w * x)
    fetches = [x + 0 * w, df.train.GradientDescentOptimizer(1.0).minimize(loss)]
    session, saver = open_asynchronous(), df.train.Saver()
    assert session.run(fetches, {x: [1]})[0] == [1]
    with held(session, 1, 2, 3):
        assert [session.run(fetches, {x: [n]})[0] for n in (10, 100)] == [[1], [1]]
    path = saver.save(session, tmp_path / "model")
    session.run(fetches, {x: [1000]})
    assert session.run(w) == -1111
    session.run(fetches, {x: [1000]})
    saver.restore(session, path)
    assert session.run(w) == -111
    assert session.run(fetches, {x: [5]})[0] == [5]


def test_fetches_that_are_seldom_asked_for_are_the_runs_own(open_asynchronous, tmp_path):
    ledger, session = Ledger(30), open_asynchronous(bound=2, logdir=tmp_path)
    for number in range(30):
        feeds = {ledger.number: [number]}
        if number % 10:
            session.run(ledger.step, feeds)
        else:
            assert session.run([ledger.number, ledger.step], feeds)[0] == [number]
    assert session.run(ledger.clock) == 30


def test_the_simulator_knows_that_steps_overlap(open_asynchronous):
    x = df.placeholder(df.float32, [None, 300])
    step = SPARSE[0].minimize(df.reduce_mean(df.tanh(x @ weights("w", 300, 300))))
    feeds = {x: np.ones((4000, 300), "f")}
    one, two, three = (
        open_asynchronous(bound=bound).plan(step, feeds).predicted_seconds for bound in (0, 1, 4)
    )
    assert (one / two, one / three) == pytest.approx((2, 3), rel=0.1)


def test_it_learns_despite_a_slow_worker(open_asynchronous):
    random = np.random.default_rng(0)
    centres = random.normal(size=(10, 20))

    def batch(rows):
        classes = random.integers(10, size=rows)
        return {x: centres[classes] + 0.7 * random.normal(size=(rows, 20)), labels: classes}

    x, labels = df.placeholder(df.float32, [None, 20]), df.placeholder(df.int64, [None])
    logits = df.nn.relu(x @ weights("first", 20, 32)) @ weights("last", 32, 10)
    step = df.train.AdamOptimizer(0.01).minimize(df.reduce_mean(cross_entropy(labels, logits)))
    accuracy = df.reduce_mean(df.cast(df.equal(df.argmax(logits, 1), labels), df.float32))
    session = open_asynchronous(2, 3)
    slow_down(session, 2, 0.01)
    for _ in range(150):
        session.run(step, batch(32))
    assert session.run(accuracy, batch(2000)) > 0.97


def test_steps_that_overlap_draw_different_numbers(open_asynchronous):
    x, w = df.placeholder(df.float32, [None]), df.Variable(np.zeros(64, "f"))
    loss = df.reduce_sum(df.nn.dropout(w * x, rate=0.5, seed=1))
    step, session = df.train.GradientDescentOptimizer(1.0).minimize(loss), open_asynchronous()
    oracle, feeds = Oracle(), {x: np.ones(64)}
    session.run(step, feeds)
    with held(session, 1, 2, 3):
        session.run(step, feeds)
        session.run(step, feeds)
    for _ in range(3):
        oracle.run(step, feeds)
    np.testing.assert_array_equal(session.run(w), oracle.run(w))


def test_a_bad_index_fails_the_run_that_was_fed_it(open_asynchronous):
    model, session = lookups(SPARSE[0]), open_asynchronous(2)
    model.train(session, range(3))
    before, feeds = model.state(session), model.feeds()
    next(iter(feeds.values()))[-1, 0] = 500
    with pytest.raises(df.errors.InvalidArgumentError, match="500 is outside"):
        session.run([model.loss, model.step], feeds)
    np.testing.assert_equal(model.state(session), before)


@pytest.mark.parametrize("next_call", ["step", "evaluate", "close"])
def test_the_error_of_a_step_in_progress_surfaces(next_call, open_asynchronous):
    x, w = df.placeholder(df.float32, [None]), df.Variable(1.0)
    rows = df.gather(df.constant([1.0, 2.0]), df.cast(w * x, df.int32))
    count, session = df.Variable(0), open_asynchronous(workers=2)
    step = df.train.GradientDescentOptimizer(0.0).minimize(df.reduce_sum(rows * w), count)
    session.run(step, {x: [0]})
    session.run(step, {x: [7]})
    started = 0
    with pytest.raises(df.errors.InvalidArgumentError, match="7 is outside") as raised:
        while next_call == "step":
            session.run(step, {x: [0]})
            started += 1
        session.run(count) if next_call == "evaluate" else session.close()
    assert "earlier run" in raised.value.__notes__[0]
    assert next_call == "close" or session.run(count) == 1 + started


def test_a_timeout_loses_no_step(open_asynchronous):
    ledger, session = Ledger(3), open_asynchronous(workers=2, timeout=0.3)
    session.run(ledger.step, {ledger.number: [0]})
    with held(session, 1, 2):
        session.run(ledger.step, {ledger.number: [1]})
        with pytest.raises(df.errors.DeadlineExceededError, match=r"CPU:1.*is computing"):
            session.run(ledger.step, {ledger.number: [2]})
    assert sorted(ledger.staleness(session)) == [0, 0, 1]


def test_plans_of_several_batch_sizes_overlap_and_are_unloaded(open_asynchronous, monkeypatch):
    monkeypatch.setattr("workers.driver.loader.LOADED_SCHEDULES", 2)
    x, w = df.placeholder(df.float32, [None]), df.Variable(0.0)
    step = df.train.GradientDescentOptimizer(1.0).minimize(df.reduce_sum(w * x * x))
    session, sizes = open_asynchronous(), [1, 2] * 4 + [3, 3, 3, 1, 1, 4, 4, 2, 2]
    for size in sizes:
        session.run(step, {x: np.ones(size)})
    assert session.run(w) == -sum(sizes)


def test_plans_of_several_batch_sizes_take_turns_in_memory_that_holds_one(local_session):
    model, count = Deep(64, 4), df.Variable(0)
    step = [model.step, count.assign_add(1)]
    devices = numpy_devices(1) + numpy_devices(2, memory_limit=280_000)
    strategy = ParameterServerStrategy(synchronous=False)
    session = local_session(devices=devices, strategy=strategy, timeout=20)
    sizes = [64, 64, 63, 63, 64, 20, 20, 64, 64]
    for size in sizes:
        session.run(step, model.feeds(size))
    session.run(model.loss, model.feeds(250))
    assert session.run(count) == len(sizes)


def test_two_updates_in_turn_stay_exact(open_asynchronous):
    x, w = df.placeholder(df.float32, [None]), df.Variable(1.0)
    descent = df.train.GradientDescentOptimizer(0.1)
    with df.control_dependencies([descent.minimize(df.reduce_sum(w * w * x))]):
        step = descent.minimize(df.reduce_sum(w * w * x))
    session = open_asynchronous()
    for _ in range(4):
        session.run(step, {x: [0.5, 0.5]})
    assert session.run(w) == pytest.approx(0.8**8)


def test_the_plan_counts_what_every_worker_holds(open_asynchronous, monkeypatch):
    monkeypatch.setenv("DATAFLOW_DISABLE", "zero_copy")  # A device then allocates all its buffers.
    model, session = MODELS[0](), open_asynchronous(workers=2)
    model.train(session, range(6))
    model.state(session)
    schedule = session.plan([model.loss, model.step], model.feeds())._schedule
    carried = sum(type.nbytes for type in schedule.overlap.steps[1].carried.values())
    for device, taken in enumerate(session._runner.peak_bytes()):
        assert max(carried, 0.7 * taken) < schedule.peak_bytes(device) <= taken
