"""Finds the loops and arms that each node lies in, and an order in which loops are unbroken.

A pure node goes into the innermost arm that holds all its readers, and out of every loop on which
its value does not depend. This is Click's global code motion (1995). Since it follows from the
dataflow alone, any rewrite that keeps values keeps the control flow too.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from math import prod
from typing import Any

from dataflow.ir.control import (
    Choose,
    Confined,
    ConfinedWrite,
    Control,
    Limit,
    Merge,
    OfLoop,
    Region,
)
from dataflow.ir.nodes import Node
from dataflow.primitives.boundary import Feed, Read
from dataflow.primitives.custom import CustomKernel
from dataflow.primitives.sources import Constant
from dataflow.support.traversal import topological_order


def has_blocks(nodes: Sequence[Node]) -> bool:
    return any(x.primitive.effect and isinstance(x.primitive, Control) for x in nodes)


def regions_of(nodes: Sequence[Node]) -> dict[Node, Region]:
    """It leaves out the nodes that are in no block, so it is empty for most computations."""
    if not has_blocks(nodes):
        return {}
    earliest: dict[Node, Region] = {}
    for node in nodes:
        if isinstance(primitive := node.primitive, Control):
            earliest[node] = primitive.home
        elif isinstance(primitive, Confined | ConfinedWrite | CustomKernel):
            earliest[node] = primitive.within
        else:
            earliest[node] = max(map(earliest.__getitem__, node.inputs), key=len, default=())
    latest: dict[Node, Region] = {}
    regions: dict[Node, Region] = {}
    for node in reversed(nodes):
        primitive, region = node.primitive, earliest[node]
        if not (primitive.host_only or isinstance(primitive, Feed | Read | Constant)):
            deeper = latest.get(node, ())[len(region) :]
            region += tuple(takewhile(lambda block: block.arm is not None, deeper))
        if region:
            regions[node] = region
        for number, operand in enumerate(node.inputs):
            wanted = primitive.reads_in(number) if isinstance(primitive, Control) else region
            latest[operand] = _shared(latest.get(operand, wanted), wanted)
    return regions


def _shared(one: Region, other: Region) -> Region:
    if one == other:
        return one
    return tuple(a for a, _ in takewhile(lambda x: x[0] == x[1], zip(one, other, strict=False)))


def stretches_of(nodes: Sequence[Node]) -> dict[Node, Hashable]:
    """Nodes may be joined, in a kernel or a message, only where these are equal or both missing.

    That is their region, and the latest loop or branch behind them: joining a node before a loop
    with one after it would make the loop wait for itself.
    """
    if not has_blocks(nodes):
        return {}
    regions, behind = regions_of(nodes), dict[Node, int]()
    for node in nodes:
        own = node.primitive.number if isinstance(node.primitive, Control) else 0
        behind[node] = max([own, *map(behind.__getitem__, node.inputs)])
    return {node: (regions.get(node, ()), behind[node]) for node in nodes}


def repeats_of(nodes: Sequence[Node]) -> dict[Node, int]:
    """How often each node in a block is expected to run, if every arm is taken."""
    regions = regions_of(nodes)
    limits = (x.primitive for x in nodes if regions)
    trips = {x.number: x.trips for x in limits if isinstance(x, Limit)}
    return {node: prod(trips[x] for x in loops_in(region)) for node, region in regions.items()}


def loops_in(region: Region) -> tuple[int, ...]:
    return tuple(block.number for block in region if block.arm is None)


def choices_of(node: Node, regions: Mapping[Node, Region]) -> Iterator[int]:
    """The choices that must have been made before it is known whether and how a node runs."""
    primitive = node.primitive
    region = primitive.region if isinstance(primitive, Control) else regions.get(node, ())
    yield from (block.number for block in region if block.arm is not None)
    if isinstance(primitive, Merge):
        yield primitive.number


@dataclass(frozen=True)
class Nest:
    """A loop's items in order, among them its `Limit`, `Carried` and `Last` nodes."""

    items: Sequence[int | Nest]

    def all(self) -> Iterator[int]:
        for item in self.items:
            yield from item.all() if isinstance(item, Nest) else (item,)


def nested_order(
    nodes: Sequence[Node],
    regions: Mapping[Node, Region],
    needs: Sequence[Collection[int]],
    rank: Callable[[int], Any] = int,
) -> list[int | Nest]:
    """As `topological_order`, for items that each stand where one of these nodes does."""
    choosers: defaultdict[int, list[int]] = defaultdict(list)
    for item, node in enumerate(nodes):
        if isinstance(node.primitive, Choose):
            choosers[node.primitive.number].append(item)
    needs = [
        {*needed, *(x for number in choices_of(node, regions) for x in choosers[number])}
        for node, needed in zip(nodes, needs, strict=True)
    ]
    paths = [
        loops_in(x.primitive.inside if isinstance(x.primitive, OfLoop) else regions.get(x, ()))
        for x in nodes
    ]

    def ordered(items: Sequence[int], depth: int) -> list[int | Nest]:
        # An item on its own, or those of one loop.
        units: defaultdict[int, list[int]] = defaultdict(list)
        for item in items:
            units[-paths[item][depth] if paths[item][depth:] else item].append(item)
        keys = list(units)
        unit_of = {item: unit for unit, key in enumerate(keys) for item in units[key]}
        waits = [
            {unit_of.get(x, unit) for item in units[key] for x in needs[item]} - {unit}
            for unit, key in enumerate(keys)
        ]
        limits = (next((x for x in units[key] if _begins(nodes[x], -key)), key) for key in keys)
        order = topological_order(waits, list(map(rank, limits)).__getitem__)
        assert len(order) == len(keys), "a loop waits for itself"
        return [x if (x := keys[at]) >= 0 else Nest(ordered(units[x], depth + 1)) for at in order]

    return ordered(range(len(nodes)), 0)


def _begins(node: Node, loop: int) -> bool:
    return isinstance(node.primitive, Limit) and node.primitive.number == loop
