"""Steps that join elements into batches, and part them again."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np

from dataflow import dtypes
from dataflow.core import shapes
from dataflow.core.shapes import TensorShape, TensorType
from dataflow.data import blocks, splits
from dataflow.data.functions import Count, Function
from dataflow.data.pipe import Element, Pass, Pipe, seekable
from dataflow.data.sources import row_type
from dataflow.errors import BadValueError, InvalidArgumentError
from dataflow.support import nest


class Stacking:
    """Joins elements of equal shapes."""

    def __init__(self, pipe: Pipe) -> None:
        self.types = pipe.leaves

    def __call__(self, elements: Sequence[Element], longest: int | None = None) -> Element:
        try:
            return [np.stack(arrays) for arrays in zip(*elements, strict=True)]
        except ValueError:
            found = next(
                x for c in zip(*elements, strict=True) if len(x := {a.shape for a in c}) > 1
            )
            listed = " and ".join(map(shapes.describe, sorted(found)[:2]))
            raise InvalidArgumentError(
                f"Elements of the shapes {listed} cannot share a batch. Use padded_batch."
            ) from None


class Padding(Stacking):
    """Joins elements, each padded to given sizes or else to the largest among them."""

    def __init__(self, pipe: Pipe, padded_shapes: Any, padding_values: Any) -> None:
        given = _for_each(padded_shapes, pipe.types, "padded_shapes", _is_shape)
        self.types = [_padded(x, shape, pipe) for x, shape in zip(pipe.leaves, given, strict=True)]
        fills = _for_each(padding_values, pipe.types, "padding_values", np.isscalar)
        self._fills = [
            dtypes.to_array(
                (b"" if x.dtype is dtypes.string else 0) if fill is None else fill, x.dtype
            )
            for x, fill in zip(self.types, fills, strict=True)
        ]

    def __call__(self, elements: Sequence[Element], longest: int | None = None) -> Element:
        batch = []
        for type, fill, *arrays in zip(self.types, self._fills, *elements, strict=True):
            if {array.ndim for array in arrays} != {type.rank}:
                raise InvalidArgumentError(f"Only elements of rank {type.rank} pad to {type}.")
            largest = tuple(map(max, zip(*(array.shape for array in arrays), strict=True)))
            pairs = list(zip(type.shape, largest, strict=True))
            shape = [(longest or most) if size is None else size for size, most in pairs]
            if any(most > size for size, most in zip(shape, largest, strict=True)):
                raise InvalidArgumentError(
                    f"An element of shape {shapes.describe(largest)} is larger than the padded "
                    f"shape, {shapes.describe(shape)}."
                )
            batch.append(np.full((len(arrays), *shape), fill, fill.dtype))
            for row, array in enumerate(arrays):
                batch[-1][row, ...][tuple(slice(size) for size in array.shape)] = array
        return batch


def _is_shape(value: Any) -> bool:
    sizes = isinstance(value, list | tuple) and all(x is None or np.isscalar(x) for x in value)
    return sizes or isinstance(value, TensorShape)


def _for_each(given: Any, types: Any, name: str, is_one: Callable[[Any], bool]) -> list[Any]:
    """An argument's part for each component. One part may stand for several."""
    if (
        isinstance(types, TensorType)
        or given is None
        or (is_one(given) and not _fits(given, types))
    ):
        return [given] * len(nest.flatten(types))
    if not _fits(given, types):
        raise BadValueError(f"`{name}` is not nested as {nest.map_leaves(str, types)} is.")
    keys = sorted(types, key=str) if isinstance(types, dict) else range(len(types))
    return [part for key in keys for part in _for_each(given[key], types[key], name, is_one)]


def _fits(given: Any, types: Any) -> bool:
    if isinstance(types, dict):
        return isinstance(given, dict) and given.keys() == types.keys()
    return isinstance(given, list | tuple) and len(given) == len(types)


def _padded(type: TensorType, given: Any, pipe: Pipe) -> TensorType:
    if given is None:
        return type.with_shape([None] * type.rank if pipe.guessed else type.shape[: type.rank])
    sizes = given if np.iterable(given) else [given]
    shape = shapes.as_shape([None if size == -1 else size for size in sizes])
    if type.shape is not None and len(shape) != type.rank:
        raise BadValueError(f"{type} cannot be padded to {shapes.describe(shape)}.")
    return type.with_shape(shape)


def batch_types(pipe: Pipe, join: Stacking, rows: int | None) -> Any:
    types = (x.with_shape(None if x.shape is None else (rows, *x.shape)) for x in join.types)
    return nest.pack_as(pipe.types, types)


def batched(pipe: Pipe, size: Count, join: Stacking, *, only_full: bool) -> Pipe:
    def elements(current: Pass, start: int) -> Iterator[Element]:
        rows = size.of(current)
        if pipe.blocks and type(join) is Stacking:
            yield from blocks.batches(pipe.blocks(current, start * rows), rows, only_full=only_full)
            return
        rest = pipe.elements(current, start * rows)
        while (group := list(islice(rest, rows))) and (len(group) == rows or not only_full):
            yield join(group)

    count = pipe.count if size.known else None
    if size.known and pipe.length:
        count = pipe.length // size.known if only_full else -(-pipe.length // size.known)
    types = batch_types(pipe, join, size.known if only_full else None)
    parts = splits.regrouped(pipe.parts, size.known)
    return pipe.then(
        elements, types=types, count=count, guessed=False, parts=parts, is_pure=pipe.is_pure
    )


def bucketed(
    pipe: Pipe,
    length_of: Function,
    boundaries: Sequence[int],
    sizes: Sequence[int],
    join: Stacking,
    *,
    to_boundary: bool,
    only_full: bool,
) -> Pipe:
    if (
        len(sizes) != len(boundaries) + 1
        or min(sizes) < 1
        or list(boundaries) != sorted(boundaries)
    ):
        raise BadValueError(
            "`bucket_boundaries` must rise, and `bucket_batch_sizes` needs one positive size more "
            f"than there are boundaries; got {list(boundaries)} and {list(sizes)}."
        )

    def batch(bucket: int, group: list[Element]) -> Element:
        return join(group, boundaries[bucket] - 1 if to_boundary else None)

    def elements(current: Pass) -> Iterator[Element]:
        waiting: dict[int, list[Element]] = {}
        for number, element in enumerate(pipe.elements(current, 0)):
            length = int(length_of(element, current, number)[0])
            bucket = bisect.bisect_right(boundaries, length)
            if to_boundary and bucket == len(boundaries):
                raise InvalidArgumentError(f"The length {length} is not below the last boundary.")
            waiting.setdefault(bucket, []).append(element)
            if len(waiting[bucket]) == sizes[bucket]:
                yield batch(bucket, waiting.pop(bucket))
        for bucket in () if only_full else sorted(waiting):
            yield batch(bucket, waiting[bucket])

    types = batch_types(pipe, join, None)
    return pipe.then(seekable(elements), types=types, count=None, guessed=False)


def unbatched(pipe: Pipe) -> Pipe:
    if any(type.shape == () for type in pipe.leaves):
        raise BadValueError("A scalar has no rows to unbatch.")

    def elements(current: Pass) -> Iterator[Element]:
        for batch in pipe.elements(current, 0):
            if len(rows := {len(array) for array in batch}) > 1:
                raise InvalidArgumentError(f"A batch's components have {sorted(rows)} rows.")
            yield from ([array[row, ...] for array in batch] for row in range(len(batch[0])))

    types = nest.map_leaves(row_type, pipe.types)
    return pipe.then(seekable(elements), types=types, count=None, guessed=False)
