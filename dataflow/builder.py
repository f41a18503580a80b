"""Adds nodes to a computation, and keeps its invariant that no node works on nothing."""

from __future__ import annotations

import numpy as np

from dataflow import limits
from dataflow.ir import Node
from dataflow.origin import Origin
from dataflow.primitives.base import Primitive
from dataflow.primitives.movement import Broadcast
from dataflow.primitives.sources import Constant


class Builder:
    """An `Emit`. New nodes take its current `origin` and `device`."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.origin = Origin("")
        self.device: int | None = None
        self.microbatch: int | None = None

    def __call__(self, primitive: Primitive, *inputs: Node) -> Node:
        result = primitive.infer(*(operand.type for operand in inputs))
        limits.check_type(result)
        if result.size == 0 and not isinstance(primitive, Constant):
            return self.constant(np.empty(result.shape, result.dtype.dtype))
        if any(operand.type.size == 0 for operand in inputs):
            element = self.constant(np.array(primitive.over_nothing(result), result.dtype.dtype))
            return Broadcast(result.shape).lower(self, element)
        self.nodes.append(
            Node(primitive, inputs, result, self.origin, self.device, self.microbatch)
        )
        return self.nodes[-1]

    def constant(self, value: np.ndarray) -> Node:
        return self(Constant(value))

    def on(self, device: int | None, microbatch: int | None = None) -> Builder:
        """Itself, now emitting on `device`."""
        self.device, self.microbatch = device, microbatch
        return self
