"""TensorFlow 1's losses, which weigh, reduce and collect themselves."""

from __future__ import annotations

from typing import Any

from dataflow.core.default_graph import get_collection
from dataflow.core.graph import GraphKeys
from dataflow.core.tensor import Tensor
from dataflow.errors import BadValueError
from dataflow.losses.scoring import smoothed
from dataflow.nn.cross_entropy import (
    sigmoid_cross_entropy_with_logits,
    softmax_cross_entropy_with_logits,
    sparse_softmax_cross_entropy_with_logits,
)
from dataflow.ops.composite import composite
from dataflow.ops.creation import convert_to_tensor
from dataflow.ops.math import add_n, divide_no_nan, log, minimum, squared_difference
from dataflow.ops.precision import as_floats, as_type, widened
from dataflow.ops.reductions import count_nonzero, reduce_sum
from dataflow.primitives import elementwise as each
from dataflow.primitives.elementwise import Cast
from dataflow.primitives.movement import SizeOf
from dataflow.primitives.shaping import BroadcastLike, SameShape, Squeeze


class Reduction:
    """What becomes of the weighted losses: NONE, their SUM, or that sum over the weights' (MEAN),
    over their number (SUM_OVER_BATCH_SIZE) or over the number that count (SUM_BY_NONZERO_WEIGHTS).
    """

    NONE = "none"
    SUM = "weighted_sum"
    MEAN = "weighted_mean"
    SUM_OVER_BATCH_SIZE = "weighted_sum_over_batch_size"
    SUM_BY_NONZERO_WEIGHTS = SUM_OVER_NONZERO_WEIGHTS = "weighted_sum_by_nonzero_weights"


_REDUCTIONS = sorted({value for key, value in vars(Reduction).items() if key.isupper()})
_USUAL = Reduction.SUM_BY_NONZERO_WEIGHTS
_LOSSES = GraphKeys.LOSSES


@composite("weighted_loss")
def compute_weighted_loss(
    losses: Any,
    weights: Any = 1.0,
    scope: str | None = None,
    loss_collection: str | None = _LOSSES,
    reduction: str = _USUAL,
) -> Tensor:
    """Weigh and reduce any losses. Where nothing counts, a mean is zero."""
    if reduction not in _REDUCTIONS:
        raise BadValueError(f"`reduction` is one of {_REDUCTIONS}, not {reduction!r}.")
    given = convert_to_tensor(losses)
    values = widened(given)
    is_plain = isinstance(weights, int | float) and weights == 1
    factors = _weights(weights, values)
    loss = values if is_plain else values * factors
    if reduction != Reduction.NONE:
        loss = reduce_sum(loss)
    if reduction not in (Reduction.NONE, Reduction.SUM):
        if is_plain or reduction == Reduction.SUM_OVER_BATCH_SIZE:
            count = SizeOf()(values)
        else:
            count = reduce_sum(factors) if reduction == Reduction.MEAN else count_nonzero(factors)
        loss = divide_no_nan(loss, as_type(count, loss.dtype))
    loss = Cast(given.dtype)(loss)
    add_loss(loss, loss_collection)
    return loss


def _weights(weights: Any, losses: Tensor) -> Tensor:
    tensor = as_type(weights, losses.dtype)
    shape, wanted = tensor._type.shape, losses._type.shape
    if shape and wanted is not None and len(shape) != len(wanted):
        raise BadValueError(
            f"The weights are {tensor._type} and the losses {losses._type}. Weights are one "
            "number, or have the losses' rank."
        )
    return BroadcastLike()(tensor, losses)


def _paired(labels: Any, predictions: Any) -> tuple[Tensor, Tensor]:
    """Both as floats of one type and shape, so that a column never broadcasts against a row."""
    predicted = as_floats(convert_to_tensor(predictions))
    return SameShape()(as_type(labels, predicted.dtype), predicted), predicted


@composite("absolute_difference")
def absolute_difference(
    labels: Any,
    predictions: Any,
    weights: Any = 1.0,
    scope: str | None = None,
    loss_collection: str | None = _LOSSES,
    reduction: str = _USUAL,
) -> Tensor:
    """`abs(predictions - labels)`."""
    wanted, predicted = _paired(labels, predictions)
    return compute_weighted_loss(abs(predicted - wanted), weights, None, loss_collection, reduction)


@composite("mean_squared_error")
def mean_squared_error(
    labels: Any,
    predictions: Any,
    weights: Any = 1.0,
    scope: str | None = None,
    loss_collection: str | None = _LOSSES,
    reduction: str = _USUAL,
) -> Tensor:
    """`(predictions - labels) ** 2`."""
    losses = squared_difference(*_paired(labels, predictions))
    return compute_weighted_loss(losses, weights, None, loss_collection, reduction)


@composite("huber_loss")
def huber_loss(
    labels: Any,
    predictions: Any,
    weights: Any = 1.0,
    delta: Any = 1.0,
    scope: str | None = None,
    loss_collection: str | None = _LOSSES,
    reduction: str = _USUAL,
) -> Tensor:
    """Half the squared error up to `delta`, and linear beyond."""
    wanted, predicted = _paired(labels, predictions)
    error = abs(predicted - wanted)
    near = minimum(error, delta)
    losses = 0.5 * near * near + (error - near) * delta
    return compute_weighted_loss(losses, weights, None, loss_collection, reduction)


@composite("log_loss")
def log_loss(
    labels: Any,
    predictions: Any,
    weights: Any = 1.0,
    epsilon: float = 1e-7,
    scope: str | None = None,
    loss_collection: str | None = _LOSSES,
    reduction: str = _USUAL,
) -> Tensor:
    """The cross-entropy of probabilities, with `epsilon` added under each logarithm."""
    wanted, predicted = _paired(labels, predictions)
    losses = -wanted * log(predicted + epsilon) - (1 - wanted) * log(1 - predicted + epsilon)
    return compute_weighted_loss(losses, weights, None, loss_collection, reduction)


@composite("hinge_loss")
def hinge_loss(
    labels: Any,
    logits: Any,
    weights: Any = 1.0,
    scope: str | None = None,
    loss_collection: str | None = _LOSSES,
    reduction: str = _USUAL,
) -> Tensor:
    """How far each logit falls short of a margin of 1. The labels are 0 and 1."""
    wanted, scores = _paired(labels, logits)
    losses = each.relu(1 - (2 * wanted - 1) * scores)
    return compute_weighted_loss(losses, weights, None, loss_collection, reduction)


@composite("cosine_distance_loss", dim="axis")
def cosine_distance(
    labels: Any,
    predictions: Any,
    axis: int | None = None,
    weights: Any = 1.0,
    scope: str | None = None,
    loss_collection: str | None = _LOSSES,
    reduction: str = _USUAL,
) -> Tensor:
    """One minus the dot product along `axis`, of vectors that are already of unit length."""
    if axis is None:
        raise BadValueError("It needs an `axis`.")
    wanted, predicted = _paired(labels, predictions)
    losses = 1 - reduce_sum(wanted * predicted, axis, keepdims=True)
    return compute_weighted_loss(losses, weights, None, loss_collection, reduction)


@composite("sigmoid_cross_entropy_loss")
def sigmoid_cross_entropy(
    multi_class_labels: Any,
    logits: Any,
    weights: Any = 1.0,
    label_smoothing: Any = 0,
    scope: str | None = None,
    loss_collection: str | None = _LOSSES,
    reduction: str = _USUAL,
) -> Tensor:
    """The cross-entropy of each logit. Smoothing moves the labels towards a half."""
    wanted, scores = _paired(multi_class_labels, logits)
    losses = sigmoid_cross_entropy_with_logits(smoothed(wanted, label_smoothing, 2), scores)
    return compute_weighted_loss(losses, weights, None, loss_collection, reduction)


@composite("softmax_cross_entropy_loss")
def softmax_cross_entropy(
    onehot_labels: Any,
    logits: Any,
    weights: Any = 1.0,
    label_smoothing: Any = 0,
    scope: str | None = None,
    loss_collection: str | None = _LOSSES,
    reduction: str = _USUAL,
) -> Tensor:
    """The cross-entropy of each row. Smoothing moves the labels towards a uniform distribution."""
    wanted, scores = _paired(onehot_labels, logits)
    wanted = smoothed(wanted, label_smoothing, SizeOf((-1,))(scores))
    losses = softmax_cross_entropy_with_logits(labels=wanted, logits=scores)
    return compute_weighted_loss(losses, weights, None, loss_collection, reduction)


@composite("sparse_softmax_cross_entropy_loss")
def sparse_softmax_cross_entropy(
    labels: Any,
    logits: Any,
    weights: Any = 1.0,
    scope: str | None = None,
    loss_collection: str | None = _LOSSES,
    reduction: str = _USUAL,
) -> Tensor:
    """The cross-entropy of each row against a class number. Labels and weights may be a column."""
    scores = widened(convert_to_tensor(logits))

    def per_row(x: Tensor) -> Tensor:
        shape, wide = x._type.shape, scores._type.shape
        return Squeeze((-1,))(x) if shape and wide and len(shape) == len(wide) else x

    losses = sparse_softmax_cross_entropy_with_logits(per_row(convert_to_tensor(labels)), scores)
    if not isinstance(weights, int | float):
        weights = per_row(as_type(weights, scores.dtype))
    return compute_weighted_loss(losses, weights, None, loss_collection, reduction)


def add_loss(loss: Tensor, loss_collection: str | None = _LOSSES) -> None:
    """Count a loss of your own in `get_total_loss`."""
    if loss_collection:
        loss.graph.add_to_collection(loss_collection, loss)


def get_losses(scope: str | None = None, loss_collection: str = _LOSSES) -> list[Tensor]:
    """The losses collected so far; with `scope`, those whose names begin with it."""
    return get_collection(loss_collection, scope)


def get_regularization_losses(scope: str | None = None) -> list[Tensor]:
    """The losses that variables' regularisers have made."""
    return get_collection(GraphKeys.REGULARIZATION_LOSSES, scope)


def get_regularization_loss(
    scope: str | None = None, name: str = "total_regularization_loss"
) -> Tensor:
    """The sum of `get_regularization_losses`, or zero."""
    return add_n(get_regularization_losses(scope) or [0.0], name)


def get_total_loss(
    add_regularization_losses: bool = True, name: str = "total_loss", scope: str | None = None
) -> Tensor:
    """The sum of the collected losses and, unless told otherwise, of the regularisers'."""
    penalties = get_regularization_losses(scope) if add_regularization_losses else []
    return add_n(get_losses(scope) + penalties, name)
