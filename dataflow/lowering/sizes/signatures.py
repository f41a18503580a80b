"""The guards of a segment that has symbolic sizes: they tell if it serves a run, and bind it."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dataflow.core.host_values import batch_axis
from dataflow.core.shapes import Size
from dataflow.errors import DataflowError
from dataflow.lowering.live_values import AbstractValue
from dataflow.lowering.partial_evaluation import Guard, run_steps
from dataflow.lowering.sizes.symbols import Symbols
from dataflow.support.symbolic.example import Condition, Example
from dataflow.support.symbolic.formulas import compiled
from dataflow.support.symbolic.size import LEAST_SYMBOL, varies


def shape_of(value: Any) -> tuple[int, ...]:
    """That of a value whose sizes may be symbolic, and for any other none."""
    if isinstance(value, np.ndarray):
        return value.shape
    return value.type.shape if isinstance(value, AbstractValue) else ()


@dataclass(frozen=True)
class Reading:
    """Observes a value's shape, or else its elements, but for those that are symbolic."""

    symbolic: tuple[int, ...]
    of_elements: bool

    @classmethod
    def of(cls, sizes: Sequence[Size], *, elements: bool = False) -> Reading:
        return cls(tuple(at for at, size in enumerate(sizes) if varies(size)), elements)

    def __call__(self, value: Any) -> Hashable:
        return self.read(value, [])

    def read(self, value: Any, found: list[int]) -> Hashable:
        """The symbolic ones are added to `found`."""
        numbers = np.ravel(value).tolist() if self.of_elements else list(shape_of(value))
        if self.symbolic and self.symbolic[-1] >= len(numbers):
            return None
        for at in self.symbolic:
            found.append(numbers[at])
            numbers[at] = None
        if isinstance(value, AbstractValue):
            return value.type.dtype, *numbers
        return value.dtype, batch_axis(value), *numbers


class Signature:
    def __init__(
        self,
        guards: Sequence[tuple[Guard, Hashable]],
        symbols: Symbols,
        conditions: Iterable[Condition],
    ) -> None:
        self._guards, self._count = guards, len(symbols.sizes)
        self._expected = compiled(symbols.expected(), conditions)
        self._sources = sorted(symbols.sources(), key=lambda source: -source[1])

    def match(self, slots: list[Any]) -> tuple[int, ...] | None:
        """The symbols' values, if a run passes every guard. It fills the run's slots."""
        sizes, found, unbound = [0] * self._count, list[int](), list(self._sources)
        try:
            with Example(sizes):
                for guard, answer in self._guards:
                    run_steps(guard.steps, slots)
                    observe, value = guard.observe, slots[guard.slot]
                    is_reading = type(observe) is Reading
                    if (observe.read(value, found) if is_reading else observe(value)) != answer:  # type: ignore[attr-defined]
                        return None
                    while unbound and unbound[-1][1] < len(found):
                        number, place, divisor = unbound.pop()
                        sizes[number] = found[place] // divisor
                        if sizes[number] < LEAST_SYMBOL:
                            return None
            return tuple(sizes) if self._expected(sizes) == tuple(found) else None
        except (DataflowError, ArithmeticError, LookupError, ValueError):
            # A step has met sizes that it was not made for. Lowering reports any real fault.
            return None
