"""Walks over any directed graph. None recurses, since a chain of ops may be very long."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, TypeVar

T = TypeVar("T")


def reachable(roots: Iterable[T], operands: Callable[[T], Iterable[T]]) -> set[T]:
    """The roots and all their ancestors."""
    found = set(roots)
    pending = list(found)
    while pending:
        fresh = set(operands(pending.pop())) - found
        found |= fresh
        pending += fresh
    return found


def unvisited(
    root: T, is_visited: Callable[[T], bool], operands: Callable[[T], Iterable[T]]
) -> Iterator[T]:
    """The ancestors of `root`, in post-order. The caller must visit each before the next."""
    pending = [root]
    while pending:
        node = pending[-1]
        if is_visited(node):
            pending.pop()
        elif missing := [x for x in operands(node) if not is_visited(x)]:
            pending += missing
        else:
            yield pending.pop()


def topological_order(
    needs: Sequence[Collection[int]], rank: Callable[[int], Any] = int
) -> list[int]:
    """Each number after its `needs`, and otherwise by `rank`. A cycle leaves some out."""
    readers: list[list[int]] = [[] for _ in needs]
    for number, needed in enumerate(needs):
        for earlier in needed:
            readers[earlier].append(number)
    waits, order = list(map(len, needs)), []
    ready = sorted((rank(number), number) for number, count in enumerate(waits) if not count)
    while ready:
        order.append(number := heapq.heappop(ready)[1])
        for reader in readers[number]:
            waits[reader] -= 1
            if not waits[reader]:
                heapq.heappush(ready, (rank(reader), reader))
    return order


def inherited_ranks(needs: Sequence[Collection[int]], ranks: Sequence[float]) -> list[float]:
    """The same ranks, with each item brought forward to just before the first that needs it.

    An item that blocks an earlier one would otherwise let all that is ready overtake them both.
    """
    found = list(ranks)
    pending = [at for at, needed in enumerate(needs) if any(found[x] > found[at] for x in needed)]
    pending.sort(key=found.__getitem__, reverse=True)
    while pending:
        at = pending.pop()
        for x in needs[at]:
            if found[x] > found[at]:
                found[x] = found[at]
                pending.append(x)
    return found
