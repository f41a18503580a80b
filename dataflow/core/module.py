"""An object that knows its variables."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

from dataflow.core.graph import get_default_graph
from dataflow.core.variables import Variable


class Module:
    """Finds the variables and modules among its attributes, in lists, tuples and dicts too.

    Its own variables come first, then each submodule's, in the order they were set.
    """

    def __init__(self, name: str | None = None) -> None:
        self._name = name

    @property
    def name(self) -> str:
        """The name that it was given, or else its class's in snake case."""
        return getattr(self, "_name", None) or snake_case(type(self).__name__)

    @property
    def name_scope(self) -> AbstractContextManager[str]:
        """A name scope of its own, which is the same each time that it is entered."""
        graph = get_default_graph()
        if "_prefix" not in vars(self):
            self._prefix = graph._unique_name(self.name) + "/"
        return graph.name_scope(self._prefix)

    @property
    def variables(self) -> list[Variable]:
        """Its variables and its submodules', each once."""
        return list(self._variables_by_path().values())

    @property
    def trainable_variables(self) -> list[Variable]:
        """Those that training should update."""
        return [variable for variable in self.variables if variable.trainable]

    @property
    def non_trainable_variables(self) -> list[Variable]:
        """The others, such as running statistics."""
        return [variable for variable in self.variables if not variable.trainable]

    @property
    def submodules(self) -> list[Module]:
        """The modules that it holds, at any depth."""
        return [module for _, module in self._tree()][1:]

    def _members(self) -> Iterator[tuple[str, Variable | Module]]:
        """The variables and modules that it holds itself, each after its path."""
        for attribute, value in list(vars(self).items()):
            yield from _found(attribute, value, set())

    def _tree(self) -> Iterator[tuple[str, Module]]:
        """It and its submodules, each once, after the prefix of its members' paths."""
        seen: set[int] = set()
        pending: list[tuple[str, Module]] = [("", self)]
        while pending:
            prefix, module = pending.pop()
            if id(module) not in seen:
                seen.add(id(module))
                yield prefix, module
                inner = [
                    (f"{prefix}{p}/", x) for p, x in module._members() if isinstance(x, Module)
                ]
                pending += reversed(inner)

    def _variables_by_path(self) -> dict[str, Variable]:
        """A path follows attributes, so it is the same for each instance in every process."""
        paths: dict[Variable, str] = {}
        for prefix, module in self._tree():
            for path, member in module._members():
                if isinstance(member, Variable):
                    paths.setdefault(member, prefix + path)
        return {path: variable for variable, path in paths.items()}


def _found(path: str, value: Any, entered: set[int]) -> Iterator[tuple[str, Variable | Module]]:
    if isinstance(value, Variable | Module):
        yield path, value
    elif isinstance(value, list | tuple | Mapping) and id(value) not in entered:
        entered.add(id(value))
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _found(f"{path}/{key}", item, entered)


def snake_case(name: str) -> str:
    """As Keras names things: SimpleRNN is simple_rnn, and Conv2D is conv2d."""
    words = re.sub(r"(?<=[^_])(?=[A-Z][a-z])|(?<=[a-z])(?=[A-Z])", "_", name)
    return words.lower().lstrip("_")
