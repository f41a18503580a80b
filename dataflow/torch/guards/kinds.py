"""Sorts objects by how their state is read and changed. None of an object's own code runs."""

import collections
import contextlib
import functools
import gc
import types
import weakref
from collections.abc import Callable
from enum import Enum, auto
from typing import Any

import numpy as np
import torch

from dataflow.torch.guards.code import Role, module_role


class Kind(Enum):
    ATOM = auto()
    TUPLE = auto()
    DICT = auto()
    # A list, set, deque or bytearray.
    COLLECTION = auto()
    ARRAY = auto()
    TENSOR = auto()
    MODULE = auto()
    CLASS = auto()
    FUNCTION = auto()
    # An object whose state is all in its attributes.
    INSTANCE = auto()
    # A native object that only refers to others, such as a bound method or a view of a dict.
    HOLDER = auto()
    # A native object with state that cannot be seen: an iterator, a file, a random generator.
    OPAQUE = auto()


SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)
CONTAINERS = (Kind.TUPLE, Kind.DICT, Kind.COLLECTION)
_PLAIN = frozenset({type(None), bool, int, float, complex, str, bytes, range, slice, type(...)})
_BASES: tuple[tuple[Any, Kind], ...] = (
    ((np.generic, np.dtype, torch.dtype, torch.device, *SYMBOLS), Kind.ATOM),
    (torch.Tensor, Kind.TENSOR),
    (type, Kind.CLASS),
    (types.ModuleType, Kind.MODULE),
    (types.FunctionType, Kind.FUNCTION),
    (dict, Kind.DICT),
    ((tuple, frozenset), Kind.TUPLE),
    ((list, set, collections.deque, bytearray), Kind.COLLECTION),
    (np.ndarray, Kind.ARRAY),
    (weakref.ProxyTypes, Kind.HOLDER),
)
# The packages whose native objects change nothing outside what they refer to.
_STATELESS = frozenset(
    {
        *("builtins", "collections", "datetime", "decimal", "functools", "operator", "re"),
        *("types", "typing", "weakref", "zoneinfo", "_abc", "_contextvars", "_struct", "_thread"),
        *("ml_dtypes", "numpy", "optree", "torch"),
    }
)
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8
# Bounded, since a cache would keep alive every class that a program makes.
_by_class: Callable[[Callable[[Any], Any]], Callable[[Any], Any]] = functools.lru_cache(4096)


def kind_of(value: Any) -> Kind:
    return class_kind(type(value))


@_by_class
def class_kind(cls: type) -> Kind:
    if cls in _PLAIN:
        return Kind.ATOM
    for bases, kind in _BASES:
        if issubclass(cls, bases):
            return kind
    native = native_base(cls)
    if native in (object, types.SimpleNamespace) or native in _PLAIN:
        return Kind.INSTANCE
    modules = [str(base.__module__) for base in cls.__mro__[:-1]]
    if hasattr(native, "__next__") or any(name.startswith("numpy.random") for name in modules):
        return Kind.OPAQUE
    packages = {name.partition(".")[0] for name in modules}
    return Kind.HOLDER if packages & _STATELESS or hasattr(native, "__get__") else Kind.OPAQUE


@_by_class
def native_base(cls: type) -> Any:
    """The nearest base class that is not written in Python."""
    return next(
        base
        for base in cls.__mro__
        if not is_mutable_class(base) or type(vars(base).get("__new__")) is types.BuiltinMethodType
    )


def is_mutable_class(cls: type) -> bool:
    return cls.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE


def is_machinery(cls: type) -> bool:
    return module_role(cls.__module__) in (Role.SKIPPED, Role.MUTED)


def class_attribute(cls: type, name: str) -> Any:
    return next((vars(base)[name] for base in cls.__mro__ if name in vars(base)), None)


def overrides(value: Any, method: str) -> bool:
    """Whether the method is written in Python, so that its own steps will be seen."""
    return type(class_attribute(type(value), method)) is types.FunctionType


def proxied(proxy: Any) -> Any:
    return gc.get_referents(proxy)[0]


def referent(value: Any) -> Any:
    """What a weak reference or proxy stands for. Any other value stands for itself."""
    if type(value) in weakref.ProxyTypes:
        # A proxy hides its referent, but not as the owner of a method. A dead one has none.
        with contextlib.suppress(ReferenceError):
            return value.__repr__.__self__
    return weakref.ref.__call__(value) if issubclass(type(value), weakref.ref) else value


def namespace(value: Any) -> dict[str, Any] | None:
    """The dict that holds the object's own attributes."""
    try:
        found = object.__getattribute__(value, "__dict__")
    except (AttributeError, TypeError):
        return None
    return found if isinstance(found, dict) else None


def members(container: Any) -> list[Any]:
    """A container's items, or a dict's pairs."""
    base = native_base(type(container))
    return list(base.items(container) if issubclass(base, dict) else base.__iter__(container))


def refill(container: Any, items: list[Any]) -> None:
    """The inverse of `members`."""
    base = native_base(type(container))
    base.clear(container)
    if issubclass(base, dict):
        for key, value in items:
            base.__setitem__(container, key, value)
    else:
        (base.update if issubclass(base, set) else base.extend)(container, items)


def same(a: Any, b: Any) -> bool:
    """Whether no program could tell the two apart, except by their identity."""
    if a is b:
        return True
    cls = type(a)
    if cls is not type(b):
        return False
    if issubclass(cls, tuple):
        return len(a) == len(b) and all(map(same, a, b))
    if issubclass(cls, float | complex | np.inexact):
        return repr(a) == repr(b)
    comparable = class_kind(cls) is Kind.ATOM and cls not in SYMBOLS
    return (comparable or cls is types.MethodType) and bool(a == b)
