"""The checks that users ask for."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from dataflow import dtypes
from dataflow.core import shapes
from dataflow.core.shapes import TensorType
from dataflow.core.tensor import Tensor
from dataflow.errors import InvalidArgumentError
from dataflow.primitives import elementwise as each
from dataflow.primitives.base import (
    Emit,
    SameType,
    Sharding,
    broadcast_shardings,
    require_kinds,
)
from dataflow.primitives.boundary import Check, UnshardedCheck
from dataflow.primitives.reduction import Reduce
from dataflow.primitives.shaping import Identity
from dataflow.support.formatting import Template, filled, shown

if TYPE_CHECKING:
    from dataflow.ir.nodes import Node

_PASSED = TensorType(dtypes.bool, ())


@dataclass(frozen=True)
class CheckTrue(UnshardedCheck):
    """(condition, *values to show)."""

    template: Template
    edge: int

    def infer(self, *operands: TensorType) -> TensorType:
        require_kinds("b", operands[0])
        return _PASSED

    def evaluate(self, *operands: np.ndarray) -> bool:
        if not np.all(operands[0]):
            raise InvalidArgumentError(filled(self.template, operands[1:], self.edge))
        return True

    def lower(self, emit: Emit, *operands: Node) -> Node:
        # A node that reads an empty one is dropped, so an empty value becomes text.
        condition, *values = operands
        places = (None if x.type.size else "[]" for x in values)
        template = tuple(next(places, "") if x is None else x for x in self.template)
        return emit(replace(self, template=template), condition, *filter(_is_filled, values))


def _is_filled(node: Node) -> bool:
    return node.type.size > 0


@dataclass(frozen=True)
class CheckEach(Check):
    """(condition, x[, y]), which broadcast. It shows the first `count` elements that fail."""

    complaint: str
    count: int

    def infer(self, *operands: TensorType) -> TensorType:
        require_kinds("b", operands[0])
        shapes.broadcast(*(x.shape for x in operands))
        return _PASSED

    def evaluate(self, *operands: np.ndarray) -> bool:
        if np.all(operands[0]):
            return True
        holds, *values = np.broadcast_arrays(*operands)
        kept = slice(None if self.count < 0 else self.count)
        failing = (shown(x[~holds][kept] if x.ndim else x, -1) for x in values)
        found = " and ".join(f"{name} = {text}" for name, text in zip("xy", failing, strict=False))
        raise InvalidArgumentError(f"{self.complaint} It fails where {found}.")

    def shardings(self, result: TensorType, *operands: TensorType) -> Iterator[Sharding]:
        rules = broadcast_shardings(operands[0], *operands)
        return (Sharding(rule.operands, each.logical_and) for rule in rules)


@dataclass(frozen=True)
class CheckFinite(UnshardedCheck):
    """(count of NaNs, count of infinities)."""

    message: str

    def evaluate(self, *operands: np.ndarray) -> bool:
        nans, infinities = (x.item() for x in operands)
        if nans or infinities:
            raise InvalidArgumentError(
                f"{self.message}: The tensor has {nans} NaN and {infinities} Inf values."
            )
        return True


@dataclass(frozen=True)
class FiniteGradient(SameType):
    """Its operand, whose gradient is checked."""

    message: str

    def gradient(self, index: int, grad: Tensor, result: Tensor, *operands: Tensor) -> Any:
        with grad.graph._within(function="check_numerics"):
            return finite(grad, f"{self.message} (in the gradient)")

    def lower(self, emit: Emit, *operands: Node) -> Node:
        return operands[0]


def finite(x: Tensor, message: str) -> Tensor:
    """`x`, in a form that no run can use unless it is finite. Only two counts reach the host."""
    require_kinds("f", x._type)
    faults = each.not_equal(x, x), each.equal(abs(x), x._like(np.inf))
    counts = (Reduce(each.add, None)(each.Cast(dtypes.int64)(fault)) for fault in faults)
    with x.graph.control_dependencies([CheckFinite(message)(*counts)]):
        return Identity()(FiniteGradient(message)(x))
