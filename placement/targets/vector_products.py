"""A GPU's matrix-vector products, as reductions: a tile would leave all but one row of it idle."""

from __future__ import annotations

from dataflow.ir.nodes import Node
from dataflow.ir.patterns import op, rule
from dataflow.ir.rewriter import Rewriter
from dataflow.passes.vectors import as_sum_of_multiples
from dataflow.primitives.matmul import MatMul
from dataflow.support.symbolic.arithmetic import surely_equal


def _has_vector(node: Node) -> bool:
    assert isinstance(node.primitive, MatMul)
    is_plain = node.primitive.row_axes == MatMul.row_axes
    return is_plain and any(surely_equal(size, 1) for size in node.type.shape[-2:])


@rule(op(MatMul, "a", "b", where=_has_vector), switch="vector_products")
def as_reduction(emit: Rewriter, node: Node, a: Node, b: Node) -> Node:
    return as_sum_of_multiples(emit, node, a, b)
