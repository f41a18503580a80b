"""Reductions, running totals and ordering."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import dataflow as df
from dataflow.core.shapes import normal_axis
from dataflow.core.tensor import Tensor
from dataflow.onnx.known import entry
from dataflow.onnx.ops.axes import along, listed
from dataflow.onnx.registry import converts
from dataflow.ops.indexing.positions import swapped, wide
from dataflow.ops.precision import as_type, widened
from dataflow.primitives import elementwise as each
from dataflow.primitives.axes import AxesLast, are_known
from dataflow.primitives.indexing import Gather
from dataflow.primitives.movement import SizeOf
from dataflow.primitives.sorting import ArgSort

# From a tensor, its axes or None for all, and whether to keep them.
Reduction = Callable[[Tensor, Any, bool], Tensor]


def _in_floats(reduce: Reduction) -> Reduction:
    return lambda x, *how: reduce(x if x.dtype.is_floating else as_type(x, df.float64), *how)


def _or_for_bools(numbers: Reduction, bools: Reduction) -> Reduction:
    return lambda x, *how: (bools if x.dtype.is_bool else numbers)(x, *how)


def _mean(x: Tensor, axes: Any, keepdims: bool) -> Tensor:
    """ONNX leaves the mean of nothing open. PyTorch's empty bags count on onnxruntime's zero."""
    mean, count = df.reduce_mean(x, axes, keepdims), SizeOf(None if axes is None else tuple(axes))
    return mean if count.value(x._type) else each.select(count(x) > 0, mean, 0)


def _reducing(reduce: Reduction) -> Callable[..., Tensor]:
    def convert(
        x: Tensor,
        given: Tensor | None = None,
        *,
        keepdims: int,
        axes: Any = None,
        noop_with_empty_axes: int = 0,
    ) -> Tensor:
        # Over no axes, an operator still squares, or takes its logarithm.
        reduced = listed(given, axes) or (() if noop_with_empty_axes else None)
        if reduced is None or are_known(reduced):
            return as_type(reduce(widened(x), reduced, bool(keepdims)), x.dtype)
        last = range(-len(reduced), 0)
        result = as_type(reduce(widened(AxesLast(reduced)(x)), last, bool(keepdims)), x.dtype)
        return AxesLast(reduced, back=True)(result) if keepdims else result

    return convert


_REDUCTIONS: dict[str, Reduction] = {
    "ReduceSum": df.reduce_sum,
    "ReduceProd": df.reduce_prod,
    "ReduceMean": _mean,
    "ReduceMax": _or_for_bools(df.reduce_max, df.reduce_any),
    "ReduceMin": _or_for_bools(df.reduce_min, df.reduce_all),
    "ReduceL1": lambda x, *how: df.reduce_sum(abs(x), *how),
    "ReduceL2": _in_floats(df.math.reduce_euclidean_norm),
    "ReduceSumSquare": lambda x, *how: df.reduce_sum(x * x, *how),
    "ReduceLogSum": _in_floats(lambda x, *how: each.log(df.reduce_sum(x, *how))),
    "ReduceLogSumExp": _in_floats(df.reduce_logsumexp),
}
for _op_type, _reduce in _REDUCTIONS.items():
    converts(_op_type)(_reducing(_reduce))


def _finding(find: Callable[[Tensor, int], Tensor]) -> Callable[..., Tensor]:
    def convert(x: Tensor, *, axis: int, keepdims: int, select_last_index: int = 0) -> Tensor:
        if select_last_index:
            found = SizeOf((axis,))(x) - 1 - find(df.reverse(x, [axis]), axis)
        else:
            found = find(x, axis)
        return df.expand_dims(found, axis) if keepdims else found

    return convert


converts("ArgMax")(_finding(df.argmax))
converts("ArgMin")(_finding(df.argmin))


def _running(total: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def convert(x: Tensor, axis: Tensor, *, exclusive: int, reverse: int) -> Tensor:
        return along(x, entry(axis), lambda x, at: total(x, at, bool(exclusive), bool(reverse)))

    return convert


converts("CumSum")(_running(df.cumsum))
converts("CumProd")(_running(df.cumprod))


@converts("LogCumSumExp")
def running_logsumexp(x: Tensor, *, axis: int) -> Tensor:
    return df.math.cumulative_logsumexp(x, axis)


# The results are in order whether or not `sorted` asks for that.
@converts("TopK")
def top_k(
    x: Tensor,
    count: Tensor | None = None,
    *,
    axis: int,
    k: int | None = None,
    largest: int = 1,
    sorted: int = 1,
) -> list[Tensor]:
    axis, last = normal_axis(axis, x._type.rank), x._type.rank - 1
    rows = swapped(x, axis, last)
    order = ArgSort(descending=bool(largest), keep=k if count is None else entry(count))(rows)
    return [swapped(y, axis, last) for y in (Gather(last, last).densely(rows, order), wide(order))]
