"""Matrix products."""

from __future__ import annotations

import dataflow as df
from dataflow.onnx.registry import converts
from dataflow.ops.precision import as_type, widened
from dataflow.primitives.shaping import BroadcastLike, ExpandDims, Squeeze
from dataflow.tensor import Tensor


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
    result = scaled(df.matmul(widened(a), widened(b), bool(transA), bool(transB)), alpha)
    if c is not None and beta:
        bias = scaled(widened(c), beta)
        result += bias if c._type.shape == result._type.shape[1:] else BroadcastLike()(bias, result)
    return as_type(result, a.dtype)


@converts("Einsum")
def einsum(*operands: Tensor, equation: str) -> Tensor:
    return df.einsum(equation, *operands)
