"""Which values are cheaper to compute again, in each kernel that reads them, than to store.

Such a value is a little arithmetic on one large source, and on tensors that are broadcast to it.
Storing the source instead never takes more memory, and several values often share one source: a
hand-written GELU or normalisation then keeps two tensors for its gradient, not seven.
"""

from __future__ import annotations

from collections.abc import Container

from dataflow.ir.nodes import Node
from dataflow.primitives.elementwise import Elementwise
from dataflow.primitives.movement import Broadcast, Movement, Reshape
from dataflow.primitives.sources import Iota
from dataflow.support import switches
from dataflow.support.symbolic.arithmetic import surely_equal
from dataflow.support.symbolic.size import estimate

# Additions for each element. A core does about this many in the time of a store and a load.
_MOST_WORK = 10
# A GPU does about ten for each byte that it moves, so it recomputes even a GELU, unless the value
# is so small that it stays in the caches.
_MOST_GPU_WORK, _CACHED_ON_GPU = 56, 1 << 18


def rematerialisable(nodes: tuple[Node, ...], gpus: Container[int | None]) -> set[Node]:
    found: set[Node] = set()
    # The large source of each value that need not be stored, and the work from there.
    recipes: dict[Node, tuple[Node | None, int]] = {}
    for node in nodes if switches.enabled("redo") else ():
        primitive, size = node.primitive, node.type.size
        is_streamed = node.device in gpus and estimate(size) > _CACHED_ON_GPU
        most = _MOST_GPU_WORK if is_streamed else _MOST_WORK
        if isinstance(primitive, (Elementwise, Reshape, Broadcast)):
            sources, work = set(), primitive.flops(node.type, *node.operand_types) // size
            for operand in node.inputs:
                if surely_equal(operand.type.size, size):
                    source, before = recipes.get(operand) or (operand, 0)
                    sources.add(source)
                    work += before
            sources.discard(None)
            source = sources.pop() if sources else None
            narrows = source is not None and source.type.nbytes > node.type.nbytes
            if not sources and work <= most and not narrows:
                recipes[node] = source, work
                found.add(node)
        elif isinstance(primitive, Iota):
            recipes[node] = None, 2
        elif isinstance(primitive, Movement):
            # Every reader of a view repeats its indexing, which may be slow.
            recipes[node] = None, most
    return found
