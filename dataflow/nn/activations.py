"""Activations, softmax and the small steps of a dense layer."""

from __future__ import annotations

import math
from typing import Any

from dataflow.core import shapes
from dataflow.core.tensor import Tensor
from dataflow.ops.arrays import concat
from dataflow.ops.composite import composite
from dataflow.ops.control import stop_gradient
from dataflow.ops.creation import convert_to_tensor, convert_together
from dataflow.ops.linalg import matmul
from dataflow.ops.math import exp, expm1, log, log1p
from dataflow.ops.precision import as_type, widened
from dataflow.ops.reductions import reduce_max, reduce_sum
from dataflow.primitives import elementwise as each
from dataflow.primitives.elementwise import select

# The fixed point of mean 0 and variance 1 (Klambauer et al., 2017).
_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805


@composite("Softplus")
def softplus(features: Any, name: str | None = None) -> Tensor:
    """`log(1 + exp(x))`, without overflow."""
    x = convert_to_tensor(features)
    # Both halves branch alike at zero, which gives the true derivatives there.
    positive = x >= 0
    return select(positive, x, 0) + log1p(exp(select(positive, -x, x)))


@composite("LogSigmoid")
def log_sigmoid(x: Any, name: str | None = None) -> Tensor:
    """`log(sigmoid(x))`, without underflow."""
    return -softplus(-convert_to_tensor(x))


@composite("Softsign")
def softsign(features: Any, name: str | None = None) -> Tensor:
    """`x / (1 + abs(x))`."""
    given = convert_to_tensor(features)
    x = widened(given)
    return as_type(x / (1 + abs(x)), given.dtype)


@composite("Relu")
def relu(features: Any, name: str | None = None) -> Tensor:
    """`max(x, 0)`."""
    return each.relu(convert_to_tensor(features))


@composite("Relu6")
def relu6(features: Any, name: str | None = None) -> Tensor:
    """`min(max(x, 0), 6)`."""
    x = convert_to_tensor(features)
    return select(x >= 6, 6, each.relu(x))


@composite("CRelu")
def crelu(features: Any, name: str | None = None, axis: int = -1) -> Tensor:
    """`relu(x)` and `relu(-x)`, joined along `axis`."""
    x = convert_to_tensor(features)
    return each.relu(concat([x, -x], axis))


@composite("Elu")
def elu(features: Any, name: str | None = None) -> Tensor:
    """`x`, or `exp(x) - 1` below zero."""
    return exponential_linear(convert_to_tensor(features), 1)


def exponential_linear(x: Tensor, alpha: float) -> Tensor:
    # The side that is not taken must not overflow, or its gradient would be NaN.
    below = expm1(select(x >= 0, 0, x))
    return select(x >= 0, x, below if alpha == 1 else alpha * below)


@composite("Selu")
def selu(features: Any, name: str | None = None) -> Tensor:
    """`elu`, scaled so that a layer keeps a mean of 0 and a variance of 1."""
    return _SELU_SCALE * exponential_linear(convert_to_tensor(features), _SELU_ALPHA)


@composite("LeakyRelu")
def leaky_relu(features: Any, alpha: Any = 0.2, name: str | None = None) -> Tensor:
    """`x`, or `alpha * x` below zero."""
    x = convert_to_tensor(features)
    return select(x > 0, x, x * alpha)


@composite("Gelu")
def gelu(features: Any, approximate: bool = False, name: str | None = None) -> Tensor:
    """`x` times the normal distribution function of `x`, which `approximate` takes from tanh."""
    given = convert_to_tensor(features)
    x = widened(given)
    if approximate:
        # tanh is flat past the bounds, and the cube's overflow would make its zero slope NaN.
        near = each.maximum(each.minimum(x, x._like(10)), x._like(-10))
        twice = 1 + each.tanh(math.sqrt(2 / math.pi) * near * (1 + 0.044715 * near * near))
    else:
        twice = 1 + each.erf(x * math.sqrt(0.5))
    return as_type(0.5 * x * twice, given.dtype)


@composite("swish")
def swish(features: Any, beta: Any = 1.0, *, name: str | None = None) -> Tensor:
    """`x * sigmoid(beta * x)`."""
    given = convert_to_tensor(features)
    x = widened(given)
    scaled = x if isinstance(beta, float) and beta == 1 else x * as_type(beta, x.dtype)
    return as_type(x * each.sigmoid(scaled), given.dtype)


@composite("BiasAdd")
def bias_add(
    value: Any, bias: Any, data_format: str | None = None, name: str | None = None
) -> Tensor:
    """Add a vector along the channels: the last axis, or the second if the format is "NC..."."""
    value, bias = convert_together(value, bias)
    trailing = value._type.rank - 2 if data_format and data_format.startswith("NC") else 0
    shapes.merge(bias._type.shape, (value._type.shape[-1 - trailing] if value.shape else None,))
    return value + (bias[(slice(None), *[None] * trailing)] if trailing else bias)


@composite("xw_plus_b")
def xw_plus_b(x: Any, weights: Any, biases: Any, name: str | None = None) -> Tensor:
    """`x @ weights + biases`."""
    return bias_add(matmul(x, weights), biases)


def _shifted(logits: Tensor, axis: int | None) -> tuple[Tensor, int]:
    x, along = widened(logits), -1 if axis is None else axis
    return x - stop_gradient(reduce_max(x, along, keepdims=True)), along


@composite("Softmax", dim="axis")
def softmax(logits: Any, axis: int | None = None, name: str | None = None) -> Tensor:
    """`exp(x)`, scaled to add up to 1 along `axis`, which is the last unless given."""
    x = convert_to_tensor(logits)
    shifted, along = _shifted(x, axis)
    weights = exp(shifted)
    return as_type(weights / reduce_sum(weights, along, keepdims=True), x.dtype)


@composite("LogSoftmax", dim="axis")
def log_softmax(logits: Any, axis: int | None = None, name: str | None = None) -> Tensor:
    """`log(softmax(x))`, without underflow."""
    x = convert_to_tensor(logits)
    shifted, along = _shifted(x, axis)
    return as_type(shifted - log(reduce_sum(exp(shifted), along, keepdims=True)), x.dtype)


@composite("L2Loss")
def l2_loss(t: Any, name: str | None = None) -> Tensor:
    """Half the sum of the squares."""
    x = convert_to_tensor(t)
    wide = widened(x)
    return as_type(reduce_sum(wide * wide) / 2, x.dtype)
