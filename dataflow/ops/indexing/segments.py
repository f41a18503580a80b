"""Reductions over the rows that share an id, and counts."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from dataflow import dtypes
from dataflow.core.shapes import Size
from dataflow.core.tensor import Tensor
from dataflow.ops.composite import composite, declared
from dataflow.ops.control import checked
from dataflow.ops.creation import convert_to_tensor, ones_like
from dataflow.ops.indexing.positions import as_indices, as_position, wide
from dataflow.ops.precision import as_type, quotient_type, working_type
from dataflow.ops.sizes import as_size
from dataflow.primitives import elementwise as each
from dataflow.primitives.boundary import CheckRange
from dataflow.primitives.bounds import CheckSegments, CheckWithin
from dataflow.primitives.elementwise import Cast, Function, select
from dataflow.primitives.indexing import Scatter, ScatterAdd
from dataflow.primitives.movement import Broadcast, Reshape, sizes_of
from dataflow.primitives.reduction import Reduce, identity_of
from dataflow.primitives.shaping import Identity, SameShape, Squeeze


class _Segments:
    def __init__(self, data: Any, ids: Tensor, count: Size) -> None:
        self.data, self._ids, self._count = convert_to_tensor(data), ids, count

    def sum(self) -> Tensor:
        return ScatterAdd(0, self._count)(self.data, self._ids)

    def combined(self, combine: Function, initial: Any) -> Tensor:
        shape = (self._count, *sizes_of(self.data)[self._ids._type.rank :])
        return Scatter(combine)(Broadcast(shape)(self.data._like(initial)), self.data, self._ids)

    def extreme(self, combine: Function) -> Tensor:
        """The maximum or the minimum, and zero for an empty segment."""
        found = self.combined(combine, identity_of(combine, self.data.dtype))
        return select(self._rows() > 0, found, 0)

    def sum_and_count(self) -> tuple[Tensor, Tensor]:
        """In a type that holds them both. An empty segment counts as one row."""
        dtype = self.data.dtype
        if dtype.is_integer:
            dtype = dtypes.uint64 if dtype.is_unsigned else dtypes.int64
        total = ScatterAdd(0, self._count)(as_type(self.data, working_type(dtype)), self._ids)
        return total, Cast(total.dtype)(each.maximum(self._rows(), as_position(1)))

    def mean(self) -> Tensor:
        total, count = self.sum_and_count()
        return as_type(total / count, quotient_type(self.data.dtype))

    def truncated_mean(self) -> Tensor:
        if self.data.dtype.is_floating:
            return self.mean()
        total, count = self.sum_and_count()
        mean = each.floor_divide(select(total < 0, total + (count - 1), total), count)
        return as_type(mean, self.data.dtype)

    def sqrt_n(self) -> Tensor:
        total, count = self.sum_and_count()
        return as_type(total / each.sqrt(count), self.data.dtype)

    def _rows(self) -> Tensor:
        counts = ScatterAdd(0, self._count)(ones_like(self._ids, dtypes.int64), self._ids)
        trailing = self.data._type.rank - self._ids._type.rank
        return Reshape((self._count, *[1] * trailing))(counts)


def _length_for(ids: Tensor) -> Tensor:
    """One more than the largest id, and zero if there is none."""
    return each.maximum(Reshape(())(Reduce(each.maximum, None)(wide(ids))) + 1, as_position(0))


def _unsorted(kind: str, reduce: Callable[[_Segments], Tensor], doc: str) -> Callable[..., Tensor]:
    def op(data: Any, segment_ids: Any, num_segments: Any, name: str | None = None) -> Tensor:
        count = as_size(num_segments)
        ids = checked(as_indices(segment_ids), CheckWithin("Segment id", None, count))
        return reduce(_Segments(data, ids, count))

    return declared(op, f"unsorted_segment_{kind}", doc)


def _sorted(kind: str, reduce: Callable[[_Segments], Tensor], doc: str) -> Callable[..., Tensor]:
    def op(data: Any, segment_ids: Any, name: str | None = None) -> Tensor:
        ids = checked(Identity((None,))(as_indices(segment_ids)), CheckSegments())
        return reduce(_Segments(data, ids, _length_for(ids)))

    return declared(op, f"segment_{kind}", doc)


# fmt: off
unsorted_segment_sum = _unsorted("sum", _Segments.sum,
    """Row `i` of the result is the sum of the slices of `data` whose id is `i`.

    `segment_ids` has the shape of the first axes of `data`. A slice with a negative id is left out,
    and an id of `num_segments` or more is an error.
    """)
unsorted_segment_mean = _unsorted("mean", _Segments.mean,
    "As `unsorted_segment_sum`, for the mean. An empty segment gives zero.")
unsorted_segment_sqrt_n = _unsorted("sqrt_n", _Segments.sqrt_n,
    "As `unsorted_segment_sum`, divided by the square root of each segment's count of slices.")
unsorted_segment_prod = _unsorted("prod", lambda x: x.combined(each.multiply, 1),
    "As `unsorted_segment_sum`, for the product. An empty segment gives one.")
unsorted_segment_max = _unsorted("max", lambda x: x.combined(each.maximum, x.data.dtype.min),
    "As `unsorted_segment_sum`, for the maximum. An empty segment gives `dtype.min`.")
unsorted_segment_min = _unsorted("min", lambda x: x.combined(each.minimum, x.data.dtype.max),
    "As `unsorted_segment_sum`, for the minimum. An empty segment gives `dtype.max`.")

segment_sum = _sorted("sum", _Segments.sum,
    """Row `i` of the result is the sum of the rows of `data` whose id is `i`.

    The ids must be sorted, and the last decides the result's length. `unsorted_segment_sum`, which
    is told that length, spares working it out in each run.
    """)
segment_mean = _sorted("mean", _Segments.truncated_mean,
    "As `segment_sum`, for the mean. That of integers is rounded towards zero.")
segment_prod = _sorted("prod", lambda x: x.combined(each.multiply, 1),
    "As `segment_sum`, for the product. An empty segment gives one.")
segment_max = _sorted("max", lambda x: x.extreme(each.maximum),
    "As `segment_sum`, for the maximum. An empty segment gives zero.")
segment_min = _sorted("min", lambda x: x.extreme(each.minimum),
    "As `segment_sum`, for the minimum. An empty segment gives zero.")
# fmt: on


@composite("bincount")
def bincount(
    arr: Any,
    weights: Any = None,
    minlength: Any = None,
    maxlength: Any = None,
    dtype: Any = dtypes.int32,
    *,
    name: str | None = None,
) -> Tensor:
    """How often each of 0, 1, 2 ... occurs in `arr`, or the sum of its `weights` there.

    The result reaches the largest value, within `minlength` and `maxlength`, and larger values are
    left out. Give one number as both, and its length is known while building.
    """
    values = checked(as_indices(arr), CheckWithin("Value", 0, None))
    shortest, longest = (None if end is None else as_size(end) for end in (minlength, maxlength))
    if isinstance(shortest, int) and isinstance(longest, int) and shortest >= longest:
        length: Size = longest
    else:
        length = _length_for(values)
        for limit, within in (shortest, each.maximum), (longest, each.minimum):
            length = length if limit is None else within(length, as_position(limit))
    if weights is None:
        return ScatterAdd(0, length)(ones_like(values, dtype), values)
    return ScatterAdd(0, length)(SameShape()(convert_to_tensor(weights), values), values)


@composite("confusion_matrix")
def confusion_matrix(
    labels: Any,
    predictions: Any,
    num_classes: Any = None,
    dtype: Any = dtypes.int32,
    name: str | None = None,
    weights: Any = None,
) -> Tensor:
    """Element (i, j) counts the examples with label `i` and prediction `j`, or sums their weights.

    Without `num_classes`, the largest label or prediction decides the size.
    """
    rows, columns = (
        _without_unit_column(wide(convert_to_tensor(x))) for x in (labels, predictions)
    )
    columns = SameShape()(columns, rows)
    count = _length_for(each.maximum(rows, columns)) if num_classes is None else num_classes
    count = as_size(count)
    rows = checked(rows, CheckRange("Label", count))
    cells = rows * count + checked(columns, CheckRange("Prediction", count))
    if weights is None:
        amounts = ones_like(cells, dtype)
    else:
        amounts = _without_unit_column(Cast(dtypes.as_dtype(dtype))(convert_to_tensor(weights)))
    return Reshape((count, count))(ScatterAdd(0, count * count)(SameShape()(amounts, cells), cells))


def _without_unit_column(x: Tensor) -> Tensor:
    return Squeeze((1,))(x) if (x._type.shape or ())[1:] == (1,) else x
