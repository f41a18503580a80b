"""A matrix product reads an operand, or writes its result, through a transpose that leaves rows
whole, as attention's split into heads does."""

from __future__ import annotations

from dataclasses import replace

from dataflow.ir.nodes import Node
from dataflow.ir.patterns import op, rule
from dataflow.ir.rewriter import Rewriter
from dataflow.primitives.matmul import MatMul, moved
from dataflow.primitives.movement import Reshape, Transpose


def _is_plain(node: Node) -> bool:
    return isinstance(node.primitive, MatMul) and node.primitive.row_axes == MatMul.row_axes


@rule(
    op(MatMul, where=lambda node: node.type.rank == 3 and _is_plain(node)), switch="product_views"
)
def unmerge_batch(emit: Rewriter, node: Node) -> Node | None:
    """PyTorch merges a product's leading axes into one, which would hide the transposes behind."""
    for operand in node.inputs:
        if isinstance(operand.primitive, Reshape) and emit.may_absorb(operand):
            apart = operand.inputs[0].type.shape
            if len(apart) > 3 and apart[-2:] == operand.type.shape[1:]:
                a, b = (Reshape(apart[:-2] + x.type.shape[1:]).lower(emit, x) for x in node.inputs)
                return emit(Reshape(node.type.shape), emit(node.primitive, a, b))
    return None


@rule(op(MatMul, where=lambda node: node.type.rank > 2), switch="product_views")
def _read_in_place(emit: Rewriter, node: Node) -> Node | None:
    product, inputs = node.primitive, list(node.inputs)
    assert isinstance(product, MatMul)
    axes, flips = list(product.row_axes), [product.transpose_a, product.transpose_b]
    for number, operand in enumerate(inputs):
        if (
            axes[number] == -2
            and isinstance(operand.primitive, Transpose)
            and emit.may_absorb(operand)
        ):
            order = operand.primitive.permutation
            for flip, wanted in ((False, order), (True, moved(order, -1, -2))):
                axis = wanted[-2] - len(order)
                if axis < -1 and wanted == moved(range(len(order)), axis, -2):
                    axes[number], inputs[number] = axis, operand.inputs[0]
                    flips[number] ^= flip
    arranged = MatMul(flips[0], flips[1], (axes[0], axes[1], axes[2]))
    return None if tuple(inputs) == node.inputs else emit(arranged, *inputs)


@rule(op(Transpose, "x", where=lambda node: node.type.rank > 2), switch="product_views")
def _write_in_place(emit: Rewriter, node: Node, x: Node) -> Node | None:
    """The product that gives what its only reader does, if that is a suitable transpose."""
    product, transpose = x.primitive, node.primitive
    assert isinstance(transpose, Transpose)
    if not isinstance(product, MatMul) or product.row_axes[2] != -2:
        return None
    if len(emit.readers(emit.original.inputs[0])) > 1:
        return None
    order, (a, b), (a_axis, b_axis, _) = transpose.permutation, x.inputs, product.row_axes
    rank = len(order)
    axis = order.index(rank - 2) - rank
    if axis < -1 and order == moved(range(rank), -2, axis):
        product = replace(product, row_axes=(a_axis, b_axis, axis))
        return emit.like(x)(product, a, b)
    # The transpose of a product is the product of the transposes, in the other order.
    axis = order.index(rank - 1) - rank
    if axis < -1 and order == moved(moved(range(rank), -1, -2), -2, axis):
        product = MatMul(not product.transpose_b, not product.transpose_a, (b_axis, a_axis, axis))
        return emit.like(x)(product, b, a)
    return None


RULES = _read_in_place, _write_in_place
