"""Describes a tensor that is not built yet."""

from __future__ import annotations

from typing import Any

from dataflow import dtypes
from dataflow.core.shapes import TensorShape, TensorType, as_shape


class TensorSpec:
    """A shape, in which None stands for any size, and an element type."""

    def __init__(self, shape: Any, dtype: Any = dtypes.float32, name: str | None = None) -> None:
        self._type = TensorType(dtypes.as_dtype(dtype), as_shape(shape))
        self.name = name

    @property
    def shape(self) -> TensorShape:
        """The shape, with None for a size that may vary."""
        return TensorShape(self._type.shape)

    @property
    def dtype(self) -> dtypes.DType:
        """The element type."""
        return self._type.dtype

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TensorSpec) and self._type == other._type

    def __hash__(self) -> int:
        return hash(self._type)

    def __repr__(self) -> str:
        return f"TensorSpec({self._type})"
