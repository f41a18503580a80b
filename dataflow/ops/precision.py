"""Compute types. Sums and counts of half-precision floats are float32, and are rounded once."""

from __future__ import annotations

from typing import Any

from dataflow import dtypes
from dataflow.core.tensor import Tensor
from dataflow.dtypes import DType
from dataflow.ops.creation import convert_to_tensor
from dataflow.primitives.elementwise import Cast


def working_type(dtype: DType) -> DType:
    return dtypes.float32 if dtype.is_half else dtype


def quotient_type(dtype: DType) -> DType:
    """The type of `x / y`. For integers it is a float that holds them, as in TensorFlow."""
    if not dtype.is_integer:
        return dtype
    return dtypes.float32 if dtype.size <= 2 else dtypes.float64


def float_for(dtype: DType) -> DType:
    """The float to compute in, for integers too."""
    return dtypes.float64 if dtype is dtypes.float64 else dtypes.float32


def as_floats(x: Tensor) -> Tensor:
    return as_type(x, float_for(x.dtype))


def widened(x: Tensor) -> Tensor:
    return as_type(x, working_type(x.dtype))


def as_type(value: Any, dtype: DType) -> Tensor:
    """A tensor cast to `dtype`, with no op where it has that type, or a constant of that type."""
    if not isinstance(value, Tensor):
        return convert_to_tensor(value, dtype)
    return value if value.dtype is dtype else Cast(dtype)(value)
