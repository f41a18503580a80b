"""All that the workers need of a Plan: the programs, their edges, and where variables live."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from dataflow.shapes import TensorType
from placement.program import Edge, Program


@dataclass(frozen=True)
class Home:
    """Where a variable lives: whole, on each of these devices."""

    type: TensorType
    devices: tuple[int, ...]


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
