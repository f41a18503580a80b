"""Finds the variables from which the driver can work out a run's sizes, as from a cache's length.

They are fetched before anything else. The run would otherwise be cut where each size is used, and
a cache that it had changed by then would be copied across the cut.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

from dataflow.core.tensor import Operation
from dataflow.primitives.boundary import Read
from dataflow.primitives.elementwise import Philox
from dataflow.primitives.flow import Compound
from dataflow.support import switches
from dataflow.support.traversal import unvisited

# A shape, or a length for each sequence of a batch.
_MOST_ELEMENTS = 256


def sizing_variables(ops: Sequence[Operation], fed: Collection[Operation]) -> dict[str, Operation]:
    """Each one's name and op. `ops` are those outside all loops and branches."""
    reads = {
        primitive.variable: op
        for op in ops
        if isinstance(primitive := op._primitive, Read) and op not in fed and _is_arithmetic(op)
    }
    if not reads or not switches.enabled("early_sizes"):
        return {}
    # The variables behind each op, or None if it takes more than arithmetic on integers.
    behind: dict[Operation, frozenset[str] | None] = dict.fromkeys(fed, frozenset())

    def operands(op: Operation) -> list[Operation]:
        inputs = enumerate(op.inputs if _is_arithmetic(op) else ())
        return [x.op for at, x in inputs if at not in op._primitive.shape_operands]

    names: set[str] = set()
    for size in (x.op for op in ops if op not in fed for x in op._primitive.size_tensors()):
        for op in unvisited(size, behind.__contains__, operands):
            parts = [behind[x] for x in operands(op)]
            own = [name] if (name := getattr(op._primitive, "variable", None)) else []
            is_known = _is_arithmetic(op) and None not in parts
            behind[op] = frozenset(own).union(*filter(None, parts)) if is_known else None
        names.update(behind[size] or ())
    return {name: op for name, op in reads.items() if name in names}


def _is_arithmetic(op: Operation) -> bool:
    if not op.outputs or isinstance(op._primitive, Compound | Philox):
        return False
    type = op.outputs[0]._type
    return type.dtype.dtype.kind in "biu" and type.is_fixed and type.size <= _MOST_ELEMENTS
