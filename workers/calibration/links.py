"""A Session's topology when its devices are on several hosts: what it costs to cross between them.

Each host's link to the driver's host is timed, by feeding arrays and fetching them back, once in a
process. Between two other hosts the worse of their two links is assumed, as behind one switch.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace

import numpy as np

import dataflow as df
from dataflow.support import switches
from placement.cost.simulate import simulate
from placement.topology import Link, Topology
from workers.calibration import calibrate
from workers.calibration.probes import Bench, Launcher
from workers.devices.selection import DeviceBinding
from workers.planning.topology import linked, nominal, task_of

_ELEMENTS = 1 << 19
_LEAST_SECONDS = 1e-6

# By host and transport. A network changes too easily for them to be kept on disk.
_measured: dict[tuple[str, str], Link] = {}


def calibrated(
    bindings: Sequence[DeviceBinding], is_urgent: bool = True, *, launch: Launcher, transport: str
) -> Topology:
    """Unless it `is_urgent`, one host's devices are not measured for it."""
    near, far = [x for x in bindings if not task_of(x)], [x for x in bindings if task_of(x)]
    if not far:
        return calibrate.calibrated(bindings, launch if is_urgent else None, transport)
    if not switches.enabled("calibration"):
        return nominal(bindings)
    distant = calibrate.calibrated(far, launch, transport, with_links=False)
    local = calibrate.calibrated(near, launch, transport) if near else replace(distant, devices=())
    devices = {device.name: device for device in local.devices + distant.devices}
    topology = replace(local, devices=tuple(devices[binding.device.name] for binding in bindings))
    firsts = {binding.node: binding for binding in reversed(far)}
    if unknown := [
        binding for node, binding in firsts.items() if (node, transport) not in _measured
    ]:
        own = replace(topology, devices=tuple(devices[binding.device.name] for binding in unknown))
        for binding, link in zip(unknown, _measure(unknown, own, launch), strict=True):
            _measured[binding.node, transport] = link
    return linked(topology, {task_of(x): _measured[x.node, transport] for x in far})


def _measure(bindings: Sequence[DeviceBinding], topology: Topology, launch: Launcher) -> list[Link]:
    with closing(Bench(bindings, launch)) as bench:
        return [_link_to(device, bench, topology) for device in range(len(bindings))]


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
