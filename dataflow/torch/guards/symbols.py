"""Notices where a step would tell a traced value from the one that it stands for."""

from collections.abc import Iterator
from typing import Any

import torch

from dataflow.torch.guards.kinds import CONTAINERS, SYMBOLS, Kind, kind_of, members
from dataflow.torch.guards.refusals import Retrace, refusal
from dataflow.torch.guards.unread import is_unread

_PLAIN = {torch.SymInt: 0, torch.SymFloat: 0.0, torch.SymBool: False}
_FORMAT_OUTSIDE = (
    "Give the value to `print` or a logger as an argument of its own, "
    "or return it and format it outside the function."
)


def nested(value: Any) -> Iterator[Any]:
    """What containers hold, to any depth."""
    waiting, seen = [value], set()
    while waiting:
        value = waiting.pop()
        if kind_of(value) not in CONTAINERS:
            yield value
        elif id(value) not in seen:
            seen.add(id(value))
            waiting += dict.values(value) if isinstance(value, dict) else members(value)


class Symbols:
    def __init__(self, stand_ins: Any) -> None:
        self._stand_ins = [value for value in nested(stand_ins) if type(value) in SYMBOLS]
        # Pieces of text that came of formatting traced values.
        self._marks: set[str] = set()

    def inspected(self, value: Any = None, classes: Any = None) -> None:
        """A symbol is not an instance of `float`, so the step might take another branch."""
        if classes is None and is_unread(value):
            value.read()
        if type(value) in SYMBOLS and self._comes_of_stand_in(value):
            plain = _PLAIN[type(value)]
            if classes is None or isinstance(plain, classes) != isinstance(value, classes):
                raise Retrace

    def formatted(self, value: Any, has_spec: bool) -> None:
        for leaf in nested(value):
            is_symbol = type(leaf) in SYMBOLS
            if is_symbol and self._comes_of_stand_in(leaf):
                raise Retrace
            if is_symbol or kind_of(leaf) is Kind.TENSOR:
                if has_spec and leaf is value:
                    raise refusal("formats a value that is not known yet", _FORMAT_OUTSIDE)
                self._marks.add(str(leaf) if is_symbol else "Tensor(")

    def require_known(self, text: str, line: tuple[str, int]) -> None:
        """Refuses text that outlives the trace and shows a traced value."""
        if any(mark in text for mark in self._marks):
            raise refusal("formats a value that is not known yet", _FORMAT_OUTSIDE, line)

    def _comes_of_stand_in(self, symbol: Any) -> bool:
        names = symbol.node.expr.free_symbols
        return any(names & stand_in.node.expr.free_symbols for stand_in in self._stand_ins)
