"""Turns calls of a Python function into runs: arrays become placeholders, and the ops are kept.

A trace serves every call whose arrays have its types and ranks. Its first sizes are None from the
start, and another size becomes None once two calls have differed in it.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from dataflow.core.graph import Graph
from dataflow.core.sparse import IndexedSlices
from dataflow.core.tensor import Operation, Tensor, needed
from dataflow.core.variables import Variable
from dataflow.errors import BadValueError
from dataflow.lowering.foresight import ForeseeingFeeds
from dataflow.lowering.sizes.symbols import VaryingFeeds
from dataflow.models.session import Session
from dataflow.ops.control import group, identity
from dataflow.ops.creation import placeholder
from dataflow.summary.ops import Summary
from dataflow.support import nest
from dataflow.support.conversion import as_numpy, is_sparse
from dataflow.support.progress import stage

T = TypeVar("T")
Shapes = Sequence[Sequence[int | None]]
# Gives the arguments of the call after the next, or None.
Later = Callable[[], Any] | None

_MANY_TRACES = 20
_FETCHED = Tensor | Operation | IndexedSlices | Summary


@dataclass(frozen=True)
class Trace:
    shapes: Shapes
    inputs: Sequence[Tensor]
    # What the function returned, and the parts of it that a Session gives.
    result: Any
    fetches: Sequence[Any]

    @cached_property
    def ops(self) -> list[Operation]:
        """All that a run of it takes, but for its summaries."""
        roots = (x for x in self.fetches if isinstance(x, Tensor | Operation))
        return needed(map(self.fetches[-1].graph._operation, roots))

    def fits(self, arrays: Sequence[np.ndarray]) -> bool:
        return all(
            size is None or size == actual
            for shape, array in zip(self.shapes, arrays, strict=True)
            for size, actual in zip(shape, array.shape, strict=True)
        )

    def run(self, session: Session, arrays: Sequence[np.ndarray], later: Later = None) -> Any:
        feeds = dict(zip(self.inputs, arrays, strict=True))
        if later:
            feeds = ForeseeingFeeds(
                feeds, lambda: dict(zip(self.inputs, _split(later())[1], strict=False))
            )
        values = iter(session.run(self.fetches, feeds))
        return nest.map_leaves(
            lambda x: next(values) if isinstance(x, _FETCHED) else x, self.result
        )


@dataclass(frozen=True, eq=False)
class _ByIdentity:
    """Stands in a key for an argument that cannot be hashed."""

    value: Any

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ByIdentity) and other.value is self.value


class Traces:
    """One function's traces in one graph. `build` takes the arguments, with tensors for arrays.

    `finish` is given each new trace before it runs, and its number among those of its kind of call.
    """

    def __init__(
        self, graph: Graph, name: str, finish: Callable[[Trace, int], None] | None = None
    ) -> None:
        self._graph, self._name, self._finish = graph, name, finish
        self._traces: dict[Hashable, list[Trace]] = {}
        self.count = 0

    def find(
        self, build: Callable[[Any], Any], arguments: Any, declared: Shapes | None = None
    ) -> tuple[Trace, list[np.ndarray]]:
        """The trace for a call, and the arrays to feed it. They fit any `declared` shapes."""
        key, arrays = _split(arguments)
        known = self._traces.get(key, [])
        for trace in reversed(known):
            if trace.fits(arrays):
                return trace, arrays
        if declared is not None:
            return self._add(build, arguments, declared, is_declared=True), arrays
        shapes = [(None, *array.shape[1:]) if array.ndim else () for array in arrays]
        if known:
            pairs = zip(shapes, known[-1].shapes, strict=True)
            wider = [[a if a == b else None for a, b in zip(*x, strict=True)] for x in pairs]
            # The function may need the sizes that differ. It then gets a trace for each.
            with suppress(TypeError, ValueError):
                return self._add(build, arguments, wider), arrays
        return self._add(build, arguments, shapes), arrays

    def like(self, arguments: Any = None) -> list[Trace]:
        """The list to which the traces for this kind of call are added; by default, the first."""
        if arguments is None:
            return next(filter(None, self._traces.values()), [])
        return self._traces.setdefault(_split(arguments)[0], [])

    def repeat(
        self, build: Callable[[Any], Any], arguments: Any, earlier: Sequence[Shapes]
    ) -> None:
        """Trace for the shapes that another process did, in its order."""
        ranks = [array.ndim for array in _split(arguments)[1]]
        for shapes in earlier[len(self.like(arguments)) :]:
            if list(map(len, shapes)) == ranks:
                self._add(build, arguments, shapes)

    @stage("tracing")
    def _add(
        self, build: Callable[[Any], Any], arguments: Any, shapes: Shapes, is_declared: bool = False
    ) -> Trace:
        graph, (key, arrays) = self._graph, _split(arguments)
        with (
            graph.as_default(),
            graph._outside(),
            graph.name_scope(None),
            graph.name_scope(self._name),
        ):
            pairs = zip(arrays, shapes, strict=True)
            inputs = [placeholder(array.dtype, shape, "input") for array, shape in pairs]
            if not is_declared:
                # Such a size has been seen to vary, so the first plan need not be made for it.
                widened = (x.op for x in inputs if None in x._type.shape[1:])
                graph._attached(VaryingFeeds).update(widened)
            unused = iter(inputs)
            given = nest.map_leaves(lambda x: next(unused) if is_array(x) else x, arguments)
            with graph._in_program_order() as effects:
                result = nest.map_leaves(_as_written, build(given))
            fetches = [x for x in nest.flatten(result) if isinstance(x, _FETCHED)]
            trace = Trace(shapes, inputs, result, [*fetches, group(effects, name="effects")])
        known = self._traces.setdefault(key, [])
        if self._finish:
            self._finish(trace, len(known))
        known.append(trace)
        self.count += 1
        if self.count == _MANY_TRACES:
            warnings.warn(
                f"'{self._name}' has been traced {self.count} times. Each new Python number, "
                "string or object among its arguments takes a trace. NumPy's numbers are fed.",
                stacklevel=4,
            )
        return trace


def is_array(value: Any) -> bool:
    """Whether it is an array of NumPy's or another library's."""
    return not isinstance(value, Tensor) if hasattr(type(value), "__array__") else is_sparse(value)


def making_variables_once(graph: Graph, name: str, build: Callable[[], T]) -> T:
    """In a trace, build what has been built before. It may make variables, but not each time."""
    for _ in range(2):
        before, discard = len(graph._variables), graph._undo_effects()
        result = build()
        made = [x for x in list(graph._variables.values())[before:] if not x._counts_runs]
        if not made:
            return result
        discard()
    raise BadValueError(
        f"'{name}' makes {made[0].op._origin} anew each time that it is traced, so its value would "
        "not last. Make variables, layers and optimisers outside it, or only on its first call."
    )


def _split(arguments: Any) -> tuple[Hashable, list[np.ndarray]]:
    """What a call must share with a trace besides sizes, and its arrays."""
    arrays: list[np.ndarray] = []
    parts: list[Any] = []
    for leaf in nest.flatten(arguments):
        if is_array(leaf):
            arrays.append(as_numpy(leaf))
            parts.append((arrays[-1].dtype, arrays[-1].ndim))
        else:
            parts.append((type(leaf), leaf if isinstance(leaf, Hashable) else _ByIdentity(leaf)))
    return (nest.outline(arguments), *parts), arrays


def _as_written(result: Any) -> Any:
    """A variable that is returned has the value that the function left in it."""
    return identity(result) if isinstance(result, Variable) else result
