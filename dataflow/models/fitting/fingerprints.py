"""Tells the data that a checkpoint was trained on from other data, in whatever order it comes.

Each row has three hashes: of its inputs, of its labels and weights, and of both. Arrays are known
by the sums of those. An iterable is known by the smallest that its first pass gave (a bottom-k
sketch). But it may crop, flip or sample at random, so it counts as other data only if it differs
from the sketch by clearly more than it differs from itself. If no input ever repeats, what is left
to compare is the means of the inputs, and of their products with the labels.
"""

from __future__ import annotations

import math
import zlib
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import numpy as np
from msgspec import Struct, field

from dataflow.models.fitting.batches import Batch, rows_of
from dataflow.models.fitting.moments import Moments
from dataflow.models.fitting.sources import ArraySource, Source
from dataflow.support import nest
from dataflow.support.conversion import is_sparse
from dataflow.support.stored import Count

# What to call each hash, in the order in which a difference is looked for.
_PARTS = ("inputs", "labels or sample weights", "labels or sample weights")
_LABELS = 1
_KEPT = 1024
# Of larger arrays, every row is still hashed, but only some of its values.
_ARRAY_VALUES = 1 << 26
_FEWEST_COLUMNS, _MOST_COLUMNS, _RUNS = 64, 4096, 8
_CHUNK_VALUES = 1 << 20
# What one look at an iterable may read. A one-shot iterator's batches wait in memory.
_LOOK_ROWS, _LOOK_BYTES, _HELD_BYTES = 1 << 16, 1 << 28, 1 << 25
_LOOKS, _MOST_LOOKS = 5, 32

# How many of one sketch's rows another has, and how many it would have if the data were the same.
Tally = tuple[Count, Count]


class Sketch(Struct):
    """For each part, `hashes` has the smallest, sorted, and `again` a tally of the next pass."""

    hashes: tuple[bytes, bytes, bytes] = (b"", b"", b"")
    rows: Count = 0
    is_whole: bool = False
    again: list[Tally] = field(default_factory=list)
    moments: Moments = field(default_factory=Moments)

    def __post_init__(self) -> None:
        if any(len(x) % 8 for x in self.hashes) or len(self.again) not in (0, len(_PARTS)):
            raise ValueError("it is no sketch of rows")

    def recording(
        self, batches: Iterator[Batch], left: int | None, has_every_row: bool = True
    ) -> Iterator[Batch]:
        """Pass on the batches that are `left`. A pass that may never end is recorded so far."""
        is_first = not self.is_whole
        for number, batch in enumerate(batches, 1):
            if is_first and (left is not None or self.rows < 2 * _LOOK_ROWS):
                self._add(_hashes(batch))
                self.moments.add(batch)
                self.is_whole = has_every_row and number == left
            elif self.is_whole and (not self.again or self.again[0][1] < _KEPT // 4):
                self.again = _added(self.again, self._tally(_hashes(batch)))
            else:
                is_first = False
            yield batch
        self.is_whole |= has_every_row and is_first and self.rows > 0

    def difference(self, source: Source, is_done: bool) -> str | None:
        """What of the source is clearly not what was recorded. `is_done` if none will be read."""
        if not self.rows:
            return None
        budget = (self.rows + 1, _HELD_BYTES) if source.is_one_shot else (_LOOK_ROWS, _LOOK_BYTES)
        batches = source.preview((0, 0))
        fresh = _look(batches, *budget)
        if _is_all(found := self._shared_with(fresh)):
            return None
        looks = [fresh]
        if not self.is_whole and not fresh.is_whole:
            usual = fresh._has(_look(batches, *budget))
            # Sorted rows repeat their labels for a long while, and then change.
            usual[_LABELS] = 0, 0
        elif source.is_one_shot:
            # There is no second look. If in doubt, old results must not pass for this data's.
            usual = [(_KEPT, _KEPT) if self.is_whole and is_done else (0, 0)] * len(_PARTS)
        elif self.again and not fresh.is_whole:
            usual = self.again
        else:
            usual = []
            while len(looks) < _looks_wanted(fresh, usual):
                source.end_epoch()
                source.begin_epoch()
                looks.append(_look(source.preview((0, len(looks))), *budget))
                if fresh.is_whole:
                    pairs = zip(found, self._shared_with(looks[-1]), strict=True)
                    found = [max(pair, key=lambda x: x[0] - x[1]) for pair in pairs]
                    if _is_all(found):
                        return None
                usual = _added(usual, fresh._has(looks[-1]))
            if self.again and _is_all(usual):
                # A rare transformation may have shown in training, and in none of these looks.
                usual = self.again
        for part, name in enumerate(_PARTS):
            if _falls_short(found[part], usual[part], fresh.is_whole and part != _LABELS):
                return name
        is_comparable = self.is_whole and len(looks) >= _LOOKS
        if is_comparable and self.moments.stands_out([look.moments for look in looks]):
            return "inputs or labels"
        return None

    def _shared_with(self, fresh: Sketch) -> list[Tally]:
        """Only a whole pass can be expected to have the other's rows, if either is one."""
        if not self.is_whole:
            return fresh._has(self)
        return _added(self._has(fresh), fresh._has(self)) if fresh.is_whole else self._has(fresh)

    def _part(self, part: int) -> np.ndarray:
        return np.frombuffer(self.hashes[part], "<u8")

    def _limit(self, part: int) -> np.uint64:
        """It has every row that it was given whose hash is no more than this."""
        kept = self._part(part)
        return kept[-1] if len(kept) >= _KEPT else np.uint64(2**64 - 1)

    def _add(self, parts: list[np.ndarray]) -> None:
        merged: Any = list(self.hashes)
        for part, hashes in enumerate(parts):
            if (small := hashes[hashes <= self._limit(part)]).size:
                merged[part] = np.union1d(self._part(part), small)[:_KEPT].astype("<u8").tobytes()
        self.hashes, self.rows = tuple(merged), self.rows + len(parts[0])

    def _has(self, other: Sketch) -> list[Tally]:
        return self._tally([other._part(part) for part in range(len(_PARTS))])

    def _tally(self, hashes: list[np.ndarray]) -> list[Tally]:
        tried = [x[x <= self._limit(part)] for part, x in enumerate(hashes)]
        return [(int(np.isin(x, self._part(part)).sum()), len(x)) for part, x in enumerate(tried)]


class Fingerprint(Struct):
    """Only arrays have `sums` and an `order`. An iterable's `sketch` fills as it is read."""

    sums: list[int] = field(default_factory=list)
    order: int = 0
    sketch: Sketch = field(default_factory=Sketch)

    @classmethod
    def of(cls, source: Source) -> Fingerprint:
        if not isinstance(source, ArraySource):
            return cls()
        columns = max(_FEWEST_COLUMNS, _ARRAY_VALUES // max(1, source.rows))
        width = sum(math.prod(x.shape[1:]) for x in nest.flatten(source.data) if x is not None)
        step = max(1, _CHUNK_VALUES // max(1, min(width, columns)))
        sums, order, sketch = np.zeros(len(_PARTS), np.uint64), 0, Sketch(is_whole=True)
        for start in range(0, source.rows, step):
            hashes = _hashes(rows_of(source.data, slice(start, start + step)), columns)
            sums += np.sum(hashes, 1, np.uint64)
            order = zlib.crc32(hashes[-1].astype("<u8").data, order)
            # The same rows may come from an iterable next time, if both hash all their values.
            if width <= min(columns, _MOST_COLUMNS):
                sketch._add(hashes)
        return cls(sums.tolist(), order, sketch if sketch.rows else Sketch())

    def difference(self, other: Fingerprint, source: Source, is_done: bool) -> str | None:
        """What differs in `source`, whose fingerprint so far is `other`."""
        if not (self.sums and other.sums):
            return self.sketch.difference(source, is_done)
        pairs = zip(_PARTS, self.sums, other.sums, strict=False)
        return next((name for name, ours, theirs in pairs if ours != theirs), None)


def _look(batches: Iterator[Batch], rows: int, size: int) -> Sketch:
    sketch = Sketch()
    for batch in batches:
        sketch._add(_hashes(batch))
        sketch.moments.add(batch)
        size -= batch.nbytes
        if sketch.rows >= rows or size <= 0:
            return sketch
    sketch.is_whole = True
    return sketch


def _looks_wanted(first: Sketch, usual: list[Tally]) -> int:
    if not first.is_whole:
        return 2
    # A few batches may well be transformed alike several times running.
    affordable = _LOOK_ROWS // 8 // max(1, first.rows) if _is_all(usual) else 0
    return max(_LOOKS, min(_MOST_LOOKS, affordable))


def _is_all(tallies: list[Tally]) -> bool:
    return all(hits == trials for hits, trials in tallies)


def _added(first: list[Tally], second: list[Tally]) -> list[Tally]:
    pairs = zip(first, second, strict=True)
    return [(a + c, b + d) for (a, b), (c, d) in pairs] if first else second


def _falls_short(found: Tally, usual: Tally, is_whole: bool) -> bool:
    """Whether fewer rows were found than chance can explain, given how many usually are."""
    (hits, trials), (repeats, tries) = found, usual
    if is_whole and repeats == tries > 0:
        return hits < trials
    missed = max(0.0, 1 - repeats / (tries + 1))
    if not hits:
        return missed**trials < 1e-9
    # Whole batches may be transformed together, so the margin is far wider than a binomial's.
    return trials - hits >= max(8, (3 * missed + 0.03) * trials)


def _hashes(batch: Batch, columns: int = _MOST_COLUMNS) -> list[np.ndarray]:
    inputs, labels = np.zeros((2, batch.rows), np.uint64)
    for total, part in ((inputs, batch.x), (labels, batch[1:])):
        for array in nest.flatten(part):
            if array is not None:
                total[:] = _mixed(total + _weighted_sums(array, columns))
    return [inputs, labels, _mixed(inputs + _mixed(labels))]


def _weighted_sums(array: Any, most: int) -> np.ndarray:
    """Of each row's values as float32, to which zeros, and so padding, add nothing."""
    if is_sparse(array) and array.ndim == 1:
        array = array.toarray()
    rows = array.reshape(array.shape[0], math.prod(array.shape[1:]))
    if (width := rows.shape[1]) > most:
        # A few runs, since a stride would touch every page of a mapped file.
        starts = (np.arange(_RUNS) * 2 + 1) * width // (2 * _RUNS) - most // (2 * _RUNS)
        rows = rows[:, (starts[:, None] + np.arange(most // _RUNS)).ravel()]
    factors = _factors(rows.shape[1])
    with np.errstate(over="ignore"):
        values = rows.astype(np.float32, copy=is_sparse(rows))
    if not is_sparse(values):
        return values.view(np.uint32).astype(np.uint64) @ factors
    values.sum_duplicates()
    values.data = values.data.view(np.uint32).astype(np.uint64)
    return values @ factors


@lru_cache(8)
def _factors(count: int) -> np.ndarray:
    return _mixed(np.arange(1, count + 1, dtype=np.uint64)) | np.uint64(1)


def _mixed(x: np.ndarray) -> np.ndarray:
    """Every bit of a value affects every bit of the result. The factors are SplitMix64's."""
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))
