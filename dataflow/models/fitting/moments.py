"""The means of a pass's inputs and labels, and of their products."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from msgspec import Struct

from dataflow.models.fitting.batches import Batch
from dataflow.support import nest
from dataflow.support.stored import Count

# A row's values are added up into so many, by their position.
_INPUTS, _LABELS = 32, 3
_SHAPE = (2, _INPUTS + 1, _LABELS + 1)
# The deviation between passes is estimated from a handful, so it needs far the wider margin.
_STANDARD_ERRORS, _DEVIATIONS = 6, 10


class Moments(Struct):
    """`sums` holds those of each product, and of its square."""

    rows: Count = 0
    sums: bytes = bytes(8 * math.prod(_SHAPE))

    def __post_init__(self) -> None:
        if len(self.sums) != 8 * math.prod(_SHAPE):
            raise ValueError("it lacks moments")

    def add(self, batch: Batch) -> None:
        with np.errstate(all="ignore"):
            x, y = _folded(batch.x, batch.rows, _INPUTS), _folded(batch.y, batch.rows, _LABELS)
            sums = self._sums() + np.stack([x.T @ y, np.square(x).T @ np.square(y)])
        self.rows, self.sums = self.rows + batch.rows, sums.astype("<f8").tobytes()

    def stands_out(self, passes: Sequence[Moments]) -> bool:
        """Whether neither the choice of rows nor what varies between passes explains its means."""
        with np.errstate(all="ignore"):
            mean, square = self._sums() / self.rows
            means = np.stack([x._sums()[0] / x.rows for x in passes])
            error, gap = np.sqrt(square / self.rows), abs(mean - means.mean(0))
            margin = np.maximum(_STANDARD_ERRORS * error, _DEVIATIONS * means.std(0, ddof=1))
        return bool((gap > margin).any())

    def _sums(self) -> np.ndarray:
        return np.frombuffer(self.sums, "<f8").reshape(_SHAPE)


def _folded(part: object, rows: int, width: int) -> np.ndarray:
    """Its last column is ones, by which the products include each side's own means."""
    folded = np.zeros((rows, width + 1))
    folded[:, -1] = 1
    for array in nest.flatten(part):
        if array is not None:
            values = array.reshape(rows, math.prod(array.shape[1:]))
            whole, rest = divmod(values.shape[1], width)
            folded[:, :width] += values[:, rest:].reshape(rows, whole, width).sum(1, np.float32)
            folded[:, :rest] += values[:, :rest]
    return folded
