"""Metrics that add up over runs, in local variables.

Each gives two tensors. The first is the metric so far. The second adds a batch, and is the metric
after that. `df.local_variables_initializer()` starts them all again.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from dataflow import dtypes
from dataflow.core.graph import GraphKeys
from dataflow.core.scopes import variable_scope
from dataflow.core.tensor import Tensor
from dataflow.core.variables import Variable
from dataflow.errors import BadValueError
from dataflow.losses.scoring import aligned, confusion, evenly_spaced, outcomes, totals, weights_for
from dataflow.ops.creation import zeros
from dataflow.ops.math import cast, equal, maximum, minimum, sqrt, square, where_v2
from dataflow.ops.precision import float_for
from dataflow.ops.reductions import reduce_sum

Keys = Iterable[str] | None
Pair = tuple[Tensor, Tensor]


def _streaming(
    name: str | None,
    default_name: str,
    operands: Sequence[Any],
    batch: Callable[[], Mapping[str, Tensor]],
    result: Callable[..., Tensor],
    collections: tuple[Keys, Keys],
) -> Pair:
    keys = [GraphKeys.LOCAL_VARIABLES, GraphKeys.METRIC_VARIABLES]
    with variable_scope(name, default_name, operands):
        amounts = batch()
        sums = [Variable(zeros(x.shape), False, keys, name=key) for key, x in amounts.items()]
        pair = result(*sums), result(*map(Variable.assign_add, sums, amounts.values()))
    for tensor, wanted in zip(pair, collections, strict=True):
        for key in wanted or ():
            tensor.graph.add_to_collection(key, tensor)
    return pair


def _ratio(part: Tensor, whole: Tensor) -> Tensor:
    return where_v2(equal(whole, 0), 0.0, part / whole)


def _sums(values: Any, weights: Any) -> dict[str, Tensor]:
    return dict(zip(("total", "count"), totals(values, weights), strict=True))


def mean(
    values: Any,
    weights: Any = None,
    metrics_collections: Keys = None,
    updates_collections: Keys = None,
    name: str | None = None,
) -> Pair:
    """The weighted mean of all the values so far, and the op that adds these."""
    collections = metrics_collections, updates_collections
    return _streaming(name, "mean", [values], lambda: _sums(values, weights), _ratio, collections)


def _comparing(
    public: str,
    meaning: str,
    batch: Callable[[Tensor, Tensor, Any], Mapping[str, Tensor]],
    result: Callable[..., Tensor],
) -> Callable[..., Pair]:
    def metric(
        labels: Any,
        predictions: Any,
        weights: Any = None,
        metrics_collections: Keys = None,
        updates_collections: Keys = None,
        name: str | None = None,
    ) -> Pair:
        return _streaming(
            name,
            public,
            [predictions, labels],
            lambda: batch(*aligned(labels, predictions), weights),
            result,
            (metrics_collections, updates_collections),
        )

    metric.__name__ = metric.__qualname__ = public
    metric.__doc__ = f"{meaning} so far, and the op that adds this batch."
    return metric


def _errors(size: Callable[[Tensor], Tensor]) -> Callable[..., dict[str, Tensor]]:
    def batch(labels: Tensor, predictions: Tensor, weights: Any) -> dict[str, Tensor]:
        dtype = float_for(predictions.dtype)
        return _sums(size(cast(predictions, dtype) - cast(labels, dtype)), weights)

    return batch


def _counts(*kinds: str) -> Callable[..., dict[str, Tensor]]:
    def batch(labels: Tensor, predictions: Tensor, weights: Any) -> dict[str, Tensor]:
        actual, said = cast(labels, dtypes.bool), cast(predictions, dtypes.bool)
        found = outcomes(actual, said, weights_for(cast(said, dtypes.float32), weights))
        return {f"{kind}/count": getattr(found, kind) for kind in kinds}

    return batch


def _share(hits: Tensor, misses: Tensor) -> Tensor:
    return _ratio(hits, hits + misses)


accuracy = _comparing(
    "accuracy",
    "The share of predictions that equal their labels",
    lambda labels, said, weights: _sums(equal(labels, cast(said, labels.dtype)), weights),
    _ratio,
)
precision = _comparing(
    "precision",
    "The share of true predictions whose labels are true",
    _counts("true_positives", "false_positives"),
    _share,
)
recall = _comparing(
    "recall",
    "The share of true labels whose predictions are true",
    _counts("true_positives", "false_negatives"),
    _share,
)
true_positives, false_positives, false_negatives, true_negatives = (
    _comparing(kind, f"The count of {kind.replace('_', ' ')}", _counts(kind), lambda x: x * 1)
    for kind in ("true_positives", "false_positives", "false_negatives", "true_negatives")
)
mean_absolute_error = _comparing(
    "mean_absolute_error", "The mean size of the errors", _errors(abs), _ratio
)
mean_squared_error = _comparing(
    "mean_squared_error", "The mean square of the errors", _errors(square), _ratio
)
root_mean_squared_error = _comparing(
    "root_mean_squared_error",
    "The root of the mean square of the errors",
    _errors(square),
    lambda total, count: sqrt(_ratio(total, count)),
)


def auc(
    labels: Any,
    predictions: Any,
    weights: Any = None,
    num_thresholds: int = 200,
    metrics_collections: Keys = None,
    updates_collections: Keys = None,
    curve: str = "ROC",
    name: str | None = None,
    summation_method: str = "trapezoidal",
    thresholds: Sequence[float] | None = None,
) -> Pair:
    """The area under the "ROC" or "PR" curve so far, and the op that adds this batch.

    The predictions are probabilities. Between two thresholds the curve's height is the mean of its
    ends when `summation_method` is "trapezoidal", the lower for "minoring", and the higher for
    "majoring".
    """
    heights = {"trapezoidal": lambda a, b: (a + b) / 2, "minoring": minimum, "majoring": maximum}
    if curve not in ("ROC", "PR"):
        raise BadValueError(f"`curve` is 'ROC' or 'PR', not {curve!r}.")
    if summation_method not in heights:
        raise BadValueError(f"`summation_method` is one of {[*heights]}, not {summation_method!r}.")
    cuts = evenly_spaced(num_thresholds, thresholds)

    def area(hits: Tensor, alarms: Tensor, misses: Tensor, rejections: Tensor) -> Tensor:
        tiny = 1e-6
        x = y = (hits + tiny) / (hits + misses + tiny)
        if curve == "ROC":
            x = alarms / (alarms + rejections + tiny)
        else:
            y = (hits + tiny) / (hits + alarms + tiny)
        return reduce_sum((x[:-1] - x[1:]) * heights[summation_method](y[:-1], y[1:]))

    return _streaming(
        name,
        "auc",
        [predictions, labels],
        lambda: confusion(labels, predictions, weights, cuts)._asdict(),
        area,
        (metrics_collections, updates_collections),
    )
