import socket

import pytest

from placement.topology import DRIVER
from workers.transport.base import GONE, NO_CARGO, START
from workers.transport.shared import SharedDriverEnd


@pytest.mark.parametrize("shown", [b"", b"not the secret.."])
def test_only_a_ticket_holder_is_given_the_memory(shown):
    driver = SharedDriverEnd({0: False}, False)
    with socket.socket(socket.AF_UNIX) as stranger:
        stranger.connect(driver.ticket(0).address)
        stranger.sendall(shown)
        worker = driver.ticket(0).connect()
        driver.admit()
        assert socket.recv_fds(stranger, 1, 8)[:2] == (b"", [])
    worker.start()
    driver.post(0, START, 1, 7, NO_CARGO)
    assert [message[:4] for message in worker.receive(5)] == [(START, 1, DRIVER, 7)]
    worker.close()
    assert [message[0] for message in driver.receive(5)] == [GONE]
    driver.close()
