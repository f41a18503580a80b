"""Removes the copies into and out of loops and arms, by giving both ends one slot where it can.

This is a register allocator's coalescing (Chaitin, 1982). It is what lets a loop update its state
and its stacks in place. A slot may be live under some choices only, so that an arm may overwrite a
value that just the other arm needs.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence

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

# For each slot that is still to be read, the sets of arms under any of which it is.
_Live = dict[int, set[frozenset[Block]]]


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
    related = DisjointSets(len(slots))
    for pair in (*wanted, *overwrites):
        related.join(*pair)
    roots = {related.find(slot) for slot, _ in wanted}
    tracked = {slot for slot in range(len(slots)) if related.find(slot) in roots}
    conflicts = _conflicts(steps, tracked, pairs, copies)
    joined = {slot for pair in wanted for slot in pair}
    for pair in (*wanted, *overwrites):
        one, other = map(classes.find, pair)
        if one == other or joined.isdisjoint(pair):
            continue
        if other not in map(classes.find, conflicts[one]):
            classes.join(one, other)
            conflicts[classes.find(one)] = conflicts[one] | conflicts[other]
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
    tracked: set[int],
    pairs: Mapping[int, list[tuple[int, int]]],
    copies: Collection[int],
) -> defaultdict[int, set[int]]:
    """For each tracked slot, those that are live where it is written, and the reverse."""
    conflicts: defaultdict[int, set[int]] = defaultdict(set)
    regions = regions_of_steps(steps)
    counts = {step.number: step.count for step in steps if isinstance(step, Select)}
    at_top: dict[int, _Live] = {}
    before = None
    while at_top != before:
        before, live, after_loop = dict(at_top), _Live(), dict[int, _Live]()
        for at, step in reversed(list(enumerate(steps))):
            arms = frozenset(block for block in regions[at] if block.arm is not None)
            if isinstance(step, End) and step.block.arm is None:
                after_loop[step.block.number] = live
                live = _either(live, at_top.get(step.block.number, {}))
            elif isinstance(step, Repeat):
                at_top[step.number] = live
                live = _either(live, after_loop[step.number])
            elif isinstance(step, Select):
                live = {x: {_before(y, step.number) for y in ways} for x, ways in live.items()}
            read = {x.buffer for x in values_read(step)} & tracked
            written = {x.buffer for x in values_written(step)} & tracked
            needed = (
                {x for x, y in live.items() if any(_agree(z, arms) for z in y)} if written else ()
            )
            for slot in written:
                spared = {donor for output, donor in pairs.get(at, ()) if output == slot}
                others = {*needed, *written, *(read - spared)} - (spared if at in copies else set())
                for other in others - {slot}:
                    conflicts[slot].add(other)
                    conflicts[other].add(slot)
                if left := {x for way in live.pop(slot, ()) for x in _outside(way, arms, counts)}:
                    live[slot] = left
            for slot in read:
                live[slot] = live.get(slot, set()) | {arms}
    return conflicts


def _either(one: _Live, other: _Live) -> _Live:
    return {x: one.get(x, set()) | other.get(x, set()) for x in one.keys() | other.keys()}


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
