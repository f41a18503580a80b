"""What the driver sends a worker, once, so that it can run its part of a Schedule."""

from __future__ import annotations

from dataclasses import dataclass

from placement.schedule.program import Edge, Program, Recv
from placement.schedule.schedule import Quorum, Schedule


@dataclass(frozen=True)
class Assignment:
    """One device's part in a Schedule."""

    program: Program
    edges: tuple[Edge, ...]
    peers: frozenset[int]
    decisions: frozenset[int]  # the edges by which a leader commits the others
    writes: bool  # whether the run, on any device, writes a variable
    quorum: Quorum | None = None
    # If it has symbolic sizes: their latest values, and the room in each slot that varies.
    sizes: tuple[int, ...] = ()
    capacities: tuple[int, ...] = ()

    @property
    def may_lag(self) -> bool:
        return self.quorum is not None and self.program.device in self.quorum.workers

    @classmethod
    def all_of(cls, schedule: Schedule) -> list[Assignment]:
        devices = frozenset(program.device for program in schedule.programs)
        decisions = frozenset(
            step.edge
            for program in schedule.programs
            for step in program.steps
            if isinstance(step, Recv) and step.decision
        )
        writes, quorum = bool(schedule.written), schedule.quorum
        spare = frozenset(quorum.workers if quorum else ())
        assignments = []
        for program in schedule.programs:
            peers = devices - (spare if program.device in spare else {program.device})
            assignments.append(cls(program, schedule.edges, peers, decisions, writes, quorum))
        return assignments
