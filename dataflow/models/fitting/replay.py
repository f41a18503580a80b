"""Tells whether an iterable that is read again has come back to where a pass stopped."""

from __future__ import annotations

import itertools
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

from dataflow.models.fitting.batches import Batch
from dataflow.support import nest

#: How many batches are known by their checksums.
RECENT = 16
_CHECKED_VALUES = 1024

# Of a batch's inputs, and of its labels.
Checksums = tuple[int, int]


def checksums(batch: Batch) -> Checksums:
    return _checksum(batch.x), _checksum(batch.y)


def repeats(batches: Iterator[Batch], recent: Sequence[Checksums]) -> bool:
    """Whether the next batches, which it uses up, have the rows that `recent` came from."""
    found = [checksums(batch) for batch in itertools.islice(batches, len(recent))]
    labels = [y for _, y in recent]
    # Augmented inputs never repeat, but labels that differ in every batch tell the order too.
    is_telling = len(set(labels)) == len(labels) >= RECENT // 4
    return found == list(recent) or (is_telling and labels == [y for _, y in found])


def _checksum(part: Any) -> int:
    total = 0
    for x in nest.flatten(part):
        if x is not None:
            total = zlib.crc32(x.flat[:: x.size // _CHECKED_VALUES | 1].tobytes(), total)
    return total
