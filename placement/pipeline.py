"""From a lowered run to its Plan."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from dataflow.ir import Computation
from placement.constraints import resolve
from placement.place import Placer, fitted
from placement.plan import Plan
from placement.reasons import Decisions
from placement.residence import Residence
from placement.schedule import Home
from placement.strategies.base import Strategy
from placement.topology import Topology
from placement.verify import verify


@dataclass(frozen=True)
class Options:
    strategy: Strategy | None = None
    allow_soft_placement: bool = False
    deterministic: bool = False
    # Where the Session's variables live now, and those of them that another plan relies on.
    homes: Mapping[str, Home] = field(default_factory=dict)
    settled: frozenset[str] = frozenset()
    # An earlier plan for the same fetches, for the search to start from.
    like: Plan | None = None


def make_plan(computation: Computation, topology: Topology, options: Options) -> Plan:
    strategy, soft = options.strategy, options.allow_soft_placement
    colocations = resolve(computation, topology, soft=soft)
    rows: tuple[int, ...] = ()
    if strategy:
        distributed = strategy._distribute(computation, topology, colocations)
        placed, rows = fitted(distributed.computation, topology), distributed.rows
    else:
        like = options.like._decisions.placed.nodes if options.like else ()
        residence = Residence(options.homes, options.settled)
        devices = {node.origin.name: node.device or 0 for node in like}
        placer = Placer(topology, residence, options.deterministic, devices or None)
        placed = placer.place(computation, colocations)
    verify(placed.schedule)
    stayed = frozenset(
        name
        for name, home in placed.schedule.homes.items()
        if name in options.homes and home.devices[0] in options.homes[name].devices
    )
    strategy_name = type(strategy).__name__ if strategy else None
    parts = computation, placed.computation, topology, colocations
    decisions = Decisions(*parts, soft, placed.choice, strategy_name, stayed)
    return Plan(topology, placed.schedule, decisions, rows)
