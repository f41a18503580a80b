"""The float32 state that is kept for float16 tensors, which a checkpoint may hold in less."""

from __future__ import annotations

import numpy as np

from dataflow.core.variables import Variable
from dataflow.support.file_arrays import Array


class _Wide(dict[Variable, bool]):
    """A graph's such variables, and whether each is a remainder."""


def mark(variable: Variable, *, is_remainder: bool = False) -> None:
    """A remainder is what rounding took from another variable, and so is zero if not stored."""
    variable.graph._attached(_Wide)[variable] = is_remainder


def restored(variable: Variable, stored: Array | None) -> Array | None:
    """What a checkpoint has for any variable. Release 0.1 stored this state in float16."""
    wide = variable.graph._attached(_Wide)
    if stored is None:
        return np.zeros(variable._type.shape, np.float32) if wide.get(variable) else None
    is_narrow = variable in wide and stored.dtype == np.float16
    return np.asarray(stored, np.float32) if is_narrow else stored
