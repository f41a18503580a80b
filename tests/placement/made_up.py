"""Plans for devices that do not exist."""

from functools import partial

import dataflow as df
from dataflow.core.device_names import DeviceName
from dataflow.lowering.request import Request
from placement.placer.constraints import resolve
from placement.schedule.build import build_schedule
from placement.schedule.verify import verify
from placement.sharding.expansion import with_collectives_expanded
from placement.targets.specialise import legalise
from placement.topology import DRIVER, Device, Topology
from tests.dataflow.oracle import Oracle


def cpus(count):
    return Topology(tuple(Device(DeviceName(0, "CPU", index)) for index in range(count)))


def mirrored(computation, topology, shares="even"):
    strategy, computation = df.distribute.MirroredStrategy(shares=shares), legalise(computation)
    placed = strategy._distribute(computation, topology, resolve(computation, topology)).computation
    return with_collectives_expanded(placed, topology)


def split_oracle(shares):
    """The NumPy evaluator, on the graph as MirroredStrategy rewrites it."""
    rewrite = partial(mirrored, topology=cpus(len(shares)), shares=shares)
    return Oracle(rewrite=rewrite, on_workers=True, spare_bytes=0)


def schedule_of(fetches, feeds=None, devices=2, *, replicated=False):
    """Unless replicated, each op goes to the first device that it may."""
    computation = legalise(Request(df.get_default_graph(), fetches, feeds).lower())
    topology = cpus(devices) if isinstance(devices, int) else devices
    if replicated:
        placed = mirrored(computation, topology)
    else:
        colocations = resolve(computation, topology)
        placed = computation.on_devices(lambda node: colocations[node.origin.name].allowed[0])
    schedule = build_schedule(placed, topology)
    verify(schedule)
    return schedule


def between_devices(schedule):
    """The edges that carry a tensor from one device to others."""
    return [e for e in schedule.edges if e.type and DRIVER not in (e.source, *e.destinations)]
