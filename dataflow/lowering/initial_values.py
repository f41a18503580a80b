"""Variables' initial values. The host computes them, so they are the same bits on any device."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import numpy as np

from dataflow.core.graph import Graph
from dataflow.core.tensor import Tensor
from dataflow.lowering.interpreter import Interpreter
from dataflow.lowering.segment import BoundaryPolicy
from dataflow.lowering.segment_cache import SegmentCache


def initial_value(
    graph: Graph,
    name: str,
    *,
    times: int = 0,
    offset: int = 0,
    read: Callable[[str], np.ndarray],
    fed: Mapping[Tensor, np.ndarray] | None = None,
) -> np.ndarray:
    """The value that a variable takes when it has been initialised `times` times before.

    `read` gives the value of another variable that the initial value depends on. `fed` is
    `Request.fed`, for an initial value that comes from a placeholder. Random ops with no seed draw
    from `offset` runs further on.
    """

    def value_of(other: str) -> np.ndarray:
        if graph._variables[other]._counts_runs:
            return np.array(initial_value(graph, other, read=read, offset=offset) + times)
        return read(other)

    run = SegmentCache(graph, BoundaryPolicy()).start(
        [graph._variables[name].initial_value], [], fed or {}
    )
    value = run.complete(Interpreter(value_of))[0]
    return np.array(value + offset) if name in graph._unseeded else value
