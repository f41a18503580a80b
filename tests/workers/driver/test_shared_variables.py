"""Replicas on one host keep one copy of a large variable. The oracle keeps one for each."""

import ctypes
import mmap
import os
import signal

import numpy as np
import pytest

import dataflow as df
from tests.workers.driver.test_recovery import in_worker, plant, undisturbed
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


@pytest.mark.parametrize("kills", [6, pytest.param(40, marks=pytest.mark.long)])
def test_seeded_deaths_in_the_middle_of_an_update_lose_no_step(kills):
    model, rng = Training(WIDTH), np.random.default_rng(kills)
    expected, final = undisturbed(model, 2 * kills, devices=2)
    with model.open(devices=2) as session:
        for kill in range(kills):
            np.testing.assert_array_equal(model.step(session, 2 * kill), expected[2 * kill])
            assert shared(session) > SHARED
            victim = kill // 3 % 2
            if kill % 3 == 2:
                plant(session, victim, ("agreement", "update")[kill % 2], rng.random())
            else:
                crash_within(session, victim, rng.random(), rng.integers(6))
            with pytest.warns(UserWarning, match=f"CPU:{victim} .* has died.*No step was lost"):
                got = model.step(session, 2 * kill + 1)
            np.testing.assert_array_equal(got, expected[2 * kill + 1])
        np.testing.assert_array_equal(model.state(session), final)
