"""Finds the predicates that can be computed before anything else in a run.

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


def early_predicates(
    ops: Sequence[Operation], fed: Collection[Operation]
) -> tuple[list[Operation], set[Operation]]:
    """The predicates and trip counts that are cheap to compute on a device, and their ancestors."""
    if not switches.enabled("early_predicates"):
        return [], set()
    control_flow = [x for x in ops if x._body is None and isinstance(x._primitive, Switch | Loop)]
    # Whatever acts on a variable's running value must keep its order.
    ordered: dict[str, set[Operation]] = defaultdict(set)
    for op in ops if control_flow else ():
        if isinstance(op._primitive, Assign | ReadLatest):
            ordered[op._primitive.variable].add(op)
    predicates, first = [], set()
    for predicate in dict.fromkeys(op.inputs[0].op for op in control_flow if op not in fed):
        behind = _cheap_ancestors(predicate, fed)
        primitives = [op._primitive for op in behind if op not in fed]
        running = (x.variable for x in primitives if isinstance(x, Assign | ReadLatest))
        if any(isinstance(x, Read) for x in primitives) and all(
            ordered[x] <= behind for x in running
        ):
            predicates.append(predicate)
            first |= behind
    return predicates, first


def _cheap_ancestors(root: Operation, fed: Collection[Operation]) -> set[Operation]:
    """Its ancestors, if they are few and small, and otherwise none."""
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
