"""A Client's workers as the driver sees them, wherever they run: the calls between steps.

A WorkerGroup that has lost a worker or a connection runs nothing more. `recovery` takes what its
survivors hold to a new one.
"""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent import futures
from concurrent.futures import Future
from functools import partial
from time import monotonic
from typing import Any, Protocol

from dataflow.core.origin import users_line
from dataflow.errors import DeadlineExceededError, UnavailableError
from placement.schedule.program import Edge
from placement.topology import DRIVER
from workers.driver.watchdog import DIED, STOPPED, Watchdog, fate
from workers.runtime.worker import Settings
from workers.support.interrupts import uninterrupted
from workers.support.liveness import TICK_SECONDS
from workers.transport.base import DriverTransport

_CLOSE_SECONDS = 2.0
# The longest that a wait for calls holds Ctrl-C back.
_SLICE_SECONDS = 0.05
# A stall is reported only after a stopped or silent worker would have been given up.
_STALL_PATIENCES = 2
# However soon a host is given up, starting a process or a cold build may well take this long.
_USUAL_CALL_SECONDS = 40.0
# How a warning speaks of the calls that may be slow.
_CALL_DESCRIPTIONS = {
    "open": "Starting the workers",
    "load": "Building a run's kernels",
    "read_variables": "Reading variables",
    "fill_variables": "Making variables' initial values",
    "write_variables": "Writing variables",
    "halt": "Halting the surviving workers",
}

_session_numbers = itertools.count()


class Handle(Protocol):
    def call(self, session: int, method: str, *arguments: Any) -> Future[Any]:
        """Start `Worker.call`."""

    def is_stopped(self, pid: int | None) -> Future[bool]:
        """Ask the worker's host whether a signal has stopped that process."""

    def release(self, *, healthy: bool) -> None:
        """The Session has finished with it. One that is not healthy is never used again."""


class WorkerGroup:
    def __init__(self, handles: Sequence[Handle], names: Sequence[str]) -> None:
        self.session = next(_session_numbers)
        self.handles, self.names = tuple(handles), tuple(names)
        self.pids: list[int] = []
        # The devices that have been given up, and why.
        self.dead: dict[int, str] = {}
        # Why it can run nothing more, once that is so.
        self.fault: str | None = None
        self.closed = False
        # How long a run may take, and a worker may leave a ping unanswered during a call.
        self.timeout: float | None = None
        # The variables that would be lost with a device.
        self.only_copies_on: Callable[[int], list[str]] = lambda _: []
        self.watchdog = Watchdog(self.session, self.handles, self.names)
        # The latest calls, until they have all been answered.
        self._calls: dict[int, Future[Any]] = {}
        self.transport: DriverTransport | None = None
        self._longest_reported: dict[str, float] = {}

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
        self.transport = transport

    def call(self, method: str, arguments: Mapping[int, tuple[Any, ...]]) -> dict[int, Any]:
        """Call a WorkerSession's method on several devices at once, each with its own arguments."""
        self.settle()
        with uninterrupted():
            for device, each in arguments.items():
                self._calls[device] = self._start(device, method, each)
        self._await(self._calls, _CALL_DESCRIPTIONS.get(method, "A call to the workers"))
        calls, self._calls = self._calls, {}
        with uninterrupted():
            return {device: call.result() for device, call in calls.items()}

    def call_all(self, method: str) -> list[Any]:
        return list(self.call(method, dict.fromkeys(range(len(self.handles)), ())).values())

    def call_in_run(
        self, device: int, method: str, arguments: tuple[Any, ...], what: str, spent: float
    ) -> Any:
        """A call that is part of a run which has `spent` some of its timeout.

        It touches no variable or program, so nothing waits for it if it is abandoned.
        """
        with uninterrupted():
            call = self._start(device, method, arguments)
        self._await({device: call}, what, spent)
        return call.result()

    def settle(self) -> None:
        """Wait for the calls that an error or Ctrl-C left running, lest anything overtake them."""
        if self._calls:
            self._await(self._calls, "An earlier call to the workers")
            self._calls = {}

    def died(self, device: int, how: str = DIED) -> UnavailableError:
        self.dead.setdefault(device, how)
        self._calls.pop(device, None)
        self.fault = " ".join(f"{self._who(x)} {why}." for x, why in sorted(self.dead.items()))
        return UnavailableError(self.fault)

    def fail(self, why: str) -> UnavailableError:
        self.fault = self.fault or why
        return UnavailableError(self.fault)

    def check_health(self) -> None:
        """Called at each tick of a long wait. It raises if waiting has become useless."""
        if self.closed:
            raise UnavailableError(self.fault)
        with uninterrupted():
            if self.transport:
                self.watchdog.severed.update((DRIVER, x) for x in self.transport.severed())
            faults = self.watchdog.tick(self.living, self.pids)
        for device, how in faults.items():
            if how == STOPPED and (names := self.only_copies_on(device)):
                raise UnavailableError(
                    f"{self._who(device)} {how}, and holds the only copy of {listed(names)}. "
                    f"`kill -CONT {self.pids[device]}` on its host lets the Session go on. The "
                    "run then updates all its variables or none."
                )
            self.died(device, how)
        if faults:
            raise UnavailableError(self.fault)
        if self.watchdog.severed and not self.fault:
            ends = (
                self.names[x] if x != DRIVER else "the driver" for x in min(self.watchdog.severed)
            )
            raise self.fail("The connection from {} to {} has broken.".format(*ends))

    def review(
        self, what: str, waited: float, devices: Collection[int], edges: Sequence[Edge] = ()
    ) -> float:
        """A tick of a wait for devices in a run. Raises if it should end, or gives the next."""
        self.check_health()
        self._check_deadline(
            what, waited, self.timeout, partial(self._describe, devices, edges, "is idle")
        )
        return self.next_tick(waited)

    def next_tick(self, waited: float = 0.0) -> float:
        return TICK_SECONDS if self.timeout is None else min(self.timeout - waited, TICK_SECONDS)

    def close(self) -> None:
        """Returns within seconds, whatever state the workers are in."""
        with uninterrupted():
            if self.closed:
                return
            self.closed = True
            self.fail("The workers have left.")
            # Ray would let `close` overtake an `open`, whose memory nothing would then free.
            earlier = dict(self._calls)
            busy = futures.wait(earlier.values(), _CLOSE_SECONDS / 2).not_done
            calls = [handle.call(self.session, "close", _CLOSE_SECONDS) for handle in self.handles]
            futures.wait([calls[device] for device in self.living], _CLOSE_SECONDS + 1)
            for device, (handle, call) in enumerate(zip(self.handles, calls, strict=True)):
                left = call.done() and not call.exception() and call.result()
                is_suspect = device in self.dead or earlier.get(device) in busy
                handle.release(healthy=left and not is_suspect)

    def _who(self, device: int) -> str:
        process = f" (pid {self.pids[device]})" if self.pids else ""
        return f"The worker of {self.names[device]}{process}"

    def _describe(self, devices: Collection[int], edges: Sequence[Edge], otherwise: str) -> str:
        with uninterrupted():
            return self.watchdog.describe(devices, self.pids, edges, otherwise)

    def _start(self, device: int, method: str, arguments: tuple[Any, ...]) -> Future[Any]:
        if self.closed or device in self.dead:
            raise UnavailableError(self.fault)
        return self.handles[device].call(self.session, method, *arguments)

    def _await(
        self, calls: Mapping[int, Future[Any]], what: str, spent: float | None = None
    ) -> None:
        """The timeout is for the whole wait only in a run, which has `spent` some of it.

        Otherwise it is for pings, since a slow compile is no reason to give up.
        """
        began = monotonic()
        while waiting := self._unanswered(calls):
            waited = monotonic() - began
            describe = partial(self._describe, waiting, (), "is still at it")
            if waited >= TICK_SECONDS:
                self.check_health()
                self._require_pings(waiting, waited)
            if spent is not None:
                self._check_deadline(what, waited, self.timeout and self.timeout - spent, describe)
            elif waited >= _USUAL_CALL_SECONDS:
                self._check_deadline(what, waited, None, describe)

    def _unanswered(self, calls: Mapping[int, Future[Any]]) -> list[int]:
        """The devices that have not answered after a moment more."""
        with uninterrupted():
            waiting = futures.wait(calls.values(), _SLICE_SECONDS).not_done
            for device, call in calls.items():
                if call not in waiting and (how := fate(call.exception())):
                    raise self.died(device, how) from call.exception()
        return [device for device, call in calls.items() if call in waiting]

    def _require_pings(self, devices: Collection[int], waited: float) -> None:
        # A driver may hold Python's lock for a moment, so a ping gets at least a second.
        if self.timeout is None or waited < (allowed := max(self.timeout, 1.0)):
            return
        with uninterrupted():
            silent = [device for device in devices if self.watchdog.silence(device) >= allowed]
        if silent:
            names = ", ".join(self.names[device] for device in silent)
            raise DeadlineExceededError(
                f"No answer came from {names} within the timeout of {self.timeout:g} s. "
                + self._describe(silent, (), "has answered since")
            )

    def _check_deadline(
        self, what: str, waited: float, allowed: float | None, describe: Callable[[], str]
    ) -> None:
        if allowed is not None and waited >= allowed:
            raise DeadlineExceededError(
                f"{what} had not ended after the timeout of {self.timeout:g} s. {describe()}"
            )
        # Only a wait far longer than any reported before is news: steps may simply be long.
        longest = self._longest_reported.get(what, 0.0)
        if waited >= max(_STALL_PATIENCES * self.watchdog.patience, 4 * longest):
            self._longest_reported[what] = waited
            warn(f"{what} has taken {waited:.0f} s so far. {describe()}")


def warn(text: str) -> None:
    warnings.warn_explicit(text, UserWarning, *users_line())


def listed(names: Sequence[str], most: int = 12) -> str:
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(map(repr, names[:most])) + rest
