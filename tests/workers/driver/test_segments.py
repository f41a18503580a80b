"""Runs of several segments in a Session: plans, devices, strategies and mishaps."""

import json
import os
import signal
import threading

import numpy as np
import pytest

import dataflow as df
from dataflow.lowering import segment
from tests.dataflow.oracle import Oracle
from workers.driver.variables import is_hidden
from workers.session import InteractiveSession, LocalSession

NUMPY = df.LogicalDevice("CPU", driver="numpy")
RNG = np.random.default_rng(0)


@pytest.fixture
def in_segments(monkeypatch):
    """Every loop is cut, as one that calls Python or changes a shape is."""
    monkeypatch.setenv("DATAFLOW_DISABLE", "worker_control")


def recurrent(pinned=False):
    """A batch of sequences, its loss and a training step."""
    x = df.placeholder(df.float32, [None, None, 4])
    w = df.Variable(RNG.normal(size=(4, 4)).astype(np.float32) / 2)
    inner = {}

    def cell(state, row):
        with df.device("CPU:0" if pinned else None):
            inner["product"] = state @ w
        with df.device("CPU:1" if pinned else None):
            inner["state"] = df.tanh(inner["product"] + row)
        return inner["state"]

    states = df.scan(cell, df.transpose(x, [1, 0, 2]), df.zeros([df.shape(x)[0], 4]))
    loss = df.reduce_mean((states - 0.5) ** 2)
    return x, [loss, df.train.MomentumOptimizer(0.1, 0.9).minimize(loss)], inner


def trains_as_the_evaluator(session, x, fetches, lengths=(11, 2, 11, 9)):
    oracle = Oracle()
    for length in lengths:
        feeds = {x: RNG.normal(size=(5, length, 4))}
        assert session.run(fetches, feeds)[0] == pytest.approx(oracle.run(fetches, feeds)[0], 1e-4)


def calls_of(session, monkeypatch):
    calls, real = [], session._runner.worker_group.call

    def call(method, arguments):
        calls.extend([method] * bool(arguments))
        return real(method, arguments)

    monkeypatch.setattr(session._runner.worker_group, "call", call)
    return calls


@pytest.mark.usefixtures("in_segments")
def test_a_body_spans_devices_and_large_values_stay_on_them(local_session, monkeypatch):
    monkeypatch.setattr(segment, "LARGEST_FETCHED", 16)
    x, fetches, inner = recurrent(pinned=True)
    session, feeds = local_session(devices=[NUMPY] * 2), {x: np.ones((5, 11, 4))}
    plan = session.plan(fetches, feeds)
    assert [plan.device_of(inner[name])[-5:] for name in ("product", "state")] == ["CPU:0", "CPU:1"]
    assert "pinned" in plan.explain(inner["state"])
    assert sum(each.op == inner["product"].op.name for each in plan.transfers) == 11
    assert len(json.loads(plan.to_json())["segments"]) > 3
    trains_as_the_evaluator(session, x, fetches)
    assert any(":" in name for name in session._runner.variables.homes())


@pytest.mark.parametrize(
    "strategy",
    [
        lambda: df.distribute.MirroredStrategy(microbatches=2, shard_optimizer=True),
        lambda: df.distribute.ParameterServerStrategy(synchronous=False),
        lambda: df.distribute.PipelineStrategy(),
    ],
    ids=["mirrored", "servers", "pipeline"],
)
@pytest.mark.usefixtures("in_segments")
def test_every_strategy_trains_through_a_loop(local_session, strategy):
    x, fetches, _ = recurrent()
    session = local_session(devices=[NUMPY] * 2, strategy=strategy())
    trains_as_the_evaluator(session, x, fetches, (6, 6, 6))


@pytest.mark.usefixtures("in_segments")
def test_the_batch_stays_split_in_every_iteration(local_session):
    x, fetches, _ = recurrent()
    session = local_session(devices=[NUMPY] * 2, strategy=df.distribute.MirroredStrategy())
    trains_as_the_evaluator(session, x, fetches, (5, 5))
    plan = session.plan(fetches, {x: np.ones((5, 5, 4))})
    assert list(plan.shares.values()) == [3, 2]
    # The loss and the weights' gradient are all that the replicas exchange.
    assert {each.bytes for each in plan.transfers} <= {4, 64}
    # Before, inside and after each of the two loops, the first iterations included.
    assert len(json.loads(plan.to_json())["segments"]) == 5


@pytest.mark.usefixtures("in_segments")
def test_steady_loops_call_no_worker_and_lengths_share_their_plans(local_session, monkeypatch):
    monkeypatch.setattr(segment, "LARGEST_FETCHED", 16)
    x, fetches, inner = recurrent()
    session = local_session(devices=[NUMPY])
    for length in (9, 9, 20, 35, 47, 9):
        session.run(fetches, {x: np.ones((3, length, 4))})
    plans = [entry.computation for entry in session._device_set.plans._entries.values()]
    # Eight iterations at a time, and one.
    assert sum(inner["state"].op.name in plan.ops for plan in plans) == 2
    calls = calls_of(session, monkeypatch)
    session.run(fetches, {x: np.ones((3, 9, 4))})
    assert calls == []


def test_a_counted_loop_whose_shape_changes_shares_round_trips_and_plans(local_session):
    count, w = df.placeholder(df.int32, []), df.Variable(1.0)
    _, x = df.while_loop(
        lambda i, _: i < count,
        lambda i, x: (i + 1, df.concat([x, x[-1:] + w], 0)),
        (0, df.zeros([1])),
        shape_invariants=(df.TensorShape([]), df.TensorShape([None])),
    )
    session = local_session(devices=[NUMPY])
    assert session.run(x, {count: 83}).tolist() == list(range(84))
    assert session._runner.runs <= 1 + 83 // 8 + 83 % 8
    assert len(session._device_set.plans._entries) <= 5


@pytest.mark.parametrize("strategy", [None, df.distribute.MirroredStrategy])
@pytest.mark.parametrize("switch", ["", "early_sizes"])
def test_caches_that_a_variable_counts_cross_no_cut(local_session, monkeypatch, switch, strategy):
    monkeypatch.setenv("DATAFLOW_DISABLE", switch)
    x = entry = df.placeholder(df.float32, [64])
    for first in range(3):
        cache, length = df.Variable(df.zeros([1024, 64])), df.Variable(first)
        x = df.reduce_mean(cache[length].assign(x)[: length.assign_add(1)], 0)
    session, oracle = local_session(devices=[NUMPY] * 2, strategy=strategy and strategy()), Oracle()
    for _ in range(5):
        feeds = {entry: RNG.normal(size=64)}
        np.testing.assert_allclose(session.run(x, feeds), oracle.run(x, feeds), atol=1e-6)
    assert session.run(length) == 2 + 5
    assert session._runner.runs == 1 + 5 * (4 if switch else 2)
    assert any(map(is_hidden, session._runner.variables.homes())) == bool(switch)
    assert "runs on" in session.plan(x, feeds).explain(x)


def test_a_fed_predicate_makes_one_plan_for_each_way_that_it_goes(local_session):
    step, v = df.placeholder(df.int32, []), df.Variable(1.0)
    y = df.cond(df.equal(step % 3, 0), lambda: v.assign_add(1), lambda: v * 10)
    session = local_session(devices=[NUMPY])
    assert [session.run(y, {step: i}) for i in range(7)] == [2, 20, 20, 3, 30, 30, 4]
    assert len(session._device_set.plans._entries) == 2
    assert session._runner.runs == 7


def test_a_branch_on_the_step_count_leaves_the_model_in_one_segment(local_session):
    x, w = df.placeholder(df.float32, [None, 2]), df.Variable([[1.0], [2.0]])
    loss, step = df.reduce_sum(df.exp(x @ w)), df.train.get_or_create_global_step()
    rate = df.cond(step < 1, lambda: 0.0, lambda: 0.5)
    train = df.train.GradientDescentOptimizer(rate).minimize(loss, step)
    session, feeds = local_session(devices=[NUMPY]), {x: [[2.0, -1.0]]}
    assert [session.run([w, train], feeds)[0].tolist() for _ in range(3)][1:] == [
        [[1], [2]],
        [[0], [2.5]],
    ]
    assert session._runner.runs == 3


def test_a_plan_tells_of_both_branches_and_runs_neither(local_session):
    v, ops, calls = df.Variable(1.0), {}, []

    def branch(name, device):
        with df.device(f"/task:0/{device}"):
            ops[name] = v * 3
            ops["call"] = df.py_func(lambda x: calls.append(x) or x, [ops[name]], df.float32)
        return ops["call"]

    y = df.cond(v > 0, lambda: branch("a", "CPU:0"), lambda: branch("b", "CPU:1")) + v
    session = local_session(devices=[NUMPY] * 2)
    plan = session.plan(y)
    assert [plan.device_of(ops[x])[-1] for x in ("a", "b", "call")] == ["0", "1", "1"]
    assert "planned when a run reaches it" in plan.explain(y)
    assert calls == []
    assert session.run(y) == 4
    assert session.plan(y).device_of(y)


@pytest.mark.usefixtures("in_segments")
def test_each_segment_is_recorded(local_session, tmp_path):
    x, fetches, _ = recurrent()
    with local_session(devices=[NUMPY], logdir=tmp_path) as session:
        trains_as_the_evaluator(session, x, fetches, (9, 9))
    text = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert b"8 of the iterations of scan" in text


@pytest.mark.parametrize("on_devices", [False, True])
@pytest.mark.parametrize("disabled", ["", "worker_control"])
def test_an_endless_loop_ends_by_timeout_or_ctrl_c(
    local_session, on_devices, disabled, monkeypatch
):
    monkeypatch.setenv("DATAFLOW_DISABLE", disabled)
    v = df.Variable(0.0)
    step = (lambda x: x + v.assign_add(1)) if on_devices else (lambda x: x * 1)
    endless = df.while_loop(lambda x: x >= 0, step, [0.0 if on_devices else 0])
    session = local_session(devices=[NUMPY], timeout=0.3)
    with pytest.raises(df.errors.DeadlineExceededError):
        session.run(endless)
    assert session.run(v) == 0
    session = local_session(devices=[NUMPY])
    threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        session.run(endless)
    assert session.run(v) == 0


def test_functions_run_once_in_their_workers_and_a_death_mid_loop_counts_once(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(segment, "LARGEST_FETCHED", 16)
    x, calls, mark = df.placeholder(df.float32, [None]), [], tmp_path / "died"
    with df.device("/task:0/CPU:1"):
        pid, seen = df.py_func(
            lambda a: (os.getpid(), calls.append(len(a)) or calls), [x], [df.int64, df.int64]
        )
    failing = df.py_func(lambda: {}["missing"], [], df.int32)
    v = df.Variable(np.zeros(8, np.float32))

    def die_once(i):
        if i == 2 and not mark.exists():
            mark.touch()
            os.kill(os.getpid(), signal.SIGKILL)

    def body(i):
        with df.control_dependencies([v.assign_add(df.ones([8])), df.py_func(die_once, [i], [])]):
            return i + 1

    loop = df.while_loop(lambda i: i < 4, body, [0])
    with df.Session(devices=[NUMPY] * 2, strategy=df.distribute.MirroredStrategy()) as session:
        assert session.run(pid, {x: [1, 2, 3]}) == session.devices[1].pid != os.getpid()
        assert session.run(seen, {x: [1, 2]}).tolist() == [3, 2]
        with pytest.raises(KeyError, match=r"(?s)missing.*py_func .*test_segments.py:\d+"):
            session.run(failing)
        with pytest.warns(UserWarning, match="No step was lost"):
            session.run(loop)
        assert session.run(v).tolist() == [4] * 8


def test_what_ported_scripts_do_with_sessions(graph):
    class Interactive(InteractiveSession, LocalSession):
        pass

    config = df.ConfigProto(gpu_options=df.GPUOptions(per_process_gpu_memory_fraction=0.5))
    config.gpu_options.allow_growth = True
    a, b = df.placeholder(df.int32, [], name="a"), df.placeholder(df.int32, [])
    session = Interactive(devices=[NUMPY], config=config)
    assert df.get_default_session() is session
    assert (a - b).eval({(a, b): (5, 3)}) == (a - b).eval({"a:0": 3, b: 1}) == 2
    session.close()
    assert df.get_default_session() is None
