"""Static values: what is known of a tensor while the graph is built."""

from __future__ import annotations

from typing import Any

from dataflow.core.sparse import IndexedSlices
from dataflow.core.tensor import Tensor
from dataflow.ops.sizes import partly_known

# In a subscript, it adds an axis of size one.
newaxis = None


def is_tensor(x: Any) -> bool:
    """Whether `x` is a tensor, a variable or an IndexedSlices."""
    return isinstance(x, Tensor | IndexedSlices)


def get_static_value(tensor: Any) -> Any:
    """The value of a constant or of arithmetic on known shapes, or else None."""
    if not isinstance(tensor, Tensor):
        return tensor
    found = partly_known(tensor)
    return found[0][()] if found and found[1].all() else None
