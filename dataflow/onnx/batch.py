"""Frees a model that was exported for one batch size.

The inputs lose their first size. An exporter also bakes it into the targets of Reshapes, so each
of those takes -1 on the axis where the batch now lies: the one with as many elements before it.
The examples then keep their order in memory, and a Reshape never mixes them.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import onnx
from onnx import helper

from dataflow.onnx import types
from dataflow.onnx.context import Conversion, op_name
from dataflow.onnx.files import copy_of
from dataflow.onnx.known import value_of
from dataflow.ops.creation import constant
from dataflow.shapes import Shape
from dataflow.tensor import Tensor

# Shape inference has no use for the values of a larger initialiser.
_LARGEST_SETTING = 64


def fixed_batch(inputs: list[onnx.ValueInfoProto]) -> int | None:
    """The first size of the first input that has any, if it is a number."""
    return next((shape[0] for x in inputs if (shape := types.shape_of(x.type))), None)


class FreeBatch(Conversion):
    """The inputs whose first size is None must have had the first size `batch`."""

    def __init__(self, model: onnx.ModelProto, batch: int, **options: Any) -> None:
        super().__init__(model, **options)
        self._batch, self._shapes = batch, _inferred(model)

    def _convert(self, node: onnx.NodeProto, scope: Any) -> None:
        is_ours = node.op_type == "Reshape" and len(node.input) == 2 and scope is self._scope
        if is_ours and (target := self._target(node, scope)):
            node = copy_of(node)
            node.input[1] = name = f"{node.output[0]}/any_batch"
            scope.values[name] = constant(np.array(target, np.int64), name=op_name(name))
        super()._convert(node, scope)

    def _target(self, node: onnx.NodeProto, scope: Any) -> list[int] | None:
        x, (before, after) = scope.values[node.input[0]], self._fixed_shapes(node)
        shape = x._type.shape if isinstance(x, Tensor) else None
        if not (shape and before and after) or shape.count(None) != 1:
            return None
        given = scope.values[node.input[1]]
        if isinstance(given, Tensor) and value_of(given) is None:
            return None
        axis = shape.index(None)
        for place in sorted(range(len(after)), key=lambda place: place != axis):
            is_level = math.prod(after[:place]) == math.prod(before[:axis])
            if is_level and after[place] % self._batch == 0:
                return [-1 if at == place else size for at, size in enumerate(after)]
        return None

    def _fixed_shapes(self, node: onnx.NodeProto) -> list[Shape]:
        found = (self._shapes.get(name) for name in (node.input[0], node.output[0]))
        return [shape if shape and all(shape) else None for shape in found]


def _inferred(model: onnx.ModelProto) -> dict[str, Shape]:
    """Each value's shape at the model's own batch size."""
    graph, inputs = model.graph, {x.name: x for x in model.graph.input}
    small = [x for x in graph.initializer if math.prod(x.dims) <= _LARGEST_SETTING]
    for x in graph.initializer:
        if math.prod(x.dims) > _LARGEST_SETTING:
            inputs[x.name] = helper.make_tensor_value_info(x.name, x.data_type, x.dims)
    bare = helper.make_graph(graph.node, "shapes", list(inputs.values()), graph.output, small)
    found = onnx.shape_inference.infer_shapes(
        helper.make_model(bare, opset_imports=model.opset_import), data_prop=True
    ).graph
    return {
        x.name: types.shape_of(x.type) for x in (*found.input, *found.value_info, *found.output)
    }
