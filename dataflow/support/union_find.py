"""Disjoint sets of the numbers below a count."""

from __future__ import annotations


class DisjointSets:
    def __init__(self, count: int) -> None:
        self._parent = list(range(count))

    def find(self, item: int) -> int:
        parent = self._parent
        while parent[item] != item:
            parent[item] = parent[parent[item]]
            item = parent[item]
        return item

    def join(self, kept: int, other: int) -> int:
        """Merge two items' sets. The root of the first stands for both."""
        root = self._parent[self.find(other)] = self.find(kept)
        return root

    def sets(self) -> list[list[int]]:
        """Each set in ascending order, listed by its least item."""
        members: dict[int, list[int]] = {}
        for item in range(len(self._parent)):
            members.setdefault(self.find(item), []).append(item)
        return list(members.values())
