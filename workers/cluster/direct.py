"""Calls to an object in another process of this host, over loopback and without Ray.

A private Ray's workers are called this way, so their variables stay within reach whatever becomes
of Ray, and no array passes through its object store.

    caller's secret --> callee's secret --> (request --> reply) ...

Any local user can connect, so neither side unpickles anything until it has seen the other's secret.
Only a few connections may wait to show theirs, so strangers cannot use up threads or descriptors.
A connection carries one call at a time, and has a thread at each end.
"""

from __future__ import annotations

import hmac
import os
import pickle
import queue
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import cloudpickle
import numpy as np
import psutil

from dataflow.errors import ResourceExhaustedError
from workers.support.liveness import TICK_SECONDS, WorkerDied, is_alive

_SECRET_BYTES = 32
# One more closes the oldest. A time limit would also close that of a script that is suspended.
_MOST_UNAUTHENTICATED = 8
_HANDSHAKES = 10
_COUNT = np.dtype(np.int64)


@dataclass(frozen=True)
class Endpoint:
    pid: int
    port: int
    callers_secret: bytes = field(repr=False)
    callees_secret: bytes = field(repr=False)


class _Connection:
    def __init__(self, stream: socket.socket, is_alive: Callable[[], bool] = lambda: True) -> None:
        """A child that the other process forked can keep the stream open after its death."""
        self._stream, self._is_alive = stream, is_alive
        stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def require(self, secret: bytes) -> None:
        if not hmac.compare_digest(self._read(len(secret)).tobytes(), secret):
            raise ConnectionError("it does not know the secret")

    def write(self, data: bytes | memoryview) -> None:
        self._move(self._stream.send, memoryview(data))

    def send(self, parts: list[memoryview]) -> None:
        self.write(np.array([len(parts), *map(len, parts)], _COUNT).tobytes())
        for part in parts:
            self.write(part)

    def receive(self) -> Any:
        """After any error but an OSError, the next message can still be received."""
        (count,) = self._read(_COUNT.itemsize).view(_COUNT)
        sizes = self._read(count * _COUNT.itemsize).view(_COUNT).tolist()
        try:
            parts = [np.empty(size, np.uint8) for size in sizes]
        except MemoryError:
            total, chunk = sum(sizes), 1 << 16
            for start in range(0, total, chunk):
                self._read(min(chunk, total - start))
            raise ResourceExhaustedError(
                f"The process of pid {os.getpid()} has no memory to receive {total:,} bytes."
            ) from None
        for part in parts:
            self._move(self._stream.recv_into, part.data)
        return pickle.loads(parts[0].data, buffers=parts[1:])

    def close(self) -> None:
        self._stream.close()

    def _read(self, nbytes: int) -> np.ndarray:
        data = np.empty(nbytes, np.uint8)
        self._move(self._stream.recv_into, data.data)
        return data

    def _move(self, some_of: Callable[[memoryview], int], rest: memoryview) -> None:
        while rest:
            try:
                moved = some_of(rest)
            except TimeoutError:
                if self._is_alive():
                    continue
                moved = 0
            if not moved:
                raise ConnectionError("its connection has closed")
            rest = rest[moved:]


def _pickled(value: object) -> list[memoryview]:
    """Contiguous arrays are parts of their own, and are not copied."""
    buffers: list[pickle.PickleBuffer] = []
    head = cloudpickle.dumps(value, protocol=5, buffer_callback=buffers.append)
    return [memoryview(head), *(buffer.raw() for buffer in buffers)]


def serve(function: Callable[..., Any]) -> Endpoint:
    """Answer calls to it until the process ends."""
    listener = socket.create_server(("127.0.0.1", 0), backlog=socket.SOMAXCONN)
    port = listener.getsockname()[1]
    endpoint = Endpoint(os.getpid(), port, *(secrets.token_bytes(_SECRET_BYTES) for _ in range(2)))
    unauthenticated: list[socket.socket] = []
    lock = threading.Lock()

    def reply(connection: _Connection) -> list[memoryview]:
        try:
            return _pickled((function(*connection.receive()), None))
        except Exception as error:
            return _pickled((None, error))

    @contextmanager
    def handshake(stream: socket.socket) -> Iterator[None]:
        with lock, suppress(OSError):
            unauthenticated.append(stream)
            if len(unauthenticated) > _MOST_UNAUTHENTICATED:
                unauthenticated.pop(0).shutdown(socket.SHUT_RDWR)
        try:
            yield
        finally:
            with lock, suppress(ValueError):
                unauthenticated.remove(stream)

    def answer(stream: socket.socket) -> None:
        with stream, suppress(OSError):
            stream.settimeout(None)
            connection = _Connection(stream)
            with handshake(stream):
                connection.require(endpoint.callers_secret)
            connection.write(endpoint.callees_secret)
            while stream.recv(1, socket.MSG_PEEK):
                connection.send(reply(connection))

    def accept() -> None:
        stream = None
        while True:
            try:
                stream = stream or listener.accept()[0]
                _in_thread(answer, stream)
                stream = None
            except (OSError, RuntimeError):
                # It has no descriptor or thread to spare. Hanging up would look like its death.
                time.sleep(TICK_SECONDS)

    _in_thread(accept)
    return endpoint


class Caller:
    def __init__(self, endpoint: Future[Endpoint]) -> None:
        """Calls wait for the endpoint, and share its error if there is none."""
        self._located: Future[tuple[Endpoint, psutil.Process]] = Future()
        self._requests: queue.SimpleQueue[tuple[list[memoryview], Future[Any]] | None]
        self._requests = queue.SimpleQueue()
        self._threads = self._unanswered = 0
        self._lock, self._is_killed = threading.Lock(), False
        endpoint.add_done_callback(self._locate)

    def call(self, *arguments: Any) -> Future[Any]:
        """An array among the arguments must not change until the call has ended."""
        answer: Future[Any] = Future()
        request = _pickled(arguments)
        with self._lock:
            if self._is_killed:
                answer.set_exception(WorkerDied("It has been ended."))
                return answer
            if self._unanswered >= self._threads:
                self._add_thread()
            self._unanswered += 1
            self._requests.put((request, answer))
        return answer

    def kill(self) -> None:
        """End the other process, as soon as it has started."""

        def kill_process(located: Future[tuple[Endpoint, psutil.Process]]) -> None:
            # psutil refuses if the number now belongs to another process.
            with suppress(psutil.Error):
                if not located.exception():
                    located.result()[1].kill()

        with self._lock:
            self._is_killed = True
            self._requests.put(None)
        self._located.add_done_callback(kill_process)

    def _add_thread(self) -> None:
        try:
            _in_thread(self._carry_calls)
            self._threads += 1
        except RuntimeError as error:
            # With one already, the call can wait its turn.
            if not self._threads:
                raise ResourceExhaustedError(f"A worker cannot be called: {error}.") from None

    def _locate(self, endpoint: Future[Endpoint]) -> None:
        try:
            self._located.set_result((endpoint.result(), psutil.Process(endpoint.result().pid)))
        except psutil.Error as error:
            self._located.set_exception(WorkerDied(str(error)))
        except Exception as error:
            self._located.set_exception(error)

    def _carry_calls(self) -> None:
        connection = None
        while request := self._requests.get():
            parts, answer = request
            try:
                connection = connection or self._connect()
                connection.send(parts)
                result, error = connection.receive()
            except OSError as broken:
                if connection:
                    connection.close()
                has_ended = isinstance(broken, ConnectionError)
                connection, result = None, None
                error = WorkerDied(f"It has ended: {broken}.") if has_ended else broken
            except Exception as other:
                result, error = None, other
            with self._lock:
                self._unanswered -= 1
            if error is None:
                answer.set_result(result)
            else:
                answer.set_exception(error)
            # They may hold every variable, and the next call may be hours away.
            del request, parts, answer, result, error
        self._requests.put(None)
        if connection:
            connection.close()

    def _connect(self) -> _Connection:
        """Other connections may crowd one out before its secret has been read."""
        for _ in range(_HANDSHAKES - 1):
            with suppress(ConnectionError):
                return self._shake_hands()
        return self._shake_hands()

    def _shake_hands(self) -> _Connection:
        endpoint, process = self._located.result()
        if not is_alive(process):
            raise ConnectionError("its process is gone")
        stream = socket.create_connection(("127.0.0.1", endpoint.port), None)
        try:
            stream.settimeout(TICK_SECONDS)
            connection = _Connection(stream, lambda: is_alive(process))
            connection.write(endpoint.callers_secret)
            connection.require(endpoint.callees_secret)
        except BaseException:
            stream.close()
            raise
        return connection


def _in_thread(function: Callable[..., None], *arguments: object) -> None:
    threading.Thread(target=function, args=arguments, name="dataflow call", daemon=True).start()
