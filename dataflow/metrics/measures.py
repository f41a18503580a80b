"""Metrics for `Model.compile`.

They hold no state. A batch gives sums, the Model adds those up in float64, and a result follows
from the totals. So every row counts alike, whatever the batches and the devices.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np

from dataflow import dtypes
from dataflow.core.module import snake_case
from dataflow.core.tensor import Tensor, needed
from dataflow.errors import BadTypeError, BadValueError
from dataflow.layers.masks import mask_of
from dataflow.losses import objectives
from dataflow.losses.scoring import aligned, confusion, evenly_spaced, totals
from dataflow.ops.arrays import one_hot
from dataflow.ops.creation import zeros
from dataflow.ops.math import cast, equal, sigmoid, square, where_v2
from dataflow.ops.reductions import argmax, reduce_sum
from dataflow.primitives import elementwise
from dataflow.primitives.movement import Reshape, Slice, sizes_of
from dataflow.primitives.shaping import Identity, Squeeze

_ACTIVATIONS = ("sigmoid", "softmax")


class Metric:
    """The base of the metrics that `Model.compile` takes. It reports one under its `name`."""

    # Whether more is better, or None if that is unknown.
    _rises: bool | None = True

    def __init__(self, name: str | None = None) -> None:
        self.name = name or snake_case(type(self).__name__)

    def _values(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        raise TypeError("For a metric of your own, give compile a function of (y_true, y_pred).")

    def _sums(self, y_true: Tensor, y_pred: Tensor, weights: Tensor | None) -> Sequence[Tensor]:
        return totals(self._values(y_true, y_pred), weights, mask_of(y_pred))

    def _result(self, sums: Sequence[np.ndarray]) -> float:
        return float(_ratio(*sums))


class MeanMetricWrapper(Metric):
    """The mean of what `fn(y_true, y_pred)` gives for each row."""

    def __init__(self, fn: Callable[[Tensor, Tensor], Tensor], name: str | None = None) -> None:
        super().__init__(name or getattr(fn, "name", None) or getattr(fn, "__name__", "metric"))
        self._function = fn.call if isinstance(fn, objectives.Loss) else fn
        self._rises = False if isinstance(fn, objectives.Loss) else None

    def _sums(self, y_true: Tensor, y_pred: Tensor, weights: Tensor | None) -> Sequence[Tensor]:
        values, mask = objectives.values_of(self._function, y_true, y_pred), mask_of(y_pred)
        if values.shape == ():
            if weights is not None:
                raise BadValueError(f"To be weighted, {self.name} must give each row's value.")
            # It took the batch's mean itself, which then stands for each of the rows or steps.
            counted = sizes_of(y_pred)[:1] if mask is None else sizes_of(mask)
            values += zeros(counted, values.dtype)
        return totals(values, weights, mask)


class MeanSquaredError(Metric):
    """The mean square of the errors."""

    _rises = False

    def _values(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        return square(objectives.errors(y_true, y_pred))


class RootMeanSquaredError(MeanSquaredError):
    """The root of the mean square of the errors."""

    def _result(self, sums: Sequence[np.ndarray]) -> float:
        return float(np.sqrt(_ratio(*sums)))


class MeanAbsoluteError(Metric):
    """The mean size of the errors."""

    _rises = False

    def _values(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        return abs(objectives.errors(y_true, y_pred))


class BinaryAccuracy(Metric):
    """The share of predictions that lie on their label's side of `threshold`."""

    def __init__(self, name: str | None = None, *, threshold: float = 0.5) -> None:
        super().__init__(name)
        self._threshold = threshold

    def _values(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        labels, scores = aligned(y_true, y_pred)
        return equal(cast(labels, scores.dtype), cast(scores > self._threshold, scores.dtype))


class SparseCategoricalAccuracy(Metric):
    """The share of rows whose highest score is at their class number."""

    def _values(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        labels = cast(objectives.class_numbers(y_true, y_pred), dtypes.int64)
        return equal(*aligned(labels, argmax(y_pred, -1)))


class CategoricalAccuracy(Metric):
    """The share of rows whose highest score is where their one-hot label is."""

    def _values(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        labels, scores = aligned(y_true, y_pred)
        return equal(argmax(labels, -1), argmax(scores, -1))


class SparseTopKCategoricalAccuracy(Metric):
    """The share of rows in which fewer than `k` scores exceed that of their class number."""

    def __init__(self, k: int = 5, name: str | None = None) -> None:
        super().__init__(name)
        self._k = k

    def _values(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        labels = objectives.class_numbers(y_true, y_pred)
        is_label = one_hot(labels, sizes_of(y_pred)[-1], True, False)
        own = reduce_sum(where_v2(is_label, y_pred, 0), -1, keepdims=True)
        return reduce_sum(cast(~(y_pred <= own), dtypes.int32), -1) < self._k


class TopKCategoricalAccuracy(SparseTopKCategoricalAccuracy):
    """The share of rows in which fewer than `k` scores exceed that at their one-hot label."""

    def _values(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        return super()._values(argmax(y_true, -1), y_pred)


class _AtThreshold(Metric):
    """The true positives' share among themselves and one kind of mistake."""

    _mistakes: ClassVar[str]

    def __init__(self, thresholds: float | None = None, *, name: str | None = None) -> None:
        super().__init__(name)
        self._cuts = [0.5 if thresholds is None else float(thresholds)]

    def _sums(self, y_true: Tensor, y_pred: Tensor, weights: Tensor | None) -> Sequence[Tensor]:
        found = confusion(y_true, y_pred, weights, self._cuts, mask_of(y_pred))
        return found.true_positives[0], (found.true_positives + getattr(found, self._mistakes))[0]


class Precision(_AtThreshold):
    """The share of probabilities above the threshold whose labels are true."""

    _mistakes = "false_positives"


class Recall(_AtThreshold):
    """The share of true labels whose probabilities are above the threshold."""

    _mistakes = "false_negatives"


class AUC(Metric):
    """The area under the ROC curve."""

    def __init__(
        self,
        num_thresholds: int = 200,
        *,
        name: str | None = None,
        thresholds: Sequence[float] | None = None,
        from_logits: bool = False,
    ) -> None:
        super().__init__(name)
        self._cuts, self._from_logits = evenly_spaced(num_thresholds, thresholds), from_logits

    def _sums(self, y_true: Tensor, y_pred: Tensor, weights: Tensor | None) -> Sequence[Tensor]:
        scores = sigmoid(y_pred) if self._from_logits and not _is_sigmoid(y_pred) else y_pred
        return confusion(y_true, scores, weights, self._cuts, mask_of(y_pred))

    def _result(self, sums: Sequence[np.ndarray]) -> float:
        hits, alarms, misses, rejections = sums
        heights, positions = _ratio(hits, hits + misses), _ratio(alarms, alarms + rejections)
        return float(np.trapezoid(heights[::-1], positions[::-1]))


def _is_sigmoid(y_pred: Tensor) -> bool:
    return objectives.Logits.behind("sigmoid", y_pred) is not None


def _ratio(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    return np.where(whole == 0, 0, part / np.where(whole == 0, 1, whole))


_BY_NAME: dict[str, Callable[..., Metric]] = {
    snake_case(kind.__name__): kind
    for kind in (
        AUC,
        BinaryAccuracy,
        CategoricalAccuracy,
        Precision,
        Recall,
        RootMeanSquaredError,
        SparseCategoricalAccuracy,
        SparseTopKCategoricalAccuracy,
        TopKCategoricalAccuracy,
    )
}


class _Accuracy(Metric):
    """Whichever accuracy the shapes call for."""

    def _values(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        if y_pred._type.rank == 1 or y_pred.shape[-1] == 1:
            return BinaryAccuracy()._values(y_true, y_pred)
        if y_true._type.rank == y_pred._type.rank and y_true.shape[-1] != 1:
            return CategoricalAccuracy()._values(y_true, y_pred)
        return SparseCategoricalAccuracy()._values(y_true, y_pred)


class _SignAccuracy(Metric):
    """For scores whose sign is their answer. A label of 0 or -1 is the negative class."""

    def _values(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        labels, scores = aligned(y_true, y_pred)
        return equal(cast(labels, scores.dtype) > 0.5, scores > 0)


def for_output(given: Any, loss: objectives.Loss | None, y_pred: Tensor, total: Tensor) -> Metric:
    """The metric that `compile` was given, for an output whose `loss` is part of the `total`."""
    metric = resolved(given)
    is_binary = isinstance(loss, objectives.BinaryCrossentropy)
    is_single = y_pred.shape[1:] in ((), (1,))
    is_signed = getattr(loss, "from_logits", False) if is_binary else _are_logits(y_pred, total)
    is_signed |= is_single and isinstance(loss, objectives.Hinge)
    if type(metric) is _Accuracy and (is_binary or (is_signed and is_single)):
        metric = BinaryAccuracy(metric.name)
    # Even odds are 0.5 as a probability and 0 as a logit.
    if is_signed and type(metric) is BinaryAccuracy and metric._threshold in (0, 0.5):
        is_activated = any(objectives.Logits.behind(x, y_pred) is not None for x in _ACTIVATIONS)
        return (BinaryAccuracy if is_activated else _SignAccuracy)(metric.name)
    return metric


def _are_logits(y_pred: Tensor, loss: Tensor) -> bool:
    """Whether a loss of the user's own gives them to a sigmoid, or to its cross-entropy."""
    same = {y_pred}
    for op in needed([loss.op], [y_pred]):
        if same.isdisjoint(op.inputs):
            continue
        if op._primitive is elementwise.sigmoid or "/logistic_loss" in op.name:
            return True
        if isinstance(op._primitive, Identity | Reshape | Squeeze | Slice):
            same.update(op.outputs)
    return False


def resolved(metric: Any) -> Metric:
    if isinstance(metric, Metric):
        return metric
    if isinstance(metric, type):
        raise BadTypeError(f"Give compile an instance, {metric.__name__}(), and not the class.")
    if callable(metric):
        return MeanMetricWrapper(metric)
    key = snake_case(metric) if isinstance(metric, str) else None
    if key in ("accuracy", "acc"):
        return _Accuracy(metric)
    if key in _BY_NAME:
        return _BY_NAME[key](name=metric)
    if key in objectives.BY_NAME:
        return MeanMetricWrapper(objectives.BY_NAME[key](), metric)
    known = ", ".join(sorted(["accuracy", *_BY_NAME, *objectives.BY_NAME]))
    raise BadValueError(f"No metric is named {metric!r:.80}. There are {known}.")
