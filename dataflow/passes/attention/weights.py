"""Finds a softmax, and reads what is made of it as weights with dropout."""

from __future__ import annotations

import heapq
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import NamedTuple

from dataflow import dtypes
from dataflow.core.shapes import Shape
from dataflow.dtypes import DType
from dataflow.ir.attention import UNIFORM_BITS, Dropout
from dataflow.ir.nodes import Node
from dataflow.passes.attention.formulas import (
    ONE,
    Formulas,
    Monomial,
    Polynomial,
    number_in,
    unspread,
)
from dataflow.passes.attention.operands import Emitter
from dataflow.primitives import elementwise as each
from dataflow.primitives.elementwise import Cast, Elementwise, Philox
from dataflow.primitives.movement import Broadcast, Reshape
from dataflow.primitives.reduction import Reduce
from dataflow.primitives.sources import Iota
from dataflow.support.symbolic.arithmetic import surely_equal

# A softmax and its gradient take some twenty nodes.
_MOST_FOLLOWED = 96


def logits_of(exp: Node, formulas: Formulas) -> tuple[Node, bool]:
    """What it takes the exponential of, before any shift by the rows' maxima, and whether that
    shift is finite in a row that is all -inf."""
    (shifted,) = exp.inputs
    if shifted.primitive is each.subtract:
        logits, shift = shifted.inputs[0], unspread(shifted.inputs[1])
        is_floored = shift.primitive is each.maximum and (
            number_in(shift.inputs[1]) == shift.type.dtype.min
        )
        largest = shift.inputs[0] if is_floored else shift
        if formulas.sums_rows(largest, each.maximum) and largest.inputs[0] is logits:
            return logits, is_floored
    return shifted, False


class Softmax:
    """The values that follow from an exponential, element by element or row by row."""

    def __init__(
        self,
        exp: Node,
        is_floored: bool,
        formulas: Formulas,
        readers: Mapping[Node, Sequence[Node]],
        position: Mapping[Node, int],
    ) -> None:
        self.exp, self._formulas, self.is_safe = exp, formulas, False
        self.nodes: list[Node] = []
        total = formulas.row_sum(formulas.of(exp))
        self.weights = formulas.of(exp) * (total.reciprocal() or ONE)
        pending, seen = [(position[exp], exp)], {exp}
        while pending and len(self.nodes) < _MOST_FOLLOWED:
            _, node = heapq.heappop(pending)
            self.nodes.append(node)
            self._note_guard(node, total if is_floored else None)
            for reader in readers[node]:
                if reader not in seen and self._stays_in_rows(reader):
                    seen.add(reader)
                    heapq.heappush(pending, (position[reader], reader))

    def _stays_in_rows(self, node: Node) -> bool:
        fits = self._formulas.is_full(node) or self._formulas.is_column(node)
        return fits and isinstance(node.primitive, Elementwise | Reshape | Broadcast | Reduce)

    def _note_guard(self, node: Node, total: Polynomial | None) -> None:
        """What only gives zeros to a row that is all -inf. Any other row's total is 1 or more."""
        formulas, primitive = self._formulas, node.primitive
        if primitive not in (each.maximum, each.less_equal, each.not_equal):
            return
        a, b = node.inputs[::-1] if primitive is each.less_equal else node.inputs
        guarded = formulas.operand(a, node)
        if primitive is each.not_equal:
            if a is b and guarded == self.weights:
                formulas.assume(node, Polynomial.number(0))
                self.is_safe = True
        elif guarded == total and 0 < (number_in(b) or 0) <= 1:
            formulas.assume(node, guarded if primitive is each.maximum else ONE)
            self.is_safe = True

    def as_weights(self, formula: Polynomial) -> Weights | None:
        ratio = formula * (self.weights.reciprocal() or ONE)
        if ratio == ONE:
            return Weights(formula)
        if len(ratio.terms) != 1:
            return None
        ((atoms, factor),) = ratio.terms
        scalars = frozenset(
            x for x in atoms if isinstance(x[0], Node) and surely_equal(x[0].type.size, 1)
        )
        match list(atoms - scalars):
            case [(Node() as kept, 1)] if self._formulas.is_full(kept) and (draw := _draw(kept)):
                return Weights(formula, draw, factor, scalars)
        return None


class _Draw(NamedTuple):
    positions: Node
    runs: Node
    key: Node
    share: Node


def _draw(kept: Node) -> _Draw | None:
    """What `RandomBits.uniform(float32) < share` is made from."""
    if kept.primitive is not each.less:
        return None
    x, share = kept.inputs
    if x.primitive is each.add and number_in(x.inputs[0]) == 0:
        x = x.inputs[1]
    made = (each.multiply, 2.0**-UNIFORM_BITS), (Cast(dtypes.float32), None)
    for primitive, number in (*made, (each.shift_right, 32 - UNIFORM_BITS)):
        if x.primitive != primitive or number_in(x.inputs[-1]) != number:
            return None
        x = x.inputs[0]
    if not isinstance(x.primitive, Philox):
        return None
    positions, runs, key = x.inputs
    draw = _Draw(positions, runs, key, share)
    iota = draw.positions.primitive
    counts = isinstance(iota, Iota) and iota.shape == kept.type.shape and iota.steps[-1] == 1
    return draw if counts and all(surely_equal(x.type.size, 1) for x in draw[1:]) else None


@dataclass(frozen=True)
class Weights:
    """The softmax itself or, with a `draw`, those of it that are kept, times a gain."""

    formula: Polynomial
    draw: _Draw | None = None
    factor: Fraction = Fraction(1)
    scalars: Monomial = frozenset()

    def dropout(
        self, emit: Emitter, like: Node, scores: Shape, wide: DType, position: Mapping[Node, int]
    ) -> tuple[Node, ...]:
        if not self.draw:
            return ()
        positions, *others = map(emit.new, self.draw)
        iota = positions.primitive
        assert isinstance(iota, Iota)
        starts = emit(positions, replace(iota, shape=(*iota.shape[:-1], 1)))
        gain = emit.number(like, float(self.factor), wide)
        powers = ((x, power) for x, power in self.scalars if isinstance(x, Node))
        for x, power in sorted(powers, key=lambda pair: position[pair[0]]):
            scalar = emit(like, Reshape(()), emit(like, Cast(wide), emit.new(x)))
            for _ in range(abs(power)):
                gain = emit(like, each.multiply if power > 0 else each.divide, gain, scalar)
        scalars = (emit(x, Reshape((1, 1, 1, 1)), x) for x in (*others, gain))
        return Dropout(emit(starts, Reshape((*scores[:3], 1)), starts), *scalars)
