"""The Topology of some devices before anything is measured, which is the same at every run."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from placement.topology import DRIVER, Link, Rates, Topology
from workers.devices.selection import DeviceBinding

# A middling GPU, and a simulator of one.
_GPU = Rates(4e12, 2e12, 1e12, 200e9, launch_seconds=10e-6, drain_seconds=20e-6)
_OCLGRIND = Rates().times(1e-4)
# 10 Gbit/s Ethernet.
_NOMINAL = Link(latency=100e-6, bytes_per_second=1.2e9, handling_seconds=25e-6)


def nominal(bindings: Sequence[DeviceBinding]) -> Topology:
    return linked(rated(bindings), {task_of(x): _NOMINAL for x in bindings if task_of(x)})


def rated(bindings: Sequence[DeviceBinding]) -> Topology:
    """The devices alone, as if they shared a host."""
    return Topology(tuple(replace(x.device, rates=_nominal_rates(x)) for x in bindings))


def _nominal_rates(binding: DeviceBinding) -> Rates:
    if binding.hardware.driver == "oclgrind":
        return _OCLGRIND
    if not binding.cores:
        return _GPU
    one = Rates()
    cores = one.times(len(binding.cores))
    return replace(cores, launch_seconds=one.launch_seconds)


def task_of(binding: DeviceBinding) -> int:
    """The driver's host is task 0."""
    return binding.device.name.task or 0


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
