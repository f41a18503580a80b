"""Generators that a function seeds for itself, as Keras does for each random layer.

The seed may be a number that only the run can tell. It becomes an operand of each draw, so equal
seeds give equal numbers, as they do in PyTorch.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from dataflow.torch.capture.patches import on_this_thread, patched

_REAL = torch.Generator
# The real generator is seeded with a mark, which says whose seed it has and how often it has drawn.
# So saving and restoring its state, as a checkpoint does, saves and restores those.
_FIRST_MARK = 0x6E4E_4A70 << 32
_DRAWS = 2**16


class Generators:
    def __init__(self) -> None:
        self._seeds: list[Any] = []
        self._adopted = ExitStack()

    def seed_of(self, generator: torch.Generator) -> Any:
        """None unless the function has seeded it."""
        index = (generator.initial_seed() - _FIRST_MARK) // _DRAWS
        return self._seeds[index] if 0 <= index < len(self._seeds) else None

    @staticmethod
    def draw(generator: torch.Generator) -> int:
        """How many draws it had made since it was seeded."""
        mark = generator.initial_seed()
        _REAL.manual_seed(generator, mark + 1)
        return mark % _DRAWS

    def adopt(self, generator: torch.Generator, seed: Any) -> None:
        """One from before the trace gives each call a seed."""
        self._adopted.callback(generator.set_state, generator.get_state())
        _REAL.manual_seed(generator, self._mark(seed))

    def _mark(self, seed: Any) -> int:
        number = seed.item() if isinstance(seed, torch.Tensor) else seed
        self._seeds.append(number if isinstance(number, torch.SymInt) else int(number) % 2**63)
        return _FIRST_MARK + (len(self._seeds) - 1) * _DRAWS

    @contextmanager
    def intercepted(self) -> Iterator[None]:
        mark, tracing = self._mark, {threading.get_ident()}

        class Kind(type(_REAL)):  # type: ignore[misc]
            def __instancecheck__(cls, instance: Any) -> bool:
                return isinstance(instance, _REAL)

        class Generator(_REAL, metaclass=Kind):
            def manual_seed(self, seed: Any) -> Any:
                return super().manual_seed(mark(seed) if threading.get_ident() in tracing else seed)

        def manual_seed(original: Any, seed: Any) -> Any:
            return torch.default_generator.manual_seed(mark(seed)) if tracing else original(seed)

        try:
            with (
                self._adopted,
                patched(torch, "Generator", Generator),
                patched(torch, "manual_seed", on_this_thread(torch.manual_seed, manual_seed)),
            ):
                yield
        finally:
            # A module that was imported meanwhile may keep these.
            tracing.clear()
