"""Tells each matrix product, and each convolution's gradient, what its neighbours imply.

- A product reads an operand, or writes its result, through a transpose that leaves rows whole, as
  attention's split into heads does.
- It learns which operand comes from a ReLU, and so has many zeros.
- A convolution's gradient reads that of the max-pool after it, where it would read an `Unpool`.
"""

from __future__ import annotations

from dataclasses import replace

from dataflow import dtypes
from dataflow.ir.nodes import Node
from dataflow.ir.patterns import is_scalar, op, rule
from dataflow.ir.rewriter import Rewriter
from dataflow.primitives import elementwise as each
from dataflow.primitives.convolution import ConvFilterGrad, ConvInputGrad
from dataflow.primitives.matmul import MatMul, moved
from dataflow.primitives.movement import Reshape, Transpose
from dataflow.primitives.pooled import PooledFilterGrad, PooledInputGrad, can_share_a_kernel
from dataflow.primitives.pooling import Unpool

_LONGEST_SEARCH = 4


@rule(
    op(MatMul, where=lambda x: x.type.rank <= 2 and x.type.dtype.is_floating), switch="skip_zeros"
)
def _hint_zeros(emit: Rewriter, node: Node) -> Node | None:
    assert isinstance(node.primitive, MatMul)
    found = [number for number, operand in enumerate(node.inputs) if _has_many_zeros(operand)]
    return emit(replace(node.primitive, sparse=found[0]), *node.inputs) if found else None


def _has_many_zeros(node: Node, steps: int = _LONGEST_SEARCH) -> bool:
    """Dropout alone may keep nearly everything, so only a ReLU, or its gradient, counts."""
    primitive, inputs = node.primitive, node.inputs
    if primitive is each.relu:
        return True
    keeping_zeros: tuple[Node, ...] = ()
    if primitive is each.maximum:
        return any(is_scalar(x, 0) for x in inputs)
    if isinstance(primitive, each.Select):
        mask, chosen, other = inputs
        if is_scalar(other, 0) and mask.primitive is each.less and is_scalar(mask.inputs[0], 0):
            return True
        keeping_zeros = (chosen,) if is_scalar(other, 0) else ()
    elif primitive is each.multiply:
        keeping_zeros = inputs
    elif primitive is each.divide or isinstance(primitive, Reshape | Transpose | each.Cast):
        keeping_zeros = inputs[:1]
    return steps > 0 and any(_has_many_zeros(x, steps - 1) for x in keeping_zeros)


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


@rule(op((ConvInputGrad, ConvFilterGrad), "first", "second"), switch="pooled_convolutions")
def _read_winners(emit: Rewriter, node: Node, first: Node, second: Node) -> Node | None:
    gradient = node.primitive
    pooled: ConvInputGrad | ConvFilterGrad
    if isinstance(gradient, ConvInputGrad):
        unpool, images, filters = first, node.type, second.type
        pooled = PooledInputGrad(gradient.window, gradient.image)
    else:
        assert isinstance(gradient, ConvFilterGrad)
        unpool, images, filters = second, first.type, node.type
        pooled = PooledFilterGrad(gradient.window, gradient.taps)
    if (
        not isinstance(unpool.primitive, Unpool)
        or [x.type.dtype for x in unpool.inputs[1:]] != [dtypes.uint8]
        or not emit.may_absorb(unpool)
    ):
        return None
    if not can_share_a_kernel(unpool.primitive, gradient.window, images, filters.shape):
        return None
    small, winners = unpool.inputs
    operands = (small, second) if isinstance(pooled, ConvInputGrad) else (first, small)
    return emit(pooled, *operands, winners)


RULES = _hint_zeros, _read_in_place, _write_in_place, _read_winners
