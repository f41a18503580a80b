"""Keeps a list on the devices as a stack: one preallocated tensor, with a row for each position.

`Lists` only records what is done to a list. Its stack is made here once a loop or an arm needs it,
since only then are the elements' shape and the room for them known. Taking an element is a gather
and putting one a scatter, so no later pass knows of stacks. A list of lists has one more axis.

Where nothing bounds a position the rows are a guess, and a check has the run made again with more.
A list that no stack can hold, as when its elements' shapes differ, raises `GraphBreakError`.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from operator import itemgetter

import numpy as np

from dataflow import dtypes
from dataflow.core.origin import Origin
from dataflow.core.shapes import TensorType
from dataflow.ir.control import CheckRoom, Region
from dataflow.ir.nodes import Node
from dataflow.lowering.capacities import Capacities
from dataflow.lowering.frame import ABSENT, Frame
from dataflow.lowering.partial_evaluation import GraphBreakError
from dataflow.lowering.rows import Element, Room, Rows, stacked, with_room
from dataflow.primitives import elementwise
from dataflow.primitives.indexing import Gather, Scatter
from dataflow.primitives.lists import AddLists, FromRows, ListType, Put, Unstack, as_rows
from dataflow.primitives.movement import Broadcast


@dataclass(frozen=True)
class _Undecided:
    """A list that a loop carries, until its first use tells what the stack must hold."""

    first: Node
    owner: Origin
    carry: Callable[[Node], Node]


class Stacks:
    def __init__(
        self, frame: Frame, capacities: Capacities, elements: Mapping[Node, Mapping[int, Node]]
    ) -> None:
        """`elements` has those of the lists that are known in full."""
        self._frame, self._capacities, self._elements = frame, capacities, elements
        self._rows: dict[Node, Rows] = {}
        self._undecided: dict[Node, _Undecided] = {}
        # Where each change to a list was made.
        self.regions: dict[Node, Region] = {}

    def as_list(self, rows: Rows) -> Node:
        node = self._frame.in_driver(FromRows(), *rows.parts)
        self._rows[node] = rows
        return node

    def of(self, items: Node, room: Room | None = None) -> Rows | None:
        """The list's stack, with that room if it can grow. Given none, an empty list has none."""
        items, changes = self._history(items)
        outer = self._frame.origin, self._frame.region
        for change in reversed(changes):
            self._frame.origin, self._frame.region = change.origin, self.regions[change]
            try:
                rows = self._changed(items, change, room)
            finally:
                self._frame.origin, self._frame.region = outer
            if rows:
                self._rows[items := change] = rows
        rows = self._stored(items, room)
        return with_room(self._frame, rows, room) if room else rows

    def with_room(self, items: Node, room: Room) -> Rows:
        rows = self.of(items, room)
        assert rows is not None
        return rows

    def alike(self, lists: Sequence[Node]) -> list[Rows] | None:
        """Their stacks, all of one type. None if they are all empty."""
        rooms = [x.room for items in lists if self._is_decided(items) and (x := self.of(items))]
        if not rooms and all(map(self._is_decided, lists)):
            return None
        rooms = rooms or [x.room for items in lists if (x := self.of(items))]
        room = Room(rooms[0].types, max(x.rows for x in rooms))
        found = [self.with_room(items, room) for items in lists]
        if any(x.room != found[0].room for x in found):
            raise GraphBreakError
        return found

    def element(self, node: Node) -> Element | None:
        """None stands for one that is absent, or an empty list."""
        if isinstance(node.type, ListType):
            rows = None if node is ABSENT else self.of(node)
            return rows.parts if rows else None
        if node.type.dtype.host_only:
            raise GraphBreakError
        return node, self._frame.constant(np.array(True))

    def take(self, items: Node, position: Node, type: TensorType | None) -> Node:
        """`type` is the element's, if that is known without the list."""
        frame = self._frame
        if not self._is_decided(base := self._history(items)[0]):
            first = self._first_room(base)
            if types := first.types if first else type and (type, TensorType(dtypes.bool, ())):
                self.of(base, self._room_for(types, position))
        if (rows := self.of(items)) is None:
            return ABSENT
        parts = [frame(Gather(0), x, position) for x in rows.parts]
        needed = self._capacities.rows_for(position, rows.room.types[0], rows.sample is not None)
        if rows.sample is not None:
            self._capacities.note(parts[0], at_most=rows.sample)
        elif needed is None or needed > rows.room.rows:
            end = elementwise.Cast(position.type.dtype).lower(
                frame, frame.scalar_of(rows.room.rows)
            )
            inside = frame(elementwise.less, position, end)
            parts = [frame(elementwise.Select(), inside, x, frame.zeros(x.type)) for x in parts]
        return self.as_list(Rows(parts[0], parts[1])) if parts[1].type.rank else parts[0]

    def carried(self, first: Node, owner: Origin, carry: Callable[[Node], Node]) -> Node:
        """The list as a loop's body sees it. `carry` does the same for a tensor."""
        node = self._frame.in_driver(FromRows())
        self._undecided[node] = _Undecided(first, owner, carry)
        return node

    def after_loop(
        self, carried: Node, following: Node, last: Callable[[Node, Node], Node]
    ) -> Rows | None:
        """What a carried list ends as, if an iteration makes it `following`. None if unchanged."""
        first = self._undecided[carried].first
        if following is carried and not self._is_decided(carried):
            return None
        base, changes = self._history(following)
        only_clears = base is carried and all(x.inputs[-1] is ABSENT for x in changes)
        if only_clears and not self._is_decided(carried) and self._is_empty(first):
            return None
        if (both := self.alike([following, carried])) is None:
            return None
        before = self.of(first)
        values, present = map(last, both[1].parts, both[0].parts)
        return Rows(values, present, before.owner if before else None)

    def _history(self, items: Node) -> tuple[Node, list[Node]]:
        """The list that this one was made from, and the changes since, from the last."""
        changes = []
        while items not in self._rows and items in self.regions and items not in self._elements:
            changes.append(items)
            items = min(items.inputs, key=self._is_few) if _is_sum(items) else items.inputs[0]
        return items, changes

    def _is_decided(self, items: Node) -> bool:
        return items in self._rows or items not in self._undecided

    def _is_empty(self, items: Node) -> bool:
        return self._is_decided(self._history(items)[0]) and self.of(items) is None

    def _first_room(self, items: Node) -> Room | None:
        while not self._is_decided(items):
            items = self._undecided[items].first
        rows = self.of(items)
        return rows.room if rows else None

    def _stored(self, items: Node, room: Room | None) -> Rows | None:
        """That of a list with no change still to be applied."""
        frame = self._frame
        if items in self._rows or items is ABSENT:
            return self._rows.get(items)
        if items in self._undecided:
            rows = self._decided(self._undecided[items], room or self._first_room(items))
        elif isinstance(items.primitive, Unstack):
            (x,) = items.inputs
            rows = Rows(x, Broadcast(x.type.shape[:1]).lower(frame, frame.constant(np.array(True))))
        elif items in self._elements:
            listed = self._elements[items].items()
            if not (given := {at: part for at, node in listed if (part := self.element(node))}):
                return None
            rows = stacked(frame, given)
        else:
            evaluator, origin = frame.evaluator, frame.origin
            pair = evaluator.step(as_rows, evaluator.slot(items), key=as_rows)
            if not (count := evaluator.guard(pair, _length)):
                if count is None:
                    raise GraphBreakError
                return None
            values, present = (
                frame.passed(evaluator.step(itemgetter(n), pair), origin) for n in (0, 1)
            )
            rows = Rows(values, present)
        if rows.values.type.dtype.host_only:
            raise GraphBreakError
        self._rows[items] = rows
        return rows

    def _decided(self, carried: _Undecided, room: Room | None) -> Rows:
        if room is None:
            raise GraphBreakError
        room = Room(room.types, max(room.rows, self._capacities.learnt(carried.owner)))
        outer, self._frame.origin = self._frame.origin, carried.owner
        first = self.with_room(carried.first, room)
        values, present = map(carried.carry, first.parts)
        self._frame.origin = outer
        return Rows(values, present, first.owner or carried.owner)

    def _room_for(self, types: tuple[TensorType, TensorType], position: Node) -> Room:
        rows = self._capacities.rows_for(position, types[0])
        guess = self._capacities.guess(self._frame.origin, types[0])
        return Room(types, max(guess if rows is None else rows, 1))

    def _is_few(self, items: Node) -> bool:
        return self._terms(items) is not None

    def _terms(self, items: Node) -> list[tuple[Node, Node]] | None:
        """The positions and elements of a list that is a sum of single ones, as gradients are."""
        terms, pending = [], [items]
        while pending:
            node = pending.pop()
            if _is_sum(node):
                pending += node.inputs
            elif isinstance(node.primitive, Put) and self._elements.get(node.inputs[0]) == {}:
                terms.append((node.inputs[1], node.inputs[2]))
            elif self._elements.get(node) != {}:
                return None
        return terms

    def _changed(self, items: Node, change: Node, room: Room | None) -> Rows | None:
        """The stack of `change`, which is made from `items`. None if that leaves it as it is."""
        if not _is_sum(change):
            return self._put(items, change.inputs[1], change.inputs[2], None, room)
        other = change.inputs[change.inputs[0] is items]
        if (terms := self._terms(other)) is not None:
            rows = None
            for position, element in terms:
                rows = self._put(items, position, element, elementwise.add, room) or rows
                items = self.as_list(rows) if rows else items
            return rows
        if (both := self.alike([items, other])) is None:
            return None
        values = self._frame(elementwise.add, both[0].values, both[1].values)
        present = self._frame(elementwise.logical_or, both[0].present, both[1].present)
        return Rows(values, present, both[0].owner or both[1].owner)

    def _put(
        self,
        items: Node,
        position: Node,
        node: Node,
        combine: elementwise.Function | None,
        room: Room | None,
    ) -> Rows | None:
        frame = self._frame
        if (element := self.element(node)) is None:
            if (
                combine
                or (rows := self.of(items, None if self._is_decided(items) else room)) is None
            ):
                return None
            values, present = map(frame.zeros, rows.room.types)
        else:
            values, present = element
            rows = self.with_room(items, self._room_for((values.type, present.type), position))
            needed = self._capacities.rows_for(position, values.type)
            if needed is None or needed > rows.room.rows:
                one = frame.constant(np.ones((), position.type.dtype.dtype))
                check = CheckRoom((rows.owner or frame.origin).name, rows.room.rows)
                self._capacities.check(check, frame(elementwise.add, position, one))
        # As part of the op that carries the stack, the scatter stays on its device.
        outer, frame.origin = frame.origin, rows.owner or frame.origin
        if combine and present.type.rank:
            earlier = frame(Gather(0), rows.present, position)
            present = frame(elementwise.logical_or, earlier, present)
        values = Scatter(combine).lower(frame, rows.values, values, position)
        present = Scatter().lower(frame, rows.present, present, position)
        frame.origin = outer
        return Rows(values, present, rows.owner)


def _is_sum(items: Node) -> bool:
    return isinstance(items.primitive, AddLists)


def _length(pair: tuple[np.ndarray, ...] | None) -> int | None:
    return None if pair is None else len(pair)
