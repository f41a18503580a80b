"""Generators that a function makes and seeds for itself, as Keras does for each random layer.

The seed may be a number that only the run can tell. It becomes an operand of each draw, so equal
seeds give equal numbers, as they do in PyTorch.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from dataflow.torch.capture.patches import patched

_REAL = torch.Generator
# A real generator's own seed says which entry it stands for, since operators get only that one.
_FIRST_MARK = 0x6E4E_4A70_0000


@dataclass
class Seeded:
    seed: Any
    draws: int = 0


class Generators:
    def __init__(self) -> None:
        self._seeded: dict[int, Seeded] = {}

    def find(self, generator: torch.Generator) -> Seeded | None:
        return self._seeded.get(generator.initial_seed())

    @contextmanager
    def intercepted(self) -> Iterator[None]:
        seeded, tracing = self._seeded, {threading.get_ident()}

        class Kind(type(_REAL)):  # type: ignore[misc]
            def __instancecheck__(cls, instance: Any) -> bool:
                return isinstance(instance, _REAL)

        class Generator(_REAL, metaclass=Kind):  # type: ignore[misc,valid-type]
            def manual_seed(self, seed: Any) -> Any:
                if threading.get_ident() not in tracing:
                    return super().manual_seed(seed)
                mark = _FIRST_MARK + len(seeded)
                number = seed.item() if isinstance(seed, torch.Tensor) else seed
                seeded[mark] = Seeded(number % 2**63 if type(number) is int else number)
                return super().manual_seed(mark)

        try:
            with patched(torch, "Generator", Generator):
                yield
        finally:
            # A module that was imported meanwhile may keep the class.
            tracing.clear()
