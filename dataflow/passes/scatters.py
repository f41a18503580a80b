"""Keeps a scatter to a variable in place, though the run also reads its result.

No variable changes before the commit, so such readers need a copy of the table. The variable need
not then be copied back from that: a second scatter, read only by its Write, costs just the rows.
"""

from __future__ import annotations

from dataclasses import replace

from dataflow.ir.nodes import Computation, Node
from dataflow.primitives.boundary import Read, Write
from dataflow.primitives.indexing import Scatter
from dataflow.primitives.movement import Reshape
from dataflow.support import switches


def separate_scatters(computation: Computation) -> Computation:
    chains = {
        node: chain
        for node in computation.nodes
        if isinstance(node.primitive, Write) and (chain := _scatter_behind(node, node.primitive))
    }
    if not chains or not switches.enabled("in_place"):
        return computation
    readers, nodes = computation.consumers(), []
    for node in computation.nodes:
        chain = chains.get(node, [])
        if any(len(readers[link]) > 1 for link in chain):
            nodes.append(replace(chain[-1]))
            for link in [*reversed(chain[:-1]), node]:
                nodes.append(replace(link, inputs=(nodes[-1],)))
        else:
            nodes.append(node)
    return computation.with_nodes(nodes)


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
