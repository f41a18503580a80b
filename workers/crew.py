"""A Session's workers as the driver sees them, wherever they run: the calls between steps.

A Crew that has lost a worker or a connection runs nothing more. `recovery` takes what its
survivors hold to a new one.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from concurrent import futures
from concurrent.futures import Future
from time import monotonic
from typing import Any, Protocol

from dataflow.errors import DeadlineExceededError, UnavailableError
from placement.topology import DRIVER
from workers.transport.base import DriverTransport
from workers.watch import DIED, STOPPED, TICK_SECONDS, Watch, WorkerDied
from workers.worker import Settings

_CLOSE_SECONDS = 2.0

_session_numbers = itertools.count()


class Handle(Protocol):
    def call(self, session: int, method: str, *arguments: Any) -> Future[Any]:
        """Start `Worker.call`."""

    def is_stopped(self, pid: int | None) -> Future[bool]:
        """Ask the worker's host whether a signal has stopped that process."""

    def release(self, *, healthy: bool) -> None:
        """The Session has finished with it. One that is not healthy is never used again."""


class Crew:
    def __init__(self, handles: Sequence[Handle], names: Sequence[str]) -> None:
        self.session = next(_session_numbers)
        self.handles, self.names = tuple(handles), tuple(names)
        self.pids: list[int] = []
        # The devices that have been given up, and why.
        self.dead: dict[int, str] = {}
        # Why it can run nothing more, once that is so.
        self.fault: str | None = None
        self.closed = False
        # How long a worker may leave a ping unanswered. A slow compile is no reason to give up.
        self.timeout: float | None = None
        # The variables that would be lost with a device.
        self.at_stake: Callable[[int], list[str]] = lambda _: []
        self.watch = Watch(self.session, self.handles, self.names)
        self._calls: dict[int, Future[Any]] = {}

    @property
    def living(self) -> list[int]:
        return [device for device in range(len(self.handles)) if device not in self.dead]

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
            if device in self.dead:
                raise UnavailableError(self.fault)
            self._calls[device] = self.handles[device].call(self.session, method, *each)
        self._await_calls()
        calls, self._calls = self._calls, {}
        return {device: call.result() for device, call in calls.items()}

    def call_all(self, method: str) -> list[Any]:
        return list(self.call(method, dict.fromkeys(range(len(self.handles)), ())).values())

    def died(self, device: int, how: str = DIED) -> UnavailableError:
        self.dead.setdefault(device, how)
        self._calls.pop(device, None)
        self.fault = " ".join(f"{self._who(x)} {why}." for x, why in sorted(self.dead.items()))
        return UnavailableError(self.fault)

    def disband(self, why: str) -> UnavailableError:
        self.fault = self.fault or why
        return UnavailableError(self.fault)

    def look(self) -> None:
        """Called at each tick of a long wait. It raises if waiting has become useless."""
        if self.closed:
            raise UnavailableError(self.fault)
        faults = self.watch.tick(self.living, self.pids)
        for device, how in faults.items():
            if how == STOPPED and (names := self.at_stake(device)):
                raise UnavailableError(
                    f"{self._who(device)} {how}, and holds the only copy of {listed(names)}. "
                    f"`kill -CONT {self.pids[device]}` on its host lets the Session go on. The "
                    "run then updates all its variables or none."
                )
            self.died(device, how)
        if faults:
            raise UnavailableError(self.fault)
        if self.watch.severed and not self.fault:
            ends = (self.names[x] if x != DRIVER else "the driver" for x in min(self.watch.severed))
            raise self.disband("The connection from {} to {} has broken.".format(*ends))

    def close(self) -> None:
        """Returns within seconds, whatever state the workers are in."""
        if self.closed:
            return
        self.closed = True
        self.disband("The workers have left.")
        calls = [handle.call(self.session, "close", _CLOSE_SECONDS) for handle in self.handles]
        try:
            futures.wait([calls[device] for device in self.living], _CLOSE_SECONDS + 1)
        finally:
            for device, (handle, call) in enumerate(zip(self.handles, calls, strict=True)):
                left = call.done() and not call.exception() and call.result()
                handle.release(healthy=left and device not in self.dead)

    def _who(self, device: int) -> str:
        process = f" (pid {self.pids[device]})" if self.pids else ""
        return f"The worker of {self.names[device]}{process}"

    def _await_calls(self) -> None:
        pings: dict[int, Future[Any]] = {}
        # A driver may hold Python's lock for a moment, so a ping gets at least a second.
        allowed, since = self.timeout and max(self.timeout, 1.0), monotonic()
        while True:
            waiting = {device: call for device, call in self._calls.items() if not call.done()}
            for device, call in self._calls.items():
                if device not in waiting and isinstance(call.exception(), WorkerDied):
                    raise self.died(device) from call.exception()
            if not waiting:
                return
            if futures.wait(waiting.values(), TICK_SECONDS, futures.FIRST_COMPLETED).done:
                pings, since = {}, monotonic()
                continue
            self.look()
            if not allowed or monotonic() - since < allowed:
                continue
            if silent := [device for device, ping in pings.items() if not ping.done()]:
                names = ", ".join(self.names[device] for device in silent)
                raise DeadlineExceededError(
                    f"No answer came from {names} within the timeout of {self.timeout:g} s. "
                    + self.watch.describe(silent, self.pids, ())
                )
            pings = {x: self.handles[x].call(self.session, "status") for x in waiting}
            since = monotonic()


def listed(names: Sequence[str], most: int = 12) -> str:
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(map(repr, names[:most])) + rest
