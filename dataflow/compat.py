"""`dataflow.compat.v1` is `dataflow` itself, for scripts that spell the import that way."""

from __future__ import annotations

import sys
from typing import Any

from dataflow.api.namespaces import publish
from dataflow.core import shapes
from dataflow.errors import BadTypeError

__all__ = ["as_bytes", "as_str", "as_text", "v1"]

v1 = sys.modules[f"{__name__}.v1"] = sys.modules["dataflow"]


def as_bytes(bytes_or_text: Any, encoding: str = "utf-8") -> bytes:
    """Bytes as they are, and text encoded."""
    if not isinstance(bytes_or_text, str | bytes | bytearray):
        raise BadTypeError(f"Expected bytes or text, but got {bytes_or_text!r:.80}.")
    return (
        bytes_or_text.encode(encoding) if isinstance(bytes_or_text, str) else bytes(bytes_or_text)
    )


def as_text(bytes_or_text: Any, encoding: str = "utf-8") -> str:
    """Text as it is, and bytes decoded."""
    return (
        bytes_or_text
        if isinstance(bytes_or_text, str)
        else as_bytes(bytes_or_text).decode(encoding)
    )


as_str = as_text


def executing_eagerly() -> bool:
    """False: an op only joins a graph."""
    return False


def disable_eager_execution() -> None:
    """Nothing: ops always build a graph, and variables and loops have one behaviour."""


disable_control_flow_v2 = enable_control_flow_v2 = disable_eager_execution
disable_resource_variables = enable_resource_variables = disable_eager_execution


def disable_v2_behavior() -> None:
    """From now on an unknown size is a `Dimension` whose `value` is None, rather than None."""
    shapes.TensorShape._wraps_unknown = True


disable_v2_tensorshape = disable_v2_behavior


def enable_v2_tensorshape() -> None:
    """Undo `disable_v2_behavior`."""
    shapes.TensorShape._wraps_unknown = False


publish(__name__)
