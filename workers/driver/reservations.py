"""Which devices a Client has now. On a cluster it holds their reservations."""

from __future__ import annotations

import random
import time
from collections.abc import Mapping
from concurrent import futures
from concurrent.futures import Future
from functools import partial
from typing import TYPE_CHECKING

from dataflow.errors import UnavailableError
from dataflow.support.progress import stage
from workers.devices import selection
from workers.devices.selection import DeviceBinding, DevicesArgument
from workers.driver import watchdog
from workers.support.threads import in_thread

if TYPE_CHECKING:
    from workers.cluster.reservation import Reservation

# A job that has just ended takes a moment to let go, and two that start together must not both
# give up.
_RETRY_SECONDS = 3.0


class Reservations:
    def __init__(self, request: DevicesArgument, *, on_cluster: bool, defers: bool) -> None:
        """If it `defers`, a CPU's first self-test runs in the background, until `prove`."""
        self.request, self._on_cluster = request, on_cluster
        self.closed = False
        self._tasks: dict[str, int] = {}
        self._holdings: list[Reservation] = []
        self._self_test: Future[bool] | None = None
        if defers and (presumed := selection.awaiting_self_test(request)):
            self.bindings = presumed
            self._self_test = in_thread(partial(selection.pass_self_tests, presumed), daemon=False)
        else:
            self.bindings = self.choose(request)

    @property
    def is_proven(self) -> bool:
        return self._self_test is None

    def prove(self) -> bool:
        """Wait for the self-test, and choose again if it fails. Gives whether it did."""
        if self._self_test is None:
            return False
        with stage("starting"):
            futures.wait([self._self_test])
            # The verdict is remembered, unless Ctrl-C ended the test.
            if has_failed := not selection.pass_self_tests(self.bindings):
                self.bindings = self.choose(self.request)
        self._self_test = None
        return has_failed

    def choose(self, request: DevicesArgument) -> list[DeviceBinding]:
        """Reserve devices for a request, beside those held. `keep` lets go of the others."""
        if not self._on_cluster:
            return selection.resolve(request)
        from workers.cluster import fleet, reservation

        deadline = None
        while True:
            hosts = fleet.discover(self._tasks, oclgrind=selection.wants_oclgrind(request))
            deadline = deadline or time.monotonic() + _RETRY_SECONDS
            bindings = None
            try:
                bindings = selection.resolve(request, hosts)
                self._holdings += reservation.reserve(bindings)
                return bindings
            except UnavailableError as error:
                may_pass = isinstance(error, reservation.Contested) or any(x.taken for x in hosts)
                if not may_pass or time.monotonic() > deadline:
                    stock = map(selection.inventory, hosts if bindings else ())
                    raise UnavailableError(" ".join([str(error), *stock])) from None
            time.sleep(random.SystemRandom().uniform(0.1, 0.4))

    def keep(self, bindings: list[DeviceBinding]) -> None:
        self.bindings = bindings
        if self._on_cluster:
            from workers.cluster import reservation

            before, self._holdings = self._holdings, reservation.reserve(bindings)
            reservation.release(before)

    def drop_lost_hosts(self, dead: Mapping[str, str]) -> list[str]:
        """Give up the devices on hosts that are gone, and name them. `dead` is by device name."""
        if not self._on_cluster:
            return []
        from workers.cluster import fleet

        silent = {x.node for x in self.bindings if dead.get(str(x.device.name)) == watchdog.SILENT}
        there = fleet.answering({binding.node for binding in self.bindings}, silent)
        gone = [x for x in self.bindings if x.node not in there]
        if gone:
            # With no survivor, the request may still be met by the other hosts.
            self.keep([x for x in self.bindings if x.node in there] or self.choose(self.request))
        return [f"{binding.device.name} on {binding.device.host}" for binding in gone]

    def close(self) -> None:
        self.closed = True
        holdings, self._holdings = self._holdings, []
        if holdings:
            from workers.cluster import reservation

            reservation.release(holdings)
