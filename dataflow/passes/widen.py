"""Keeps float16 out of the primitives that have loops of their own.

A sum, a product or the like reads its operands cast to float32, and its result is rounded once. So
only elementwise work, views and copies ever see float16.
"""

from __future__ import annotations

from dataflow import dtypes
from dataflow.ir.builder import Builder
from dataflow.ir.nodes import Computation, Node
from dataflow.primitives.elementwise import Cast, Elementwise
from dataflow.primitives.standalone import needs_opencl


def widen(computation: Computation) -> Computation:
    nodes = computation.nodes
    if not any(map(_is_float16, nodes)) or not any(map(_accumulates_float16, nodes)):
        return computation
    emit = Builder()
    new: dict[Node, Node] = {}
    for node in nodes:
        emit.origin, inputs = node.origin, [new[operand] for operand in node.inputs]
        if _accumulates_float16(node):
            wide = (emit(Cast(dtypes.float32), x) if _is_float16(x) else x for x in inputs)
            new[node] = Cast(node.type.dtype).lower(emit, emit(node.primitive, *wide))
        else:
            new[node] = Node(node.primitive, tuple(inputs), node.type, node.origin)
            emit.nodes.append(new[node])
    return computation.with_nodes(emit.nodes)


def _is_float16(node: Node) -> bool:
    return node.type.dtype is dtypes.float16


def _accumulates_float16(node: Node) -> bool:
    primitive = node.primitive
    if not any(map(_is_float16, node.inputs)) or isinstance(primitive, Elementwise):
        return False
    if primitive.moves_only or primitive.host_only or primitive.effect or needs_opencl(primitive):
        return False
    return primitive.flops(node.type, *node.operand_types) > 0
