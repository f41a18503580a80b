"""One trace of a function's Python: what it relied on, and what it left behind."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from dataflow.support.gc_pause import collector_paused
from dataflow.torch.guards.check import Check, Guard
from dataflow.torch.guards.deferred import Deferred
from dataflow.torch.guards.effects import Effects, undo
from dataflow.torch.guards.events import Events, events_for
from dataflow.torch.guards.ledger import Ledger
from dataflow.torch.guards.observer import Observer
from dataflow.torch.guards.places import Item, Place, Probe, evaluate, places_in
from dataflow.torch.guards.refusals import refusal
from dataflow.torch.guards.symbols import Symbols, nested
from dataflow.torch.internals import DisableTorchFunction, TorchDispatchMode

# PyTorch's settings that change what a step computes, and how to put back those that it may leave.
_SETTINGS: dict[str, tuple[Callable[[], Any], Callable[[Any], Any] | None]] = {
    "grad mode": (torch.is_grad_enabled, torch.set_grad_enabled),
    "the default dtype": (torch.get_default_dtype, torch.set_default_dtype),
    "inference mode": (torch.is_inference_mode_enabled, None),
    "autocast": (functools.partial(torch.is_autocast_enabled, "cpu"), None),
    "autocast's dtype": (functools.partial(torch.get_autocast_dtype, "cpu"), None),
    "CUDA's autocast": (functools.partial(torch.is_autocast_enabled, "cuda"), None),
}


def _ask(question: Callable[[], Any]) -> Any:
    return question()


_SETTING_PLACES = [Probe(read, _ask, name) for name, (read, _) in _SETTINGS.items()]


class _Unwatched(TorchDispatchMode):
    """Pauses the events while an operator is traced, which is none of the step's own Python."""

    supports_higher_order_operators = True

    def __init__(self, events: Events) -> None:
        super().__init__()
        self._events = events

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not self._events.listening:
            return func(*args, **kwargs or {})
        with self._events.paused():
            return func(*args, **kwargs or {})


@dataclass(frozen=True, slots=True, eq=False)
class Record:
    """What is kept of a trace's Python."""

    check: Check
    effects: Effects
    is_current: Callable[[], bool]
    # The tensors from before the trace that Python took hold of.
    tensors: list[torch.Tensor]

    def holds(self) -> bool:
        """Whether the function, called now, would do as it did when it was traced."""
        with DisableTorchFunction():
            return self.is_current() and self.check.holds()

    def replay(self, outputs: Sequence[Any]) -> None:
        """Does what the function did to Python's objects, given the values of `Watch.outputs`."""
        if self.effects:
            self.effects.replay(outputs)


class Watch:
    def __init__(
        self,
        function: Callable[..., Any],
        stand_ins: Sequence[tuple[Place, Any]],
        objects: Iterable[Any],
        is_traced: Callable[[Any], bool],
        is_current: Callable[[], bool],
    ) -> None:
        self._function, self._stand_ins, self._is_current = function, stand_ins, is_current
        self._objects, self._ledger = list(objects), Ledger(is_traced)
        self._symbols = Symbols([value for _, value in stand_ins])
        self._observer = Observer(self._ledger, self._symbols)
        self._events = events_for(self._observer)
        self._deferred = Deferred(self._ledger, self._events)
        code = getattr(getattr(function, "forward", function), "__code__", None)
        self._line = (code.co_filename, code.co_firstlineno) if code else (repr(function), 0)
        self._ledger.adopt(function, "self" if hasattr(function, "__self__") else "the function")
        self._effects: Effects | None = None

    @property
    def outputs(self) -> list[Any]:
        """The traced values that `Record.replay` needs."""
        assert self._effects is not None
        return self._effects.outputs

    def manage(self, mapping: dict[Any, Any], key: Any) -> None:
        """Says that the caller makes this entry an input of the graph, so it needs no guard."""
        self._ledger.supplied.add(Item(mapping, key, "").identity)

    def release(self, mapping: dict[Any, Any], key: Any) -> None:
        self._ledger.release(Item(mapping, key, "").identity)

    def has_written(self, mapping: dict[Any, Any], key: Any) -> bool:
        return Item(mapping, key, "").identity in self._ledger.writes

    def paused(self) -> contextlib.AbstractContextManager[None]:
        """What runs under this is neither guarded nor undone."""
        return self._events.paused()

    def call(self, *args: Any, **kwargs: Any) -> Any:
        """Calls the function, and then puts Python's objects back as they were."""
        with contextlib.ExitStack() as stack:
            stack.callback(self._restore)
            for place, value in self._stand_ins:
                self._ledger.journal.append((place, place.get()))
                self._ledger.supplied.add(place.identity)
                place.set(value)
            stack.enter_context(self._keeping_settings())
            result = self._run(args, kwargs)
            for text in nested(result):
                if type(text) is str:
                    self._symbols.require_known(text, self._line)
            with DisableTorchFunction():
                self._observer.finish()
                calls = self._deferred.calls
                self._effects = Effects(self._ledger, self._symbols, calls, self._line)
            return result

    def _run(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        names = _parameter_names(self._function, args, kwargs)
        for value in self._objects:
            self._ledger.adopt(value, names.get(id(value), f"an argument ({type(value).__name__})"))
        self._observer.calls.call(self._function, args, kwargs)
        # A finaliser that the collector ran would be taken for part of the step.
        with collector_paused(), self._deferred.installed(), _Unwatched(self._events):
            self._events.start()
            try:
                result = self._function(*args, **kwargs)
            except Exception:
                if self._observer.error is None:
                    raise
            finally:
                self._events.stop()
        # The step may have caught the error, or raised another in its place.
        if self._observer.error is not None:
            raise self._observer.error
        return result

    @contextlib.contextmanager
    def _keeping_settings(self) -> Any:
        before = {name: read() for name, (read, _) in _SETTINGS.items()}
        try:
            yield
        finally:
            changed = [name for name, (read, _) in _SETTINGS.items() if read() != before[name]]
            for name in changed:
                if write := _SETTINGS[name][1]:
                    write(before[name])
        if changed:
            raise refusal(
                f"leaves {changed[0]} changed", "Set it outside the function.", self._line
            )

    def _restore(self) -> None:
        with DisableTorchFunction():
            undo(self._ledger)
        for cache in self._observer.tainted_caches:
            cache.cache_clear()

    def record(self) -> Record:
        """Notes the values to expect, so all that the tracer changed must have been put back."""
        assert self._effects is not None
        reads = self._ledger.reads
        conditions = [
            term
            for term in self._ledger.conditions
            if any(place.identity not in reads for place in places_in(term))
        ]
        with DisableTorchFunction():
            terms = (*_SETTING_PLACES, *reads.values(), *conditions)
            check = Check(Guard(term, evaluate(term)) for term in terms)
        # What a debugger hid cannot be guarded, so such a trace serves one call.
        is_current = self._is_current if self._events.complete else lambda: False
        return Record(check, self._effects, is_current, self._ledger.tensors())


def _parameter_names(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[int, str]:
    """By the id of each argument."""
    try:
        given = inspect.signature(function).bind(*args, **kwargs).arguments
    except (TypeError, ValueError):
        return {}
    return {id(value): name for name, value in given.items()}
