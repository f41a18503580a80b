"""Removes the copies into and out of loops and arms, by giving both ends one slot where it can.

This is a register allocator's coalescing (Chaitin, 1982). It is what lets a loop update its state
and its stacks in place. A slot may be live under some choices only, so that an arm may overwrite a
value that just the other arm needs.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from dataflow.ir.control import Block
from dataflow.support import switches
from dataflow.support.union_find import DisjointSets
from placement.schedule.program import (
    Buffer,
    End,
    Launch,
    Repeat,
    Role,
    Select,
    Step,
    Value,
    regions_of_steps,
    values_read,
    values_written,
)

# The sets of arms, under any of which a slot is still to be read.
_Ways = frozenset[frozenset[Block]]


def coalesced(
    slots: Sequence[Buffer],
    steps: Sequence[Step],
    overwritable: Mapping[int, list[Value]],
    copies: Collection[int],
) -> list[int]:
    """The slot that stands for each. `copies` are those launches' places among the steps."""
    classes = DisjointSets(len(slots))
    if not switches.enabled("coalescing"):
        return list(range(len(slots)))
    regions = regions_of_steps(steps)
    # A copy that is saved in an inner loop is saved most often.
    moved = sorted(copies, key=lambda at: -len(regions[at]))
    pairs = {at: list(_pairs(steps[at], slots, x)) for at, x in overwritable.items()}
    wanted = [pair for at in moved for pair in pairs[at]]
    overwrites = [pair for at, each in pairs.items() if at not in copies for pair in each]
    conflicts = _conflicts(steps, len(slots), pairs, copies)
    members = [1 << slot for slot in range(len(slots))]
    joined = {slot for pair in wanted for slot in pair}
    for pair in (*wanted, *overwrites):
        one, other = map(classes.find, pair)
        if one == other or joined.isdisjoint(pair):
            continue
        if not (conflicts[one] & members[other] or conflicts[other] & members[one]):
            classes.join(one, other)
            conflicts[one] |= conflicts[other]
            members[one] |= members[other]
            joined.update(pair)
    return [classes.find(slot) for slot in range(len(slots))]


def _pairs(step: Step, slots: Sequence[Buffer], donors: list[Value]) -> Iterator[tuple[int, int]]:
    """Each output of a launch, with each input that it could be written over."""
    for output in step.outputs if isinstance(step, Launch) else ():
        for donor in donors:
            is_alike = (donor.type.dtype, donor.type.size) == (output.type.dtype, output.type.size)
            if is_alike and all(slots[x.buffer].role is Role.TEMPORARY for x in (output, donor)):
                yield output.buffer, donor.buffer


def _conflicts(
    steps: Sequence[Step],
    count: int,
    pairs: Mapping[int, list[tuple[int, int]]],
    copies: Collection[int],
) -> list[int]:
    """For each slot, a bit for every slot that is needed where it is written."""
    conflicts, regions = [0] * count, regions_of_steps(steps)
    counts = {step.number: step.count for step in steps if isinstance(step, Select)}
    at_top: dict[int, dict[int, _Ways]] = {}
    before = None
    while at_top != before:
        before, live, after_loop = dict(at_top), _Live(counts), dict[int, dict[int, _Ways]]()
        for at, step in reversed(list(enumerate(steps))):
            arms = frozenset(block for block in regions[at] if block.arm is not None)
            if isinstance(step, End) and step.block.arm is None:
                after_loop[step.block.number] = dict(live.ways)
                live.include(at_top.get(step.block.number, {}))
            elif isinstance(step, Repeat):
                at_top[step.number] = dict(live.ways)
                live.include(after_loop[step.number])
            elif isinstance(step, Select):
                live.forget_choice(step.number)
            read, written = values_read(step), values_written(step)
            needed = live.under(arms) | _bits(x.buffer for x in written) if written else 0
            for slot in (value.buffer for value in written):
                spared = _bits(donor for output, donor in pairs.get(at, ()) if output == slot)
                conflicts[slot] |= (needed & ~spared if at in copies else needed) | (
                    _bits(x.buffer for x in read) & ~spared
                )
                live.write(slot, arms)
            for value in read:
                live.add(value.buffer, frozenset([arms]))
    return conflicts


class _Live:
    """The slots that are still to be read, as the steps are walked backwards."""

    def __init__(self, counts: Mapping[int, int]) -> None:
        self.ways: dict[int, _Ways] = {}
        self._counts, self._all = counts, 0
        # For each choice, at least the slots whose ways name it.
        self._depending: defaultdict[int, set[int]] = defaultdict(set)

    def under(self, arms: frozenset[Block]) -> int:
        doubtful = (slot for block in arms for slot in self._depending[block.number])
        dead = (x for x in doubtful if not any(_agree(y, arms) for y in self.ways.get(x, ())))
        return self._all & ~_bits(dead)

    def add(self, slot: int, ways: _Ways) -> None:
        self._set(slot, self.ways.get(slot, frozenset()) | ways)

    def include(self, other: Mapping[int, _Ways]) -> None:
        for slot, ways in other.items() - self.ways.items():
            self.add(slot, ways)

    def write(self, slot: int, arms: frozenset[Block]) -> None:
        ways = self.ways.get(slot, ())
        self._set(slot, frozenset(x for way in ways for x in _outside(way, arms, self._counts)))

    def forget_choice(self, number: int) -> None:
        for slot in self._depending.pop(number, ()):
            self._set(slot, frozenset(_before(way, number) for way in self.ways.get(slot, ())))

    def _set(self, slot: int, ways: _Ways) -> None:
        if not ways:
            self.ways.pop(slot, None)
            self._all &= ~(1 << slot)
            return
        self.ways[slot] = frozenset([frozenset()]) if frozenset() in ways else ways
        self._all |= 1 << slot
        for block in (block for way in self.ways[slot] for block in way):
            self._depending[block.number].add(slot)


def _bits(slots: Iterable[int]) -> int:
    return sum(1 << slot for slot in set(slots))


def _before(way: frozenset[Block], choice: int) -> frozenset[Block]:
    return frozenset(block for block in way if block.number != choice)


def _agree(one: frozenset[Block], other: frozenset[Block]) -> bool:
    both = one | other
    return len({block.number for block in both}) == len(both)


def _outside(
    way: frozenset[Block], arms: frozenset[Block], counts: Mapping[int, int]
) -> Iterator[frozenset[Block]]:
    """The parts of `way` in which not all of `arms` are taken."""
    if not _agree(way, arms):
        yield way
        return
    # An inner choice has a higher number, and is made only within the outer arm.
    for block in sorted(arms - way):
        others = (x for x in range(counts[block.number]) if x != block.arm)
        yield from (way | {Block(block.number, other)} for other in others)
        way |= {block}
