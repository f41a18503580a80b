"""A Session's topology when its devices are on several hosts: what it costs to cross between them.

Each host's link to the driver's host is timed, by feeding arrays and fetching them back, once in a
process. Between two other hosts the worse of their two links is assumed, as behind one switch.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import replace

import numpy as np

import dataflow as df
from dataflow.support import switches
from placement.cost.simulate import simulate
from placement.topology import DRIVER, Link, Topology
from workers.devices.selection import Seat
from workers.planning import calibrate
from workers.planning.probes import Bench

# 10 Gbit/s Ethernet.
_NOMINAL = Link(latency=100e-6, bytes_per_second=1.2e9, handling_seconds=25e-6)
_ELEMENTS = 1 << 19
_LEAST_SECONDS = 1e-6

# By host and transport. A network changes too easily for them to be kept on disk.
_measured: dict[tuple[str, str], Link] = {}


def nominal(seats: Sequence[Seat]) -> Topology:
    return linked(calibrate.nominal(seats), {_task(x): _NOMINAL for x in seats if _task(x)})


def calibrated(seats: Sequence[Seat], launch: calibrate.Launcher, transport: str) -> Topology:
    near, far = [x for x in seats if not _task(x)], [x for x in seats if _task(x)]
    if not far:
        return calibrate.calibrated(seats, launch, transport)
    if not switches.enabled("calibration"):
        return nominal(seats)
    distant = calibrate.calibrated(far, launch, transport, wired=False)
    local = calibrate.calibrated(near, launch, transport) if near else replace(distant, devices=())
    devices = {device.name: device for device in local.devices + distant.devices}
    topology = replace(local, devices=tuple(devices[seat.device.name] for seat in seats))
    firsts = {seat.node: seat for seat in reversed(far)}
    if unknown := [seat for node, seat in firsts.items() if (node, transport) not in _measured]:
        own = replace(topology, devices=tuple(devices[seat.device.name] for seat in unknown))
        for seat, link in zip(unknown, _measure(unknown, own, launch), strict=True):
            _measured[seat.node, transport] = link
    return linked(topology, {_task(x): _measured[x.node, transport] for x in far})


def _task(seat: Seat) -> int:
    """The driver's host is task 0."""
    return seat.device.name.task or 0


def _measure(seats: Sequence[Seat], topology: Topology, launch: calibrate.Launcher) -> list[Link]:
    # The probes are not the Session's, so its memory limits do not bind them.
    seats = [replace(x, device=replace(x.device, memory=x.hardware.memory)) for x in seats]
    with closing(Bench(*launch(seats), calibrate.nominal(seats))) as bench:
        return [_link_to(device, bench, topology) for device in range(len(seats))]


def _link_to(device: int, bench: Bench, topology: Topology) -> Link:
    with bench.graph.as_default(), bench.on(device):
        fed = [df.placeholder(df.float32, [size]) for size in (1, _ELEMENTS)]
    probes = [bench.probe(x, {x: np.ones(x._type.shape, np.float32)}) for x in fed]
    small, large = (
        seconds - simulate(probe.schedule, topology).seconds
        for probe, seconds in zip(probes, bench.seconds(*probes), strict=True)
    )
    crossing = max(small / 2, _LEAST_SECONDS)
    rate = 2 * 4 * _ELEMENTS / max(large - small, _LEAST_SECONDS)
    # How a hop divides between its sender, the way and its receiver is not measured.
    return Link(crossing / 2, min(rate, topology.default_link.bytes_per_second), crossing / 4)


def linked(topology: Topology, to_driver: Mapping[int, Link]) -> Topology:
    """The topology with links between its hosts, from each one's link to the driver's, by task."""
    tasks = {DRIVER: 0} | {n: device.name.task or 0 for n, device in enumerate(topology.devices)}
    ways = {0: Link(0.0, math.inf, 0.0), **to_driver}
    between = {
        (one, other): Link(
            max(ways[one].latency, ways[other].latency),
            min(ways[one].bytes_per_second, ways[other].bytes_per_second),
            max(ways[one].handling_seconds, ways[other].handling_seconds),
            # All that leaves a host shares its network card.
            medium=f"from task {one}",
        )
        for one in ways
        for other in ways
        if one != other
    }
    links = {
        (source, destination): between[one, other]
        for source, one in tasks.items()
        for destination, other in tasks.items()
        if one != other
    }
    return replace(topology, links=links)
