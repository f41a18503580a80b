import socket
from types import SimpleNamespace

import pytest

from dataflow.errors import ResourceExhaustedError
from placement.schedule.program import Edge
from placement.topology import DRIVER
from tests.workers.schedules import FOUR
from workers.driver import launch
from workers.transport.base import GONE, NO_PAYLOAD, START
from workers.transport.shared import SharedDriverEnd


@pytest.mark.parametrize("shown", [b"", b"not the secret.."])
def test_only_a_ticket_holder_is_given_the_memory(shown):
    driver = SharedDriverEnd({0: False})
    with socket.socket(socket.AF_UNIX) as stranger:
        stranger.connect(driver.ticket(0).address)
        stranger.sendall(shown)
        worker = driver.ticket(0).connect()
        driver.admit()
        assert socket.recv_fds(stranger, 1, 8)[:2] == (b"", [])
    worker.start()
    driver.post(0, START, 1, 7, NO_PAYLOAD)
    assert [message[:4] for message in worker.receive(5)] == [(START, 1, DRIVER, 7)]
    worker.close()
    assert [message[0] for message in driver.receive(5)] == [GONE]
    driver.close()


def test_the_driver_spins_only_while_the_plan_leaves_a_core_free(monkeypatch):
    monkeypatch.setattr("workers.devices.cores.usable", lambda: [0, 1])
    workers, driver = launch._who_spins([SimpleNamespace(cores=(core,)) for core in (0, 1)])
    assert workers == {0: True, 1: True}
    assert driver(frozenset([1])) and not driver(frozenset([0, 1]))
    workers, _ = launch._who_spins([SimpleNamespace(cores=(0,))] * 2)
    assert workers == {0: False, 1: False}


def test_closing_frees_the_pages_that_another_process_still_maps():
    driver = SharedDriverEnd({})
    driver.admit()
    (slot,) = driver.slots([Edge(0, DRIVER, (0,), FOUR)]).values()
    slot[:] = 1
    driver.close()
    assert not slot.any()
    with pytest.raises(ResourceExhaustedError, match="Bad file descriptor"):
        driver.slots([Edge(0, DRIVER, (0,), FOUR)])
