"""Chooses values to store between equal layers, so that each layer has the same kernels.

A sum over the layers, such as the gradient of a weight that they share, would otherwise be one
kernel with an operand from each. And a layer at either end would take in work from beyond it that
is unlike a layer's, such as the constant that begins a gradient.
"""

from __future__ import annotations

from itertools import chain

from dataflow.ir.nodes import Computation, Node
from dataflow.ir.repetition import paired
from dataflow.primitives.movement import Movement
from placement.fusion.producers import is_elementwise


def carried_values(computation: Computation) -> set[Node]:
    if not computation.repetition:
        return set()
    pairs, readers = paired(computation.nodes, computation.repetition), computation.consumers()
    other_of = dict(pairs) | {last: first for first, last in pairs}

    def fused_into(root: Node) -> list[Node]:
        """It, and the nodes that would be computed in its kernel for its sake alone."""
        found, seen = [root], {root}
        for node in filter(is_elementwise, found):
            for x in node.inputs:
                if x not in seen and (len(readers[x]) == 1 or isinstance(x.primitive, Movement)):
                    seen.add(x)
                    found.append(x)
        return found

    carried: set[Node] = set()
    operands = (zip(first.inputs, last.inputs, strict=True) for first, last in pairs)
    for a, b in dict.fromkeys(chain(*operands)):
        # If they cross between layers, one is in the two and the other is beyond them.
        if (a in other_of) != (b in other_of):
            inner = a if a in other_of else b
            ours, theirs = ([*map(_outline, fused_into(x))] for x in (a, b))
            if ours != theirs or inner in fused_into(other_of[inner]):
                carried.update((a, b, other_of[inner]))
    return carried


def _outline(node: Node) -> object:
    return node.primitive.kind, node.operand_types
