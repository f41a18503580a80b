"""A Session's workers as the driver sees them, wherever they run: the calls between steps."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from concurrent import futures
from concurrent.futures import Future
from typing import Any, Protocol

from dataflow.errors import DeadlineExceededError, UnavailableError
from workers.transport.base import DriverTransport
from workers.worker import Settings

_CLOSE_SECONDS = 2.0

_session_numbers = itertools.count()


class WorkerDied(Exception):
    """What a Handle's future raises when the worker's process has ended."""


class Handle(Protocol):
    def call(self, session: int, method: str, *arguments: Any) -> Future[Any]:
        """Start `Worker.call`."""

    def release(self, *, healthy: bool) -> None:
        """The Session has finished with it. One that is not healthy is never used again."""


class Crew:
    def __init__(self, handles: Sequence[Handle], names: Sequence[str]) -> None:
        self.session = next(_session_numbers)
        self.handles, self.names = tuple(handles), tuple(names)
        self.pids: list[int] = []
        self.dead: set[int] = set()
        # How long a worker may leave a ping unanswered. A slow compile is no reason to give up.
        self.patience: float | None = None
        self._calls: dict[int, Future[Any]] = {}

    def open(
        self, transport: DriverTransport, limits: Sequence[int], settings: Sequence[Settings]
    ) -> None:
        arguments = {
            device: (name, limits[device], settings[device], transport.ticket(device))
            for device, name in enumerate(self.names)
        }
        self.pids = list(self.call("open", arguments).values())
        transport.admit()
        self.call_all("start")

    def call(self, method: str, arguments: Mapping[int, tuple[Any, ...]]) -> dict[int, Any]:
        """Call a Tenant's method on several devices at once, each with its own arguments."""
        # A call that an error or Ctrl-C left running must not overtake these.
        self._await_calls()
        self._calls = {}
        for device, each in arguments.items():
            self._calls[device] = self.handles[device].call(self.session, method, *each)
        self._await_calls()
        calls, self._calls = self._calls, {}
        return {device: call.result() for device, call in calls.items()}

    def call_all(self, method: str) -> list[Any]:
        return list(self.call(method, dict.fromkeys(range(len(self.handles)), ())).values())

    def died(self, device: int) -> UnavailableError:
        self.dead.add(device)
        process = f" (pid {self.pids[device]})" if self.pids else ""
        return UnavailableError(
            f"The worker of {self.names[device]}{process} has died. A new Session gets a new one."
        )

    def close(self) -> None:
        """Returns within seconds, whatever state the workers are in."""
        calls = [handle.call(self.session, "close", _CLOSE_SECONDS) for handle in self.handles]
        futures.wait(calls, _CLOSE_SECONDS + 1)
        for handle, call in zip(self.handles, calls, strict=True):
            handle.release(healthy=call.done() and not call.exception() and call.result())

    def _await_calls(self) -> None:
        pings: dict[int, Future[Any]] = {}
        while True:
            for device, call in self._calls.items():
                if call.done() and isinstance(call.exception(), WorkerDied):
                    raise self.died(device) from call.exception()
            waiting = {device: call for device, call in self._calls.items() if not call.done()}
            if not waiting:
                if any(isinstance(x.exception(), WorkerDied) for x in self._calls.values()):
                    continue
                return
            # A driver may hold Python's lock for a moment, so a ping gets at least a second.
            timeout = self.patience and max(self.patience, 1.0)
            if futures.wait(waiting.values(), timeout, futures.FIRST_COMPLETED).done:
                pings = {}
                continue
            if silent := [self.names[device] for device, x in pings.items() if not x.done()]:
                raise DeadlineExceededError(
                    f"No answer came from {', '.join(silent)} within the timeout of "
                    f"{self.patience:g} s."
                )
            pings = {x: self.handles[x].call(self.session, "ping") for x in waiting}
