"""Which values are cheaper to compute again, in each kernel that reads them, than to store.

Such a value is a little arithmetic on one large source, and on tensors that are broadcast to it.
Storing the source instead never takes more memory, and several values often share one source: a
hand-written GELU or normalisation then keeps two tensors for its gradient, not seven.
"""

from __future__ import annotations

from dataclasses import dataclass

from dataflow.ir.nodes import Node
from dataflow.primitives.elementwise import Elementwise
from dataflow.primitives.movement import Broadcast, Movement, Reshape
from dataflow.primitives.sources import Iota
from dataflow.support import switches

# Additions for each element. A core does about this many in the time of a store and a load.
_MOST_WORK = 10


@dataclass(frozen=True)
class _Recipe:
    sources: frozenset[Node] = frozenset()
    work: int = 0


def rematerialisable(nodes: tuple[Node, ...]) -> set[Node]:
    found: set[Node] = set()
    recipes: dict[Node, _Recipe] = {}
    for node in nodes if switches.enabled("redo") else ():
        primitive = node.primitive
        recipes[node] = _Recipe(frozenset({node}))
        if isinstance(primitive, Iota):
            recipes[node] = _Recipe(work=2)
        elif isinstance(primitive, Elementwise | Reshape | Broadcast):
            parts = [recipes[x] for x in node.inputs if x.type.size == node.type.size]
            sources = frozenset().union(*(part.sources for part in parts))
            work = primitive.flops(node.type, *node.operand_types) // node.type.size
            work += sum(part.work for part in parts)
            narrows = any(x.type.nbytes > node.type.nbytes for x in sources)
            if len(sources) <= 1 and work <= _MOST_WORK and not narrows:
                recipes[node] = _Recipe(sources, work)
                found.add(node)
        elif isinstance(primitive, Movement):
            # Every reader of a view repeats its indexing, which may be slow.
            recipes[node] = _Recipe(work=_MOST_WORK)
    return found
