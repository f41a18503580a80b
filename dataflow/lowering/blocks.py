"""Lowers a loop or a branch once, for the workers to run by themselves.

That takes values whose types are the same in every iteration and arm, and nothing in the body that
only the driver can do. Where an attempt meets anything else it is undone, and the driver takes the
run through the same instructions in segments. So does an error, which may lie on a path not taken.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import count

import numpy as np

from dataflow import dtypes
from dataflow.core.origin import Origin
from dataflow.core.shapes import Size, TensorType
from dataflow.core.tensor import Operation
from dataflow.errors import DataflowError
from dataflow.ir.control import (
    Block,
    Carried,
    CheckRoom,
    Choose,
    Confined,
    Control,
    Last,
    Limit,
    Merge,
    Region,
)
from dataflow.ir.nodes import Node, UserOp
from dataflow.lowering import instructions as do
from dataflow.lowering.frame import ABSENT, Frame
from dataflow.lowering.instructions import Code, Register
from dataflow.lowering.lists import Lists
from dataflow.lowering.partial_evaluation import GraphBreakError
from dataflow.lowering.rows import Rows
from dataflow.primitives import elementwise
from dataflow.primitives.indexing import Scatter
from dataflow.primitives.lists import ListType, Put
from dataflow.primitives.movement import Broadcast, Reshape
from dataflow.primitives.sources import Iota
from dataflow.support.symbolic.arithmetic import larger
from dataflow.support.symbolic.example import CoincidenceError, current_example

# Lowers the instructions from one position up to another.
LowerRange = Callable[[int, int], None]


class Blocks:
    def __init__(self, frame: Frame, lists: Lists, code: Code, lower: LowerRange) -> None:
        self._frame, self._lists, self._code, self._lower = frame, lists, code, lower
        self._numbers = count(1)
        # A gradient's branch has its forward branch's selector, and goes on in the same arms.
        self._choices: dict[tuple[Region, Node, int], int] = {}
        # For each loop that is being lowered, by its counter, what an iteration saves.
        self.saved: dict[Register | None, dict[Operation, Node]] = {}

    def loop(self, test: do.LoopTest, limit: Node) -> bool:
        """Whether it was lowered, up to `test.end`."""

        def lower(written: Sequence[Register]) -> None:
            saved = self.saved[test.counter] = {}
            try:
                loop = _Loop(self._frame, self._lists, test, limit, next(self._numbers))
                live = self._code.live(test.top)
                loop.lower([x for x in written if x in live], saved, self._lower)
            finally:
                del self.saved[test.counter]

        return self._attempt(test.top, test.end, lower)

    def branch(self, step: do.Branch, selector: Node) -> bool:
        """Whether it was lowered, up to `step.end`."""
        return self._attempt(step.branches[0], step.end, partial(self._branch, step, selector))

    def _attempt(self, start: int, end: int, lower: Callable[[Sequence[Register]], None]) -> bool:
        frame, steps = self._frame, self._code.instructions[start:end]
        written = list(dict.fromkeys(x for step in steps for x in step.writes()))
        before = {x: frame.registers[x] for x in written if x in frame.registers}
        unseen = [x.name for x in written if isinstance(x, Operation) and x.name not in frame.ops]
        region, first, choices = frame.region, len(frame.nodes), len(self._choices)
        try:
            lower(written)
        except (GraphBreakError, DataflowError):
            if (example := current_example()) and example.coincidence is not None:
                # Two sizes had to agree, and do in this run.
                raise CoincidenceError(example.coincidence) from None
            frame.region = region
            for register in written:
                frame.registers.pop(register, None)
            frame.registers.update(before)
            for name in unseen:
                frame.ops.pop(name, None)
                frame.aliases.pop(name, None)
            frame.nodes[first:] = [x for x in frame.nodes[first:] if not _acts_within(x, region)]
            while len(self._choices) > choices:
                self._choices.popitem()
            return False
        return True

    def _branch(self, step: do.Branch, selector: Node, written: Sequence[Register]) -> None:
        frame, outer, arms = self._frame, self._frame.region, len(step.branches)
        if (key := (outer, selector, arms)) not in self._choices:
            self._choices[key], frame.origin = next(self._numbers), step.op._origin
            frame(Choose(outer, self._choices[key], arms), selector)
        number, live = self._choices[key], self._code.live
        given: dict[Register, list[Node]] = {x: [] for x in written if x in live(step.end)}
        before = {x: frame[x] for x in given if any(x in live(at) for at in step.branches)}
        for arm, start in enumerate(step.branches):
            frame.region = (*outer, Block(number, arm))
            frame.registers.update(before)
            self._lower(start, step.end)
            for register, nodes in given.items():
                nodes.append(frame[register])
        frame.region = outer
        for register, nodes in given.items():
            frame.origin = _origin_of(frame, register, step.op)
            merged = frame.registers[register] = self._merged(Merge(outer, number), nodes)
            if merged not in nodes:
                frame.merges[merged] = number, nodes

    def _merged(self, merge: Merge, nodes: Sequence[Node]) -> Node:
        """Where an arm saved nothing, only that arm's own gradient would look."""
        frame, stacks = self._frame, self._lists.stacks
        if len(set(nodes)) == 1:
            return nodes[0]
        types = [x.type for x in nodes if x is not ABSENT]
        if not isinstance(types[0], ListType):
            if types[0].dtype.host_only or any(type != types[0] for type in types):
                raise GraphBreakError
            return frame(merge, *(frame.zeros(types[0]) if x is ABSENT else x for x in nodes))
        if (alike := stacks.alike(nodes)) is None:
            return self._lists.empty()
        values, present = (frame(merge, *x) for x in zip(*(y.parts for y in alike), strict=True))
        return stacks.as_list(
            Rows(values, present, next((x.owner for x in alike if x.owner), None))
        )


class _Loop:
    def __init__(
        self, frame: Frame, lists: Lists, test: do.LoopTest, limit: Node, number: int
    ) -> None:
        self._frame, self._lists, self._test, self._number = frame, lists, test, number
        self._capacities, self._stacks = lists.capacities, lists.stacks
        self._outer, self._inside = frame.region, (*frame.region, Block(number))
        self._is_tested = test.condition is not None
        self._indices = count()
        frame.origin = test.op._origin
        self._limit = elementwise.Cast(dtypes.int64).lower(frame, Reshape(()).lower(frame, limit))

    def lower(
        self, carried: Sequence[Register], saved: dict[Operation, Node], lower: LowerRange
    ) -> None:
        frame, test = self._frame, self._test
        tapes = {
            x.target for x in test.inside if isinstance(x, do.Save) and x.position is test.counter
        }
        frame(Limit(self._outer, self._number, *self._trips(), self._is_tested), self._limit)
        firsts = {x: frame[x] for x in carried if x not in tapes}
        origins = {x: _origin_of(frame, x, test.op) for x in firsts}
        begun = {x: self._begun(first, origins[x]) for x, first in firsts.items()}
        frame.registers.update(begun)
        counter = begun[test.counter]
        self._capacities.note_position(counter, below=None if self._is_tested else self._limit)
        frame.region = self._inside
        lower(test.top, test.position)
        if test.condition is not None:
            if (condition := frame[test.condition]) is ABSENT or condition.type.size != 1:
                raise GraphBreakError
            frame.origin = test.op._origin
            frame(Choose(self._inside, self._number, 2), condition)
            frame.region += (Block(self._number, 1),)
        lower(test.position + 1, test.end - 1)
        following = {x: frame[x] for x in begun}
        frame.origin = origins[test.counter]
        trips = self._last(counter, following.pop(test.counter))
        if not self._is_tested:
            # The driver may know this one, and so the sizes that follow from it.
            trips = frame(elementwise.maximum, self._limit, frame.constant(np.zeros((), np.int64)))
            self._capacities.note(trips, at_most=self._limit)
        ended: dict[Register, Node] = {test.counter: trips}
        for register, node in following.items():
            frame.origin = origins[register]
            ended[register] = self._ended(firsts[register], begun[register], node, counter, trips)
        self._add_tapes(saved, counter, trips, ended)
        frame.registers.update(ended)
        before_test = test.inside[: test.position - test.top]
        if any(x in begun for step in before_test for x in step.writes()):
            # The test that ends the loop assigns its variables too.
            lower(test.top, test.position)

    def _trips(self) -> tuple[Size, bool]:
        evaluator = self._frame.evaluator
        if self._is_tested or not evaluator.is_known(self._limit):
            return 1, False
        if (size := self._frame.exact_size(self._limit)) is not None:
            return larger(size, 0), True
        return max(int(evaluator.slots[evaluator.slot(self._limit)]), 1), False

    def _begun(self, first: Node, origin: Origin) -> Node:
        self._frame.origin = origin
        if first is ABSENT or first.type.dtype.host_only:
            raise GraphBreakError
        if isinstance(first.type, ListType):
            return self._stacks.carried(first, origin, self._carried)
        return self._carried(first)

    def _carried(self, first: Node) -> Node:
        return self._frame(
            Carried(self._outer, self._number, next(self._indices), first.type), first
        )

    def _last(self, carried: Node, following: Node) -> Node:
        if following is ABSENT or following.type != carried.type:
            raise GraphBreakError
        return self._frame(Last(self._outer, self._number, self._is_tested), carried, following)

    def _ended(
        self, first: Node, carried: Node, following: Node, counter: Node, trips: Node
    ) -> Node:
        if not isinstance(carried.type, ListType):
            return self._last(carried, following)
        if (rows := self._stacks.after_loop(carried, following, self._last)) is None:
            return first
        is_appended = isinstance(following.primitive, Put) and following.inputs[2] is not ABSENT
        if (
            is_appended
            and following.inputs[:2] == (carried, counter)
            and self._lists.is_empty(first)
        ):
            rows = replace(rows, length=trips)
        return self._stacks.as_list(rows)

    def _add_tapes(
        self, saved: dict[Operation, Node], counter: Node, trips: Node, ended: dict[Register, Node]
    ) -> None:
        """No iteration reads a tape, so one check after the loop tells whether all had room."""
        frame, owner, guesses = self._frame, self._test.op._origin, []
        for target, node in saved.items():
            frame.origin = target._origin
            if (element := self._stacks.element(node)) is None:
                continue
            type = element[0].type
            rows = self._capacities.most(self._limit, type, is_tape=True)
            guess = self._capacities.guess(owner, type, is_tape=True)
            if rows is None or (self._is_tested and rows > guess):
                guesses.append(rows := guess)
            rows = max(rows, 1)
            values, present = (self._tape(x, rows, counter) for x in element)
            shape = (rows, *(1,) * (present.type.rank - 1))
            positions = frame(Iota(dtypes.int64, shape, (1,) * len(shape)))
            is_filled = frame(elementwise.less, positions, trips)
            if element[1].type.rank:
                is_filled = frame(elementwise.logical_and, is_filled, present)
            is_filled = Broadcast(present.type.shape).lower(frame, is_filled)
            ended[target] = self._stacks.as_list(Rows(values, is_filled, None, trips, node))
            frame.ops[target.name] = UserOp(
                target._origin, values.type, (node.origin.name,) * (node.origin.name in frame.ops)
            )
        frame.origin, frame.region = owner, self._outer
        if guesses:
            self._capacities.check(CheckRoom(owner.name, min(guesses)), trips)
            self._capacities.note(trips, at_most=frame.constant(np.array(min(guesses), np.int64)))
        elif self._is_tested and saved:
            self._capacities.note(trips, at_most=self._limit)

    def _tape(self, element: Node, rows: int, counter: Node) -> Node:
        type = TensorType(element.type.dtype, (rows, *element.type.shape))
        blank = self._frame(Carried(self._outer, self._number, next(self._indices), type))
        return self._last(blank, Scatter().lower(self._frame, blank, element, counter))


def _origin_of(frame: Frame, register: Register, owner: Operation) -> Origin:
    """Of the nodes that take a register's value into and out of an op's blocks."""
    if isinstance(register, Operation):
        origin = register._origin
    else:
        name = f"{owner.name}/{register.rpartition(':')[0]}:carried"
        origin = replace(owner._origin, name=name, request=None, colocated_with=())
    return frame.ops.setdefault(origin.name, UserOp(origin, None, ())).origin


def _acts_within(node: Node, region: Region) -> bool:
    """Whether it is an effect of a block that is begun in this region."""
    primitive = node.primitive
    if isinstance(primitive, Confined):
        return primitive.effect and len(primitive.within) > len(region)
    return primitive.effect and isinstance(primitive, Control)
