"""Values that a step leaves behind, kept in a form from which each call can make its own."""

import collections
import gc
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import FunctionType, MemberDescriptorType
from typing import Any

import torch

from dataflow.torch.guards.kinds import (
    CONTAINERS,
    Kind,
    kind_of,
    members,
    namespace,
    native_base,
    refill,
)
from dataflow.torch.guards.ledger import Ledger
from dataflow.torch.guards.places import MISSING, Place, Slot, Term
from dataflow.torch.guards.refusals import DO_IT_OUTSIDE, refusal
from dataflow.torch.guards.symbols import Symbols, nested


@dataclass(frozen=True, slots=True)
class Output:
    """Stands for one of the run's results."""

    index: int


class Sizes(tuple[Any, ...]):
    """Stands for a `torch.Size`, which can hold no `Output`."""


class Templates:
    """Copies of new objects, with an `Output` wherever they held a traced value."""

    def __init__(self) -> None:
        self._copies: dict[int, Any] = {}
        # The first call keeps the step's own objects where it can: a closure may refer to one.
        self._originals: dict[int, Any] = {}

    def maker(
        self, ledger: Ledger, symbols: Symbols, outputs: list[Any]
    ) -> Callable[[Any, tuple[str, int]], Any]:
        """A function from a value, and the line that left it, to its template."""
        memo: dict[int, Any] = {}
        traced: set[int] = set()
        kept = []

        def make(value: Any, line: tuple[str, int]) -> Any:
            kept.append(value)
            if id(value) in memo:
                return memo[id(value)]
            if ledger.is_traced(value):
                _require_plain(value, line)
                memo[id(value)] = Output(len(outputs))
                outputs.append(value)
                traced.add(id(value))
                return memo[id(value)]
            if type(value) is str:
                symbols.require_known(value, line)
            if isinstance(value, Place) or value is MISSING or ledger.is_old(value):
                return value
            if not _can_copy(value):
                _require_untraced(value, ledger, line)
                return value

            def make_part(part: Any) -> Any:
                made = make(part, line)
                if id(part) in traced:
                    traced.add(id(value))
                return made

            copy = _copy(value, make_part, memo)
            self._copies[id(copy)] = copy
            if id(value) not in traced:
                self._originals[id(copy)] = value
            return copy

        return make

    def filler(self, outputs: Sequence[Any]) -> Callable[[Any], Any]:
        """A function from a template to this call's value."""
        memo, self._originals = self._originals, {}

        def fill(template: Any) -> Any:
            if type(template) is Output:
                return outputs[template.index]
            if id(template) not in self._copies:
                return template
            return memo[id(template)] if id(template) in memo else _copy(template, fill, memo)

        return fill


def _can_copy(value: Any) -> bool:
    kind = kind_of(value)
    if kind is Kind.INSTANCE:
        # A bare object has nothing but its identity.
        return native_base(type(value)).__name__ in _COPIED_BASES and type(value) is not object
    return kind in CONTAINERS or kind is Kind.ARRAY


_COPIED_BASES = ("object", "SimpleNamespace")


def _copy(value: Any, convert: Callable[[Any], Any], memo: dict[int, Any]) -> Any:
    """A copy whose parts are converted. None of the value's own code runs."""
    cls, kind = type(value), kind_of(value)
    base = native_base(cls)
    if cls is Term:
        memo[id(value)] = Term(value.function, convert(value.operands))
        return memo[id(value)]
    if kind is Kind.ARRAY:
        copy = value.copy()
    elif cls is torch.Size:
        sizes = [convert(size) for size in value]
        copy = Sizes(sizes) if any(type(size) is Output for size in sizes) else cls(sizes)
    elif cls is Sizes:
        copy = torch.Size(map(convert, value))
    elif kind is Kind.TUPLE:
        copy = base.__new__(cls, [convert(item) for item in members(value)])
    else:
        copy = base.__new__(cls)
    memo[id(value)] = copy
    if base is collections.deque:
        base.__init__(copy, (), value.maxlen)
    elif base is collections.defaultdict:
        base.__init__(copy, value.default_factory)
    if kind is Kind.DICT:
        refill(copy, [(convert(key), convert(item)) for key, item in members(value)])
    elif kind is Kind.COLLECTION:
        refill(copy, [convert(item) for item in members(value)])
    if (own := namespace(value)) and (new := namespace(copy)) is not None:
        new.update({name: convert(item) for name, item in own.items()})
    for owner in cls.__mro__[: cls.__mro__.index(base)]:
        for slot in vars(owner).values():
            if type(slot) is MemberDescriptorType:
                Slot(copy, slot, "").set(convert(Slot(value, slot, "").get()))
    return copy


def _require_plain(traced: Any, line: tuple[str, int]) -> None:
    if isinstance(traced, torch.nn.Parameter):
        raise refusal(
            "creates a parameter", "Create it beforehand, as by calling the model once.", line
        )


def _require_untraced(value: Any, ledger: Ledger, line: tuple[str, int]) -> None:
    held = gc.get_referents(*value.__closure__ or ()) if type(value) is FunctionType else []
    if kind_of(value) in (Kind.HOLDER, Kind.OPAQUE):
        held = gc.get_referents(value)
    if any(map(ledger.is_traced, nested(held))):
        raise refusal(
            f"keeps a {type(value).__name__} that refers to one of its tensors", DO_IT_OUTSIDE, line
        )
