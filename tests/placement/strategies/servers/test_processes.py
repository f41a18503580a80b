"""Parameter servers in processes of their own: both transports, OpenCL, and deaths."""

import os
import signal

import numpy as np
import pytest

import dataflow as df
from placement.strategies.servers import allotment
from placement.strategies.servers.strategy import ParameterServerStrategy
from tests.dataflow.oracle import Oracle
from tests.placement.strategies.models import assert_same_state, dense, numpy_devices
from tests.placement.strategies.servers.slow import slow_down
from tests.placement.strategies.servers.test_asynchronous import Ledger
from tests.placement.strategies.servers.test_synchronous import SPARSE, lookups

BOTH = pytest.mark.parametrize("transport", ["auto", "ray"])


def open_session(transport="auto", **arguments):
    strategy, devices = ParameterServerStrategy(**arguments), numpy_devices(3)
    return df.Session(devices=devices, strategy=strategy, transport=transport, deterministic=True)


@BOTH
def test_a_stopped_worker_is_left_behind_and_rejoins(transport):
    model, oracle = dense(8), Oracle()
    fetches = [model.loss, model.step]
    with open_session(transport, backup_workers=1) as session:
        # Equal halves, so that it does not matter which worker is first.
        same = {x: np.concatenate([rows, rows]) for x, rows in model.feeds(rows=3).items()}
        for straggler, rows in ((1, slice(3, 6)), (2, slice(3))):
            for runner in (session, oracle):
                runner.run(fetches, same)
                runner.run(model.variables)
            pid = session.devices[straggler].pid
            os.kill(pid, signal.SIGSTOP)
            try:
                for number in range(6):
                    feeds = model.feeds(number, 6)
                    loss, _ = oracle.run(fetches, {x: value[rows] for x, value in feeds.items()})
                    assert session.run(fetches, feeds)[0] == pytest.approx(loss, rel=1e-4)
            finally:
                os.kill(pid, signal.SIGCONT)
        assert_same_state(model.state(session), model.state(oracle))


@BOTH
def test_asynchronous_steps_overlap(transport):
    ledger = Ledger(20)
    with open_session(transport, synchronous=False, max_staleness=3) as session:
        slow_down(session, 2, 0.2)
        for number in range(20):
            session.run(ledger.step, {ledger.number: [number]})
        staleness = ledger.staleness(session)
    assert staleness.min() == 0 and 0 < staleness.max() <= 3


def test_a_dead_worker_and_a_dead_server_are_replaced():
    model, oracle = dense(8), Oracle()
    expected = model.train(oracle, range(3))
    with open_session(servers=2) as session:
        model.train(session, range(1))
        os.kill(session.devices[2].pid, signal.SIGKILL)
        with pytest.warns(UserWarning, match="CPU:2 .* has died.*No step was lost"):
            np.testing.assert_allclose(model.train(session, [1]), expected[1:2], rtol=1e-4)
        os.kill(session.devices[1].pid, signal.SIGKILL)
        with pytest.warns(UserWarning, match="CPU:1 .* a snapshot and 1 run. No step was lost"):
            np.testing.assert_allclose(model.train(session, [2]), expected[2:], rtol=1e-4)
        assert_same_state(model.state(session), model.state(oracle))


def test_a_death_loses_no_asynchronous_step():
    ledger = Ledger(6)
    with open_session(synchronous=False) as session:
        for device in (1, 2):
            slow_down(session, device, 0.3)
        for number in range(2):
            session.run(ledger.step, {ledger.number: [number]})
        os.kill(session.devices[1].pid, signal.SIGKILL)
        with pytest.warns(UserWarning, match="has died.*No step was lost"):
            session.run(ledger.step, {ledger.number: [2]})
        for number in range(3, 6):
            session.run(ledger.step, {ledger.number: [number]})
        assert ledger.staleness(session).min() == 0 and session.run(ledger.clock) == 6


@pytest.mark.parametrize(
    "mode", [{"backup_workers": 1}, {"synchronous": False, "max_staleness": 0}]
)
def test_a_sharded_table_on_opencl(mode, local_session, monkeypatch):
    monkeypatch.setattr(allotment, "SHARDED_FROM_BYTES", 1000)
    model, oracle = lookups(SPARSE[0]), Oracle()
    session = local_session(devices=4, strategy=ParameterServerStrategy(servers=2, **mode))
    for number in range(3):
        feeds = {x: np.concatenate([rows, rows]) for x, rows in model.feeds(number, 4).items()}
        for runner in (session, oracle):
            runner.run(model.step, feeds)
    assert_same_state(model.state(session), model.state(oracle))
