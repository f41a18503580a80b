"""The values that the driver keeps between the segments of a run.

Besides those below, a value may be an array or a list (`core/host_values.py`); None, for one that
is absent; or an Operation, a constant or a variable, which any segment can have for itself.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from dataflow.core.shapes import TensorType


@dataclass(frozen=True, slots=True)
class Resident:
    """A value that stays on the devices, in a hidden variable. Its name has a colon in it."""

    name: str
    type: TensorType

    @classmethod
    def of(cls, register: str, type: TensorType) -> Resident:
        return cls(f"{register}:{type}", type)

    @staticmethod
    def blank(name: str) -> np.ndarray:
        """What the hidden variable of this name holds until a segment writes it."""
        dtype, sizes = name.rpartition(":")[2].removesuffix("]").split("[")
        return np.zeros([int(size) for size in sizes.split(",") if size], dtype)


@dataclass(frozen=True, slots=True)
class AbstractValue:
    """A value of which only the type is still needed."""

    type: TensorType
