"""Convolutions, and the patches that `unfold` and `fold` take and put."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from dataflow.core.shapes import Size
from dataflow.core.tensor import Tensor
from dataflow.nn.windows import convolve, convolve_transposed, from_columns, to_columns
from dataflow.ops.arrays import channels_first, channels_last, transpose
from dataflow.ops.precision import as_type
from dataflow.ops.reductions import reduce_sum
from dataflow.primitives.movement import sizes_of
from dataflow.primitives.shaping import ExpandDims, Squeeze
from dataflow.torch.ops.nn.gradients import applied, pulled_back
from dataflow.torch.ops.nn.spatial import Ints, floating, per_axis, windows_of
from dataflow.torch.registry import Call, converts


def _convolved(
    x: Tensor,
    filters: Tensor,
    strides: Ints,
    padding: Ints,
    dilations: Ints,
    is_transposed: bool,
    output_padding: Ints,
    groups: Size,
) -> Tensor:
    images, weights = channels_last(floating(x)), floating(filters)
    windows = windows_of(sizes_of(weights)[2:], strides, padding, dilations)
    if not is_transposed:
        return channels_first(convolve(images, weights, windows))
    pairs = zip(windows.pads, per_axis(output_padding, len(windows.taps)), strict=True)
    cut = replace(windows, pads=tuple((before, after - more) for (before, after), more in pairs))
    return channels_first(convolve_transposed(images, weights, cut, groups))


@converts("convolution", "_convolution")
def convolution(call: Call, x: Tensor, filters: Tensor, bias: Tensor | None, *how: Any) -> Tensor:
    # The second operator's further arguments are hints to cuDNN.
    result = applied(_convolved, x, filters, *how[:6])
    if bias is None:
        return result
    return result + as_type(bias, result.dtype)[(slice(None), *[None] * (x._type.rank - 2))]


@converts("convolution_backward")
def convolution_backward(
    call: Call, grad: Tensor, x: Tensor, filters: Tensor, bias_sizes: Any, *how: Any
) -> list[Tensor | None]:
    *geometry, wanted = how
    found = pulled_back(_convolved, x, filters, *geometry, grads=[grad], wanted=wanted[:2])
    return [*found, reduce_sum(grad, [0, *range(2, grad._type.rank)]) if wanted[2] else None]


@converts("conv_tbc")
def time_major_convolution(call: Call, x: Tensor, filters: Tensor, bias: Tensor, pad: int) -> Any:
    windows = windows_of(sizes_of(filters)[:1], 1, pad)
    return (
        transpose(convolve(transpose(x, [1, 0, 2]), transpose(filters), windows), [1, 0, 2]) + bias
    )


@converts("im2col")
def unfold(call: Call, x: Tensor, taps: Ints, gaps: Ints, padding: Ints, strides: Ints) -> Tensor:
    windows = windows_of(per_axis(taps, 2), strides, padding, gaps)
    if x._type.rank == 4:
        return to_columns(x, windows)
    return Squeeze((0,))(to_columns(ExpandDims(0)(x), windows))


@converts("col2im")
def fold(
    call: Call, x: Tensor, sizes: Sequence[Size], taps: Ints, gaps: Ints, pads: Ints, strides: Ints
) -> Tensor:
    windows, columns = windows_of(per_axis(taps, 2), strides, pads, gaps), call.operand(x)
    if x._type.rank == 3:
        return from_columns(columns, windows, sizes)
    return Squeeze((0,))(from_columns(ExpandDims(0)(columns), windows, sizes))
