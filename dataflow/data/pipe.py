"""What a dataset is made of: a producer for its elements, which can start at any one of them.

An element is a flat list of arrays. All that is random follows from the `Pass`, so a position is
three numbers: the entropy, the number of the pass, and the count of elements taken.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from operator import itemgetter
from typing import Any, Protocol, TypeAlias

import numpy as np

from dataflow.core.shapes import TensorType
from dataflow.core.tensor import Tensor
from dataflow.data.generators import GeneratorLog
from dataflow.data.splits import Order, Part, regrouped
from dataflow.support import nest

Element: TypeAlias = Sequence[np.ndarray]
# Gives the elements of a pass, from the one with that number on.
Producer: TypeAlias = Callable[["Pass", int], Iterator[Element]]


@dataclass(frozen=True)
class Pass:
    """One time through a dataset."""

    entropy: int  # stands in wherever no seed is given
    path: tuple[int, ...]  # its number, then that of the round of each `repeat` around it
    fed: Mapping[Tensor, np.ndarray] = field(default_factory=dict)
    # Which iterator, then which side of each `zip` around it. Unseeded shuffles differ by it.
    reader: tuple[int, ...] = ()
    # The narrowest part of each shuffle that is being read.
    parts: Mapping[Order, Part] = field(default_factory=dict)
    # The pass whose order the shuffles in an `interleave` take, if its elements are split.
    pinned: Pass | None = None
    generator_log: GeneratorLog | None = None  # of the iterator that reads it, if any
    is_sample: bool = False  # whether it only finds the types of the first few elements

    def within(self, number: int) -> Pass:
        pinned = self.pinned and self.pinned.within(number)
        return replace(self, path=(*self.path, number), pinned=pinned)

    def beside(self, number: int) -> Pass:
        return replace(self, reader=(*self.reader, number))

    def reading(self, parts: Sequence[Part]) -> Pass:
        """A part that is being read stays if it was cut from the new one, and not beside it."""
        narrowest = dict(self.parts)
        for part in parts:
            outer = self.parts.get(part.order, part)
            narrowest[part.order] = outer if outer.cuts[: len(part.cuts)] == part.cuts else part
        return replace(self, parts=narrowest)

    def random(self, seed: int | None, *keys: int) -> np.random.Generator:
        first = self.entropy if seed is None else seed
        # NumPy ignores zeros at the end of a seed, so the length goes last.
        return np.random.default_rng([first % 2**64, *self.path, *keys, len(self.path)])


SAMPLE = Pass(0, (0,), is_sample=True)


class Remote(Protocol):
    """Rows that lie elsewhere. The pipe's elements only say which rows they are."""

    types: Any

    def tensors(self, tickets: Tensor) -> Any: ...

    def arrays(self, tickets: np.ndarray) -> Any: ...


@dataclass(frozen=True)
class Pipe:
    types: Any  # a TensorType for each component, nested as the user sees them
    elements: Producer
    count: float | None = None  # None if it is unknown, and infinite if there is no end
    # The types were read off a few elements. If those are batches, a later one may be shorter.
    guessed: bool = False
    remote: Remote | None = None
    depth: int = 0  # the steps behind it, which tell their random streams apart
    # The same elements in blocks, where that is quicker. Its `start` counts elements too.
    blocks: Producer | None = None
    parts: tuple[Part, ...] = ()  # of the shuffles that it comes from
    # Reading it runs none of the user's Python and waits for nothing, so nobody can tell when.
    is_pure: bool = False
    is_repeated: bool = False  # whether a `repeat` is behind it

    @property
    def leaves(self) -> list[TensorType]:
        return nest.flatten(self.types)

    @property
    def static_types(self) -> Any:
        """The types that every element is taken to have."""

        def loosened(type: TensorType) -> TensorType:
            return type.with_shape((None, *type.shape[1:])) if type.shape else type

        return nest.map_leaves(loosened, self.types) if self.guessed else self.types

    @property
    def length(self) -> int | None:
        return None if self.count is None or math.isinf(self.count) else int(self.count)

    def then(self, elements: Producer, **changes: Any) -> Pipe:
        changes = {"blocks": None, "is_pure": False, "parts": regrouped(self.parts), **changes}
        return replace(self, elements=elements, depth=self.depth + 1, **changes)

    def packed(self, element: Element) -> Any:
        """The element as the user sees it. A scalar is a NumPy scalar, or bytes."""
        return self._pack([x if x.ndim else x[()] for x in element])

    @cached_property
    def _pack(self) -> Callable[[Sequence[Any]], Any]:
        return _packer(nest.pack_as(self.types, range(len(self.leaves))))


def _packer(places: Any) -> Callable[[Sequence[Any]], Any]:
    """`nest.pack_as` for one nesting. Walking it anew would take a third of a pass over a table."""
    if isinstance(places, int):
        return itemgetter(places)
    if isinstance(places, dict):
        if all(isinstance(place, int) for place in places.values()):
            return lambda leaves: {key: leaves[place] for key, place in places.items()}
    elif type(places) is tuple:
        packers = list(map(_packer, places))
        return lambda leaves: tuple([pack(leaves) for pack in packers])
    return lambda leaves: nest.map_leaves(leaves.__getitem__, places)


def seekable(elements: Callable[[Pass], Iterator[Element]]) -> Producer:
    """A producer that can reach an element only by way of those before it."""

    def producer(current: Pass, start: int) -> Iterator[Element]:
        yield from islice(elements(current), start, None)

    return producer
