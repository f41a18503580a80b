"""Feeding, ordering and assignment, as the user's graph holds them. None survives lowering."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from dataflow.core import shapes
from dataflow.core.shapes import TensorType
from dataflow.core.tensor import Operation, Tensor
from dataflow.primitives.base import DeclaredType, Primitive, SameType, require_kinds


@dataclass(frozen=True)
class Placeholder(DeclaredType):
    type: TensorType


@dataclass(frozen=True)
class NoOp(Primitive):
    """Does nothing, after its control inputs."""


@dataclass(frozen=True)
class Assign(Primitive):
    """(value) -> the variable's new value: `value`, or `combine(current value, value)`."""

    variable: str
    type: TensorType
    combine: Primitive | None = None

    def infer(self, *operands: TensorType) -> TensorType:
        require_kinds("iuf" if self.combine else "biuf", self.type, operands[0])
        shapes.merge(self.type.shape, operands[0].shape)
        return self.type


@dataclass(frozen=True)
class ReadAfter(SameType):
    """(variable) -> its value after the last write that any of `before` follows."""

    variable: str
    before: tuple[Operation, ...]

    @property
    def kind(self) -> str:
        return "read"

    def gradient(self, index: int, grad: Tensor, result: Tensor, *operands: Tensor) -> Any:
        return grad

    def needs(self, op: Operation) -> list[Tensor]:
        """In a body, it falls back on the variable as the body's owner saw it."""
        captures = op._body.captures if op._body else {}
        return [captures.get(op.inputs[0], op.inputs[0])]


@dataclass(frozen=True)
class ReadLatest(DeclaredType):
    """A variable's value after all the run's writes that were built before it.

    An optimiser reads its state so, and two of its updates in one run then apply in turn.
    """

    variable: str
    type: TensorType

    @property
    def kind(self) -> str:
        return "read"
