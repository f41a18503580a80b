"""The check before a call: is all that the trace read of Python's objects still as it was?

A model has thousands of guards, and nearly always each place holds the very object that it held.
So they are read and compared by identity in native loops. Only on a mismatch is each guard asked,
and one that holds all the same, such as a counter's, is asked singly from then on.
"""

import collections
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain, repeat
from operator import is_
from typing import Any

from dataflow.support import switches
from dataflow.torch.guards.kinds import same
from dataflow.torch.guards.places import (
    MISSING,
    ArrayContents,
    Contents,
    Length,
    Place,
    evaluate,
    places_in,
)


@dataclass(frozen=True, slots=True, eq=False)
class Guard:
    # A place, or a term over places.
    term: Any
    expected: Any

    @property
    def places(self) -> list[Place]:
        return places_in(self.term)

    def holds(self) -> bool:
        try:
            return same(evaluate(self.term), self.expected)
        except (ArithmeticError, LookupError, TypeError):
            # A place holds something on which the step's own expression would fail.
            return False


class Check:
    def __init__(self, guards: Iterable[Guard]) -> None:
        self._guards = list(guards)
        # A guard that failed last time is likely to fail again, as when two traces alternate.
        self._suspect: Guard | None = None
        bulk = switches.enabled("bulk_guards")
        self.singles = [
            guard for guard in self._guards if not bulk or isinstance(guard.term, ArrayContents)
        ]
        self._arrange()

    def holds(self) -> bool:
        if self._suspect is not None and not self._suspect.holds():
            return False
        self._suspect = None
        if self._unchanged():
            if all(map(Guard.holds, self.singles)):
                return True
        elif not self.failures():
            self.singles += self._moved()
            self._arrange()
            return True
        self._suspect = self.failures()[0]
        return False

    def failures(self) -> list[Guard]:
        return [guard for guard in self._guards if not guard.holds()]

    def _arrange(self) -> None:
        """Lays out the places of all but the single guards, which must hold at this moment."""
        singles = set(self.singles)
        self._bulk = [guard for guard in self._guards if guard not in singles]
        places = {place.identity: place for guard in self._bulk for place in guard.places}
        by_reader = collections.defaultdict(list)
        self._sized, self._iterated = [], []
        for place in places.values():
            if isinstance(place, Length | Contents):
                self._sized.append(place.holder)
                if isinstance(place, Contents) and len(place.holder):
                    self._iterated.append(place.holder)
            else:
                by_reader[type(place).read].append(place)
        self._columns = [
            (read, [place.holder for place in group], [place.key for place in group])
            for read, group in by_reader.items()
        ]
        self._lengths = list(map(len, self._sized))
        self._values = list(self._current())
        self._before = {identity: place.get() for identity, place in places.items()}

    def _current(self) -> Iterable[Any]:
        missing = repeat(MISSING)
        columns = [map(read, holders, keys, missing) for read, holders, keys in self._columns]
        return chain(*columns, *self._iterated)

    def _unchanged(self) -> bool:
        if list(map(len, self._sized)) != self._lengths:
            return False
        return all(map(is_, self._current(), self._values))

    def _moved(self) -> list[Guard]:
        """The guards with a place that holds another object than it did."""

        def moved(place: Place) -> bool:
            now, before = place.get(), self._before[place.identity]
            if isinstance(place, Contents):
                return len(now) != len(before) or not all(map(is_, now, before))
            return now != before if isinstance(place, Length) else now is not before

        return [guard for guard in self._bulk if any(map(moved, guard.places))]
