"""What a Session does wherever its workers run. These use threads."""

import gc
import os
import resource
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import dataflow as df
from workers.driver.loader import LOADED_SCHEDULES, Loader
from workers.driver.segments import Segments
from workers.planning.plans import CACHED_PLANS
from workers.session import LocalSession


def numpy_devices(count=2):
    return [df.LogicalDevice("CPU", driver="numpy")] * count


@pytest.fixture
def session(local_session):
    return local_session(devices=numpy_devices())


def test_results_are_the_callers_own(session):
    x = df.placeholder(df.float32, [None])
    y = x * 2
    first = session.run({"y": y, "both": (x, [y])}, {x: [1, 2]})
    session.run({"y": y, "both": (x, [y])}, {x: [5, 6]})
    first["y"] += 1
    assert first["y"].tolist() == [3, 5] and first["both"][0].tolist() == [1, 2]


def test_initialising_is_optional_repeatable_and_decides_no_placement(session):
    v = df.Variable(5.0)
    w = df.Variable(df.random_uniform([3], seed=1))
    step = df.assign_add(v, 1.0)
    session.run(df.global_variables_initializer())
    assert session._runner.variables.homes() == {}
    assert [session.run(step), session.run(step)] == [6, 7]
    drawn = session.run(w)
    session.run(df.global_variables_initializer())
    assert session.run(step) == 6
    assert not np.array_equal(session.run(w), drawn)
    assert session.run(df.Variable(3) + 1) == 4


def test_an_initial_value_may_be_fed(session):
    given = df.placeholder(df.float32, [2])
    v = df.Variable(given)
    session.run(v.initializer, {given: [1, 2]})
    assert session.run(v).tolist() == [1, 2]


def test_plans_are_cached_by_shape_and_by_the_values_that_decide_one(session):
    x, rows = df.placeholder(df.float32, [None]), df.placeholder(df.int32, [])
    y = df.reshape(x, [rows, -1])
    feeds = [{x: np.ones(size), rows: n} for size, n in [(6, 2), (6, 3), (4, 2), (6, 2)]]
    assert [session.run(y, feed).shape for feed in feeds] == [(2, 3), (3, 2), (2, 2), (2, 3)]
    plans = [session.plan(y, feed) for feed in feeds]
    assert plans[0] is plans[3] and len(set(plans)) == 3


def test_the_plan_cache_is_bounded(session, monkeypatch):
    monkeypatch.setenv("DATAFLOW_DISABLE", "symbolic_sizes")
    x = df.placeholder(df.float32, [None])
    y = -x
    first = session.plan(y, {x: np.ones(1)})
    for size in range(2, CACHED_PLANS + 2):
        session.plan(y, {x: np.ones(size)})
    assert session.plan(y, {x: np.ones(1)}) is not first


def test_runs_from_many_threads_each_count_once(session):
    step = df.assign_add(df.Variable(0), 1)
    with ThreadPoolExecutor(4) as pool:
        assert sorted(pool.map(lambda _: session.run(step), range(200))) == list(range(1, 201))


def test_sessions_that_share_workers_keep_apart_and_do_not_deadlock(local_session):
    with df.device("CPU:0"):
        v = df.Variable(0.0)
    with df.device("CPU:1"):
        following = df.identity(v) + 1
    with df.device("CPU:0"):
        step = df.assign(v, following)
    sessions = [local_session(devices=numpy_devices(), timeout=20) for _ in range(3)]
    with ThreadPoolExecutor(3) as pool:
        ends = pool.map(lambda session: [session.run(step) for _ in range(100)][-1], sessions)
        assert list(ends) == [100] * 3


def test_a_with_block_makes_it_the_default_and_closes_it():
    x = df.constant(2) * 3
    with LocalSession(devices=numpy_devices(1)) as session:
        assert x.eval() == 6
    with pytest.raises(ValueError, match="No Session"):
        x.eval()
    with pytest.raises(RuntimeError, match="closed"):
        session.run(x)
    session.close()


def test_a_forgotten_session_is_closed():
    before = set(threading.enumerate())
    session = LocalSession(devices=numpy_devices())
    session.run(df.Variable(1.0) + 1)
    serving = set(threading.enumerate()) - before
    del session
    gc.collect()
    for thread in serving:
        thread.join(10)
    assert len(serving) == 2 and not any(thread.is_alive() for thread in serving)


def long_run():
    v = df.Variable(np.eye(1024, dtype=np.float32))
    product = v
    for _ in range(2000):
        product = df.matmul(product, v)
    return v, df.assign_add(v, product)


def test_a_timeout_cuts_a_long_run_short(local_session):
    session = local_session(devices=numpy_devices(1), timeout=3)
    v, step = long_run()
    with pytest.raises(df.errors.DeadlineExceededError, match="CPU:0"):
        session.run(step)
    assert session.run(v)[0, 0] == 1


def test_closing_ends_a_run_in_another_thread(session):
    _, step = long_run()
    session.plan(step)
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(session.run, step)
        while not session._runner._unreported and not running.done():
            time.sleep(0.01)
        session.close()
        with pytest.raises(df.errors.UnavailableError, match="closed"):
            running.result(20)


def open_files():
    return len(os.listdir("/dev/fd"))


def test_closing_from_inside_a_run_ends_it_and_leaves_no_file_open(monkeypatch):
    """As a handler of SIGTERM would."""
    step, before = df.Variable(0).assign_add(1), open_files()
    session = LocalSession(devices=numpy_devices())
    session.run(step)
    monkeypatch.setattr(session._initialiser, "before_writing", lambda *_: session.close())
    with pytest.raises(RuntimeError, match="closed"):
        session.run(step)
    assert open_files() <= before


def test_loaded_plans_hold_no_files_of_their_own(session, monkeypatch):
    monkeypatch.setenv("DATAFLOW_DISABLE", "symbolic_sizes")
    x = df.placeholder(df.float32, [None])
    session.run(x, {x: np.ones(1)})
    y, before = -x, open_files()
    for size in range(1, LOADED_SCHEDULES // 4):
        assert session.run(y, {x: np.ones(size)}).tolist() == [-1] * size
    assert open_files() <= before + 2


def test_too_few_descriptors_are_named_and_none_is_left_open(session):
    limits, total = resource.getrlimit(resource.RLIMIT_NOFILE), df.Variable(1.0) + 1
    gc.collect()
    before, refusals = open_files(), 0
    for spare in range(2, 40):
        # The limit is on a descriptor's number, so the free numbers below it are what is left.
        free = [os.dup(0) for _ in range(spare + 1)]
        for descriptor in free:
            os.close(descriptor)
        resource.setrlimit(resource.RLIMIT_NOFILE, (free[-1], limits[1]))
        try:
            with LocalSession(devices=numpy_devices()) as other:
                assert other.run(total) == 2
            break
        except df.errors.ResourceExhaustedError as error:
            assert "open files" in str(error)
            refusals += 1
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    gc.collect()
    assert 5 < refusals < 38 and open_files() <= before


def test_a_forked_child_is_refused_even_if_a_run_was_in_progress(session):
    entered, forked = threading.Event(), threading.Event()
    total = df.Variable(1.0) + 1
    with ThreadPoolExecutor(1) as pool:
        pool.submit(session._lock.take, lambda: (entered.set(), forked.wait(30)))
        entered.wait(30)
        if (child := os.fork()) == 0:
            refusals = 0
            try:
                signal.alarm(20)
                for use in (lambda: session.run(total), lambda: LocalSession(devices=1)):
                    with pytest.raises(df.errors.UnavailableError, match="fork"):
                        use()
                    refusals += 1
                session.close()
            finally:
                os._exit(refusals)
        forked.set()
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 2
    assert session.run(total) == 2


def test_a_feed_is_neither_kept_nor_changed(session):
    x, v = df.placeholder(df.float32, [2]), df.Variable(np.zeros(2, np.float32))
    fed = np.ones(2, np.float32)
    echoed, stored = session.run([x, v.assign(x)], {x: fed})
    fed += 1
    assert [echoed.tolist(), stored.tolist(), session.run(v).tolist()] == [[1, 1]] * 3


def test_a_loops_timeout_counts_neither_planning_nor_building(local_session, monkeypatch):
    def slowly(function):
        def call(*arguments):
            delays.append(100.0)
            return function(*arguments)

        return call

    monkeypatch.setenv("DATAFLOW_DISABLE", "worker_control")
    delays, limit = [], df.Variable(3)
    loop = df.while_loop(lambda i: i < limit, lambda i: i + 1, [0])
    session = local_session(devices=numpy_devices(1), timeout=60)
    for owner in (Segments, Loader, type(session._device_set.plans)):
        clock = f"{owner.__module__}.monotonic"
        monkeypatch.setattr(clock, lambda: time.monotonic() + sum(delays))
    planner = session._device_set.plans._planner
    for owner, name in [(planner, "plan"), (session._runner.variables, "arrange")]:
        monkeypatch.setattr(owner, name, slowly(getattr(owner, name)))
    assert session.run(loop) == 3 and delays


def test_config_sets_the_placement_flags(local_session, capsys):
    with df.device("GPU:1"):
        y = df.negative(df.Variable(1.0), name="minus")
    config = df.ConfigProto(allow_soft_placement=True)
    config.log_device_placement = True
    assert local_session(devices=numpy_devices(), config=config).run(y) == -1
    lines = capsys.readouterr().err.splitlines()
    assert any("minus" in line and "CPU:1" in line for line in lines)


def test_ray_can_be_switched_off(monkeypatch):
    monkeypatch.setenv("DATAFLOW_DISABLE", "ray")
    with df.Session(devices=2) as session:
        assert session.run(df.Variable(1.0) + 1) == 2
        assert {device.pid for device in session.devices} == {os.getpid()}


@pytest.mark.parametrize(
    "argument",
    [
        {"transport": "tcp"},
        {"timeout": 0},
        {"timeout": "1"},
        {"timeout": float("nan")},
        {"strategy": "mirrored"},
        {"config": {}},
        {"graph": 1},
        {"devices": "CPU:0"},
        {"devices": True},
        {"devices": 1.5},
        {"address": 6379},
    ],
)
def test_a_bad_argument_is_named(argument):
    with pytest.raises(df.errors.InvalidArgumentError, match=next(iter(argument))):
        df.Session(**argument)
