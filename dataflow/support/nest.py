"""Values nested in lists, tuples, named tuples and dicts. Dicts are walked by sorted key."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping
from functools import lru_cache
from typing import Any

from dataflow.support import limits

_SEQUENCES = (list, tuple)


def flatten(nested: Any, depth: int = 0) -> list[Any]:
    """The leaves, in order."""
    if isinstance(nested, _SEQUENCES):
        depth = deeper(depth)
        return [leaf for item in nested for leaf in flatten(item, depth)]
    if _is_mapping(nested.__class__):
        depth = deeper(depth)
        return [leaf for key in _keys(nested) for leaf in flatten(nested[key], depth)]
    return [nested]


def map_leaves(change: Callable[[Any], Any], nested: Any, depth: int = 0) -> Any:
    """The same nesting, with each leaf changed."""
    if _is_mapping(nested.__class__):
        depth = deeper(depth)
        changed = {key: map_leaves(change, nested[key], depth) for key in _keys(nested)}
        return {key: changed[key] for key in nested}
    if isinstance(nested, _SEQUENCES):
        depth = deeper(depth)
        items = [map_leaves(change, item, depth) for item in nested]
        if hasattr(nested, "_fields"):
            return type(nested)(*items)
        return items if isinstance(nested, list) else tuple(items)
    return change(nested)


def pack_as(nested: Any, leaves: Iterable[Any]) -> Any:
    """These leaves, nested as those of `nested` are."""
    remaining = iter(leaves)
    return map_leaves(lambda _: next(remaining), nested)


def paired(nested: Any, value: Any, misfit: Callable[[Any], Exception]) -> list[tuple[Any, Any]]:
    """Each leaf of `nested`, with the part of `value` in its place, which may be a list itself."""
    if _is_mapping(nested.__class__):
        if not isinstance(value, Mapping) or value.keys() != nested.keys():
            raise misfit(value)
        return [pair for key in _keys(nested) for pair in paired(nested[key], value[key], misfit)]
    if not isinstance(nested, _SEQUENCES):
        return [(nested, value)]
    if not isinstance(value, _SEQUENCES) or len(value) != len(nested):
        raise misfit(value)
    return [pair for a, b in zip(nested, value, strict=True) for pair in paired(a, b, misfit)]


def outline(nested: Any, depth: int = 0) -> Hashable:
    """Equal for two values that are nested alike."""
    if _is_mapping(nested.__class__):
        depth = deeper(depth)
        return dict, *((key, outline(nested[key], depth)) for key in _keys(nested))
    if isinstance(nested, _SEQUENCES):
        depth = deeper(depth)
        return type(nested), *(outline(item, depth) for item in nested)
    return None


def deeper(depth: int) -> int:
    """The depth of a container's items. One that holds itself passes the limit too."""
    if depth == limits.NESTING.most:
        raise limits.NESTING.passed_by("The nesting of a value")
    return depth + 1


@lru_cache
def _is_mapping(kind: Any) -> bool:
    """A small model's step walks its batch and results, and the abstract test is the slow part."""
    return issubclass(kind, Mapping)


def _keys(mapping: Mapping[Any, Any]) -> list[Any]:
    return sorted(mapping, key=str)
