"""A function's Python state across its traces: which values keep changing, and what to do of it."""

import collections
import contextlib
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from dataflow.support import switches
from dataflow.torch.guards.check import Guard
from dataflow.torch.guards.code import users_line
from dataflow.torch.guards.kinds import SYMBOLS, Kind, kind_of
from dataflow.torch.guards.places import Attribute, Cell, Element, Item, Place, Slot
from dataflow.torch.guards.refusals import Retrace
from dataflow.torch.guards.symbols import nested
from dataflow.torch.guards.watch import Record, Watch
from dataflow.torch.internals import DisableTorchFunction

# A value that has changed twice is likely to go on changing.
_CHANGES_TO_BECOME_INPUT = 2
# More than switching between a few modes would take.
_CHANGES_TO_WARN = 6


class PythonState:
    """Guards what one function reads of Python's objects, and repeats what it does to them."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._name = getattr(function, "__name__", type(function).__name__)
        # The places whose values are inputs of the graph. A record is for one such tuple.
        self._inputs: tuple[Place, ...] = ()
        self._changes: collections.Counter[Hashable] = collections.Counter()
        self._unusable: set[Hashable] = set()
        # The inputs that were dropped when a trace failed, until it is known that they were why.
        self._suspects: tuple[Place, ...] | None = None
        self._warned = False

    def inputs(self) -> list[Any]:
        """The values that keep changing, to be passed as if they were arguments."""
        return [value if _can_be_input(value := place.get()) else None for place in self._inputs]

    def names(self) -> list[str]:
        return [place.name for place in self._inputs]

    def missed(self, records: Sequence[Record], or_because: str = "") -> None:
        """None of the records holds. If there are none, `or_because` says what is new."""
        with DisableTorchFunction():
            failures = [record.check.failures() for record in records if record.is_current()]
        # The nearest record tells best what changed, and the latest of those that are equally near.
        nearest = min(filter(None, reversed(failures)), key=len, default=[])
        causes: dict[Hashable, str] = {or_because: or_because} if or_because and not nearest else {}
        causes |= {place.identity: place.name for guard in nearest for place in guard.places}
        self._changes.update(causes.keys())
        varying = {place.identity: place for guard in nearest for place in self._varying(guard)}
        if varying and switches.enabled("varying_inputs"):
            self._inputs += tuple(varying.values())
        for cause, name in causes.items():
            if self._changes[cause] >= _CHANGES_TO_WARN and not self._warned:
                self._warned = True
                text = (
                    f"'{self._name}' is traced again and again, because {name} keeps changing. "
                    "Each trace is slow. Hold that value in a tensor, or use it only outside."
                )
                warnings.warn_explicit(text, UserWarning, *users_line())

    def _varying(self, guard: Guard) -> Iterator[Place]:
        # A test such as `step % 4 == 0` has few outcomes, and a trace for each serves.
        if isinstance(guard.term, Place) or type(guard.expected) in (int, float):
            for place in guard.places:
                if (
                    isinstance(place, Item | Attribute | Cell | Slot | Element)
                    and self._changes[place.identity] >= _CHANGES_TO_BECOME_INPUT
                    and place.identity not in self._unusable
                    and _can_be_input(place.get())
                ):
                    yield place

    @contextlib.contextmanager
    def watch(
        self,
        stand_ins: Sequence[Any],
        is_traced: Callable[[Any], bool],
        objects: Iterable[Any] = (),
    ) -> Iterator[Watch]:
        """For one trace, in which `stand_ins` take the place of `inputs()`.

        `objects` are those among the arguments that are the caller's own, and not made for it.
        """
        inputs = self._inputs
        pairs = [pair for pair in zip(inputs, stand_ins, strict=True) if pair[1] is not None]
        watch = Watch(self._function, pairs, objects, is_traced, lambda: self._inputs is inputs)
        symbolic = [place for place, value in pairs if _has_symbol(value)]
        try:
            yield watch
        except Exception as error:
            if symbolic:
                self._suspects = inputs
                self._inputs = tuple(place for place in inputs if place not in symbolic)
                raise Retrace from error
            if self._suspects is not None:
                self._inputs, self._suspects = self._suspects, None
            raise
        if self._suspects is not None:
            self._unusable |= {place.identity for place in self._suspects if place not in inputs}
            self._suspects = None


def _can_be_input(value: Any) -> bool:
    if type(value) is tuple:
        return bool(value) and all(map(_can_be_input, value))
    if kind_of(value) is Kind.TENSOR:
        with DisableTorchFunction():
            is_trained = value.requires_grad and value.is_leaf
            return not (is_trained or isinstance(value, torch.nn.Parameter))
    return type(value) in (int, float, np.float64)


def _has_symbol(value: Any) -> bool:
    return any(type(leaf) in SYMBOLS for leaf in nested(value))
