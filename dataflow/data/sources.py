"""Pipes from arrays and from Python's iterables."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from copy import deepcopy
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from typing import Any

import numpy as np

from dataflow.core.shapes import TensorType
from dataflow.data import splits, values
from dataflow.data.functions import arrays_of
from dataflow.data.pipe import Element, Pass, Pipe
from dataflow.dtypes import DType
from dataflow.errors import BadValueError, InvalidArgumentError
from dataflow.support import nest


def whole(tensors: Any) -> Pipe:
    given = values.nested(tensors)

    def elements(current: Pass, start: int) -> Iterator[Element]:
        if start == 0:
            yield arrays_of(nest.flatten(given), current)

    return Pipe(nest.map_leaves(values.type_of, given), elements, 1, is_pure=True)


def slices(tensors: Any) -> Pipe:
    given = values.nested(tensors)

    def elements(current: Pass, start: int) -> Iterator[Element]:
        arrays = arrays_of(nest.flatten(given), current)
        for row in range(start, _rows([array.shape for array in arrays]) or 0):
            yield [array[row, ...] for array in arrays]

    types = nest.map_leaves(values.type_of, given)
    rows = _rows([type.shape for type in nest.flatten(types)])
    return Pipe(nest.map_leaves(row_type, types), elements, rows, is_pure=True)


def row_type(type: TensorType) -> TensorType:
    return type.with_shape(type.shape and type.shape[1:])


def _rows(shapes: list[Any]) -> int | None:
    if not shapes or () in shapes:
        raise BadValueError("Only arrays with at least one axis can be cut into rows.")
    lengths = [shape and shape[0] for shape in shapes]
    if len(set(lengths) - {None}) > 1:
        raise BadValueError(f"The arrays must have equally many rows, but they have {lengths}.")
    return next((length for length in lengths if length is not None), None)


def numbers(steps: range, dtype: DType) -> Pipe:
    def elements(_: Pass, start: int) -> Iterator[Element]:
        return ([np.array(number, dtype.dtype)] for number in steps[start:])

    return Pipe(TensorType(dtype, ()), elements, len(steps), is_pure=True)


def generated(
    begin: Callable[[], Iterable[Any]], types: Any, source: str, data: Any = None
) -> Pipe:
    """With `types` None, they are read off the first few elements. `begin` may give `data`."""
    guessed = types is None
    # The pass that was begun to find the types goes on, since its iterable may have no other.
    begun: list[Iterator[Any]] = []
    if guessed:
        rest = iter(begin())
        first = list(map(deepcopy, islice(rest, values.SAMPLED)))
        types = values.common_types(list(map(values.components, first)), source)
        begun += [chain(first, rest)] if isinstance(begin, _Once) else []

    def elements(current: Pass, start: int) -> Iterator[Element]:
        opened = begun.pop if begun else begin
        if current.generator_log:
            opened = partial(
                current.generator_log.begin, current.path + current.reader, opened, data
            )
        for value in islice(opened(), start, None):
            # A generator may fill one array again and again.
            yield [x.copy() for x in values.element(value, types, source, check_shapes=not guessed)]

    return Pipe(types, elements, guessed=guessed)


def iterated(iterable: Iterable[Any], types: Any) -> Pipe:
    begin = _Once(iterable) if isinstance(iterable, Iterator) else lambda: iterable
    pipe = generated(begin, types, f"the {type(iterable).__name__}", iterable)
    holders = iterable, getattr(iterable, "batch_sampler", None)
    samplers = {type(getattr(holder, "sampler", None)).__name__ for holder in holders}
    is_shuffled = samplers & {"RandomSampler", "SubsetRandomSampler"}
    return replace(pipe, parts=(splits.Part(splits.LoaderOrder()),)) if is_shuffled else pipe


class _Once:
    def __init__(self, iterator: Iterator[Any]) -> None:
        self._unused = [iterator]

    def __call__(self) -> Iterator[Any]:
        if not self._unused:
            raise InvalidArgumentError(
                "An iterator, such as a running generator, can be gone through only once. Give the "
                "function that makes it to Dataset.from_generator, or use cache()."
            )
        return self._unused.pop()
