"""Brings an iterable back to where a pass stopped, if it can be made to repeat its order.

A loader shuffles by the process's random generators or its own. So those are put back as they were
when the pass began, and the last batches that were trained on show whether that was enough.
"""

from __future__ import annotations

import itertools
import random
import sys
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from msgspec import Struct, field

from dataflow import nest
from workers.fitting.batches import Batch

#: How many batches are known by their checksums.
RECENT = 16
_CHECKED_VALUES = 1024
_TWISTER_WORDS = 624

# Of a batch's inputs, and of its labels.
Checksums = tuple[int, int]


class Generators(Struct):
    """The states of Python's and NumPy's global generators, and of PyTorch's and a loader's."""

    python: bytes = b""
    numpy: bytes = b""
    torch: list[bytes] = field(default_factory=list)

    @classmethod
    def now(cls, data: Any) -> Generators:
        state: Any = np.random.get_state(legacy=False)["state"]
        return cls(
            _packed(random.getstate()[1]),
            _packed([*state["key"], state["pos"]]) if "pos" in state else b"",
            [generator.get_state().numpy().tobytes() for generator in _torch_generators(data)],
        )

    def restore(self, data: Any) -> None:
        """A state that this process cannot take shows later, as another order."""
        with suppress(ValueError):
            random.setstate((3, tuple(np.frombuffer(self.python, "<u4").tolist()), None))
        with suppress(ValueError, IndexError):
            words = np.frombuffer(self.numpy, "<u4")
            place = min(int(words[-1]), _TWISTER_WORDS)
            np.random.set_state(("MT19937", words[:-1], place, 0, 0.0))
        for generator, state in zip(_torch_generators(data), self.torch, strict=False):
            with suppress(RuntimeError):
                generator.set_state(sys.modules["torch"].from_numpy(np.array([*state], np.uint8)))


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


def _packed(words: Sequence[int]) -> bytes:
    return np.array(words, "<u4").tobytes()


def _torch_generators(data: Any) -> list[Any]:
    if (torch := sys.modules.get("torch")) is None:
        return []
    own = (getattr(x, "generator", None) for x in (data, getattr(data, "sampler", None)))
    return [torch.default_generator, *(x for x in own if isinstance(x, torch.Generator))]
