"""Over TCP: messages as ZeroMQ frames, from each party straight to each other.

    header: kind, run, source, subject, then (edge, bytes) for each tensor | the tensors' bytes ...

A connection is admitted by ZeroMQ's PLAIN handshake, with the Session's secret as its password.
Nothing is encrypted. A message that is not exactly as its header says, or that names an edge or a
size that no plan has, is dropped whole.
"""

from __future__ import annotations

import hmac
import math
import os
import secrets
import socket
import struct
import threading
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from time import monotonic
from typing import Any

import numpy as np
import zmq
from zmq.utils.monitor import recv_monitor_message

from dataflow.errors import BadValueError
from placement.schedule.program import Edge
from placement.topology import DRIVER
from workers.transport.base import (
    ABSENT,
    ALL_DONE,
    ASK,
    CANCEL,
    DONE,
    EDGE,
    FAILED,
    GET,
    PUT,
    REPLY,
    START,
    START_TIMED,
    STOPPED,
    WINDOW_BYTES,
    WINDOW_EDGE,
    Message,
    Payload,
)

HEADER = struct.Struct("<qqqq")
ENTRY = struct.Struct("<qq")
# ZeroMQ hangs up on a longer frame before it allocates anything. Larger tensors take several.
LARGEST_FRAME = 64 << 20
_CONNECT_SECONDS = 5.0
_KEEPALIVE_SECONDS = 60

_FROM_DRIVER = frozenset([START, START_TIMED, CANCEL, ABSENT, ASK, PUT, GET])
_TO_DRIVER = frozenset([DONE, ALL_DONE, FAILED, STOPPED, REPLY])
_BETWEEN_WORKERS = frozenset([EDGE, STOPPED, START, START_TIMED, ALL_DONE])
# As plain integers: arithmetic on pyzmq's enumerations costs a microsecond.
_MORE, _NOW = int(zmq.SNDMORE), int(zmq.NOBLOCK)
_EVENTS, _READABLE = int(zmq.EVENTS), int(zmq.POLLIN)

# The secret of each open Wire in this process, by the name that its socket gives the ZAP handler.
_secrets: dict[bytes, bytes] = {}
_context_lock = threading.Lock()


class Wire:
    """One party's sockets: one that all the others write to, and one to each of them."""

    def __init__(self, party: int, address: str, secret: bytes, ports: range | None) -> None:
        self._party, self._secret = party, secret
        self._most_bytes: dict[int, int] = {}
        self._outboxes: dict[int, zmq.Socket] = {}
        self._monitors: dict[int, zmq.Socket] = {}
        self._severed: set[int] = set()
        self._monitors_lock = threading.Lock()
        self._torn: zmq.Socket | None = None
        self._sizes: set[tuple[int, int]] = set()
        self._domain = secrets.token_hex(8).encode()
        self._ipv6 = ":" in address
        self._inbox = self._socket(zmq.PULL)
        _secrets[self._domain] = secret
        self._inbox.plain_server = True
        self._inbox.zap_domain = self._domain
        self._inbox.maxmsgsize = LARGEST_FRAME
        # A full queue would close TCP's window, and the sender would take that for a dead link.
        self._inbox.rcvhwm = 0
        host = f"tcp://[{address}]" if self._ipv6 else f"tcp://{address}"
        for port in ports or ["*"]:
            try:
                self._inbox.bind(f"{host}:{port}")
                break
            except zmq.ZMQError as error:
                reason = str(error)
        else:
            self.close()
            raise OSError(f"no port could be opened on {address}: {reason}")
        self.endpoint: str = self._inbox.getsockopt_string(zmq.LAST_ENDPOINT)

    def fileno(self) -> int:
        """Readable when something has come since `drain` last returned."""
        return int(self._inbox.getsockopt(zmq.FD))

    def expect(self, edges: Sequence[Edge]) -> None:
        self._sizes.update((edge.index, edge.nbytes) for edge in edges)
        for edge in (edge for edge in edges if edge.may_be_shorter):
            self._most_bytes[edge.index] = max(self._most_bytes.get(edge.index, 0), edge.nbytes)

    def connect(self, endpoints: Mapping[int, str], patience: float) -> None:
        for party, endpoint in endpoints.items():
            outbox = self._outboxes[party] = self._socket(zmq.PUSH)
            outbox.plain_username, outbox.plain_password = b"dataflow", self._secret
            # A send never waits for its receiver, and a run bounds what is queued.
            outbox.sndhwm = 0
            outbox.tcp_maxrt = int(min(patience * 1000, 2**31 - 1))
            # A firewall forgets a connection that stays idle.
            outbox.tcp_keepalive, outbox.tcp_keepalive_idle = 1, _KEEPALIVE_SECONDS
            events = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED
            with _as_os_error():
                self._monitors[party] = outbox.get_monitor_socket(
                    events, f"inproc://monitor-{self._domain.decode()}-{party}"
                )
                outbox.connect(endpoint)

    def await_connections(self) -> None:
        deadline = monotonic() + _CONNECT_SECONDS
        with self._monitors_lock:
            for party, monitor in self._monitors.items():
                answered = monitor.poll(int(max(deadline - monotonic(), 0) * 1000))
                event = answered and recv_monitor_message(monitor)["event"]
                if event != zmq.EVENT_HANDSHAKE_SUCCEEDED:
                    theirs = self._outboxes[party].getsockopt_string(zmq.LAST_ENDPOINT)
                    raise ConnectionError(f"{theirs} does not answer {self.endpoint}")

    def severed(self) -> tuple[int, ...]:
        """ZeroMQ connects again by itself, but what was on its way is lost."""
        if self._monitors_lock.acquire(blocking=False):
            try:
                self._severed.update(x for x, monitor in self._monitors.items() if monitor.poll(0))
            finally:
                self._monitors_lock.release()
        return tuple(self._severed)

    def post(self, destination: int, kind: int, run: int, subject: int, payload: Payload) -> None:
        if self._torn is not None:
            # Ctrl-C cut a message short. This ends it, as one that will be dropped.
            self._torn.send(b"", _NOW)
        frame: bytes | memoryview = HEADER.pack(kind, run, self._party, subject) + b"".join(
            [ENTRY.pack(edge, slot.nbytes) for edge, slot in payload.items()]
        )
        outbox = self._torn = self._outboxes[destination]
        for slot in payload.values():
            for start in range(0, slot.nbytes, LARGEST_FRAME):
                outbox.send(frame, _MORE | _NOW, copy=False)
                frame = slot[start : start + LARGEST_FRAME].data
        outbox.send(frame, _NOW, copy=False)
        self._torn = None

    def wait(
        self, timeout: float | None, watched: Collection[int], wakeup: socket.socket | None
    ) -> list[int]:
        """Sleep until there is something to drain, or give those of `watched` that have hung up.

        While `wakeup` can be read, all count as having done so.
        """
        monitors = {self._monitors[party]: party for party in watched}
        sources: list[Any] = [self._inbox, *monitors, *([wakeup.fileno()] if wakeup else [])]
        milliseconds = -1 if timeout is None else math.ceil(min(max(timeout, 0), 1e6) * 1e3)
        ready = dict(zmq.zmq_poll([(source, _READABLE) for source in sources], milliseconds))
        if wakeup and wakeup.fileno() in ready:
            return list(watched)
        return [party for monitor, party in monitors.items() if monitor in ready]

    def drain(self) -> list[Message]:
        messages, inbox = [], self._inbox
        while int(inbox.getsockopt(_EVENTS)) & _READABLE:
            frames = [inbox.recv(_NOW, copy=False)]
            while frames[-1].more:
                frames.append(inbox.recv(_NOW, copy=False))
            if message := self._parse(frames[0].bytes, frames[1:]):
                messages.append(message)
        return messages

    def close(self) -> None:
        _secrets.pop(self._domain, None)
        with self._monitors_lock:
            for party, monitor in self._monitors.items():
                self._outboxes[party].disable_monitor()
                monitor.close(0)
            self._monitors = {}
        for box in (self._inbox, *self._outboxes.values()):
            box.close(0)

    def _parse(self, header: bytes, frames: list[zmq.Frame]) -> Message | None:
        if len(header) < HEADER.size or (len(header) - HEADER.size) % ENTRY.size:
            return None
        kind, run, source, subject = HEADER.unpack_from(header)
        allowed = _TO_DRIVER if self._party == DRIVER else _BETWEEN_WORKERS
        if source not in self._outboxes or kind not in (
            _FROM_DRIVER if source == DRIVER else allowed
        ):
            return None
        payload, position, sizes = {}, 0, self._sizes
        if kind >= PUT:
            sizes = {(WINDOW_EDGE, subject)}
            if run >= 0 or not 0 <= subject <= WINDOW_BYTES or (kind == PUT and not frames):
                return None
        for edge, nbytes in ENTRY.iter_unpack(header[HEADER.size :]):
            is_shorter = kind < PUT and 0 < nbytes <= self._most_bytes.get(edge, 0)
            if not (is_shorter or (edge, nbytes) in sizes) or edge in payload:
                return None
            due = [min(LARGEST_FRAME, nbytes - x) for x in range(0, nbytes, LARGEST_FRAME)]
            own, position = frames[position : position + len(due)], position + len(due)
            if list(map(len, own)) != due:
                return None
            if pieces := [np.frombuffer(frame.buffer, np.uint8) for frame in own]:
                payload[edge] = pieces[0] if len(pieces) == 1 else np.concatenate(pieces)
        if kind == EDGE and subject not in payload and (subject, 0) not in self._sizes:
            return None
        return (kind, run, source, subject, payload) if position == len(frames) else None

    def _socket(self, kind: int) -> zmq.Socket:
        with _context_lock, _as_os_error():
            box = _context().socket(kind)
        box.linger, box.ipv6 = 0, self._ipv6
        return box


def allowed_ports() -> range | None:
    text = os.environ.get("DATAFLOW_PORTS", "").strip()
    if not text:
        return None
    first, _, last = text.partition("-")
    if not (first.isdecimal() and last.isdecimal() and 0 < int(first) <= int(last) < 1 << 16):
        raise BadValueError(f"DATAFLOW_PORTS is a range like 7000-7099, not {text!r}.")
    return range(int(first), int(last) + 1)


@contextmanager
def _as_os_error() -> Iterator[None]:
    """ZeroMQ's errors, such as having no descriptor left, are of a class of their own."""
    try:
        yield
    except zmq.ZMQError as error:
        raise OSError(error.errno, error.strerror) from None


@cache
def _context() -> zmq.Context:
    """A context of our own, so that our ZAP handler never authenticates a user's sockets."""
    context: zmq.Context = zmq.Context()
    context.set(zmq.MAX_SOCKETS, min(int(context.get(zmq.SOCKET_LIMIT)), 1 << 14))
    zap = context.socket(zmq.REP)
    zap.bind("inproc://zeromq.zap.01")
    threading.Thread(target=_authenticate, args=(zap,), name="dataflow ZAP", daemon=True).start()
    return context


def _authenticate(zap: zmq.Socket) -> None:
    """Answers ZeroMQ's authentication requests (ZAP, RFC 27)."""
    with suppress(zmq.ContextTerminated):
        while True:
            version, request, domain, *_, password = zap.recv_multipart()
            secret = _secrets.get(domain)
            admitted = secret is not None and hmac.compare_digest(password, secret)
            zap.send_multipart([version, request, b"200" if admitted else b"400", b"", b"", b""])
