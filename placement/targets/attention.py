"""Lets attention's kernels read their operands through views, which then need no copies.

That serves the thirds of one projection, heads that are stored first, keys that are repeated for
several heads, the filled part of a cache, and half-precision floats.

On a GPU, the casts to bfloat16 on either side of attention then need no launches of their own.
"""

from __future__ import annotations

import math
from collections.abc import Container, Sequence
from dataclasses import replace

from dataflow import dtypes
from dataflow.ir.attention import AttentionOp, FlashAttention
from dataflow.ir.nodes import Computation, Node
from dataflow.ir.patterns import Rule, op
from dataflow.ir.rewriter import Rewriter, rewrite
from dataflow.ir.strides import Strides, views_of
from dataflow.primitives.elementwise import Cast
from dataflow.primitives.movement import Reshape, Slice, Transpose
from dataflow.support import switches
from dataflow.support.symbolic.arithmetic import surely_equal
from dataflow.support.symbolic.size import estimate
from placement.fusion.producers import is_elementwise, is_given

# A part of what would otherwise be computed only for that part must be at least this share of it.
_SMALLEST_PART = 1 / 16
_TO_HALF = Cast(dtypes.bfloat16)
_VIEWS = Reshape, Slice, Transpose


def with_views(placed: Computation) -> Computation:
    def is_able(node: Node) -> bool:
        return isinstance(node.primitive, AttentionOp) and not node.primitive.views

    if not any(map(is_able, placed.nodes)):
        return placed
    rule = Rule(op(AttentionOp, where=is_able), _viewing, switch="attention_views")
    return rewrite(placed, rule)


def with_casts_absorbed(placed: Computation, gpus: Container[int | None]) -> Computation:
    """Before `with_views`. Its operands are cast where they are made, and its output by itself."""

    def is_able(node: Node) -> bool:
        is_half = bool(node.inputs) and node.inputs[0].type.dtype is dtypes.bfloat16
        return is_half and type(node.primitive) is FlashAttention and node.device in gpus

    calls = list(filter(is_able, placed.nodes))
    if not calls or not switches.enabled("attention_views"):
        return placed
    narrowed, cast = _only_cast(placed, calls), dict[Node, Node]()

    def early(emit: Rewriter, original: Node) -> Node:
        if original not in cast:
            is_view = isinstance(original.primitive, _VIEWS) and original.inputs[0] in narrowed
            operand = early(emit, original.inputs[0]) if is_view else emit.new[original]
            cast[original] = emit(original.primitive if is_view else _TO_HALF, operand)
        return cast[original]

    def absorbed(emit: Rewriter, node: Node) -> Node | None:
        (source,), (original,) = node.inputs, emit.original.inputs
        if node.primitive != _TO_HALF or not emit.may_absorb(source):
            return None
        made = source.primitive
        if isinstance(made, FlashAttention) and made.rounds and made.result == 0:
            return emit.like(source)(replace(made, result=3), *source.inputs)
        return early(emit, original) if original in narrowed else None

    def rounding(emit: Rewriter, node: Node) -> Node:
        assert isinstance(node.primitive, FlashAttention)
        return emit(replace(node.primitive, rounds=True), *node.inputs)

    return rewrite(
        placed, Rule(op(FlashAttention, where=is_able), rounding), Rule(op(Cast), absorbed)
    )


def _only_cast(placed: Computation, calls: Sequence[Node]) -> set[Node]:
    """The computed values, and the views of them, that only attention reads, through a cast."""
    casts = {
        base
        for call in calls
        for operand in call.inputs[:3]
        for base, _ in views_of(operand)
        if base.primitive == _TO_HALF
    }
    found, consumers = set[Node](), placed.consumers()
    for node in reversed(placed.nodes):
        readers = consumers[node]
        if readers and not is_given(node) and not node.origin.is_constrained:
            serves = (
                x in casts or (x in found and isinstance(x.primitive, _VIEWS)) for x in readers
            )
            if all(serves) and all(_is_beside(x, node) for x in readers):
                found.add(node)
    return found


def _is_beside(reader: Node, node: Node) -> bool:
    """A small slice of what is never stored whole would cost more, were all of that cast."""
    is_large = estimate(reader.type.size) >= _SMALLEST_PART * estimate(node.type.size)
    return is_large and (reader.device, reader.microbatch) == (node.device, node.microbatch)


def _viewing(emit: Rewriter, node: Node) -> Node:
    attention = node.primitive
    assert isinstance(attention, AttentionOp)

    def may_pass(view: Node) -> bool:
        return emit.may_absorb(view) and view.inputs[0].device == node.device

    bases, views = zip(
        *(
            next(x for x in views_of(operand, may_pass) if _suits(*x, at < attention.row_operands))
            for at, operand in enumerate(node.inputs)
        ),
        strict=True,
    )
    return emit(replace(attention, views=views), *bases)


def _suits(base: Node, strides: Strides, has_rows: bool) -> bool:
    """A kernel loads vectors along the last axis, and finds the others' elements by any strides."""
    last = strides.axes[-1]
    steps = (1,) if has_rows else (0, 1)
    if last[1:] or (last and not any(surely_equal(last[0].stride, x) for x in steps)):
        return False
    is_stored = is_given(base) or not is_elementwise(base)
    return is_stored or estimate(math.prod(strides.shape)) >= _SMALLEST_PART * estimate(
        base.type.size
    )
