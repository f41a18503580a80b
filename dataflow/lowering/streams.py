"""Tensors that take their values from Python at each run, with no feed_dict.

A `Source` belongs to the graph, and each Session opens a `Stream` of its own from it. A run draws
only what it needs, and what it draws is then fed like any other value.
"""

from __future__ import annotations

import secrets
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from dataflow.core.graph import Graph
from dataflow.core.shapes import TensorType
from dataflow.core.tensor import Operation, Tensor, needed
from dataflow.errors import (
    DeadlineExceededError,
    ResourceExhaustedError,
    UnavailableError,
    UnimplementedError,
)
from dataflow.lowering.foresight import DISTANCE
from dataflow.primitives.state import NoOp, Placeholder
from dataflow.support.progress import charged

if TYPE_CHECKING:
    from dataflow.lowering.request import Request

_REMEMBERED_REQUESTS = 256
# These say nothing against the elements that a run drew, so it may be tried again with them.
_TRANSIENT = (DeadlineExceededError, MemoryError, ResourceExhaustedError, UnavailableError)


class Stream(Protocol):
    """One Session's position in a source. Only one thread uses it at a time."""

    def peek(self, count: int) -> Sequence[Sequence[Any]]:
        """The next elements, each an array for every component, or else OutOfRangeError."""

    def foresee(self, count: int) -> Sequence[Sequence[Any]]:
        """After `peek`: as many of the same as can be had at once, unnoticed by the user's code."""

    def advance(self, count: int) -> None:
        """Pass over elements that `peek` has given."""

    def close(self) -> None: ...


class Source(Protocol):
    """It is hashed by identity."""

    def open(self, entropy: int) -> Stream:
        """`entropy` is the Session's own, and the same for all its streams."""


class Dispatcher(Protocol):
    """What runs a Session's requests."""

    def begin(self) -> None:
        """From now on, the last run is the one that is about to start."""

    def run(self, request: Request) -> Any: ...

    def settle(self) -> None:
        """Wait until it is known how the last run ended."""

    def has_updated(self) -> bool:
        """Whether the last run, which did not return, is known to have updated variables."""


@dataclass(frozen=True, eq=False)
class Switch:
    """Stands for whichever source a run's feeds choose."""

    chosen: Callable[[Mapping[Tensor, np.ndarray]], Source]


@dataclass(frozen=True, eq=False)
class Drawn(Placeholder):
    """One component of the element that a call of `draw` stands for."""

    source: Source | Switch
    call: int
    component: int


@dataclass(frozen=True, eq=False)
class Command(NoOp):
    """Calls `action(stream, the run's feeds)` before the run draws anything."""

    source: Source
    action: Callable[[Any, Mapping[Tensor, np.ndarray]], None]


def draw(graph: Graph, source: Source | Switch, types: Sequence[TensorType]) -> list[Tensor]:
    """The components of the source's next element. Two calls take two elements in a run."""
    if graph._scope.body is not None:
        raise UnimplementedError(
            "The next element cannot be taken inside a loop's body or a branch. Take it outside."
        )
    graph._has_streams = True
    call = len(graph._operations)
    return [graph._add(Drawn(type, source, call, number)) for number, type in enumerate(types)]


def command(
    graph: Graph, source: Source, action: Callable[[Any, Mapping[Tensor, np.ndarray]], None]
) -> Operation:
    """An op that acts on the running Session's stream, as an iterator's initializer does."""
    graph._has_streams = True
    with graph._outside():
        return graph._add_operation(Command(source, action))


@dataclass(frozen=True)
class _Needs:
    commands: list[Command]
    # For each source and each of its elements, the tensors to fill, by component.
    draws: dict[Source | Switch, list[dict[int, Tensor]]]


class Streams:
    """A Session's open streams."""

    def __init__(self) -> None:
        self.entropy = secrets.randbits(62)
        self._open: dict[Source, Stream] = {}
        self._needs: dict[Hashable, _Needs] = {}
        # A run that was cut short, and how many elements it drew from each stream.
        self._in_doubt: tuple[Dispatcher, dict[Stream, int]] | None = None

    def of(self, source: Source) -> Stream:
        """After a run that was cut short, read or assign variables first, to learn how it ended."""
        self._resolve()
        if source not in self._open:
            self._open[source] = source.open(self.entropy)
        return self._open[source]

    def run(self, request: Request, dispatcher: Dispatcher) -> Any:
        """A run uses its elements up if it returns, fails on their values or updates variables."""
        with charged("input"):
            counts = self.supply(request, consume=True)
        # Ctrl-C may come before any of `run` has, and the run before must not answer for this one.
        dispatcher.begin()
        try:
            results = dispatcher.run(request)
            self._advance(counts)
        except BaseException as error:
            if isinstance(error, _TRANSIENT) or not isinstance(error, Exception):
                self._in_doubt = (dispatcher, counts) if counts else None
            else:
                self._advance(counts)
            raise
        return results

    def supply(self, request: Request, *, consume: bool) -> dict[Stream, int]:
        """Feed the request what it draws, and count that. Commands act only if it will run."""
        if self._in_doubt:
            self._in_doubt[0].settle()
            self._resolve()
        needs = self._needs_of(request)
        for order in needs.commands if consume else ():
            order.action(self.of(order.source), request.fed)
        draws: dict[Source, list[dict[int, Tensor]]] = {}
        for asked, calls in needs.draws.items():
            source = asked.chosen(request.fed) if isinstance(asked, Switch) else asked
            draws.setdefault(source, []).extend(calls)
        drawn = {
            tensor: element[component]
            for source, calls in draws.items()
            for tensors, element in zip(calls, self.of(source).peek(len(calls)), strict=True)
            for component, tensor in tensors.items()
        }
        if drawn:
            request.feed(drawn)
            request.forecasts.append(partial(self._forecast, draws))
        return {self.of(source): len(calls) for source, calls in draws.items()}

    def close(self) -> None:
        self._in_doubt = None
        while self._open:
            self._open.popitem()[1].close()

    def _forecast(self, draws: Mapping[Source, list[dict[int, Tensor]]]) -> dict[Tensor, Any]:
        found: dict[Tensor, Any] = {}
        for source, calls in draws.items():
            known = self._open[source].foresee((DISTANCE + 1) * len(calls))
            for tensors, element in zip(calls, known[DISTANCE * len(calls) :], strict=False):
                found |= {tensor: element[component] for component, tensor in tensors.items()}
        return found

    def _resolve(self) -> None:
        if self._in_doubt:
            dispatcher, counts = self._in_doubt
            self._advance(counts if dispatcher.has_updated() else {})

    def _advance(self, counts: dict[Stream, int]) -> None:
        """If Ctrl-C cuts this short, `counts` has what is left to do."""
        for stream in [*counts]:
            stream.advance(counts[stream])
            del counts[stream]
        self._in_doubt = None

    def _needs_of(self, request: Request) -> _Needs:
        key = request.roots, tuple(request.fed)
        if key not in self._needs:
            if len(self._needs) >= _REMEMBERED_REQUESTS:
                self._needs.clear()
            ops = needed(request.roots, request.fed)
            calls: dict[Source | Switch, dict[int, dict[int, Tensor]]] = {}
            for op in ops:
                if isinstance(part := op._primitive, Drawn) and op.outputs[0] not in request.fed:
                    tensors = calls.setdefault(part.source, {}).setdefault(part.call, {})
                    tensors[part.component] = op.outputs[0]
            commands = [op._primitive for op in ops if isinstance(op._primitive, Command)]
            self._needs[key] = _Needs(commands, {s: list(x.values()) for s, x in calls.items()})
        return self._needs[key]
