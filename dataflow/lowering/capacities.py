"""How many rows a stack is given, from what bounds the positions that it is used at.

a constant, or a size         just that many
a count that the driver has   rounded up, so that one plan serves many counts
anything else                 a guess, which grows if a run overflows it
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from dataflow.core.origin import Origin
from dataflow.core.shapes import Size, TensorType
from dataflow.ir.control import CheckRoom
from dataflow.ir.nodes import Node
from dataflow.ir.regions import loops_in
from dataflow.lowering.frame import Frame
from dataflow.primitives import elementwise
from dataflow.primitives.movement import Reshape
from dataflow.support.symbolic.size import estimate

# Most loops make this many iterations, so a stack has room for them unless its rows are huge.
_FEW_ROWS = 16
_MOST_ROWS = 1 << 14
# Spare rows cost a tape only address space, but any other stack is cleared in each run.
_CLEARED_PART = 16
# An inner loop's whole stacks are copied in each outer iteration.
_INNER_PART = 256


def rounded_up(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()


@dataclass(frozen=True)
class _RoundedUp:
    least: int

    def __call__(self, count: np.ndarray) -> int:
        return max(rounded_up(count.item()), self.least)


class Capacities:
    def __init__(self, frame: Frame, spare_bytes: int, learnt: Mapping[str, int]) -> None:
        """`learnt` has, by its op's name, the rows of each stack that has overflowed."""
        self._frame, self._spare_bytes, self._learnt = frame, spare_bytes, learnt
        # For an integer, a node that is never exceeded by it plus a number.
        self._bounds: dict[Node, tuple[Node, int]] = {}
        self._counters: set[Node] = set()
        self.has_guessed = False

    def note(self, node: Node, *, at_most: Node) -> None:
        self._bounds[node] = at_most, 0

    def note_position(self, node: Node, *, below: Node | None) -> None:
        """It is never negative."""
        self._counters.add(node)
        if below is not None:
            self._bounds[node] = below, 1

    def learnt(self, owner: Origin) -> int:
        return self._learnt.get(owner.name, 0)

    def guess(self, owner: Origin, element: TensorType, is_tape: bool = False) -> int:
        return max(self._spare_rows(element, is_tape), self.learnt(owner))

    def check(self, check: CheckRoom, count: Node) -> None:
        self.has_guessed = True
        self._frame(check, count)

    def rows_for(self, position: Node, element: TensorType, is_tape: bool = False) -> Size:
        """Enough for any value that `position` takes, if it has a bound."""
        most = self.most(position, element, is_tape)
        return None if most is None else most + 1

    def most(self, node: Node, element: TensorType, is_tape: bool = False) -> Size:
        """A bound on an integer. It prefers an array's size to the position that is used now."""
        frame, less = self._frame, 0
        while True:
            if node in self._bounds:
                node, step = self._bounds[node]
            elif (by := self._lessened_by(node)) is not None:
                node, step = node.inputs[0], by
            else:
                break
            less += step
        if (size := frame.exact_size(node)) is None:
            if not frame.evaluator.is_known(node):
                return None
            size = frame.evaluator.observed(node, _RoundedUp(self._spare_rows(element, is_tape)))
        return size - less

    def _lessened_by(self, node: Node) -> int | None:
        """At least how much smaller than its first operand it is, if it is never larger."""
        primitive = node.primitive
        if isinstance(primitive, elementwise.Cast | Reshape) or primitive is elementwise.copy:
            return 0 if node.inputs[0].type.dtype.is_integer else None
        if primitive is not elementwise.subtract:
            return None
        if (value := self._frame.evaluator.constant(node.inputs[1])) is not None:
            return int(value.item())
        return 0 if node.inputs[1] in self._counters else None

    def _spare_rows(self, element: TensorType, is_tape: bool) -> int:
        nbytes = self._spare_bytes // (1 if is_tape else _CLEARED_PART)
        rows = _MOST_ROWS
        if len(loops_in(self._frame.region)) > 1:
            rows, nbytes = rows // _INNER_PART, nbytes // _INNER_PART
        each = estimate(element.nbytes)
        while rows > 2 and rows * each > (
            nbytes if rows > _FEW_ROWS else _FEW_ROWS * self._spare_bytes
        ):
            rows //= 2
        return rows
