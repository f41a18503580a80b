"""Tensors that take their values from Python at each run, with no feed_dict.

A `Source` belongs to the graph, and each Session opens a `Stream` of its own from it. A run draws
only what it needs, and what it draws is then fed like any other value.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from dataflow.errors import UnimplementedError
from dataflow.graph import Graph
from dataflow.passes.code import needed
from dataflow.primitives.state import NoOp, Placeholder
from dataflow.shapes import TensorType
from dataflow.tensor import Operation, Tensor

if TYPE_CHECKING:
    from dataflow.request import Request

_REMEMBERED_REQUESTS = 256


class Stream(Protocol):
    """One Session's position in a source. Only one thread uses it at a time."""

    def peek(self, count: int) -> Sequence[Sequence[Any]]:
        """The next elements, each an array for every component, or else OutOfRangeError."""

    def advance(self, count: int) -> None:
        """Pass over elements that `peek` has given."""

    def close(self) -> None: ...


class Source(Protocol):
    """It is hashed by identity."""

    def open(self) -> Stream: ...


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
        self._open: dict[Source, Stream] = {}
        self._needs: dict[Hashable, _Needs] = {}

    def of(self, source: Source) -> Stream:
        if source not in self._open:
            self._open[source] = source.open()
        return self._open[source]

    def supply(self, request: Request, *, consume: bool) -> None:
        """Feed the request what it draws. If any stream has ended, none moves."""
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
        for source, calls in draws.items() if consume else ():
            self.of(source).advance(len(calls))
        if drawn:
            request.feed(drawn)

    def close(self) -> None:
        while self._open:
            self._open.popitem()[1].close()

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
