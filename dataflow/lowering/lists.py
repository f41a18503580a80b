"""Lowers operations on lists.

A list that is filled within one segment, at constant positions, is only a way to name nodes, and
leaves no trace. One that the workers' loops use becomes a stack (`stacks.py`). Any other is kept by
the driver, which feeds a segment the elements that it takes.
"""

from __future__ import annotations

from dataclasses import replace

from dataflow.errors import BadValueError
from dataflow.ir.nodes import Node
from dataflow.lowering.capacities import Capacities
from dataflow.lowering.frame import ABSENT, LIST, Frame
from dataflow.lowering.partial_evaluation import GraphBreakError
from dataflow.lowering.stacks import Stacks
from dataflow.primitives import elementwise
from dataflow.primitives.base import Primitive
from dataflow.primitives.lists import (
    AddLists,
    Bounded,
    CheckBounded,
    Divide,
    Join,
    ListType,
    NewList,
    Put,
    Stack,
    Take,
    Unstack,
)
from dataflow.primitives.movement import Concat, Reshape, Slice, spans_along
from dataflow.support.symbolic.size import varies

# No unrolled loop takes more.
_MOST_ROWS = 64


class Lists:
    def __init__(self, frame: Frame, capacities: Capacities, *, on_workers: bool) -> None:
        self._frame, self._evaluator, self._on_workers = frame, frame.evaluator, on_workers
        # The elements of the lists that are known in full.
        self._elements: dict[Node, dict[int, Node]] = {}
        # Those that are made from a list of the driver's.
        self._derived: set[Node] = set()
        self.capacities, self.stacks = capacities, Stacks(frame, capacities, self._elements)

    def lower(self, primitive: Primitive, *operands: Node) -> Node:
        frame = self._frame
        if isinstance(primitive, AddLists):
            return self._sum(*operands)
        if ABSENT in (operands[:2] if isinstance(primitive, Put) else operands):
            return ABSENT
        match primitive:
            case NewList():
                return self.empty()
            case Put():
                return self._put(*operands)
            case Take():
                return self._take(primitive, *operands)
            case Unstack():
                return self._unstack(*operands)
            case Stack():
                return self._stack(primitive, *operands)
            case Join(count=count) if parts := self._first(operands[0], count):
                Concat(0).infer(*(part.type for part in parts.values()))
                return Concat(0).lower(frame, *parts.values())
            case Join(count=count) if (joined := self._joined(operands[0], count)) is not None:
                return joined
            case Divide():
                return frame.in_driver(primitive, *operands)
            case Bounded():
                return self._bounded(*operands)
        return frame.evaluated(frame.in_driver(primitive, *operands))

    def empty(self) -> Node:
        return self._known(self._frame.in_driver(NewList(LIST)), {})

    def is_empty(self, items: Node) -> bool:
        return self._elements.get(items) == {}

    def _bounded(self, position: Node, size: Node | None = None) -> Node:
        frame, operands = self._frame, (position, size) if size else (position,)
        type = Bounded().infer(*(operand.type for operand in operands))
        check = Node(Bounded(), operands, type, frame.origin)
        if self._evaluator.constant(check) is None:
            if frame.region or (self._on_workers and not self._evaluator.is_known(check)):
                frame(CheckBounded(), *operands)
            else:
                self._evaluator.slot(check)
        if not self._on_workers:
            return position
        # The bound holds only where the check has run, so it is that of a node of its own.
        checked = frame(elementwise.copy, position)
        self.capacities.note_position(checked, below=size)
        return checked

    def _changed(self, primitive: Primitive, *operands: Node) -> Node:
        node = self._frame.in_driver(primitive, *operands)
        self.stacks.regions[node] = self._frame.region
        if any(isinstance(x.type, ListType) and self._is_drivers(x) for x in operands):
            self._derived.add(node)
        return node

    def _is_drivers(self, items: Node) -> bool:
        is_passed = (
            not (items.inputs or items in self._elements) and items in self._evaluator.slot_of
        )
        return is_passed or items in self._derived

    def _needs_stack(self, *operands: Node) -> bool:
        """Whether to read a list on the devices. The driver would have to end the segment first."""
        if self._frame.region or not self._on_workers:
            return bool(self._frame.region)
        return not (self._is_drivers(operands[0]) or all(map(self._evaluator.is_known, operands)))

    def _known(self, node: Node, elements: dict[int, Node]) -> Node:
        self._elements[node] = elements
        return node

    def _position(self, items: Node, position: Node) -> int | None:
        value = self._evaluator.constant(position) if items in self._elements else None
        return None if value is None else int(value)

    def _first(self, items: Node, count: int) -> dict[int, Node]:
        elements = self._elements.get(items, {})
        return {at: elements[at] for at in sorted(elements) if at < count}

    def _put(self, items: Node, position: Node, element: Node = ABSENT) -> Node:
        node = self._changed(Put(), items, position, element)
        if (at := self._position(items, position)) is None:
            return node
        elements = {**self._elements[items], at: element}
        if element is ABSENT:
            del elements[at]
        return self._known(node, elements)

    def _take(self, take: Take, items: Node, position: Node, like: Node | None = None) -> Node:
        frame = self._frame
        if (at := self._position(items, position)) is not None:
            element = self._elements[items].get(at, ABSENT)
        elif self._needs_stack(items, position):
            type = like.type if like else take.type
            element = self.stacks.take(items, position, type if type.is_fixed else None)
        else:
            element = frame.evaluated(frame.in_driver(take, items, position))
        if element is not ABSENT or take.optional:
            return element
        if isinstance(take.type, ListType):
            return self.empty()
        if like is None and not take.type.is_fixed:
            raise BadValueError("The element has not been written, and its shape is unknown.")
        return frame.zeros(like.type if like else take.type)

    def _sum(self, a: Node, b: Node) -> Node:
        if ABSENT in (a, b):
            return b if a is ABSENT else a
        if not isinstance(a.type, ListType):
            return self._frame(elementwise.add, a, b)
        node = self._changed(AddLists(), a, b)
        if a not in self._elements or b not in self._elements:
            return node
        first, second = self._elements[a], self._elements[b]
        both = {at: self._sum(first[at], second[at]) for at in first if at in second}
        return self._known(node, first | second | both)

    def _unstack(self, x: Node) -> Node:
        frame = self._frame
        shape = Unstack().infer(x.type).shape
        node = frame.in_driver(Unstack(), x)
        if varies(x.type.shape[0]) or x.type.shape[0] > _MOST_ROWS:
            return node
        spans = (spans_along(x.type.rank, 0, at, at + 1) for at in range(x.type.shape[0]))
        rows = (Reshape(shape).lower(frame, Slice(span).lower(frame, x)) for span in spans)
        return self._known(node, dict(enumerate(rows)))

    def _stack(self, stack: Stack, items: Node, like: Node | None = None) -> Node:
        frame = self._frame
        if like:
            stack = replace(stack, element=like.type.with_shape(like.type.shape[1:]))
        if items not in self._elements:
            if not self._needs_stack(items):
                return frame.evaluated(frame.in_driver(stack, items))
            if held := self.stacks.of(items):
                held = self.stacks.with_room(items, replace(held.room, rows=stack.count))
                return self._leading(held.values, stack.count)
        present = self._first(items, stack.count)
        row = stack.element.with_shape(stack.row_shape([x.type.shape for x in present.values()]))
        if not present:
            return frame.zeros(row.with_shape((stack.count, *row.shape)))
        as_row = Reshape((1, *row.shape))
        rows = (present.get(at) or frame.zeros(row) for at in range(stack.count))
        return Concat(0).lower(frame, *(as_row.lower(frame, x) for x in rows))

    def _joined(self, items: Node, count: int) -> Node | None:
        """The elements of a stack, if it is known that none is missing."""
        rows = self.stacks.of(items) if self._needs_stack(items) else None
        if rows is None or rows.length is None or rows.values.type.rank < 2:
            return None
        if not self._evaluator.is_known(rows.length) or self._frame.size(rows.length) < count:
            return None
        values = self._leading(rows.values, count)
        return Reshape((count * values.type.shape[1], *values.type.shape[2:])).lower(
            self._frame, values
        )

    def _leading(self, values: Node, count: int) -> Node:
        if values.type.shape[0] < count:
            raise GraphBreakError
        return Slice(spans_along(values.type.rank, 0, 0, count)).lower(self._frame, values)
