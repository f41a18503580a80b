"""PyTorch's element types, and ours."""

from __future__ import annotations

import numpy as np
import torch

from dataflow import dtypes
from dataflow.dtypes import DType
from dataflow.errors import UnimplementedError

_OURS = {
    getattr(torch, dtype.name): dtype
    for dtype in (*dtypes.ALL, dtypes.complex64, dtypes.complex128)
}
_THEIRS = {ours: theirs for theirs, ours in _OURS.items()}


def dtype_of(dtype: torch.dtype) -> DType:
    if dtype not in _OURS:
        advice = "complex64" if dtype.is_complex else "float32 or bfloat16"
        raise UnimplementedError(f"No device holds {dtype}. Use {advice}.")
    return _OURS[dtype]


def torch_dtype(dtype: DType) -> torch.dtype:
    return _THEIRS[dtype]


def tensor_of(array: np.ndarray) -> torch.Tensor:
    """`torch.from_numpy`, for bfloat16 too."""
    if array.dtype.type is dtypes.bfloat16.as_numpy_dtype:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def array_of(tensor: torch.Tensor) -> np.ndarray:
    """`Tensor.numpy`, for bfloat16 too."""
    if tensor.dtype is torch.bfloat16:
        return tensor.detach().view(torch.int16).numpy().view(dtypes.bfloat16.dtype)
    return tensor.numpy(force=True)


def number_as(number: complex, dtype: DType) -> np.ndarray:
    """A Python number in a type, as PyTorch puts it there: integers wrap, and floats overflow."""
    with np.errstate(all="ignore"):
        return np.array(number).astype(dtype.dtype)
