"""Arguments and results, as a hashable outline and the tensors and numbers that fill it."""

from __future__ import annotations

import copy
import dataclasses
import enum
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Hashable, Mapping, MutableMapping, Sequence
from functools import lru_cache
from pathlib import PurePath
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch

from dataflow.support import nest

# Equal ones are alike in every way.
_VALUES: tuple[type, ...] = (
    type(None),
    bool,
    str,
    bytes,
    complex,
    range,
    frozenset,
    np.generic,
    np.dtype,
    PurePath,
)
_VALUES += (enum.Enum, torch.dtype, torch.device, torch.layout, torch.memory_format)
_NEVER_TAKEN_APART = (type, ModuleType, FunctionType, MethodType, torch.nn.Module)


class Leaf(NamedTuple):
    """The item at an index of one of the lists that go with an outline."""

    kind: str
    at: int


class Constant(NamedTuple):
    type: type
    value: Any


class Container(NamedTuple):
    type: type
    # Those of a mapping's items, and then the names of any attributes.
    keys: tuple[Any, ...]
    attributes: tuple[str, ...]
    items: tuple[Any, ...]
    # What its constructor needs besides, such as a defaultdict's factory.
    extra: Any = None


class Identity:
    """An object that goes through as itself."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and other.value is self.value


def is_container(item: Any) -> bool:
    return _is_container(item.__class__)


@lru_cache(maxsize=1024)
def _is_container(kind: Any) -> bool:
    if issubclass(kind, _NEVER_TAKEN_APART):
        return False
    known = (list, tuple, deque, slice, Mapping, SimpleNamespace)
    return issubclass(kind, known) or dataclasses.is_dataclass(kind)


def has_attributes(item: Any) -> bool:
    return hasattr(item, "__dict__") and not isinstance(item, _NEVER_TAKEN_APART)


def is_batch(item: Any) -> bool:
    """Whether it is a plain holder of tensors."""
    return has_attributes(item) and any(isinstance(x, torch.Tensor) for x in vars(item).values())


def plain(item: Any) -> Hashable:
    return Constant(type(item), item) if isinstance(item, _VALUES) else Identity(item)


def contents(item: Any) -> tuple[tuple[Any, ...], tuple[str, ...], list[Any]]:
    """A container's keys, the names of its attributes, and what those and its items hold."""
    kind = type(item)
    if kind is slice:
        return (), (), [item.start, item.stop, item.step]
    if isinstance(item, Mapping) and not isinstance(item, dict):
        # A tokenizer's output has attributes that are new for each batch, and of no use here.
        return tuple(item), (), list(item.values())
    attributes = getattr(item, "__dict__", {})
    if dataclasses.is_dataclass(item):
        slots = (
            x.name for x in dataclasses.fields(item) if x.name in getattr(kind, "__slots__", ())
        )
        attributes = attributes | {name: getattr(item, name) for name in slots}
    keys, items = (), list(item) if isinstance(item, list | tuple | deque) else []
    if isinstance(item, dict):
        keys, items = tuple(item), list(item.values())
    return keys, tuple(attributes), [*items, *attributes.values()]


def outlined(item: Any, visit: Callable[[Any, int], Hashable], depth: int) -> Container:
    depth = nest.deeper(depth)
    if (kind := type(item)) is tuple or kind is list:
        return Container(kind, (), (), tuple([visit(x, depth) for x in item]))
    if kind is dict:
        return Container(dict, tuple(item), (), tuple([visit(x, depth) for x in item.values()]))
    keys, attributes, items = contents(item)
    extra = None
    if isinstance(item, defaultdict | deque):
        extra = item.maxlen if isinstance(item, deque) else item.default_factory
    return Container(type(item), keys, attributes, tuple([visit(x, depth) for x in items]), extra)


def built(outline: Any, leaves: Mapping[str, Sequence[Any]], made: list[Any] | None = None) -> Any:
    """`made` gets each container, after those inside it."""
    kind = type(outline)
    if kind is Leaf:
        return leaves[outline.kind][outline.at]
    if kind is not Container:
        return (
            copy.copy(outline.value) if type(outline.value) in (set, np.ndarray) else outline.value
        )
    result = _container(outline, [built(x, leaves, made) for x in outline.items])
    if made is not None:
        made.append(result)
    return result


def _container(outline: Container, values: list[Any]) -> Any:
    kind: Any = outline.type
    items = values[: len(values) - len(outline.attributes)]
    if kind is slice:
        return slice(*items)
    if kind is tuple or kind is list:
        return kind(items)
    if kind is dict:
        return dict(zip(outline.keys, items, strict=True))
    if issubclass(kind, tuple):
        result = kind._make(items) if hasattr(kind, "_make") else kind(items)
    elif issubclass(kind, Mapping) and not issubclass(kind, dict):
        try:
            return kind(dict(zip(outline.keys, items, strict=True)))
        except TypeError:
            return dict(zip(outline.keys, items, strict=True))
    else:
        # Its own constructor might take other arguments, or work on the values.
        result = kind.__new__(kind)
        if isinstance(result, defaultdict):
            result.default_factory = outline.extra
        elif isinstance(result, deque):
            deque.__init__(result, (), outline.extra)
    _fill(result, outline, values)
    return result


def refill(container: Any, outline: Container, leaves: Mapping[str, Sequence[Any]]) -> None:
    """Give a caller's container the contents that the function left in its copy."""
    values = [built(x, leaves) for x in outline.items]
    if isinstance(container, list | deque | MutableMapping):
        container.clear()
    if isinstance(container, dict) or not isinstance(container, Mapping):
        getattr(container, "__dict__", {}).clear()
    _fill(container, outline, values)


def _fill(container: Any, outline: Container, values: list[Any]) -> None:
    count = len(values) - len(outline.attributes)
    if isinstance(container, list | deque):
        container.extend(values[:count])
    elif isinstance(container, MutableMapping):
        base = next((x for x in (OrderedDict, dict) if isinstance(container, x)), type(container))
        for key, value in zip(outline.keys, values, strict=False):
            base.__setitem__(container, key, value)  # type: ignore[index]
    for name, value in zip(outline.attributes, values[count:], strict=True):
        object.__setattr__(container, name, value)
