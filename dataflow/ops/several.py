"""Ops on several tensors at once."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from dataflow import dtypes
from dataflow.core.graph import get_default_graph
from dataflow.core.tensor import Operation, Tensor
from dataflow.ops.arrays import shape
from dataflow.ops.composite import composite
from dataflow.ops.control import identity
from dataflow.ops.math import values_of, with_values


@composite("tuple")
def tuple(tensors: Sequence[Any], name: str | None = None, control_inputs: Any = None) -> list[Any]:
    """The same tensors, none of which is ready until all are, and `control_inputs` have run."""
    present = [t if isinstance(t, Operation) else values_of(t) for t in tensors if t is not None]
    with get_default_graph().control_dependencies([*present, *(control_inputs or ())]):
        return [
            t if t is None or isinstance(t, Operation) else with_values(t, identity)
            for t in tensors
        ]


@composite("ShapeN")
def shape_n(
    input: Sequence[Any], out_type: Any = dtypes.int32, name: str | None = None
) -> list[Tensor]:
    """The `shape` of each tensor."""
    return [shape(x, out_type=out_type) for x in input]
