"""Reductions along axes. An `axis` of None means all of them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from dataflow import dtypes
from dataflow.core.tensor import Tensor
from dataflow.errors import BadTypeError
from dataflow.ops.composite import composite, declared
from dataflow.ops.control import stop_gradient
from dataflow.ops.creation import convert_to_tensor
from dataflow.ops.precision import as_type, widened
from dataflow.ops.sizes import as_axes, as_int, positions_fit
from dataflow.primitives import elementwise as each
from dataflow.primitives.base import require_kinds
from dataflow.primitives.elementwise import Cast, Function, select
from dataflow.primitives.movement import Reshape, SizeOf
from dataflow.primitives.reduction import ArgReduce, Reduce
from dataflow.primitives.shaping import Squeeze

Axes = tuple[int, ...] | None


def _reduction(
    public: str, default_name: str, build: Callable[[Tensor, Axes], Tensor], what: str
) -> Any:
    def op(
        input_tensor: Any, axis: Any = None, keepdims: bool | None = None, name: str | None = None
    ) -> Tensor:
        x, axes = convert_to_tensor(input_tensor), as_axes(axis)
        kept = as_type(build(widened(x), axes), x.dtype)
        return kept if keepdims else dropped(kept, axes)

    doc = f"{what} along `axis`, or over all elements."
    return declared(op, public, doc, default_name, reduction_indices="axis", keep_dims="keepdims")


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


def _variance(x: Tensor, axes: Axes) -> Tensor:
    require_kinds("f", x._type)
    deviation = x - _mean(x, axes)
    return _mean(deviation * deviation, axes)


def root(x: Tensor, degree: int = 2) -> Tensor:
    """A root whose gradient at zero is zero, as that of `abs` is."""
    is_zero = each.equal(x, x._like(0))
    safe = select(is_zero, 1, x)
    return select(is_zero, 0, each.sqrt(safe) if degree == 2 else safe ** (1 / degree))


def _deviation(x: Tensor, axes: Axes) -> Tensor:
    return root(_variance(x, axes))


def _length(x: Tensor, axes: Axes) -> Tensor:
    return root(Reduce(each.add, axes)(x * x))


reduce_sum = _reduction("reduce_sum", "Sum", _by(each.add), "The sum")
reduce_prod = _reduction("reduce_prod", "Prod", _by(each.multiply), "The product")
reduce_max = _reduction("reduce_max", "Max", _by(each.maximum), "The maximum")
reduce_min = _reduction("reduce_min", "Min", _by(each.minimum), "The minimum")
reduce_all = _reduction("reduce_all", "All", _by(each.logical_and), "Whether all are true")
reduce_any = _reduction("reduce_any", "Any", _by(each.logical_or), "Whether any is true")
reduce_mean = _reduction("reduce_mean", "Mean", _mean, "The mean")
reduce_logsumexp = _reduction(
    "reduce_logsumexp", "ReduceLogSumExp", _logsumexp, "`log(sum(exp(x)))`, without overflow,"
)
reduce_variance = _reduction("reduce_variance", "reduce_variance", _variance, "The variance")
reduce_std = _reduction("reduce_std", "reduce_std", _deviation, "The standard deviation")
reduce_euclidean_norm = _reduction("reduce_euclidean_norm", "EuclideanNorm", _length, "The L2 norm")


@composite("count_nonzero", reduction_indices="axis", keep_dims="keepdims", input="input_tensor")
def count_nonzero(
    input_tensor: Any,
    axis: Any = None,
    keepdims: bool | None = None,
    dtype: Any = dtypes.int64,
    name: str | None = None,
) -> Tensor:
    """How many elements are not zero along `axis`, or in all."""
    counted = Cast(dtypes.int64)(Cast(dtypes.bool)(convert_to_tensor(input_tensor)))
    return as_type(reduce_sum(counted, axis, keepdims), dtypes.as_dtype(dtype))


@composite("zero_fraction")
def zero_fraction(value: Any, name: str | None = None) -> Tensor:
    """The share of the elements that are zero, as float32."""
    return reduce_mean(Cast(dtypes.float32)(~Cast(dtypes.bool)(convert_to_tensor(value))))


def _position(largest: bool, input: Any, axis: Any, output_type: Any) -> Tensor:
    dtype = dtypes.as_dtype(output_type)
    if not dtype.is_integer:
        raise BadTypeError(f"A position is an integer, not {dtype}.")
    along = 0 if axis is None else as_int(axis)
    x = convert_to_tensor(input)
    x = Cast(dtypes.uint8)(x) if x.dtype.is_bool else x
    with x.graph.control_dependencies(positions_fit(x, along, dtype)):
        return Squeeze((along,))(Cast(dtype)(ArgReduce(largest, along)(x)))


@composite("ArgMax", dimension="axis")
def argmax(
    input: Any, axis: Any = None, name: str | None = None, *, output_type: Any = dtypes.int64
) -> Tensor:
    """The position of the first largest element along `axis`, which is 0 unless given."""
    return _position(True, input, axis, output_type)


@composite("ArgMin", dimension="axis")
def argmin(
    input: Any, axis: Any = None, name: str | None = None, *, output_type: Any = dtypes.int64
) -> Tensor:
    """The position of the first smallest element along `axis`, which is 0 unless given."""
    return _position(False, input, axis, output_type)


def arg_max(
    input: Any, dimension: Any, output_type: Any = dtypes.int64, name: str | None = None
) -> Tensor:
    """`argmax`, with its older order of arguments."""
    return argmax(input, dimension, name, output_type=output_type)


def arg_min(
    input: Any, dimension: Any, output_type: Any = dtypes.int64, name: str | None = None
) -> Tensor:
    """`argmin`, with its older order of arguments."""
    return argmin(input, dimension, name, output_type=output_type)
