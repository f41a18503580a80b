"""Whether float32 is too coarse for a column's numbers."""

from __future__ import annotations

import math

import numpy as np
import pyarrow as pa

# float64 holds every whole number below this.
EXACT = 2.0**53
# Rounding does harm if it changes a number's cents, or blurs this share of the column's range.
_CENTS, _OF_RANGE = 0.005, 1e-3


class Rounding:
    """What float32 does to the numbers that it has been shown."""

    def __init__(self) -> None:
        self._least, self._most, self._largest_error = math.inf, -math.inf, 0.0
        self._has_lost = False

    @property
    def is_harmful(self) -> bool:
        return self._has_lost or self._largest_error > _OF_RANGE * (self._most - self._least) > 0

    def note(self, values: np.ndarray) -> None:
        if self._has_lost:
            return
        with np.errstate(all="ignore"):
            narrow = values.astype(np.float32)
            errors = np.abs(narrow - values)
            # The second is true only of numbers that are too small for float32's full precision.
            changed = (errors >= _CENTS) | (errors > np.abs(values) * np.finfo(np.float32).eps)
        self._least = float(np.fmin.reduce(values, initial=self._least))
        self._most = float(np.fmax.reduce(values, initial=self._most))
        self._largest_error = float(np.fmax.reduce(errors, initial=self._largest_error))
        self._has_lost = bool(changed.any()) and _is_lost(values[changed], narrow[changed])


def _is_lost(values: np.ndarray, narrow: np.ndarray) -> bool:
    """A number such as 6.02e23 is not lost if float32 prints it back. A count or a date is."""
    if ((np.abs(values) < EXACT) & (values == np.round(values))).any():
        return True
    printed = pa.array(narrow).cast(pa.string()).cast(pa.float64()).to_numpy()
    return bool((printed != values).any())
