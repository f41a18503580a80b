"""Replaces several nodes at once by new ones, which may need values that came after them.

The rewriter cannot, since it visits each node once, in order.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from dataflow.ir.nodes import Computation, Node
from dataflow.support.traversal import topological_order


def substituted(
    computation: Computation, added: Sequence[Node], replaced: Mapping[Node, Node]
) -> Computation:
    """The added nodes may read the original ones. `replaced` gives the heir of each that goes.

    Nodes keep their order, but for those that must now wait. An added one comes with the first
    node that it, or one added after it, replaces.
    """
    ranks: dict[Node, tuple[int, int]] = {x: (at, 0) for at, x in enumerate(computation.nodes)}
    heirs = {heir: ranks[node][0] for node, heir in replaced.items()}
    place = len(ranks)
    for at, node in reversed(list(enumerate(added, 1))):
        place = heirs.get(node, place)
        ranks[node] = place, at
    nodes = [x for x in (*computation.nodes, *added) if x not in replaced]
    numbers = {node: number for number, node in enumerate(nodes)}
    numbers |= {node: numbers[heir] for node, heir in replaced.items()}
    needs = [{numbers[x] for x in node.inputs} for node in nodes]
    new: dict[int, Node] = {}
    for number in topological_order(needs, lambda x: ranks[nodes[x]]):
        node = nodes[number]
        inputs = tuple(new[numbers[x]] for x in node.inputs)
        new[number] = node if inputs == node.inputs else node.reading(inputs)
    assert len(new) == len(nodes), "a new node waits for itself"
    return computation.with_nodes(new.values())
