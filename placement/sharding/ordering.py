"""The order in which devices work through a sharded computation.

A device does all that it can before it waits for another: its work falls into rounds. Within a
round it finishes one micro-batch before it starts the next, to free activations early. Only a
value that needs every micro-batch, such as a batch statistic, makes another round.
"""

from __future__ import annotations

import heapq
import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

from dataflow.ir.nodes import Computation, Node
from dataflow.primitives.elementwise import Elementwise
from dataflow.primitives.movement import Movement
from dataflow.support import switches
from dataflow.support.symbolic.example import estimating
from placement.sharding.communication import Accumulation, AllGather, Join, Reduction
from placement.topology import Topology
from placement.work import arithmetic_seconds

# A device that waits for a late message holds up its backward pass, so arrivals are overestimated.
_CAUTION = 1.25


class WrittenOut(NamedTuple):
    """One collective."""

    operands: Sequence[Node]
    steps: Sequence[Node]


@estimating()
def ordered(computation: Computation) -> list[Node]:
    """For a run whose collectives are nodes."""
    rounds = _rounds(computation)
    nodes = sorted(
        computation.nodes, key=lambda x: (rounds[x], -1 if x.microbatch is None else x.microbatch)
    )
    return _with_backward_work_late(nodes)


@estimating()
def interleaved(
    computation: Computation, written: Sequence[WrittenOut], topology: Topology, *, overlaps: bool
) -> Computation:
    """Spreads out the steps of collectives, which were each written where its result is due.

    A device cuts and packs its term as soon as it has made it. Steps that pass a message on are
    done when the devices next wait for one another, for all the collectives then under way.
    """
    nodes, consumers = computation.nodes, computation.consumers()
    place = {node: (float(at), 0) for at, node in enumerate(nodes)}
    # For some devices and a count of hops, where the collectives with at least so many are due.
    waits: dict[Hashable, list[float]] = defaultdict(list)
    relays: set[Node] = set()
    for operands, steps in written:
        made = {x.device: place[x] for x in sorted(operands, key=place.__getitem__)}
        due, last = place[steps[0]][0] - 0.5, max(made.values())[0]
        for node in reversed(steps):
            if any(x.device != node.device or x in relays for x in consumers[node]):
                relays.add(node)
        hops: dict[Node, int] = {}
        for node in steps:
            ready = (hops.get(x, 0) + (x.device != node.device) for x in node.inputs)
            hops[node] = max(ready, default=0)
        for hop in range(1, max(hops.values()) + 1):
            waits[frozenset(made), hop].append(due)
        for node, hop in hops.items():
            if not hop:
                place[node] = made.get(node.device) or min(made.values())
            elif node in relays:
                own = waits[frozenset(made), hop]
                place[node] = own[bisect_right(own, last)], hop
    live = computation.with_nodes(sorted(nodes, key=place.__getitem__))
    # On one host the devices themselves do the moving, so nothing could overlap.
    hosts = {topology.devices[x.device or 0].name.task for x in relays}
    if overlaps and len(hosts) > 1 and switches.enabled("overlap"):
        return replace(live, nodes=tuple(_overlapped(live.nodes, relays, topology)))
    return live


def _with_backward_work_late(nodes: list[Node]) -> list[Node]:
    """A gradient's cheap work on forward values alone goes just before its first reader.

    It waits for nothing, so it would else run in the forward pass, and so would whatever is
    recomputed for it.
    """
    early: set[Node] = set()
    for node in nodes:
        is_cheap = isinstance(node.primitive, Elementwise | Movement | Join)
        computed = (x for x in node.inputs if x.inputs and x not in early)
        is_ready = not any(x.origin.is_backward or x.device != node.device for x in computed)
        if is_cheap and node.origin.is_backward and is_ready:
            early.add(node)
    position = {node: at for at, node in enumerate(nodes)}
    wanted: dict[Node, int] = {}
    for node in reversed(nodes):
        position[node] = wanted.get(node, position[node])
        for x in early.intersection(node.inputs):
            is_near = (x.device, x.microbatch) == (node.device, node.microbatch)
            wanted[x] = min(wanted.get(x, len(nodes)), position[node if is_near else x])
    return sorted(nodes, key=position.__getitem__)


def _waits(operand: Node, reader: Node) -> int:
    """The rounds between them."""
    if isinstance(primitive := reader.primitive, AllGather):
        return 0
    if operand.device != reader.device:
        scheme = primitive.scheme if isinstance(primitive, Reduction) else None
        return scheme.hops(len(reader.inputs)) if scheme else 1
    return operand.microbatch is not None and (
        reader.microbatch is None or reader.microbatch < operand.microbatch
    )


def _rounds(computation: Computation) -> dict[Node, float]:
    nodes = computation.nodes
    rounds: dict[Node, float] = {}
    for node in nodes:
        rounds[node] = max((rounds[x] + _waits(x, node) for x in node.inputs), default=0)
    last = max((rounds[node] for node in nodes if node.microbatch is not None), default=0)
    if not last:
        return rounds
    # The backward pass of a masked mean waits for the mask's sum. Had the forward pass not waited
    # too, every micro-batch's activations would be kept.
    latest = {node: math.inf if node.microbatch is None else last for node in nodes}
    for node in reversed(nodes):
        for operand in node.inputs:
            latest[operand] = min(latest[operand], latest[node] - _waits(operand, node))
    # A term that is sent in pieces is never kept whole.
    cut = {x for node in nodes if _is_scatter(node) for x in node.inputs}
    for node in nodes:
        freed = sum(x.type.nbytes for x in node.inputs if x.inputs and x.microbatch is not None)
        if node.microbatch is not None and node.type.nbytes > freed and node not in cut:
            rounds[node] = latest[node]
        else:
            rounds[node] = max((rounds[x] + _waits(x, node) for x in node.inputs), default=0)
    return rounds


def _is_scatter(node: Node) -> bool:
    total = node.primitive
    return (
        isinstance(total, Reduction) and not isinstance(total, Accumulation) and bool(total.region)
    )


def _overlapped(nodes: Sequence[Node], relays: Collection[Node], topology: Topology) -> list[Node]:
    """Each step that passes a message on is moved up to when its own inputs should have arrived.

    Otherwise only a collective's first messages would travel during the backward pass.
    """
    followers: dict[Node, list[Node]] = defaultdict(list)
    readers: dict[Node, list[Node]] = defaultdict(list)
    previous: dict[int | None, Node] = {}
    waiting: dict[Node, int] = {}
    for node in nodes:
        for operand in node.inputs:
            readers[operand].append(node)
        waiting[node] = len(node.inputs)
        if node not in relays:
            if node.device in previous:
                followers[previous[node.device]].append(node)
                waiting[node] += 1
            previous[node.device] = node
    number = {node: index for index, node in enumerate(nodes)}
    ready: dict[Node, float] = defaultdict(float)
    media: dict[Hashable, float] = defaultdict(float)
    queue = [(0.0, number[node]) for node in nodes if not waiting[node]]
    order = []

    def release(node: Node, time: float) -> None:
        ready[node] = max(ready[node], time)
        waiting[node] -= 1
        if not waiting[node]:
            heapq.heappush(queue, (ready[node], number[node]))

    while queue:
        start, index = heapq.heappop(queue)
        order.append(node := nodes[index])
        source = node.device or 0
        arrival = {source: start + arithmetic_seconds(node, topology.devices[source].rates)}
        for reader in readers[node]:
            if (device := reader.device or 0) not in arrival:
                link = topology.link(source, device)
                sent = max(arrival[source], media[link.medium] if link.medium else 0)
                sent += node.type.nbytes / link.bytes_per_second
                media[link.medium] = sent
                delay = sent - arrival[source] + link.latency + 2 * link.handling_seconds
                arrival[device] = arrival[source] + _CAUTION * delay
            release(reader, arrival[device])
        for follower in followers[node]:
            release(follower, arrival[source])
    return order
