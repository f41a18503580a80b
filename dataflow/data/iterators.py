"""A dataset's elements as tensors. Each Session has its own position, which checkpoints hold."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator as PythonIterator
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol, cast

import numpy as np

from dataflow import dtypes
from dataflow.api.missing import Explaining
from dataflow.core import shapes
from dataflow.core.graph import Graph, get_default_graph
from dataflow.core.shapes import TensorShape, TensorType
from dataflow.core.tensor import Operation, Tensor
from dataflow.data.background import may_take_early
from dataflow.data.functions import arrays_of
from dataflow.data.generators import GeneratorLog
from dataflow.data.pipe import Element, Pass, Pipe
from dataflow.dtypes import as_dtype
from dataflow.errors import BadTypeError, BadValueError, InvalidArgumentError, OutOfRangeError
from dataflow.lowering import streams
from dataflow.ops.control import ensure_shape
from dataflow.ops.creation import constant, convert_to_tensor
from dataflow.support import nest

if TYPE_CHECKING:
    from dataflow.data.dataset import Dataset

# Runs may still be reading remote rows, which are kept as long as their element is.
_KEPT_AFTER_USE = 32


class Typed(Explaining):
    """What a dataset and an iterator both tell of their elements."""

    _types: Any

    @property
    def output_types(self) -> Any:
        """The element type of each component."""
        return nest.map_leaves(lambda type: type.dtype, self._types)

    @property
    def output_shapes(self) -> Any:
        """The shape of each component."""
        return nest.map_leaves(lambda type: TensorShape(type.shape), self._types)


class Iterator(Typed):
    """Gives the next element of a dataset in each run. After the last comes `OutOfRangeError`."""

    def __init__(self, types: Any, pipe: Pipe | None = None) -> None:
        self._graph, self._types = get_default_graph(), types
        self._name = self._graph._unique_name("Iterator")
        self._pipes = [pipe] if pipe else []
        self._first = 0 if pipe else None
        self._source: streams.Source | streams.Switch = _Source(self)
        self._initializer = self._command(0) if pipe else None
        self._number = len(self._graph._attached(_Iterators))
        self._graph._attached(_Iterators)[self._name] = self

    @staticmethod
    def from_structure(output_types: Any, output_shapes: Any = None) -> Iterator:
        """An iterator that `make_initializer` can set to any dataset of these types."""
        return Iterator(declared(output_types, output_shapes))

    @staticmethod
    def from_string_handle(
        string_handle: Any, output_types: Any, output_shapes: Any = None
    ) -> Iterator:
        """An iterator that stands, in each run, for the one whose `string_handle` is fed."""
        handle = ensure_shape(convert_to_tensor(string_handle, dtypes.string), [])
        iterator = Iterator(declared(output_types, output_shapes))
        iterator._source = streams.Switch(partial(iterator._named_by, handle))
        del iterator._graph._attached(_Iterators)[iterator._name]
        return iterator

    def string_handle(self, name: str | None = None) -> Tensor:
        """A string to fetch, and then to feed to `from_string_handle`."""
        with self._graph.as_default():
            return constant(self._name, name=name or "IteratorToStringHandle")

    @property
    def initializer(self) -> Operation:
        """Starts a new pass. Placeholders that the dataset is built from are fed with it."""
        if self._initializer is None:
            raise BadValueError("This iterator has no dataset of its own. Use make_initializer.")
        return self._initializer

    def make_initializer(self, dataset: Dataset, name: str | None = None) -> Operation:
        """An op that starts a new pass over `dataset`."""
        pipe = dataset._local("make_initializer")
        self._require_fit(pipe.types)
        self._pipes.append(pipe)
        return self._command(len(self._pipes) - 1)

    def get_next(self, name: str | None = None) -> Any:
        """Tensors, nested as the elements are. A run that needs any of them takes one element."""
        with self._graph.name_scope(name or "IteratorGetNext"):
            tensors = streams.draw(self._graph, self._source, nest.flatten(self._types))
            if self._pipes and (remote := self._pipes[0].remote):
                return remote.tensors(*tensors)
        return nest.pack_as(self._types, tensors)

    def _require_fit(self, types: Any) -> None:
        described = [nest.map_leaves(str, each) for each in (self._types, types)]
        problem = f"The iterator gives {described[0]}, and the dataset has {described[1]}."
        if nest.outline(self._types) != nest.outline(types):
            raise BadTypeError(problem)
        for one, other in zip(nest.flatten(self._types), nest.flatten(types), strict=True):
            if one.dtype is not other.dtype:
                raise BadTypeError(problem)
            shapes.merge(one.shape, other.shape)

    def _named_by(self, handle: Tensor, fed: Mapping[Tensor, np.ndarray]) -> Any:
        name = arrays_of([handle], Pass(0, (), fed))[0].item()
        found = self._graph._attached(_Iterators).get(name.decode(errors="replace"))
        if found is None:
            raise BadValueError(f"{name!r:.80} is not the `string_handle` of an iterator here.")
        self._require_fit(found._types)
        return found._source

    def _command(self, number: int) -> Operation:
        if isinstance(self._source, streams.Switch):
            raise BadValueError("Initialise the iterator whose handle is fed, not this one.")
        return streams.command(self._graph, self._source, partial(_Cursor.restart, dataset=number))


def make_one_shot_iterator(dataset: Dataset) -> Iterator:
    """An iterator whose `get_next` gives the dataset's elements as tensors."""
    return dataset.make_one_shot_iterator()


def make_initializable_iterator(dataset: Dataset) -> Iterator:
    """As `make_one_shot_iterator`. Its `initializer` need be run only to feed it or start again."""
    return dataset.make_one_shot_iterator()


def get_output_types(dataset_or_iterator: Typed) -> Any:
    """The element type of each component."""
    return dataset_or_iterator.output_types


def get_output_shapes(dataset_or_iterator: Typed) -> Any:
    """The shape of each component."""
    return dataset_or_iterator.output_shapes


def declared(output_types: Any, output_shapes: Any) -> Any:
    """TensorTypes, from element types and shapes that are nested alike."""
    if isinstance(output_types, Mapping):
        sizes = output_shapes or dict.fromkeys(output_types)
        return {key: declared(dtype, sizes[key]) for key, dtype in output_types.items()}
    if isinstance(output_types, list | tuple):
        sizes = [None] * len(output_types) if output_shapes is None else output_shapes
        if len(sizes) != len(output_types):
            raise BadValueError(f"{output_shapes} has not one shape for each of {output_types}.")
        return tuple(map(declared, output_types, sizes))
    return TensorType(as_dtype(output_types), shapes.as_shape(output_shapes))


def entropy_of(graph: Graph) -> int:
    return (graph._entropy if graph.seed is None else graph.seed) % 2**63


class _Iterators(dict[str, Iterator]):
    """A graph's iterators, by name."""


class _FirstSession(dict[str, int]):
    """The first to read a graph's iterators takes the orders that its datasets have alone."""


class _Source:
    def __init__(self, iterator: Iterator) -> None:
        self._iterator = iterator

    def open(self, entropy: int) -> _Cursor:
        """With no seed, each later Session is a new trial."""
        graph = self._iterator._graph
        is_first = graph._attached(_FirstSession).setdefault("entropy", entropy) == entropy
        is_new_trial = graph.seed is None and not is_first
        return _Cursor(self._iterator, entropy if is_new_trial else entropy_of(graph))


class _Cursor:
    """One Session's `Stream`. After an error or Ctrl-C it starts again at the same element."""

    def __init__(self, iterator: Iterator, entropy: int) -> None:
        self._iterator, self._dataset = iterator, iterator._first
        self._entropy, self._taken = entropy, 0
        self._pass, self._generator_log = 0, GeneratorLog({})
        self._fed: Mapping[Tensor, np.ndarray] = {}
        self._rest: PythonIterator[Element] | None = None
        self._ahead: list[Element] = []
        self._used: deque[Element] = deque(maxlen=_KEPT_AFTER_USE)

    def peek(self, count: int) -> Sequence[Element]:
        if self._dataset is None:
            raise InvalidArgumentError(
                f"'{self._iterator._name}' has no dataset yet. Run an op from make_initializer."
            )
        while len(self._ahead) < count:
            rest, self._rest = self._rest, None
            if rest is None:
                self._generator_log = GeneratorLog(self._generator_log.states)
                current = Pass(
                    self._entropy,
                    (self._pass,),
                    self._fed,
                    (self._iterator._number,),
                    generator_log=self._generator_log,
                )
                pipe = self._iterator._pipes[self._dataset]
                rest = pipe.elements(current, self._taken + len(self._ahead))
            element = next(rest, None)
            self._ahead += [] if element is None else [element]
            self._rest = rest
            if element is None:
                raise OutOfRangeError(
                    f"'{self._iterator._name}' is at the end of its dataset, after "
                    f"{self._taken + len(self._ahead):,} elements."
                )
        return self._ahead[:count]

    def foresee(self, count: int) -> Sequence[Element]:
        pipe = self._iterator._pipes[self._dataset or 0]
        # The same error, or end, comes again in its turn.
        with suppress(Exception):
            while len(self._ahead) < count and may_take_early(pipe, self._rest):
                self.peek(len(self._ahead) + 1)
        return self._ahead[:count]

    def advance(self, count: int) -> None:
        if self._dataset is not None and self._iterator._pipes[self._dataset].remote:
            self._used.extend(self._ahead[:count])
        self._ahead, self._taken = self._ahead[count:], self._taken + count

    def close(self) -> None:
        self._rest, self._ahead = None, []

    def restart(self, fed: Mapping[Tensor, np.ndarray], dataset: int) -> None:
        self.move_to([dataset, self._entropy, self._pass + bool(self._taken), 0, {}])
        self._fed = dict(fed)

    @property
    def position(self) -> list[Any] | None:
        numbers, states = [self._entropy, self._pass, self._taken], self._generator_log.states
        return None if self._dataset is None else [self._dataset, *numbers, states]

    def move_to(self, position: Sequence[Any]) -> None:
        self.close()
        self._dataset, self._entropy, self._pass, self._taken, states = position
        self._generator_log = GeneratorLog(states)


class _Session(Protocol):
    _streams: streams.Streams

    @property
    def graph(self) -> Graph: ...


def _cursors(session: _Session) -> dict[str, Any]:
    iterators = session.graph._attached(_Iterators)
    return {name: session._streams.of(cast(_Source, x._source)) for name, x in iterators.items()}


def positions(session: _Session) -> dict[str, list[Any]]:
    """For each iterator: which dataset, its entropy, pass, elements taken and `GeneratorLog`."""
    return {name: x.position for name, x in _cursors(session).items() if x.position}


def move_to(session: _Session, stored: Mapping[str, Sequence[Any]]) -> None:
    """Iterators that the graph or the checkpoint lacks are left alone."""
    for name, cursor in _cursors(session).items():
        if name in stored and stored[name][0] < len(cursor._iterator._pipes):
            cursor.move_to(stored[name])
