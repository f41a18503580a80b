"""Keeps a scatter to a variable in place, though the run reads both the old table and the new.

The new one is then a copy. The variable need not be copied back from that: a second scatter, read
only by its Write, costs just the rows. If the old table is not read afterwards, scheduling has the
one scatter change the variable itself (`placement/schedule/updates.py`).
"""

from __future__ import annotations

from dataflow.ir.nodes import Node
from dataflow.ir.patterns import op, rule
from dataflow.ir.rewriter import Rewriter
from dataflow.primitives.boundary import Read, Write
from dataflow.primitives.indexing import Scatter
from dataflow.primitives.movement import Reshape
from dataflow.support.traversal import reachable


@rule(op(Write), switch="in_place")
def separate_scatter(emit: Rewriter, node: Node) -> Node | None:
    assert isinstance(node.primitive, Write)
    chain = _scatter_behind(emit.original, node.primitive)
    if all(len(emit.readers(link)) == 1 for link in chain):
        return None
    scatter = chain[-1]
    others = {y for x in _through_reshapes(scatter.inputs[0]) for y in emit.readers(x)} - {scatter}
    if not others or others <= reachable([scatter], lambda x: x.inputs):
        return None
    inputs = emit.new[scatter].inputs
    for link in [*reversed(chain), node]:
        inputs = (emit.like(link)(link.primitive, *inputs),)
    return inputs[0]


def _scatter_behind(node: Node, write: Write) -> list[Node]:
    """The nodes from a Write's operand back to a scatter into that same variable, if it has one."""
    chain = _through_reshapes(node.inputs[0])
    if isinstance(chain[-1].primitive, Scatter):
        table = _through_reshapes(chain[-1].inputs[0])[-1].primitive
        if isinstance(table, Read) and table.variable == write.variable:
            return chain
    return []


def _through_reshapes(node: Node) -> list[Node]:
    chain = [node]
    while isinstance(chain[-1].primitive, Reshape):
        chain.append(chain[-1].inputs[0])
    return chain
