"""Functions of sizes that need no guard. On ints, each is the plain function."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Hashable, Iterable
from typing import Any

from dataflow.support.symbolic import polynomials
from dataflow.support.symbolic.size import (
    called,
    from_terms,
    is_surely_below,
    symbols_in,
    terms_of,
    varies,
)


def surely_less(a: Any, b: Any) -> bool:
    """Whether `a < b` at every size. If not, it may still be so at some, or at all."""
    if varies(a) or varies(b):
        return is_surely_below(terms_of(a) or (), terms_of(b) or ())
    return bool(a < b)


def surely_equal(a: Any, b: Any) -> bool:
    """Whether `a == b` at every size. Unlike that, it never takes a guard."""
    return terms_of(a) == terms_of(b) if varies(a) or varies(b) else bool(a == b)


def divides(divisor: Any, size: Any) -> bool:
    """Whether it goes into `size` exactly at every size."""
    if varies(divisor) or varies(size):
        return not polynomials.divided(terms_of(size) or (), terms_of(divisor) or ())[1]
    return bool(size % divisor == 0)


def common_factor(a: Any, b: Any) -> Any:
    """A positive size that divides both of two such: of ints, the greatest."""
    if not varies(a) and not varies(b):
        return math.gcd(a, b)
    if divides(a, b) or divides(b, a):
        return a if divides(a, b) else b
    return from_terms(polynomials.content((terms_of(a) or ()) + (terms_of(b) or ())))


def total(sizes: Iterable[Any]) -> Any:
    """Their sum. `sum` would put the whole polynomial in order again for each of them."""
    listed = list(sizes)
    if not any(map(varies, listed)):
        return sum(listed)
    return from_terms(polynomials.collected(x for size in listed for x in terms_of(size) or ()))


def larger(*sizes: Any) -> Any:
    if not any(map(varies, sizes)):
        return max(sizes)
    kept = _undominated(sizes, lambda a, b: surely_less(a, b + 1))
    bounds = [x for x in map(_least, kept) if x is not None]
    return called(max, kept, max(bounds, default=None)) if kept[1:] else kept[0]


def smaller(*sizes: Any) -> Any:
    if not any(map(varies, sizes)):
        return min(sizes)
    kept = _undominated(sizes, lambda a, b: surely_less(b, a + 1))
    bounds = [x for x in map(_least, kept) if x is not None]
    least = min(bounds) if len(bounds) == len(kept) else None
    return called(min, kept, least) if kept[1:] else kept[0]


def deferred(function: Callable[..., Any], *arguments: Hashable, least: int = 0) -> Any:
    """A pure function's result, an int of at least `least`, worked out when sizes are bound.

    The function must pickle by name. The arguments may hold sizes at any depth.
    """
    return called(function, arguments, least) if symbols_in(arguments) else function(*arguments)


def deferred_tuple(
    function: Callable[..., Any], length: int, *arguments: Hashable, least: int = 0
) -> tuple[Any, ...]:
    """The same for a function that gives several ints. It is called once."""
    whole = called(function, arguments) if symbols_in(arguments) else function(*arguments)
    return tuple(deferred(operator.getitem, whole, at, least=least) for at in range(length))


def _undominated(sizes: tuple[Any, ...], loses: Callable[[Any, Any], bool]) -> tuple[Any, ...]:
    kept: list[Any] = []
    for size in dict.fromkeys(sizes):
        if not any(loses(size, other) for other in kept):
            kept = [*(other for other in kept if not loses(other, size)), size]
    return tuple(sorted(kept, key=repr))


def _least(size: Any) -> int | None:
    least = polynomials.lower_bound(terms_of(size) or ())
    return least if least is not None and least >= 0 else None
