"""Python's rules for attributes and items, as reads and writes of places."""

import collections
import itertools
import threading
import weakref
from collections.abc import Sequence
from types import MappingProxyType, MemberDescriptorType
from typing import Any

import torch

from dataflow.torch.guards.code import innermost_line, is_installed
from dataflow.torch.guards.kinds import (
    Kind,
    class_attribute,
    is_machinery,
    is_mutable_class,
    kind_of,
    members,
    namespace,
    overrides,
    proxied,
    referent,
)
from dataflow.torch.guards.ledger import Ledger
from dataflow.torch.guards.places import MISSING, Attribute, ClassItem, Place, Slot
from dataflow.torch.guards.refusals import DO_IT_OUTSIDE, PASS_IT_IN, once_only

_ARRAY_METADATA = ("shape", "ndim", "dtype", "size")


def is_present(value: Any) -> bool:
    return value is not MISSING


class Access:
    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        self._inherited: dict[tuple[int, str], tuple[type, Place | None]] = {}

    def attribute(self, owner: Any, name: str) -> Place | None:
        """The place that gives the attribute, if it can change. Places passed over are read."""
        kind = kind_of(owner)
        if kind is Kind.ATOM or name == "__dict__":
            if kind is Kind.CLASS or kind is Kind.MODULE:
                self.ledger.adopt_namespace(self._variables(owner), owner.__name__)
            return None
        if kind is Kind.CLASS:
            return self.inherited(owner, name)
        if type(owner) is super:
            return self.above(owner.__thisclass__, owner.__self_class__, name)  # type: ignore[attr-defined]
        if type(owner) in weakref.ProxyTypes and referent(owner) is not owner:
            return self.attribute(referent(owner), name)
        if self.ledger.is_old(owner):
            if kind is Kind.ARRAY and name not in _ARRAY_METADATA:
                self.ledger.read_whole(owner)
            if place := self._own(owner, name):
                if place.get() is not MISSING:
                    return place
                self.ledger.read(place)
        elif kind is Kind.TENSOR or name in (namespace(owner) or ()):
            return None
        return self.inherited(type(owner), name)

    def attribute_target(self, owner: Any, name: str) -> Place | None:
        """The place that `object.__setattr__` would write."""
        if type(owner) in weakref.ProxyTypes:
            owner = referent(owner)
        if not self.ledger.is_old(owner):
            return None
        if kind_of(owner) is Kind.CLASS:
            return ClassItem(owner, self._variables(owner), name)
        return self._own(owner, name)

    def _own(self, owner: Any, name: str) -> Place | None:
        if kind_of(owner) is Kind.MODULE:
            self.ledger.adopt_namespace(vars(owner), vars(owner).get("__name__", ""))
            return self.ledger.item(vars(owner), name)
        found = class_attribute(type(owner), name)
        if type(found) is MemberDescriptorType and is_mutable_class(found.__objclass__):
            return Slot(owner, found, f"{self.ledger.name(owner)}.{name}")
        if hasattr(type(found), "__set__"):
            return None
        if issubclass(type(owner), threading.local):
            plain = not hasattr(type(found), "__get__")
            return Attribute(owner, name, f"{self.ledger.name(owner)}.{name}") if plain else None
        if (own := namespace(owner)) is None or (found and kind_of(owner) is Kind.TENSOR):
            return None
        self.ledger.adopt_namespace(own, self.ledger.name(owner))
        return self.ledger.item(own, name)

    def inherited(self, cls: type, name: str) -> Place | None:
        if (id(cls), name) not in self._inherited:
            self._inherited[id(cls), name] = cls, self._first(cls.__mro__, name)
        return self._inherited[id(cls), name][1]

    def above(self, cls: type, actual: type | None, name: str) -> Place | None:
        """As `super` looks up a name."""
        order = (actual or cls).__mro__
        return self._first(order[order.index(cls) + 1 :], name) if cls in order else None

    def _first(self, classes: Sequence[type], name: str) -> Place | None:
        for cls in classes:
            guarded = is_mutable_class(cls) and not is_machinery(cls) and self.ledger.is_old(cls)
            place = ClassItem(cls, self._variables(cls), name) if guarded else None
            if name in vars(cls):
                return place
            if place:
                self.ledger.read(place)
        return None

    @staticmethod
    def _variables(owner: Any) -> dict[str, Any]:
        return proxied(vars(owner)) if kind_of(owner) is Kind.CLASS else vars(owner)

    def item(self, container: Any, key: Any) -> Place | None:
        """The place that `container[key]` reads. If it is not one place, all are read."""
        if type(container) is MappingProxyType:
            container = proxied(container)
        kind = kind_of(container)
        if kind_of(key) is not Kind.ATOM:
            self.ledger.consume([key])
        if kind in (Kind.CLASS, Kind.MODULE) or not self.ledger.is_old(container):
            return None
        if kind is Kind.DICT:
            return self.ledger.item(container, key) if _is_hashable(key) else None
        if kind is Kind.ARRAY:
            self._read_part(container, key)
        elif kind is Kind.COLLECTION:
            return self._element(container, key)
        elif kind is Kind.OPAQUE and not overrides(container, "__getitem__"):
            self.refuse_opaque(container)
        return None

    def _element(self, items: Any, index: Any) -> Place | None:
        tracked = self.ledger.tracked.get(id(items))
        if isinstance(items, list) and type(index) is int:
            if tracked and not tracked.read and -len(tracked.added) <= index < 0:
                return None
            if not tracked and -len(items) <= index < len(items):
                if index < 0:
                    self.ledger.read(self.ledger.length(items))
                return self.ledger.element(items, index % len(items))
        self.ledger.read_whole(items)
        return None

    def _read_part(self, array: Any, key: Any) -> None:
        """A slice of a large array is guarded alone."""
        parts = key if type(key) is tuple else (key,)
        bounds = [
            (part.start, part.stop, part.step) if type(part) is slice else (part,) for part in parts
        ]
        if all(type(bound) in (int, type(None)) for part in bounds for bound in part):
            self.ledger.read_array(array[*parts, ...], self.ledger.name(array))
        else:
            self.ledger.read_whole(array)

    def load_item(self, container: Any, key: Any) -> Place | None:
        place = self.item(container, key)
        if place and isinstance(container, collections.defaultdict) and place.get() is MISSING:
            self.ledger.read(place)
            self.ledger.write(place)
        return place

    def item_target(self, container: Any, key: Any, value: Any) -> Place | None:
        """The place that `container[key] = value` writes. If it is not one, all may change."""
        kind = kind_of(container)
        if kind in (Kind.ARRAY, Kind.TENSOR):
            self.ledger.consume([value])
        if kind is Kind.COLLECTION and type(key) is slice:
            self.iterate(value)
            self._drop(container, key)
            return None
        place = self.item(container, key)
        if place is None and kind is Kind.COLLECTION:
            self.ledger.read_whole(container)
        return place

    def _drop(self, items: Any, key: Any) -> None:
        if type(key) is slice and key.start is key.stop is key.step is None:
            self.ledger.clear(items)
        else:
            self.ledger.read_whole(items)

    def delete_item(self, container: Any, key: Any) -> None:
        if kind_of(container) is Kind.COLLECTION:
            self._drop(container, key)
        elif place := self.item(container, key):
            self.ledger.ask(is_present, place)
            self.ledger.write(place)

    def contains(self, container: Any, key: Any) -> None:
        if kind_of(container) is Kind.DICT or type(container) is MappingProxyType:
            if place := self.item(container, key):
                self.ledger.ask(is_present, place)
        else:
            self.iterate(container)
            self.ledger.consume([container, key])

    def test(self, value: Any) -> None:
        if kind_of(value) in (Kind.DICT, Kind.COLLECTION):
            if self.ledger.is_old(value):
                self.ledger.ask(bool, self.ledger.length(value))
        elif kind_of(value) in (Kind.ARRAY, Kind.HOLDER):
            self.ledger.consume([value])

    def measure(self, value: Any) -> None:
        if kind_of(value) is Kind.HOLDER:
            self.ledger.consume([value])
        elif kind_of(value) in (Kind.DICT, Kind.COLLECTION) and self.ledger.is_old(value):
            # How much a write or `add` lengthens it depends on what it held.
            if self.ledger.has_writes(value) or id(value) in self.ledger.tracked:
                self.ledger.read_whole(value)
            else:
                self.ledger.read(self.ledger.length(value))

    def iterate(self, value: Any) -> None:
        kind = kind_of(value)
        if kind is Kind.OPAQUE and self.ledger.is_old(value):
            # A library counts so that what it makes has unique ids.
            if type(value) is not itertools.count or not is_installed(innermost_line()[0]):
                self.refuse_opaque(value)
        elif kind is Kind.HOLDER:
            self.ledger.consume([value])
        elif kind is not Kind.ATOM:
            self.ledger.read_whole(value)

    def extend(self, container: Any, items: Any) -> None:
        """Adds the items to an old collection, which is not read if they can be listed."""
        self.iterate(items)
        if kind_of(items) in (Kind.TUPLE, Kind.COLLECTION):
            self.ledger.track(container).added += members(items)
        else:
            self.ledger.read_whole(container)

    def refuse_opaque(self, value: Any) -> None:
        name, cls = self.ledger.name(value), type(value)
        if "random" in f"{cls.__module__}".lower():
            raise once_only(
                f"draws a random number with {name}",
                "Draw it with torch, or outside the function and pass it as an argument.",
            )
        if hasattr(cls, "write"):
            raise once_only(f"uses the file {name}", DO_IT_OUTSIDE)
        if hasattr(cls, "__next__"):
            raise once_only(f"advances the iterator {name}", PASS_IT_IN)
        raise once_only(f"uses {name}, a native {cls.__name__} object", PASS_IT_IN)


def _is_hashable(key: Any) -> bool:
    """A key that is not will fail in the step's own code. Hashing a symbol would fix its value."""
    if kind_of(key) is Kind.TUPLE:
        return all(map(_is_hashable, members(key)))
    return type(key).__hash__ is not None and type(key) is not torch.SymInt
