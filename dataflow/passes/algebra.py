"""Folds arithmetic on single constants, and looks through views that a reader can do without."""

from __future__ import annotations

from dataclasses import replace

from dataflow.ir.evaluator import evaluate_primitive
from dataflow.ir.nodes import Node
from dataflow.ir.patterns import Rule, is_scalar, op, rule, scalar
from dataflow.ir.rewriter import Rewriter
from dataflow.primitives import elementwise
from dataflow.primitives.base import Primitive
from dataflow.primitives.elementwise import Elementwise
from dataflow.primitives.matmul import MatMul
from dataflow.primitives.movement import Broadcast, Reshape, Transpose
from dataflow.primitives.standalone import needs_opencl
from dataflow.support.symbolic.arithmetic import surely_equal


@rule(op(Primitive, where=lambda node: node.type.size == 1 and node.inputs))
def fold_constants(emit: Rewriter, node: Node) -> Node | None:
    primitive = node.primitive
    if primitive.effect or primitive.host_only or needs_opencl(primitive):
        return None
    if not all(is_scalar(x) and emit.may_absorb(x) for x in node.inputs):
        return None
    values = [x.primitive.evaluate() for x in node.inputs]
    return emit.constant(evaluate_primitive(primitive, node.type, values))


@rule(op(Reshape, op(Reshape, "x")))
def merge_reshapes(emit: Rewriter, node: Node, x: Node) -> Node:
    return node.primitive.lower(emit, x)


def keeps_order(transpose: Node) -> bool:
    """Whether it moves only axes of length one, and so no element."""
    assert isinstance(transpose.primitive, Transpose)
    shape = transpose.inputs[0].type.shape
    moved = [axis for axis in transpose.primitive.permutation if not surely_equal(shape[axis], 1)]
    return moved == sorted(moved)


def _as_one_reshape(emit: Rewriter, node: Node, x: Node) -> Node:
    """PyTorch's `einsum` moves such axes around its products."""
    return Reshape(node.type.shape).lower(emit, x)


@rule(op(Reshape, op(Broadcast, "x")))
def reshape_fill(emit: Rewriter, node: Node, x: Node) -> Node | None:
    if x.type.size != 1:
        return None
    return Broadcast(node.type.shape).lower(emit, Reshape(()).lower(emit, x))


@rule(op(Broadcast, op(Broadcast, "x")))
def merge_broadcasts(emit: Rewriter, node: Node, x: Node) -> Node:
    return emit(node.primitive, x)


@rule(op(Transpose, op(Transpose, "x", name="first")))
def merge_transposes(emit: Rewriter, node: Node, first: Node, x: Node) -> Node:
    assert isinstance(node.primitive, Transpose) and isinstance(first.primitive, Transpose)
    order = tuple(first.primitive.permutation[axis] for axis in node.primitive.permutation)
    return x if order == tuple(sorted(order)) else emit(Transpose(order), x)


@rule(op(MatMul, "a", "b"))
def fold_transposes(emit: Rewriter, node: Node, a: Node, b: Node) -> Node | None:
    product, rank = node.primitive, a.type.rank
    assert isinstance(product, MatMul)
    flip = Transpose((*range(rank - 2), rank - 1, rank - 2))
    if a.primitive == flip and emit.may_absorb(a):
        return emit(replace(product, transpose_a=not product.transpose_a), *a.inputs, b)
    if b.primitive == flip and emit.may_absorb(b):
        return emit(replace(product, transpose_b=not product.transpose_b), a, *b.inputs)
    return None


@rule(op(Elementwise, where=lambda node: node.primitive is not elementwise.copy))
def broadcast_last(emit: Rewriter, node: Node) -> Node | None:
    small = tuple(
        x.inputs[0] if isinstance(x.primitive, Broadcast) and emit.may_absorb(x) else x
        for x in node.inputs
    )
    if small == node.inputs:
        return None
    return Broadcast(node.type.shape).lower(emit, emit(node.primitive, *small))


def _operand_alone(emit: Rewriter, node: Node, x: Node) -> Node | None:
    return x if x.type == node.type else None


@rule(op(elementwise.power, "x", scalar(1, 2, name="exponent")))
def small_power(emit: Rewriter, node: Node, x: Node, exponent: Node) -> Node:
    power = emit(elementwise.multiply, x, x) if is_scalar(exponent, 2) else x
    return Broadcast(node.type.shape).lower(emit, power)


RULES = (
    fold_constants,
    merge_reshapes,
    Rule(op(Reshape, op(Transpose, "x", where=keeps_order)), _as_one_reshape),
    Rule(op(Transpose, op(Reshape, "x"), where=keeps_order), _as_one_reshape),
    reshape_fill,
    merge_broadcasts,
    merge_transposes,
    fold_transposes,
    broadcast_last,
    Rule(op(elementwise.multiply, scalar(1), "x"), _operand_alone),
    Rule(op(elementwise.multiply, "x", scalar(1)), _operand_alone),
    small_power,
)
