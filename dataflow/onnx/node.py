"""What a converter may ask about the node that it converts."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import onnx

from dataflow.core.tensor import Tensor


@dataclass(frozen=True)
class Node:
    proto: onnx.NodeProto
    opset: int
    # Batch normalisation and dropout are to train, whatever the model says: always, or by a flag.
    training: bool | Tensor
    # Converts a graph that is an attribute of this node, given its inputs, and gives its outputs.
    inline: Callable[[onnx.GraphProto, Sequence[Any]], list[Any]]

    def wants(self, output: int) -> bool:
        """Whether the model names this optional output."""
        return output < len(self.proto.output) and bool(self.proto.output[output])
