"""Polynomials with integer coefficients, in a canonical form, and lower bounds on them."""

from __future__ import annotations

import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache, reduce
from typing import Any, TypeAlias


@dataclass(frozen=True, eq=False, slots=True, weakref_slot=True)
class Atom:
    """A factor: a symbol, which has no function and its number as its argument, or else a call.

    Equal atoms are one object.
    """

    function: Callable[..., Any] | None
    arguments: tuple[Any, ...]
    least: int | None  # a bound that holds at any size and is not negative, if one is known
    symbols: frozenset[int]
    text: str
    # For a division by an int, rounded down: the dividend's terms, and that int.
    ratio: tuple[Terms, int] | None = None

    def __repr__(self) -> str:
        return self.text


Monomial: TypeAlias = tuple[Atom, ...]
# The highest degree comes first, and no coefficient is zero.
Terms: TypeAlias = tuple[tuple[Monomial, Any], ...]

_TEXT = operator.attrgetter("text")


def collected(terms: Iterable[tuple[Monomial, Any]]) -> Terms:
    totals: dict[Monomial, Any] = {}
    for monomial, coefficient in terms:
        totals[monomial] = totals.get(monomial, 0) + coefficient
    kept = [term for term in totals.items() if term[1]]
    if len(kept) > 1:
        kept.sort(key=lambda term: (-len(term[0]), *map(_TEXT, term[0])))
    return tuple(kept)


def scaled(terms: Terms, factor: Any) -> Terms:
    return tuple([(monomial, n * factor) for monomial, n in terms]) if factor else ()


def product(a: Terms, b: Terms) -> Terms:
    return collected((tuple(sorted(x + y, key=_TEXT)), m * n) for x, m in a for y, n in b)


def constant_of(terms: Terms) -> Any:
    return terms[-1][1] if terms and not terms[-1][0] else 0


def without_constant(terms: Terms) -> Terms:
    return terms[:-1] if constant_of(terms) else terms


@lru_cache(4096)
def divided(dividend: Terms, divisor: Terms) -> tuple[Terms, Terms]:
    """The quotient and the remainder of long division. The remainder may have any sign and size."""
    (head, scale), quotient, remainder = divisor[0], [], []
    while dividend:
        monomial, coefficient = dividend[0]
        if coefficient % scale or Counter(head) - Counter(monomial):
            remainder.append(dividend[0])
            dividend = dividend[1:]
        else:
            quotient.append((_without(monomial, head), coefficient // scale))
            dividend = collected(dividend + scaled(product(divisor, (quotient[-1],)), -1))
    return collected(quotient), collected(remainder)


def content(terms: Terms) -> Terms:
    """The largest single term that divides them all and is positive at any size."""
    shared = reduce(operator.and_, (Counter(monomial) for monomial, _ in terms))
    atoms = sorted((atom for atom in shared.elements() if atom.least), key=_TEXT)
    return ((tuple(atoms), math.gcd(*(n for _, n in terms))),)


@lru_cache(4096)
def reduced(terms: Terms) -> Terms:
    """The simplest polynomial with the same sign."""
    return divided(terms, content(terms))[0] if terms else ()


@lru_cache(4096)
def lower_bound(terms: Terms) -> int | None:
    """A value that it is below at no size, if one can be shown."""
    bound = _bound(terms)
    return None if bound is None else math.ceil(bound)


@lru_cache(4096)
def is_periodic(terms: Terms) -> bool:
    """Whether it would be constant if no division rounded, as a remainder would."""
    while atom := _a_quotient(terms):
        terms = _unrounded(terms, atom, downward=False)
    return not without_constant(terms)


def _bound(terms: Terms) -> Any:
    if any(atom.least is None and not atom.ratio for monomial, _ in terms for atom in monomial):
        return None
    bounds = [_from_least_values(terms)]
    if (atom := _a_quotient(terms)) and all(
        other.least is not None for x, _ in terms if atom in x for other in _without(x, (atom,))
    ):
        bounds.append(_bound(_unrounded(terms, atom, downward=True)))
    return max((bound for bound in bounds if bound is not None), default=None)


def _from_least_values(terms: Terms) -> Any:
    """With each atom counted from its least value, terms that are all positive can only add."""
    shifted: list[tuple[Monomial, Any]] = []
    for monomial, coefficient in terms:
        if any(atom.least is None for atom in monomial):
            return None
        factors = [collected([((atom,), 1), ((), atom.least)]) for atom in monomial]
        shifted += reduce(product, factors, (((), coefficient),))
    total = collected(shifted)
    return constant_of(total) if all(n > 0 for _, n in without_constant(total)) else None


def _a_quotient(terms: Terms) -> Atom | None:
    """The outermost, so that those within it cancel before they are bounded."""
    atoms = (atom for monomial, _ in terms for atom in monomial if atom.ratio)
    return max(atoms, key=lambda atom: len(atom.text), default=None)


def _unrounded(terms: Terms, atom: Atom, downward: bool) -> Terms:
    """With a fraction for a quotient. `downward` takes the one that makes each term smaller."""
    assert atom.ratio
    dividend, divisor = atom.ratio
    found: list[tuple[Monomial, Any]] = []
    for monomial, n in terms:
        if atom in monomial:
            lost = (((), 1 - divisor),) if downward and n > 0 else ()
            rest = ((_without(monomial, (atom,)), Fraction(n) / divisor),)
            found += product(rest, dividend + lost)
        else:
            found.append((monomial, n))
    return collected(found)


def _without(monomial: Monomial, factors: Monomial) -> Monomial:
    rest = list(monomial)
    for atom in factors:
        rest.remove(atom)
    return tuple(rest)
