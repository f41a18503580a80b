"""The step that repeats a pipe, and keeps apart the parts that are cut from its rounds.

    rows = dataset.shuffle(100).repeat()
    held_out, train = rows.take(20), rows.skip(20)

The second round would bring the held-out rows to `train`. So a part's rows are those that it has in
the first round, and they fill its places in the later ones. Its length stays what it was.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count, islice

from dataflow.data import splits
from dataflow.data.functions import Count
from dataflow.data.pipe import Element, Pass, Pipe, Producer


@dataclass(frozen=True)
class _Places:
    """Which of a repeat's elements a part has, as far as its cuts tell."""

    # Each with the number of those elements in one that it cuts.
    cuts: Sequence[tuple[splits.Cut, int]]
    # Whether they divide a round with the other parts, and are not just some stretch of it.
    is_split: bool
    step: str

    def __contains__(self, place: int) -> bool:
        for cut, size in self.cuts:
            number, within = divmod(place, size)
            if cut.step == "shard":
                number, index = divmod(number, cut.given[0])
                has = index == cut.given[1]
            elif cut.step == "skip":
                number, has = number - cut.given, number >= cut.given
            else:
                has = number < cut.given
            if not has:
                return False
            place = number * size + within
        return True

    def divide(self, length: int) -> bool:
        """Whether a round of that many has some places for this part, and some for others."""
        places = range(length)
        return (
            self.is_split and any(x in self for x in places) and any(x not in self for x in places)
        )


def repeated(pipe: Pipe, times: Count) -> Pipe:
    """-1 times is for ever."""
    is_once = times.known == 1
    parts = () if is_once else pipe.parts

    def again(producer: Producer, current: Pass, start: int) -> Iterator[Element]:
        """Cuts that come later choose among all the rounds, and so bound none of them."""
        unbounded = {x.order for x in parts if x.order.is_split}
        current = replace(
            current, parts={x: y for x, y in current.parts.items() if x not in unbounded}
        )
        # Whole rounds are passed over unread, if their length is known.
        first, inner = divmod(start, pipe.length) if pipe.length else (0, 0)
        rest = _rounds(producer, current, first, times.of(current), inner)
        return islice(rest, 0 if pipe.length else start, None)

    def kept_apart(current: Pass, places: _Places) -> Iterator[Element]:
        length, last = 0, times.of(current)
        for element in _rounds(pipe.elements, current, 0, int(last != 0)):
            length += 1
            yield element
        if not length or last == 1:
            return
        if not places.divide(length):
            splits.warn_of_overlap(places.step)
            yield from again(pipe.elements, current, length)
            return

        def own(round: Pass, _: int) -> Iterator[Element]:
            return (x for place, x in enumerate(pipe.elements(round, 0)) if place in places)

        rest = _rounds(own, current, 1, -1)
        for place in count(length) if last < 0 else range(length, length * last):
            # Any element does for a place that the cuts will drop.
            if place in places:
                if (following := next(rest, None)) is None:
                    return
                element = following
            yield element

    def elements(current: Pass, start: int) -> Iterator[Element]:
        places = _places(parts, current)
        if places and pipe.length and start >= pipe.length and not places.divide(pipe.length):
            splits.warn_of_overlap(places.step)
            places = None
        if places:
            yield from islice(kept_apart(current, places), start, None)
        else:
            yield from again(pipe.elements, current, start)

    def in_blocks(current: Pass, start: int) -> Iterator[Element]:
        assert pipe.blocks
        if _places(parts, current):
            yield from ([x[None] for x in element] for element in elements(current, start))
        else:
            yield from again(pipe.blocks, current, start)

    total: float | None = None
    if 0 in (times.known, pipe.count):
        total = 0
    elif times.known == -1:
        total = math.inf
    elif times.known is not None and pipe.count is not None:
        total = times.known * pipe.count
    return pipe.then(
        elements,
        count=total,
        blocks=in_blocks if pipe.blocks and pipe.length else None,
        parts=tuple(replace(x, sizes=(*x.sizes, 1)) for x in parts) or pipe.parts,
        is_pure=pipe.is_pure,
        is_repeated=pipe.is_repeated or not is_once,
    )


def _rounds(
    producer: Producer, current: Pass, first: int, last: int, start: int = 0
) -> Iterator[Element]:
    """They end with any that is empty."""
    for number in count(first) if last < 0 else range(first, last):
        element = None
        for element in producer(current.within(number), start):
            yield element
        if element is None:
            return
        start = 0


def _places(parts: Sequence[splits.Part], current: Pass) -> _Places | None:
    """Those of the part that is being read, if a cut after the repeat sets it apart from others."""
    for before in parts:
        since, repeat = len(before.cuts), len(before.sizes)
        cuts = current.parts.get(before.order, before).cuts
        if len(cuts) <= since or not (rivals := before.order.rivals(cuts, since)):
            continue
        known = []
        for cut in cuts[since:]:
            size = cut.sizes[repeat] if repeat < len(cut.sizes) else None
            if not size or not (cut.step == "shard" or isinstance(cut.given, int)):
                break
            known.append((cut, size))
        forks = [(splits.shared(cuts, x), x) for x in rivals]
        is_split = all(at < since + len(known) for at, _ in forks)
        is_split &= any(_adjoin(cuts[at:], x[at:]) for at, x in forks)
        return _Places(known, is_split, cuts[min(at for at, _ in forks)].step)
    return None


def _adjoin(one: Sequence[splits.Cut], other: Sequence[splits.Cut]) -> bool:
    """Whether they are shards of one number, or one begins where the other ends."""
    if one[0].step == other[0].step == "shard":
        return bool(one[0].given[0] == other[0].given[0])
    (start, stop), (first, last) = _bounds(one), _bounds(other)
    return start == last or stop == first


def _bounds(cuts: Sequence[splits.Cut]) -> tuple[int, float]:
    start, stop = 0, math.inf
    for cut in cuts:
        if not isinstance(cut.argument, int):
            break
        if cut.step == "skip":
            start += cut.argument
        else:
            stop = min(stop, start + cut.argument)
    return start, stop
