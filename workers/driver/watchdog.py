"""Tells a slow worker from one that is dead, stopped or cut off, and says who waits for whom.

Silence from a worker proves nothing, since a compiler or a kernel may hold Python's lock for
minutes. So its host daemon is asked, which inspects the process from outside.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from concurrent import futures
from concurrent.futures import Future
from time import monotonic
from typing import TYPE_CHECKING, Any

from placement.schedule.program import Edge
from workers.backends.base import DeviceLostError
from workers.support.liveness import TICK_SECONDS, WorkerDied, patience

if TYPE_CHECKING:
    from workers.driver.worker_group import Handle
    from workers.runtime.worker_session import Status

_ANSWER_SECONDS = 1.0

DIED = "has died"
LOST = "has lost its device"
STOPPED = "is stopped by a signal"
SILENT = "is on a host that does not answer"


def fate(error: BaseException | None) -> str | None:
    """What has become of a worker whose call raised this, if it is of no more use."""
    if isinstance(error, DeviceLostError):
        return f"{LOST} ({error})"
    return DIED if isinstance(error, WorkerDied) else None


class Watchdog:
    def __init__(self, session: int, handles: Sequence[Handle], names: Sequence[str]) -> None:
        self._session, self._handles, self._names = session, handles, names
        self.patience = patience()
        self.severed: set[tuple[int, int]] = set()
        self._statuses: dict[int, Future[Any]] = {}
        self._asked_at: dict[int, float] = {}
        self._inspections: dict[int, Future[bool]] = {}
        # Counted in ticks, so that a job that was suspended whole blames nobody as it resumes.
        self._bad_ticks: Counter[int] = Counter()
        self._next_tick = 0.0

    def tick(self, devices: Collection[int], pids: Sequence[int]) -> dict[int, str]:
        """Look at these devices without waiting. Gives those to give up, and why."""
        if (now := monotonic()) < self._next_tick:
            return {}
        if now > self._next_tick + 2 * TICK_SECONDS:
            # What a host said during an earlier wait may no longer be so.
            self._inspections = {x: y for x, y in self._inspections.items() if not y.done()}
        self._next_tick = now + 0.9 * TICK_SECONDS
        faults = {x: self._died(x) or self._stalled(x, pids[x] if pids else None) for x in devices}
        return {device: fault for device, fault in faults.items() if fault}

    def silence(self, device: int) -> float:
        """For how long the device has left a ping unanswered."""
        call = self._statuses.get(device)
        return 0.0 if call is None or call.done() else monotonic() - self._asked_at[device]

    def describe(
        self, devices: Collection[int], pids: Sequence[int], edges: Sequence[Edge], otherwise: str
    ) -> str:
        """A sentence for each device, on its part in a run, or else `otherwise`."""
        if not pids:
            return f"{', '.join(self._names[x] for x in sorted(devices))} did not answer yet."
        statuses = {x: self._handles[x].call(self._session, "status") for x in sorted(devices)}
        inspections = {x: self._handles[x].is_stopped(pids[x]) for x in devices}
        futures.wait([*statuses.values(), *inspections.values()], _ANSWER_SECONDS)
        return " ".join(
            f"{self._names[x]} (pid {pids[x]}) "
            f"{self._doing(status, inspections[x], edges) or otherwise}."
            for x, status in statuses.items()
        )

    def _doing(self, status: Future[Any], inspection: Future[bool], edges: Sequence[Edge]) -> str:
        if not status.done():
            if not inspection.done() or inspection.exception():
                return SILENT
            return STOPPED if inspection.result() else "is busy in a kernel or a compiler"
        if status.exception():
            return fate(status.exception()) or DIED
        said: Status = status.result()
        edge = next((edge for edge in edges if edge.index == said.awaited), None)
        if edge is None:
            return "is computing" if said.running else ""
        what = f"{edge.op!r} ({edge.type})" if edge.type else "the word to commit"
        return f"waits for {what} from {self._names[edge.source]}"

    def _died(self, device: int) -> str | None:
        call = self._statuses.get(device)
        if call is not None:
            if not call.done():
                return None
            if how := fate(call.exception()):
                return how
            if not call.exception():
                self.severed.update((device, other) for other in call.result().severed)
        self._asked_at[device] = monotonic()
        self._statuses[device] = self._handles[device].call(self._session, "status")
        return None

    def _stalled(self, device: int, pid: int | None) -> str | None:
        inspection = self._inspections.get(device)
        doubt = SILENT
        if inspection is None or inspection.done():
            self._inspections[device] = self._handles[device].is_stopped(pid)
            if inspection is None:
                return None
            # A host daemon's death says nothing of the worker, whose own calls would fail.
            doubt = STOPPED if not inspection.exception() and inspection.result() else ""
        self._bad_ticks[device] = self._bad_ticks[device] + 1 if doubt else 0
        return doubt if self._bad_ticks[device] * TICK_SECONDS >= self.patience else None
