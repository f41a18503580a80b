"""Deaths of workers whose variables have no replica. The oracle is the same Session, undisturbed.

The workers are threads. A kill closes a worker's connections and fails its every later call.
"""

import os
import warnings

import numpy as np
import pytest

import dataflow as df
from dataflow.support import spool
from tests.workers.driver.test_interrupts import every_moment
from tests.workers.killing import Killer, lose_devices
from tests.workers.training import Training
from workers.driver.replay import feed_log, journal
from workers.driver.replay.feed_log import Room
from workers.planning.plans import Plans

pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
NUMPY = df.LogicalDevice("CPU", driver="numpy")
distribute = df.distribute
SPREADS = {
    "pipeline": lambda: distribute.PipelineStrategy(microbatches=2),
    "sharded optimiser": lambda: distribute.MirroredStrategy(shard_optimizer=True),
    "servers": lambda: distribute.ParameterServerStrategy(servers=2),
    "sharded": distribute.ShardedStrategy,
    "placed": lambda: None,
}
NO_STEP_LOST = "has died.*No step was lost"


@pytest.fixture
def opened(local_session):
    def open_session(model, spread="pipeline"):
        how = {"strategy": SPREADS[spread](), "deterministic": True}
        return local_session(graph=model.graph, devices=[NUMPY] * 3, **how)

    return open_session


@pytest.fixture
def often(monkeypatch):
    """A snapshot after every third step of a `Training`, and most values and feeds in files."""
    monkeypatch.setattr(journal, "_RUNS_PER_SNAPSHOT", 0)
    monkeypatch.setattr(journal, "_LEAST_BYTES", 3 * 12 * 8 * 4)
    monkeypatch.setattr(spool, "HEAP_BYTES", 0)
    monkeypatch.setattr(feed_log, "_ARRAY_BYTES", 500)
    monkeypatch.setattr(journal, "_SMALL_BYTES", 0)


def holders(session):
    return sorted({x for home in session._runner.variables.homes().values() for x in home.devices})


@pytest.mark.parametrize("spread", SPREADS)
def test_seeded_kills_leave_every_loss_and_weight_as_it_was(spread, opened, often):
    model, rng = Training(160), np.random.default_rng(len(spread))
    calm, session, replays = opened(model, spread), opened(model, spread), 0
    for number in range(24):
        expected = model.step(calm, number)
        if number % 2 == 0:
            np.testing.assert_array_equal(model.step(session, number), expected)
            continue
        Killer(session).in_next_step(rng.choice(holders(session)), rng.random())
        with pytest.warns(UserWarning, match=NO_STEP_LOST) as caught:
            np.testing.assert_array_equal(model.step(session, number), expected)
        replays += "from a snapshot" in str(caught[0].message)
        assert session._device_set.journal.runs <= 4
    assert replays >= 6
    np.testing.assert_array_equal(model.state(session), model.state(calm))


class Script:
    """Two plans in turn, effects, and writes from Python, on variables of two devices."""

    def __init__(self):
        self.graph, self.calls = df.Graph(), []
        with self.graph.as_default():
            df.set_random_seed(2)
            self.x = df.placeholder(df.float32, [None])
            rows = df.data.Dataset.from_tensor_slices(np.arange(100, dtype=np.float32))
            drawn = df.data.make_one_shot_iterator(rows).get_next()
            with df.device("CPU:0"):
                self.a = df.Variable(np.ones(2000, np.float32), name="a")
            with df.device("CPU:1"):
                self.b = df.Variable(df.random_normal([2000]), name="b")
                self.frozen = df.Variable(np.full(2000, 0.5, np.float32), name="frozen")
            mixed = self.a * self.frozen + df.sin(self.b) + df.reduce_sum(self.x)
            said = df.py_func(self._note, [df.reduce_mean(mixed)], df.float32)
            with df.control_dependencies([df.print("step", drawn)]):
                self.first = self.b.assign(df.tanh(mixed) + df.reshape(said, []) + drawn)
            noise = df.random_uniform([2000]) * df.reduce_sum(self.x)
            self.second = self.a.assign(df.cos(self.a + self.b) + noise)
            self.saver = df.train.Saver([self.a, self.b])

    def _note(self, mean):
        self.calls.append(mean)
        return np.float32(len(self.calls) % 3)

    def play(self, session, folder, before=lambda _: None):
        self.calls, rows, seen = [], np.zeros(9, np.float32), []
        for number in range(9):
            before(number)
            # Of another length each time, and changed by the caller afterwards.
            rows += 0.01
            seen += session.run(
                [self.second if number % 2 else self.first], {self.x: rows[number:]}
            )
            if number == 1:
                path = self.saver.save(session, folder / "model")
            elif number == 2:
                self.a.load(np.full(2000, 3, np.float32), session)
            elif number == 3:
                lent = np.full(2000, 0.25, np.float32)
                session._copy_to_variables({"frozen": lent})
            elif number == 4:
                self.saver.restore(session, path)
                os.remove(f"{path}.safetensors")
            elif number == 5:
                lent[:] = 2
                session._copy_to_variables({"frozen": lent, "b": lent})
        return np.array([*seen, *session.run([self.a, self.b, self.frozen])]), self.calls


@pytest.mark.parametrize("device", [0, 1])
def test_a_replay_repeats_no_effect_and_honours_the_scripts_writes(
    device, local_session, tmp_path, capfd, monkeypatch
):
    monkeypatch.setattr(spool, "HEAP_BYTES", 0)
    script = Script()
    opened = lambda: local_session(graph=script.graph, devices=[NUMPY] * 2)  # noqa: E731
    expected, calls = script.play(opened(), tmp_path)
    printed = capfd.readouterr().err
    assert len(calls) == printed.count("step") == 5
    for deaths in ({3}, {4}, {6}, {8}, set(range(1, 9))):
        session = opened()

        def kill(number, session=session, deaths=deaths):
            if number in deaths:
                Killer(session).now(device)

        with pytest.warns(UserWarning, match=NO_STEP_LOST):
            found = script.play(session, tmp_path, kill)
        np.testing.assert_equal(found, (expected, calls))
        assert capfd.readouterr().err == printed


def test_a_replay_of_equal_layers_has_all_their_feeds_and_no_unread_one(local_session):
    unread, hidden = df.placeholder(df.float32, [None]), df.ones([4, 8])
    scales = [df.placeholder(df.float32, []) for _ in range(8)]
    for scale in scales:
        hidden = df.tanh(hidden @ df.Variable(df.random_normal([8, 8], seed=1))) * scale
    step = df.train.GradientDescentOptimizer(0.1).minimize(df.reduce_mean(hidden))
    calm, session = (local_session(devices=[NUMPY] * 2, deterministic=True) for _ in range(2))
    for number in range(1, 6):
        feeds = {unread: np.ones(number * 100)} | {x: 1 + n / number for n, x in enumerate(scales)}
        calm.run(step, feeds)
        session.run(step, feeds)
    Killer(session).now(holders(session)[0])
    with pytest.warns(UserWarning, match="a snapshot and 5 runs"):
        found = session.run(df.global_variables())
    np.testing.assert_equal(found, calm.run(df.global_variables()))


def test_a_run_that_failed_is_not_replayed(local_session):
    index = df.placeholder(df.int32, [])
    with df.device("CPU:1"):
        total = df.Variable(0.0)
        step = total.assign_add(df.gather([1.0, 2.0], index))
    session = local_session(devices=[NUMPY] * 2)
    for fails_last in False, True:
        session.run(step, {index: 0})
        with pytest.raises(df.errors.InvalidArgumentError):
            session.run(step, {index: 7})
        if not fails_last:
            session.run(step, {index: 1})
        Killer(session).now(1)
        with pytest.warns(UserWarning, match=NO_STEP_LOST):
            assert session.run(total) == 3 + fails_last


def test_a_second_death_in_the_replay_and_a_third_in_a_snapshot(opened, often):
    model = Training(160)
    calm, session = opened(model), opened(model)
    expected = [model.step(calm, number) for number in range(8)]
    killer = Killer(session)
    for number in range(8):
        if number == 2:
            killer.now(0)
            killer.before_run(2, holders(session)[-1])
        elif number == 6:
            killer.when_called(0, "read_variables")
        with warnings.catch_warnings(record=True, action="always") as caught:
            np.testing.assert_array_equal(model.step(session, number), expected[number])
        assert len(caught) == {2: 2, 6: 1}.get(number, 0)
    np.testing.assert_array_equal(model.state(session), model.state(calm))


@pytest.mark.parametrize(
    ("spread", "needs_ints"), [*((x, False) for x in SPREADS), ("pipeline", True)]
)
def test_the_replay_is_planned_again_for_the_devices_that_are_left(
    spread, needs_ints, opened, monkeypatch
):
    def of(plans, key, computation, sizes=(), real=Plans.of):
        if sizes and needs_ints and session._runner.variables.awaits_replay:
            range(computation.feed_types[0].shape[0])
        return real(plans, key, computation, sizes)

    monkeypatch.setattr(Plans, "of", of)
    model = Training()
    calm, session = opened(model, spread), opened(model, spread)
    for number in range(6):
        if number == 4:
            lose_devices(session, holders(session)[:1])
        # Sizes become symbolic.
        feeds = {model.x: np.random.default_rng(number).random((12 + 2 * number, 8), np.float32)}
        calm.run(model.update, feeds)
        with warnings.catch_warnings(record=True, action="always") as caught:
            session.run(model.update, feeds)
        assert ["goes on without" in str(x.message) for x in caught] == [True] * (number == 4)
    assert len(session.devices) == 2
    np.testing.assert_allclose(model.state(session), model.state(calm), rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("remedy", ["devices", "restore"])
def test_a_replay_that_does_not_fit_waits_for_devices_or_a_checkpoint(
    remedy, local_session, tmp_path
):
    variables = [df.Variable(df.ones([30_000])) for _ in range(2)]
    steps, saver = [x.assign_add(df.ones([30_000])).op for x in variables], df.train.Saver()
    small = df.LogicalDevice("CPU", driver="numpy", memory_limit=200_000)
    session = local_session(devices=[small] * 2)
    session.run(steps)
    path = saver.save(session, tmp_path / "model")
    session.run(steps)
    lose_devices(session, [1])
    with pytest.warns(UserWarning, match="goes on without"):
        for _ in range(2):
            with pytest.raises(df.errors.ResourceExhaustedError, match="Call `update_devices`"):
                session.run(variables[0])
    if remedy == "devices":
        session.update_devices([NUMPY])
    else:
        saver.restore(session, path)
    assert [session.run(x)[0] for x in variables] == [2 + (remedy == "devices")] * 2


@pytest.mark.parametrize("stride", [61, pytest.param(3, marks=pytest.mark.long)])
@pytest.mark.parametrize("moment", ["step", "step with large feeds", "recovery"])
@pytest.mark.filterwarnings("ignore:.*has died")
def test_ctrl_c_in_a_logged_step_or_in_a_replay(moment, stride, local_session, monkeypatch):
    monkeypatch.setattr(journal, "_RUNS_PER_SNAPSHOT", 0)
    monkeypatch.setattr(journal, "_LEAST_BYTES", 8)
    if "large" in moment:
        monkeypatch.setattr(journal, "_SMALL_BYTES", 0)
    x, variables = df.placeholder(df.float32, []), []
    for device in range(2):
        with df.device(f"CPU:{device}"):
            variables.append(df.Variable(0.0))
    step, session = [v.assign_add(x).op for v in variables], local_session(devices=[NUMPY] * 2)
    session.run(step, {x: 1})
    total = 1
    if moment == "recovery":
        Killer(session).now(1)
        stride *= 12
    for _ in every_moment(lambda: session.run(step, {x: 1}), stride // 4 + 1):
        seen = session.run(variables)
        assert seen in ([total] * 2, [total + 1] * 2)
        Killer(session).now(1)
        assert session.run(variables) == seen
        session.run(step, {x: 2})
        total = seen[0] + 2
        if moment == "recovery":
            Killer(session).now(1)


def test_snapshots_go_to_memory_or_else_to_nameless_files_or_are_given_up(
    opened, often, monkeypatch, tmp_path
):
    def files():
        links = (f"/proc/self/fd/{x}" for x in os.listdir("/proc/self/fd"))
        return [x for x in links if os.path.exists(x) and str(tmp_path) in os.readlink(x)]

    monkeypatch.setattr(spool, "folder", lambda: str(tmp_path))
    model = Training(160)
    for room in Room(1 << 30, 1 << 30), Room(0, 1 << 30), Room(0, 0):
        monkeypatch.setattr(journal, "spare_room", lambda _=0, room=room: room)
        session = opened(model)
        with warnings.catch_warnings(record=True, action="always") as caught:
            model.step(session, 0)
        assert ["no room for snapshots" in str(x.message) for x in caught] == [True] * (
            room == (0, 0)
        )
        for number in range(7):
            model.step(session, number)
        assert len(files()) == 2 * (room == (0, 1 << 30)) and os.listdir(tmp_path) == []
        if room == (0, 0):
            Killer(session).now(holders(session)[0])
            with pytest.raises(df.errors.UnavailableError, match="No replica held"):
                model.step(session, 0)
        session.close()
        assert files() == []


def test_replicas_log_nothing_and_the_switch_turns_the_log_off(local_session, monkeypatch):
    model = Training()
    for strategy, switch, runs in (
        (distribute.MirroredStrategy(), "", 0),
        (distribute.ParameterServerStrategy(backup_workers=1), "", 0),
        (distribute.PipelineStrategy(), "", 2),
        (distribute.PipelineStrategy(), "snapshots", 0),
    ):
        monkeypatch.setenv("DATAFLOW_DISABLE", switch)
        session = local_session(graph=model.graph, devices=[NUMPY] * 3, strategy=strategy)
        for _ in range(2):
            session.run(model.update, {model.x: np.ones((12, 8))})
            model.state(session)
        assert session._device_set.journal.runs == runs


def test_a_snapshot_waits_until_it_costs_little_or_the_log_is_full(opened, monkeypatch):
    monkeypatch.setattr(journal, "_LEAST_BYTES", 0)
    monkeypatch.setattr(journal, "_MOST_BYTES", 6 * 12 * 8 * 4)
    monkeypatch.setattr(journal, "_BYTES_PER_SECOND", 1)
    model = Training()
    session, runs = opened(model), []
    for number in range(7):
        model.step(session, number)
        runs.append(session._device_set.journal.runs)
    assert runs == [1, 2, 3, 4, 5, 6, 1]


@pytest.mark.parametrize(("seconds", "expected"), [(1e9, [1, 2, 3, 1, 2]), (0, [1, 2, 3, 4, 5])])
def test_a_snapshot_that_costs_less_than_the_file_starts_the_array_again(
    seconds, expected, opened, monkeypatch
):
    monkeypatch.setattr(journal, "_LEAST_BYTES", 0)
    monkeypatch.setattr(journal, "_RUNS_PER_SNAPSHOT", 1e9)
    monkeypatch.setattr(feed_log, "_ARRAY_BYTES", 3 * 12 * 8 * 4 + 8)
    monkeypatch.setattr(feed_log, "_FILE_EXTRA_SECONDS_PER_BYTE", seconds)
    model = Training()
    session, runs = opened(model), []
    for number in range(5):
        model.step(session, number)
        runs.append(session._device_set.journal.runs)
    assert runs == expected
