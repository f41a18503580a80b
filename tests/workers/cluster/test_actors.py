"""Sessions on Ray actors."""

import os
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import dataflow as df
from dataflow.primitives import elementwise
from dataflow.primitives.reduction import Reduce
from placement.fusion.kernel import Instruction, Kernel
from tests.workers.schedules import FOUR
from workers.transport.shared import SharedTicket

both_transports = pytest.mark.parametrize("transport", ["auto", "ray"])


def crossing():
    """A counter on the first device, whose next value the second computes."""
    with df.device("CPU:0"):
        v = df.Variable(0.0)
    with df.device("CPU:1"):
        following = df.identity(v) + 1
    with df.device("CPU:0"):
        return df.assign(v, following)


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@both_transports
@pytest.mark.parametrize("kind", ["CPU", "GPU"])
def test_training_on_two_devices_matches_numpy(transport, kind, simulated_gpus):
    simulated_gpus(2)
    rng = np.random.default_rng(0)
    rows, expected = rng.normal(size=(1001, 64)), rng.normal(size=(64, 3))
    x, w = df.placeholder(df.float32, [None, 64]), df.Variable(expected.astype(np.float32))
    outputs = df.matmul(x, w)
    step = df.train.GradientDescentOptimizer(0.1).minimize(df.reduce_mean(df.square(outputs)))
    devices, strategy = [df.LogicalDevice(kind)] * 2, df.distribute.MirroredStrategy()
    with df.Session(devices=devices, strategy=strategy, transport=transport) as session:
        assert [device.name[-5:] for device in session.devices] == [f"{kind}:0", f"{kind}:1"]
        assert "numpy" not in {device.driver for device in session.devices}
        assert len({os.getpid(), *(device.pid for device in session.devices)}) == 3
        for _ in range(3):
            got, _ = session.run([outputs, step], {x: rows})
            np.testing.assert_allclose(got, rows @ expected, atol=1e-3)
            expected -= 0.1 * 2 * rows.T @ (rows @ expected) / got.size
        np.testing.assert_allclose(session.run(w), expected, atol=1e-4)


def test_sessions_share_actors_but_not_variables():
    step = crossing()
    with df.Session(devices=2) as first, df.Session(devices=2, transport="ray") as second:
        assert first.devices == second.devices
        assert [first.run(step), first.run(step), second.run(step)] == [1, 2, 1]
        with ThreadPoolExecutor(2) as pool:
            ends = pool.map(lambda x: [x.run(step) for _ in range(20)][-1], [first, second])
            assert list(ends) == [22, 21]


def test_each_cpu_device_has_its_own_cores():
    usable = os.sched_getaffinity(0)
    with df.Session(devices=2) as session:
        first, second = (os.sched_getaffinity(device.pid) for device in session.devices)
    assert len(first) == len(second) == max(len(usable) // 2, 1)
    assert first | second <= usable and (len(usable) == 1 or not first & second)


def test_switches_reach_the_workers_of_the_session_that_they_were_set_for(monkeypatch):
    def source(session):
        total = Instruction(Reduce(elementwise.add, (0,)), (0,), FOUR.with_shape([1]))
        kernel = Kernel((FOUR.with_shape([100_000]),), (total,), (1,))
        return session._runner.worker_group.call("sources", {0: ([kernel],)})[0][0]

    with df.Session(devices=2) as plain:
        monkeypatch.setenv("DATAFLOW_SCHEDULE", "gpu")
        with df.Session(devices=2) as forced:
            assert "barrier(" in source(forced) and "barrier(" not in source(plain)
        monkeypatch.delenv("DATAFLOW_SCHEDULE")
        monkeypatch.setenv("DATAFLOW_SIMULATED_GPUS", "2")
        with df.Session() as simulated:
            assert "barrier(" in source(simulated)
    monkeypatch.setenv("DATAFLOW_SCHEDULE", "tpu")
    with pytest.raises(ValueError, match="tpu"):
        df.Session(devices=2)


@both_transports
def test_an_error_on_one_replica_wakes_the_other_and_changes_nothing(transport):
    labels, table = df.placeholder(df.int32, [None]), df.Variable(np.ones((4, 2), np.float32))
    loss = df.reduce_sum(df.gather(table, labels, name="lookup"))
    step = df.train.GradientDescentOptimizer(0.5).minimize(loss)
    strategy = df.distribute.MirroredStrategy()
    with df.Session(devices=2, strategy=strategy, transport=transport) as session:
        for bad in ([0, 4], [4, 0]):
            with pytest.raises(df.errors.InvalidArgumentError, match=r"lookup.*4.*\[0, 4\)") as got:
                session.run(step, {labels: bad})
            assert type(got.value) is df.errors.InvalidArgumentError
        session.run(step, {labels: [0, 3]})
        assert session.run(table)[:, 0].tolist() == [0.5, 1, 1, 0.5]


@both_transports
def test_a_stopped_worker_times_out_and_the_session_goes_on(transport):
    step = crossing()
    with df.Session(devices=2, transport=transport, timeout=2) as session:
        wait_until(lambda: attempt(session, step))
        value, pid = session.run(step), session.devices[1].pid
        os.kill(pid, signal.SIGSTOP)
        wait_until(lambda: psutil.Process(pid).status() == psutil.STATUS_STOPPED)
        try:
            stall = (
                r"CPU:0 \S+ \S+ waits for 'add' \(float32\[\]\) from \S+CPU:1.*CPU:1 .* is stopped"
            )
            with pytest.raises(df.errors.DeadlineExceededError, match=stall):
                session.run(step)
        finally:
            os.kill(pid, signal.SIGCONT)
        assert session.run(step) == value + 1


def attempt(session, step):
    """A driver may finish compiling at a kernel's first launch, inside the timeout."""
    try:
        return session.run(step)
    except df.errors.DeadlineExceededError:
        return None


def test_a_worker_that_died_between_sessions_is_replaced():
    with df.Session(devices=2) as session:
        pid = session.devices[0].pid
    os.kill(pid, signal.SIGKILL)
    with df.Session(devices=2) as session:
        assert session.run(crossing()) == 1


def test_closing_returns_and_ends_a_worker_that_is_stuck():
    with df.Session(devices=2) as session:
        worker = psutil.Process(session.devices[1].pid)
        worker.suspend()
    worker.wait(30)
    with df.Session(devices=2) as session:
        assert session.run(crossing()) == 1


def test_an_idle_session_uses_no_cpu():
    with df.Session(devices=2) as session:
        session.run(crossing())
        processes = [psutil.Process(), *(psutil.Process(x.pid) for x in session.devices)]
        time.sleep(0.2)
        before = [sum(process.cpu_times()[:2]) for process in processes]
        time.sleep(1.5)
        used = [sum(x.cpu_times()[:2]) - start for x, start in zip(processes, before, strict=True)]
    # Ray's own threads tick over. A waiter that spun would use all the time.
    assert max(used) < 0.15


def test_closing_frees_memory_files_and_threads():
    total = df.reduce_sum(df.Variable(df.ones([16 << 20])))

    def use():
        with df.Session(devices=2) as session:
            assert session.run(total) == 16 << 20
        workers = [psutil.Process(device.pid) for device in session.devices]
        private = sum(x.memory_info().rss - x.memory_info().shared for x in workers)
        files = sum(x.num_fds() for x in [psutil.Process(), *workers])
        return np.array([private / (64 << 20), files, sum(x.num_threads() for x in workers)])

    use()
    before = use()
    variables, files, threads = [use() for _ in range(4)][-1] - before
    assert variables < 2 and files < 4 and threads < 4


@both_transports
def test_given_weights_leave_no_copy_in_a_worker_or_in_the_object_store(transport):
    def held(worker):
        store = sum(x.rss for x in worker.memory_maps() if x.path.startswith("/dev/shm"))
        return np.array([worker.memory_info().rss, store])

    given = np.arange(32 << 20, dtype=np.float32)
    v = df.Variable(given, name="v")
    with df.Session(devices=[df.LogicalDevice("CPU", driver="numpy")], transport=transport) as s:
        before = held(worker := psutil.Process(s.devices[0].pid))
        assert s.run(v[-1]) == given[-1]
        assert (s._read_variables(["v"])["v"] == given).all()
        memory, store = (held(worker) - before) / given.nbytes
    assert memory < 1.6 and store < 0.01


def test_workers_that_cannot_share_memory_use_the_object_store(monkeypatch):
    def elsewhere(self, device):
        return SharedTicket("\0dataflow-nobody", b"", device, (0, 1), False)

    monkeypatch.setattr("workers.transport.shared.SharedDriverEnd.ticket", elsewhere)
    with pytest.warns(UserWarning, match="object store"), df.Session(devices=2) as session:
        assert session.run(crossing()) == 1


def test_a_process_joins_one_ray():
    df.Session(devices=2).close()
    current = sys.modules["ray"].get_runtime_context().gcs_address
    df.Session(devices=2, address=current).close()
    with pytest.raises(ValueError, match=rf"{current}.*127\.0\.0\.1:1\b"):
        df.Session(devices=2, address="127.0.0.1:1")
