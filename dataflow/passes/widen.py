"""Keeps float16 out of the primitives that have loops of their own.

A sum, a product or the like reads its operands cast to float32, and its result is rounded once. So
only elementwise work, views and copies ever see float16.
"""

from __future__ import annotations

from dataflow import dtypes
from dataflow.ir.nodes import Computation, Node
from dataflow.ir.patterns import op, rule
from dataflow.ir.rewriter import Rewriter, rewrite
from dataflow.primitives.base import Primitive
from dataflow.primitives.elementwise import Cast, Elementwise
from dataflow.primitives.standalone import needs_opencl


def widen(computation: Computation) -> Computation:
    return (
        rewrite(computation, _in_float32)
        if any(map(_is_float16, computation.nodes))
        else computation
    )


def _is_float16(node: Node) -> bool:
    return node.type.dtype is dtypes.float16


def _accumulates_float16(node: Node) -> bool:
    primitive = node.primitive
    if not any(map(_is_float16, node.inputs)) or isinstance(primitive, Elementwise):
        return False
    if primitive.moves_only or primitive.host_only or primitive.effect or needs_opencl(primitive):
        return False
    return primitive.flops(node.type, *node.operand_types) > 0


@rule(op(Primitive, where=_accumulates_float16))
def _in_float32(emit: Rewriter, node: Node) -> Node:
    wide = (emit(Cast(dtypes.float32), x) if _is_float16(x) else x for x in node.inputs)
    return Cast(node.type.dtype).lower(emit, emit(node.primitive, *wide))
