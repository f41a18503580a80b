"""Adds nodes to a computation, and keeps its invariant that no node works on nothing."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from dataflow import dtypes
from dataflow.core.origin import Origin
from dataflow.core.shapes import Size, TensorType
from dataflow.ir.nodes import Node, type_of
from dataflow.primitives.base import Primitive
from dataflow.primitives.flow import Result, TupleType
from dataflow.primitives.movement import Broadcast
from dataflow.primitives.sources import Constant, Empty, Iota
from dataflow.support import limits
from dataflow.support.symbolic.size import varies


class Builder:
    """An `Emit`. New nodes take its current `origin` and `device`."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.origin = Origin("")
        self.device: int | None = None
        self.microbatch: int | None = None
        self._inferred: dict[tuple[Primitive, tuple[TensorType, ...]], TensorType] = {}

    def __call__(self, primitive: Primitive, *inputs: Node) -> Node:
        result = self.infer(primitive, inputs)
        if not result.size and not isinstance(primitive, Constant):
            if any(map(varies, result.shape)):
                return self(Empty(np.empty(0, result.dtype.dtype), result.shape))
            return self.constant(np.empty(result.shape, result.dtype.dtype))
        for operand in inputs:
            if not operand.type.size:
                element = np.array(primitive.over_nothing(result), result.dtype.dtype)
                return Broadcast(result.shape).lower(self, self.constant(element))
        return self.add(Node(primitive, inputs, result, self.origin, self.device, self.microbatch))

    def add(self, node: Node) -> Node:
        """Emit a node as it is, provenance included."""
        self.nodes.append(node)
        return node

    def infer(self, primitive: Primitive, inputs: Sequence[Node]) -> TensorType:
        if isinstance(primitive, Constant):
            return primitive.type
        types = tuple(map(type_of, inputs))
        key = primitive, types
        if (result := self._inferred.get(key)) is None:
            limits.check_type(result := primitive.infer(*types))
            self._inferred[key] = result
        return result

    def constant(self, value: np.ndarray) -> Node:
        return self(Constant(value))

    def scalar_of(self, size: Size) -> Node:
        if varies(size):
            return self(Iota(dtypes.int64, (), (), size))
        return self.constant(np.array(size, np.int64))

    def result(self, node: Node, number: int) -> Node:
        """One result of a node that has several."""
        assert isinstance(node.type, TupleType)
        return self(Result(number, node.type.elements[number]), node)

    def on(self, device: int | None, microbatch: int | None = None) -> Builder:
        """Itself, now emitting on `device`."""
        self.device, self.microbatch = device, microbatch
        return self
