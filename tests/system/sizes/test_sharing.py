"""What sizes share, and what a new one costs, by counts."""

import gc
import json
import os
import signal
import tracemalloc
from dataclasses import replace
from itertools import count

import numpy as np
import pytest

import dataflow as df
from benchmarks import compilation
from dataflow.support.symbolic.example import Condition
from dataflow.support.symbolic.size import symbol
from placement.dashboard.writer import LogWriter
from placement.schedule.program import Launch
from tests.dataflow.oracle import Oracle
from tests.system.sizes.harness import assert_same_outcome, counting, devices, shared_runs
from tests.system.test_ops_on_devices import quickest_driver
from tests.workers.driver.test_interrupts import every_moment
from workers.backends.compiler import Compiler
from workers.codegen.functions import Functions
from workers.driver.worker_group import WorkerGroup
from workers.planning import size_range
from workers.planning.planner import Sample
from workers.runtime.executor import Executor

ways = df.distribute
rng = np.random.default_rng(0)


def real(*shape):
    return np.float32(rng.normal(size=shape))


class Regression:
    def __init__(self, width=8):
        self.x, self._width = df.placeholder(df.float32, [None, None, width]), width
        self.weights = df.Variable(real(width, width) / width)
        self.y = df.tanh(self.x @ self.weights)
        self.loss = df.reduce_mean(df.square(self.y - df.reduce_mean(self.y, 1, keepdims=True) - 1))
        self.step = df.train.GradientDescentOptimizer(0.1).minimize(self.loss)
        self.fetches = [self.y, self.loss, self.step]

    def feeds(self, batch, length):
        return {self.x: real(batch, length, self._width)}

    def assert_trains(self, session, sizes):
        oracle = Oracle()
        oracle.state[self.weights.op.name] = session.run(self.weights)
        for feeds in (self.feeds(*each) for each in sizes):
            assert_same_outcome(session.run(self.fetches, feeds), oracle.run(self.fetches, feeds))


@pytest.mark.parametrize("schedule", ["cpu", "gpu"])
def test_plans_and_compiles_stay_flat_over_200_lengths(schedule, local_session, monkeypatch):
    monkeypatch.setenv("DATAFLOW_SCHEDULE", schedule)
    monkeypatch.setenv("DATAFLOW_DISABLE", "kernel_cache")
    monkeypatch.setenv("PYOPENCL_BUILD_OPTIONS", "-cl-opt-disable")
    tokens, labels, step, _ = compilation.model()
    session = local_session(devices=devices(1, quickest_driver()))
    counts = counting(monkeypatch, (Compiler, "_compile"))

    def run(length):
        session.run(step, dict.fromkeys((tokens, labels), np.ones((1, length), np.int32)))

    run(30), run(31)
    before = counts.copy()
    for length in rng.permutation(200) + 2:
        run(length)
    assert counts == before and counts["plan"] == 2


@pytest.mark.parametrize(
    ("count", "strategy"),
    [
        (2, None),
        (3, ways.MirroredStrategy(shares=[3, 2, 2], shard_optimizer=True, microbatches=2)),
        (3, ways.ShardedStrategy(shares=[3, 2, 2])),
        (4, ways.ShardedStrategy(tensor_parallel=2)),
        (3, ways.ParameterServerStrategy()),
        (2, ways.PipelineStrategy(microbatches=2)),
        (2, ways.AutoStrategy()),
    ],
    ids=str,
)
def test_plans_stay_flat_under_each_strategy(count, strategy, local_session, monkeypatch):
    model, counts = Regression(), counting(monkeypatch)
    session = local_session(devices=devices(count), strategy=strategy, deterministic=True)
    for length in range(2, 202):
        session.run(model.step, model.feeds(16 + length % 7, length))
    assert counts["plan"] <= 3


def test_a_mean_over_a_symbolic_batch_needs_no_kernel_of_its_own(local_session):
    x = df.placeholder(df.float32, [None, 32])
    centred, session = x - df.reduce_mean(x, 0), local_session(devices=devices(1))
    y = centred / df.sqrt(df.cast(df.shape(x)[0] - 1, df.float32))
    *_, plan = (session.plan(y, {x: real(rows, 32)}) for rows in (8, 9))
    assert sum(isinstance(step, Launch) for step in plan._schedule.programs[0].steps) == 2


def test_the_switch_gives_each_size_a_plan(local_session, monkeypatch):
    monkeypatch.setenv("DATAFLOW_DISABLE", "symbolic_sizes")
    model, counts, session = Regression(), counting(monkeypatch), local_session(devices=devices(1))
    for length in range(2, 8):
        session.run(model.step, model.feeds(2, length))
    assert counts["plan"] == 6


def test_a_growing_cache_is_bound_with_no_call_and_no_rebuild(local_session, monkeypatch):
    query, past = (
        df.placeholder(df.float32, [1, None, 16]),
        df.placeholder(df.float32, [1, None, 16]),
    )
    mask, keys = df.placeholder(df.float32, [1, None]), df.concat([past, query], 1)
    mixed = df.nn.softmax(df.matmul(query, keys, transpose_b=True) + mask[:, None]) @ keys
    session, oracle = local_session(devices=devices(1, quickest_driver())), Oracle()
    counts = counting(
        monkeypatch, (WorkerGroup, "call"), (Executor, "__init__"), (Functions, "_written")
    )
    held = real(1, 0, 16)
    for number, new in enumerate([5, *[1] * 60]):
        before = counts.copy()
        feeds = {query: real(1, new, 16), past: held, mask: real(1, held.shape[1] + new)}
        actual = session.run([mixed, keys], feeds)
        assert_same_outcome(actual, oracle.run([mixed, keys], feeds))
        assert counts == before or number < 2
        held = actual[1]


def test_fed_integers_and_shapes_from_data_are_symbols(local_session, monkeypatch):
    x, start = df.placeholder(df.float32, [40]), df.placeholder(df.int32, [])
    window, positive = x[start : 2 * start + 1] * 2, df.cumsum(df.boolean_mask(x, x > 0))
    session, counts = local_session(devices=devices(1)), counting(monkeypatch)
    for first in range(2, 19):
        values = real(40)
        np.testing.assert_equal(
            session.run(window, {x: values, start: first}), 2 * values[first : 2 * first + 1]
        )
        np.testing.assert_allclose(
            session.run(positive, {x: values}), values[values > 0].cumsum(), 1e-5
        )
    assert counts["plan"] <= 5


def test_a_large_value_crosses_between_segments_at_any_size(local_session, monkeypatch):
    x = df.placeholder(df.float32, [None, 512])
    y = df.tanh(x)
    scaled = y * df.py_func(lambda total: 1 / total, [df.reduce_sum(y * y)], df.float32)
    session, counts = local_session(devices=devices(1)), counting(monkeypatch)
    for rows in range(40, 60):
        feeds = {x: real(rows, 512)}
        assert_same_outcome(session.run([scaled], feeds), Oracle().run([scaled], feeds))
    assert counts["plan"] <= 5


def test_sizes_that_must_agree_are_solved_for(local_session, monkeypatch):
    """A U-Net needs sides that stay even through each halving."""
    x = df.placeholder(df.float32, [None, None, None, 1])
    levels = [x]
    for _ in range(2):
        levels.append(df.nn.max_pool(levels[-1], [1, 2, 2, 1], [1, 2, 2, 1], "SAME"))
    y = levels.pop()
    for skip in reversed(levels):
        batch, height, width = (df.shape(y)[axis] for axis in range(3))
        spread = df.tile(y[:, :, None, :, None], [1, 1, 2, 1, 2, 1])
        y = skip + df.reshape(spread, [batch, 2 * height, 2 * width, 1])
    session, counts = local_session(devices=devices(1)), counting(monkeypatch)
    for height, width in [(8, 8), (16, 24), (20, 8), (32, 32), (12, 44)]:
        feeds = {x: real(2, height, width, 1)}
        np.testing.assert_array_equal(session.run(y, feeds), Oracle().run(y, feeds))
    assert counts["plan"] == 2
    with pytest.raises(ValueError, match=r"\[2,5,4,1\] and \[2,6,4,1\] do not broadcast"):
        session.run(y, {x: real(2, 10, 8, 1)})


def test_feeds_that_were_equal_by_chance_may_part(local_session):
    a, b = df.placeholder(df.float32, [None]), df.placeholder(df.float32, [None])
    session, outer = local_session(devices=devices(1)), a[:, None] * b
    for rows, columns in [(2, 2), (3, 3), (4, 4), (3, 5), (5, 3), (6, 6), (1, 4), (0, 2)]:
        x, y = real(rows), real(columns)
        np.testing.assert_array_equal(session.run(outer, {a: x, b: y}), np.outer(x, y))


def test_a_size_that_must_be_an_int_costs_few_attempts(local_session, monkeypatch, capsys):
    monkeypatch.setenv("DATAFLOW_DEBUG", "sizes")
    x = df.placeholder(df.float32, [None, None])
    spectrum, session = df.abs(df.signal.rfft(x)), local_session(devices=devices(1))
    for length in range(4, 36):
        values = real(3, length)
        np.testing.assert_allclose(
            session.run(spectrum, {x: values}), abs(np.fft.rfft(values)), atol=1e-4
        )
    assert 0 < capsys.readouterr().err.count("is needed as an int") <= 12


def test_a_steady_size_earns_its_own_plan(local_session, monkeypatch):
    model, session = Regression(), local_session(devices=devices(1))
    seconds = session.plan(model.step, model.feeds(4, 9)).predicted_seconds
    monkeypatch.setattr(size_range, "STEADY_SECONDS", 10 * seconds)
    monkeypatch.setattr(size_range, "STEADY_SECONDS_A_LAUNCH", 0)
    shared = shared_runs(monkeypatch)
    for length in [10, 11, 12] * 20:
        session.run(model.step, model.feeds(4, length))
    assert len(shared) == 60
    for length in [10, 10, 10, 11] * 20:
        session.run(model.step, model.feeds(4, length))
    assert 60 + 20 < len(shared) < 60 + 40 and shared[-1] == (4, 11)


def test_a_plan_shows_the_sizes_asked_about(local_session):
    model, strategy = Regression(), ways.MirroredStrategy(shares=[3, 1])
    session = local_session(devices=devices(2), strategy=strategy)
    for batch, length in [(8, 3), (12, 4)]:
        session.run(model.fetches, model.feeds(batch, length))
    feeds = model.feeds(40, 500)
    shared = session.plan(model.fetches, feeds)
    own = local_session(devices=devices(2), strategy=strategy).plan(model.fetches, feeds)
    assert "share this plan" in shared.explain(model.y) and "share this plan" not in own.explain(
        model.y
    )
    assert list(shared.shares.values()) == [30, 10] and shared.transfers == own.transfers
    assert shared.predicted_seconds == pytest.approx(own.predicted_seconds, rel=0.1)
    described = [json.loads(plan.to_json())["ops"] for plan in (shared, own)]
    assert [op["type"] for op in described[0]] == [op["type"] for op in described[1]]


def test_memory_stays_flat_over_many_sizes(local_session):
    model, session = Regression(), local_session(devices=devices(1))
    sizes = [(batch, length) for batch in range(2, 32) for length in range(2, 102)]
    for each in (sizes[0], sizes[-1], *sizes[:100]):
        session.run(model.step, model.feeds(*each))
    peak, _ = session._runner.peak_bytes(), tracemalloc.start()
    try:
        for each in sizes[100::15]:
            session.run(model.step, model.feeds(*each))
        gc.collect()
        grown = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert session._runner.peak_bytes() == peak and grown < 1 << 20


@pytest.mark.filterwarnings("ignore:.*recomputes")
def test_the_memory_limit_holds_at_each_size(local_session, monkeypatch):
    limit, x = 1 << 20, df.placeholder(df.float32, [None, 16])
    y = x
    for _ in range(6):
        y = df.tanh(y @ df.Variable(real(16, 16) / 4))
    fetches = [loss := df.reduce_mean(y * y), df.train.GradientDescentOptimizer(0.1).minimize(loss)]
    session, oracle = local_session(devices=devices(1, memory_limit=limit)), Oracle()
    counts = counting(monkeypatch)
    for rows in range(100, 2400, 50):
        feeds = {x: real(rows, 16)}
        assert_same_outcome(session.run(fetches, feeds), oracle.run(fetches, feeds))
    assert limit / 2 < session._runner.peak_bytes()[0] <= limit and counts["plan"] < 12
    with pytest.raises(df.errors.ResourceExhaustedError, match=r"float32\[20000,16\]"):
        session.run(fetches, {x: real(20_000, 16)})
    feeds = {x: real(77, 16)}
    assert_same_outcome(session.run(fetches, feeds), oracle.run(fetches, feeds))


def test_a_function_plans_once_for_all_its_later_lengths(local_session, monkeypatch):
    total, counts = df.function(lambda x: df.reduce_sum(x * x, 1)), counting(monkeypatch)
    with local_session(devices=devices(1)):
        for length in range(2, 30):
            x = real(2 + length % 3, length)
            np.testing.assert_allclose(total(x), (x * x).sum(1), 1e-5)
    assert counts["plan"] == 2


@pytest.mark.parametrize("options", [{"backup_workers": 1}, {"synchronous": False}], ids=str)
def test_steps_that_leave_workers_behind(options, local_session):
    """Every row is the same, so it makes no difference whose are counted."""
    x, total = df.placeholder(df.float32, [None, None]), df.Variable(0.0)
    step = df.train.GradientDescentOptimizer(1).minimize(-total * df.reduce_sum(x))
    session = local_session(devices=devices(4), strategy=ways.ParameterServerStrategy(**options))
    sizes = [(6 + n % 5, 2 + n) for n in range(12)]
    for each in sizes:
        session.run(step, {x: np.ones(each)})
    assert session.run(total) == pytest.approx(sum(a * b for a, b in sizes))


def test_a_timeout_does_not_count_what_a_new_size_builds(local_session, monkeypatch):
    model, session = Regression(), local_session(devices=devices(1), timeout=30)
    in_runs, resize = [], Executor.resize

    def noting(executor, sizes, *rest):
        in_runs.extend([session._runner.in_doubt] * (sizes != executor._sizes))
        return resize(executor, sizes, *rest)

    monkeypatch.setattr(Executor, "resize", noting)
    model.assert_trains(session, [(2, length) for length in range(2, 8)])
    assert in_runs == [None] * 4


def test_the_run_log_has_a_shared_plan_only_a_few_times(local_session, tmp_path, monkeypatch):
    model, counts = (
        Regression(),
        counting(monkeypatch, (LogWriter, "add_plan"), (LogWriter, "add_run")),
    )
    session = local_session(devices=devices(1), logdir=tmp_path)
    for length in range(2, 40):
        session.run(model.step, model.feeds(2, length))
    assert (counts["add_plan"], counts["add_run"]) == (5, 38)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_while_a_size_is_bound(local_session, monkeypatch):
    """Each size outgrows the slots, so that they move."""
    monkeypatch.setattr("workers.driver.sizer.with_room_to_grow", lambda nbytes: nbytes)
    x, lengths = df.placeholder(df.float32, [None]), count(40, 40)
    both, session = [x * 2, x + 1], local_session(devices=devices(1))

    def run():
        values = real(next(lengths))
        np.testing.assert_array_equal(session.run(both, {x: values}), [values * 2, values + 1])

    run(), run()
    for _ in every_moment(lambda: session.run(both, {x: np.ones(next(lengths), "f")}), stride=5):
        run()


@pytest.mark.parametrize("transport", ["auto", "ray"])
@pytest.mark.filterwarnings("ignore:.*worker")
def test_on_ray_and_through_a_death(transport):
    model, strategy = Regression(64), ways.MirroredStrategy()
    with df.Session(devices=devices(2), strategy=strategy, transport=transport) as session:
        model.assert_trains(session, [(4, 3), (6, 5), (9, 2), (40, 300), (5, 7)])
        os.kill(session.devices[1].pid, signal.SIGKILL)
        model.assert_trains(session, [(7, 11), (4, 4)])


def test_a_shared_plan_is_revised_by_timed_steps_of_one_size(local_session, monkeypatch):
    """The second device turns out to be a thousand times slower than it was thought."""
    model, strategy = Regression(64), ways.MirroredStrategy(shares="auto")
    session = local_session(devices=devices(2), strategy=strategy)
    plans = session._device_set.plans
    session._device_set.sampler.listeners.clear()
    for sizes in [(60, 90), (64, 100)]:
        session.run(model.step, model.feeds(*sizes))
    *_, entry = plans._entries.values()
    first, paced = entry.plan, plans.topology.devices[1]
    rates = replace(paced.rates, flops=paced.rates.flops / 1000)
    slowed = replace(
        plans.topology, devices=(plans.topology.devices[0], replace(paced, rates=rates))
    )
    monkeypatch.setattr("workers.planning.planner.paced", lambda *_: slowed)
    times = {x.device: np.zeros((len(x.steps), 2)) for x in first._schedule.programs}
    for sizes in [(64, 100), (64, 101)] * 3:
        plans.review(Sample(first, 0, 0, 1, times, sizes))
    assert entry.plan is first
    # As legalising takes where a kernel has room only for narrow images.
    entry.size_range.conditions.append(Condition(69 - symbol(0), ">="))
    plans.review(Sample(first, 0, 0, 1, times, (64, 100)))
    assert entry.plan is not first
    assert entry.size_range.holds((69, 100))
    assert not entry.size_range.holds((70, 100))
    assert min(session.plan(model.step, model.feeds(66, 99)).shares.values()) < 20
    model.assert_trains(session, [(66, 99), (61, 104)])


@pytest.mark.parametrize("strategy", [None, ways.MirroredStrategy()], ids=str)
def test_equal_layers_are_planned_once_with_symbolic_sizes(strategy, local_session):
    x = y = df.placeholder(df.float32, [None, None, 8])
    for _ in range(24):
        keys = y @ df.Variable(real(8, 8) / 8)
        y = df.tanh(y + df.nn.softmax(df.matmul(y, keys, transpose_b=True)) @ keys)
    fetches = [loss := df.reduce_mean(y * y), df.train.MomentumOptimizer(0.1, 0.5).minimize(loss)]
    session, oracle = local_session(devices=devices(2), strategy=strategy), Oracle()
    for batch, length in [(4, 5), (6, 7), (9, 3)]:
        feeds = {x: real(batch, length, 8)}
        assert_same_outcome(session.run(fetches, feeds), oracle.run(fetches, feeds))
    _, shared = session._device_set.plans._entries.values()
    assert shared.size_range and shared.computation.repetition
    ops = json.loads(session.plan(fetches, feeds).to_json())["ops"]
    assert sum(op["type"]["shape"] == [9, 3, 3] for op in ops if op["type"]) >= 24
