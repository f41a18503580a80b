"""Lets attention's kernels read their operands through views, which then need no copies.

That serves the thirds of one projection, heads that are stored first, keys that are repeated for
several heads, the filled part of a cache, and half-precision floats.
"""

from __future__ import annotations

import math
from dataclasses import replace

from dataflow.ir.attention import AttentionOp
from dataflow.ir.nodes import Computation, Node
from dataflow.ir.patterns import Rule, op
from dataflow.ir.rewriter import Rewriter, rewrite
from dataflow.ir.strides import Strides, views_of
from dataflow.support.symbolic.arithmetic import surely_equal
from dataflow.support.symbolic.size import estimate
from placement.fusion.producers import is_elementwise, is_given

# A part of what would otherwise be computed only for that part must be at least this share of it.
_SMALLEST_PART = 1 / 16


def with_views(placed: Computation) -> Computation:
    def is_able(node: Node) -> bool:
        return isinstance(node.primitive, AttentionOp) and not node.primitive.views

    if not any(map(is_able, placed.nodes)):
        return placed
    rule = Rule(op(AttentionOp, where=is_able), _viewing, switch="attention_views")
    return rewrite(placed, rule)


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
