"""`torch.compile(model, backend="dataflow")`, which PyTorch finds by an entry point.

Dynamo cuts a program into graphs, and each runs as a `df.torch.function` whose state is the
graph's weights. A graph that needs gradients is first split by AOTAutograd, into one for each pass.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.fx import GraphModule

from dataflow.torch import internals
from dataflow.torch.backend.compiled import Compiled
from dataflow.torch.backend.nodes import example, results, weight_name
from dataflow.torch.functions import function
from dataflow.torch.ops.composites import keep_whole


def compile_graph(
    module: GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: dict[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """`options` are `df.torch.function`'s. A `mode` names settings of Inductor's, so is ignored."""
    settings = dict(options or {})
    # A wrong option is an error at once.
    function(**settings)
    inputs = zip(module.graph.find_nodes(op="placeholder"), example_inputs, strict=True)
    names = {id(given): weight_name(node) for node, given in inputs}
    if not _needs_autograd(module):
        return Compiled(module, settings, names, "forward")

    def compile_pass(name: str, part: GraphModule, _: Sequence[Any]) -> Compiled:
        # An input reaches the devices dense, and a view may need the strides that it had. With no
        # writes in the graph, a copy is as good.
        for node in part.graph.find_nodes(op="call_function", target=torch.ops.aten.view.default):
            node.target = torch.ops.aten.reshape.default
        return Compiled(part, settings, names, name)

    split = internals.split_by_autograd(
        partial(compile_pass, "forward"), partial(compile_pass, "backward")
    )
    with keep_whole():
        return split(module, example_inputs)


def _needs_autograd(module: GraphModule) -> bool:
    """AOTAutograd takes several times as long as our own trace, so only such graphs go by it.

    Besides gradients, it keeps results aliases of inputs and of each other, and it takes apart
    Dynamo's nested graphs and its changes of grad mode.
    """
    graph = module.graph
    if any(internals.is_dynamo_construct(node.target) for node in graph.nodes):
        return True
    given, made = (
        [x for x in map(example, nodes) if isinstance(x, torch.Tensor)]
        for nodes in (graph.find_nodes(op="placeholder"), results(graph))
    )
    inputs = {x.untyped_storage() for x in given}
    outputs = {x.untyped_storage() for x in made}
    differentiates = torch.is_grad_enabled() and any(x.requires_grad for x in (*given, *made))
    return differentiates or len(outputs - inputs) < len(made)
