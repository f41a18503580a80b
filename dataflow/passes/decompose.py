"""Replaces each high-level op by its decomposition. No later stage meets several results."""

from __future__ import annotations

from dataclasses import replace

from dataflow.ir.high_level import HighLevelOp
from dataflow.ir.nodes import Computation, Node
from dataflow.ir.patterns import op, rule
from dataflow.ir.rewriter import Rewriter, rewrite
from dataflow.primitives.boundary import Feed, Fetch


def decompose(computation: Computation) -> Computation:
    has_any = any(node.primitive.decomposition for node in computation.nodes)
    return rewrite(computation, inline) if has_any else computation


@rule(op(HighLevelOp))
def inline(emit: Rewriter, node: Node) -> tuple[Node, ...]:
    """Each node keeps its own origin, so that errors and plans name the op that it came from."""
    assert node.primitive.decomposition is not None
    new: dict[Node, Node] = {}
    results: list[Node] = []
    for inner in node.primitive.decomposition.nodes:
        inputs = tuple(map(new.__getitem__, inner.inputs))
        if isinstance(inner.primitive, Feed):
            new[inner] = node.inputs[inner.primitive.index]
        elif isinstance(inner.primitive, Fetch):
            results += inputs
        else:
            placed = replace(inner, inputs=inputs, device=node.device, microbatch=node.microbatch)
            new[inner] = emit.add(placed)
    return tuple(results)
