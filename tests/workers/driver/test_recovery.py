"""Workers that die or stop, on one host. The oracle is the same Session, undisturbed."""

import os
import signal
import threading
import time

import numpy as np
import psutil
import pytest

import dataflow as df
from placement.dashboard.causes import whole_run
from placement.dashboard.reader import Logs
from placement.schedule.program import Commit, Recv, Send
from tests.workers.training import Training
from workers.driver.loader import Loader
from workers.transport.base import EDGE

PHASES = ("compute", "all-reduce", "agreement", "update")
NUMPY = df.LogicalDevice("CPU", driver="numpy")


def in_worker(session, device, function):
    """Calls `function` with the Session's WorkerSession, in the worker's process."""
    import ray

    worker_group = session._runner.worker_group
    number, actor = worker_group.session, worker_group.handles[device].actor
    return ray.get(actor.__ray_call__.remote(lambda x: function(x._inner._worker_sessions[number])))


def plant(session, device, phase, fraction, deed=None):
    """Has a worker kill itself that far through a phase of its next step."""

    def insert(worker_session):
        plan, executor = list(worker_session._executors.items())[-1]
        steps, edges = (
            worker_session._assignments[plan].program.steps,
            worker_session._assignments[plan].edges,
        )
        messages = [(n, x) for n, x in enumerate(steps) if isinstance(x, Send | Recv)]
        first = next(n for n, x in messages if edges[x.edge].argument is None)
        vote = next(n for n, x in messages if x.value is None)
        commit = next(n for n, x in enumerate(steps) if isinstance(x, Commit))
        bounds = [sum(map(len, executor._steps[:n])) for n in (0, first, vote, commit)]
        start, end = [*bounds, len(executor._actions)][PHASES.index(phase) :][:2]
        act = deed or (lambda: os.kill(os.getpid(), signal.SIGKILL))
        executor._actions.insert(start + int(fraction * (end - start + 1)), act)

    in_worker(session, device, insert)


def undisturbed(model, steps, **arguments):
    with model.open(**arguments) as session:
        return [model.step(session, number) for number in range(steps)], model.state(session)


def stop(pid):
    os.kill(pid, signal.SIGSTOP)
    while psutil.Process(pid).status() != psutil.STATUS_STOPPED:
        time.sleep(0.01)


@pytest.mark.parametrize(
    ("transport", "kills", "strategy"),
    [
        ("auto", 8, "Mirrored"),
        ("auto", 4, "Sharded"),
        ("ray", 4, "Mirrored"),
        pytest.param("auto", 44, "Mirrored", marks=pytest.mark.long),
        pytest.param("auto", 16, "Pipeline", marks=pytest.mark.long),
        pytest.param("ray", 8, "Mirrored", marks=pytest.mark.long),
        pytest.param("ray", 8, "Sharded", marks=pytest.mark.long),
    ],
)
def test_seeded_kills_leave_every_loss_and_weight_as_it_was(transport, kills, strategy, capfd):
    model, rng = Training(), np.random.default_rng(kills)
    how = {"transport": transport, "strategy": getattr(df.distribute, f"{strategy}Strategy")()}
    # A timed step would pass over the planted kill.
    how["deterministic"] = True
    expected, final = undisturbed(model, 2 * kills, devices=2, **how)
    with model.open(devices=2, **how) as session:
        for kill in range(kills):
            np.testing.assert_array_equal(model.step(session, 2 * kill), expected[2 * kill])
            victim, before = kill // 4 % 2, [device.pid for device in session.devices]
            plant(session, victim, PHASES[kill % 4], rng.random())
            with pytest.warns(UserWarning, match=f"CPU:{victim} .* has died.*No step was lost"):
                got = model.step(session, 2 * kill + 1)
            np.testing.assert_array_equal(got, expected[2 * kill + 1])
            assert [x.pid in before for x in session.devices] == [victim != 0, victim != 1]
        np.testing.assert_array_equal(model.state(session), final)
    assert "A worker died" not in "".join(capfd.readouterr())


def test_a_leader_that_tells_only_one_replica_to_commit_and_a_second_death(tmp_path):
    def die_after_one_decision(worker_session):
        post, (assignment,) = worker_session.transport.post, worker_session._assignments.values()

        def post_once(destination, kind, run, subject, payload):
            post(destination, kind, run, subject, payload)
            if kind == EDGE and subject in assignment.decisions:
                os.kill(os.getpid(), signal.SIGKILL)

        worker_session.transport.post = post_once

    def die_when_read(worker_session):
        worker_session.read_variables = lambda *_: os.kill(os.getpid(), signal.SIGKILL)

    model = Training()
    expected, final = undisturbed(model, 4, devices=[NUMPY] * 3)
    with model.open(devices=[NUMPY] * 3, logdir=tmp_path) as session:
        for number in range(4):
            if number % 2 == 0:
                np.testing.assert_array_equal(model.step(session, number), expected[number])
                continue
            in_worker(session, 0, die_after_one_decision)
            if number == 3:
                # The only replica that committed is lost too, so the step is made again.
                in_worker(session, 1, die_when_read)
            with pytest.warns(UserWarning, match="has died"):
                np.testing.assert_array_equal(model.step(session, number), expected[number])
        np.testing.assert_array_equal(model.state(session), final)
    found = whole_run(Logs(tmp_path).runs()[0]).findings
    assert any(x.text.startswith("Recovering from the loss of workers took") for x in found)


def test_state_with_no_replica_is_named_and_a_restore_brings_the_session_back(tmp_path):
    model = Training()
    expected, final = undisturbed(model, 4, devices=1, strategy=None)
    with model.open(devices=1, strategy=None) as session:
        model.step(session, 0)
        path = model.saver.save(session, tmp_path / "model")
        model.step(session, 1)
        os.kill(session.devices[0].pid, signal.SIGKILL)
        for use in (model.state, model.state, lambda x: model.saver.save(x, tmp_path / "model")):
            with pytest.raises(df.errors.UnavailableError, match=r"CPU:0.*'first'.*'second'"):
                use(session)
        model.saver.restore(session, path)
        np.testing.assert_array_equal([model.step(session, n) for n in (1, 2, 3)], expected[1:])
        np.testing.assert_array_equal(model.state(session), final)

        os.kill(session.devices[0].pid, signal.SIGKILL)
        with model.graph.as_default(), pytest.warns(UserWarning, match="No replica held"):
            session.run(df.global_variables_initializer())
        assert np.isfinite(model.step(session, 0)).all() and session.run(model.count) == 1


def test_a_step_that_always_kills_its_worker_is_not_run_for_ever(monkeypatch):
    monkeypatch.setattr("workers.driver.recovery._ATTEMPTS", 2)
    model = Training()
    with model.open(devices=[NUMPY] * 2) as session:
        model.step(session, 0)
        prepare = Loader.prepare

        def fatal(*arguments):
            loaded = prepare(*arguments)
            plant(session, 1, "compute", 0.5)
            return loaded

        with monkeypatch.context() as patch, pytest.warns(UserWarning, match="has died"):
            patch.setattr(Loader, "prepare", fatal)
            with pytest.raises(df.errors.UnavailableError, match="failed 2 times"):
                model.step(session, 1)
        assert session.run(model.count) == 1


def test_a_stopped_replica_is_replaced_without_any_timeout(monkeypatch):
    monkeypatch.setenv("DATAFLOW_PATIENCE", "1")
    model = Training()
    expected, _ = undisturbed(model, 2, devices=2)
    with model.open(devices=2) as session:
        model.step(session, 0)
        worker = psutil.Process(session.devices[1].pid)
        stop(worker.pid)
        with pytest.warns(UserWarning, match="CPU:1 .* is stopped by a signal. A new worker"):
            np.testing.assert_array_equal(model.step(session, 1), expected[1])
    worker.wait(30)


def test_a_stopped_worker_with_the_only_copy_is_reported_and_kept(monkeypatch):
    monkeypatch.setenv("DATAFLOW_PATIENCE", "1")
    step = df.assign_add(df.Variable(0.0, name="total"), 1.0)
    with df.Session(devices=1) as session:
        session.run(step)
        stop(pid := session.devices[0].pid)
        try:
            with pytest.raises(df.errors.UnavailableError, match=rf"'total'.*kill -CONT {pid}"):
                session.run(step)
        finally:
            os.kill(pid, signal.SIGCONT)
        assert session.run(step) in (2, 3) and session.devices[0].pid == pid


def test_a_worker_too_busy_to_answer_is_reported_and_not_taken_for_dead(monkeypatch):
    def hold_pythons_lock():
        import ctypes

        ctypes.PyDLL(None).sleep(4)

    monkeypatch.setenv("DATAFLOW_PATIENCE", "0.5")
    model = Training()
    with model.open(devices=2) as session:
        model.step(session, 0)
        before = session.devices
        plant(session, 1, "compute", 0.5, hold_pythons_lock)
        with pytest.warns(UserWarning, match=r"CPU:0 .* waits for .* from \S+CPU:1.* is busy"):
            model.step(session, 1)
        assert session.devices == before and session.run(model.count) == 2


def test_threads_that_share_a_session_lose_no_step_to_a_death():
    step = df.assign_add(df.Variable(0), 1)
    seen = []
    with df.Session(devices=2, strategy=df.distribute.MirroredStrategy()) as session:

        def count():
            for _ in range(100):
                seen.append(value := int(session.run(step)))
                if value == 50:
                    os.kill(victim, signal.SIGKILL)

        victim, threads = session.devices[0].pid, [threading.Thread(target=count) for _ in "abc"]
        with pytest.warns(UserWarning, match="has died"):
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join(120)
            session.update_devices(3)
        assert len(session.devices) == 3 and session.run(step) == 301
    assert sorted(seen) == list(range(1, 301))


def test_a_bad_patience_is_refused(monkeypatch, local_session):
    monkeypatch.setenv("DATAFLOW_PATIENCE", "soon")
    with pytest.raises(ValueError, match=r"DATAFLOW_PATIENCE.*'soon'"):
        local_session()
