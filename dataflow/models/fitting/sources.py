"""Each kind of users' data as batches, from any position, so that training can resume."""

from __future__ import annotations

import itertools
import math
import weakref
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import suppress
from typing import Any

import numpy as np

from dataflow.data import Dataset
from dataflow.errors import BadTypeError, BadValueError
from dataflow.layers.base import positive
from dataflow.models.fitting.batches import Batch, as_arrays, dense, holds_arrays, rows_of, unpacked
from dataflow.models.fitting.lookahead import Lookahead
from dataflow.support import nest
from dataflow.support.conversion import is_sparse

DEFAULT_SIZE = 32

# A seed, and the number of the pass.
PassSeed = tuple[int, int]

# By its id, how many epochs each of the users' sources has been told have ended.
_ENDED: dict[int, int] = {}


class Source:
    #: How many batches there are in a pass, if that is known.
    length: int | None = None
    #: It cannot begin again, as a running generator cannot.
    is_one_shot = False
    #: A pass has begun, and `open` will go on with it.
    has_begun = False

    def __init__(self, data: Any) -> None:
        self.data, self.has_hooks = data, _has_hooks(data)
        # The latest pass, if it can be read ahead. One that has been left must be free to end.
        self._pass: Callable[[], Lookahead | None] = lambda: None

    def open(self, order: PassSeed, skip: int) -> Iterator[Batch]:
        """A pass but for its first `skip` batches."""
        raise NotImplementedError

    def preview(self, order: PassSeed, skip: int = 0) -> Iterator[Batch]:
        """The same, but what it gives is not used up."""
        return self.open(order, skip)

    def first(self) -> Batch:
        """One to trace with."""
        for batch in self.preview((0, 0)):
            return batch
        raise BadValueError("The data has no batches.")

    def later(self) -> Batch | None:
        """The batch after the next, if it can be had at once and no code of the user's can tell."""
        batches = self._pass()
        return batches.later() if batches else None

    def _foreseeable(self, batches: Iterator[Batch], may_take: Callable[[], bool]) -> Lookahead:
        self._pass = weakref.ref(found := Lookahead(batches, may_take))
        return found

    def restart(self) -> None:
        """Give up a pass that has begun, if another can follow."""

    def begin_epoch(self) -> None:
        if hasattr(self.data, "on_epoch_begin"):
            self.data.on_epoch_begin()

    def end_epoch(self) -> None:
        if hasattr(self.data, "on_epoch_end"):
            self.data.on_epoch_end()
        if self.has_hooks:
            with suppress(TypeError):
                if (key := id(self.data)) not in _ENDED:
                    weakref.finalize(self.data, _ENDED.pop, key, None)
                _ENDED[key] = _ENDED.get(key, 0) + 1

    def skip_to(self, epoch: int) -> None:
        """Tell a source of the epochs that it missed, since its state may follow from them."""
        for _ in range(epoch - _ENDED.get(id(self.data), 0) if self.has_hooks else 0):
            self.begin_epoch()
            self.end_epoch()


class ArraySource(Source):
    def __init__(self, whole: Batch, size: int | None, shuffle: bool) -> None:
        super().__init__(whole)
        self.shuffle, self.rows = shuffle, whole.rows
        self.size = positive("batch_size", DEFAULT_SIZE if size is None else size)
        self.length = math.ceil(self.rows / self.size)
        self._is_sparse = any(map(is_sparse, nest.flatten(whole)))

    def first(self) -> Batch:
        return dense(rows_of(self.data, slice(self.size)))

    def open(self, order: PassSeed, skip: int) -> Iterator[Batch]:
        return self._foreseeable(self._batches(order, skip), lambda: True)

    def _batches(self, order: PassSeed, skip: int) -> Iterator[Batch]:
        shuffled = np.random.default_rng(order).permutation(self.rows) if self.shuffle else None
        for start in range(skip * self.size, self.rows, self.size):
            span = slice(start, start + self.size)
            batch = rows_of(self.data, span if shuffled is None else shuffled[span])
            yield dense(batch) if self._is_sparse else batch


class IterableSource(Source):
    """Any iterable of batches. It decides their order, and resuming reads past those done."""

    def __init__(self, data: Any) -> None:
        super().__init__(data)
        self._begun: Iterator[Any] | None = None
        self.is_one_shot, self.length = isinstance(data, Iterator), _length(data)

    @property
    def has_begun(self) -> bool:  # type: ignore[override]
        return self._begun is not None

    def first(self) -> Batch:
        items = self._items()
        head = list(itertools.islice(items, 1))
        if not head:
            raise BadValueError("The data has no batches.")
        self._begun = itertools.chain(head, items)
        return unpacked(head[0])

    def open(self, order: PassSeed, skip: int) -> Iterator[Batch]:
        return map(unpacked, itertools.islice(self._items(), skip, None))

    def preview(self, order: PassSeed, skip: int = 0) -> Iterator[Batch]:
        self.restart()
        if not self.is_one_shot:
            return self.open(order, skip)
        ahead, self._begun = itertools.tee(self._items())
        return map(unpacked, itertools.islice(ahead, skip, None))

    def restart(self) -> None:
        if not self.is_one_shot:
            self._begun = None

    def begin_epoch(self) -> None:
        if self.has_hooks:
            # The hook may decide the pass's order.
            self.restart()
            super().begin_epoch()

    def _items(self) -> Iterator[Any]:
        begun, self._begun = self._begun, None
        try:
            return begun or iter(self.data)
        except TypeError:
            raise BadTypeError(
                f"The data is arrays, or an iterable of batches, not {self.data!r:.80}."
            ) from None


class IndexedSource(Source):
    """Batches by number, as Keras's PyDataset gives them. An epoch may change how many."""

    def __init__(self, data: Any, shuffle: bool) -> None:
        super().__init__(data)
        self.shuffle = shuffle

    @property
    def length(self) -> int | None:  # type: ignore[override]
        return _length(self.data) if isinstance(self.data, Sized) else self.data.num_batches

    def open(self, order: PassSeed, skip: int) -> Iterator[Batch]:
        numbers: Iterable[int] = itertools.count()
        if (length := self.length) is not None:
            rng = np.random.default_rng(order)
            numbers = rng.permutation(length).tolist() if self.shuffle else range(length)
        return (unpacked(self.data[number]) for number in itertools.islice(numbers, skip, None))


class DatasetSource(Source):
    """A Dataset. Its own entropy decides its order, as it does when it is iterated directly."""

    def __init__(self, dataset: Dataset) -> None:
        super().__init__(dataset)
        self.entropy = dataset._entropy
        self.length = count if (count := dataset.cardinality()) >= 0 else None

    def open(self, order: PassSeed, skip: int) -> Iterator[Batch]:
        elements, may_take = self.data._opened(self.entropy, order[1], skip)
        return self._foreseeable(map(unpacked, elements), may_take)


def source_of(data: Batch, size: int | None, steps: int | None, shuffle: bool = False) -> Source:
    """`steps` is how many batches are wanted at a time, if not all."""
    if holds_arrays(data):
        return ArraySource(as_arrays(data), size, shuffle)
    if data.y is not None or data.sample_weight is not None or size is not None:
        raise BadValueError(
            "An iterable gives whole batches of (x, y) or (x, y, sample_weight), so it takes no "
            "`y`, `sample_weight` or `batch_size`."
        )
    source: Source
    if isinstance(data.x, Dataset):
        source, is_endless = DatasetSource(data.x), data.x.cardinality() == -1
    elif _is_indexed(data.x):
        source = IndexedSource(data.x, shuffle and _has_hooks(data.x))
        is_endless = source.length is None
    else:
        source, is_endless = IterableSource(data.x), False
    if is_endless and steps is None:
        raise BadValueError("The data repeats for ever, so say how many steps to take.")
    return source


def _has_hooks(data: Any) -> bool:
    return hasattr(data, "on_epoch_end") or hasattr(data, "on_epoch_begin")


def _is_indexed(data: Any) -> bool:
    """An object that has an `__iter__` and nothing of Keras's is left to iterate itself."""
    is_counted = isinstance(data, Sized) or hasattr(data, "num_batches")
    is_keras_like = _has_hooks(data) or not isinstance(data, Iterable)
    return hasattr(type(data), "__getitem__") and is_counted and is_keras_like


def _length(data: Any) -> int | None:
    try:
        return len(data)
    except TypeError:
        return None
