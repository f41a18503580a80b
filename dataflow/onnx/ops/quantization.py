"""Linear quantisation to integers of 8 and 16 bits."""

from __future__ import annotations

from typing import Any

import dataflow as df
from dataflow.core.shapes import normal_axis
from dataflow.core.tensor import Tensor
from dataflow.dtypes import DType
from dataflow.onnx.ops.convolution import conv
from dataflow.onnx.ops.products import matmul
from dataflow.onnx.registry import converts
from dataflow.ops.indexing.positions import counted
from dataflow.ops.precision import as_type, widened
from dataflow.primitives import elementwise as each
from dataflow.primitives.indexing import Gather
from dataflow.primitives.movement import Reshape, sizes_of


def _spread(parameter: Tensor, x: Tensor, axis: int, block_size: int = 0) -> Tensor:
    """A scale or a zero point, for the whole of `x`, for each slice or for each block."""
    if parameter._type.shape in ((), (1,)):
        return Reshape(())(parameter)
    axis = normal_axis(axis, x._type.rank)
    if block_size:
        return Gather(axis).densely(parameter, counted(sizes_of(x)[axis]) // block_size)
    if parameter._type.rank > 1:
        return parameter
    return Reshape((*sizes_of(parameter), *[1] * (x._type.rank - 1 - axis)))(parameter)


def _centred(x: Tensor, zero: Tensor | None, axis: int, block_size: int = 0) -> Tensor:
    if zero is None:
        return as_type(x, df.int32)
    return as_type(x, df.int32) - as_type(_spread(zero, x, axis, block_size), df.int32)


def _rounded(x: Tensor, zero: Tensor) -> Tensor:
    """The cast saturates."""
    whole = widened(each.rint(x))
    return as_type(whole + as_type(zero, whole.dtype), zero.dtype)


# `saturate` applies only to 8-bit floats, which are refused as types.
@converts("QuantizeLinear", settings=[1, 2])
def quantize(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: DType | None = None,
    precision: DType | None = None,
    saturate: int = 1,
) -> Tensor:
    working = precision or (scale.dtype if scale.dtype.is_floating else df.float64)
    steps = as_type(x, working) / as_type(_spread(scale, x, axis, block_size), working)
    zero = df.constant(0, output_dtype or df.uint8) if zero is None else zero
    return _rounded(steps, _spread(zero, x, axis, block_size))


@converts("DequantizeLinear", settings=[1, 2])
def dequantize(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: DType | None = None,
) -> Tensor:
    step = widened(_spread(scale, x, axis, block_size))
    values = as_type(_centred(x, zero, axis, block_size), step.dtype) * step
    return as_type(values, output_dtype or scale.dtype)


@converts("MatMulInteger")
def integer_matmul(
    a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    return matmul(_centred(a, a_zero, -2), _centred(b, b_zero, -1))


@converts("QLinearMatMul", settings=[1, 4, 6])
def quantized_matmul(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
) -> Tensor:
    sums = integer_matmul(a, b, a_zero, b_zero)
    factor = widened(_spread(a_scale, a, -2)) * widened(_spread(b_scale, b, -1))
    factor /= widened(_spread(scale, sums, -2))
    return _rounded(as_type(sums, factor.dtype) * factor, _spread(zero, sums, -2))


@converts("ConvInteger", attributes_of=conv)
def integer_conv(
    x: Tensor,
    filters: Tensor,
    x_zero: Tensor | None = None,
    filter_zero: Tensor | None = None,
    **attributes: Any,
) -> Tensor:
    # Convolutions take floats, and float32 would round these sums.
    centred = _centred(x, x_zero, 1), _centred(filters, filter_zero, 0)
    sums = conv(*(as_type(y, df.float64) for y in centred), **attributes)
    return as_type(each.rint(sums), df.int32)


@converts("QLinearConv", settings=[1, 4, 6], attributes_of=conv)
def quantized_conv(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    filters: Tensor,
    filter_scale: Tensor,
    filter_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
    bias: Tensor | None = None,
    **attributes: Any,
) -> Tensor:
    sums = integer_conv(x, filters, x_zero, filter_zero, **attributes)
    sums = sums if bias is None else sums + _spread(bias, sums, 1)
    factor = x_scale * _spread(filter_scale, sums, 1) / scale
    return _rounded(as_type(sums, factor.dtype) * factor, zero)
