"""A size that differs from run to run: a polynomial in the symbols s0, s1 and so on.

It goes through code that was written for ints, within an `Example`, which gives each symbol a
value. A symbol is never below 2, since 0 and 1 mean empty and broadcast.

    + - * // %         give another size, or an int where the symbols cancel
    < <= > >=          answer as in the example, and record a guard unless all sizes would agree
    == and hashing     take two sizes as equal only if they are one polynomial
    int(), str()...    raise SpecialisationError, so no example's value gets into shared work

What is right for sizes that differ stays right where they happen to meet, so `==` needs no guard.
That fails for 0, for 1 and for remainders. There it records one, or raises CoincidenceError if the
two are equal in the example.
"""

from __future__ import annotations

import math
import numbers
import operator
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn, TypeVar
from weakref import WeakValueDictionary

from dataflow.support.symbolic import polynomials, structures
from dataflow.support.symbolic.example import (
    CoincidenceError,
    Condition,
    Example,
    SpecialisationError,
    current_example,
)
from dataflow.support.symbolic.polynomials import Atom, Terms, lower_bound, reduced, scaled

T = TypeVar("T")

LEAST_SYMBOL = 2

_RELATIONS = {">=": operator.ge, "==": operator.eq, "!=": operator.ne}
_ATOMS = WeakValueDictionary[Any, Atom]()
_ATOMS_LOCK = threading.RLock()


def _operator(
    on_terms: Callable[[Terms, Terms], Any], plain: Callable[[Any, Any], Any]
) -> tuple[Any, Any]:
    """A method and its reflection. With a fraction or a float, the result can only be a cost."""

    def apply(a: Any, b: Any) -> Any:
        x, y = terms_of(a), terms_of(b)
        if x is not None and y is not None:
            return on_terms(x, y)
        if not isinstance(a if x is None else b, numbers.Real):
            return NotImplemented
        return plain(int(a), b) if y is None else plain(a, int(b))

    return apply, lambda a, b: apply(b, a)


def terms_of(value: Any) -> Terms | None:
    if type(value) is Symbolic:
        return value.terms
    if type(value) is int or isinstance(value, numbers.Integral):
        return (((), int(value)),) if value else ()
    return None


def from_terms(terms: Terms) -> Any:
    return Symbolic(terms) if terms and terms[0][0] else polynomials.constant_of(terms)


def _difference(a: Terms, b: Terms) -> Terms:
    return polynomials.collected(a + scaled(b, -1))


def is_surely_below(a: Terms, b: Terms) -> bool:
    bound = lower_bound(reduced(_difference(b, a)))
    return bound is not None and bound > 0


def _is_below(a: Terms, b: Terms) -> bool:
    gap = reduced(_difference(b, a))
    if is_surely_below((), gap) or is_surely_below(gap, (((), 1),)):
        return is_surely_below((), gap)
    example = _example(gap)
    answer = _value(gap, example) > 0
    if not example.is_estimating:
        held = _difference(gap, (((), 1),)) if answer else scaled(gap, -1)
        scale = math.gcd(*(n for _, n in polynomials.without_constant(held)))
        held = polynomials.collected((monomial, n // scale) for monomial, n in held)
        example.conditions[Condition(from_terms(held), ">=")] = None
    return bool(answer)


def _is_equal(a: Terms, b: Terms, other: Any) -> bool:
    gap = reduced(_difference(a, b))
    if not polynomials.without_constant(gap):
        return not gap
    is_special = (type(other) is not Symbolic and other in (0, 1)) or polynomials.is_periodic(gap)
    if not is_special:
        if (example := current_example()) and not _value(gap, example):
            example.coincidence = from_terms(gap)
        return False
    if is_surely_below((), gap) or is_surely_below(gap, ()):
        return False
    example = _example(gap)
    answer = not _value(gap, example)
    if not example.is_estimating:
        if answer:
            raise CoincidenceError(from_terms(gap))
        example.conditions[Condition(from_terms(gap), "!=")] = None
    return answer


def _quotient(a: Terms, b: Terms) -> Any:
    if polynomials.without_constant(b):
        whole, rest = polynomials.divided(a, b)
        return from_terms(whole) + (_small_quotient(rest, b) if rest else 0)
    divisor = polynomials.constant_of(b)
    if divisor < 0:
        a, divisor = scaled(a, -1), -divisor
    if a and a[0][1] < 0:
        # So that the two usual ways to round up give one polynomial.
        return -((divisor - 1 - from_terms(a)) // divisor)
    whole = polynomials.collected((monomial, n // divisor) for monomial, n in a)
    rest = polynomials.collected((monomial, n % divisor) for monomial, n in a)
    if not (varying := polynomials.without_constant(rest)):
        return from_terms(whole)
    scale = math.gcd(divisor, *(n for _, n in varying))
    rest, divisor = polynomials.collected((x, n // scale) for x, n in rest), divisor // scale
    (monomial, n), *others = polynomials.without_constant(rest)
    if n == len(monomial) == 1 and not others and monomial[0].ratio:
        inner, by = monomial[0].ratio
        dividend = from_terms(inner) + polynomials.constant_of(rest) * by
        return from_terms(whole) + dividend // (by * divisor)
    return from_terms(whole) + called(operator.floordiv, (from_terms(rest), divisor))


def _small_quotient(rest: Terms, divisor: Terms) -> Any:
    if is_surely_below(rest, divisor) and is_surely_below((((), -1),), rest):
        return 0
    if is_surely_below(rest, ()) and is_surely_below(scaled(divisor, -1), rest):
        return -1
    return called(operator.floordiv, (from_terms(rest), from_terms(divisor)))


class Symbolic:
    """It is no subclass of int, which NumPy and `range` would read without asking."""

    __slots__ = ("_hash", "terms")
    __array_ufunc__ = None

    def __init__(self, terms: Terms) -> None:
        # Python gives -1 and -2 one hash.
        self.terms, self._hash = terms, hash((terms, 2 * terms[0][1], 2 * terms[-1][1]))

    __add__, __radd__ = _operator(
        lambda a, b: from_terms(polynomials.collected(a + b)), operator.add
    )
    __sub__, __rsub__ = _operator(lambda a, b: from_terms(_difference(a, b)), operator.sub)
    __mul__, __rmul__ = _operator(lambda a, b: from_terms(polynomials.product(a, b)), operator.mul)
    __floordiv__, __rfloordiv__ = _operator(_quotient, operator.floordiv)
    __mod__, __rmod__ = _operator(
        lambda a, b: from_terms(a) - _quotient(a, b) * from_terms(b), operator.mod
    )
    __truediv__, __rtruediv__ = _operator(
        lambda a, b: int(from_terms(a)) / int(from_terms(b)), operator.truediv
    )
    __lt__, __gt__ = _operator(_is_below, operator.lt)
    __ge__, __le__ = _operator(lambda a, b: not _is_below(a, b), operator.ge)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def __neg__(self) -> Symbolic:
        return Symbolic(scaled(self.terms, -1))

    def __abs__(self) -> Symbolic:
        return -self if self < 0 else self

    def __eq__(self, other: Any) -> bool:
        if other.__class__ is self.__class__ and other.terms == self.terms:
            return True
        if (terms := terms_of(other)) is None:
            return isinstance(other, numbers.Real) and int(self) == other
        return _is_equal(self.terms, terms, other)

    def __hash__(self) -> int:
        return self._hash

    def __bool__(self) -> bool:
        return not _is_equal(self.terms, (), 0)

    def __index__(self) -> int:
        if not (example := _example(self.terms)).is_estimating:
            raise SpecialisationError(self)
        return int(_value(self.terms, example))

    def __array__(self, *_: Any, **named: Any) -> NoReturn:
        raise SpecialisationError(self)

    def bit_length(self) -> int:
        return int(self).bit_length()

    def __format__(self, spec: str) -> str:
        return format(int(self), spec) if current_example() else repr(self)

    def __str__(self) -> str:
        return format(self)

    def __repr__(self) -> str:
        return written(self.terms, repr)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (tuple((tuple(map(_pickled, x)), n) for x, n in self.terms),)

    @property
    def symbols(self) -> frozenset[int]:
        return frozenset().union(*(atom.symbols for x, _ in self.terms for atom in x))


def written(terms: Terms, name: Callable[[Atom], str]) -> str:
    """As a Python expression."""
    parts = ([*map(name, x), *([str(abs(n))] if abs(n) != 1 or not x else [])] for x, n in terms)
    signs = (" - " if n < 0 else " + " for _, n in terms)
    text = "".join(sign + "*".join(part) for sign, part in zip(signs, parts, strict=True))
    return text.removeprefix(" + ").strip() or "0"


def symbol(number: int) -> Any:
    return called(None, (number,), LEAST_SYMBOL)


def called(function: Any, arguments: tuple[Any, ...], least: int | None = None) -> Any:
    """The size that is this one atom."""
    with _ATOMS_LOCK:
        if (atom := _ATOMS.get((function, arguments))) is None:
            atom = _ATOMS[function, arguments] = _atom(function, arguments, least)
    return Symbolic((((atom,), 1),))


def _atom(function: Any, arguments: tuple[Any, ...], least: int | None) -> Atom:
    if function is None:
        return Atom(None, arguments, least, frozenset(arguments), f"s{arguments[0]}")
    ratio = None
    if function is operator.floordiv:
        dividend, divisor = (terms_of(x) or () for x in arguments)
        ratio = None if varies(arguments[1]) else (dividend, arguments[1])
        low = lower_bound(dividend)
        if low is not None and low >= 0 and is_surely_below((), divisor):
            least = low // ratio[1] if ratio else 0
    text = f"{function.__qualname__}({', '.join(map(repr, arguments))})"
    return Atom(function, arguments, least, symbols_in(arguments), text, ratio)


def _pickled(atom: Atom) -> tuple[Any, ...]:
    return atom.function, atom.arguments, atom.least


def _unpickled(terms: Sequence[tuple[Sequence[tuple[Any, ...]], int]]) -> Any:
    return sum(math.prod(called(*atom) for atom in atoms) * n for atoms, n in terms)


def varies(size: object) -> bool:
    return type(size) is Symbolic


def symbols_in(value: object) -> frozenset[int]:
    """The symbols of all the sizes in nested tuples, mappings and dataclasses."""
    return frozenset().union(*(size.symbols for size in structures.leaves(value, Symbolic)))


def bound(value: T, sizes: Sequence[Any]) -> T:
    """Such a value with each symbol replaced: by an int, or by another size."""
    return binder(sizes)(value)


def binder(sizes: Sequence[Any]) -> Callable[[T], T]:
    """`bound`, for several values that share parts."""
    example = Example(sizes)
    return structures.Replacer(Symbolic, lambda size: _value(size.terms, example))


def estimate(size: Any) -> Any:
    """Its value in the example, unguarded, for a choice that affects only speed."""
    return _value(size.terms, _example(size.terms)) if type(size) is Symbolic else size


def hold(conditions: Iterable[Condition]) -> bool:
    """Whether the example passes these guards. For many examples, compile them instead."""
    return all(_RELATIONS[relation](estimate(size), 0) for size, relation in conditions)


def decided(size: Any) -> int:
    """Its value in the example, guarded. It suits one that takes few values, such as a count."""
    if type(size) is Symbolic:
        _example(size.terms).conditions[Condition(size - estimate(size), "==")] = None
    return int(estimate(size))


def _example(terms: Terms) -> Example:
    if (example := current_example()) is None:
        raise SpecialisationError(from_terms(terms))
    return example


def _value(terms: Terms, example: Example) -> Any:
    total, known = 0, example.values
    for monomial, term in terms:
        for atom in monomial:
            if atom not in known:
                known[atom] = _atom_value(atom, example)
            term = known[atom] if type(term) is int and term == 1 else term * known[atom]
        if len(terms) == 1:
            # A lone call may give several ints.
            return term
        total = total + term
    return total


def _atom_value(atom: Atom, example: Example) -> Any:
    if atom.function is None:
        return example.sizes[atom.arguments[0]]
    arguments = structures.Replacer(Symbolic, lambda x: _value(x.terms, example))(atom.arguments)
    if atom.function is operator.floordiv or not symbols_in(arguments):
        return atom.function(*arguments)
    return called(atom.function, arguments, atom.least)
