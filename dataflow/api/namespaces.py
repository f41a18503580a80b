"""Makes a module public: `dir` shows its `__all__`, and each name loads when it is first used.

A namespace says where its names live by importing them under `if TYPE_CHECKING:`. Editors and type
checkers read those imports, and so does `publish`, so there is no second table to keep in step.
A worker thus loads only what it runs, and nothing loads Ray or OpenCL before a Session is wanted.
"""

from __future__ import annotations

import ast
import functools
import importlib
import sys
from types import ModuleType
from typing import Any

from dataflow.api import missing, upper_layers


def publish(name: str) -> None:
    """Call it with `__name__`, in a module that has an `__all__`."""
    module = sys.modules[name]

    def find(attribute: str) -> Any:
        if attribute not in module.__all__:
            missing.refuse(name, attribute)
        value = _imported(*promised(module)[attribute])
        setattr(module, attribute, value)
        return value

    vars(module).update(__getattr__=find, __dir__=lambda: list(module.__all__))


@functools.cache
def promised(module: ModuleType) -> dict[str, tuple[str, str]]:
    """For each name imported under `if TYPE_CHECKING:`, its module and its name there."""
    source = vars(module)["__loader__"].get_source(module.__name__)
    blocks = [
        statement.body
        for statement in ast.parse(source).body
        if isinstance(statement, ast.If) and ast.unparse(statement.test) == "TYPE_CHECKING"
    ]
    return {
        alias.asname or alias.name: (statement.module, alias.name)
        for block in blocks
        for statement in block
        if isinstance(statement, ast.ImportFrom) and statement.module
        for alias in statement.names
    }


def _imported(source: str, name: str) -> Any:
    """What `from source import name` gives."""
    is_above = source.partition(".")[0] in ("placement", "workers")
    module = upper_layers.load(source) if is_above else importlib.import_module(source)
    if name not in vars(module) and missing.is_submodule(module, name):
        # A namespace may promise its own submodule, and asking it for that would never end.
        return importlib.import_module(f"{source}.{name}")
    return getattr(module, name)
