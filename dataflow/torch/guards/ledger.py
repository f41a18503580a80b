"""What a trace has read and written of the objects that were there before it.

An object is *old* if the step reached it from its arguments, its globals or another old object.
All others were made by the step, as they will be by each call, and need no guard. A place that
the step wrote before reading it needs none either.
"""

import gc
import os
import weakref
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from types import CellType, FunctionType, SimpleNamespace
from typing import Any

import torch

from dataflow.torch.guards.code import Role, innermost_line, is_installed, module_role, users_line
from dataflow.torch.guards.kinds import (
    CONTAINERS,
    SYMBOLS,
    Kind,
    is_machinery,
    kind_of,
    members,
    namespace,
    referent,
)
from dataflow.torch.guards.places import (
    ArrayContents,
    Attribute,
    Contents,
    Element,
    Item,
    Length,
    Place,
    Term,
    leaves,
    places_in,
)
from dataflow.torch.guards.refusals import refusal
from dataflow.torch.internals import DisableTorchFunction

# A module's attributes are kept in these, and are named without them.
_MODULE_DICTS = ("_modules", "_parameters", "_buffers")
_OPTIMISERS = os.path.dirname(torch.optim.__file__)
_TENSOR_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")
# A list this short may hold loss weights or a recurrent state, so each item is a place.
_SHORT_LIST = 16


@dataclass(slots=True)
class Write:
    place: Place
    before: Any
    line: tuple[str, int]
    # The new value in terms of the values before the call, if it is known so.
    term: Any = None


@dataclass(slots=True)
class Tracked:
    """An old container that the step used as a whole."""

    place: Contents
    before: list[Any]
    read: bool = False
    # Emptied before anything was read from it.
    cleared: bool = False
    added: list[Any] = field(default_factory=list)


class Ledger:
    def __init__(self, is_traced: Callable[[Any], bool]) -> None:
        self._is_stand_in = is_traced
        self.reads: dict[Hashable, Place] = {}
        # Terms whose values the step relied on, where it did not on those of their places.
        self.conditions: dict[Term, None] = {}
        self.writes: dict[Hashable, Write] = {}
        self.tracked: dict[int, Tracked] = {}
        # Every place that may have changed and its value before, in order.
        self.journal: list[tuple[Place, Any]] = []
        # Places whose values reach the step as inputs.
        self.supplied: set[Hashable] = set()
        # By a list's id, the place from which it was taken only to be appended to.
        self.appended_through: dict[int, Place] = {}
        # Places that a deferred call will change, with that call's name.
        self.outdated: dict[Hashable, str] = {}
        # Cells that the step made. No old cell can come to have the id of one of them.
        self.new_cells: set[int] = set()
        self._old: dict[int, tuple[Any, str]] = {}
        self._dotted: set[int] = set()
        self._released: set[Hashable] = set()
        self._written_holders: set[int] = set()
        self._interned: dict[Hashable, Place] = {}

    def is_traced(self, value: Any) -> bool:
        return type(value) in SYMBOLS or self._is_stand_in(value)

    def is_old(self, value: Any) -> bool:
        if type(value) is CellType:
            return id(value) not in self.new_cells
        if id(value) in self._old or kind_of(value) is Kind.MODULE:
            return True
        # Only a class that some function defines can be the step's own.
        return kind_of(value) is Kind.CLASS and "<locals>" not in value.__qualname__

    def name(self, value: Any) -> str:
        return self._old[id(value)][1]

    def adopt(self, value: Any, name: str) -> None:
        """Notes that the value is old, with whatever cannot be separated from it."""
        kind = kind_of(value)
        if kind is Kind.ATOM or id(value) in self._old or self.is_traced(value):
            return
        self._old[id(value)] = value, name
        for cls in (value if kind is Kind.CLASS else type(value)).__mro__:
            self._old.setdefault(id(cls), (cls, cls.__name__))
        if kind is not Kind.CLASS and (own := namespace(value)) is not None:
            self.adopt_namespace(own, name)
            # A decorated function calls the one that it wraps from code that is not watched.
            if kind is Kind.INSTANCE and is_machinery(type(value)):
                self.adopt(own.get("__wrapped__"), name)
        if kind is Kind.TUPLE:
            for index, item in enumerate(members(value)):
                self.adopt(item, f"{name}[{index}]")
        elif kind is Kind.HOLDER:
            for held in (referent(value), *gc.get_referents(value)):
                self.adopt(held, name)
        elif kind is Kind.FUNCTION:
            self._adopt_function(value, name)
        elif kind is Kind.TENSOR:
            with DisableTorchFunction():
                self._adopt_tensor(value, name)

    def adopt_namespace(self, variables: dict[str, Any], name: str) -> None:
        self._old.setdefault(id(variables), (variables, name))
        self._dotted.add(id(variables))

    def _adopt_tensor(self, tensor: torch.Tensor, name: str) -> None:
        # An optimiser's own state is most of a step's tensors, and is never differentiated.
        is_weight = tensor.requires_grad or issubclass(type(tensor), torch.nn.Parameter)
        if not is_weight and innermost_line()[0].startswith(_OPTIMISERS):
            return
        if self.read(Attribute(tensor, "requires_grad", f"{name}.requires_grad")):
            for hooks in _TENSOR_HOOKS:
                self.read_whole(self.read(Attribute(tensor, hooks, f"the hooks of {name}")))

    def _adopt_function(self, function: FunctionType, name: str) -> None:
        held = [function.__defaults__, *(function.__kwdefaults__ or {}).values()]
        held.append(vars(function).get("__wrapped__"))
        if module_role(function.__globals__.get("__name__")) is Role.SKIPPED:
            held += gc.get_referents(*function.__closure__ or ())
        elif not is_installed(function.__code__.co_filename):
            # A notebook's autoreload replaces these in place.
            for part in ("__code__", "__defaults__"):
                self.read(Attribute(function, part, name))
        for value in held:
            self.adopt(value, name)

    def item(self, mapping: dict[Any, Any], key: Any) -> Item:
        name = self.name(mapping)
        if id(mapping) in self._dotted and type(key) is str:
            return Item(mapping, key, f"{name}.{key}" if name else key)
        shown = repr(key) if kind_of(key) is Kind.ATOM else "..."
        return Item(mapping, key, f"{name}[{shown}]")

    def element(self, items: list[Any], index: int) -> Element:
        return Element(items, index, f"{self.name(items)}[{index}]")

    def length(self, container: Any) -> Length:
        return Length(container, None, f"the length of {self.name(container)}")

    def read(self, place: Place) -> Any:
        value = place.get()
        if self._depends_on(place):
            self.reads[place.identity] = place
            if type(place.key) is str and place.key in _MODULE_DICTS and type(value) is dict:
                self.adopt_namespace(value, place.name.rpartition(".")[0])
            self.adopt(value, place.name)
        elif (write := self.writes.get(place.identity)) and write.term is not None:
            self.rely_on(write.term)
        return value

    def term_for(self, place: Place) -> Any:
        """The number at the place as a term, or None if the trace may take it as it is."""
        if self._depends_on(place):
            place = self._interned.setdefault(place.identity, place)
            self.conditions[Term(type, (place,))] = None
            return place
        write = self.writes.get(place.identity)
        return write and write.term

    def ask(self, question: Callable[[Any], Any], place: Place) -> None:
        """The step learnt only this about the value at the place."""
        if self._depends_on(place):
            place = self._interned.setdefault(place.identity, place)
            self.conditions[Term(question, (place,))] = None

    def rely_on(self, term: Any) -> None:
        if isinstance(term, Term) and not any(type(leaf) in SYMBOLS for leaf in leaves(term)):
            self.conditions[term] = None
        else:
            self.rely_on_places(term)

    def rely_on_places(self, term: Any) -> None:
        self.reads.update((place.identity, place) for place in places_in(term))

    def append_through(self, place: Place, items: list[Any]) -> None:
        """A list of losses that is only appended to may be replaced by another."""
        if self._depends_on(place):
            self.adopt(items, place.name)
            first = self.appended_through.setdefault(id(items), place)
            if first.identity == place.identity:
                self.ask(type, place)
            else:
                self.read(place)
                self.rely_on_places(first)

    def write(self, place: Place, term: Any = None) -> None:
        self._require_current(place)
        if place.identity not in self.writes:
            self.writes[place.identity] = Write(place, place.get(), users_line())
            self.journal.append((place, self.writes[place.identity].before))
            self._written_holders.add(id(place.holder))
        self.writes[place.identity].term = term

    def release(self, identity: Hashable) -> None:
        """The place is supplied no longer, and no read of its whole container has covered it."""
        self.supplied.discard(identity)
        self._released.add(identity)

    def tensors(self) -> list[torch.Tensor]:
        return [value for value, _ in self._old.values() if kind_of(value) is Kind.TENSOR]

    def has_writes(self, container: Any) -> bool:
        return id(container) in self._written_holders

    def track(self, container: Any) -> Tracked:
        if id(container) not in self.tracked:
            place = Contents(container, None, self.name(container))
            self.tracked[id(container)] = Tracked(place, place.snapshot())
            self.journal.append((place, self.tracked[id(container)].before))
        return self.tracked[id(container)]

    def clear(self, container: Any) -> None:
        if id(container) in self._old:
            tracked = self.track(container)
            tracked.cleared = not tracked.read

    def read_whole(self, value: Any) -> None:
        """The step read all of an old container or array, though not what its items hold."""
        if id(value) not in self._old:
            return
        kind = kind_of(value)
        if kind is Kind.ARRAY:
            self.read_array(value, self.name(value))
        elif kind in (Kind.DICT, Kind.COLLECTION):
            tracked = self.track(value)
            if not tracked.read and not tracked.cleared:
                self._read_members(value, tracked)
                tracked.read = True

    def read_array(self, array: Any, name: str) -> None:
        place = ArrayContents(array, None, name)
        if place.identity not in self.reads:
            self.reads[place.identity] = place
            self.journal.append((place, place.get()))

    def _read_members(self, container: Any, tracked: Tracked) -> None:
        name = self.name(container)
        if isinstance(container, list) and self._is_itemwise(container, tracked.before):
            self.read(self.length(container))
            for index in range(len(tracked.before)):
                self.read(self.element(container, index))
            return
        self.reads[tracked.place.identity] = tracked.place
        if isinstance(container, dict):
            for key, _ in tracked.before:
                if (place := self.item(container, key)).identity not in self.writes:
                    self.adopt(key, f"a key of {name}")
                self.read(place)
        else:
            for index, item in enumerate(tracked.before):
                self.adopt(item, f"{name}[{index}]")

    def _is_itemwise(self, container: list[Any], items: list[Any]) -> bool:
        def may_vary(item: Any) -> bool:
            if kind_of(item) is Kind.TENSOR:
                return not issubclass(type(item), torch.nn.Parameter)
            return type(item) in (float, *SYMBOLS)

        return self.has_writes(container) or (
            len(items) <= _SHORT_LIST and any(map(may_vary, items))
        )

    def consume(self, values: Iterable[Any]) -> None:
        """The values went to code that is not watched, which may read them to any depth."""
        waiting, seen = list(values), set()
        while waiting:
            value = waiting.pop()
            kind = kind_of(value)
            if kind is Kind.ATOM or kind is Kind.TENSOR or id(value) in seen:
                continue
            seen.add(id(value))
            self.read_whole(value)
            if kind is Kind.DICT:
                waiting += dict.values(value)
            elif kind in CONTAINERS:
                waiting += members(value)
            elif type(value) is SimpleNamespace:
                waiting.append(vars(value))
            elif kind is Kind.HOLDER and type(value).__name__.endswith(_VIEWS):
                waiting += gc.get_referents(value)
            elif type(value) in weakref.ProxyTypes:
                waiting.append(referent(value))

    def _depends_on(self, place: Place) -> bool:
        """Whether the value there is from before the call, and is not yet guarded."""
        identity = place.identity
        self._require_current(place)
        if identity in self.reads or identity in self.writes or identity in self.supplied:
            return False
        tracked = self.tracked.get(id(place.holder))
        return not tracked or not (tracked.read or tracked.cleared) or identity in self._released

    def _require_current(self, place: Place) -> None:
        if self.outdated and (call := self.outdated.get(place.identity)):
            raise refusal(
                f"uses {place.name} after {call}, which runs only once the step has ended",
                f"Call {call} last, or outside the function.",
            )


# How the names end of the native classes that show a dict's contents.
_VIEWS = ("dict_keys", "dict_values", "dict_items", "mappingproxy")
