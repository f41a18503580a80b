"""Users' data as batches, from any position, so that training can resume where it stopped."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sized
from numbers import Number
from typing import Any, NamedTuple, Protocol

import numpy as np

from dataflow import nest
from dataflow.data import Dataset
from dataflow.errors import BadTypeError, BadValueError
from dataflow.layers.base import positive
from dataflow.tensor import Tensor
from workers.tracing import is_array

DEFAULT_SIZE = 32


class Batch(NamedTuple):
    """Each part is arrays, alone or nested, or None."""

    x: Any
    y: Any = None
    sample_weight: Any = None

    @property
    def rows(self) -> int:
        return len(nest.flatten(self.x)[0])


class Batches(Protocol):
    #: How many there are in a pass, if that is known.
    length: int | None

    def first(self) -> Batch:
        """One to trace with. It is not used up."""

    def open(self, order: tuple[int, int], skip: int) -> Iterator[Batch]:
        """A pass but for its first `skip` batches. `order` is a seed and the pass's number."""


class Arrays:
    def __init__(self, whole: Batch, size: int | None, shuffle: bool) -> None:
        self._whole, self._shuffle = whole, shuffle
        self.size = positive("batch_size", DEFAULT_SIZE if size is None else size)
        self.rows = whole.rows
        self.length: int | None = math.ceil(self.rows / self.size)

    def first(self) -> Batch:
        return rows_of(self._whole, slice(self.size))

    def open(self, order: tuple[int, int], skip: int) -> Iterator[Batch]:
        shuffled = np.random.default_rng(order).permutation(self.rows) if self._shuffle else None
        for start in range(skip * self.size, self.rows, self.size):
            span = slice(start, start + self.size)
            yield rows_of(self._whole, span if shuffled is None else shuffled[span])


class Iterated:
    """Any iterable of batches. It decides their order, and resuming reads past those done."""

    def __init__(self, data: Any) -> None:
        self._data = data
        self._begun: Iterator[Any] | None = None
        try:
            self.length = len(data) if isinstance(data, Sized) else None
        except TypeError:
            self.length = None

    def first(self) -> Batch:
        items = self._items()
        head = list(itertools.islice(items, 1))
        if not head:
            raise BadValueError("The data has no batches.")
        self._begun = itertools.chain(head, items)
        return _unpacked(head[0])

    def open(self, order: tuple[int, int], skip: int) -> Iterator[Batch]:
        return map(_unpacked, itertools.islice(self._items(), skip, None))

    def _items(self) -> Iterator[Any]:
        begun, self._begun = self._begun, None
        try:
            return begun or iter(self._data)
        except TypeError:
            raise BadTypeError(
                f"The data is arrays, or an iterable of batches, not {self._data!r:.80}."
            ) from None


class Piped:
    """A Dataset. Its own entropy decides its order, as it does when it is iterated directly."""

    def __init__(self, dataset: Dataset) -> None:
        self._dataset, self.entropy = dataset, dataset._entropy
        self.length = count if (count := dataset.cardinality()) >= 0 else None

    def first(self) -> Batch:
        for batch in self.open((0, 0), 0):
            return batch
        raise BadValueError("The data has no batches.")

    def open(self, order: tuple[int, int], skip: int) -> Iterator[Batch]:
        return map(_unpacked, self._dataset._resumed(self.entropy, order[1], skip))


def batches(data: Batch, size: int | None, steps: int | None, shuffle: bool = False) -> Batches:
    """`steps` is how many of them are wanted at a time, if not all."""
    if holds_arrays(data):
        return Arrays(as_arrays(data), size, shuffle)
    if data.y is not None or data.sample_weight is not None or size is not None:
        raise BadValueError(
            "An iterable gives whole batches of (x, y) or (x, y, sample_weight), so it takes no "
            "`y`, `sample_weight` or `batch_size`."
        )
    if not isinstance(data.x, Dataset):
        return Iterated(data.x)
    if steps is None and data.x.cardinality() == -1:
        raise BadValueError("The Dataset repeats for ever, so say how many steps to take.")
    return Piped(data.x)


def holds_arrays(data: Batch) -> bool:
    """A list is several inputs, or the rows of one. A list of tuples of arrays is batches."""
    x = data.x
    if isinstance(x, list):
        return data.y is not None or not x or not isinstance(x[0], tuple | list) or _is_numbers(x)
    return is_array(x) or isinstance(x, tuple | Mapping | Tensor)


def as_arrays(data: Batch, advice: str = "") -> Batch:
    batch = Batch(*map(_converted, data))
    arrays = [x for x in nest.flatten(batch) if x is not None]
    if batch.x is None or any(x.ndim == 0 for x in arrays) or len(set(map(len, arrays))) != 1:
        shapes = ", ".join(str(x.shape) for x in arrays)
        raise BadValueError(
            f"Each array needs a row for each example, but they are {shapes}.{advice}"
        )
    return batch


def rows_of(batch: Batch, rows: Any) -> Batch:
    return nest.map_leaves(lambda x: None if x is None else x[rows], batch)


def split(data: Batch, share: float) -> tuple[Batch, Batch]:
    """The rows to train on, and the last `share` of them to validate on."""
    if not holds_arrays(data):
        raise BadValueError("`validation_split` needs arrays. Give an iterable `validation_data`.")
    whole = as_arrays(data)
    cut = math.floor(whole.rows * (1 - share))
    if not 0 < cut < whole.rows:
        raise BadValueError(f"validation_split={share} leaves a part of {whole.rows} rows empty.")
    return rows_of(whole, slice(cut)), rows_of(whole, slice(cut, None))


def validation_set(data: Any) -> Batch:
    is_parts = isinstance(data, tuple) or (isinstance(data, list) and holds_arrays(Batch(data)))
    return _parts(data) if is_parts else Batch(data)


def weighed_by_class(batch: Batch, class_weight: Mapping[int, float]) -> Batch:
    if batch.sample_weight is not None or not is_array(batch.y):
        raise BadValueError("`class_weight` needs one array of labels, and no `sample_weight`.")
    y = batch.y[..., 0] if batch.y.ndim > 1 and batch.y.shape[-1] == 1 else batch.y
    classes = y.argmax(-1) if y is batch.y and y.ndim > 1 else np.rint(y)
    weights = np.ones(classes.shape, np.float32)
    for number, weight in class_weight.items():
        weights[classes == number] = weight
    return batch._replace(sample_weight=weights)


def nothing_to(purpose: str) -> BadValueError:
    return BadValueError(
        f"There are no rows to {purpose}. If the data is an iterator or a generator, it may be "
        "used up: give something that can be iterated again, such as a list or a Dataset."
    )


def _unpacked(item: Any) -> Batch:
    parts = _parts(item) if isinstance(item, list | tuple) else Batch(item)
    return as_arrays(parts, " The data must give whole batches, as a Dataset does after `batch`.")


def _parts(items: Any) -> Batch:
    if not 1 <= len(items) <= 3:
        raise BadValueError(f"Data is x, (x, y) or (x, y, sample_weight), not {len(items)} parts.")
    return Batch(*items)


def _is_numbers(value: Any) -> bool:
    while isinstance(value, list | tuple) and value:
        value = value[0]
    return isinstance(value, Number | np.generic)


def _converted(value: Any) -> Any:
    if value is None:
        return None
    if isinstance(value, Mapping):
        return {key: _converted(item) for key, item in value.items()}
    if isinstance(value, list | tuple) and value and not _is_numbers(value):
        return (
            tuple(map(_converted, value)) if isinstance(value, tuple) else [*map(_converted, value)]
        )
    array = np.asarray(value)
    if array.dtype.kind not in "biuf":
        raise BadTypeError(f"A Model takes arrays of numbers, not of {array.dtype}.")
    return array
