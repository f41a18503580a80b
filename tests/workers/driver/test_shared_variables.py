"""Replicas on one host keep one copy of a large variable. The oracle keeps one for each."""

import ctypes
import mmap
import os
import signal

import numpy as np
import pytest

import dataflow as df
from tests.workers.driver.test_interrupts import every_moment
from tests.workers.driver.test_recovery import PHASES, in_worker, plant, undisturbed
from tests.workers.training import Training
from workers.runtime.divided import LOGS
from workers.transport.base import EDGE

# The weights are then large enough, and their rows are ragged.
WIDTH = 4099
SHARED = {"first", "second"}


@pytest.fixture
def threads(monkeypatch):
    monkeypatch.setenv("DATAFLOW_DISABLE", "ray")


def shared(session):
    return session._runner.variables.shared.spans.keys() - {LOGS}


def with_copies(monkeypatch, function, *arguments, **options):
    with monkeypatch.context() as patch:
        patch.setenv("DATAFLOW_DISABLE", f"{os.getenv('DATAFLOW_DISABLE', '')},shared_variables")
        return function(*arguments, **options)


def crash_within(session, device, fraction, which):
    """Has a worker die at a store that far through its part of a variable, in its next step."""

    def protect(worker_session):
        _, executor = list(worker_session._executors.items())[-1]
        names = sorted(worker_session._spans.keys() - {LOGS})
        memory = worker_session._variables[names[which % len(names)]].memory.hostbuf
        offset = int(memory.nbytes * (device + 0.1 + 0.8 * fraction) / 2) & -mmap.PAGESIZE
        page = ctypes.c_void_p(memory.ctypes.data + offset)

        def act():
            libc = ctypes.CDLL(None)
            libc.signal(signal.SIGSEGV, None)
            libc.prctl(4, 0)  # PR_SET_DUMPABLE: no core file
            libc.mprotect(page, mmap.PAGESIZE, mmap.PROT_READ)

        executor._actions.insert(0, act)

    in_worker(session, device, protect)


@pytest.mark.parametrize("devices", [2, 3])
def test_sharing_changes_no_bit(devices, threads, monkeypatch):
    model = Training(WIDTH)
    expected, final = with_copies(monkeypatch, undisturbed, model, 3, devices=devices)
    with model.open(devices=devices) as session:
        np.testing.assert_array_equal([model.step(session, n) for n in range(3)], expected)
        np.testing.assert_array_equal(model.state(session), final)
        assert shared(session) > SHARED and len(shared(session)) == 6
    alone = undisturbed(model, 3, devices=1, strategy=None)[0]
    np.testing.assert_allclose(expected, alone, rtol=2e-3, atol=2e-3)


def test_under_the_gpu_schedule_updates_are_left_whole(threads, monkeypatch):
    monkeypatch.setenv("DATAFLOW_SCHEDULE", "gpu")
    sizes = 1 << 16, 1 << 17
    with df.Graph().as_default():
        x, weights = df.placeholder("float32", (2,)), [df.Variable(np.ones(n, "f")) for n in sizes]
        step = [w.assign(w + df.reduce_sum(x)).op for w in weights]
        with df.Session(devices=2, strategy=df.distribute.MirroredStrategy()) as session:
            session.run(df.global_variables_initializer())
            session.run(step, {x: [1, 2]})
            assert [set(w) for w in session.run(weights)] == [{4}, {4}]


@pytest.mark.parametrize("kills", [4, pytest.param(40, marks=pytest.mark.long)])
def test_seeded_deaths_in_the_middle_of_an_update_lose_no_step(kills):
    model, rng = Training(WIDTH), np.random.default_rng(kills)
    expected, final = undisturbed(model, 2 * kills, devices=2)
    with model.open(devices=2) as session:
        for kill in range(kills):
            np.testing.assert_array_equal(model.step(session, 2 * kill), expected[2 * kill])
            assert shared(session) > SHARED
            victim = kill % 2
            if kill % 4 >= 2:
                plant(session, victim, rng.choice(PHASES[1:]), rng.random())
            else:
                crash_within(session, victim, rng.random(), rng.integers(6))
            with pytest.warns(UserWarning, match=f"CPU:{victim} .* has died.*No step was lost"):
                got = model.step(session, 2 * kill + 1)
            np.testing.assert_array_equal(got, expected[2 * kill + 1])
        np.testing.assert_array_equal(model.state(session), final)


def test_a_replica_that_never_heard_the_decision_still_commits():
    def die_after_one_decision(worker_session):
        post, (assignment,) = worker_session.transport.post, worker_session._assignments.values()

        def post_once(destination, kind, run, subject, payload):
            post(destination, kind, run, subject, payload)
            if kind == EDGE and subject in assignment.decisions:
                os.kill(os.getpid(), signal.SIGKILL)

        worker_session.transport.post = post_once

    model = Training(WIDTH)
    expected, final = undisturbed(model, 3, devices=3)
    with model.open(devices=3) as session:
        model.step(session, 0)
        assert shared(session) > SHARED
        in_worker(session, 0, die_after_one_decision)
        with pytest.warns(UserWarning, match="has died.*No step was lost"):
            np.testing.assert_array_equal([model.step(session, n) for n in (1, 2)], expected[1:])
        np.testing.assert_array_equal(model.state(session), final)


def test_a_step_that_fails_changes_nothing(threads):
    rng = np.random.default_rng(0)
    ids, scale = df.placeholder(df.int32, [None]), df.placeholder(df.float32, [None, 1])
    table = df.Variable(rng.standard_normal((50, 8), np.float32))
    weights = df.Variable(rng.standard_normal((8, WIDTH), np.float32), name="weights")
    outputs = df.matmul(df.gather(table, ids), weights) * scale
    step = df.train.MomentumOptimizer(0.1, 0.9).minimize(
        df.reduce_mean(df.square(df.check_numerics(outputs, "outputs")))
    )
    good, variables = {ids: np.arange(4), scale: np.ones((4, 1))}, df.global_variables()
    with df.Session(devices=2, strategy=df.distribute.MirroredStrategy()) as session:
        session.run(step, good)
        before = session.run(variables)
        for bad in ({ids: [0, 1, 2, 50]}, {scale: [[np.nan], [1], [1], [1]]}):
            with pytest.raises(df.errors.InvalidArgumentError):
                session.run(step, good | bad)
            np.testing.assert_equal(session.run(variables), before)
        session.run(step, good)
        assert "weights" in shared(session) and np.mean(session.run(weights) != before[1]) > 0.9


def test_a_variable_stops_being_shared_once_a_plan_writes_it_whole(threads, monkeypatch):
    def state():
        with model.open(devices=2) as session:
            model.step(session, 0)
            before = shared(session)
            session.run(nudge)
            model.step(session, 1)
            return model.state(session), before - shared(session)

    model = Training(WIDTH)
    with model.graph.as_default():
        nudge = model.variables[0].scatter_add(df.IndexedSlices(df.ones([1, WIDTH]), [3]))
    (got, private), (expected, _) = state(), with_copies(monkeypatch, state)
    np.testing.assert_array_equal(got, expected)
    assert "first" in private and "second" not in private


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_an_interrupted_step_is_applied_to_every_part_or_to_none(threads):
    x, count = df.placeholder(df.float32, [None]), df.Variable(0.0)
    large = df.Variable(df.zeros([8, WIDTH]), name="large")
    step = [each.assign(each + df.reduce_mean(x)).op for each in (count, large)]
    with df.Session(devices=2, strategy=df.distribute.MirroredStrategy()) as session:
        session.run(step, {x: np.ones(4)})
        assert shared(session) == {"large"}
        for _ in every_moment(lambda: session.run(step, {x: np.ones(4)}), 3):
            np.testing.assert_array_equal(*session.run([large, count]))
