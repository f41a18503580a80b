"""The workers that are in runs for which the driver has not waited."""

from __future__ import annotations

from collections.abc import Iterable

from workers.transport.base import NO_CARGO, Transport


class Unawaited:
    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        # For each such worker, the runs that it was ordered to make and has not reported.
        self.orders: dict[int, list[int]] = {}
        # For each worker, the last of them that it reported, and how that ended.
        self.endings: dict[int, tuple[int, int]] = {}

    def add(self, worker: int, run: int) -> None:
        self.orders.setdefault(worker, []).append(run)

    def hear(self, worker: int, run: int, report: int) -> None:
        """A report answers every earlier order too, since a worker skips to its latest."""
        orders = self.orders.get(worker, [])
        if run in orders:
            self.endings[worker] = run, report
            del orders[: orders.index(run) + 1]
            if not orders:
                del self.orders[worker]

    def tell(self, kind: int, workers: Iterable[int]) -> None:
        """Send each a message about its last run."""
        for worker in workers:
            self._transport.post(worker, kind, self.orders[worker][-1], 0, NO_CARGO)
