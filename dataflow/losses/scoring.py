"""What losses and metrics share: label alignment, sample weights and confusion counts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from dataflow import dtypes
from dataflow.core.shapes import TensorType
from dataflow.core.tensor import Tensor
from dataflow.errors import BadValueError, InvalidArgumentError
from dataflow.ops.arrays import expand_dims, reshape, squeeze
from dataflow.ops.control import checked
from dataflow.ops.creation import constant, convert_to_tensor, ones_like
from dataflow.ops.math import cast, where_v2
from dataflow.ops.precision import as_type
from dataflow.ops.reductions import reduce_sum
from dataflow.primitives.base import require_kinds
from dataflow.primitives.boundary import Check
from dataflow.primitives.shaping import BroadcastLike, SameShape

# Softmax and sigmoid may round this far outside [0, 1].
_ROUNDING = 1e-5


@dataclass(frozen=True)
class CheckProbabilities(Check):
    advice: str

    def infer(self, *operands: TensorType) -> TensorType:
        require_kinds("f", *operands)
        return TensorType(dtypes.bool, ())

    def evaluate(self, *operands: np.ndarray) -> bool:
        (values,) = operands
        outside = values[(values < -_ROUNDING) | (values > 1 + _ROUNDING)]
        if outside.size:
            raise InvalidArgumentError(
                f"A prediction is {outside.flat[0]:.4g}, which is no probability. {self.advice}"
            )
        return True


class Confusion(NamedTuple):
    """The weight of each kind of answer, at each threshold."""

    true_positives: Any
    false_positives: Any
    false_negatives: Any
    true_negatives: Any


def aligned(labels: Any, predictions: Any) -> tuple[Tensor, Tensor]:
    """Both in one shape. One may have an extra last axis of 1, and nothing else broadcasts."""
    a, b = convert_to_tensor(labels), convert_to_tensor(predictions)
    if a.shape and b.shape and abs(a._type.rank - b._type.rank) == 1:
        longer = max(a, b, key=lambda x: x._type.rank)
        if longer._type.shape[-1] in (1, None):
            a, b = (x if x is longer else expand_dims(x, -1) for x in (a, b))
    try:
        return SameShape()(a, b), b
    except BadValueError:
        raise BadValueError(
            f"The labels are {a._type} and the predictions {b._type}: their shapes must match."
        ) from None


def smoothed(labels: Tensor, smoothing: Any, classes: Any) -> Tensor:
    """The labels, moved by that share towards an even spread over the classes."""
    if not isinstance(smoothing, Tensor) and not smoothing:
        return labels
    share = as_type(smoothing, labels.dtype)
    return labels * (1 - share) + share / as_type(classes, labels.dtype)


def weights_for(values: Tensor, weights: Any, mask: Tensor | None = None) -> Tensor:
    """A weight for each value, and 0 where it is masked. Either may lack the last axes."""
    if mask is not None:
        return weights_for(values, weights) * weights_for(values, mask)
    if weights is None:
        return ones_like(values)
    given = cast(weights, values.dtype)
    if given.shape and values.shape:
        if given._type.rank == values._type.rank + 1:
            given = squeeze(given, -1)
        for _ in range(values._type.rank - given._type.rank):
            given = expand_dims(given, -1)
    return BroadcastLike()(given, values)


def totals(values: Any, weights: Any, mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The two sums whose quotient is a weighted mean."""
    numbers = cast(values, dtypes.float32)
    each = weights_for(numbers, weights, mask)
    if mask is not None:
        # Padding may hold anything, and zero times NaN is NaN.
        numbers = where_v2(weights_for(numbers, mask) > 0, numbers, 0)
    return reduce_sum(numbers * each), reduce_sum(each)


def confusion(
    labels: Any, predictions: Any, weights: Any, cuts: Sequence[float], mask: Tensor | None = None
) -> Confusion:
    """A prediction is positive at each threshold that it exceeds."""
    truth, scores = aligned(labels, cast(predictions, dtypes.float32))
    each = reshape(weights_for(scores, weights, mask), [-1, 1])
    scores = checked(scores, CheckProbabilities("Pass logits through df.sigmoid first."))
    actual = reshape(cast(truth, dtypes.bool), [-1, 1])
    said = reshape(scores, [-1, 1]) > constant(list(cuts), dtypes.float32)
    return outcomes(actual, said, each, axis=0)


def outcomes(actual: Tensor, said: Tensor, weights: Tensor, axis: int | None = None) -> Confusion:
    """The weights of the right and wrong answers among two tensors of bools, summed."""
    kinds = said & actual, said & ~actual, ~said & actual, ~said & ~actual
    return Confusion(*(reduce_sum(where_v2(kind, weights, 0.0), axis) for kind in kinds))


def evenly_spaced(count: int, given: Sequence[float] | None) -> list[float]:
    """The thresholds of a curve. The outermost lie beyond every probability."""
    if given is None and count < 2:
        raise BadValueError(f"A curve needs at least two thresholds, not {count}.")
    inner = [i / (count - 1) for i in range(1, count - 1)] if given is None else sorted(given)
    return [-2 * _ROUNDING, *inner, 1 + 2 * _ROUNDING]
