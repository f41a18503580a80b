"""Activations, softmax and the cross-entropies."""

from __future__ import annotations

from typing import Any

from dataflow import shapes
from dataflow.errors import BadValueError
from dataflow.ops.arrays import one_hot
from dataflow.ops.composite import composite
from dataflow.ops.control import checked, stop_gradient
from dataflow.ops.creation import convert_to_tensor, convert_together
from dataflow.ops.math import exp, expm1, log, log1p
from dataflow.ops.reductions import reduce_max, reduce_sum
from dataflow.ops.sizes import as_size
from dataflow.primitives import elementwise as each
from dataflow.primitives.boundary import CheckRange
from dataflow.primitives.elementwise import select
from dataflow.primitives.movement import SizeOf
from dataflow.primitives.shaping import SameShape
from dataflow.tensor import Tensor


@composite("Softplus")
def softplus(features: Any, name: str | None = None) -> Tensor:
    x = convert_to_tensor(features)
    # Both halves branch alike at zero, which gives the true derivatives there.
    positive = x >= 0
    return select(positive, x, 0) + log1p(exp(select(positive, -x, x)))


@composite("Relu")
def relu(features: Any, name: str | None = None) -> Tensor:
    return each.relu(convert_to_tensor(features))


@composite("Relu6")
def relu6(features: Any, name: str | None = None) -> Tensor:
    x = convert_to_tensor(features)
    return select(x >= 6, 6, each.relu(x))


@composite("Elu")
def elu(features: Any, name: str | None = None) -> Tensor:
    x = convert_to_tensor(features)
    return select(x >= 0, x, expm1(select(x >= 0, 0, x)))


@composite("LeakyRelu")
def leaky_relu(features: Any, alpha: Any = 0.2, name: str | None = None) -> Tensor:
    x = convert_to_tensor(features)
    return select(x > 0, x, x * alpha)


@composite("BiasAdd")
def bias_add(
    value: Any, bias: Any, data_format: str | None = None, name: str | None = None
) -> Tensor:
    """Add a vector along the channels: the last axis, or the second if the format is "NC..."."""
    value, bias = convert_together(value, bias)
    trailing = value._type.rank - 2 if data_format and data_format.startswith("NC") else 0
    shapes.merge(bias._type.shape, (value._type.shape[-1 - trailing] if value.shape else None,))
    return value + (bias[(slice(None), *[None] * trailing)] if trailing else bias)


def _shifted(logits: Any, axis: int | None) -> tuple[Tensor, int]:
    x, along = convert_to_tensor(logits), -1 if axis is None else axis
    return x - stop_gradient(reduce_max(x, along, keepdims=True)), along


@composite("Softmax")
def softmax(logits: Any, axis: int | None = None, name: str | None = None) -> Tensor:
    shifted, along = _shifted(logits, axis)
    weights = exp(shifted)
    return weights / reduce_sum(weights, along, keepdims=True)


@composite("LogSoftmax")
def log_softmax(logits: Any, axis: int | None = None, name: str | None = None) -> Tensor:
    shifted, along = _shifted(logits, axis)
    return shifted - log(reduce_sum(exp(shifted), along, keepdims=True))


@composite("softmax_cross_entropy_with_logits")
def softmax_cross_entropy_with_logits_v2(
    labels: Any, logits: Any, axis: int | None = None, name: str | None = None
) -> Tensor:
    """The cross-entropy of each row against a distribution, with gradients for both."""
    scores = log_softmax(logits, axis)
    wanted = convert_to_tensor(labels)
    wanted = SameShape()(each.Cast(scores.dtype)(wanted), scores)
    # A class that is masked with -inf and has no weight adds nothing, rather than NaN.
    masked = each.equal(wanted, wanted._like(0)) & each.equal(scores, scores._like(-float("inf")))
    return -reduce_sum(wanted * select(masked, 0, scores), -1 if axis is None else axis)


@composite("softmax_cross_entropy_with_logits")
def softmax_cross_entropy_with_logits(
    *, labels: Any, logits: Any, axis: int | None = None, name: str | None = None
) -> Tensor:
    """The cross-entropy of each row against a distribution, which gets no gradient."""
    return softmax_cross_entropy_with_logits_v2(stop_gradient(labels), logits, axis)


@composite("SparseSoftmaxCrossEntropyWithLogits")
def sparse_softmax_cross_entropy_with_logits(
    *, labels: Any, logits: Any, name: str | None = None
) -> Tensor:
    """The cross-entropy of each row against a class number. One out of range is an error."""
    scores, labels = log_softmax(logits), convert_to_tensor(labels)
    if scores.shape and labels.shape and labels._type.rank != scores._type.rank - 1:
        raise BadValueError(
            "The labels are class numbers, with one axis fewer than the logits. For one-hot "
            "labels use softmax_cross_entropy_with_logits."
        )
    classes = as_size(SizeOf((-1,))(scores))
    is_label = one_hot(checked(labels, CheckRange("Label", classes)), classes, True, False)
    return -reduce_sum(select(SameShape()(is_label, scores), scores, 0), -1)


@composite("logistic_loss")
def sigmoid_cross_entropy_with_logits(
    *, labels: Any, logits: Any, name: str | None = None
) -> Tensor:
    """The cross-entropy of each logit against a probability."""
    logits, labels = convert_together(logits, labels)
    positive = logits >= 0
    linear = select(positive, logits, 0) - logits * SameShape()(labels, logits)
    return linear + log1p(exp(select(positive, -logits, logits)))


@composite("L2Loss")
def l2_loss(t: Any, name: str | None = None) -> Tensor:
    """Half the sum of the squares."""
    x = convert_to_tensor(t)
    return reduce_sum(x * x) / 2
