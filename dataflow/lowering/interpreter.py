"""Carries out whole runs, control flow and all, on the NumPy evaluator."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from dataflow.core.tensor import Operation
from dataflow.ir.evaluator import evaluate
from dataflow.ir.nodes import Computation
from dataflow.lowering.segment import Segment
from dataflow.primitives.flow import Call


class Interpreter:
    """A `SegmentRunner` for one run. `read` gives a variable's value as the run begins."""

    def __init__(
        self,
        read: Callable[[str], np.ndarray],
        prepare: Callable[[Segment], Computation] = lambda segment: segment.lowered,
    ) -> None:
        self._read, self._prepare = read, prepare
        self._hidden: dict[str, np.ndarray] = {}
        self.writes: dict[str, np.ndarray] = {}

    def execute(self, segment: Segment, feeds: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        outcome = evaluate(self._prepare(segment), [np.asarray(x) for x in feeds], self._value)
        (self.writes if segment.end is None else self._hidden).update(outcome.writes)
        return outcome.fetches

    def call(self, op: Operation, operands: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        assert isinstance(op._primitive, Call)
        return op._primitive.function(*operands)

    def _value(self, name: str) -> np.ndarray:
        return self._hidden[name] if name in self._hidden else self._read(name)
