"""Chooses which of a segment's sizes are symbols.

A size becomes one once it has varied, and sizes that have always been equal share one. If lowering
finds that two must be equal, or needs one as an int, it starts again with fewer symbols. So sizes
that have to agree are one polynomial in every later stage.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from dataflow.core.shapes import Size
from dataflow.core.tensor import Operation
from dataflow.support.symbolic import polynomials
from dataflow.support.symbolic.size import (
    LEAST_SYMBOL,
    Symbolic,
    bound,
    symbol,
    symbols_in,
    varies,
)


class Place(NamedTuple):
    """Where lowering meets a size: an op, which time, and an axis or an element of its value."""

    name: str
    time: int
    position: int


class VaryingFeeds(set[Operation]):
    """A graph's placeholders whose sizes are known to vary before any run has fed them."""


class _Record(NamedTuple):
    first: int
    has_varied: bool
    digest: int  # of all its values so far


@dataclass
class History:
    """The sizes that the lowerings from one position of a run have met."""

    records: dict[Place, _Record] = field(default_factory=dict)
    # How often each has had to be an int. That may be so only at some sizes, so it is tried again,
    # ever more seldom.
    failures: Counter[Place] = field(default_factory=Counter)
    lowerings: int = 0

    def with_value(self, place: Place, value: int) -> _Record:
        first, has_varied, digest = self.records.get(place) or (value, False, 0)
        return _Record(first, has_varied or value != first, hash((digest, value)))

    def may_be_symbol(self, place: Place, value: int) -> bool:
        return value >= LEAST_SYMBOL and not self.lowerings % (1 << self.failures[place])


class Symbols:
    """The choices for one segment, over all the attempts to lower it. With no history, none."""

    def __init__(
        self,
        history: History | None = None,
        undeclared: Mapping[Place, int] | None = None,
        will_vary: bool = False,
    ) -> None:
        """`undeclared` has the sizes of a run's feeds that were None while building."""
        self._is_on, self._history = history is not None, history or History()
        self._undeclared = fed = undeclared or {}
        # Once one of those has varied the rest may well, so they are symbols unless that hinders.
        self._speculates = any(self._is_due(*pair, will_vary) for pair in fed.items())
        self._speculative: set[int] = set()
        self._chosen: dict[Place, Size] = {}
        self._failed: set[Place] = set()
        # Each symbol's value, and its source: the size at a place, divided by an int.
        self.sizes: list[int] = []
        self._sources: list[tuple[Place, int]] = []
        self._by_record: dict[object, int] = {}
        self.begin()

    def begin(self) -> None:
        """Start an attempt."""
        self._times, self._met = Counter[str](), dict[Place, int]()
        # The places of the sizes that are symbolic, in the order met.
        self.read: list[Place] = []

    def has_varied(self, name: str, value: int) -> bool:
        ((place, _),) = self._meet(name, [value])
        return self._is_on and self._history.with_value(place, value).has_varied

    def choose(self, name: str, values: Sequence[int], *, vary: bool = False) -> tuple[Size, ...]:
        """What stands for each. The caller must then guard on them, with a `Reading`."""
        met = self._meet(name, values)
        for place, value in met:
            if place not in self._chosen:
                self._chosen[place] = self._new(place, value, vary)
        self.read += (place for place, _ in met if varies(self._chosen[place]))
        return tuple(self._chosen[place] for place, _ in met)

    def is_speculative(self, size: object) -> bool:
        """Whether it has a symbol for a size that has never varied."""
        return isinstance(size, Symbolic) and not self._speculative.isdisjoint(size.symbols)

    def expected(self) -> list[Size]:
        return [self._chosen[place] for place in self.read]

    def values(self) -> tuple[int, ...]:
        """Each symbol's, or 0 for one that is no longer used."""
        used = symbols_in(self.expected())
        return tuple(size * (number in used) for number, size in enumerate(self.sizes))

    def sources(self) -> list[tuple[int, int, int]]:
        """For each symbol in use: its number, its source among those `read`, and the divisor."""
        used = sorted(symbols_in(self.expected()))
        return [(n, self.read.index(self._sources[n][0]), self._sources[n][1]) for n in used]

    def make_zero(self, size: Symbolic) -> None:
        """Give up as little as will make a size zero in general, as it is in the example."""
        if solution := self._solved(size):
            self._substitute(*solution)
        elif not self._split(size):
            self.fix(size.symbols, is_failure=False)

    def fix(self, numbers: Collection[int], *, is_failure: bool) -> None:
        numbers = self._speculative.intersection(numbers) or numbers
        for number in numbers:
            if is_failure:
                self._failed.update(x for x, y in self._chosen.items() if number in symbols_in(y))
            self._substitute(number, self.sizes[number])

    def fix_all(self, *, is_failure: bool) -> None:
        self._is_on, self._speculative = False, set()
        self.fix(range(len(self.sizes)), is_failure=is_failure)

    def record(self) -> None:
        """The last attempt has succeeded."""
        history = self._history
        history.records |= {x: history.with_value(x, value) for x, value in self._met.items()}
        history.failures.update(self._failed)
        history.lowerings += 1

    def _meet(self, name: str, values: Iterable[int]) -> list[tuple[Place, int]]:
        met = [(Place(name, self._times[name], at), value) for at, value in enumerate(values)]
        self._times[name] += 1
        self._met.update(met)
        return met

    def _is_due(self, place: Place, value: int, will_vary: bool) -> bool:
        has_varied = will_vary or self._history.with_value(place, value).has_varied
        return has_varied and self._history.may_be_symbol(place, value)

    def _new(self, place: Place, value: int, vary: bool) -> Size:
        record = self._history.with_value(place, value)
        is_wanted = vary or record.has_varied or (self._speculates and place in self._undeclared)
        if not (self._is_on and is_wanted and self._history.may_be_symbol(place, value)):
            return value
        number = self._by_record.setdefault(place if vary else (record, value), len(self.sizes))
        if number == len(self.sizes):
            self.sizes.append(value)
            self._sources.append((place, 1))
            if not (vary or record.has_varied):
                self._speculative.add(number)
            return symbol(number)
        return self._chosen[self._sources[number][0]]

    def _solved(self, size: Symbolic) -> tuple[int, Size] | None:
        """A symbol, and what it equals. A sum is preferred, as it is plainly positive."""
        found = []
        for number in sorted(size.symbols, key=lambda n: (n in self._speculative, -n)):
            for rest in (symbol(number) - size, symbol(number) + size):
                others = symbols_in(rest)
                if number not in others and all(self._is_known_by(x, number) for x in others):
                    is_sum = not varies(rest) or all(n > 0 for _, n in rest.terms)
                    found.append((not is_sum, number, rest))
        return min(found, key=lambda way: way[0])[1:] if found else None

    def _is_known_by(self, number: int, other: int) -> bool:
        """Whether a run has a symbol's value as soon as it would have had another's."""
        return number < other or self._sources[number][0] in self._undeclared

    def _split(self, size: Symbolic) -> bool:
        """For a remainder of one symbol, keep only the values that leave the same."""
        ratios = [x.ratio for monomial, _ in size.terms for x in monomial if x.ratio]
        (number, *others), divisor = size.symbols, ratios[0][1] if ratios else 0
        if others or number in self._speculative or not polynomials.is_periodic(size.terms):
            return False
        quotient, remainder = divmod(self.sizes[number], divisor)
        if quotient < LEAST_SYMBOL:
            return False
        place, by = self._sources[number]
        self._substitute(number, symbol(number) * divisor + remainder)
        self.sizes[number], self._sources[number] = quotient, (place, by * divisor)
        return True

    def _substitute(self, number: int, size: Size) -> None:
        given = [size if n == number else symbol(n) for n in range(len(self.sizes))]
        self._chosen = bound(self._chosen, given)
