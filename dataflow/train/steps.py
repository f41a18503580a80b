"""The variable that counts a graph's training steps."""

from __future__ import annotations

from typing import Any

from dataflow import dtypes
from dataflow.core.graph import Graph, GraphKeys, get_default_graph
from dataflow.core.tensor import Tensor
from dataflow.core.variables import Variable
from dataflow.errors import BadValueError


def get_global_step(graph: Graph | None = None) -> Variable | None:
    """The graph's count of steps: the one created for it, or else a variable named global_step."""
    graph = graph or get_default_graph()
    listed = graph.get_collection(GraphKeys.GLOBAL_STEP)
    return listed[0] if listed else graph._variables.get("global_step")


def create_global_step(graph: Graph | None = None) -> Variable:
    """Give the graph an int64 count of steps. It is an error if it has one."""
    graph = graph or get_default_graph()
    if get_global_step(graph) is not None:
        raise BadValueError("The graph has a global step. Use get_or_create_global_step.")
    keys = [GraphKeys.GLOBAL_VARIABLES, GraphKeys.GLOBAL_STEP]
    with graph.as_default(), graph.name_scope(None):
        return Variable(0, False, keys, name="global_step", dtype=dtypes.int64)


def get_or_create_global_step(graph: Graph | None = None) -> Variable:
    """The graph's count of steps, created if it has none."""
    found = get_global_step(graph)
    return create_global_step(graph) if found is None else found


def global_step(sess: Any, global_step_tensor: Tensor) -> int:
    """The count's value in a Session."""
    return int(sess.run(global_step_tensor))
