"""Steps that are too large for a limit on a process's address space, as `ulimit -v` sets."""

import os
import resource
import subprocess
import sys
from contextlib import contextmanager

import numpy as np
import psutil
import pytest

import dataflow as df
from workers.driver.loaded import Loaded

NUMPY = df.LogicalDevice("CPU", driver="numpy")


@contextmanager
def limited(pids, spare):
    processes = [psutil.Process(pid) for pid in pids]
    try:
        for each in processes:
            each.rlimit(
                resource.RLIMIT_AS, (each.memory_info().vms + spare, resource.RLIM_INFINITY)
            )
        yield
    finally:
        for each in processes:
            each.rlimit(resource.RLIMIT_AS, (resource.RLIM_INFINITY,) * 2)


def test_mirrored_workers_refuse_a_step_that_is_too_large_and_keep_their_weights():
    x, weights = df.placeholder(df.float32, [None, 4]), df.Variable(df.ones([4, 4096]))
    hidden = df.matmul(x, weights)
    step = df.train.GradientDescentOptimizer(1e-3).minimize(df.reduce_mean(df.square(hidden)))
    devices = [df.LogicalDevice("CPU", driver="pocl")] * 2
    with df.Session(devices=devices, strategy=df.distribute.MirroredStrategy()) as session:
        session.run(step, {x: np.ones((8, 4))})
        before, pids = session.run(weights), [device.pid for device in session.devices]
        with limited(pids, 400 << 20):
            # The first leaves too little to compile in, and the second cannot be allocated at all.
            for rows in (48_000, 200_000):
                with pytest.raises(df.errors.ResourceExhaustedError, match="ulimit -v"):
                    session.run(step, {x: np.ones((rows, 4))})
            np.testing.assert_array_equal(session.run(weights), before)
            session.run(step, {x: np.ones((100, 4))})
        assert [device.pid for device in session.devices] == pids
        np.testing.assert_allclose(session.run(weights), before**2, rtol=1e-6)


UPDATE = """
import os, numpy as np, pytest, dataflow as df
from tests.workers.driver.test_memory_limits import NUMPY, limited
from workers.session import LocalSession

total, x = df.Variable(df.zeros([12 << 20])), df.placeholder(df.float32, [])
step, first = total.assign(df.sin(df.sqrt(total * total + x)) * x - total).op, total[0]
session = LocalSession(devices=[NUMPY])
session.run(step, {x: 0})
with limited([os.getpid()], 100 << 20), pytest.raises(df.errors.ResourceExhaustedError):
    session.run(step, {x: 1})
assert session.run(first) == 0
"""


def test_numpy_finds_room_for_its_updates_before_they_commit():
    root = os.path.dirname(os.path.dirname(df.__file__))
    done = subprocess.run([sys.executable, "-c", UPDATE], cwd=root, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_no_room_for_the_fetches_is_found_before_any_variable_changes(local_session, monkeypatch):
    total = df.Variable(0.0)
    step, session = total.assign_add(1.0), local_session(devices=[NUMPY])
    session.run(step)
    with monkeypatch.context() as patch, pytest.raises(df.errors.ResourceExhaustedError):
        patch.setattr(Loaded, "empty_results", lambda _: [np.empty(1 << 60, np.uint8)])
        session.run(step)
    assert session.run(total) == 1


def test_an_initial_value_that_the_host_cannot_hold_is_no_bare_memory_error(local_session):
    huge = df.Variable(df.random_uniform([1 << 22, 1 << 22]))
    with pytest.raises(df.errors.ResourceExhaustedError):
        local_session(devices=[NUMPY]).run(huge.initializer)


def test_variables_that_a_worker_cannot_copy_together_are_saved_one_by_one(tmp_path):
    parts = [df.Variable(df.zeros([8 << 20])) for _ in range(4)]
    with df.Session(devices=[NUMPY]) as session:
        session.run([part.assign_add(df.ones_like(part)).op for part in parts])
        with limited([session.devices[0].pid], 170 << 20):
            path = df.train.Saver().save(session, tmp_path / "model")
    assert all((df.train.load_variable(path, part.op.name) == 1).all() for part in parts)


def test_a_feed_that_the_host_cannot_convert_is_no_bare_memory_error(local_session):
    x = df.placeholder(df.float32, [None, None])
    with pytest.raises(df.errors.ResourceExhaustedError):
        local_session(devices=[NUMPY]).run(x + 1, {x: np.broadcast_to(1.0, (1 << 24, 1 << 24))})
