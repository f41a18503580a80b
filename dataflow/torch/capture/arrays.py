"""A NumPy array in a trace: an argument on its way to a tensor, or a tensor on its way out."""

from __future__ import annotations

from typing import Any, NoReturn

import numpy as np
import torch

from dataflow.torch.capture.traced import Traced
from dataflow.torch.types import dtype_of


class TracedArray:
    def __init__(self, tensor: Traced) -> None:
        self.tensor = tensor

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Code asks `isinstance(x, np.ndarray)` before it converts."""
        return np.ndarray

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.tensor.shape)

    @property
    def ndim(self) -> int:
        return self.tensor.dim()

    @property
    def dtype(self) -> np.dtype:
        return dtype_of(self.tensor.dtype).dtype

    def __len__(self) -> int:
        return len(self.tensor)

    def copy(self) -> TracedArray:
        return TracedArray(self.tensor.clone())  # type: ignore[arg-type]

    def astype(self, dtype: Any) -> TracedArray:
        wanted = getattr(torch, np.dtype(dtype).name)
        return TracedArray(self.tensor.to(wanted, copy=True))  # type: ignore[arg-type]

    def item(self) -> Any:
        return self.tensor.item()

    def tolist(self) -> Any:
        return self.tensor.tolist()

    def __getattr__(self, name: str) -> Any:
        if not hasattr(np.ndarray, name):
            raise AttributeError(name)
        self._refuse()

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        self.tensor.recorder.refuse(
            "NumPy cannot compute on a value before the step has run. Use PyTorch's operators, or "
            "do this outside the function."
        )


_OPERATORS = "add and floordiv matmul mod mul or pow sub truediv xor"
_OTHERS = "abs array array_function array_ufunc bool eq float ge getitem gt int invert iter le lt"
_OTHERS += " ne neg repr setitem"
for _name in (*_OTHERS.split(), *(f"{r}{x}" for x in _OPERATORS.split() for r in ("", "r"))):
    setattr(TracedArray, f"__{_name}__", TracedArray._refuse)
