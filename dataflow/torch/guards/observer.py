"""Turns the instructions that a step runs into entries of its ledger."""

import builtins
import functools
import signal
from types import FrameType
from typing import Any

import torch

from dataflow.errors import UnimplementedError
from dataflow.torch.guards.access import Access
from dataflow.torch.guards.bytecode import Site, Use, local_names
from dataflow.torch.guards.calls import Calls
from dataflow.torch.guards.code import is_installed
from dataflow.torch.guards.frames import FrameReader
from dataflow.torch.guards.kinds import (
    SYMBOLS,
    Kind,
    class_attribute,
    kind_of,
    members,
    namespace,
    overrides,
    same,
)
from dataflow.torch.guards.ledger import Ledger
from dataflow.torch.guards.places import MISSING, OPERATORS, Cell, Item, Place, Term, leaves
from dataflow.torch.guards.refusals import Retrace, refusal
from dataflow.torch.guards.symbols import Symbols, nested
from dataflow.torch.internals import DisableTorchFunction

_NUMBERS = (int, float)
# A loop that adds to a counter would build a term too deep to evaluate.
_MOST_LEAVES = 32
# In place of a slot, for a value on its way to a store.
_STORED = -1


class Observer:
    """A method for each action of `bytecode.Site`, which takes the site's operands."""

    def __init__(self, ledger: Ledger, symbols: Symbols) -> None:
        self._ledger, self._symbols = ledger, symbols
        self._access = Access(ledger)
        self.calls = Calls(self._access, symbols)
        self._reader = FrameReader()
        # By frame and slot, the term and the value of each number whose use is not yet known.
        self._terms: dict[tuple[int, int], tuple[Any, Any]] = {}
        handlers = map(signal.getsignal, signal.valid_signals())
        self._signal_handlers = {id(_first_code(x)) for x in handlers if callable(x)}
        self._filling: tuple[Any, Any] | None = None
        # Caches that hold traced values, which are of no use after the trace.
        self.tainted_caches: list[Any] = []
        # The first error raised into the step, which may have caught it.
        self.error: Exception | None = None

    def enter(self, frame: FrameType) -> bool:
        code, memoised = frame.f_code, self.calls.memoised
        if id(code) in self._signal_handlers:
            return False
        if memoised and code is _first_code(memoised[0].__wrapped__):
            self._filling, self.calls.memoised = memoised, None
            return False
        self._ledger.adopt_namespace(frame.f_globals, "")
        if code.co_cellvars:
            for slot, name in enumerate(local_names(code)):
                if name in code.co_cellvars:
                    self._ledger.new_cells.update(
                        map(id, self._reader.slots(frame, slot, slot + 1))
                    )
        return True

    def unmute(self, result: Any) -> None:
        if self._filling:
            (cache, arguments), self._filling = self._filling, None
            if any(map(self._ledger.is_traced, nested([result, arguments]))):
                self.tainted_caches.append(cache)
            else:
                self._ledger.adopt(result, f"{cache.__name__}()")

    def reach(self, frame: FrameType, site: Site) -> None:
        self.calls.memoised = None
        operands = self._reader.slots(frame, site.first, site.end)
        try:
            with DisableTorchFunction():
                getattr(self, site.action)(frame, site, *operands)
        except (UnimplementedError, Retrace) as error:
            self.error = self.error or error
            raise

    def finish(self) -> None:
        for place, before, line in self.calls.scripts:
            if not same(place.get(), before):
                raise refusal(f"changes {place.name}", "Use the module without TorchScript.", line)
        for term, _ in self._terms.values():
            self._ledger.rely_on_places(term)
        if self.calls.assigning:
            self._ledger.rely_on_places(self.calls.assigning[1])

    def load_global(self, frame: FrameType, site: Site) -> None:
        name = site.detail
        if name in frame.f_globals:
            self._load(frame, site, self._ledger.item(frame.f_globals, name))
        elif not is_installed(frame.f_code.co_filename):
            self._ledger.read(self._ledger.item(frame.f_globals, name))
            self._ledger.read(Item(vars(builtins), name, name))

    def store_global(self, frame: FrameType, site: Site) -> None:
        self._store(frame, self._ledger.item(frame.f_globals, site.detail))

    def load_cell(self, frame: FrameType, site: Site, cell: Any) -> None:
        self._load(frame, site, self._cell(frame, site, cell))

    def store_cell(self, frame: FrameType, site: Site, cell: Any) -> None:
        self._store(frame, self._cell(frame, site, cell))

    def _cell(self, frame: FrameType, site: Site, cell: Any) -> Place | None:
        # An inlined comprehension makes its cells after the frame has started.
        if site.detail not in frame.f_code.co_freevars:
            self._ledger.new_cells.add(id(cell))
        return Cell(cell, None, site.detail) if self._ledger.is_old(cell) else None

    def load_attribute(self, frame: FrameType, site: Site, owner: Any) -> None:
        self._load(frame, site, self._access.attribute(owner, site.detail))

    def load_inherited(self, frame: FrameType, site: Site, cls: Any, owner: Any) -> None:
        if kind_of(cls) is Kind.CLASS:
            actual = owner if kind_of(owner) is Kind.CLASS else type(owner)
            self._load(frame, site, self._access.above(cls, actual, site.detail))

    def store_attribute(self, frame: FrameType, site: Site, owner: Any) -> None:
        place = self._access.attribute_target(owner, site.detail)
        if not overrides(owner, "__setattr__"):
            self._store(frame, place)
            return
        # That method's own store will be seen. A module's is known to keep a number as it is.
        is_module = class_attribute(type(owner), "__setattr__") is torch.nn.Module.__setattr__
        if place and is_module and (pending := self._terms.pop((id(frame), _STORED), None)):
            self.calls.assigning = place, pending[0]
        self._store(frame, None)

    def load_item(self, frame: FrameType, site: Site, container: Any, key: Any) -> None:
        self._load(frame, site, self._access.load_item(container, key))

    def store_item(self, frame: FrameType, site: Site, value: Any, holder: Any, key: Any) -> None:
        native = not overrides(holder, "__setitem__")
        self._store(frame, self._access.item_target(holder, key, value) if native else None)

    def store_slice(
        self, frame: FrameType, site: Site, value: Any, holder: Any, *ends: Any
    ) -> None:
        self.store_item(frame, site, value, holder, slice(*ends))

    def delete_item(self, frame: FrameType, site: Site, container: Any, key: Any) -> None:
        if not overrides(container, "__delitem__"):
            self._access.delete_item(container, key)

    def contains(self, frame: FrameType, site: Site, key: Any, container: Any) -> None:
        self._access.contains(container, key)

    def test(self, frame: FrameType, site: Site, value: Any) -> None:
        self._access.test(value)

    def iterate(self, frame: FrameType, site: Site, *values: Any) -> None:
        for value in values:
            self._access.iterate(value)

    def match_class(self, frame: FrameType, site: Site, subject: Any, cls: Any, names: Any) -> None:
        self._symbols.inspected(subject, cls)
        for name in (*getattr(cls, "__match_args__", ()), *names):
            self._load(frame, site, self._access.attribute(subject, name))
        self._ledger.read_whole(namespace(subject))

    def format(self, frame: FrameType, site: Site, value: Any, spec: str = "") -> None:
        self._symbols.formatted(value, bool(spec))
        self._ledger.consume([value])

    def call(self, frame: FrameType, site: Site, function: Any, *args: Any) -> None:
        keywords = site.detail
        if keywords is None:
            keywords, args = args[-1], args[:-1]
        positional = len(args) - len(keywords)
        kwargs = dict(zip(keywords, args[positional:], strict=True))
        self.calls.call(function, args[:positional], kwargs)

    def call_unpacked(
        self, frame: FrameType, site: Site, function: Any, args: Any, kwargs: Any = None
    ) -> None:
        self._access.iterate(args)
        listed = members(args) if kind_of(args) in (Kind.TUPLE, Kind.COLLECTION) else []
        self.calls.call(function, listed, kwargs if type(kwargs) is dict else {})

    def operate(self, frame: FrameType, site: Site, left: Any, right: Any) -> None:
        if self._terms and self._extend_term(frame, site, (left, right)):
            return
        if site.detail == "+=" and type(left) is list and self._ledger.is_old(left):
            self._access.extend(left, right)
            return
        if site.detail == "%" and type(left) is str:
            for value in right if type(right) is tuple else (right,):
                self._symbols.formatted(value, "%s" not in left and "%r" not in left)
        self._ledger.consume((left, right))

    def _extend_term(self, frame: FrameType, site: Site, values: tuple[Any, Any]) -> bool:
        """Applies the operator to the terms among its operands, if there are any and it can."""
        held = [self._terms.pop((id(frame), site.first + side), None) for side in (0, 1)]
        if not any(held):
            return False
        pairs = list(zip(held, values, strict=True))
        operands = tuple(entry[0] if entry else value for entry, value in pairs)
        function = OPERATORS.get(site.detail)
        traced = any(type(value) in SYMBOLS for value in values)
        if (
            function is None
            or any(type(value) not in (*_NUMBERS, *SYMBOLS) for value in values)
            or any(entry and not same(entry[1], value) for entry, value in pairs)
            or (traced and site.use is not Use.STORE)
            or sum(1 for operand in operands for _ in leaves(operand)) > _MOST_LEAVES
        ):
            for operand in operands:
                self._ledger.rely_on(operand)
            return False
        try:
            value = MISSING if traced else function(*values)
        except ArithmeticError:
            self._ledger.rely_on_places(Term(function, operands))
            return False
        self._hold(frame, site, Term(function, operands), value)
        return True

    def _load(self, frame: FrameType, site: Site, place: Place | None) -> None:
        if place is None:
            return
        value = place.get() if site.use is not Use.ANY else None
        if site.use is Use.ARITHMETIC and type(value) in (*_NUMBERS, *SYMBOLS):
            if (term := self._ledger.term_for(place)) is not None:
                self._hold(frame, site, term, value)
        elif site.use is Use.APPEND and type(value) is list:
            self._ledger.append_through(place, value)
        else:
            self._ledger.read(place)

    def _hold(self, frame: FrameType, site: Site, term: Any, value: Any) -> None:
        if site.use not in (Use.ARITHMETIC, Use.STORE):
            self._ledger.rely_on(term)
            return
        key = id(frame), site.result if site.use is Use.ARITHMETIC else _STORED
        # An exception may have cut short the expression that was there.
        if key in self._terms:
            self._ledger.rely_on_places(self._terms[key][0])
        self._terms[key] = term, value

    def _store(self, frame: FrameType, place: Place | None) -> None:
        term, _ = self._terms.pop((id(frame), _STORED), (None, None))
        if place is not None:
            self._ledger.write(place, term)
        elif term is not None:
            self._ledger.rely_on(term)


def _first_code(function: Any) -> Any:
    """The code that a call of it runs first, if that is Python's."""
    while isinstance(function, functools.partial):
        function = function.func
    method = class_attribute(type(function), "__call__")
    return getattr(function, "__code__", None) or getattr(method, "__code__", None)
