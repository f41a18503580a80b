"""Walks over a model's messages."""

from __future__ import annotations

from collections.abc import Iterator
from copy import deepcopy
from typing import TypeVar

import onnx
from google.protobuf.message import Message

from dataflow.support.traversal import topological_order

M = TypeVar("M", bound=Message)

# The fields through which graphs, nodes and tensors are reached.
_FIELDS: dict[type[Message], tuple[str, ...]] = {
    onnx.ModelProto: ("graph", "functions"),
    onnx.GraphProto: ("node", "initializer", "sparse_initializer"),
    onnx.FunctionProto: ("node", "attribute_proto"),
    onnx.NodeProto: ("attribute",),
    onnx.AttributeProto: ("t", "g", "sparse_tensor", "tensors", "graphs", "sparse_tensors"),
    onnx.SparseTensorProto: ("values", "indices"),
}
_PLAIN = {onnx.AttributeProto.INT, onnx.AttributeProto.INTS, onnx.AttributeProto.FLOAT}


class DamageError(Exception):
    """What is wrong with the model."""


def within(message: Message, kind: type[M]) -> Iterator[M]:
    """Every graph, node or tensor, as `kind` says, at any depth."""
    # Most of a model's messages are attributes that hold plain numbers.
    if isinstance(message, onnx.AttributeProto) and message.type in _PLAIN:
        return
    for name in _FIELDS.get(type(message), ()):
        held = getattr(message, name)
        if isinstance(held, Message):
            held = [held] if message.HasField(name) else []
        for part in held:
            if isinstance(part, kind):
                yield part
            yield from within(part, kind)


def opset_of(holder: onnx.ModelProto | onnx.FunctionProto) -> int:
    """Of the default domain. It is 0 if that is not imported."""
    return next((x.version for x in holder.opset_import if x.domain in ("", "ai.onnx")), 0)


def stored_names(graph: onnx.GraphProto) -> list[str]:
    return [x.name for x in (*graph.initializer, *(x.values for x in graph.sparse_initializer))]


def captured_by(node: onnx.NodeProto) -> set[str]:
    """The names that a node's graphs take from outside themselves."""
    names: set[str] = set()
    for graph in (x.g for x in node.attribute if x.HasField("g")):
        used = {x.name for x in graph.output}
        for each in graph.node:
            used |= {*each.input, *captured_by(each)}
        used -= {*(x.name for x in graph.input), *stored_names(graph)}
        names |= used - {name for each in graph.node for name in each.output}
    return names - {""}


def put_in_order(graph: onnx.GraphProto) -> None:
    """Move each node after those that it reads, unless they form a cycle.

    ONNX demands that order, but onnxruntime does not, and its own tools write files without it.
    """
    makers = {name: at for at, node in enumerate(graph.node) for name in node.output if name}
    needs = [
        {makers[name] for name in (*node.input, *captured_by(node)) if name in makers}
        for node in graph.node
    ]
    if all(max(needed, default=-1) < at for at, needed in enumerate(needs)):
        return
    if len(order := topological_order(needs)) == len(needs):
        nodes = [deepcopy(graph.node[at]) for at in order]
        del graph.node[:]
        graph.node.extend(nodes)
