"""Reductions and running totals."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from dataflow import dtypes
from dataflow.core.tensor import Tensor
from dataflow.ops.reductions import reduce_logsumexp
from dataflow.primitives import elementwise as each
from dataflow.primitives.elementwise import Function
from dataflow.primitives.movement import SizeOf
from dataflow.primitives.reduction import ArgReduce, Reduce
from dataflow.primitives.scan import Scan
from dataflow.primitives.shaping import Squeeze
from dataflow.torch.ops.elementwise import equals, is_number
from dataflow.torch.ops.shapes import axis_of, flattened, reshaped
from dataflow.torch.registry import Call, converts

Dims = Sequence[int] | int | None
Axes = tuple[int, ...]


def axes_of(x: Tensor, dims: Dims) -> Axes:
    """None stands for all of them, and so does an empty list."""
    listed = [dims] if isinstance(dims, int) else dims or range(x._type.rank)
    return tuple(sorted(axis_of(x, dim) for dim in listed)) if x._type.rank else ()


def finished(kept: Tensor, axes: Axes, keepdim: bool) -> Tensor:
    return kept if keepdim or not axes else Squeeze(axes)(kept)


def reduced(combine: Function, x: Tensor, dims: Dims, keepdim: bool) -> Tensor:
    axes = axes_of(x, dims)
    return finished(Reduce(combine, axes)(x) if axes else x, axes, keepdim)


def count_of(call: Call, x: Tensor, axes: Axes) -> Tensor:
    """How many elements each result is made from, in the type of `x`."""
    size = SizeOf(axes)
    known = size.value(x._type)
    return call.operand(size(x) if known is None else known, x.dtype)


def summand(call: Call, x: Tensor) -> Tensor:
    """`x` as the result's type rounds it, in the working type."""
    return call.operand(call.operand(x, call.dtype))


def _reduction(combine: Function, name: str, *others: str, is_linear: bool = False) -> None:
    @converts(name, *others, is_linear=is_linear)
    def convert(call: Call, x: Tensor, dims: Dims = None, keepdim: bool = False) -> Tensor:
        if call.dtype.is_bool:
            is_any = combine in (each.add, each.maximum)
            either = each.logical_or if is_any else each.logical_and
            return reduced(either, call.operand(x, dtypes.bool), dims, keepdim)
        return reduced(combine, summand(call, x), dims, keepdim)

    @converts(f"prims::{name}", is_linear=is_linear)
    def primitive(call: Call, x: Tensor, dims: Dims, *, output_dtype: Any = None) -> Tensor:
        return convert(call, x, dims) if dims is None or dims else x


_reduction(each.add, "sum", is_linear=True)
_reduction(each.multiply, "prod")
_reduction(each.maximum, "amax", "max.default")
_reduction(each.minimum, "amin", "min.default")


def _quantifier(name: str, combine: Function) -> None:
    @converts(name, f"_is_{name}_true")
    def convert(call: Call, x: Tensor, dims: Dims = None, keepdim: bool = False) -> Tensor:
        truths = call.operand(x, dtypes.bool)
        is_none = isinstance(dims, Sequence) and not dims
        return truths if is_none else reduced(combine, truths, dims, keepdim)


_quantifier("any", each.logical_or)
_quantifier("all", each.logical_and)


@converts("mean", is_linear=True)
def mean(call: Call, x: Tensor, dims: Dims = None, keepdim: bool = False) -> Tensor:
    wide = call.operand(x)
    return each.divide(
        reduced(each.add, wide, dims, keepdim), count_of(call, wide, axes_of(x, dims))
    )


@converts("var_mean.correction")
def var_mean(
    call: Call, x: Tensor, dims: Dims, *, correction: Any = None, keepdim: bool = False
) -> list[Tensor]:
    wide, axes = call.operand(x), axes_of(x, dims)
    count = count_of(call, wide, axes)
    centre = reduced(each.add, wide, axes, True) / count
    deviation = wide - centre
    if not is_number(correction, 0):
        count = each.relu(count - call.operand(1 if correction is None else correction))
    spread = reduced(each.add, deviation * deviation, axes, keepdim) / count
    return [spread, finished(centre, axes, keepdim)]


@converts("std_mean.correction")
def std_mean(call: Call, x: Tensor, dims: Dims, **options: Any) -> list[Tensor]:
    variance, centre = var_mean(call, x, dims, **options)
    return [each.sqrt(variance), centre]


@converts("var.correction")
def var(call: Call, x: Tensor, dims: Dims, **options: Any) -> Tensor:
    return var_mean(call, x, dims, **options)[0]


@converts("std.correction")
def std(call: Call, x: Tensor, dims: Dims, **options: Any) -> Tensor:
    return each.sqrt(var(call, x, dims, **options))


@converts("prims::var")
def primitive_var(call: Call, x: Tensor, dims: Dims, correction: Any, **unread: Any) -> Tensor:
    return var(call, x, dims, correction=correction)


@converts("linalg_vector_norm")
def vector_norm(
    call: Call, x: Tensor, order: Any = 2, dims: Dims = None, keepdim: bool = False
) -> Tensor:
    wide = call.operand(x)
    if is_number(order, 2):
        return each.sqrt(reduced(each.add, each.multiply(wide, wide), dims, keepdim))
    if is_number(order, 0):
        return reduced(each.add, call.operand(~equals(wide, 0)), dims, keepdim)
    for special, combine in (1, each.add), (math.inf, each.maximum), (-math.inf, each.minimum):
        if is_number(order, special):
            return reduced(combine, abs(wide), dims, keepdim)
    exponent = call.operand(order)
    return reduced(each.add, abs(wide) ** exponent, dims, keepdim) ** (1 / exponent)


@converts("logsumexp")
def logsumexp(call: Call, x: Tensor, dims: Dims, keepdim: bool) -> Tensor:
    return reduce_logsumexp(call.operand(x), axes_of(x, dims), keepdim)


def ordered(call: Call, x: Tensor) -> Tensor:
    """`x` in a type that can be compared."""
    return call.operand(x, dtypes.uint8) if x.dtype.is_bool else x


def _extreme(name: str, combine: Function) -> None:
    @converts(f"arg{name}")
    def position(call: Call, x: Tensor, dim: int | None, keepdim: bool) -> Tensor:
        find, values = combine is each.maximum, ordered(call, x)
        if dim is None or not x._type.rank:
            return reshaped(ArgReduce(find, 0)(flattened(values)), call.shape())
        return finished(ArgReduce(find, dim)(values), (dim,), keepdim)

    @converts(f"{name}.dim")
    def with_position(call: Call, x: Tensor, dim: int, keepdim: bool) -> list[Tensor]:
        return [reduced(combine, ordered(call, x), dim, keepdim), position(call, x, dim, keepdim)]


_extreme("max", each.maximum)
_extreme("min", each.minimum)


def _running(name: str, of: Any) -> None:
    @converts(name, is_linear=of == "sum")
    def convert(call: Call, x: Tensor, dim: int) -> Tensor:
        wide = summand(call, x)
        return Scan(of, dim)(wide) if x._type.rank else wide


_running("cumsum", "sum")
_running("cumprod", "product")
_running("logcumsumexp", "logsumexp")
_running("_logcumsumexp", "logsumexp")
