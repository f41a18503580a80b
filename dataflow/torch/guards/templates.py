"""Values that a step leaves behind, kept in a form from which each call can make its own."""

import collections
import functools
import gc
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import CellType, FunctionType, MemberDescriptorType, MethodType, SimpleNamespace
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
from dataflow.torch.guards.places import MISSING, Cell, Place, Slot, Term
from dataflow.torch.guards.refusals import DO_IT_OUTSIDE, refusal
from dataflow.torch.guards.symbols import Symbols, nested

Convert = Callable[[Any], Any]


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
        # The first call fills in the step's own objects, since a library may know one by its id.
        self._originals: dict[int, Any] = {}

    def maker(
        self, ledger: Ledger, symbols: Symbols, outputs: list[Any]
    ) -> Callable[[Any, tuple[str, int]], Any]:
        """A function from a value, and the line that left it, to its template."""
        memo: dict[int, Any] = {}

        def make(value: Any, line: tuple[str, int]) -> Any:
            if id(value) in memo:
                return memo[id(value)]
            if ledger.is_traced(value):
                _require_plain(value, line)
                memo[id(value)] = Output(len(outputs))
                outputs.append(value)
                return memo[id(value)]
            if type(value) is str:
                symbols.require_known(value, line)
            if isinstance(value, Place) or value is MISSING or ledger.is_old(value):
                return value
            if not _can_copy(value):
                _require_untraced(value, ledger, line)
                return value
            copy = _copy(value, functools.partial(make, line=line), memo)
            self._copies[id(copy)], self._originals[id(copy)] = copy, value
            return copy

        return make

    def filler(self, outputs: Sequence[Any]) -> Convert:
        """A function from a template to this call's value."""
        memo: dict[int, Any] = {}
        originals, self._originals = self._originals, {}

        def fill(template: Any) -> Any:
            if type(template) is Output:
                return outputs[template.index]
            if id(template) not in self._copies:
                return template
            if id(template) in memo:
                return memo[id(template)]
            return _copy(template, fill, memo, originals.get(id(template)))

        return fill


def _can_copy(value: Any) -> bool:
    cls, kind = type(value), kind_of(value)
    if kind is Kind.INSTANCE:
        # A bare object has nothing but its identity.
        return native_base(cls) in (object, SimpleNamespace) and cls is not object
    referring = (FunctionType, CellType, MethodType, functools.partial)
    return kind in CONTAINERS or kind is Kind.ARRAY or cls in referring


def _copy(value: Any, convert: Convert, memo: dict[int, Any], into: Any = None) -> Any:
    """A copy whose parts are converted. None of the value's own code runs."""
    shell = _shell(value, convert)
    # A part may have led back to the value.
    if id(value) not in memo:
        is_frozen = kind_of(value) is Kind.TUPLE or type(value) in (Term, functools.partial)
        copy = memo[id(value)] = shell if into is None or is_frozen else into
        if type(value) is not Term:
            _fill(copy, value, convert)
    return memo[id(value)]


def _shell(value: Any, convert: Convert) -> Any:
    """A new object like the value, with only those parts that cannot be set later."""
    cls, base = type(value), native_base(type(value))
    if cls is Term:
        return Term(value.function, tuple(map(convert, value.operands)))
    if cls is torch.Size or cls is Sizes:
        sizes = list(map(convert, value))
        return Sizes(sizes) if any(type(size) is Output for size in sizes) else torch.Size(sizes)
    if kind_of(value) is Kind.TUPLE:
        return base.__new__(cls, list(map(convert, members(value))))
    if kind_of(value) is Kind.ARRAY:
        return value.copy()
    if cls is FunctionType:
        cells = tuple(map(convert, value.__closure__ or ()))
        return FunctionType(value.__code__, value.__globals__, value.__name__, None, cells)
    if cls is MethodType:
        return MethodType(convert(value.__func__), convert(value.__self__))
    if cls is functools.partial:
        keywords = {name: convert(item) for name, item in value.keywords.items()}
        return functools.partial(convert(value.func), *map(convert, value.args), **keywords)
    shell = base.__new__(cls)
    if base is collections.deque:
        base.__init__(shell, (), value.maxlen)
    elif base is collections.defaultdict:
        base.__init__(shell, value.default_factory)
    return shell


def _fill(copy: Any, value: Any, convert: Convert) -> None:
    cls, kind = type(value), kind_of(value)
    if kind is Kind.DICT:
        refill(copy, [(convert(key), convert(item)) for key, item in members(value)])
    elif kind is Kind.COLLECTION:
        refill(copy, list(map(convert, members(value))))
    elif cls is CellType:
        Cell(copy, None, "").set(convert(Cell(value, None, "").get()))
    elif cls is FunctionType:
        for name in ("__defaults__", "__kwdefaults__", "__qualname__", "__module__", "__doc__"):
            setattr(copy, name, convert(getattr(value, name)))
    if cls is not MethodType and (own := namespace(value)) and (new := namespace(copy)) is not None:
        new.update({name: convert(item) for name, item in own.items()})
    for owner in cls.__mro__[: cls.__mro__.index(native_base(cls))]:
        for slot in vars(owner).values():
            if type(slot) is MemberDescriptorType:
                Slot(copy, slot, "").set(convert(Slot(value, slot, "").get()))


def _require_plain(traced: Any, line: tuple[str, int]) -> None:
    if isinstance(traced, torch.nn.Parameter):
        raise refusal(
            "creates a parameter", "Create it beforehand, as by calling the model once.", line
        )


def _require_untraced(value: Any, ledger: Ledger, line: tuple[str, int]) -> None:
    native = kind_of(value) in (Kind.HOLDER, Kind.OPAQUE)
    if native and any(map(ledger.is_traced, nested(gc.get_referents(value)))):
        raise refusal(
            f"keeps a {type(value).__name__} that refers to one of its tensors", DO_IT_OUTSIDE, line
        )
