"""Chooses the transport for workers that are all on the driver's host."""

from __future__ import annotations

from collections.abc import Mapping

from dataflow.support import system
from workers.transport.base import Call, DriverTransport
from workers.transport.shared import SharedDriverEnd, Spins


def driver_end(
    call: Call, workers_spin: Mapping[int, bool], driver_spins: Spins | None = None
) -> DriverTransport:
    """`workers_spin` has an entry for each device."""
    if system.shares_memory():
        return SharedDriverEnd(workers_spin, driver_spins)
    from workers.transport.loopback import LoopbackDriverEnd

    return LoopbackDriverEnd(list(workers_spin), call)
