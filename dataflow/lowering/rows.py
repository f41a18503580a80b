"""The two tensors that hold a list on the devices: its elements as rows, and which are there."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from dataflow.core.origin import Origin
from dataflow.core.shapes import TensorType
from dataflow.ir.nodes import Node
from dataflow.lowering.frame import Frame
from dataflow.lowering.partial_evaluation import GraphBreakError
from dataflow.primitives.indexing import Scatter
from dataflow.primitives.movement import Concat, Pad, Reshape, spans_along

# An element as a stack holds it: its value, and whether each position within it is filled.
Element = tuple[Node, Node]


@dataclass(frozen=True)
class Room:
    """The types of an `Element`, and how many of them a stack is to hold."""

    types: tuple[TensorType, TensorType]
    rows: int


@dataclass(frozen=True)
class Rows:
    """A stack. The rows of missing elements are zeros, but in a tape they are anything."""

    values: Node
    present: Node
    # While a loop carries it, it cannot grow. This is then the op that it belongs to.
    owner: Origin | None = None
    # Of a list that a loop filled in order: how many elements it has, and the node that each was.
    length: Node | None = None
    sample: Node | None = None

    @property
    def parts(self) -> Element:
        return self.values, self.present

    @property
    def room(self) -> Room:
        values, present = (x.type.with_shape(x.type.shape[1:]) for x in self.parts)
        return Room((values, present), self.values.type.shape[0])


def stacked(frame: Frame, given: Mapping[int, Element]) -> Rows:
    """The stack of these elements, by position."""
    if len({(values.type, present.type) for values, present in given.values()}) > 1:
        raise GraphBreakError
    positions = sorted(given)
    values, present = (
        Concat(0).lower(frame, *(Reshape((1, *x.type.shape)).lower(frame, x) for x in column))
        for column in zip(*map(given.__getitem__, positions), strict=True)
    )
    rows = Rows(values, present)
    if positions[-1] < len(positions):
        return rows
    blank = with_room(frame, None, replace(rows.room, rows=positions[-1] + 1))
    places = frame.constant(np.array(positions, np.int64))
    values, present = (
        Scatter().lower(frame, *pair, places) for pair in zip(blank.parts, rows.parts, strict=True)
    )
    return Rows(values, present)


def with_room(frame: Frame, rows: Rows | None, room: Room) -> Rows:
    """The stack, or for None an empty one, padded to that room if it can grow."""
    types = [x.with_shape((room.rows, *x.shape)) for x in room.types]
    if rows is None:
        return Rows(frame.zeros(types[0]), frame.zeros(types[1]))
    if rows.room.types != room.types:
        raise GraphBreakError
    if rows.owner or rows.room.rows >= room.rows:
        return rows
    values, present = (
        Pad(spans_along(type.rank, 0, 0, rows.room.rows), type.shape).lower(frame, x)
        for x, type in zip(rows.parts, types, strict=True)
    )
    return replace(rows, values=values, present=present)
