"""Keeps the parts that are cut from one shuffle apart, as training and validation rows must be.

    rows = dataset.shuffle(100)
    train, held_out = rows.take(80), rows.skip(80)

A shuffle has a new order in each pass, so such parts would swap rows. Once a shuffle is split, its
parts are all cut from one pinned order, and each is then shuffled within its own bounds.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field, replace
from itertools import count
from typing import TYPE_CHECKING, NamedTuple

from dataflow.core.graph import get_default_graph
from dataflow.errors import BadValueError

if TYPE_CHECKING:
    from dataflow.data.pipe import Pass


@dataclass(frozen=True)
class Cut:
    step: str
    argument: Hashable  # a count is in the shuffle's rows, where they are known
    is_single: bool = field(default=False, compare=False)  # whether it counts one element


class _Draw(NamedTuple):
    """What decides a shuffle's order in a pass: those fields of the `Pass`."""

    entropy: int
    path: tuple[int, ...]
    reader: tuple[int, ...]


@dataclass(frozen=True)
class Part:
    """Which of a shuffle's rows a pipe has."""

    order: Order
    cuts: tuple[Cut, ...] = ()
    # The places in the shuffle's order that it fills. They are none if that cannot be told.
    start: int = 0
    stop: float = math.inf
    rows: int | None = 1  # in each element, or None if they vary
    is_numbered: bool = False  # so that a filter can cut it by place

    def cut(self, step: str, argument: Hashable) -> Part:
        is_single = argument == 1
        if self.rows is None or not isinstance(argument, int):
            part = replace(self, start=0, stop=0, rows=None)
        else:
            argument *= self.rows
            place = self.start + argument
            bounds = (place, self.stop) if step == "skip" else (self.start, min(place, self.stop))
            part = replace(self, start=bounds[0], stop=bounds[1])
        part = replace(part, cuts=(*self.cuts, Cut(step, argument, is_single)))
        self.order.add(part.cuts)
        return part


def regrouped(parts: Iterable[Part], elements: int | None = None) -> tuple[Part, ...]:
    """After a step that makes each element of that many, or of who knows how many."""
    return tuple(replace(x, rows=x.rows and elements and x.rows * elements) for x in parts)


class _Seeded(dict[Hashable, list["Order"]]):
    """A graph's shuffles that have seeds, by what decides their order."""


class _Numbers(count):
    """Numbers a graph's shuffles."""


class Order:
    """One shuffle's order. Shuffles with equal `seeding` have equal orders."""

    def __init__(self, seeding: Hashable | None = None) -> None:
        graph = get_default_graph()
        # It has no entropy of the process's, so that a resumed run holds out the same rows.
        self._pinned = _Draw((graph.seed or 0) % 2**63, (0,), (next(graph._attached(_Numbers)),))
        self._is_seeded = seeding is not None
        self._equally_seeded = (
            graph._attached(_Seeded).setdefault(seeding, []) if self._is_seeded else []
        )
        self._equally_seeded.append(self)
        # Each part, with up to two of the orders in which it was read before any split.
        self._draws: dict[tuple[Cut, ...], set[_Draw]] = {}
        self._is_split = self._is_split_alone = False

    def add(self, cuts: tuple[Cut, ...]) -> None:
        self._draws.setdefault(cuts, set())
        if self._is_split:
            return
        is_alone = any(_are_apart(cuts, other) for other in self._draws)
        orders = [self] if is_alone else [x for x in self._equally_seeded if not x._is_split_alone]
        disjoint = [(x, other) for x in orders for other in x._draws if _are_apart(cuts, other)]
        drawn = {x._pinned for x, _ in disjoint if x._is_split}
        drawn.update(*(x._draws[other] for x, other in disjoint if not _is_peek(other, cuts)))
        if len(drawn) > 1:
            del self._draws[cuts]
            raise BadValueError(
                f"This `{cuts[-1].step}` would overlap another part of the same shuffle, which has "
                "been read in several orders already. Make all the parts before reading any, or "
                "shuffle with a seed and reshuffle_each_iteration=False."
            )
        pinned = drawn.pop() if drawn else self._pinned
        for order in [self, *(x for x, _ in disjoint)] if disjoint else ():
            order._pinned, order._is_split, order._is_split_alone = pinned, True, is_alone

    def pinned(self, current: Pass) -> Pass | None:
        """The pass whose order the part that is being read is cut from, if that is another."""
        if (part := current.parts.get(self)) is None:
            return None
        if self._is_split:
            is_same = self._drawn(current) == self._drawn(self._pinned)
            return None if is_same else replace(current, **self._pinned._asdict())
        if len(draws := self._draws[part.cuts]) < 2 and not current.is_sample:
            draws.add(self._drawn(current))
        return None

    def _drawn(self, by: Pass | _Draw) -> _Draw:
        return _Draw(0, by.path, ()) if self._is_seeded else _Draw(by.entropy, by.path, by.reader)


class LoaderOrder(Order):
    """The order of a DataLoader that shuffles. It cannot be pinned, so it cannot be split."""

    def add(self, cuts: tuple[Cut, ...]) -> None:
        for other in self._draws:
            if _are_apart(cuts, other) and not (_is_peek(other, cuts) or _is_peek(cuts, other)):
                raise BadValueError(
                    f"This `{cuts[-1].step}` would overlap another part of the same DataLoader, "
                    "which has a new order in each pass. Split its dataset first, as with "
                    "torch.utils.data.random_split, or call cache() before cutting it."
                )
        self._draws[cuts] = set()


def _are_apart(one: tuple[Cut, ...], other: tuple[Cut, ...]) -> bool:
    """Whether they are meant to have other rows: neither is cut from the other, nor a prefix."""
    for at, (mine, theirs) in enumerate(zip(one, other, strict=False)):
        if mine != theirs:
            return any(cut.step != "take" for cut in (*one[at:], *other[at:]))
    return False


def _is_peek(read: tuple[Cut, ...], new: tuple[Cut, ...]) -> bool:
    """Whether a part was a look at the first few elements, as `take(3)` is beside `skip(800)`."""
    taken, skipped = read[-1].argument, new[-1].argument
    if read[-1].step != "take" or taken == skipped:
        return False
    if len(read) == 1 and isinstance(taken, int) and isinstance(skipped, int):
        return read[-1].is_single or 10 * taken <= skipped
    return read[-1].is_single
