"""The symbolic sizes and numbers of a traced graph, as scalar tensors.

Equal expressions share one tensor, and a size is worked out from the inputs' sizes where it can be.
So it is known before anything is computed, and a long step holds little arithmetic on sizes.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

import torch

from dataflow.core.tensor import Tensor
from dataflow.errors import UnimplementedError
from dataflow.ops.sizes import larger, smaller
from dataflow.primitives.movement import SizeOf

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)

# By the names of SymPy's classes, and of those that PyTorch adds.
_ON_INTEGERS: dict[str, Callable[[Any, Any], Any]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "Max": larger,
    "Min": smaller,
    **dict.fromkeys(("FloorDiv", "CleanDiv"), operator.floordiv),
    **dict.fromkeys(("Mod", "PythonMod"), operator.mod),
    **dict.fromkeys(("Pow", "PowByNatural"), operator.pow),
}


def fixed(number: Any) -> Any:
    """A Python number, unless it is a symbolic one that may vary. That gives None."""
    if not isinstance(number, SYMBOLIC):
        return number
    expression = number.node.expr
    return None if expression.free_symbols else number.node.pytype(expression)


def surely_equal(a: Any, b: Any) -> bool:
    """Whether two sizes are the same in every run. Asking adds no guard to the trace."""
    return _expression(a) == _expression(b)


def _expression(number: Any) -> Any:
    return number.node.expr if isinstance(number, SYMBOLIC) else number


class Symbols:
    def __init__(self) -> None:
        self._values: dict[Any, Tensor] = {}
        # The first tensor and axis that have each size.
        self._holders: dict[Any, tuple[Tensor, int]] = {}

    def note_number(self, number: Any, value: Tensor) -> None:
        self._values.setdefault(number.node.expr, value)

    def note_size(self, size: torch.SymInt, holder: Tensor, axis: int) -> None:
        self._holders.setdefault(size.node.expr, (holder, axis))

    def find(self, number: Any) -> Any:
        """A Python number or a scalar tensor, or None if nothing converted so far tells it."""
        if (value := fixed(number)) is not None:
            return value
        expression = number.node.expr
        if isinstance(number, torch.SymInt) and self._can_build(expression):
            return self._built(expression)
        return self._values.get(expression)

    def is_data(self, number: Any) -> bool:
        """Whether it may change while every size stays the same, as a cache's position does."""
        symbols = number.node.expr.free_symbols if isinstance(number, SYMBOLIC) else ()
        return any(symbol not in self._holders for symbol in symbols)

    def __call__(self, number: Any) -> Any:
        if (value := self.find(number)) is None:
            raise UnimplementedError(f"The size {number} does not follow from the inputs' sizes.")
        return value

    def _can_build(self, expression: Any) -> bool:
        if expression.is_Integer or expression in self._values or expression in self._holders:
            return True
        return type(expression).__name__ in _ON_INTEGERS and all(
            x.is_integer and self._can_build(x) for x in expression.args
        )

    def _built(self, expression: Any) -> Any:
        if expression.is_Integer:
            return int(expression)
        if expression not in self._values:
            if expression in self._holders:
                holder, axis = self._holders[expression]
                value = SizeOf((axis,))(holder)
            else:
                combine = _ON_INTEGERS[type(expression).__name__]
                value = reduce(combine, map(self._built, expression.args))
            self._values[expression] = value
        return self._values[expression]
