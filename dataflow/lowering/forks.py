"""Chooses how a run goes through each branch and loop.

A branch whose predicate the driver can evaluate is simply followed, and a short loop of a fixed
count is unrolled. Any other is left to the workers if it can be, and otherwise ends the segment.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from dataflow.core.tensor import Operation
from dataflow.errors import BadValueError
from dataflow.ir.control import arm_of
from dataflow.ir.nodes import Node
from dataflow.lowering import instructions as do
from dataflow.lowering.blocks import Blocks
from dataflow.lowering.frame import ABSENT, Frame
from dataflow.lowering.instructions import Register
from dataflow.lowering.partial_evaluation import GraphBreakError
from dataflow.primitives.base import Contraction
from dataflow.primitives.matmul import MatMul
from dataflow.primitives.reduction import ArgReduce, Reduce
from dataflow.support import switches

# Unrolling lets iterations fuse and needs no stacks, and costs planning and compiling. A count that
# varies would pay that again for each of its values, so it is unrolled only to save round trips.
_MOST_UNROLLED = 32
_MOST_UNROLLED_IF_IT_VARIES = 4
# A recurrence that stays a loop can become one kernel.
_MOST_UNROLLED_RECURRENT = 4
_UNROLLED_INSTRUCTIONS = 4000
# Iterations in one round trip, where the driver runs a loop whose count it knows.
_STRIDE = 8
_STRIDE_INSTRUCTIONS = 2000
# Each predicate that a segment follows may double the number of its plans.
_MOST_PREDICATES = 4


@dataclass(frozen=True)
class _BranchIndex:
    count: int

    def __call__(self, selector: np.ndarray) -> int:
        return arm_of(selector, self.count)


@dataclass(frozen=True)
class _IfAtMost:
    most: int

    def __call__(self, count: np.ndarray) -> int | None:
        return max(int(count), 0) if count <= self.most else None


@dataclass(frozen=True)
class _Stride:
    most: int

    def __call__(self, left: int) -> int:
        return self.most if left >= self.most else int(left > 0)


class Forks:
    def __init__(self, frame: Frame, blocks: Blocks | None, *, strides: bool) -> None:
        """With no `blocks`, the workers run none."""
        self._frame, self._evaluator, self._blocks = frame, frame.evaluator, blocks
        self._strides = strides and switches.enabled("unroll")
        # For each loop in progress, the iterations still to lower, and whether it ends after them.
        self._left: dict[do.LoopTest, tuple[int, bool]] = {}
        self._unrolled, self._has_recurrence = 0, False
        # The iterations of the loop at whose test the segment began.
        self.stride = 0
        self._predicates: set[int] = set()

    def has_iterated(self, test: do.LoopTest) -> bool:
        """Whether the segment began within this loop, or unrolls it."""
        return test in self._left

    def branch(self, step: do.Branch) -> int:
        """The position to go on from."""
        evaluator, selector = self._evaluator, self._scalar(step.op, step.selector)
        if evaluator.constant(selector) is None:
            if is_followed := evaluator.is_known(selector):
                self._predicates.add(evaluator.slot(selector))
                is_followed = len(self._predicates) <= _MOST_PREDICATES
            if not is_followed:
                if self._blocks and self._blocks.branch(step, selector):
                    return step.end
                raise GraphBreakError
        return step.branches[evaluator.observed(selector, _BranchIndex(len(step.branches)))]

    def _scalar(self, op: Operation, register: Register) -> Node:
        if (node := self._frame[register]) is ABSENT:
            # This is the gradient of an arm that is never taken.
            return self._frame.constant(np.zeros((), np.int64))
        if node.type.size != 1:
            raise BadValueError(f"{op._origin} is decided by one value, not by {node.type}.")
        return node

    def enter(self, test: do.LoopTest, is_regular: bool) -> int | None:
        """The position after the loop, if the workers are to run it."""
        self._left.pop(test, None)
        limit = self._scalar(test.op, test.limit)
        is_fixed = not self._frame.symbols.read or self._evaluator.constant(limit) is not None
        if is_fixed and is_regular and test.is_straight:
            most = _MOST_UNROLLED_RECURRENT if self._is_recurrence(test) else _MOST_UNROLLED
            if self._unrolls(test, limit, most):
                return None
        if self._blocks and self._blocks.loop(test, limit):
            return test.end
        self._unrolls(test, limit, _MOST_UNROLLED if is_regular else _MOST_UNROLLED_IF_IT_VARIES)
        return None

    def _is_recurrence(self, test: do.LoopTest) -> bool:
        """Whether it looks like a recurrent layer's loop, or may be the gradient of one."""
        primitives = [x.op._primitive for x in test.inside if isinstance(x, do.Compute)]
        contractions = {type(x) for x in primitives if isinstance(x, Contraction)}
        if not (self._blocks and contractions == {MatMul} and switches.enabled("persistent_loops")):
            return False
        if test.op._origin.is_backward:
            return self._has_recurrence
        is_one = not any(isinstance(x, Reduce | ArgReduce) for x in primitives)
        self._has_recurrence |= is_one
        return is_one

    def _unrolls(self, test: do.LoopTest, limit: Node, most: int) -> bool:
        if test.may_unroll and self._evaluator.is_known(limit) and switches.enabled("unroll"):
            room = (_UNROLLED_INSTRUCTIONS - self._unrolled) // len(test.inside)
            if (count := self._evaluator.observed(limit, _IfAtMost(min(room, most)))) is not None:
                self._left[test] = count, True
                self._unrolled += count * len(test.inside)
        return test in self._left

    def continues(self, test: do.LoopTest, at_start: bool) -> bool:
        if at_start:
            self.stride = self._iterations(test)
            self._left[test] = self.stride, not self.stride
        left, is_last = self._left.get(test, (0, False))
        if left:
            self._left[test] = left - 1, is_last
        elif not is_last:
            raise GraphBreakError
        return bool(left)

    def _iterations(self, test: do.LoopTest) -> int:
        """How many to lower, from a test at which the last segment ended."""
        frame, evaluator, stride = self._frame, self._evaluator, 1
        if test.condition and not evaluator.observed(self._scalar(test.op, test.condition), bool):
            return 0
        if test.is_straight and self._strides:
            stride = max(min(_STRIDE, _STRIDE_INSTRUCTIONS // len(test.inside)), 1)
        slots = evaluator.slot(frame[test.limit]), evaluator.slot(frame[test.counter])
        return evaluator.guard(evaluator.step(_difference, *slots), _Stride(stride))


def _difference(limit: np.ndarray, count: np.ndarray) -> int:
    return limit.item() - count.item()
