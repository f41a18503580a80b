"""Checks on positions, for the ops whose rule is not just a range from zero."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from dataflow.core import shapes
from dataflow.core.shapes import Size, TensorType
from dataflow.errors import BadValueError, InvalidArgumentError
from dataflow.primitives.base import Sharding
from dataflow.primitives.boundary import Check, UnshardedCheck
from dataflow.primitives.shaping import Identity

if TYPE_CHECKING:
    from dataflow.primitives.batching import Batch, Operand


@dataclass(frozen=True)
class CheckWithin(Check):
    """Every element is at least `low` and below `high`. One of the two may be None."""

    noun: str
    low: Size
    high: Size

    has_sizes = True

    def evaluate(self, *operands: np.ndarray) -> bool:
        lowest, highest = int(operands[0].min()), int(operands[0].max())
        too_low = self.low is not None and lowest < self.low
        if too_low or (self.high is not None and highest >= self.high):
            allowed = f"[{self.low or 0}, {'inf' if self.high is None else self.high})"
            value = lowest if too_low else highest
            raise InvalidArgumentError(f"{self.noun} {value} is outside the range {allowed}.")
        return True


@dataclass(frozen=True)
class CheckCoordinates(Check):
    """Each row along the last axis is a position in a tensor of this shape."""

    shape: tuple[Size, ...]

    has_sizes = True

    def infer(self, *operands: TensorType) -> TensorType:
        if (shape := operands[0].shape) is not None:
            shapes.merge(shape[-1:], (len(self.shape),))
        return super().infer(*operands)

    def evaluate(self, *operands: np.ndarray) -> bool:
        rows = operands[0].reshape(-1, len(self.shape))
        outside = (rows < 0) | (rows >= np.array(self.shape))
        if outside.any():
            row, axis = np.argwhere(outside)[0]
            raise InvalidArgumentError(
                f"Index {rows[row, axis]}, in {rows[row].tolist()}, is outside the range "
                f"[0, {self.shape[axis]})."
            )
        return True

    def shardings(self, result: TensorType, *operands: TensorType) -> Iterator[Sharding]:
        rules = super().shardings(result, *operands)
        return (rule for rule in rules if rule.operands != (operands[0].rank - 1,))

    def vmap(self, batch: Batch, *operands: Any) -> Operand | None:
        (x,) = operands
        return self(x.rows if x._type.rank > 1 else x.stacked())


@dataclass(frozen=True)
class CheckPermutation(UnshardedCheck):
    def evaluate(self, *operands: np.ndarray) -> bool:
        (order,) = operands
        CheckWithin("Index", 0, len(order)).evaluate(order)
        counts = np.bincount(order.astype(np.int64))
        if counts.max() > 1:
            raise InvalidArgumentError(f"Index {counts.argmax()} appears more than once.")
        return True


@dataclass(frozen=True)
class CheckSegments(UnshardedCheck):
    """A vector starts at zero or above, and never falls."""

    def evaluate(self, *operands: np.ndarray) -> bool:
        (ids,) = operands
        CheckWithin("Segment id", 0, None).evaluate(ids)
        for position in np.flatnonzero(ids[1:] < ids[:-1])[:1]:
            raise InvalidArgumentError(
                f"Segment id {ids[position + 1]} follows {ids[position]}. Sort the ids, or use the "
                "unsorted_segment op."
            )
        return True


@dataclass(frozen=True)
class HasPosition(Identity):
    """Its operand, which must be long enough on `axis` for the subscript `index`."""

    axis: int = 0
    index: int = 0

    def infer(self, *operands: TensorType) -> TensorType:
        length = operands[0].shape[self.axis]
        if length is not None and not -length <= self.index < length:
            raise BadValueError(f"Index {self.index} is out of range for an axis of size {length}.")
        return operands[0]

    def vmap(self, batch: Batch, *operands: Any) -> Operand | None:
        return batch.along_axis(self, operands)
