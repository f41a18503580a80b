"""Makes a module public: `dir` shows its names, and a missing name gets advice.

A package lists its names in `__init__.pyi`, which editors, type checkers and lazy_loader all read.
Each loads when it is first used, so a worker loads only what it runs, and nothing loads Ray or
OpenCL before a Session is wanted.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Mapping
from importlib import import_module
from typing import Any

import lazy_loader

from dataflow.api import missing, upper_layers


def publish(name: str, **elsewhere: str) -> None:
    """Call it with `__name__`. A module with no `__all__` offers all that it has imported.

    `elsewhere` gives the module of each name from a higher layer. It loads on first use.
    """
    namespace = vars(sys.modules[name])
    names = namespace.setdefault(
        "__all__", [x for x in sorted(namespace) if x[0] != "_" and x != "publish"]
    )
    _install(name, names, elsewhere, lambda attribute: missing.refuse(name, attribute))


def publish_stub(name: str, /, unstarred: Collection[str] = (), **elsewhere: str) -> None:
    """The same for a package, whose names are its stub's and those of `elsewhere`.

    A star import leaves out those in `unstarred`.
    """
    namespace = vars(sys.modules[name])
    load, _, names = lazy_loader.attach_stub(name, namespace["__file__"])
    names = sorted([*names, *elsewhere])
    namespace["__all__"] = [x for x in names if x not in unstarred]
    _install(name, names, elsewhere, load)


def _install(
    name: str, names: Collection[str], elsewhere: Mapping[str, str], load: Callable[[str], Any]
) -> None:
    namespace = vars(sys.modules[name])

    def find(attribute: str) -> Any:
        if attribute not in names:
            missing.refuse(name, attribute)
        if attribute not in elsewhere:
            return load(attribute)
        namespace[attribute] = value = _imported(elsewhere[attribute], attribute)
        return value

    namespace.update(__getattr__=find, __dir__=lambda: list(names))


def _imported(source: str, name: str) -> Any:
    """What `from source import name` gives."""
    is_above = source.partition(".")[0] in upper_layers.PACKAGES
    module = upper_layers.load(source) if is_above else import_module(source)
    if missing.is_submodule(module, name):
        return import_module(f"{source}.{name}")
    return getattr(module, name)
