"""The cross-entropies, from logits."""

from __future__ import annotations

from typing import Any

from dataflow.core.tensor import Tensor
from dataflow.errors import BadValueError
from dataflow.nn.activations import log_softmax, softplus
from dataflow.ops.arrays import one_hot
from dataflow.ops.composite import composite
from dataflow.ops.control import checked, stop_gradient
from dataflow.ops.creation import convert_to_tensor, convert_together
from dataflow.ops.math import exp, log1p
from dataflow.ops.precision import as_type, widened
from dataflow.ops.reductions import reduce_sum
from dataflow.ops.sizes import as_size
from dataflow.primitives import elementwise as each
from dataflow.primitives.boundary import CheckRange
from dataflow.primitives.elementwise import select
from dataflow.primitives.movement import SizeOf, sizes_of
from dataflow.primitives.shaping import SameShape, provided_equal


@composite("softmax_cross_entropy_with_logits", dim="axis")
def softmax_cross_entropy_with_logits_v2(
    labels: Any, logits: Any, axis: int | None = None, name: str | None = None
) -> Tensor:
    """The cross-entropy of each row against a distribution, with gradients for both."""
    logits = convert_to_tensor(logits)
    scores = log_softmax(widened(logits), axis)
    wanted = as_type(labels, scores.dtype)
    wanted = SameShape()(wanted, _as_many(scores, wanted))
    # A class that is masked with -inf and has no weight adds nothing, rather than NaN.
    masked = each.equal(wanted, wanted._like(0)) & each.equal(scores, scores._like(-float("inf")))
    total = reduce_sum(wanted * select(masked, 0, scores), -1 if axis is None else axis)
    return as_type(-total, logits.dtype)


@composite("softmax_cross_entropy_with_logits", dim="axis")
def softmax_cross_entropy_with_logits(
    labels: Any, logits: Any, *, axis: int | None = None, name: str | None = None
) -> Tensor:
    """The cross-entropy of each row against a distribution, which gets no gradient."""
    return softmax_cross_entropy_with_logits_v2(stop_gradient(labels), logits, axis)


@composite("SparseSoftmaxCrossEntropyWithLogits")
def sparse_softmax_cross_entropy_with_logits(
    labels: Any, logits: Any, name: str | None = None
) -> Tensor:
    """The cross-entropy of each row against a class number. One out of range is an error."""
    logits, labels = convert_to_tensor(logits), convert_to_tensor(labels)
    if logits.shape and labels.shape and labels._type.rank != logits._type.rank - 1:
        raise BadValueError(
            "The labels are class numbers, with one axis fewer than the logits. For one-hot "
            "labels use softmax_cross_entropy_with_logits."
        )
    scores = log_softmax(widened(_as_many(logits, labels)))
    classes = as_size(SizeOf((-1,))(scores))
    is_label = one_hot(checked(labels, CheckRange("Label", classes)), classes, True, False)
    return as_type(-reduce_sum(select(SameShape()(is_label, scores), scores, 0), -1), logits.dtype)


@composite("logistic_loss")
def sigmoid_cross_entropy_with_logits(labels: Any, logits: Any, name: str | None = None) -> Tensor:
    """The cross-entropy of each logit against a probability."""
    given = convert_together(logits, labels)
    logits, labels = map(widened, given)
    positive = logits >= 0
    linear = select(positive, logits, 0) - logits * SameShape()(labels, logits)
    return as_type(linear + log1p(exp(select(positive, -logits, logits))), given[0].dtype)


@composite("logistic_loss", targets="labels")
def weighted_cross_entropy_with_logits(
    labels: Any, logits: Any, pos_weight: Any, name: str | None = None
) -> Tensor:
    """`sigmoid_cross_entropy_with_logits`, with the positive term weighed by `pos_weight`."""
    given = convert_together(logits, labels)
    logits, labels = map(widened, given)
    labels = SameShape()(labels, logits)
    weights = 1 + labels * (as_type(pos_weight, labels.dtype) - 1)
    return as_type((1 - labels) * logits + weights * softplus(-logits), given[0].dtype)


def _as_many(logits: Tensor, labels: Tensor) -> Tensor:
    """The logits, after a check that names the commonest mistake in a feed."""
    if not (logits._type.shape and labels._type.shape):
        return logits
    message = "There are {} rows of logits, but {} of labels."
    return provided_equal(logits, sizes_of(logits)[0], sizes_of(labels)[0], message)
