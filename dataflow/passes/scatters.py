"""Keeps a scatter to a variable in place, though the run also reads its result.

No variable changes before the commit, so such readers need a copy of the table. The variable need
not then be copied back from that: a second scatter, read only by its Write, costs just the rows.
"""

from __future__ import annotations

from dataflow.ir.nodes import Node
from dataflow.ir.patterns import op, rule
from dataflow.ir.rewriter import Rewriter
from dataflow.primitives.boundary import Read, Write
from dataflow.primitives.indexing import Scatter
from dataflow.primitives.movement import Reshape


@rule(op(Write), switch="in_place")
def separate_scatter(emit: Rewriter, node: Node) -> Node | None:
    assert isinstance(node.primitive, Write)
    chain = _scatter_behind(emit.original, node.primitive)
    if all(len(emit.readers(link)) == 1 for link in chain):
        return None
    inputs = emit.new[chain[-1]].inputs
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
