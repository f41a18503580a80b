"""What Dynamo and AOTAutograd note on the nodes of their graphs."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from torch.fx import Graph, Node

from dataflow.core.origin import Phase
from dataflow.torch.guards.code import is_installed
from dataflow.torch.source import Source

_LINE = re.compile(r'File "(.+)", line (\d+)')
# A path such as `L['self']._modules['encoder'].layers[0]` starts with the variable's name.
_PATH_STEP = re.compile(r"\w+")
_MODULE_DICTS = ("_modules", "_parameters", "_buffers")


def example(node: Any) -> Any:
    """The node's result, as fake tensors or a symbolic number."""
    if not isinstance(node, Node):
        return node
    return node.meta.get("example_value", node.meta.get("val"))


def results(graph: Graph) -> Sequence[Any]:
    return graph.output_node().args[0]  # type: ignore[return-value]


def weight_name(placeholder: Node) -> str:
    """`encoder.weight` for `l_self_modules_encoder_parameters_weight_`."""
    root, *steps = re.split(f"(?:{'|'.join(_MODULE_DICTS)})_", placeholder.name.rstrip("_"))
    return ".".join(steps) or root


def source(node: Node, phase: Phase) -> Source:
    modules = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack") or {}
    path = next(reversed(modules.values()))[0] if modules else ""
    steps = [step for step in _PATH_STEP.findall(path)[2:] if step not in _MODULE_DICTS]
    lines = _LINE.findall(node.meta.get("stack_trace") or "") or [("", 0)]
    file, line = next((x for x in reversed(lines) if not is_installed(x[0])), lines[-1])
    return Source(".".join(steps), file, int(line), phase)
