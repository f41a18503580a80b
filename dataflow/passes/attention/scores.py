"""Reads the logits of a softmax as a product, and then steps: scales, biases and masks."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from dataflow import dtypes
from dataflow.core.shapes import Shape
from dataflow.ir.attention import Change, Step
from dataflow.ir.nodes import Node
from dataflow.passes.attention.formulas import (
    ONE,
    Formulas,
    Polynomial,
    is_float_cast,
    number_in,
    unspread,
)
from dataflow.passes.attention.operands import Emitter, Operand
from dataflow.primitives import elementwise as each
from dataflow.primitives.elementwise import Cast, Select
from dataflow.primitives.matmul import MatMul
from dataflow.primitives.movement import Reshape
from dataflow.support.symbolic.arithmetic import surely_equal

# Ops between the product and the softmax, and in one mask's condition.
_LONGEST_CHAIN, _DEEPEST_CONDITION = 14, 6

_Steps = tuple[tuple[Step, tuple[Operand, ...]], ...]


@dataclass(frozen=True)
class Scores:
    product: Node
    nodes: tuple[Node, ...] = ()  # those after it
    steps: _Steps = ()
    # The derivative of the last node by the product.
    slope: Polynomial = ONE
    # The nodes whose steps tell targets from heads, which their shapes must therefore do too.
    by_targets: tuple[Node, ...] = ()


def is_plain_product(node: Node) -> bool:
    return type(node.primitive) is MatMul and node.primitive.row_axes == MatMul.row_axes


def scores_in(logits: Node, formulas: Formulas, depth: int = 0) -> Scores | None:
    if not formulas.is_full(logits) or depth > _LONGEST_CHAIN:
        return None
    if is_plain_product(logits):
        return Scores(logits)
    for at, operand in enumerate(logits.inputs):
        if not operand.type.dtype.is_floating or not _may_change_scores(logits):
            continue
        before = scores_in(operand, formulas, depth + 1)
        if before and (change := _change(logits, at, formulas)):
            steps, slope = before.steps + change[0], before.slope * change[1]
            is_order = any(step.change is Change.ORDER for step, _ in change[0])
            scales_heads = logits.primitive in (each.multiply, each.divide) and not surely_equal(
                unspread(logits.inputs[1 - at]).type.size, 1
            )
            by_targets = before.by_targets + (logits,) * (is_order or scales_heads)
            return Scores(before.product, (*before.nodes, logits), steps, slope, by_targets)
    return None


def _may_change_scores(node: Node) -> bool:
    functions = each.add, each.subtract, each.multiply, each.divide, each.tanh
    is_other = isinstance(node.primitive, Reshape | Select) or is_float_cast(node)
    return is_other or node.primitive in functions


def _change(node: Node, at: int, formulas: Formulas) -> tuple[_Steps, Polynomial] | None:
    """What a node does to the scores in its operand `at`, and its derivative."""
    primitive, shape = node.primitive, node.type.shape
    if isinstance(primitive, Reshape | Cast):
        return (), ONE
    if primitive is each.tanh:
        return ((Step(Change.TANH), ()),), ONE - formulas.of(node) * formulas.of(node)
    if isinstance(primitive, Select):
        if (fill := number_in(node.inputs[3 - at])) is None or fill != fill:
            return None
        test, mask = formulas.operand(node.inputs[0], node), Step(Change.MASK, at == 1, fill)
        return tuple(_masks(node.inputs[0], mask, shape)), test if mask.keeps else ONE - test
    other = unspread(node.inputs[1 - at])
    if at and primitive in (each.subtract, each.divide):
        return None
    operand = partial(_fitted, other, shape, primitive)
    if primitive in (each.add, each.subtract):
        return ((Step(Change.BIAS), (operand,)),), ONE
    factor: Polynomial | None = formulas.operand(other, node)
    factor = factor.reciprocal() if factor and primitive is each.divide else factor
    is_for_head = not any(_varies_along(other))
    return (((Step(Change.SCALE), (operand,)),), factor) if factor and is_for_head else None


def _fitted(original: Node, shape: Shape, how: object, emit: Emitter, scores: Shape) -> Node:
    """What subtracts or divides is made into what adds or multiplies."""
    x = emit.new(original)
    if how is each.subtract:
        x = emit(x, each.negative, x)
    elif how is each.divide:
        wide = dtypes.float64 if x.type.dtype is dtypes.float64 else dtypes.float32
        x = emit(x, each.divide, emit.number(x, 1, wide), emit(x, Cast(wide), x))
    return emit.fitted(x, shape, scores)


def _varies_along(node: Node) -> tuple[bool, bool]:
    """The targets, and the sources."""
    targets, sources = (1, 1, *node.type.shape)[-2:]
    return not surely_equal(targets, 1), not surely_equal(sources, 1)


def _masks(
    test: Node, step: Step, shape: Shape, depth: int = 0
) -> Iterator[tuple[Step, tuple[Operand, ...]]]:
    """A condition on targets and sources is taken apart, so that it need not be stored."""
    test = unspread(test)
    primitive, inputs = test.primitive, test.inputs
    opposite = replace(step, keeps=not step.keeps)
    if number_in(test) == step.keeps:
        return
    if depth < _DEEPEST_CONDITION and all(_varies_along(test)):
        parts: list[tuple[Node, Step]] = []
        if primitive is each.logical_not:
            parts = [(inputs[0], opposite)]
        elif primitive is (each.logical_and if step.keeps else each.logical_or):
            parts = [(x, step) for x in inputs]
        elif inner := _same_test(test):
            parts = [(inner.test, step if inner.agrees else opposite)]
        elif orders := _orders(test, step.keeps, shape):
            yield from ((replace(step, change=Change.ORDER), order) for order in orders)
            return
        if parts:
            yield from (x for part in parts for x in _masks(*part, shape, depth + 1))
            return
    yield step, (partial(_fitted, test, shape, None),)


class _Test(NamedTuple):
    test: Node
    agrees: bool


def _same_test(node: Node) -> _Test | None:
    """The condition behind a triangle of ones, whose elements are then tested."""
    agrees = True
    while True:
        primitive, inputs = node.primitive, node.inputs
        if isinstance(primitive, Select):
            a, b = map(number_in, inputs[1:])
            is_clear = a is not None and b is not None and bool(a) != bool(b)
            return _Test(inputs[0], agrees == bool(a)) if is_clear else None
        if primitive in (each.equal, each.not_equal) and number_in(inputs[1]) == 0:
            agrees ^= primitive is each.equal
        elif not (primitive == Cast(dtypes.bool) or _adds_axes(node)):
            return None
        node = inputs[0]
        if node.type.dtype.is_bool:
            return _Test(node, agrees)


def _adds_axes(node: Node) -> bool:
    if not isinstance(node.primitive, Reshape):
        return False
    old, new = node.inputs[0].type.shape, node.type.shape
    return len(old) <= len(new) and all(map(surely_equal, reversed(old), reversed(new)))


def _orders(test: Node, keeps: bool, shape: Shape) -> list[tuple[Operand, Operand]]:
    """An equality, as of the documents that are packed into one row, is two orders."""
    is_equality = keeps and test.primitive is each.equal
    if not (is_equality or test.primitive in (each.less, each.less_equal)):
        return []
    if test.inputs[0].type.dtype.dtype.kind != "i":
        return []
    a, b = test.inputs
    if any(all(_varies_along(x)) for side in (a, b) for x, _ in _terms(side, False)):
        return []
    return [_order(test, *pair, shape) for pair in [(a, b), (b, a)][: 1 + is_equality]]


def _order(test: Node, low: Node, high: Node, shape: Shape) -> tuple[Operand, Operand]:
    """The two sides of a comparison of integers, with the sources' terms on the left."""
    terms = [*_terms(low, False), *_terms(high, True)]

    def side(is_left: bool, emit: Emitter, scores: Shape) -> Node:
        total = emit.number(test, int(is_left and test.primitive is each.less), dtypes.int64)
        for x, is_negative in terms:
            if _varies_along(x)[1] == is_left:
                term = emit(test, Cast(dtypes.int64), emit.new(x))
                total = emit(
                    test, each.subtract if is_negative == is_left else each.add, total, term
                )
        return emit.fitted(total, shape, scores)

    return partial(side, True), partial(side, False)


def _terms(node: Node, is_negative: bool) -> Iterator[tuple[Node, bool]]:
    pending = [(unspread(node), is_negative)]
    for node, is_negative in pending:
        is_sum = node.primitive in (each.add, each.subtract) and all(_varies_along(node))
        if is_sum and len(pending) < _DEEPEST_CONDITION:
            a, b = map(unspread, node.inputs)
            pending += (a, is_negative), (b, is_negative != (node.primitive is each.subtract))
        else:
            yield node, is_negative
