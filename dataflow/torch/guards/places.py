"""The places in Python's objects that hold a value, and expressions over them."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from dataflow.torch.guards.kinds import members, native_base, refill


class _Missing:
    def __repr__(self) -> str:
        return "nothing"


# The value of a place that holds none.
MISSING = _Missing()


class Place:
    """`read(holder, key, MISSING)` gives the value, and is native where many are checked."""

    __slots__ = ("holder", "identity", "key", "name")
    read: ClassVar[Any]

    def __init__(self, holder: Any, key: Any, name: str) -> None:
        self.holder, self.key = holder, key
        # What the user would call it, such as `model.config.scale`.
        self.name = name
        self.identity: Hashable = type(self).read, id(holder), key

    def get(self) -> Any:
        return type(self).read(self.holder, self.key, MISSING)

    def set(self, value: Any) -> None:
        raise NotImplementedError


class Item(Place):
    """A dict's entry, and so also a global, or an attribute of an ordinary object."""

    __slots__ = ()
    read = dict.get

    def set(self, value: Any) -> None:
        base = native_base(type(self.holder))
        if value is MISSING:
            base.pop(self.holder, self.key, None)
        else:
            base.__setitem__(self.holder, self.key, value)


class ClassItem(Item):
    """A class's own attribute. Python caches lookups, so it is not written through the dict."""

    __slots__ = ("owner",)

    def __init__(self, owner: type, holder: dict[str, Any], key: str) -> None:
        super().__init__(holder, key, f"{owner.__name__}.{key}")
        self.owner = owner

    def set(self, value: Any) -> None:
        if value is not MISSING:
            type.__setattr__(self.owner, self.key, value)
        elif self.key in self.holder:
            type.__delattr__(self.owner, self.key)


class Attribute(Place):
    """A native object's attribute: a thread's local, a function's code, a tensor's flag."""

    __slots__ = ()
    read = getattr

    def set(self, value: Any) -> None:
        if value is not MISSING:
            setattr(self.holder, self.key, value)
        elif hasattr(self.holder, self.key):
            delattr(self.holder, self.key)


class Cell(Place):
    """A closure's variable."""

    __slots__ = ()

    @staticmethod
    def read(holder: Any, key: Any, default: Any) -> Any:
        try:
            return holder.cell_contents
        except ValueError:
            return default

    def set(self, value: Any) -> None:
        if value is MISSING:
            del self.holder.cell_contents
        else:
            self.holder.cell_contents = value


class Slot(Place):
    """One of an object's `__slots__`. The key is its descriptor."""

    __slots__ = ()

    @staticmethod
    def read(holder: Any, key: Any, default: Any) -> Any:
        try:
            return key.__get__(holder)
        except AttributeError:
            return default

    def set(self, value: Any) -> None:
        if value is not MISSING:
            self.key.__set__(self.holder, value)
        elif self.get() is not MISSING:
            self.key.__delete__(self.holder)


class Element(Place):
    """A list's item at an index that is not negative."""

    __slots__ = ()

    @staticmethod
    def read(holder: Any, key: Any, default: Any) -> Any:
        return list.__getitem__(holder, key) if key < list.__len__(holder) else default

    def set(self, value: Any) -> None:
        if self.get() is not MISSING:
            list.__setitem__(self.holder, self.key, value)


class ContextValue(Place):
    __slots__ = ()

    @staticmethod
    def read(holder: Any, key: Any, default: Any) -> Any:
        return holder.get(default)

    def set(self, value: Any) -> None:
        if value is not MISSING:
            self.holder.set(value)


class Probe(Place):
    """What the key, a function, says of the holder."""

    __slots__ = ()

    @staticmethod
    def read(holder: Any, key: Any, default: Any) -> Any:
        return key(holder)


class Length(Place):
    __slots__ = ()

    @staticmethod
    def read(holder: Any, key: Any, default: Any) -> Any:
        return len(holder)


class Contents(Place):
    """All that iterating over a container gives. It is set from `members`."""

    __slots__ = ()

    @staticmethod
    def read(holder: Any, key: Any, default: Any) -> Any:
        return tuple(holder)

    def snapshot(self) -> Any:
        return members(self.holder)

    def set(self, value: Any) -> None:
        refill(self.holder, value)


class ArrayContents(Place):
    __slots__ = ()

    @staticmethod
    def read(holder: Any, key: Any, default: Any) -> Any:
        return holder.shape, holder.dtype, holder.tobytes()

    def set(self, value: Any) -> None:
        shape, dtype, data = value
        np.copyto(self.holder, np.frombuffer(data, dtype).reshape(shape))


@dataclass(frozen=True, slots=True)
class Term:
    """A function of places, other terms and constants.

    `count += 1` and `count % 4 == 0` hold for many values of `count`, where a guard on the value
    would hold for one.
    """

    function: Callable[..., Any]
    operands: tuple[Any, ...]


def evaluate(term: Any) -> Any:
    if isinstance(term, Term):
        return term.function(*map(evaluate, term.operands))
    return term.get() if isinstance(term, Place) else term


def leaves(term: Any) -> Iterator[Any]:
    if isinstance(term, Term):
        for operand in term.operands:
            yield from leaves(operand)
    else:
        yield term


def places_in(term: Any) -> list[Place]:
    return [leaf for leaf in leaves(term) if isinstance(leaf, Place)]


OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "//": operator.floordiv,
    "%": operator.mod,
    "<": operator.lt,
    "<=": operator.le,
    "==": operator.eq,
    "!=": operator.ne,
    ">": operator.gt,
    ">=": operator.ge,
}
OPERATORS |= {f"{symbol}=": OPERATORS[symbol] for symbol in ("+", "-", "*", "/", "//", "%")}
