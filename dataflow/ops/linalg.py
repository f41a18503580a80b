"""The matrix product."""

from __future__ import annotations

import math
from typing import Any

from dataflow.core.tensor import Tensor
from dataflow.ops.composite import composite
from dataflow.ops.creation import convert_together
from dataflow.primitives.matmul import MatMul
from dataflow.primitives.movement import Reshape, sizes_of
from dataflow.primitives.shaping import Identity


@composite("MatMul", a_is_sparse=None, b_is_sparse=None)
def matmul(
    a: Any,
    b: Any,
    transpose_a: bool = False,
    transpose_b: bool = False,
    adjoint_a: bool = False,
    adjoint_b: bool = False,
    *,
    name: str | None = None,
) -> Tensor:
    """The matrix product over the last two axes; any leading axes broadcast.

    An operand of unknown rank is taken to be a matrix.
    """
    transpose_a, transpose_b = transpose_a or adjoint_a, transpose_b or adjoint_b
    a, b = (x if x.shape else Identity((None, None))(x) for x in convert_together(a, b))
    product = MatMul(bool(transpose_a), bool(transpose_b))
    if a._type.rank <= 2 or b._type.rank != 2 or transpose_a:
        return product(a, b)
    # One tall product beats many short ones, and so does its gradient for `b`.
    *leading, inner = sizes_of(a)
    rows = product(Reshape((math.prod(leading), inner))(a), b)
    return Reshape((*leading, sizes_of(rows)[1]))(rows)
