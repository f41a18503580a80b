"""The random generators that a user's iterable may shuffle by, so that a pass can be repeated."""

from __future__ import annotations

import random
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain, islice
from typing import Any

import numpy as np
from msgspec import Struct, field

_TWISTER_WORDS = 624
# A prefetch may be some short passes ahead, and an interleave has several open.
_PASSES_KEPT = 20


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

    def changed_by(self, later: Generators) -> Generators:
        """Only the states that are others by then. `restore` leaves the rest alone."""
        return Generators(
            b"" if self.python == later.python else self.python,
            b"" if self.numpy == later.numpy else self.numpy,
            [] if self.torch == later.torch else self.torch,
        )


class GeneratorLog:
    """What an iterator's latest passes over users' iterables drew from, as each began."""

    def __init__(self, stored: Mapping[str, Generators]) -> None:
        self.states, self._due = dict(stored), dict(stored)

    def begin(
        self, numbers: Sequence[int], begin: Callable[[], Iterable[Any]], data: Any
    ) -> Iterator[Any]:
        """The pass with these numbers, in the order that it had if it has been begun before."""
        key = ".".join(f"{number:09}" for number in numbers)
        if earlier := self._due.pop(key, None):
            earlier.restore(data)
        before = Generators.now(data)
        rest = iter(begin())
        first = list(islice(rest, 1))
        if (drawn := before.changed_by(Generators.now(data))) != Generators():
            self.states = dict(sorted({**self.states, key: drawn}.items())[-_PASSES_KEPT:])
        return chain(first, rest)


def _packed(words: Sequence[int]) -> bytes:
    return np.array(words, "<u4").tobytes()


def _torch_generators(data: Any) -> list[Any]:
    if (torch := sys.modules.get("torch")) is None:
        return []
    own = (getattr(x, "generator", None) for x in (data, getattr(data, "sampler", None)))
    return [torch.default_generator, *(x for x in own if isinstance(x, torch.Generator))]
