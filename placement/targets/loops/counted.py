"""Finds the loops with a known trip count, and the positions that visit each row of a stack."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from dataflow.core.shapes import Size
from dataflow.ir.control import Carried, Last, Limit
from dataflow.ir.nodes import Computation, Node
from dataflow.ir.patterns import is_scalar
from dataflow.primitives import elementwise as each
from dataflow.primitives.indexing import Gather, Scatter
from dataflow.primitives.sources import Iota
from dataflow.support.symbolic.arithmetic import surely_equal


class Induction(NamedTuple):
    """A scalar that is `start + step * counter`. A constant has no counter, and a step of 0."""

    counter: Node | None
    start: Size
    step: int


@dataclass(frozen=True)
class Sweep:
    """A position that takes each of 0 to `trips - 1` once, rising or falling."""

    counter: Node
    is_reversed: bool


class CountedLoops:
    def __init__(self, computation: Computation) -> None:
        nodes = computation.nodes
        # By their numbers.
        self.limits: dict[int, Limit] = {
            x.number: x for x in (y.primitive for y in nodes) if isinstance(x, Limit) and x.is_exact
        }
        # For each value that one of those carries.
        self.lasts: dict[Node, Node] = {
            x.inputs[0]: x
            for x in nodes
            if isinstance(x.primitive, Last) and x.primitive.number in self.limits
        }
        self.inductions: dict[Node, Induction] = {}
        for node in nodes if self.limits else ():
            is_index = node.type.dtype.is_integer and node.type.dtype.size >= 4
            if is_index and not node.type.rank and (found := self._induction(node)):
                self.inductions[node] = found

    def limit_of(self, carried: Node) -> Limit:
        return self.limits[number_of(carried)]

    def sweep(self, access: Node) -> Sweep | None:
        """How a gather or a scatter goes through its table, if it visits every row once."""
        if access.primitive == Gather(0):
            position = access.inputs[1]
        elif access.primitive in (Scatter(), Scatter(each.add)):
            position = access.inputs[2]
        else:
            return None
        counter, start, step = self.inductions.get(position, Induction(None, 0, 0))
        if counter is None or abs(step) != 1:
            return None
        trips = self.limit_of(counter).trips
        is_whole = surely_equal(access.inputs[0].type.shape[0], trips)
        begins_at_end = surely_equal(start, 0 if step > 0 else trips - 1)
        return Sweep(counter, step < 0) if is_whole and begins_at_end else None

    def _induction(self, node: Node) -> Induction | None:
        primitive, known = node.primitive, self.inductions
        if is_scalar(node):
            return Induction(None, int(primitive.evaluate()), 0)
        if isinstance(primitive, Iota):
            return Induction(None, primitive.start, 0)
        if isinstance(primitive, Carried):
            return Induction(node, 0, 1) if self._counts(node) else None
        if isinstance(primitive, Gather):
            return self._recalled(node)
        if not (node.inputs and all(x in known for x in node.inputs)):
            return None
        if isinstance(primitive, each.Cast):
            return known[node.inputs[0]]
        if primitive not in (each.add, each.subtract):
            return None
        (a, b), sign = (known[x] for x in node.inputs), 1 if primitive is each.add else -1
        if a.counter and b.counter and a.counter is not b.counter:
            return None
        return Induction(a.counter or b.counter, a.start + sign * b.start, a.step + sign * b.step)

    def _recalled(self, gather: Node) -> Induction | None:
        """A position that an earlier loop saved for its gradient."""
        tape, reading = gather.inputs[0], self.sweep(gather)
        if not (reading and isinstance(tape.primitive, Last)):
            return None
        scatter = tape.inputs[1]
        if scatter.primitive != Scatter() or not (writing := self.sweep(scatter)):
            return None
        saved = self.inductions.get(scatter.inputs[1])
        if (
            not saved
            or saved.counter is not writing.counter
            or scatter.inputs[0] is not tape.inputs[0]
        ):
            return None
        if reading.is_reversed == writing.is_reversed:
            return saved._replace(counter=reading.counter)
        last = saved.start + saved.step * (tape.type.shape[0] - 1)
        return Induction(reading.counter, last, -saved.step)

    def _counts(self, carried: Node) -> bool:
        if not (carried in self.lasts and carried.inputs and is_scalar(carried.inputs[0], 0)):
            return False
        following = self.lasts[carried].inputs[1]
        is_sum = following.primitive is each.add and following.inputs[0] is carried
        return is_sum and is_scalar(following.inputs[1], 1)


def number_of(node: Node) -> int:
    assert isinstance(node.primitive, Carried | Last)
    return node.primitive.number
