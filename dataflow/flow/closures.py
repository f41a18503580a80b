"""Tells whether a copy of a Python function, in another process, would do what it does."""

from __future__ import annotations

import dis
import sys
from collections.abc import Iterator
from functools import lru_cache
from numbers import Number
from pathlib import PurePath
from types import CodeType, FunctionType, ModuleType

_IMMUTABLE = (Number, str, bytes, PurePath, type(None))
_LIBRARIES = sys.stdlib_module_names | {"numpy", "scipy"}
# Through these names, libraries reach state that a program sets: seeds, streams and settings.
_STATEFUL = {"random", "print", "sys", "logging", "warnings", "environ", "getenv", "globals"}
_WRITES_OR_IMPORTS = {"STORE_GLOBAL", "DELETE_GLOBAL", "STORE_DEREF", "DELETE_DEREF", "IMPORT_NAME"}


def immutable_closure(function: object) -> tuple[object, ...] | None:
    """All that a plain function refers to, if that is only immutable values and libraries.

    Otherwise None, since it may read or change an object that the program goes on using.
    """
    if not isinstance(function, FunctionType) or (names := _names(function.__code__)) is None:
        return None
    try:
        values = (
            *(cell.cell_contents for cell in function.__closure__ or ()),
            *(function.__globals__[name] for name in names if name in function.__globals__),
            *(function.__defaults__ or ()),
            *(function.__kwdefaults__ or {}).values(),
        )
    except ValueError:  # A variable of the enclosing function has no value yet.
        return None
    return values if all(map(_is_immutable, values)) else None


def _is_immutable(value: object) -> bool:
    if isinstance(value, ModuleType):
        parts = value.__name__.split(".")
        return parts[0] in _LIBRARIES and _STATEFUL.isdisjoint(parts)
    return isinstance(value, _IMMUTABLE)


@lru_cache(256)
def _names(code: CodeType) -> tuple[str, ...] | None:
    """Its globals and attributes, unless the code alone shows that it shares state."""
    names = {name for each in _nested(code) for name in each.co_names}
    steps = (step.opname for each in _nested(code) for step in dis.get_instructions(each))
    is_stateless = _STATEFUL.isdisjoint(names) and _WRITES_OR_IMPORTS.isdisjoint(steps)
    return tuple(names) if is_stateless else None


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)
