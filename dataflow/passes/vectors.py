"""Rewrites for a single row, which is all that a decoder works on for each new token."""

from __future__ import annotations

from dataflow.ir.nodes import Node
from dataflow.ir.patterns import op, rule
from dataflow.ir.rewriter import Rewriter
from dataflow.passes.algebra import keeps_order
from dataflow.primitives import elementwise
from dataflow.primitives.elementwise import Cast, Elementwise
from dataflow.primitives.matmul import MatMul
from dataflow.primitives.movement import Broadcast, Reshape, Slice, Transpose
from dataflow.primitives.reduction import Dot
from dataflow.support.symbolic.arithmetic import surely_equal


@rule(op(Transpose, "x", where=keeps_order), switch="vector_products")
def _transpose_of_ones(emit: Rewriter, node: Node, x: Node) -> Node:
    """Moving axes of length one moves no element, so it needs no kernel."""
    return Reshape(node.type.shape).lower(emit, x)


def _is_row_of_batch(node: Node) -> bool:
    product = node.primitive
    assert isinstance(product, MatMul)
    is_plain = product.row_axes == MatMul.row_axes and node.type.dtype.size >= 4
    return is_plain and node.type.rank > 2 and node.type.shape[-2] == 1


@rule(op(MatMul, "a", "b", where=_is_row_of_batch), switch="vector_products")
def _read_view_in_place(emit: Rewriter, node: Node, a: Node, b: Node) -> Node | None:
    """A product's operands are stored, but a sum of multiples reads through any view.

    One row uses each element once, so the copy would cost more than the product does. This is how
    attention reads the filled part of a cache, and keys that several heads share.
    """
    return as_sum_of_multiples(emit, node, a, b) if _is_part_or_repeat(emit, b) else None


def as_sum_of_multiples(emit: Rewriter, node: Node, a: Node, b: Node) -> Node:
    """A product that has one row or one column. The matrix is read in the order it is stored in."""
    product = node.primitive
    assert isinstance(product, MatMul)
    is_row = surely_equal(node.type.shape[-2], 1)
    vector, matrix, along_rows = (
        (a, b, product.transpose_b) if is_row else (b, a, not product.transpose_a)
    )
    if (
        isinstance(matrix.primitive, Reshape)
        and matrix.inputs[0].type.shape[-2:] == matrix.type.shape[-2:]
    ):
        (matrix,) = matrix.inputs
    *batch, rows, columns = matrix.type.shape
    vector = Reshape((*batch, 1, columns) if along_rows else (*batch, rows, 1)).lower(emit, vector)
    factors = (Cast(node.type.dtype).lower(emit, x) for x in (vector, matrix))
    summed = Dot(elementwise.add, (matrix.type.rank - (1 if along_rows else 2),))
    total = summed.lower(emit, emit(elementwise.multiply, *factors))
    return Reshape(node.type.shape).lower(emit, total)


def _is_part_or_repeat(emit: Rewriter, node: Node) -> bool:
    while emit.may_absorb(node):
        large = [x for x in node.inputs if x.type.size > 1]
        if len(large) != 1:
            break
        if isinstance(node.primitive, Slice | Broadcast):
            return True
        if not isinstance(node.primitive, Reshape | Transpose | Elementwise):
            break
        (node,) = large
    return False


RULES = _transpose_of_ones, _read_view_in_place
