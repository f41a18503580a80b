"""A graph's results, with the aliases and strides that PyTorch expects of them.

A device gives each result its own dense memory. AOTAutograd leaves it to the backend to return an
input as itself and views as views, and it makes other views by the strides that it traced.
"""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from dataflow.torch import internals
from dataflow.torch.backend.nodes import example, results


class Results:
    def __init__(self, graph: Graph) -> None:
        self._wanted = list(results(graph))
        nodes = dict.fromkeys(x for x in self._wanted if isinstance(x, Node))
        sharing = collections.Counter(map(_memory, nodes))
        views: set[Node] = set()
        for node in nodes:
            if _memory(node) is not None and sharing[_memory(node)] > 1:
                while node.all_input_nodes and _memory(node.all_input_nodes[0]) is _memory(node):
                    views.add(node)
                    node = node.all_input_nodes[0]
        # The views that the host takes, in order.
        self._views = [node for node in graph.nodes if node in views]
        needed = nodes | {x: None for view in self._views for x in view.all_input_nodes}
        placeholders = enumerate(graph.find_nodes(op="placeholder"))
        self._inputs = {node: at for at, node in placeholders if node in needed}
        # What the devices must give.
        self.fetched = [x for x in needed if x not in views and x not in self._inputs]
        self._orders = {x: order for x in self.fetched if (order := _memory_order(example(x)))}

    def __call__(self, inputs: Sequence[Any], fetched: Sequence[Any]) -> list[Any]:
        values = dict(zip(self.fetched, fetched, strict=True))
        values |= {node: inputs[at] for node, at in self._inputs.items()}
        for node, order in self._orders.items():
            dense = values[node]
            values[node] = torch.empty_permuted(dense.shape, order, dtype=dense.dtype).copy_(dense)
        for node in self._views:
            args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
            values[node] = node.target(*args, **kwargs)
        return [values[x] if isinstance(x, Node) else x for x in self._wanted]


def _memory(node: Node) -> Any:
    """The storage of its result, or of the views that it gives."""
    value = example(node)
    if isinstance(value, list | tuple) and value and internals.gives_views(node.target):
        value = value[0]
    return value.untyped_storage() if isinstance(value, torch.Tensor) else None


def _memory_order(result: Any) -> list[int] | None:
    """A result's axes from the outermost in memory, unless that is their own order."""
    if not isinstance(result, torch.Tensor):
        return None
    strides = [internals.hint_of(x) or 0 for x in result.stride()]
    wide = [axis for axis, size in enumerate(result.shape) if internals.hint_of(size) != 1]
    if 0 in strides or wide == sorted(wide, key=lambda axis: -strides[axis]):
        return None
    return sorted(range(result.dim()), key=lambda axis: -strides[axis])
