"""The methods of a Graph, as functions that act on the default graph or on their operands'."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any

from dataflow.core.graph import get_default_graph
from dataflow.core.tensor import Operation, Tensor


def get_default_session() -> Any:
    """The innermost open Session of the default graph, or None."""
    sessions = get_default_graph()._sessions.items
    return sessions[-1] if sessions else None


def name_scope(
    name: str | None, default_name: str | None = None, values: Iterable[Any] | None = None
) -> AbstractContextManager[str]:
    """Prefix the names of the ops made in the block, in the graph of any tensors in `values`."""
    graphs = (x.graph for x in values or () if isinstance(x, Tensor | Operation))
    return next(graphs, get_default_graph()).name_scope(name or default_name)


def device(name: str | None, *, soft: bool = False) -> AbstractContextManager[None]:
    """Pin the ops made in the block to a device. When `soft`, it is a hint that can give way."""
    return get_default_graph().device(name, soft=soft)


def colocate_with(op: Tensor | Operation) -> AbstractContextManager[None]:
    """Keep the ops made in the block on the same device as `op`."""
    return getattr(op, "graph", get_default_graph()).colocate_with(op)


def control_dependencies(control_inputs: Iterable[Any] | None) -> AbstractContextManager[None]:
    """Run the ops made in the block only with, and after, these."""
    listed = None if control_inputs is None else list(control_inputs)
    graph = getattr(listed[0], "graph", None) if listed else None
    return (graph or get_default_graph()).control_dependencies(listed)


def init_scope() -> AbstractContextManager[None]:
    """Make the block's ops outside every branch, loop body and control dependency."""
    return get_default_graph()._outside()


def get_collection_ref(key: str) -> list[Any]:
    """A collection of the default graph itself, to change in place."""
    return get_default_graph().get_collection_ref(key)


def add_to_collection(name: str, value: Any) -> None:
    """Append any value to a collection of the default graph."""
    get_default_graph().add_to_collection(name, value)


def add_to_collections(names: str | Iterable[str], value: Any) -> None:
    """Append a value once to each of some collections of the default graph."""
    get_default_graph().add_to_collections(names, value)


def get_collection(key: str, scope: str | None = None) -> list[Any]:
    """A copy of a collection of the default graph; with `scope`, the items whose names match it."""
    return get_default_graph().get_collection(key, scope)
