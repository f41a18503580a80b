"""All that the workers need of a Plan: the programs, their edges, and where variables live."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from dataflow.core.shapes import TensorType
from dataflow.primitives.boundary import Piece
from placement.schedule.program import Edge, Program
from placement.schedule.trees import Tree


class Copy(NamedTuple):
    """A variable, or a region of it, on one device."""

    device: int
    region: Piece | None = None


@dataclass(frozen=True)
class Home:
    """Where a variable lives. A device that holds several regions is listed once for each."""

    type: TensorType  # of the whole
    devices: tuple[int, ...]
    # What each of the devices holds: None for the whole. Empty if they all hold the whole.
    regions: tuple[Piece | None, ...] = ()

    @classmethod
    def of(cls, type: TensorType, copies: Iterable[Copy]) -> Home:
        listed = sorted(copies, key=lambda copy: (copy.device, repr(copy.region)))
        regions = tuple(copy.region for copy in listed)
        return cls(type, tuple(copy.device for copy in listed), regions if any(regions) else ())

    @property
    def copies(self) -> tuple[Copy, ...]:
        return tuple(map(Copy, self.devices, self.regions or (None,) * len(self.devices)))

    def type_of(self, copy: Copy) -> TensorType:
        return copy.region.of(self.type) if copy.region else self.type

    def bytes_on(self, device: int) -> int:
        return sum(self.type_of(copy).nbytes for copy in self.copies if copy.device == device)

    def cover(self, devices: Collection[int] | None = None) -> list[Copy]:
        """Copies on these devices that make up the whole variable, or none if they cannot."""
        copies = [copy for copy in self.copies if devices is None or copy.device in devices]
        if wholes := [copy for copy in copies if copy.region is None]:
            return wholes[:1]
        pieces = [(copy.region, copy) for copy in copies if copy.region]
        pieces.sort(key=lambda pair: (pair[0].start, -pair[0].stop))
        for axis in dict.fromkeys(region.axis for region, _ in pieces):
            chosen, reached = [], 0
            for region, copy in pieces:
                if region.axis == axis and region.start <= reached < region.stop:
                    chosen.append(copy)
                    reached = region.stop
            if reached == self.type.shape[axis]:
                return chosen
        return []


@dataclass(frozen=True)
class Quorum:
    """A run that commits with the results of only the first `needed` of these workers.

    They hold no variable, give no fetch and hear only from the other devices, so one may still be
    in an earlier run of the same Schedule when the next begins.
    """

    workers: tuple[int, ...]
    needed: int
    arrivals: int | None  # the edge that tells other devices who was first


@dataclass(frozen=True)
class AsyncStep:
    """One worker's asynchronous step: three runs, with others' runs in between."""

    worker: int
    pull: Schedule  # gives it the feeds, and what it needs of the variables
    compute: Schedule  # on the worker alone, with no edge
    push: Schedule  # updates the variables as they are by then, and gives the fetches
    # What the worker keeps from one to the next, as variables that have no Home.
    carried: Mapping[str, TensorType]


@dataclass(frozen=True)
class Overlap:
    steps: tuple[AsyncStep, ...]
    # The most pushes that may come between a step's pull and its own push.
    max_staleness: int


@dataclass(frozen=True)
class Schedule:
    """All that running a plan takes."""

    programs: tuple[Program, ...]  # only for the devices that have work
    edges: tuple[Edge, ...]
    # A fetch starts as an array of this type, and its edges fill it. An empty one has none.
    fetch_types: tuple[TensorType, ...]
    # Each variable used must be on these devices before the run. After a run that wrote it, a
    # copy anywhere else is stale. Empty variables are never stored, and are not listed.
    homes: Mapping[str, Home]
    written: frozenset[str]
    quorum: Quorum | None = None
    # How to run the same step without waiting for it.
    overlap: Overlap | None = None
    # The way of the order to start and of the reports, unless the driver tells each device itself.
    start_tree: Tree | None = None
    commit_tree: Tree | None = None  # the way of the votes, if it writes a variable

    def peak_bytes(self, device: int) -> int:
        """The most that a device needs at once, in any part of an asynchronous step too."""
        steps = self.overlap.steps if self.overlap else ()
        carried = {name: x for s in steps if s.worker == device for name, x in s.carried.items()}
        parts = (self, *(part for s in steps for part in (s.pull, s.compute, s.push)))
        needs = (
            sum(buffer.nbytes for buffer in program.buffers if buffer.variable not in carried)
            for part in parts
            for program in part.programs
            if program.device == device
        )
        return max(needs, default=0) + sum(type.nbytes for type in carried.values())
