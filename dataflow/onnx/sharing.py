"""Tells running statistics from weights, and undoes an exporter's merging of equal tensors.

PyTorch stores equal tensors once. In a network that is not yet trained, all the scales and
variances of one width are then one tensor, and training would keep them so.
"""

from __future__ import annotations

import onnx

from dataflow.onnx.protos import within


def statistics(model: onnx.ModelProto) -> set[str]:
    """The running means and variances, and what they are copied or cast from."""
    found: set[str] = set()
    for node in reversed(list(within(model, onnx.NodeProto))):
        if node.op_type == "BatchNormalization":
            found.update(node.input[3:5])
        elif node.op_type in ("Identity", "Cast") and not found.isdisjoint(node.output):
            found.update(node.input)
    return found


def separate(model: onnx.ModelProto) -> None:
    """The older exporter leaves an Identity for each tensor that it drops. Without the newer's
    metadata, the only trace is a tensor that serves both as a statistic and as a weight."""
    stored, kept = {x.name: x for x in model.graph.initializer}, statistics(model)
    nodes = list(enumerate(model.graph.node))
    copies = [
        at
        for at, node in nodes
        if node.op_type == "Identity" and node.input[0] in stored
        if model.producer_name == "pytorch" or node.input[0] in kept
    ]
    norms = [node for _, node in nodes if node.op_type == "BatchNormalization"]
    mixed = {name for node in norms for name in node.input[1:3]} & stored.keys()
    mixed &= {name for node in norms for name in node.input[3:5]}

    def add(name: str, like: str) -> str:
        model.graph.initializer.append(stored[like])
        model.graph.initializer[-1].name = name
        return name

    taken, first = {*stored, *(name for _, node in nodes for name in node.output)}, set(mixed)
    for node in norms:
        for number, role in enumerate(("scale", "bias", "mean", "variance"), 1):
            old, new = node.input[number], f"{node.output[0]}.{role}"
            if old in first and number < 3:
                first.remove(old)
            elif old in mixed and new not in taken:
                node.input[number] = add(new, old)
    for at in reversed(copies):
        add(model.graph.node[at].output[0], model.graph.node[at].input[0])
        del model.graph.node[at]
