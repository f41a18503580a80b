"""Values in the driver's memory: arrays that know their batch axis, and persistent lists."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

# Beyond this many versions apart, two lists are better off with a table each.
_LONGEST_DETOUR = 32


class _Batch(np.ndarray):
    axis: int | None = None


def with_batch(array: np.ndarray, axis: int | None) -> np.ndarray:
    """The array, marked as holding the batch along an axis, for a strategy to split again."""
    if axis is None:
        return array
    marked = array.view(_Batch)
    marked.axis = axis
    return marked


def batch_axis(value: Any) -> int | None:
    return value.axis if type(value) is _Batch else None


def signature(value: Any) -> Hashable:
    """All of a value that lowering looks at without asking."""
    kind = type(value)
    if kind is np.ndarray:
        return value.dtype, value.shape
    if kind is _Batch:
        return value.dtype, value.shape, value.axis
    return Items if kind is Items else value


class Items:
    """A list that never changes, yet gives a changed version of itself in constant time.

    The versions share one table, which belongs to the one used last. Each other one records how it
    differs from its neighbour (Baker's rerooting, 1978). An element that is None is missing.
    """

    __slots__ = ("_differences", "_neighbour", "_table")

    def __init__(self, table: dict[int, Any] | None = None) -> None:
        self._table = table or {}
        self._neighbour: Items | None = None
        self._differences: Mapping[int, Any] = {}

    def table(self) -> dict[int, Any]:
        """Its elements by position, until another version is used."""
        if self._neighbour is None:
            return self._table
        path, root = [], self
        while root._neighbour is not None:
            path.append(root)
            root = root._neighbour
        if len(path) > _LONGEST_DETOUR:
            table = dict(root._table)
            for version in reversed(path):
                table.update(version._differences)
            self._table, self._neighbour = table, None
        else:
            for version in reversed(path):
                root._pass_to(version, version._differences)
                root = version
        return self._table

    def changed(self, changes: Mapping[int, Any]) -> Items:
        if not self.table():
            return Items(dict(changes))
        successor = Items()
        self._pass_to(successor, changes)
        return successor

    def __add__(self, other: Items) -> Items:
        small, large = (self, other) if len(self.table()) < len(other.table()) else (other, self)
        terms = {at: item for at, item in small.table().items() if item is not None}
        table = large.table()
        return large.changed(
            {at: x if table.get(at) is None else _sum(table[at], x) for at, x in terms.items()}
        )

    def _pass_to(self, version: Items, changes: Mapping[int, Any]) -> None:
        table = self._table
        self._differences = {at: table.get(at) for at in changes}
        table.update(changes)
        self._table, self._neighbour = {}, version
        version._table, version._neighbour, version._differences = table, None, {}


def _sum(a: Any, b: Any) -> Any:
    return a + b if type(a) is Items else with_batch(np.asarray(a + b), batch_axis(a))
