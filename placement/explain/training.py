"""Which weight each gradient, each update and each piece of an optimiser's state is for.

It is read from the flow of values, since PyTorch's optimisers do not say:

    backward pass -> gradient -> update, reading and writing state -> write of the weight
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from dataflow.core.origin import Phase
from dataflow.ir.nodes import Computation, Node
from dataflow.primitives import elementwise
from dataflow.primitives.boundary import Fetch, Read, Write
from dataflow.primitives.elementwise import Cast
from dataflow.primitives.movement import Movement
from dataflow.support.traversal import reachable


@dataclass(frozen=True)
class Training:
    # The ops and variables that lead to no gradient and no fetch.
    updating: frozenset[str] = frozenset()
    # The variables that keep a gradient for later, as PyTorch's `.grad` does.
    kept_gradients: frozenset[str] = frozenset()
    # By an op's name. A weight is its own, and what serves several, as a norm does, has none.
    weights: Mapping[str, str] = field(default_factory=dict)


def training(computation: Computation) -> Training:
    nodes = computation.nodes
    if not (backward := [x for x in nodes if x.origin.is_backward]):
        return Training()
    fetches = [x for x in nodes if isinstance(x.primitive, Fetch)]
    model = set(reachable([*backward, *fetches], lambda node: node.inputs))
    model = {x for x in model if x.origin.phase is not Phase.UPDATE or not x.inputs}
    named = _names(nodes)
    updating = named - _names(model)
    writes = {x: x.primitive.variable for x in nodes if isinstance(x.primitive, Write)}
    # A sum of gradients over several runs is read by the backward pass, but is no weight.
    kept = {name for x, name in writes.items() if x.inputs[0].origin.is_backward}
    used = _names(x for x in model if isinstance(x.primitive, Read)) - kept
    served = _served(nodes, model, {x: name for x, name in writes.items() if name in used})
    read = _names(x for x in nodes if isinstance(x.primitive, Read))
    kept |= {name for x, name in writes.items() if x in served and name not in read}
    by_op: dict[str, set[str]] = defaultdict(set)
    for node, weight in served.items():
        by_op[node.origin.name].add(weight)
    by_op |= {name: {served[x]} for x, name in writes.items() if x in served}
    weights = {op: weight for op, (weight, *others) in by_op.items() if not others}
    for name, op in computation.ops.items():
        if op.origin.phase is Phase.UPDATE and name not in named:
            # It has no node, as a view or an assignment has none.
            updating.add(name)
            if len(theirs := {weights[x] for x in op.inputs if x in weights}) == 1:
                (weights[name],) = theirs
    return Training(frozenset(updating), frozenset(kept), weights)


def _served(nodes: tuple[Node, ...], model: set[Node], writes: dict[Node, str]) -> dict[Node, str]:
    """Each node that is for just one of the weights that are written."""
    reached: dict[Node, set[str]] = defaultdict(set, {x: {name} for x, name in writes.items()})
    served: dict[Node, str] = {}
    for node in reversed(nodes):
        if not (weights := reached.pop(node, None)):
            continue
        if len(weights) == 1:
            (served[node],) = weights
        for operand in node.inputs:
            if node in model:
                is_same_gradient = _passes_on(node) and operand.type.size == node.type.size
                follows = is_same_gradient and operand.origin.is_backward
            else:
                # A norm of all the gradients leaves each its own weight's.
                follows = operand not in model or (operand.origin.is_backward and node in served)
            # Two are enough to tell that it is shared.
            if follows and len(reached[operand]) < 2:
                reached[operand] |= weights
    # What is left writes state, such as a moving average of the gradient.
    for node in nodes:
        if isinstance(node.primitive, Write) and node.inputs[0] in served:
            served.setdefault(node, served[node.inputs[0]])
    return served


def _passes_on(node: Node) -> bool:
    """A gradient may be transposed or cast on its way, and a tied weight's is a sum."""
    return isinstance(node.primitive, Movement | Cast) or node.primitive is elementwise.add


def _names(nodes: Iterable[Node]) -> set[str]:
    return {x.primitive.variable if isinstance(x.primitive, Read) else x.origin.name for x in nodes}
