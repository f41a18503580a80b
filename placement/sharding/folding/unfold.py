"""Every group's programs, from the first group's. They share all their launches."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

from dataflow.primitives.boundary import Feed, Fetch, Slab
from dataflow.primitives.sources import Constant
from placement.schedule.program import (
    Buffer,
    Commit,
    Edge,
    Program,
    Recv,
    Role,
    Send,
    Step,
    Undo,
    Value,
)
from placement.schedule.schedule import Copy, Home, Schedule
from placement.schedule.slots import edges_behind_stand_ins
from placement.schedule.trees import agreement, start_tree
from placement.sharding.folding.fold import Folding, Whose
from placement.sharding.folding.shares import Move
from placement.topology import DRIVER

Region = TypeVar("Region", bound=Slab)


def unfolded(first: Schedule, folding: Folding) -> Schedule:
    return _Unfolder(first, folding).schedule()


class _Unfolder:
    def __init__(self, first: Schedule, folding: Folding) -> None:
        self._first, self._folding = first, folding
        self._symmetry, self._groups = folding.symmetry, folding.symmetry.groups
        self._lanes = [x for x in first.programs if x.device < folding.symmetry.lanes]
        self._behind = edges_behind_stand_ins(first, folding.symmetry.folded)
        self._edges: list[Edge] = []
        # For each of the first group's edges, what every group has in its place, if anything.
        self._numbers: dict[int, Sequence[int | None]] = {}
        self._signals: defaultdict[int, list[Step]] = defaultdict(list)

    def schedule(self) -> Schedule:
        first, topology = self._first, self._symmetry.topology
        own = [x for x in first.edges if x.type and x.index not in self._behind]
        for edge in own:
            self._add_edges(edge)
        self._add_arrivals()
        for edge in (edge for edge in own if edge.reuses is not None):
            for index, slot in zip(
                self._numbers[edge.index], self._numbers[edge.slot], strict=True
            ):
                assert index is not None
                self._edges[index] = replace(self._edges[index], reuses=slot)
        places = self._symmetry.places(0)
        homes = {x: self._home(x, home) for x, home in first.homes.items() if x not in places}
        devices = sorted(group[x.device] for group in self._groups for x in self._lanes)
        writers = {x for name in first.written & homes.keys() for x in homes[name].devices}
        votes, signals = agreement(sorted(writers), devices, topology)
        for source, destinations, is_decision in signals:
            self._signals[source].append(Send(index := len(self._edges), None))
            self._edges.append(Edge(index, source, destinations, None))
            for device in destinations:
                self._signals[device].append(Recv(index, None, is_decision))
        programs = [each for program in self._lanes for each in self._programs(program)]
        return replace(
            first,
            programs=tuple(sorted(programs, key=lambda program: program.device)),
            edges=tuple(self._edges),
            homes=homes,
            start_tree=start_tree(devices, topology),
            commit_tree=votes,
        )

    def _add_edges(self, edge: Edge) -> None:
        groups, edges, start = self._groups, self._edges, len(self._edges)
        lanes, region = self._symmetry.lanes, edge.region
        is_fed, move = edge.source == DRIVER, Move(0, len(groups) - 1)
        if edge.argument is not None and is_fed:
            move = self._folding.moves[(Feed, edge.argument), region] if region else Move(0, 0)
        elif edge.argument is not None:
            move = self._move((Fetch, edge.argument), region)
        if not move.last:
            # One message feeds every group, and the first gives a fetch that all of them have.
            everyone = (group[x] for group in groups for x in edge.destinations)
            ends = (DRIVER, sorted(everyone)) if is_fed else (groups[0][edge.source], [DRIVER])
            edges.append(replace(edge, index=start, source=ends[0], destinations=tuple(ends[1])))
            self._numbers[edge.index] = [start, *[start if is_fed else None] * (len(groups) - 1)]
            return
        reached = self._symmetry.destination
        # Every group is fed its piece, but only the first to have one gives it back.
        for number, group in enumerate(groups if is_fed else groups[: move.last + 1]):
            to = [
                x if x == DRIVER else group[x] if x < lanes else reached(x, number)
                for x in edge.destinations
            ]
            source, part = DRIVER if is_fed else group[edge.source], _moved(region, move.of(number))
            edges.append(
                Edge(len(edges), source, tuple(sorted(to)), edge.type, edge.op, edge.argument, part)
            )
        numbers = range(start, len(edges))
        self._numbers[edge.index] = [*numbers, *[None] * (len(groups) - len(numbers))]

    def _move(self, whose: Whose, region: Slab | None) -> Move:
        return self._folding.moves.get((whose, region), Move(0, 0))

    def _add_arrivals(self) -> None:
        """What comes from a stand-in is the message of the group whose shift ends here."""
        groups = range(len(self._groups))
        senders = [[level.shifted(x, -by) for x in groups] for level, by in self._symmetry.shifts]
        for index, sent in self._behind.items():
            shift = self._first.edges[index].source // self._symmetry.lanes - 1
            self._numbers[index] = [*map(self._numbers[sent.index].__getitem__, senders[shift])]

    def _home(self, name: str, home: Home) -> Home:
        copies = (
            Copy(group[lane], _moved(region, self._move(name, region).of(number)))
            for lane, region in home.copies
            for number, group in enumerate(self._groups)
        )
        return Home.of(home.type, copies)

    def _programs(self, program: Program) -> list[Program]:
        groups, buffers = range(len(self._groups)), program.buffers
        steps = [x for x in program.steps if not isinstance(x, Send | Recv) or x.value]
        vote = next(at for at, step in enumerate(steps) if isinstance(step, Undo | Commit))
        messages = [
            (at, type(step), self._numbers[step.edge], self._as_sent(step.edge, step.value))
            for at, step in enumerate(steps)
            if isinstance(step, Send | Recv) and step.value
        ]
        programs = []
        for number in groups:
            own: list[Step | None] = list(steps)
            for at, kind, numbers, value in messages:
                own[at] = None if (edge := numbers[number]) is None else kind(edge, value)
            device, places = self._groups[number][program.device], self._symmetry.places(number)
            own[vote:vote] = self._signals[device]
            constants = {name: Constant(value) for name, value in places.items()}
            held = (self._buffer(buffer, number, constants) for buffer in buffers)
            programs.append(Program(device, tuple(held), tuple(x for x in own if x is not None)))
        return programs

    def _as_sent(self, edge: int, value: Value) -> Value:
        """A stand-in may have been sent a value that it reads through a reshape."""
        sent = self._behind.get(edge)
        return Value(value.buffer, sent.type) if sent and sent.type else value

    def _buffer(self, buffer: Buffer, group: int, constants: dict[str, Constant]) -> Buffer:
        name, region = buffer.variable, buffer.region
        if buffer.edge is not None:
            edge = self._numbers[buffer.edge][group]
            return Buffer(Role.TEMPORARY if edge is None else Role.EDGE, buffer.nbytes, edge=edge)
        if name in constants:
            return Buffer(Role.CONSTANT, buffer.nbytes, constant=constants[name])
        if name is None or region is None:
            return buffer
        part = _moved(region, self._move(name, region).of(group))
        return Buffer(Role.VARIABLE, buffer.nbytes, name, region=part)


def _moved(region: Region | None, by: int) -> Region | None:
    if region is None or not by:
        return region
    return replace(region, start=region.start + by, stop=region.stop + by)
