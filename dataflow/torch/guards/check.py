"""The check before a call: is all that the trace read of Python's objects still as it was?

A model has thousands of guards, and nearly always each place holds the very object that it held.
So they are read and compared by identity in native loops. Only on a mismatch is each guard asked,
and one that holds all the same, such as a counter's, is asked singly from then on.
"""

import collections
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain, repeat
from operator import call, itemgetter
from typing import Any

from dataflow.support import switches
from dataflow.torch.guards.frames import addresses
from dataflow.torch.guards.kinds import Kind, kind_of, same
from dataflow.torch.guards.places import (
    MISSING,
    ArrayContents,
    Contents,
    Item,
    Length,
    Place,
    Probe,
    evaluate,
    places_in,
)

_IS_DISJOINT: Any = type({}.keys()).isdisjoint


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
        self.singles = [guard for guard in self._guards if not bulk or _is_made_afresh(guard)]
        self._arrange()

    def holds(self) -> bool:
        if self._suspect is not None and not self._suspect.holds():
            return False
        self._suspect = None
        if self._snapshot.is_current():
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
        """Takes a snapshot for all but the single guards. They must hold at this moment."""
        singles = set(self.singles)
        self._bulk = [guard for guard in self._guards if guard not in singles]
        self._snapshot = _Snapshot(place for guard in self._bulk for place in guard.places)

    def _moved(self) -> list[Guard]:
        return [guard for guard in self._bulk if any(map(self._snapshot.has_moved, guard.places))]


def _is_made_afresh(guard: Guard) -> bool:
    """Whether each read of its place gives another object, so that identity says nothing."""
    return isinstance(guard.term, ArrayContents | Probe) and isinstance(guard.expected, tuple)


class _Snapshot:
    """Which object each place holds, laid out to be read again with no Python for each."""

    def __init__(self, places: Iterable[Place]) -> None:
        unique = {place.identity: place for place in places}
        # Holding the values keeps their addresses from being used again.
        self._before = {identity: place.get() for identity, place in unique.items()}
        self._sized, self._iterated = [], []
        by_dict, by_reader = collections.defaultdict(list), collections.defaultdict(list)
        by_tensor = {}
        for place in unique.values():
            if isinstance(place, Item) and kind_of(place.key) is Kind.TENSOR:
                by_tensor[id(place.holder)] = place.holder
            elif isinstance(place, Length | Contents):
                self._sized.append(place.holder)
                if isinstance(place, Contents) and len(place.holder):
                    self._iterated.append(place.holder)
            elif isinstance(place, Item) and type(place.holder) is dict:
                by_dict[id(place.holder), place.get() is MISSING].append(place)
            else:
                by_reader[type(place).read].append(place)
        # Hashing a tensor runs Python, so such a dict, as an optimiser's state is, is read whole.
        for holder in by_tensor.values():
            self._sized.append(holder)
            self._iterated += dict.keys(holder), dict.values(holder)
        self._dicts, self._getters, self._key_views, self._absent = [], [], [], []
        for (_, is_absent), group in by_dict.items():
            keys = tuple(place.key for place in group)
            if len(group) == 1:
                by_reader[Item.read] += group
            elif is_absent:
                self._key_views.append(group[0].holder.keys())
                self._absent.append(keys)
            else:
                self._dicts.append(group[0].holder)
                self._getters.append(itemgetter(*keys))
        self._columns = [
            (read, [place.holder for place in group], [place.key for place in group])
            for read, group in by_reader.items()
        ]
        self._lengths = list(map(len, self._sized))
        self._values = self._read()
        self._addresses = addresses(self._values)

    def is_current(self) -> bool:
        try:
            return (
                list(map(len, self._sized)) == self._lengths
                and all(map(_IS_DISJOINT, self._key_views, self._absent))
                and addresses(self._read()) == self._addresses
            )
        except KeyError:
            return False

    def has_moved(self, place: Place) -> bool:
        """Whether it holds another object than it did."""
        now, before = place.get(), self._before[place.identity]
        if isinstance(place, Contents):
            return addresses(now) != addresses(before)
        return now != before if isinstance(place, Length) else now is not before

    def _read(self) -> tuple[Any, ...]:
        missing = repeat(MISSING)
        columns = [map(read, holders, keys, missing) for read, holders, keys in self._columns]
        entries = map(call, self._getters, self._dicts)
        return tuple(chain.from_iterable(chain(columns, entries, self._iterated)))
