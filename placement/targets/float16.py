"""Float16 is a storage type on every target: no kernel accumulates in it.

A sum, a product or the like reads its operands cast to float32, and its result is rounded once. So
only elementwise work, views and copies ever see float16. This precedes sharding, so that the
partial sums of devices and of micro-batches are added in float32 too.
"""

from __future__ import annotations

from dataflow import dtypes
from dataflow.ir.nodes import Computation, Node
from dataflow.ir.patterns import op, rule
from dataflow.ir.rewriter import Rewriter, rewrite
from dataflow.passes.scatters import separate_scatter
from dataflow.primitives.base import Primitive
from dataflow.primitives.elementwise import Cast, Elementwise
from dataflow.primitives.standalone import needs_opencl
from dataflow.support import switches


def widen(computation: Computation) -> Computation:
    halves = any(map(_is_float16, computation.nodes))
    if not (halves and any(map(_accumulates_float16, computation.nodes))):
        return computation
    if not switches.enabled("simplify"):
        return rewrite(computation, _in_float32)
    # Readers of one value share its cast. Merging also joins scatters that were kept apart.
    return rewrite(rewrite(computation, _in_float32, exhaustive=True), separate_scatter)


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
