"""Keeps the parts that are cut from one shuffle apart, as training and validation rows must be.

    rows = dataset.shuffle(100)
    train, held_out = rows.take(80), rows.skip(80)

A shuffle has a new order in each pass, so such parts would swap rows. Once a shuffle is split, its
parts are all cut from one pinned order, and each is then shuffled within its own bounds. For parts
that are cut after a `repeat`, see `repeating.py` too.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field, replace
from itertools import count
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from dataflow.core.graph import get_default_graph
from dataflow.core.origin import users_line
from dataflow.errors import BadValueError

if TYPE_CHECKING:
    from dataflow.data.pipe import Pass

# For each `repeat` since the shuffle: how many of its elements make one here, if that is fixed.
Sizes: TypeAlias = tuple[int | None, ...]


@dataclass(frozen=True)
class Cut:
    step: str
    argument: Hashable  # a count is in the shuffle's rows, where they are known
    given: Any = field(compare=False)  # a count is in the elements that it cuts
    sizes: Sizes = field(compare=False)  # as the part had them

    @property
    def is_single(self) -> bool:
        return bool(self.given == 1)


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
    sizes: Sizes = ()

    def cut(self, step: str, argument: Hashable) -> Part:
        given = argument
        if self.rows is None or not isinstance(argument, int):
            part = replace(self, start=0, stop=0, rows=None)
        else:
            argument *= self.rows
            place = self.start + argument
            bounds = (place, self.stop) if step == "skip" else (self.start, min(place, self.stop))
            part = replace(self, start=bounds[0], stop=bounds[1])
        part = replace(part, cuts=(*self.cuts, Cut(step, argument, given, self.sizes)))
        self.order.add(part.cuts)
        return part


def regrouped(parts: Iterable[Part], elements: int | None = None) -> tuple[Part, ...]:
    """After a step that makes each element of that many, or of who knows how many."""

    def times(size: int | None) -> int | None:
        return size and elements and size * elements

    return tuple(replace(x, rows=times(x.rows), sizes=tuple(map(times, x.sizes))) for x in parts)


def warn_of_overlap(step: str) -> None:
    """It is no error, since the parts may be meant as stretches of one long stream."""
    text = (
        f"This `{step}` comes after a `repeat`, and may share rows with another part of the same "
        "shuffle. To hold rows out, split the dataset first, and then repeat each part."
    )
    warnings.warn_explicit(text, UserWarning, *users_line())


class _Seeded(dict[Hashable, list["Order"]]):
    """A graph's shuffles that have seeds, by what decides their order."""


class _Numbers(count):
    """Numbers a graph's shuffles."""


class Order:
    """One shuffle's order. Shuffles with equal `seeding` have equal orders."""

    def __init__(self, seeding: Hashable | None = None, *, is_repeated: bool = False) -> None:
        """If the rows that it shuffles are repeated, no order keeps its parts apart."""
        graph, self._is_repeated = get_default_graph(), is_repeated
        # It has no entropy of the process's, so that a resumed run holds out the same rows.
        self._pinned = _Draw((graph.seed or 0) % 2**63, (0,), (next(graph._attached(_Numbers)),))
        self._is_seeded = seeding is not None
        self._equally_seeded = (
            graph._attached(_Seeded).setdefault(seeding, []) if self._is_seeded else []
        )
        self._equally_seeded.append(self)
        # Each part, with up to two of the orders in which it was read before any split.
        self._draws: dict[tuple[Cut, ...], set[_Draw]] = {}
        self.is_split = self._is_split_alone = False

    def add(self, cuts: tuple[Cut, ...]) -> None:
        self._draws.setdefault(cuts, set())
        if self.is_split:
            return
        is_alone = any(_are_apart(cuts, other) for other in self._draws)
        orders = self._split_with(is_alone)
        disjoint = [(x, other) for x in orders for other in x._draws if _are_apart(cuts, other)]
        drawn = _drawn_for(disjoint, cuts)
        plain = [] if self._is_repeated else [x for x in disjoint if not _is_repeated(cuts, x[1])]
        if len(_drawn_for(plain, cuts)) > 1:
            del self._draws[cuts]
            raise BadValueError(
                f"This `{cuts[-1].step}` would overlap another part of the same shuffle, which has "
                "been read in several orders already. Make all the parts before reading any, or "
                "shuffle with a seed and reshuffle_each_iteration=False."
            )
        if (self._is_repeated or len(drawn) > 1) and any(_are_rivals(cuts, x) for _, x in disjoint):
            warn_of_overlap(cuts[-1].step)
        if len(drawn) > 1:
            return
        pinned = drawn.pop() if drawn else self._pinned
        for order in [self, *(x for x, _ in disjoint)] if disjoint else ():
            order._pinned, order.is_split, order._is_split_alone = pinned, True, is_alone

    def rivals(self, cuts: tuple[Cut, ...], since: int) -> list[tuple[Cut, ...]]:
        """The parts that should have other rows than this, and have its cuts before `since`."""
        orders = self._split_with(self._is_split_alone) if self.is_split else ()
        others = (other for order in orders for other in list(order._draws))
        return [x for x in others if x[:since] == cuts[:since] and _are_rivals(cuts, x)]

    def pinned(self, current: Pass) -> Pass | None:
        """The pass whose order the part that is being read is cut from, if that is another."""
        if (part := current.parts.get(self)) is None:
            return None
        if self.is_split:
            is_same = self._drawn(current) == self._drawn(self._pinned)
            return None if is_same else replace(current, **self._pinned._asdict())
        if len(draws := self._draws[part.cuts]) < 2 and not current.is_sample:
            draws.add(self._drawn(current))
        return None

    def _split_with(self, is_alone: bool) -> list[Order]:
        return [self] if is_alone else [x for x in self._equally_seeded if not x._is_split_alone]

    def _drawn(self, by: Pass | _Draw) -> _Draw:
        return _Draw(0, by.path, ()) if self._is_seeded else _Draw(by.entropy, by.path, by.reader)


class LoaderOrder(Order):
    """The order of a DataLoader that shuffles. It cannot be pinned, so it cannot be split."""

    def add(self, cuts: tuple[Cut, ...]) -> None:
        for other in self._draws:
            if _are_rivals(cuts, other) and _is_repeated(cuts, other):
                warn_of_overlap(cuts[-1].step)
            elif _are_rivals(cuts, other):
                raise BadValueError(
                    f"This `{cuts[-1].step}` would overlap another part of the same DataLoader, "
                    "which has a new order in each pass. Split its dataset first, as with "
                    "torch.utils.data.random_split, or call cache() before cutting it."
                )
        self._draws[cuts] = set()


def _drawn_for(parts: list[tuple[Order, tuple[Cut, ...]]], new: tuple[Cut, ...]) -> set[_Draw]:
    """The orders from which these parts have their rows so far."""
    drawn = {order._pinned for order, _ in parts if order.is_split}
    return drawn.union(*(order._draws[cuts] for order, cuts in parts if not _is_peek(cuts, new)))


def _are_apart(one: tuple[Cut, ...], other: tuple[Cut, ...]) -> bool:
    """Whether they are meant to have other rows: neither is cut from the other, nor a prefix."""
    if (at := shared(one, other)) in (len(one), len(other)):
        return False
    return any(cut.step != "take" for cut in (*one[at:], *other[at:]))


def shared(one: tuple[Cut, ...], other: tuple[Cut, ...]) -> int:
    """How many first cuts they have in common."""
    pairs = enumerate(zip(one, other, strict=False))
    return next((at for at, (x, y) in pairs if x != y), min(len(one), len(other)))


def _are_rivals(one: tuple[Cut, ...], other: tuple[Cut, ...]) -> bool:
    return _are_apart(one, other) and not (_is_peek(one, other) or _is_peek(other, one))


def _is_repeated(one: tuple[Cut, ...], other: tuple[Cut, ...]) -> bool:
    """Whether a `repeat` comes before the cut that sets them apart."""
    at = shared(one, other)
    return bool(one[at].sizes or other[at].sizes)


def _is_peek(read: tuple[Cut, ...], new: tuple[Cut, ...]) -> bool:
    """Whether a part was a look at the first few elements, as `take(3)` is beside `skip(800)`."""
    taken, skipped = read[-1].argument, new[-1].argument
    if read[-1].step != "take" or taken == skipped:
        return False
    if len(read) == 1 and isinstance(taken, int) and isinstance(skipped, int):
        return read[-1].is_single or 10 * taken <= skipped
    return read[-1].is_single
