"""Values nested in lists, tuples, named tuples and dicts. Dicts are walked by sorted key."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any


def flatten(nested: Any) -> list[Any]:
    """The leaves, in order."""
    leaves: list[Any] = []
    map_leaves(leaves.append, nested)
    return leaves


def map_leaves(change: Callable[[Any], Any], nested: Any) -> Any:
    """The same nesting, with each leaf changed."""
    if isinstance(nested, Mapping):
        changed = {key: map_leaves(change, nested[key]) for key in _keys(nested)}
        return {key: changed[key] for key in nested}
    if isinstance(nested, list | tuple):
        items = [map_leaves(change, item) for item in nested]
        if hasattr(nested, "_fields"):
            return type(nested)(*items)
        return items if isinstance(nested, list) else tuple(items)
    return change(nested)


def pack_as(nested: Any, leaves: Iterable[Any]) -> Any:
    """These leaves, nested as those of `nested` are."""
    remaining = iter(leaves)
    return map_leaves(lambda _: next(remaining), nested)


def outline(nested: Any) -> Hashable:
    """Equal for two values that are nested alike."""
    if isinstance(nested, Mapping):
        return dict, *((key, outline(nested[key])) for key in _keys(nested))
    if isinstance(nested, list | tuple):
        return type(nested), *map(outline, nested)
    return None


def _keys(mapping: Mapping[Any, Any]) -> list[Any]:
    return sorted(mapping, key=str)
