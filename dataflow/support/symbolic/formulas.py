"""Compiles sizes, and the guards on them, to a Python function of the symbols' values."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

from dataflow.support.symbolic import polynomials
from dataflow.support.symbolic.example import Condition
from dataflow.support.symbolic.polynomials import Atom
from dataflow.support.symbolic.size import bound, symbols_in, varies, written

# Gives None for sizes that fail a guard.
Formula: TypeAlias = Callable[[Sequence[int]], Any]
# A formula takes microseconds, but so does all of a small step. Callers keep this many results.
REMEMBERED_SIZES = 4096


def compiled(results: Iterable[Any], conditions: Iterable[Condition] = ()) -> Formula:
    """A function that gives a tuple of the results. Each may hold sizes at any depth.

    The conditions are tested in order, so one may rule out a later division by zero.
    """
    writer = _Writer()
    for size, relation in _tightest(conditions):
        writer.lines.append(f"if not {writer.expression(size)} {relation} 0: return None")
    writer.lines.append(f"return {writer.expression(tuple(results))}")
    exec("\n    ".join(("def formula(sizes):", *writer.lines)), writer.names)
    formula: Formula = writer.names["formula"]
    return formula


def _tightest(conditions: Iterable[Condition]) -> list[Condition]:
    """Of bounds that differ only by a constant, the one that implies the others."""
    kept: dict[object, Condition] = {}
    for condition in conditions:
        terms = condition.size.terms
        key = polynomials.without_constant(terms) if condition.relation == ">=" else condition
        other = kept.setdefault(key, condition)
        if polynomials.constant_of(terms) < polynomials.constant_of(other.size.terms):
            kept[key] = condition
    return list(kept.values())


class _Writer:
    """The text holds only ints and names of its own. Any other object is given by a name."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.names: dict[str, Any] = {"bound": bound}
        self._locals: dict[object, str] = {}

    def expression(self, value: Any) -> str:
        if type(value) is int:
            return f"({value})"
        if varies(value):
            return self._local(value.terms, lambda: written(value.terms, self._atom))
        if type(value) is tuple:
            return f"({''.join(f'{self.expression(item)}, ' for item in value)})"
        name = f"given{len(self.names)}"
        self.names[name] = value
        return f"bound({name}, sizes)" if symbols_in(value) else name

    def _atom(self, atom: Atom) -> str:
        def call() -> str:
            if atom.function is None:
                return f"sizes[{atom.arguments[0]}]"
            arguments = list(map(self.expression, atom.arguments))
            if atom.function is operator.floordiv:
                return " // ".join(arguments)
            return f"{self.expression(atom.function)}({', '.join(arguments)})"

        return self._local(atom, call)

    def _local(self, key: object, write: Callable[[], str]) -> str:
        if key not in self._locals:
            if (text := write()).isidentifier():
                return text
            self._locals[key] = f"x{len(self._locals)}"
            self.lines.append(f"{self._locals[key]} = {text}")
        return self._locals[key]
