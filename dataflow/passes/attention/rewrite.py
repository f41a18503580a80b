"""Puts fused attention in the place of a softmax between two products, and of its gradient.

    S = steps(Q K')    P = softmax(S)    W = dropout(P)    O = W V
    G = dO V'          dS = W G - P rowsum(W G)            dV = W' dO
    R = dS steps'      dQ = R K                            dK = R' Q

It starts at each exponential, and tells what a value is from its formula, so it needs no marks from
a library or from autodiff. Each node that it replaces keeps its value. It replaces them only if the
weights are then needed nowhere: not where they are also returned, nor for a second derivative.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import NamedTuple

from dataflow.core.shapes import Shape
from dataflow.ir.attention import (
    DEEPEST,
    HEADS_FIRST,
    AttentionOp,
    FlashAttention,
    FlashAttentionGrad,
    working_type,
)
from dataflow.ir.nodes import Computation, Node
from dataflow.ir.patterns import op, rule
from dataflow.ir.rewriter import Rewriter, rewrite
from dataflow.passes import algebra
from dataflow.passes.attention.formulas import ONE, Formulas, Polynomial
from dataflow.passes.attention.operands import Emitter, Matrices, flip
from dataflow.passes.attention.scores import Scores, is_plain_product, scores_in
from dataflow.passes.attention.weights import Softmax, Weights, logits_of
from dataflow.primitives import elementwise as each
from dataflow.primitives.base import Primitive
from dataflow.primitives.elementwise import Cast
from dataflow.primitives.matmul import MatMul
from dataflow.primitives.movement import Reshape, Transpose
from dataflow.support import switches
from dataflow.support.symbolic.arithmetic import divides, surely_equal
from dataflow.support.symbolic.size import varies

_OF_QUERY, _OF_KEY, _OF_VALUE, _OF_SCORES = range(4)


def fuse_attention(computation: Computation) -> Computation:
    if not switches.enabled("attention") or not (found := _replacements(computation)):
        return computation
    emitter = cache(Emitter)

    @rule(op(Primitive))
    def put_in_place(emit: Rewriter, _: Node) -> Node | None:
        return found[emit.original](emitter(emit)) if emit.original in found else None

    fused = rewrite(computation, put_in_place)
    return rewrite(fused, algebra.merge_reshapes, algebra.merge_transposes)


def _replacements(computation: Computation) -> dict[Node, Callable[[Emitter], Node]]:
    found: dict[Node, Callable[[Emitter], Node]] = {}
    readers = cache(computation.consumers)
    position = cache(lambda: {node: at for at, node in enumerate(computation.nodes)})
    for exp in (x for x in computation.nodes if x.primitive is each.exp and x.type.rank > 1):
        formulas = Formulas(exp.type.shape)
        logits, is_floored = logits_of(exp, formulas)
        if (scores := scores_in(logits, formulas)) and (sizes := _sizes(exp, scores)):
            softmax = Softmax(exp, is_floored, formulas, readers(), position())
            site = _Site(scores, softmax, formulas, sizes, readers(), position())
            if site.is_worthwhile():
                found |= {node: partial(site.replacement, node) for node in site.uses}
    return found


class _Sizes(NamedTuple):
    scores: Shape
    groups: int


def _sizes(exp: Node, scores: Scores) -> _Sizes | None:
    """Heads that share their keys may have made one tall product."""
    *leading, targets, sources = exp.type.shape
    *batch, rows, _ = scores.product.type.shape
    if not divides(targets, rows) or not all(
        surely_equal(x.type.shape[-2], targets) for x in scores.by_targets
    ):
        return None
    share = rows // targets
    if len(batch) > len(leading) and surely_equal(share, 1):
        leading = batch
    first, heads = math.prod(leading[:1]), math.prod(leading[1:])
    shape = first, heads, targets, sources
    return _Sizes(shape, heads // share) if divides(share, heads) else None


def _factors(product: Node) -> tuple[Matrices, Matrices]:
    """Those of a product that has a score for each pair of their rows."""
    primitive, (a, b) = product.primitive, product.inputs
    assert isinstance(primitive, MatMul)
    return Matrices(a, primitive.transpose_a), Matrices(b, not primitive.transpose_b)


@dataclass(frozen=True)
class _Call:
    weights: Weights
    value: Hashable
    grad: Hashable = None  # None for the forward op


class _Use(NamedTuple):
    call: _Call
    result: int
    flipped: bool = False


class _Product(NamedTuple):
    """A product that reads the softmax or what follows from it."""

    node: Node
    formula: Polynomial
    sums_sources: bool
    other: Hashable
    flipped: bool


@dataclass
class _Site:
    """One softmax, and the nodes that fused ops could give."""

    scores: Scores
    softmax: Softmax
    formulas: Formulas
    sizes: _Sizes
    readers: Mapping[Node, Sequence[Node]]
    position: Mapping[Node, int]
    uses: dict[Node, _Use] = field(default_factory=dict)
    # The earliest way in which each of the products' operands was written.
    _matrices: dict[Hashable, Matrices] = field(default_factory=dict)
    # The node whose origin each call takes.
    _likes: dict[_Call, Node] = field(default_factory=dict)

    def __post_init__(self) -> None:
        query, key = map(self._noted, _factors(self.scores.product))
        full = [x for x in self.softmax.nodes if self.formulas.is_full(x)]
        of_products: dict[Polynomial, _Call] = {}
        for node in full:
            if call := self._gradient_in(node):
                self.uses[node] = _Use(call, _OF_SCORES)
                of_products[self.formulas.of(node) * self.scores.slope] = call
        products = [y for x in full for reader in self.readers[x] if (y := self._read(x, reader))]
        for product in sorted(products, key=lambda x: not x.sums_sources):
            weights = self.softmax.as_weights(product.formula)
            call, result = of_products.get(product.formula), 0
            if weights and product.sums_sources:
                call = _Call(weights, product.other)
            elif weights:
                call, result = self._gradient_for(weights, product.other), _OF_VALUE
            elif product.other == (key if product.sums_sources else query):
                result = _OF_QUERY if product.sums_sources else _OF_KEY
            else:
                continue
            if call:
                self._likes.setdefault(call, product.node)
                self.uses[product.node] = _Use(call, result, product.flipped)

    def _noted(self, matrices: Matrices) -> Hashable:
        identity = matrices.identity
        known = self._matrices.get(identity, matrices)
        self._matrices[identity] = min(known, matrices, key=lambda x: self.position[x.node])
        return identity

    def _is_like_product(self, node: Node) -> bool:
        rows = (x.type.shape[-2] if x.type.rank > 1 else 0 for x in (node, self.scores.product))
        return self.formulas.is_full(node) and surely_equal(*rows)

    def _read(self, x: Node, reader: Node) -> _Product | None:
        if not (is_plain_product(reader) and self._is_like_product(x)):
            return None
        at, factors = reader.inputs.index(x), _factors(reader)
        other = factors[1 - at]
        identity = self._noted(other._replace(flipped=not other.flipped))
        return _Product(reader, self.formulas.of(x), not factors[at].flipped, identity, at == 1)

    def _gradient_in(self, node: Node) -> _Call | None:
        """If it is the first node to hold the scores' gradient for some G."""
        formula = self.formulas.of(node)
        for term in formula.terms if len(formula.terms) == 2 else ():
            for atom, _ in term[0]:
                if not isinstance(atom, Node) or atom in self._likes.values():
                    continue
                if not (is_plain_product(atom) and self._is_like_product(atom)):
                    continue
                weighted = Polynomial(frozenset([term]))
                mean = self.softmax.weights * self.formulas.row_sum(weighted)
                rest = weighted * (Polynomial.atom(atom).reciprocal() or ONE)
                if formula == weighted - mean and (weights := self.softmax.as_weights(rest)):
                    grad, value = map(self._noted, _factors(atom))
                    self._likes.setdefault(call := _Call(weights, value, grad), atom)
                    return call
        return None

    def _gradient_for(self, weights: Weights, grad: Hashable) -> _Call | None:
        """One that can give the value's gradient, which does not depend on the value."""
        width = self._matrices[grad].width
        fitting = [
            call
            for call in self._likes
            if call.weights == weights and surely_equal(self._matrices[call.value].width, width)
        ]
        call = max(fitting, key=lambda x: x.grad == grad, default=None)
        return call and replace(call, grad=grad)

    def is_worthwhile(self) -> bool:
        """And possible: operands come in time, and no op has a device or a precision of its own."""
        needed, followed = {self.softmax.exp}, set(self.softmax.nodes)
        for node in self.softmax.nodes:
            if node in needed:
                needed.update(x for x in self.readers[node] if x not in self.uses)
        if not needed <= followed:
            return False
        widths = [_factors(self.scores.product)[0].width]
        for node, (call, *_) in self.uses.items():
            given = [self._matrices[x] for x in (call.value, call.grad) if x is not None]
            widths += (x.width for x in given)
            if any(self.position[x.node] > self.position[node] for x in given):
                return False
        absorbed = self.scores.product, *self.scores.nodes, *needed, *self.uses
        asked = {(x.origin.is_backward, x.origin.constraints) for x in absorbed}
        precisions = {x.origin.precision for x in absorbed if x.primitive.multiplicands}
        is_together = len(asked) == len(dict(asked)) and len(precisions) == 1
        return is_together and not any(varies(x) or x > DEEPEST for x in widths)

    def replacement(self, node: Node, emit: Emitter) -> Node:
        call, result, flipped = self.uses[node]
        x, shape = self._result(call, result, emit), node.type.shape
        if call.grad is None or result != _OF_SCORES:
            x = emit(node, Transpose(HEADS_FIRST), x)
        x = emit(node, Reshape((*shape[:-2], shape[-1], shape[-2]) if flipped else shape), x)
        x = emit(node, flip(len(shape)), x) if flipped else x
        return emit(node, Cast(node.type.dtype), x)

    def _result(self, call: _Call, result: int, emit: Emitter) -> Node:
        forward = replace(call, grad=None)
        like, (scores, groups) = self._likes.get(forward, self.softmax.exp), self.sizes
        by_targets, by_sources = scores[:3], (scores[0], groups, scores[3])
        query, key = _factors(self.scores.product)
        operands = [query.by_heads(emit, like, by_targets)]
        operands += (x.by_heads(emit, like, by_sources) for x in (key, self._matrices[call.value]))
        kind: type[AttentionOp] = FlashAttention
        if call.grad is not None:
            kind = FlashAttentionGrad
            operands.append(self._matrices[call.grad].by_heads(emit, self._likes[call], by_targets))
            operands += (self._result(forward, number, emit) for number in range(3))
        operands += (make(emit, scores) for _, makers in self.scores.steps for make in makers)
        wide = working_type(operands[0].type)
        operands += call.weights.dropout(emit, like, scores, wide, self.position)
        steps = tuple(step for step, _ in self.scores.steps)
        fused = kind(steps, call.weights.draw is not None, self.softmax.is_safe, result=result)
        return emit(self._likes.get(call, like), fused, *operands)
