"""Variables' initial values, which are the same bits on any device.

One that is a function of position, as zeros and random numbers are, is only described here, and
whoever needs its elements computes them. A constant is the graph's own array.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping

import numpy as np

from dataflow.core.graph import Graph
from dataflow.core.tensor import Tensor
from dataflow.lowering.fills.conversion import is_convertible, result_of
from dataflow.lowering.fills.fill import Value
from dataflow.lowering.interpreter import Interpreter
from dataflow.lowering.segment import BoundaryPolicy, Segment
from dataflow.lowering.segment_cache import SegmentCache
from dataflow.primitives.sources import Constant
from dataflow.support import switches


def initial_value(
    graph: Graph,
    name: str,
    *,
    times: int = 0,
    offset: int = 0,
    read: Callable[[str], Value],
    fed: Mapping[Tensor, np.ndarray] | None = None,
) -> Value:
    """The value that a variable takes when it has been initialised `times` times before.

    `read` gives the value of another variable that the initial value depends on. `fed` is
    `Request.fed`, for an initial value that comes from a placeholder. Random ops with no seed draw
    from `offset` runs further on. The caller must not change the result.
    """

    def value_of(other: str) -> Value:
        if graph._variables[other]._counts_runs:
            first = initial_value(graph, other, read=read, offset=offset)
            return np.array(np.asarray(first) + times)
        return read(other)

    tensor, fed = graph._variables[name].initial_value, fed or {}
    value: Value
    if isinstance(constant := tensor.op._primitive, Constant) and tensor not in fed:
        value = constant.value
    else:
        run = SegmentCache(graph, BoundaryPolicy()).start([tensor], [], fed)
        if _may_be_a_fill(run.segment):
            value = result_of(run.segment.lowered, run.feeds, value_of)
        else:
            value = run.complete(Interpreter(lambda other: np.asarray(value_of(other))))[0]
    return np.array(np.asarray(value) + offset) if name in graph._unseeded else value


def _may_be_a_fill(segment: Segment) -> bool:
    is_whole = segment.end is None and not segment.after
    return is_whole and is_convertible(segment.lowered) and switches.enabled("fills")
