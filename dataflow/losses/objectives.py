"""Keras's loss classes, for `Model.compile`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from dataflow import dtypes, nn
from dataflow.core.module import snake_case
from dataflow.core.tensor import Tensor
from dataflow.errors import BadTypeError, BadValueError
from dataflow.layers.masks import mask_of
from dataflow.losses.custom import paired
from dataflow.losses.padding import over_unmasked
from dataflow.losses.scoring import CheckProbabilities, aligned, smoothed, weights_for
from dataflow.nn.logits import Logits
from dataflow.ops.arrays import size, squeeze
from dataflow.ops.control import checked
from dataflow.ops.creation import convert_to_tensor
from dataflow.ops.math import cast, clip_by_value, log, log1p, maximum, square, where_v2
from dataflow.ops.reductions import reduce_mean, reduce_sum
from dataflow.primitives.movement import sizes_of

# Keras keeps probabilities this far from 0 and 1 before it takes their logarithms.
_EPSILON = 1e-7
_MEAN = "sum_over_batch_size"


class Loss:
    """The base of the losses. A subclass defines `call`, which gives a loss for each row.

    Calling a loss weighs those and reduces them: by "sum", by "sum_over_batch_size" (their mean),
    by "mean_with_sample_weight" (their sum over that of the weights), or not at all by None.
    """

    def __init__(self, *, reduction: str | None = _MEAN, name: str | None = None) -> None:
        known = (_MEAN, "mean", "mean_with_sample_weight", "sum", "none", None)
        if reduction not in known:
            raise BadValueError(f"`reduction` is one of {known}, not {reduction!r}.")
        self.reduction, self.name = reduction, name or snake_case(type(self).__name__)

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        """The loss of each row."""
        raise TypeError("A subclass of Loss defines call(y_true, y_pred).")

    def __call__(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Tensor:
        """The weighted and reduced loss. A step that `y_pred`'s mask leaves out does not count."""
        predictions = convert_to_tensor(y_pred)
        graph = predictions.graph
        with graph.as_default(), graph.name_scope(self.name):
            values = values_of(self.call, convert_to_tensor(y_true), predictions)
            count = size(values)
            if sample_weight is not None and values.shape == ():
                raise BadValueError(f"To be weighted, {self.name} must give each row's loss.")
            mask = None if values.shape == () else mask_of(predictions)
            if sample_weight is not None or mask is not None:
                weights = weights_for(values, sample_weight, mask)
                values *= weights
                if self.reduction == "mean_with_sample_weight":
                    count = reduce_sum(weights)
                elif mask is not None:
                    count = reduce_sum(weights_for(values, None, mask))
            if self.reduction in ("none", None):
                return values
            if self.reduction == "sum":
                return reduce_sum(values)
            return reduce_sum(values) / where_v2(count > 0, cast(count, values.dtype), 1)

    def _count(self, y_pred: Tensor) -> Tensor | None:
        """How many steps its mean is over, where a mask makes that other than the rows."""
        mask = mask_of(y_pred)
        if mask is None or self.reduction not in (_MEAN, "mean"):
            return None
        return reduce_sum(cast(mask, dtypes.float32))


def values_of(function: Callable[[Tensor, Tensor], Any], y_true: Tensor, y_pred: Tensor) -> Tensor:
    """What a function gives for each row or, if it reduces them itself, for the batch."""
    if type(getattr(function, "__self__", None)) in BY_NAME.values():
        return function(y_true, y_pred)
    return over_unmasked(lambda: convert_to_tensor(paired(function, y_true, y_pred)), y_pred)


def _paired(y_true: Tensor, y_pred: Tensor) -> tuple[Tensor, Tensor]:
    return aligned(cast(y_true, y_pred.dtype), y_pred)


def errors(y_true: Tensor, y_pred: Tensor) -> Tensor:
    wanted, found = _paired(y_true, y_pred)
    return found - wanted


def class_numbers(y_true: Tensor, y_pred: Tensor) -> Tensor:
    """Labels with one axis fewer than the scores. They may come as floats, or as a column."""
    if y_true.shape and y_pred.shape and y_true._type.rank == y_pred._type.rank:
        if y_true._type.shape[-1] not in (1, None):
            raise BadValueError(
                f"The labels are {y_true._type}, but a sparse loss or metric takes class numbers. "
                "For one-hot labels use the categorical one."
            )
        y_true = squeeze(y_true, -1)
    return y_true if y_true.dtype.is_integer else cast(y_true, dtypes.int64)


def _row_mean(values: Tensor) -> Tensor:
    return values if values.shape.rank in (0, 1) else reduce_mean(values, -1)


class MeanSquaredError(Loss):
    """The mean square of a row's errors."""

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        return _row_mean(square(errors(y_true, y_pred)))


class MeanAbsoluteError(Loss):
    """The mean size of a row's errors."""

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        return _row_mean(abs(errors(y_true, y_pred)))


class Huber(Loss):
    """Half the square of an error up to `delta`, and linear beyond it."""

    def __init__(
        self, delta: float = 1.0, *, reduction: str | None = _MEAN, name: str | None = "huber_loss"
    ) -> None:
        super().__init__(reduction=reduction, name=name)
        self.delta = delta

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        sizes, delta = abs(errors(y_true, y_pred)), self.delta
        return _row_mean(where_v2(sizes <= delta, square(sizes) / 2, delta * (sizes - delta / 2)))


class Hinge(Loss):
    """How far each score falls short of a margin of 1 on its label's side. A label 0 means -1."""

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        labels, scores = _paired(y_true, y_pred)
        return _row_mean(maximum(0, 1 - where_v2(labels > 0, scores, -scores)))


class _Crossentropy(Loss):
    def __init__(
        self,
        from_logits: bool = False,
        label_smoothing: float = 0.0,
        *,
        reduction: str | None = _MEAN,
        name: str | None = None,
    ) -> None:
        super().__init__(reduction=reduction, name=name)
        self.from_logits, self.label_smoothing = from_logits, label_smoothing

    def _logits(self, y_pred: Tensor, activation: str) -> Tensor:
        if self.from_logits:
            known = Logits.behind(activation, y_pred)
            return y_pred if known is None else known
        if (known := y_pred.graph._attached(Logits).get((activation, y_pred))) is not None:
            return known
        advice = f"End the model with a {activation}, or give the loss from_logits=True."
        kept = clip_by_value(checked(y_pred, CheckProbabilities(advice)), _EPSILON, 1 - _EPSILON)
        return log(kept) if activation == "softmax" else log(kept) - log1p(-kept)


class BinaryCrossentropy(_Crossentropy):
    """The cross-entropy of probabilities, or logits, against labels in [0, 1]."""

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        labels, logits = _paired(y_true, self._logits(y_pred, "sigmoid"))
        labels = smoothed(labels, self.label_smoothing, 2)
        return _row_mean(nn.sigmoid_cross_entropy_with_logits(labels=labels, logits=logits))


class CategoricalCrossentropy(_Crossentropy):
    """The cross-entropy of probabilities, or logits, against one-hot labels."""

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        if y_true.shape and y_pred.shape and y_true._type.rank == y_pred._type.rank - 1:
            raise BadValueError(
                f"The labels are {y_true._type}, but they must be one-hot, like {y_pred._type}. "
                "For class numbers use sparse_categorical_crossentropy."
            )
        labels, logits = _paired(y_true, self._logits(y_pred, "softmax"))
        labels = smoothed(labels, self.label_smoothing, sizes_of(logits)[-1])
        return nn.softmax_cross_entropy_with_logits_v2(labels, logits)


class SparseCategoricalCrossentropy(_Crossentropy):
    """The cross-entropy of probabilities, or logits, against class numbers."""

    def __init__(
        self, from_logits: bool = False, *, reduction: str | None = _MEAN, name: str | None = None
    ) -> None:
        super().__init__(from_logits, reduction=reduction, name=name)

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        return nn.sparse_softmax_cross_entropy_with_logits(
            labels=class_numbers(y_true, y_pred), logits=self._logits(y_pred, "softmax")
        )


class _Function(Loss):
    def __init__(self, function: Callable[[Tensor, Tensor], Any]) -> None:
        super().__init__(name="loss")
        self._function = function

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        return self._function(y_true, y_pred)


BY_NAME: dict[str, type[Loss]] = {
    snake_case(kind.__name__): kind
    for kind in (
        BinaryCrossentropy,
        CategoricalCrossentropy,
        Hinge,
        Huber,
        MeanAbsoluteError,
        MeanSquaredError,
        SparseCategoricalCrossentropy,
    )
} | {"mae": MeanAbsoluteError, "mse": MeanSquaredError}


def resolved(loss: Any) -> Loss | None:
    """The loss that `compile` was given."""
    if loss is None or isinstance(loss, Loss):
        return loss
    if isinstance(loss, type):
        raise BadTypeError(f"Give compile an instance, {loss.__name__}(), and not the class.")
    if callable(loss):
        return _Function(loss)
    if not isinstance(loss, str) or snake_case(loss) not in BY_NAME:
        raise BadValueError(f"No loss is named {loss!r:.80}. There are {', '.join(BY_NAME)}.")
    return BY_NAME[snake_case(loss)]()
