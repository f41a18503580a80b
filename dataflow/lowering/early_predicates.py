"""Finds the predicates that can be settled before anything else in a run.

A branch on a step counter, a flag in a variable or a coin toss would otherwise cut the model in two
where it was built, and every activation so far would have to cross the cut.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence

from dataflow.core.tensor import Operation
from dataflow.primitives.boundary import Read
from dataflow.primitives.flow import Compound, Loop, Switch
from dataflow.primitives.state import Assign, ReadAfter, ReadLatest
from dataflow.support import switches

# A random scalar is some 30 ops.
_MOST_OPS = 200
_MOST_ELEMENTS = 1024


def early_deciders(
    ops: Sequence[Operation], fed: Collection[Operation]
) -> tuple[list[Operation], set[Operation]]:
    """The ops that steer, and take a device but little work; and all the ops behind those."""
    if not switches.enabled("early_predicates"):
        return [], set()
    steering = [x for x in ops if x._body is None and isinstance(x._primitive, Switch | Loop)]
    # Whatever acts on a variable's running value must keep its order.
    in_turn: dict[str, set[Operation]] = defaultdict(set)
    for op in ops if steering else ():
        if isinstance(op._primitive, Assign | ReadLatest):
            in_turn[op._primitive.variable].add(op)
    deciders, first = [], set()
    for decider in dict.fromkeys(op.inputs[0].op for op in steering if op not in fed):
        behind = _little_work(decider, fed)
        primitives = [op._primitive for op in behind if op not in fed]
        running = (x.variable for x in primitives if isinstance(x, Assign | ReadLatest))
        if any(isinstance(x, Read) for x in primitives) and all(
            in_turn[x] <= behind for x in running
        ):
            deciders.append(decider)
            first |= behind
    return deciders, first


def _little_work(root: Operation, fed: Collection[Operation]) -> set[Operation]:
    """The ops behind it, if they are few and small, and otherwise none."""
    found, pending = {root}, [root]
    while pending:
        op = pending.pop()
        is_small = all(x._type.is_fixed and x._type.size <= _MOST_ELEMENTS for x in op.outputs)
        if (
            not is_small
            or isinstance(op._primitive, Compound | ReadAfter)
            or len(found) > _MOST_OPS
        ):
            return set()
        if op not in fed:
            fresh = {*(x.op for x in op._primitive.needs(op)), *op.control_inputs} - found
            found |= fresh
            pending += fresh
    return found
