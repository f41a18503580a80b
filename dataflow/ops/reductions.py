"""Reductions along axes. An `axis` of None means all of them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from dataflow import dtypes
from dataflow.errors import BadTypeError
from dataflow.ops.composite import composite
from dataflow.ops.control import stop_gradient
from dataflow.ops.creation import convert_to_tensor
from dataflow.ops.sizes import as_axes, as_int
from dataflow.primitives import elementwise as each
from dataflow.primitives.elementwise import Cast, Function, select
from dataflow.primitives.movement import Reshape, SizeOf
from dataflow.primitives.reduction import ArgReduce, Reduce
from dataflow.primitives.shaping import Squeeze
from dataflow.tensor import Tensor

Axes = tuple[int, ...] | None


def _reduction(public: str, default_name: str, build: Callable[[Tensor, Axes], Tensor]) -> Any:
    def op(
        input_tensor: Any,
        axis: Any = None,
        keepdims: bool | None = None,
        name: str | None = None,
        reduction_indices: Any = None,
        keep_dims: bool | None = None,
    ) -> Tensor:
        axes = as_axes(reduction_indices if axis is None else axis)
        kept = build(convert_to_tensor(input_tensor), axes)
        return kept if keepdims or keep_dims else dropped(kept, axes)

    op.__name__ = op.__qualname__ = public
    op.__doc__ = f"The {public.removeprefix('reduce_')} along `axis`, or over all elements."
    return composite(default_name)(op)


def dropped(kept: Tensor, axes: Axes) -> Tensor:
    """A reduction's result without the reduced axes."""
    return Reshape(())(kept) if axes is None else Squeeze(axes)(kept)


def _by(combine: Function) -> Callable[[Tensor, Axes], Tensor]:
    return lambda x, axes: Reduce(combine, axes)(x)


def _mean(x: Tensor, axes: Axes) -> Tensor:
    count = SizeOf(axes)(x)
    if not x.dtype.is_integer:
        return Reduce(each.add, axes)(x) / Cast(x.dtype)(count)
    # Integers add up in 64 bits, and their mean is cut towards zero.
    wide = Cast(dtypes.uint64 if x.dtype.is_unsigned else dtypes.int64)
    total = Reduce(each.add, axes)(wide(x))
    return Cast(x.dtype)(each.sign(total) * each.floor_divide(abs(total), wide(count)))


def _logsumexp(x: Tensor, axes: Axes) -> Tensor:
    largest = stop_gradient(Reduce(each.maximum, axes)(x))
    shift = select(abs(largest) < float("inf"), largest, 0)
    return each.log(Reduce(each.add, axes)(each.exp(x - shift))) + shift


reduce_sum = _reduction("reduce_sum", "Sum", _by(each.add))
reduce_prod = _reduction("reduce_prod", "Prod", _by(each.multiply))
reduce_max = _reduction("reduce_max", "Max", _by(each.maximum))
reduce_min = _reduction("reduce_min", "Min", _by(each.minimum))
reduce_all = _reduction("reduce_all", "All", _by(each.logical_and))
reduce_any = _reduction("reduce_any", "Any", _by(each.logical_or))
reduce_mean = _reduction("reduce_mean", "Mean", _mean)
reduce_logsumexp = _reduction("reduce_logsumexp", "ReduceLogSumExp", _logsumexp)


def _position(largest: bool, input: Any, axis: Any, output_type: Any) -> Tensor:
    dtype = dtypes.as_dtype(output_type)
    if not dtype.is_integer:
        raise BadTypeError(f"A position is an integer, not {dtype}.")
    along = 0 if axis is None else as_int(axis)
    x = convert_to_tensor(input)
    x = Cast(dtypes.uint8)(x) if x.dtype.is_bool else x
    return Squeeze((along,))(Cast(dtype)(ArgReduce(largest, along)(x)))


@composite("ArgMax")
def argmax(
    input: Any, axis: Any = None, name: str | None = None, *, output_type: Any = dtypes.int64
) -> Tensor:
    """The position of the first largest element along `axis`, which is 0 unless given."""
    return _position(True, input, axis, output_type)


@composite("ArgMin")
def argmin(
    input: Any, axis: Any = None, name: str | None = None, *, output_type: Any = dtypes.int64
) -> Tensor:
    """The position of the first smallest element along `axis`, which is 0 unless given."""
    return _position(False, input, axis, output_type)
