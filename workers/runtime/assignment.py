"""What the driver sends a worker, once, so that it can run its part of a Schedule."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from placement.schedule.program import Edge, Program, Recv
from placement.schedule.schedule import Quorum, Schedule
from placement.schedule.trees import Tree
from placement.topology import DRIVER


class Branch(NamedTuple):
    """A device's place in the tree that starts a run."""

    parent: int
    subtree: frozenset[int]  # itself, and all that it speaks for
    feeds: Sequence[Edge]  # that come with the order to start
    children: Mapping[int, Sequence[Edge]]  # each with the feeds that go on to it

    @property
    def joined(self) -> list[Edge]:
        """The edges that it uses beyond the Schedule's."""
        used = (x for edges in (self.feeds, *self.children.values()) for x in edges)
        return [edge for edge in used if edge.reuses is not None]


@dataclass(frozen=True)
class Assignment:
    """One device's part in a Schedule."""

    program: Program
    edges: tuple[Edge, ...]
    peers: frozenset[int]  # those that it tells if it leaves a run
    decisions: frozenset[int]  # the edges by which the leader's decision travels
    writes: bool  # whether the run, on any device, writes a variable
    quorum: Quorum | None = None
    # If it has symbolic sizes: their latest values, and the room in each slot that varies.
    sizes: tuple[int, ...] = ()
    capacities: tuple[int, ...] = ()
    ringed: tuple[int, ...] = ()  # the feeds that may come ahead of their runs
    votes_for: frozenset[int] = frozenset()  # itself, and those whose votes reach it
    branch: Branch | None = None

    @property
    def may_lag(self) -> bool:
        return self.quorum is not None and self.program.device in self.quorum.workers

    @classmethod
    def all_of(
        cls, schedule: Schedule, tree: Tree | None, feeds: Mapping[int, Sequence[Edge]]
    ) -> list[Assignment]:
        """`tree` is the way by which the driver will start them, and `feeds` what each is sent."""
        devices = frozenset(program.device for program in schedule.programs)
        decisions = frozenset(
            step.edge
            for program in schedule.programs
            for step in program.steps
            if isinstance(step, Recv) and step.decision
        )
        writes, quorum = bool(schedule.written), schedule.quorum
        spare = frozenset(quorum.workers if quorum else ())
        votes = schedule.commit_tree or Tree(DRIVER, {})
        voters, parents = votes.parents(), tree.parents() if tree else {}
        assignments = []
        for program in schedule.programs:
            device, branch = program.device, None
            if tree:
                # The driver cancels the run, which stops all but those that have voted.
                peers = frozenset([*votes.below(device), voters.get(device, device)]) - {device}
                below = {child: feeds[child] for child in tree.below(device)}
                subtree = frozenset(tree.subtree(device))
                branch = Branch(parents[device], subtree, feeds[device], below)
            else:
                peers = devices - (spare if device in spare else {device})
            assignment = cls(program, schedule.edges, peers, decisions, writes, quorum)
            votes_for = frozenset(votes.subtree(device))
            assignments.append(replace(assignment, votes_for=votes_for, branch=branch))
        return assignments
