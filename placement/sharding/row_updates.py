"""Keeps a sparse update sparse where replicas cannot be trusted to round alike.

One device computes the new values of the rows touched, and every replica only puts them in place.
So the bytes sent are those of the rows, not of the table.
"""

from __future__ import annotations

from dataflow.ir.nodes import Computation, Node
from dataflow.ir.patterns import op, rule
from dataflow.ir.rewriter import Rewriter, rewrite
from dataflow.primitives import elementwise
from dataflow.primitives.boundary import Read, Write
from dataflow.primitives.indexing import Gather, Scatter
from dataflow.primitives.movement import Reshape
from dataflow.primitives.sorting import ArgSort, Search
from dataflow.support.symbolic.size import estimate


def scatters_of(write: Node) -> list[Node]:
    """The scatters that make a Write's value from its variable's, if nothing else does."""
    assert isinstance(write.primitive, Write)
    (node,), scatters = write.inputs, []
    while isinstance(node.primitive, Scatter) and node.primitive == Scatter(node.primitive.combine):
        scatters.append(node)
        node = node.inputs[0]
    is_own = (
        isinstance(node.primitive, Read) and node.primitive.variable == write.primitive.variable
    )
    is_sparse = sum(estimate(x.inputs[1].type.size) for x in scatters) < write.type.size
    return scatters if is_own and is_sparse else []


def as_assignments(computation: Computation) -> Computation:
    """The same run, in which those scatters do no arithmetic and share no rows or indices."""
    return rewrite(computation, _assignment) if _sparse_updates(computation) else computation


def _sparse_updates(computation: Computation) -> set[Node]:
    writes = (node for node in computation.nodes if isinstance(node.primitive, Write))
    return {node for write in writes for node in scatters_of(write)}


@rule(op(Scatter, "table", "rows", "indices"))
def _assignment(emit: Rewriter, node: Node, table: Node, rows: Node, indices: Node) -> Node | None:
    scatter = node.primitive
    assert isinstance(scatter, Scatter)
    if emit.original not in emit.analysis(_sparse_updates):
        return None
    if scatter.combine:
        indices = Reshape((indices.type.size,)).lower(emit, indices)
        rows = Reshape((indices.type.size, *table.type.shape[1:])).lower(emit, rows)
        # Equal indices get one slot in a small table of the rows touched.
        ordered = emit(Gather(0), indices, emit(ArgSort(), indices))
        slots = emit(Search(), ordered, indices)
        rows = emit(Gather(0), emit(scatter, emit(Gather(0), table, ordered), rows, slots), slots)
    return emit(Scatter(), table, emit(elementwise.copy, rows), emit(elementwise.copy, indices))
