"""Puts a fused op's decomposition in its place, on a device that has no kernel for it."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from dataflow.ir.fused import Fused
from dataflow.ir.nodes import Computation, Node
from dataflow.ir.patterns import op, rule
from dataflow.ir.rewriter import Rewriter, rewrite
from dataflow.support import switches
from placement.topology import Topology


def if_switched_off(computation: Computation) -> Computation:
    if switches.enabled("fused_ops"):
        return computation
    return decomposed(computation, lambda node, fused: True)


def where_no_kernel(placed: Computation, topology: Topology) -> Computation:
    def lacks_kernel(node: Node, fused: Fused) -> bool:
        schedule = topology.devices[node.device or 0].schedule
        return not fused.has_kernel(schedule, *node.operand_types)

    return decomposed(placed, lacks_kernel)


def decomposed(computation: Computation, where: Callable[[Node, Fused], bool]) -> Computation:
    calls: dict[tuple[object, ...], Sequence[Node]] = {}

    def is_chosen(node: Node) -> bool:
        return isinstance(node.primitive, Fused) and where(node, node.primitive)

    @rule(op(Fused, where=is_chosen))
    def inline(emit: Rewriter, node: Node) -> Node:
        fused = node.primitive
        assert isinstance(fused, Fused)
        key = fused.call, node.inputs, node.origin, node.device, node.microbatch
        if key not in calls:
            calls[key] = fused.decompose(emit, *node.inputs)
        return calls[key][fused.result]

    return rewrite(computation, inline) if any(map(is_chosen, computation.nodes)) else computation
