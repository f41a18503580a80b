"""Tells whether a copy of a Python function, in another process, would do what it does."""

from __future__ import annotations

import dis
import sys
from collections.abc import Iterator
from functools import lru_cache
from numbers import Number
from pathlib import PurePath
from types import CodeType, FunctionType, ModuleType

from dataflow.core.origin import Origin

_IMMUTABLE = (Number, str, bytes, type(None))
_LIBRARIES = sys.stdlib_module_names | {"numpy", "scipy"}
# Through these names, libraries reach state that a program sets: seeds, streams and settings.
_STATEFUL = {"random", "print", "input", "sys", "logging", "warnings", "environ", "getenv"}
# Through these, a function reaches any name at all.
_STATEFUL |= {"globals", "eval", "exec", "__import__", "importlib", "builtins"}
# These take paths, which mean the files of the program's own host and working directory.
_STATEFUL |= {"open", "Path", "pathlib", "path", "glob", "listdir", "getcwd", "shutil", "io"}
_STATEFUL |= {"load", "loadtxt", "genfromtxt", "fromfile", "save", "savez", "savetxt", "tofile"}
_WRITES_OR_IMPORTS = {"STORE_GLOBAL", "DELETE_GLOBAL", "STORE_DEREF", "DELETE_DEREF", "IMPORT_NAME"}


def names_a_host(origin: Origin) -> bool:
    """A pin to a mere device asks for no other process, since scripts put whole models in one."""
    request = origin.request
    return request is not None and not request.soft and request.name.task is not None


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
    return value.is_absolute() if isinstance(value, PurePath) else isinstance(value, _IMMUTABLE)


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
