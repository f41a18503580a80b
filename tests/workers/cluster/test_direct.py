"""Calls to a process of this host, without Ray."""

import os
import pickle
import socket
import subprocess
import sys
import threading
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import psutil
import pytest

from dataflow.errors import ResourceExhaustedError
from tests.workers.cluster.test_actors import wait_until
from workers.cluster import direct
from workers.support.liveness import WorkerDied

SERVER = """
import pickle, sys
from workers.cluster import direct
pickle.dump(direct.serve(lambda function, *rest: function(*rest)), sys.stdout.buffer)
sys.stdout.flush()
sys.stdin.read()
"""


def caller_of(endpoint):
    known = Future()
    known.set_result(endpoint)
    return direct.Caller(known)


@pytest.fixture
def endpoint():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", SERVER], **pipes) as server:
        yield pickle.load(server.stdout)


def test_values_and_errors_come_back_and_a_long_call_delays_no_other(endpoint):
    caller = caller_of(endpoint)
    endless = caller.call(lambda: threading.Event().wait())
    large = np.arange(6 << 20, dtype=np.int32).reshape(6, -1)
    arrays = [large, large.T, large[:, ::3], np.empty((0, 2)), np.array(True)]
    for got, sent in zip(caller.call(list, arrays).result(60), arrays, strict=True):
        np.testing.assert_array_equal(got, sent, strict=True)
    assert isinstance(caller.call(int, "x").exception(60), ValueError)
    assert "pickle" in str(caller.call(lambda: threading.Lock()).exception(60))
    assert caller.call(os.getpid).result(60) == endpoint.pid and not endless.done()
    caller.kill()
    assert isinstance(endless.exception(60), WorkerDied)
    assert isinstance(caller.call(int).exception(60), WorkerDied)


def test_a_lack_of_memory_for_the_arguments_is_not_a_death(endpoint):
    caller, process = caller_of(endpoint), psutil.Process(endpoint.pid)
    caller.call(int).result(60)
    process.rlimit(psutil.RLIMIT_AS, (process.memory_info().vms + (16 << 20),) * 2)
    error = caller.call(len, np.zeros(128 << 20, np.uint8)).exception(60)
    assert isinstance(error, ResourceExhaustedError)
    assert caller.call(len, "abc").result(60) == 3


def test_a_death_is_noticed_while_a_forked_child_holds_the_connection(endpoint):
    def fork_and_die():
        if not os.fork():
            os.read(0, 1)
        os._exit(0)

    assert isinstance(caller_of(endpoint).call(fork_and_die).exception(60), WorkerDied)


@pytest.mark.parametrize("secret", ["callers_secret", "callees_secret"])
def test_each_side_must_know_the_others_secret(secret, endpoint, tmp_path):
    caller = caller_of(replace(endpoint, **{secret: bytes(32)}))
    assert isinstance(caller.call(os.mkdir, tmp_path / "made").exception(60), WorkerDied)
    with socket.create_connection(("127.0.0.1", endpoint.port)):
        assert caller_of(endpoint).call(os.listdir, tmp_path).result(60) == []


def test_connections_that_show_no_secret_hold_few_of_its_threads_and_descriptors(endpoint):
    process = psutil.Process(endpoint.pid)
    threads, descriptors = process.num_threads(), process.num_fds()
    with ExitStack() as silent:
        for _ in range(100):
            silent.enter_context(socket.create_connection(("127.0.0.1", endpoint.port)))
        caller = caller_of(endpoint)
        # Each call waits for the others, so each has a connection of its own.
        caller.call(lambda: setattr(os, "barrier", threading.Barrier(32))).result(60)
        calls = [caller.call(lambda: os.barrier.wait(60)) for _ in range(32)]
        assert sorted(call.result(60) for call in calls) == list(range(32))
        wait_until(lambda: process.num_threads() <= threads + 40)
        wait_until(lambda: process.num_fds() <= descriptors + 40)
