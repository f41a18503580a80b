"""What the values around a softmax are, as polynomials in a normal form.

Our autodiff, PyTorch's and a user's own formula each write the softmax's gradient with other ops in
another order. Multiplied out, they are equal. Reshapes and casts between floats count for nothing.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

from dataflow.core.shapes import Shape
from dataflow.ir.nodes import Node
from dataflow.ir.patterns import is_scalar
from dataflow.primitives import elementwise as each
from dataflow.primitives.elementwise import Cast, Select
from dataflow.primitives.movement import Broadcast, Reshape
from dataflow.primitives.reduction import Reduce
from dataflow.support.symbolic.arithmetic import surely_equal

# Atoms, each with its power.
Monomial = frozenset[tuple[Hashable, int]]

# Beyond these, a value is an atom of its own. Attention's gradient needs far less.
_MOST_TERMS, _DEEPEST = 16, 48


class RowSum(NamedTuple):
    of: Monomial


class Spread(NamedTuple):
    """A smaller tensor, broadcast to one of the shapes that the scores take."""

    node: Node
    shape: Shape


@dataclass(frozen=True)
class Polynomial:
    terms: frozenset[tuple[Monomial, Fraction]]

    @classmethod
    def summing(cls, terms: Iterable[tuple[Monomial, Fraction]]) -> Polynomial:
        totals: dict[Monomial, Fraction] = {}
        for monomial, factor in terms:
            totals[monomial] = totals.get(monomial, 0) + factor
        return cls(frozenset(term for term in totals.items() if term[1]))

    @classmethod
    def number(cls, value: float) -> Polynomial:
        return cls.summing([(frozenset(), Fraction(value))])

    @classmethod
    def atom(cls, atom: Hashable) -> Polynomial:
        return cls.summing([(frozenset([(atom, 1)]), Fraction(1))])

    def __add__(self, other: Polynomial) -> Polynomial:
        return self.summing([*self.terms, *other.terms])

    def __sub__(self, other: Polynomial) -> Polynomial:
        return self.summing([*self.terms, *((x, -factor) for x, factor in other.terms)])

    def __mul__(self, other: Polynomial) -> Polynomial:
        return self.summing((_times(x, y), a * b) for x, a in self.terms for y, b in other.terms)

    def reciprocal(self) -> Polynomial | None:
        if len(self.terms) != 1:
            return None
        ((monomial, factor),) = self.terms
        return self.summing([(frozenset((x, -power) for x, power in monomial), 1 / factor)])


ONE = Polynomial.number(1)


def _times(one: Monomial, other: Monomial) -> Monomial:
    powers = Counter(dict(one))
    powers.update(dict(other))
    return frozenset(pair for pair in powers.items() if pair[1])


def unspread(node: Node) -> Node:
    return node.inputs[0] if isinstance(node.primitive, Broadcast) else node


def number_in(node: Node) -> Any:
    """The value of a constant that has only one, and otherwise None."""
    return unspread(node).primitive.evaluate().item() if is_scalar(unspread(node)) else None


def is_float_cast(node: Node) -> bool:
    floats = all(x.type.dtype.is_floating for x in (node, *node.inputs))
    return isinstance(node.primitive, Cast) and floats


class Formulas:
    """For scores of some `shape`."""

    def __init__(self, shape: Shape) -> None:
        self._size, self._width = math.prod(shape), shape[-1]
        self._known: dict[Node, Polynomial] = {}

    def assume(self, node: Node, formula: Polynomial) -> None:
        self._known[node] = formula

    def is_full(self, node: Node) -> bool:
        """Whether it has an element for each score, in the same rows."""
        return self._has(node, self._width)

    def is_column(self, node: Node) -> bool:
        """Whether it has one element for each row."""
        return self._has(node, 1)

    def _has(self, node: Node, width: int) -> bool:
        type = node.type
        is_as_wide = type.rank > 0 and surely_equal(type.shape[-1], width)
        return is_as_wide and surely_equal(type.size * self._width, self._size * width)

    def sums_rows(self, node: Node, combine: each.Function = each.add) -> bool:
        is_last = node.primitive == Reduce(combine, (node.type.rank - 1,))
        return is_last and self.is_full(node.inputs[0])

    def row_sum(self, x: Polynomial) -> Polynomial:
        def summed(monomial: Monomial) -> Monomial:
            outside = frozenset(pair for pair in monomial if self._is_level(pair[0]))
            return _times(outside, frozenset([(RowSum(monomial - outside), 1)]))

        return Polynomial.summing((summed(monomial), factor) for monomial, factor in x.terms)

    def _is_level(self, atom: Hashable) -> bool:
        """Whether it is the same all along a row."""
        return isinstance(atom, RowSum) or (isinstance(atom, Node) and not self.is_full(atom))

    def operand(self, node: Node, reader: Node, depth: int = 0) -> Polynomial:
        node = unspread(node)
        if self._has_formula(node):
            return self.of(node, depth + 1)
        return Polynomial.atom(Spread(node, reader.type.shape))

    def _has_formula(self, node: Node) -> bool:
        """Whether it means the same, whichever of their shapes the scores have."""
        return surely_equal(node.type.size, 1) or self.is_full(node) or self.is_column(node)

    def of(self, node: Node, depth: int = 0) -> Polynomial:
        if node not in self._known:
            found = self._expanded(node, depth) if depth < _DEEPEST else None
            is_brief = found and len(found.terms) <= _MOST_TERMS
            self._known[node] = found if found and is_brief else Polynomial.atom(node)
        return self._known[node]

    def _expanded(self, node: Node, depth: int) -> Polynomial | None:
        primitive = node.primitive
        if (number := number_in(node)) is not None:
            return Polynomial.number(number) if math.isfinite(number) else None
        if surely_equal(node.type.size, 1) and not surely_equal(self._size, self._width):
            return None
        operands = (self.operand(x, node, depth) for x in node.inputs)
        if isinstance(primitive, Broadcast):
            return next(operands)
        if isinstance(primitive, Reshape):
            (operand,) = node.inputs
            return self.of(operand, depth + 1) if self._has_formula(operand) else None
        if isinstance(primitive, Cast):
            is_exact = node.inputs[0].type.dtype.is_bool and node.type.dtype.is_floating
            return next(operands) if is_exact or is_float_cast(node) else None
        if primitive is each.logical_not:
            return ONE - next(operands)
        if not node.type.dtype.is_floating:
            return None
        if isinstance(primitive, Select):
            test, a, b = operands
            return test * a + (ONE - test) * b
        if self.sums_rows(node):
            return self.row_sum(next(operands))
        if primitive is each.negative:
            return Polynomial.number(-1) * next(operands)
        if primitive is each.add:
            return next(operands) + next(operands)
        if primitive is each.subtract:
            return next(operands) - next(operands)
        if primitive is each.multiply:
            return next(operands) * next(operands)
        if primitive is each.divide:
            a, b = operands
            return a * inverse if (inverse := b.reciprocal()) else None
        return None
