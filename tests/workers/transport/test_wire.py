"""Messages between hosts, here between sockets of the test's own on loopback."""

import select
import socket
from contextlib import closing

import numpy as np
import pytest
import zmq

from dataflow import dtypes
from dataflow.core.shapes import TensorType
from placement.schedule.program import Edge
from placement.topology import DRIVER
from workers.transport import wire
from workers.transport.base import CANCEL, DONE, EDGE, GONE, START
from workers.transport.wire import ENTRY, HEADER, Wire

SECRET = b"the secret"
SIXTEEN = np.arange(16, dtype=np.uint8)
WELL_FORMED = [HEADER.pack(EDGE, 1, 0, 3) + ENTRY.pack(3, 16), bytes(16)]


def opened(party, secret=SECRET):
    end = Wire(party, "127.0.0.1", secret, None)
    end.expect([Edge(3, 0, (1,), TensorType(dtypes.float32, (4,)))])
    return closing(end)


@pytest.fixture
def pair():
    with opened(0) as sender, opened(1) as receiver:
        sender.connect({1: receiver.endpoint}, 5)
        receiver.connect({0: sender.endpoint}, 5)
        sender.await_connections()
        receiver.await_connections()
        yield sender, receiver


def received(receiver, seconds=20):
    while not (messages := receiver.drain()) and select.select([receiver], [], [], seconds)[0]:
        pass
    return [(*header, {x: y.tolist() for x, y in payload.items()}) for *header, payload in messages]


def assert_only_the_next_message_arrives(sender, receiver):
    sender.post(1, EDGE, 2, 3, {3: SIXTEEN})
    assert received(receiver) == [(EDGE, 2, 0, 3, {3: SIXTEEN.tolist()})]
    assert sender.severed() == receiver.severed() == ()


def test_a_tensor_larger_than_a_frame_arrives_whole(pair, monkeypatch):
    monkeypatch.setattr(wire, "LARGEST_FRAME", 5)
    assert_only_the_next_message_arrives(*pair)


@pytest.mark.parametrize("password", [None, b"a guess"])
def test_a_connection_without_the_secret_is_not_heard(pair, password):
    with zmq.Context() as context, context.socket(zmq.PUSH) as stranger:
        stranger.linger = 0
        if password is not None:
            stranger.plain_username, stranger.plain_password = b"dataflow", password
        stranger.connect(pair[1].endpoint)
        stranger.send_multipart(WELL_FORMED)
        assert received(pair[1], 0.3) == []
    assert_only_the_next_message_arrives(*pair)


def test_another_sessions_secret_is_refused_as_it_connects(pair):
    with opened(0, b"another secret") as other:
        other.connect({1: pair[1].endpoint}, 5)
        with pytest.raises(ConnectionError, match=pair[1].endpoint):
            other.await_connections()


def test_bytes_that_are_not_zeromq_stop_nothing(pair):
    with socket.create_connection(("127.0.0.1", int(pair[1].endpoint.rpartition(":")[2]))) as raw:
        raw.sendall(np.random.default_rng(0).bytes(4096))
    assert_only_the_next_message_arrives(*pair)


@pytest.mark.parametrize(
    "frames",
    [
        [b""],
        [WELL_FORMED[0][:-1], bytes(16)],
        WELL_FORMED[:1],
        [WELL_FORMED[0], bytes(1)],
        [*WELL_FORMED, b"more"],
        [HEADER.pack(EDGE, 1, 0, 3)],
        [WELL_FORMED[0] + ENTRY.pack(3, 16), bytes(16), bytes(16)],
        [HEADER.pack(EDGE, 1, 0, 3) + ENTRY.pack(3, 8), bytes(8)],
        [HEADER.pack(EDGE, 1, 0, 3) + ENTRY.pack(3, 1 << 60), bytes(16)],
        [HEADER.pack(EDGE, 1, 0, 9) + ENTRY.pack(9, 16), bytes(16)],
        *([HEADER.pack(kind, 1, 0, 0)] for kind in (CANCEL, DONE, GONE, 99)),
        *([HEADER.pack(START, 1, source, 0)] for source in (DRIVER, 7)),
    ],
)
def test_a_malformed_message_is_dropped(pair, frames):
    pair[0]._outboxes[1].send_multipart(frames)
    assert_only_the_next_message_arrives(*pair)


def test_a_message_cut_short_by_ctrl_c_does_not_swallow_the_next(pair):
    class Interrupting:
        nbytes = 16

        def __getitem__(self, _):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        pair[0].post(1, EDGE, 1, 3, {3: Interrupting()})
    assert_only_the_next_message_arrives(*pair)


@pytest.mark.parametrize("text", ["7000", "9-1", "0-5", "1-70000", "a-b"])
def test_a_bad_range_of_ports_is_refused(text, monkeypatch):
    monkeypatch.setenv("DATAFLOW_PORTS", text)
    with pytest.raises(ValueError, match="DATAFLOW_PORTS"):
        wire.allowed_ports()


def test_an_edge_whose_size_varies_may_be_shorter_but_no_longer(pair):
    sender, receiver = pair
    receiver.expect([Edge(4, 0, (1,), TensorType(dtypes.uint8, (12,)), may_be_shorter=True)])
    for run, length in enumerate((16, 5), 1):
        sender.post(1, EDGE, run, 4, {4: SIXTEEN[:length]})
    ((_, run, _, _, payload),) = received(receiver)
    assert run == 2 and payload[4] == [0, 1, 2, 3, 4]
