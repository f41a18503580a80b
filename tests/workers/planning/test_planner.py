"""Placement through a Session: memory, variables' homes, and what real steps change."""

import json
import warnings
from dataclasses import replace

import numpy as np
import pytest

import dataflow as df
from placement.placer import place
from placement.placer.search.solve import solve
from placement.topology import DriverCosts, Link, Rates, Topology
from tests.dataflow.oracle import Oracle
from tests.placement.models import Deep, chain
from tests.system.random_graphs import RandomGraph
from workers.driver import sampling
from workers.driver.runner import Runner
from workers.planning import planner


def cpus(count, **terms):
    return [df.LogicalDevice("CPU", driver="numpy", **terms)] * count


@pytest.fixture
def apart(monkeypatch):
    """Lets the placer believe that no two devices share a core, however few this machine has."""
    monkeypatch.setattr("workers.devices.cores.usable", lambda: (0, 1))


def predicted_peaks(plan):
    return [device["peak_bytes"] for device in json.loads(plan.to_json())["devices"]]


def test_a_model_beyond_one_devices_limit_trains_on_two_and_matches_one(local_session):
    model = Deep()
    limit = int(model.state_bytes * 0.9)
    limited = df.LogicalDevice("CPU", memory_limit=limit)
    with pytest.raises(df.errors.ResourceExhaustedError, match=f"{limit:,}"):
        local_session(devices=[limited]).run(model.step, model.feeds())
    one, two = local_session(devices=1), local_session(devices=[limited] * 2)
    for batch in (8, 8, 8, 5, 8):
        for fetches in (model.step, [model.loss]):
            wanted, got = (x.run(fetches, model.feeds(batch))[0] for x in (one, two))
            assert got == pytest.approx(wanted, rel=1e-4)
    for ours, theirs in zip(two.run(model.weights), one.run(model.weights), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-6)
    assert max(two._runner.peak_bytes()) <= limit


@pytest.mark.parametrize("kind", ["CPU", "GPU"])
@pytest.mark.parametrize("how", ["one device", "spread", "mirrored"])
def test_the_predicted_peak_is_never_below_the_real_one(local_session, simulated_gpus, kind, how):
    simulated_gpus(2)
    model = Deep(32, 4)
    limit = int(model.state_bytes * 1.2) if how == "spread" else None
    session = local_session(
        devices=[df.LogicalDevice(kind, memory_limit=limit)] * (1 if how == "one device" else 2),
        strategy=df.distribute.MirroredStrategy() if how == "mirrored" else None,
    )
    predicted = predicted_peaks(session.plan(model.step, model.feeds(3)))
    for _ in range(2):
        session.run(model.step, model.feeds(3))
    for real, peak in zip(session._runner.peak_bytes(), predicted, strict=True):
        # A CPU device's edges lie in the transport's memory, which the executor does not count.
        assert 0 < real == peak if kind == "GPU" else 0 < real <= peak


def test_a_tensor_larger_than_the_device_is_refused_and_a_smaller_batch_runs(local_session):
    x = df.placeholder(df.float32, [None, 1])
    wide = df.matmul(x, df.Variable(np.ones((1, 1000), np.float32)), name="wide")
    session = local_session(devices=cpus(2, memory_limit=1_000_000))
    words = r"matmul 'wide' \(test_planner.py:\d+\) needs 4,000,000 bytes .*CPU:\d.* 1,000,000"
    with pytest.raises(df.errors.ResourceExhaustedError, match=words):
        session.run(wide, {x: np.ones((1000, 1))})
    assert session.run(wide, {x: np.ones((10, 1))}).sum() == 10_000


def test_an_assignment_is_seen_from_another_device_every_time(local_session):
    with df.device("CPU:0"):
        v = df.Variable(5.0)
        seven = df.assign(v, 7.0)
    with df.device("CPU:1"), df.control_dependencies([seven]):
        eight = v + 1.0
    session = local_session(devices=cpus(2))
    assert [session.run(eight) for _ in range(5)] == [8] * 5
    assert session.plan(eight).device_of(eight).endswith("CPU:1")


class Towers:
    """Two independent towers, which train fastest on a device each."""

    def __init__(self):
        (a, left), (b, right) = (chain(256, 4, seed=seed) for seed in range(2))
        self.matrices, self.ends = (a, b), (left, right)
        self.loss = df.reduce_mean(df.square(left)) + df.reduce_mean(df.square(right))
        self.step = df.train.GradientDescentOptimizer(1e-3).minimize(self.loss)


def homes(session, variables):
    known = session._runner.variables.homes()
    return [known[variable.op.name].devices for variable in variables]


@pytest.mark.parametrize("first", ["read", "assign", "evaluate"])
def test_an_earlier_light_plan_does_not_freeze_a_bad_placement(local_session, apart, first):
    towers, session = Towers(), local_session(devices=cpus(2), deterministic=True)
    light = {
        "read": towers.matrices,
        "assign": [df.assign(x, x * 0.5) for x in towers.matrices],
        "evaluate": towers.ends[0] @ towers.matrices[1],
    }[first]
    session.run(light)
    assert len(set(homes(session, towers.matrices))) == 1
    session.run(towers.step)
    assert sorted(homes(session, towers.matrices)) == [(0,), (1,)]
    moves = session._runner.variables.version
    for _ in range(3):
        session.run(light)
        session.run(towers.step)
    assert session._runner.variables.version == moves


def test_a_new_batch_size_keeps_the_placement(local_session):
    model = Deep()
    session = local_session(devices=cpus(2, memory_limit=model.state_bytes))
    session.run(model.step, model.feeds(8))
    moves = session._runner.variables.version
    for batch in (3, 9, 1, 8):
        session.run(model.step, model.feeds(batch))
    assert session._runner.variables.version == moves


@pytest.fixture
def slow_second_device(monkeypatch):
    """Every step is timed, and reports the predicted times, twenty times over for device 1."""
    monkeypatch.setattr(sampling, "_LEAST_INTERVAL", 0.0)
    monkeypatch.setattr(sampling, "_INTERVAL_PER_SECOND_SPENT", 0)
    monkeypatch.setattr(planner, "_PAUSE_PER_SECOND_SPENT", 0)

    def slow_down(plan):
        real = Runner.times
        spans = plan._simulation.steps
        made_up = {d: np.array(spans[d]) * (20 if d else 1) for d in spans}
        monkeypatch.setattr(Runner, "times", lambda x: made_up if len(real(x)) == 2 else real(x))

    return slow_down


@pytest.mark.parametrize("deterministic", [False, True])
def test_measured_times_move_work_off_a_slow_device(
    local_session, apart, slow_second_device, deterministic
):
    towers = Towers()
    session = local_session(devices=cpus(2), deterministic=deterministic)
    oracle, fetches = local_session(devices=cpus(1)), [towers.loss, towers.step]
    before = session.plan(fetches)
    slow_second_device(before)
    for _ in range(7):
        assert session.run(fetches)[0] == pytest.approx(oracle.run(fetches)[0], rel=1e-4)
    after = session.plan(fetches)
    assert (after is before) == deterministic
    assert sorted(homes(session, towers.matrices)) == [(0,), (1 if deterministic else 0,)]
    assert json.loads(after.to_json())["costs"] == ("nominal" if deterministic else "measured")


def test_a_listener_hears_of_the_second_run_and_then_seldom(local_session, monkeypatch):
    monkeypatch.setattr(sampling, "_LEAST_INTERVAL", 1e6)
    _, end = chain(8)
    session, heard = local_session(devices=cpus(1)), []
    session._device_set.sampler.listeners.append(heard.append)
    for _ in range(5):
        session.run(end)
    (sample,) = heard
    assert (sample.run, sample.plan) == (1, session.plan(end))
    assert len(sample.steps[0]) == len(sample.plan._schedule.programs[0].steps)
    assert sample.start <= sample.steps[0].min() < sample.steps[0].max() <= sample.end


def test_the_note_about_mirroring_comes_once(local_session, apart):
    model, session = Deep(256, 3), local_session(devices=cpus(2))
    with pytest.warns(UserWarning, match="MirroredStrategy") as caught:
        session.plan(model.step, model.feeds(4096))
    assert caught[0].filename == __file__
    with warnings.catch_warnings(action="error"):
        session.plan(model.step, model.feeds(16384))


def pretend(monkeypatch, rates):
    """Deterministic Sessions believe that their devices have these rates, and fast links."""

    def topology(bindings):
        devices = tuple(replace(x.device, rates=rates, processors=frozenset()) for x in bindings)
        return Topology(devices, Link(1e-6, 1e9, 1e-6), driver=DriverCosts(1e-6, 1e-6))

    monkeypatch.setattr("workers.config.nominal", topology)


SLOW_BUT_FOR_LAUNCHES = replace(Rates().times(1e-4), launch_seconds=1e-6)


def test_tasks_that_share_one_launch_are_not_spread(local_session, monkeypatch):
    """The search charges a launch for each task, and so sees a gain that fusion takes away."""
    pretend(monkeypatch, Rates(launch_seconds=1e-3))
    x = df.placeholder(df.float32, [4])
    shared = df.exp(x)
    fetches = [shared, *(df.tanh(shared + number) for number in range(14))]
    plan = local_session(devices=cpus(8), deterministic=True).plan(fetches, {x: np.ones(4)})
    assert len(set(map(plan.device_of, fetches))) == 1


@pytest.mark.filterwarnings("ignore:.*MirroredStrategy")
@pytest.mark.parametrize("strategy", [None, df.distribute.AutoStrategy()], ids=str)
def test_a_near_size_keeps_its_placement_with_no_search(local_session, monkeypatch, strategy):
    pretend(monkeypatch, SLOW_BUT_FOR_LAUNCHES)
    model, searches = Deep(16, 2), []
    session = local_session(devices=cpus(2), deterministic=True, strategy=strategy)
    monkeypatch.setattr(
        place, "solve", lambda *given, **named: searches.append(1) or solve(*given, **named)
    )
    session.plan(model.step, model.feeds(38))
    first = session.plan(model.step, model.feeds(40))
    searches.clear()
    near = session.plan(model.step, model.feeds(42))
    assert not searches and len(near._schedule.programs) == 2
    assert list(map(near.device_of, model.weights)) == list(map(first.device_of, model.weights))
    assert near.explain(model.loss)
    far = session.plan(model.step, model.feeds(400))
    assert searches if strategy is None else far._decided.rivals != first._decided.rivals


@pytest.mark.filterwarnings("ignore:.*MirroredStrategy")
@pytest.mark.parametrize("seed", range(8, 20))
def test_random_graphs_spread_by_cost_agree_with_numpy(local_session, monkeypatch, seed):
    pretend(monkeypatch, SLOW_BUT_FOR_LAUNCHES)
    session = local_session(devices=cpus(3), deterministic=True, allow_soft_placement=seed % 2)
    graph = RandomGraph(seed, [device.name for device in session.devices], seed % 3 * 0.05)
    for ours, theirs in zip(graph.three_runs(session), graph.three_runs(Oracle()), strict=True):
        for actual, expected in zip(ours, theirs, strict=True):
            if expected is not None:
                np.testing.assert_allclose(actual, expected, rtol=1e-7, atol=1e-9)
    plans = [
        json.loads(entry.plan.to_json()) for entry in session._device_set.plans._entries.values()
    ]
    assert any(len(plan["programs"]) > 1 for plan in plans)
    for op in (op for plan in plans for op in plan["ops"]):
        if op["request"]:
            assert op["reason"]["kind"] in ("pinned", "hint_kept", "merged", "no_work"), op
