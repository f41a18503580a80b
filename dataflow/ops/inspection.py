"""What can be told of a tensor, and of the Session, while building."""

from __future__ import annotations

from typing import Any

from dataflow.graph import get_default_graph
from dataflow.ops.sizes import partly_known
from dataflow.sparse import IndexedSlices
from dataflow.tensor import Tensor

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


def get_default_session() -> Any:
    """The Session whose `with` block this is, or None."""
    sessions = get_default_graph()._sessions.items
    return sessions[-1] if sessions else None
