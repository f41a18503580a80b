"""The bodies by which ONNX defines some operators in terms of others."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import onnx

from dataflow.core.tensor import Tensor
from dataflow.errors import BadValueError
from dataflow.onnx.registry import Schema
from dataflow.onnx.types import UnsupportedError, declaration_of


def attributes_of(node: onnx.NodeProto, schema: Schema) -> dict[str, onnx.AttributeProto]:
    """Those given, and the defaults of the rest."""
    defaults = {name: x.default_value for name, x in schema.attributes.items()}
    return {name: x for name, x in defaults.items() if x.type} | {x.name: x for x in node.attribute}


def body_of(node: onnx.NodeProto, schema: Schema, inputs: Sequence[Any]) -> onnx.FunctionProto:
    """The operator's definition for these inputs, with the node's attributes written into it."""
    if schema.has_context_dependent_function:
        types = [_declared(x) for x in inputs]
        try:
            encoded = schema.get_context_dependent_function_with_opset_version(
                max(schema.context_dependent_function_opset_versions),
                node.SerializeToString(),
                [type.SerializeToString() for type in types],
            )
        except onnx.shape_inference.InferenceError as error:
            raise BadValueError(str(error)) from None
    else:
        encoded = schema.get_function_with_opset_version(max(schema.function_opset_versions))
    body = onnx.FunctionProto.FromString(encoded)
    if not body.node:
        raise UnsupportedError("these inputs and attributes, for which ONNX gives no definition")
    _bind(body.node, attributes_of(node, schema))
    return body


def _declared(value: Any) -> onnx.TypeProto:
    """Of a tensor, a sequence, or an input that is left out."""
    if value is None:
        return onnx.TypeProto()
    if isinstance(value, Tensor):
        return declaration_of(value._type)
    return onnx.helper.make_sequence_type_proto(declaration_of(value.element))


def _bind(nodes: Iterable[onnx.NodeProto], given: Mapping[str, onnx.AttributeProto]) -> None:
    for node in nodes:
        for attribute in list(node.attribute):
            name, source = attribute.name, attribute.ref_attr_name
            if not source:
                _bind(attribute.g.node, given)
            elif source in given:
                attribute.CopyFrom(given[source])
                attribute.name = name
            else:
                node.attribute.remove(attribute)
