"""Finds any assignment that fits memory, for when the greedy starts do not. Time plays no part."""

from __future__ import annotations

import math
from collections.abc import Iterator
from random import Random

from placement.placer.search.problem import Group, InfeasibleError, Problem

# Each takes about a second at worst. The problem is NP-hard, so there has to be some bound.
_BRANCHES = 150_000
_EXCHANGES = 600_000


def pack(problem: Problem) -> list[int]:
    """A device for each task. Raises InfeasibleError."""
    groups = problem.groups
    needing = [index for index, group in enumerate(groups) if group.memory]
    needing.sort(key=lambda index: (len(groups[index].devices) > 1, -groups[index].memory))
    items = [groups[index] for index in needing]
    found = _backtrack(items, problem.capacity) or _exchange(items, problem.capacity)
    chosen = [min(group.devices, key=group.cost.__getitem__) for group in groups]
    for index, device in zip(needing, found, strict=True):
        chosen[index] = device
    return [chosen[group] for group in problem.group_of]


def _backtrack(items: list[Group], capacity: list[float]) -> list[int] | None:
    """Best fit first, then every other way. None if that takes too long."""
    if not items:
        return None
    room = capacity.copy()
    remaining = [0.0] * (len(items) + 1)
    for index in reversed(range(len(items))):
        remaining[index] = remaining[index + 1] + items[index].memory
    smallest = min(item.memory for item in items)
    # Devices that accept the same items are interchangeable while they have the same room.
    kinds: dict[tuple[bool, ...], int] = {}
    accepted = (tuple(d in item.devices for item in items) for d in range(len(room)))
    kind = [kinds.setdefault(accepts, len(kinds)) for accepts in accepted]

    def options(index: int) -> Iterator[tuple[float, int]]:
        if sum(free for free in room if free >= smallest) < remaining[index]:
            return iter(())
        item = items[index]
        unlike = {(kind[d], room[d]): d for d in item.devices if item.memory <= room[d]}
        return iter(sorted((room[device], device) for device in unlike.values()))

    taken: list[tuple[float, int]] = []
    stack = [options(0)]
    for _ in range(_BRANCHES + len(items)):
        option = next(stack[-1], None)
        if option is None:
            if not taken:
                raise InfeasibleError
            stack.pop()
            free, device = taken.pop()
            room[device] = free
            continue
        room[option[1]] -= items[len(taken)].memory
        taken.append(option)
        if len(taken) == len(items):
            return [device for _, device in taken]
        stack.append(options(len(taken)))
    return None


def _exchange(items: list[Group], capacity: list[float]) -> list[int]:
    """Start overfull, and trade one or two items at a time until nothing overflows."""
    random = Random(0)
    room = capacity.copy()
    held: list[list[int]] = [[] for _ in room]
    for index, item in enumerate(items):
        device = max(item.devices, key=room.__getitem__)
        held[device].append(index)
        room[device] -= item.memory

    def some(device: int, least: int) -> list[int]:
        count = least + int(random.random() * (3 - least)) if held[device] else 0
        return list(dict.fromkeys(random.choices(held[device], k=count)))

    for _ in range(_EXCHANGES):
        if min(room) >= 0:
            chosen = {index: device for device, indices in enumerate(held) for index in indices}
            return [chosen[index] for index in range(len(items))]
        one, other = (int(random.random() * len(room)) for _ in range(2))
        if one == other:
            continue
        given, taken = some(one, 1), some(other, 0)
        shift = sum(items[i].memory for i in given) - sum(items[i].memory for i in taken)
        before = min(room[one], 0) + min(room[other], 0)
        after = min(room[one] + shift, 0) + min(room[other] - shift, 0)
        # A rare small step back gets it out of a corner.
        if after < before - min(room) * 0.2 * math.log(1 - random.random()):
            continue
        moves = [(i, one, other) for i in given] + [(i, other, one) for i in taken]
        if all(target in items[index].devices for index, _, target in moves):
            for index, source, target in moves:
                held[source].remove(index)
                held[target].append(index)
            room[one] += shift
            room[other] -= shift
    raise InfeasibleError(proven=False)
