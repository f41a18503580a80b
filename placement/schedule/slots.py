"""Lets edges take turns in a slot, so that a sharded step's messages need room for a few layers.

An edge takes over the slot of an earlier one between the same devices, once its sender has heard
from each receiver something that it computed after its last look at that slot. Such messages are
sent in any case, so nothing is added and nobody waits. Devices that compute in the slots then also
need only one buffer for all those edges.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from dataflow.support import switches
from placement.schedule.buffers import with_buffers
from placement.schedule.program import (
    Buffer,
    Edge,
    Launch,
    Program,
    Recv,
    Role,
    Send,
    regions_of_steps,
    values_read,
    values_written,
)
from placement.schedule.schedule import Schedule
from placement.topology import DRIVER, Topology


@dataclass
class _Uses:
    """One device's edges, by positions among its steps. Those in a loop or an arm are left out."""

    # The first step that may write an edge's slot, and the last that may read it.
    first: dict[int, int] = field(default_factory=dict)
    last: dict[int, int] = field(default_factory=dict)
    # For an edge that it sends, the launch that made the value. All before it have then ended.
    made: dict[int, int] = field(default_factory=dict)
    received: dict[int, int] = field(default_factory=dict)


class _Receipt(NamedTuple):
    """How one of an edge's destinations uses it, and the edge by which those uses know it."""

    party: int
    uses: _Uses
    edge: Edge


def with_slots_reused(schedule: Schedule, topology: Topology) -> Schedule:
    is_sharded = any(home.regions for home in schedule.homes.values())
    if not is_sharded or schedule.quorum or not switches.enabled("slot_reuse"):
        return schedule
    edges, behind = schedule.edges, edges_behind_stand_ins(schedule, topology)
    uses = {x.device: _uses(x) for x in schedule.programs if x.device not in topology.opposites}
    relayed = {x for edge in edges if edge.reuses is not None for x in (edge.index, edge.reuses)}
    # The group that a stand-in stands for receives an edge just as this group does its echo.
    echoes = {(sent.index, edges[x].source): edges[x] for x, sent in behind.items()}

    def receipts(edge: Edge) -> Iterator[_Receipt]:
        for party in edge.destinations:
            echo = echoes.get((edge.index, party))
            yield _Receipt(party, uses[echo.destinations[0] if echo else party], echo or edge)

    slot_of: dict[int, int] = {}
    for source, own in uses.items():
        # For each other device, the latest of its launches that is known to have ended.
        ended: defaultdict[int, int] = defaultdict(lambda: -1)
        earlier: defaultdict[Hashable, deque[Edge]] = defaultdict(deque)
        events = [(at, edges[x]) for x, at in (*own.received.items(), *own.first.items())]
        for at, edge in sorted(events, key=lambda event: event[0]):
            if DRIVER in (edge.source, *edge.destinations):
                continue
            if edge.source != source:
                sent = behind.get(edge.index, edge)
                sender = topology.opposites.get(edge.source, edge.source)
                ended[sender] = max(ended[sender], uses[sent.source].made.get(sent.index, -1))
                continue
            ends = list(receipts(edge))
            if edge.index in relayed or any(x.edge.index not in x.uses.received for x in ends):
                continue
            queue = earlier[edge.destinations, edge.type, *(x.edge.type for x in ends)]
            if queue and own.last[queue[0].index] < at:
                olds = list(receipts(queue[0]))
                if all(x.uses.last[x.edge.index] <= ended[x.party] for x in olds):
                    pairs = ((x.edge, y.edge) for x, y in zip(ends, olds, strict=True))
                    for new, old in ((edge, queue.popleft()), *pairs):
                        slot_of[new.index] = slot_of.get(old.index, old.index)
            queue.append(edge)
    if not slot_of:
        return schedule
    return replace(
        schedule,
        edges=tuple(_in_slot(edge, slot_of) for edge in edges),
        programs=tuple(
            _with_shared_buffers(x, slot_of) if x.device in uses else x for x in schedule.programs
        ),
    )


def edges_behind_stand_ins(schedule: Schedule, topology: Topology) -> dict[int, Edge]:
    """For each edge from a stand-in, the edge into it whose value it echoes."""
    behind: dict[int, Edge] = {}
    for stand_in in (x for x in schedule.programs if x.device in topology.opposites):
        held: dict[int, Edge] = {}
        for step in stand_in.steps:
            if isinstance(step, Launch):
                (source,), (target,) = step.inputs, step.outputs
                held[target.buffer] = held[source.buffer]
            elif isinstance(step, Recv) and step.value:
                held[step.value.buffer] = schedule.edges[step.edge]
            elif isinstance(step, Send) and step.value:
                behind[step.edge] = held[step.value.buffer]
    return behind


def _uses(program: Program) -> _Uses:
    uses, steps = _Uses(), program.steps
    written: dict[int, int] = {}
    # For each buffer, the edges whose slots its present value may depend on.
    held: defaultdict[int, list[int]] = defaultdict(list)
    regions = regions_of_steps(steps)
    for at, step in enumerate(steps):
        for value in values_read(step):
            for edge in held.get(value.buffer, ()):
                uses.last[edge] = at
        for value in values_written(step):
            written[value.buffer] = at
            held.pop(value.buffer, None)
        if not isinstance(step, Send | Recv) or step.value is None or regions[at]:
            continue
        buffer, uses.last[step.edge] = step.value.buffer, at
        is_slot = program.buffers[buffer].edge == step.edge
        if isinstance(step, Recv) or is_slot:
            held[buffer].append(step.edge)
        if isinstance(step, Recv):
            uses.received[step.edge] = at
            continue
        maker = written.get(buffer, -1)
        is_computed = maker >= 0 and isinstance(steps[maker], Launch) and not regions[maker]
        if is_computed:
            uses.made[step.edge] = maker
        if is_computed or not is_slot:
            uses.first[step.edge] = maker if is_slot else at
    return uses


def _in_slot(edge: Edge, slot_of: Mapping[int, int]) -> Edge:
    return replace(edge, reuses=slot_of[edge.index]) if edge.index in slot_of else edge


def _with_shared_buffers(program: Program, slot_of: Mapping[int, int]) -> Program:
    buffers: list[Buffer] = []
    numbers: list[int] = []
    in_slot: dict[int, int] = {}
    for buffer in program.buffers:
        number = len(buffers)
        if buffer.role is Role.EDGE and buffer.edge is not None:
            buffer = replace(buffer, edge=slot_of.get(buffer.edge, buffer.edge))
            number = in_slot.setdefault(buffer.edge or 0, number)
        numbers.append(number)
        buffers += [buffer] * (number == len(buffers))
    if len(buffers) == len(program.buffers):
        return replace(program, buffers=tuple(buffers))
    steps = tuple(with_buffers(step, numbers.__getitem__) for step in program.steps)
    return Program(program.device, tuple(buffers), steps)
