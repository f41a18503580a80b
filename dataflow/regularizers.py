"""Penalties on weights. A layer or `get_variable` takes one, or any function of a weight."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from dataflow.api.namespaces import publish
from dataflow.core.tensor import Tensor
from dataflow.errors import BadValueError
from dataflow.ops.creation import convert_to_tensor
from dataflow.ops.precision import as_type, widened
from dataflow.ops.reductions import reduce_sum

__all__ = ["L1", "L1L2", "L2", "l1", "l1_l2", "l2"]


class L1L2:
    """`l1` times the sum of the magnitudes, plus `l2` times the sum of the squares."""

    def __init__(self, l1: float = 0.0, l2: float = 0.0) -> None:
        if not (0 <= l1 < math.inf and 0 <= l2 < math.inf):
            raise BadValueError(f"A penalty is finite and not negative; got {l1=} and {l2=}.")
        self.l1, self.l2 = l1, l2

    def __call__(self, x: Any) -> Tensor:
        """The penalty for a weight."""
        given = convert_to_tensor(x)
        x = widened(given)
        squares = self.l2 * reduce_sum(x * x) if self.l2 else x._like(0)
        return as_type(squares + self.l1 * reduce_sum(abs(x)) if self.l1 else squares, given.dtype)


class L1(L1L2):
    """`l1` times the sum of the magnitudes."""

    def __init__(self, l1: float = 0.01) -> None:
        super().__init__(l1=l1)


class L2(L1L2):
    """`l2` times the sum of the squares."""

    def __init__(self, l2: float = 0.01) -> None:
        super().__init__(l2=l2)


l1, l2, l1_l2 = L1, L2, L1L2


def resolved(regularizer: Any) -> Callable[[Tensor], Any] | None:
    if regularizer is None or callable(regularizer):
        return regularizer
    if regularizer not in ("l1", "l2"):
        raise BadValueError(f"A regulariser is 'l1', 'l2' or a function, not {regularizer!r:.80}.")
    return L1() if regularizer == "l1" else L2()


publish(__name__)
