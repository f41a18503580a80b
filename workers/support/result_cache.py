"""Results of our own pure functions, kept on disk for later processes.

A result is named by a digest of all that it was made from: its arguments, the switches that are
off, our source files, and the versions of Python and NumPy. It is stored as a pickle, which is
read only from a private folder, only if its digest is right, and only if it names nothing but our
own code and a few functions of numbers.
"""

from __future__ import annotations

import copyreg
import enum
import hashlib
import io
import marshal
import os
import pickle
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Set
from dataclasses import fields, is_dataclass
from functools import cache
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import psutil

from dataflow.core.shapes import TensorType
from dataflow.dtypes import DType
from dataflow.ir.nodes import Node
from dataflow.primitives.elementwise import Function
from dataflow.primitives.sources import Constant
from dataflow.support import switches
from dataflow.support.symbolic.size import Symbolic
from workers.support.disk_cache import DiskCache, cache_folder

_PACKAGES = ("dataflow", "placement", "workers")
_ROOT = Path(__file__).parents[2]
_ATOMS = frozenset({type(None), bool, int, float, str, bytes})
# What a stored result may name besides our own code: NumPy's scalars, and the steps of a formula.
_OTHERS = {
    "numpy": {"dtype", "scalar", "ndarray", "_reconstruct"},
    "builtins": {"range", "min", "max"},
    "_operator": {"floordiv", "getitem"},
}
# What passes make by themselves, such as a zero or a mask of bits, is no larger.
_LARGEST_OWN_CONSTANT = 16
# The system gives a process's start up to a second early.
_CLOCK_ERROR = 1.0


class NotStorableError(Exception):
    """It holds a user's function or data, which no digest can stand for."""


def results_in(name: str, most_bytes: int, most_entries: int) -> DiskCache | None:
    """A folder for results, unless the code that this process runs cannot be identified."""
    return DiskCache(cache_folder() / name, most_bytes, most_entries) if _code_digest() else None


def name_of(facts: object) -> str:
    """The name of the result that is made from these, which are `plain` already."""
    off = [name for name in switches.OPTIMISATIONS if not switches.enabled(name)]
    return digest_of((_code_digest(), off, facts))


def digest_of(facts: Any) -> str:
    # Later versions of marshal's format tell equal objects from identical ones.
    return hashlib.sha256(marshal.dumps(facts, 2)).hexdigest()[:40]


def plain(value: Any) -> Any:
    """Builtin values that are equal in any two processes just if the values are."""
    kind = type(value)
    if kind in _ATOMS:
        return value
    if isinstance(value, tuple | list):
        return tuple([x if type(x) in _ATOMS else plain(x) for x in value])
    if isinstance(value, Function | DType | enum.Enum):
        return kind.__name__, value.name
    if isinstance(value, Symbolic):
        return "Symbolic", repr(value)
    if isinstance(value, Constant):
        return "Constant", plain(value._identity)
    if isinstance(value, np.generic):
        return value.dtype.name, value.tobytes()
    if isinstance(value, Mapping):
        return ["mapping", *sorted(map(plain, value.items()), key=repr)]
    if isinstance(value, Set):
        return ["set", *sorted(map(plain, value), key=repr)]
    if not _is_ours(kind.__module__) or kind is Node:
        raise NotStorableError(kind.__name__)
    if kind is TensorType:
        return value.dtype.name, plain(value.shape)
    parts = [getattr(value, x) for x in _field_names(kind)] if is_dataclass(kind) else _state(value)
    return [kind.__module__, kind.__qualname__, plain(parts)]


def given(*key: object) -> NoReturn:
    """Stands, in a reducer's result, for an object that whoever loads the result already has."""
    raise NotStorableError


def dumps(result: object, reducers: Mapping[type, Callable[[Any], Any]] | None = None) -> bytes:
    file = io.BytesIO()
    pickler = pickle.Pickler(file, 5)
    pickler.dispatch_table = {**copyreg.dispatch_table, np.ndarray: _array, **(reducers or {})}
    try:
        pickler.dump(result)
    except (pickle.PicklingError, RecursionError) as error:
        raise NotStorableError(str(error)) from None
    return file.getvalue()


def loads(data: bytes, find: Callable[..., object] = given) -> Any:
    """The result, or None if the data is not what `dumps` wrote. `find` takes `given`'s place."""
    try:
        return _Reader(io.BytesIO(data), find).load()
    except MemoryError:
        raise
    except Exception:  # Unpickling may raise anything.
        return None


def _array(array: np.ndarray) -> Any:
    if array.size > _LARGEST_OWN_CONSTANT:
        raise NotStorableError("an array")
    return array.__reduce__()


class _Reader(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, find: Callable[..., object]) -> None:
        super().__init__(file)
        self._find = find

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (__name__, given.__name__):
            return self._find
        if name in _OTHERS.get(module.partition(".")[0], ()):
            return super().find_class(module, name)
        if _is_ours(module) and _is_ours((found := super().find_class(module, name)).__module__):
            return found
        raise pickle.UnpicklingError(f"{module}.{name} has no place in a stored result.")


def _is_ours(module: str) -> bool:
    return module.partition(".")[0] in _PACKAGES


@cache
def _field_names(kind: Any) -> list[str]:
    return [each.name for each in fields(kind)]


def _state(value: object) -> object:
    """What pickle would keep of an object. A function has more to it than that."""
    if callable(value):
        raise NotStorableError("a function")
    return value.__getstate__()


@cache
def _code_digest() -> bytes:
    """Empty if a file has changed since this process began, and so perhaps since it was loaded."""
    digest = hashlib.sha256(f"{sys.version} {np.__version__}".encode())
    began, paths = psutil.Process().create_time() + _CLOCK_ERROR, sorted(_source_files())
    try:
        for path in paths:
            with open(path, "rb") as file:
                digest.update(os.fsencode(path.removeprefix(str(_ROOT))) + b"\0" + file.read())
                if began < os.fstat(file.fileno()).st_mtime <= time.time():
                    return b""
    except OSError:
        return b""
    return digest.digest() if paths else b""


def _source_files() -> Iterator[str]:
    for package in _PACKAGES:
        for folder, _, names in os.walk(_ROOT / package):
            yield from (os.path.join(folder, x) for x in names if x.endswith((".py", ".cl")))
