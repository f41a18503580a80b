"""Matrix products."""

from __future__ import annotations

import dataflow as df
from dataflow.core.tensor import Tensor
from dataflow.onnx.registry import converts
from dataflow.ops.indexing.positions import as_position, counted
from dataflow.ops.precision import as_type, widened
from dataflow.primitives.elementwise import select
from dataflow.primitives.indexing import Gather
from dataflow.primitives.movement import sizes_of
from dataflow.primitives.shaping import BroadcastLike, ExpandDims, Squeeze


@converts("MatMul")
def matmul(a: Tensor, b: Tensor) -> Tensor:
    is_row, is_column = a._type.rank == 1, b._type.rank == 1
    product = df.matmul(ExpandDims(0)(a) if is_row else a, ExpandDims(1)(b) if is_column else b)
    added = (-2,) * is_row + (-1,) * is_column
    return Squeeze(added)(product) if added else product


@converts("Gemm")
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float,
    beta: float,
    transA: int,
    transB: int,
) -> Tensor:
    def scaled(x: Tensor, factor: float) -> Tensor:
        x = as_type(x, df.float64) if is_fractional else x
        return x if factor == 1 else x * factor

    is_fractional = a.dtype.is_integer and not (alpha.is_integer() and beta.is_integer())
    is_row = a._type.shape is not None and a._type.rank == 1
    rows, turned = widened(ExpandDims(0)(a) if is_row else a), bool(transA) and not is_row
    result = scaled(df.matmul(rows, widened(b), turned, bool(transB)), alpha)
    result = Squeeze((0,))(result) if is_row else result
    if c is not None and beta:
        bias = scaled(widened(c), beta)
        result += (
            bias if c._type.shape == result._type.shape[-1:] else BroadcastLike()(bias, result)
        )
    return as_type(result, a.dtype)


@converts("Einsum")
def einsum(*operands: Tensor, equation: str) -> Tensor:
    return df.einsum(equation, *operands)


@converts("Det")
def determinant(x: Tensor) -> Tensor:
    """By elimination. Each column's pivot is its largest element in a row that is still unused."""
    *batch, size, _ = sizes_of(x)
    numbers, last = counted(size), len(batch)

    def eliminate(column: Tensor, rows: Tensor, unused: Tensor, product: Tensor) -> list[Tensor]:
        leading = Gather(last + 1)(rows, column)
        chosen = df.argmax(select(unused, abs(leading), -1), -1)
        pivot, row = (Gather(last, last).densely(y, chosen) for y in (leading, rows))
        # Bringing that row to the front takes it past each unused row before it.
        passed = df.count_nonzero(unused & (numbers < chosen[..., None]), -1)
        unused &= df.not_equal(numbers, chosen[..., None])
        factors = df.div_no_nan(select(unused, leading, 0), pivot[..., None])
        rows -= factors[..., None] * row[..., None, :]
        return [column + 1, rows, unused, product * select(passed % 2 > 0, -pivot, pivot)]

    rows = widened(x)
    firsts = [as_position(0), rows, df.ones([*batch, size], df.bool), df.ones(batch, rows.dtype)]
    return as_type(df.while_loop(lambda column, *_: column < size, eliminate, firsts)[3], x.dtype)
