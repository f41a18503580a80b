"""The variable that counts a graph's training steps."""

from __future__ import annotations

from dataflow import dtypes
from dataflow.graph import Graph, GraphKeys, get_default_graph
from dataflow.variables import Variable


def get_or_create_global_step(graph: Graph | None = None) -> Variable:
    graph = graph or get_default_graph()
    if not graph.get_collection(GraphKeys.GLOBAL_STEP):
        keys = [GraphKeys.GLOBAL_VARIABLES, GraphKeys.GLOBAL_STEP]
        with graph.as_default(), graph.name_scope(None):
            Variable(0, False, keys, name="global_step", dtype=dtypes.int64)
    return graph.get_collection(GraphKeys.GLOBAL_STEP)[0]
