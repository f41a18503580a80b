"""From a lowered run to its Plan."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from dataflow.ir import Computation
from placement.constraints import resolve
from placement.partition import partition
from placement.plan import Home, Plan
from placement.strategies.base import Strategy
from placement.topology import Topology
from placement.verify import verify


@dataclass(frozen=True)
class Options:
    strategy: Strategy | None = None
    allow_soft_placement: bool = False
    deterministic: bool = False
    # Where the Session's variables live now.
    homes: Mapping[str, Home] = field(default_factory=dict)


def make_plan(computation: Computation, topology: Topology, options: Options) -> Plan:
    colocations = resolve(computation, topology, soft=options.allow_soft_placement)
    if options.strategy:
        placed = options.strategy._distribute(computation, topology, colocations).computation
    else:
        placed = computation.on_devices(lambda node: colocations[node.origin.name].preferred[0])
    schedule = partition(placed, topology)
    verify(schedule)
    return Plan(topology, schedule)
