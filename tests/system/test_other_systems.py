"""Linux, less the calls that macOS or Windows lacks."""

import ast
import os
import socket

import numpy as np
import pytest

import dataflow as df
from tests.workers.cluster.scripts import at_startup, run
from workers.cluster.host_daemon import HostDaemon

# These modules have other code for those systems, so they load first.
HIDING = """
    import functools, mmap, os, select, socket, sys
    import asyncio, multiprocessing.connection, platformdirs, psutil, subprocess

    hidden = {
        os: "memfd_create sched_getaffinity sched_setaffinity sched_yield sysconf getuid geteuid "
        "pread pwrite fchmod chown O_DIRECTORY posix_fallocate register_at_fork",
        select: "poll POLLIN POLLOUT",
        socket: "AF_UNIX send_fds recv_fds MSG_DONTWAIT",
        mmap: "MAP_PRIVATE MAP_SHARED MADV_REMOVE",
    }
    # Windows makes a pair without AF_UNIX, and Linux cannot.
    socket.socketpair = functools.partial(socket.socketpair, socket.AF_UNIX)
    for module, names in hidden.items():
        for name in names.split():
            vars(module).pop(name, None)
    sys.modules["resource"] = None
"""

TRAINING = """
    rng = np.random.default_rng(0)
    rows, start = rng.normal(size=(1001, 64)), rng.normal(size=(64, 3)).astype(np.float32)
    x, w = df.placeholder(df.float32, [None, 64]), df.Variable(start)
    loss = df.reduce_mean(df.square(df.matmul(x, w)))
    step = df.train.GradientDescentOptimizer(0.5).minimize(loss)
    warnings.filterwarnings("error", ".*object store")
    with df.Session(devices=2, strategy=df.distribute.MirroredStrategy()) as session:
        print(type(session._runner._transport).__name__)
        print(*sorted({x.driver for x in session.devices} & {"numpy"}))
        lacking = lambda: np.array([not hasattr(os, "sched_yield"), os.getpid() != script])
        script, losses = os.getpid(), []
        with df.device("/task:0/device:CPU:1"):
            print(session.run(df.py_func(lacking, [], df.bool)))
        for number in range(6):
            if number == 3:
                psutil.Process(session.devices[1].pid).kill()
            losses.append(session.run([loss, step], {x: rows})[0].item())
        saver = df.train.Saver()
        saver.restore(session, saver.save(session, sys.argv[1] + "/model"))
        print([*losses, session.run(loss, {x: rows}).item()])
"""


def test_a_session_trains_on_two_devices_and_outlives_a_worker(tmp_path):
    hiding = at_startup(tmp_path, HIDING)
    (transport, fallback, in_worker, losses), said = run(TRAINING, tmp_path, **hiding)
    assert (transport, fallback, in_worker) == ("LoopbackDriverEnd", "", "[ True  True]")
    assert "has died" in said

    rng, expected = np.random.default_rng(0), []
    rows, weights = rng.normal(size=(1001, 64)), rng.normal(size=(64, 3))
    for _ in range(7):
        outputs = rows @ weights
        expected.append(np.mean(outputs**2))
        weights -= 0.5 * 2 * rows.T @ outputs / outputs.size
    np.testing.assert_allclose(ast.literal_eval(losses), expected, rtol=1e-4)


def test_workers_on_threads_exchange_tensors_and_survive_an_error(local_session, monkeypatch):
    monkeypatch.delattr(socket, "send_fds")
    labels, table = df.placeholder(df.int32, [None]), df.Variable(np.ones((4, 2), np.float32))
    step = df.train.GradientDescentOptimizer(0.5).minimize(df.reduce_sum(df.gather(table, labels)))
    devices = [df.LogicalDevice("CPU", driver="numpy")] * 3
    session = local_session(devices=devices, strategy=df.distribute.MirroredStrategy())
    with pytest.raises(df.errors.InvalidArgumentError):
        session.run(step, {labels: [0, 1, 4]})
    session.run(step, {labels: [0, 3, 3]})
    assert session.run(table)[:, 0].tolist() == [0.5, 1, 1, 0]


@pytest.mark.parametrize("has_sockets", [True, False])
def test_two_jobs_never_hold_one_core(has_sockets, monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    if not has_sockets:
        monkeypatch.delattr(socket, "AF_UNIX")
    node = str(os.getpid())
    first, second = HostDaemon(node), HostDaemon(node)
    assert first.claim(["core:1"]) and not second.claim(["core:0", "core:1"])
    assert second.claimed([0, 1], []) == ({"core:1"}, set())
    first.release(["core:1"])
    assert second.claim(["core:0", "core:1"])
    second.release(["core:0", "core:1"])
