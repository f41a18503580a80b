"""Loading a model."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnx.inliner

from dataflow.onnx.context import Conversion
from dataflow.ops.creation import constant
from dataflow.tensor import Tensor
from dataflow.variables import Variable


@dataclass(frozen=True)
class Model:
    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]
    variables: list[Variable]
    _conversion: Conversion

    def tensor(self, name: str) -> Tensor:
        """The value that has this name in the model."""
        return self._conversion.tensor(name)


def load(path_or_proto: Any, trainable: bool = True) -> Model:
    """Add a model's ops to the default graph."""
    is_proto = isinstance(path_or_proto, onnx.ModelProto)
    model = path_or_proto if is_proto else onnx.load(path_or_proto)
    onnx.checker.check_model(model)
    if model.functions:
        model = onnx.inliner.inline_local_functions(model)
    variables = []

    def weight(name: str, value: np.ndarray, is_statistic: bool) -> Tensor:
        if value.dtype.kind != "f" or not value.ndim:
            return constant(value, name=name)
        variables.append(Variable(value, trainable and not is_statistic, name=name))
        return variables[-1]

    conversion = Conversion(model, weight=weight)
    inputs, outputs = conversion.run()
    return Model(inputs, outputs, variables, conversion)
