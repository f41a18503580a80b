"""Finds and replaces the leaves of one class in nested tuples, mappings and dataclasses."""

from __future__ import annotations

import copy
import dataclasses
import operator
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, TypeVar

T = TypeVar("T")

_PLAIN = frozenset([int, str, bool, float, type(None)])


def leaves(value: Any, kind: type[T]) -> Iterator[T]:
    pending, seen = [value], dict[int, Any]()
    while pending:
        item = pending.pop()
        if type(item) in _PLAIN or id(item) in seen:
            continue
        seen[id(item)] = item
        if isinstance(item, kind):
            yield item
        else:
            pending += _parts(item)


class Replacer:
    """What holds no such leaf stays the same object, and what was shared stays shared.

    It recurses, so a long chain must be met from its far end, as the nodes of a computation are.
    """

    def __init__(self, kind: type[T], change: Callable[[T], Any]) -> None:
        self._kind, self._change = kind, change
        # Each original is held, so that its id stays its own.
        self._done: dict[int, tuple[Any, Any]] = {}

    def __call__(self, value: Any) -> Any:
        if type(value) in _PLAIN:
            return value
        if id(value) not in self._done:
            self._done[id(value)] = value, self._replaced(value)
        return self._done[id(value)][1]

    def _replaced(self, value: Any) -> Any:
        if isinstance(value, self._kind):
            return self._change(value)
        old = _parts(value)
        new = list(map(self, old))
        if all(map(operator.is_, old, new)):
            return value
        if isinstance(value, dict):
            changed = copy.copy(value)
            changed.clear()
            changed.update(zip(new[: len(value)], new[len(value) :], strict=True))
            return changed
        if names := _fields(value.__class__):
            return type(value)(**dict(zip(names, new, strict=True)))
        return getattr(value, "_make", type(value))(new)


def _parts(value: Any) -> list[Any]:
    if isinstance(value, tuple | list | set | frozenset):
        return list(value)
    if isinstance(value, dict):
        return [*value, *value.values()]
    return [getattr(value, name) for name in _fields(value.__class__)]


@cache
def _fields(kind: type) -> tuple[str, ...]:
    is_data = dataclasses.is_dataclass(kind)
    return tuple(field.name for field in dataclasses.fields(kind) if field.init) if is_data else ()
