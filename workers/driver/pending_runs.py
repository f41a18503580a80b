"""The workers that are in runs for which the driver has not waited.

Those are workers that a Quorum may drop, and workers that compute an asynchronous step.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from time import monotonic

from placement.schedule.schedule import Quorum
from workers.driver.worker_group import WorkerGroup
from workers.support.liveness import TICK_SECONDS
from workers.transport.base import ASK, CANCEL, GONE, NO_PAYLOAD, Transport

# A worker with this many orders unanswered is sent no more, which bounds what is queued for it.
_MOST_ORDERS = 3


class PendingRuns:
    def __init__(self, worker_group: WorkerGroup, transport: Transport) -> None:
        self._worker_group, self._transport = worker_group, transport
        self._next_request = 0.0
        # For each such worker, the runs that it was told to start and has not reported.
        self.orders: dict[int, list[int]] = {}
        # For each worker, the last of them that it reported, and how that ended.
        self.endings: dict[int, tuple[int, int]] = {}

    def add(self, worker: int, run: int) -> None:
        self.orders[worker] = [*self.orders.get(worker, ()), run]

    def record_report(self, worker: int, run: int, report: int) -> None:
        """A report covers every earlier run too, since a worker skips to its latest."""
        orders = self.orders.get(worker, [])
        if run in orders:
            self.endings[worker] = run, report
            # In one step, so that Ctrl-C never leaves a worker listed with no order.
            if later := orders[orders.index(run) + 1 :]:
                self.orders[worker] = later
            else:
                del self.orders[worker]

    def post(self, kind: int, workers: Iterable[int]) -> None:
        """Send each a message about its last run."""
        for worker in workers:
            self._transport.post(worker, kind, self.orders[worker][-1], 0, NO_PAYLOAD)

    def poll(self, until: Callable[[], object] | None = None) -> None:
        """Between runs, take these workers' reports: those that have come, or more."""
        began = now = monotonic()
        pause = began + self._worker_group.next_tick()
        while self.orders and not (until and until()):
            for kind, run, source, _, _ in self._transport.receive(pause - now if until else 0):
                if kind == GONE:
                    raise self._worker_group.died(source)
                self.record_report(source, run, kind)
            if until is None:
                return
            if (now := monotonic()) >= pause and not until():
                self._request_reports(self.orders)
                step = self._worker_group.review("An earlier step", now - began, self.orders)
                pause = (now := monotonic()) + step

    def cancel_all(self) -> None:
        """Cancel their runs, and wait until each has reported."""
        self.post(CANCEL, self.orders)
        self.poll(until=lambda: not self.orders)

    def too_far_behind(self, quorum: Quorum) -> list[int]:
        """The workers to leave out of the next run, once enough of the others can take part."""

        def behind() -> list[int]:
            return [x for x, runs in self.orders.items() if len(runs) >= _MOST_ORDERS]

        if behind():
            self.poll()
            self.poll(until=lambda: len(quorum.workers) - len(behind()) >= quorum.needed)
        if (absent := behind()) and monotonic() >= self._next_request:
            # No wait is long now, so nothing else would notice that one has died or stopped.
            self._request_reports(absent)
            self._worker_group.check_health()
        return absent

    def _request_reports(self, workers: Iterable[int]) -> None:
        """Ctrl-C may have lost a report just as it was read."""
        self._next_request = monotonic() + TICK_SECONDS
        self.post(ASK, workers)
