"""Failures at awkward moments, on Sessions whose workers are threads."""

import signal

import pytest

import dataflow as df
from placement.schedule.program import Commit

NUMPY = df.LogicalDevice("CPU", driver="numpy")


def inject_after_commit(session, device, action):
    """Into the plan that the device ran last."""
    worker_group = session._runner.worker_group
    worker_session = worker_group.handles[device]._call.__self__._worker_sessions[
        worker_group.session
    ]
    plan, executor = list(worker_session._executors.items())[-1]
    commit = worker_session._assignments[plan].program.steps.index(Commit())
    executor._later_actions.insert(sum(map(len, executor._later_steps[: commit + 1])), action)


def failing(error):
    def fail():
        raise error("no room")

    return fail


@pytest.mark.parametrize("device", [0, 1])
@pytest.mark.parametrize("error", [MemoryError, df.errors.ResourceExhaustedError])
def test_a_replica_that_fails_while_updating_is_replaced(error, device, local_session):
    count, other, x = df.Variable(0.0), df.Variable(1.0), df.placeholder(df.float32, [None])
    step = count.assign_add(1.0)
    session = local_session(devices=[NUMPY] * 2, strategy=df.distribute.MirroredStrategy())
    session.run(other + x, {x: [0, 0]})
    session.run(step)
    inject_after_commit(session, device, failing(error))
    with pytest.warns(UserWarning, match="failed while updating variables.*no room"):
        assert session.run(step) == 2
    assert session.run(count + x, {x: [0, 0]}).tolist() == [2, 2]


@pytest.mark.parametrize("written", [False, True])
def test_a_mirrored_variable_that_one_device_has_only_read_outlives_it(written, local_session):
    frozen, count = df.Variable(3.0, name="frozen"), df.Variable(0.0)
    step = count.assign_add(1.0)
    session = local_session(devices=[NUMPY] * 2, strategy=df.distribute.MirroredStrategy())
    frozen.load(5.0, session)
    assert session.run(frozen + 1) == 6
    (device,) = session._runner.variables.homes()["frozen"].devices
    if written:
        session.run(frozen.assign_add(2.0))
    session.run(step)
    inject_after_commit(session, device, failing(MemoryError))
    with pytest.warns(UserWarning, match="No step was lost") as caught:
        assert session.run(step) == 2
    assert caught[0].filename == __file__
    assert session.run(frozen) == 5 + 2 * written


def test_a_lost_variable_is_not_passed_over_when_all_are_read(local_session):
    step, session = df.Variable(0.0, name="total").assign_add(1.0), local_session(devices=[NUMPY])
    session.run(step)
    inject_after_commit(session, 0, failing(MemoryError))
    for use in (
        lambda: session.run(step),
        lambda: session._read_variables(session._held_variables()),
    ):
        with pytest.raises(df.errors.UnavailableError, match="No replica held 'total'"):
            use()


def test_restoring_some_variables_also_restarts_lost_random_ops(local_session, tmp_path):
    total = df.Variable(0.0, name="total")
    step, saver = total.assign_add(df.random_uniform([], 1, 2)), df.train.Saver([total])
    session = local_session(devices=[NUMPY])
    saved, path = session.run(step), saver.save(session, tmp_path / "model")
    inject_after_commit(session, 0, failing(MemoryError))
    with pytest.raises(df.errors.UnavailableError, match=r"No replica held .*'total'"):
        session.run(step)
    saver.restore(session, path)
    assert session.run(step) >= saved + 1


def test_a_signal_handler_that_uses_the_session_gets_an_error_not_a_deadlock(
    local_session, monkeypatch
):
    v, session = df.Variable(1.0), local_session(devices=[NUMPY])
    before = signal.signal(signal.SIGUSR1, lambda *_: session.run(v))
    try:
        with monkeypatch.context() as patch:
            patch.setattr(session._runner, "settle", lambda: signal.raise_signal(signal.SIGUSR1))
            with pytest.raises(df.errors.UnavailableError, match="signal handler"):
                session.run(v)
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert session.run(v) == 1


def test_devices_that_do_not_fit_the_shares_are_refused_and_change_nothing(local_session):
    step, strategy = df.Variable(0).assign_add(1), df.distribute.MirroredStrategy(shares=[1, 3])
    session = local_session(devices=[NUMPY] * 2, strategy=strategy)
    session.run(step)
    with pytest.raises(ValueError, match="2 weights, but there are 3 devices"):
        session.update_devices([NUMPY] * 3)
    assert (session.run(step), len(session.devices)) == (2, 2)
    with pytest.raises(ValueError, match="2 weights, but there are 3 devices"):
        local_session(devices=[NUMPY] * 3, strategy=strategy)


def test_a_refusal_names_the_pin_that_keeps_a_tensor_on_a_full_device(local_session):
    with df.device("CPU:0"):
        a, b = (df.Variable(df.ones([200, 200])) for _ in range(2))
    small = df.LogicalDevice("CPU", driver="numpy", memory_limit=250_000)
    with pytest.raises(df.errors.ResourceExhaustedError, match="is pinned there"):
        local_session(devices=[small, NUMPY]).run(df.reduce_sum(a * b))
