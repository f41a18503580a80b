"""Activations by name, and as layers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from dataflow import nn
from dataflow.core.tensor import Tensor
from dataflow.errors import BadValueError
from dataflow.layers.base import Layer
from dataflow.nn.logits import Logits
from dataflow.ops.math import exp, minimum, where_v2
from dataflow.ops.precision import as_type, widened

Function = Callable[[Tensor], Tensor]

_IN_NN = (
    *("elu", "gelu", "leaky_relu", "log_softmax", "relu", "relu6", "selu", "sigmoid", "silu"),
    *("softmax", "softplus", "softsign", "swish", "tanh"),
)
_OTHERS: dict[str, Function] = {
    "exponential": exp,
    "hard_sigmoid": lambda x: nn.relu6(x + 3) / 6,
    "hard_silu": lambda x: x * (nn.relu6(x + 3) / 6),
    "linear": lambda x: x,
    "mish": lambda x: as_type(widened(x) * nn.tanh(nn.softplus(widened(x))), x.dtype),
}


def resolved(activation: Any) -> Function:
    """The function that a layer was given, or whose name it was."""
    if activation is None or isinstance(activation, str):
        name = activation or "linear"
        activation = getattr(nn, name) if name in _IN_NN else _OTHERS.get(name, name)
    if not callable(activation):
        known = ", ".join(sorted([*_IN_NN, *_OTHERS]))
        raise BadValueError(f"No activation is named {activation!r:.80}. There are {known}.")
    if activation is nn.softmax or activation is nn.sigmoid:
        kind = "softmax" if activation is nn.softmax else "sigmoid"
        return lambda x: _noted(kind, activation(x), x)
    return activation


def _noted(kind: str, probabilities: Tensor, logits: Tensor) -> Tensor:
    logits.graph._attached(Logits)[kind, probabilities] = logits
    return probabilities


class Activation(Layer):
    """Applies a function, or the one of this name: "relu", "gelu", "tanh", "softmax" and so on."""

    supports_masking, _casts = True, False

    def __init__(self, activation: Any, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.activation = resolved(activation)

    def call(self, inputs: Tensor) -> Tensor:
        return self.activation(inputs)


class ReLU(Layer):
    """Its input up to `max_value`; but from `threshold` down, `negative_slope` times the gap."""

    supports_masking, _casts = True, False

    def __init__(
        self,
        max_value: float | None = None,
        negative_slope: float = 0.0,
        threshold: float = 0.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.max_value, self.negative_slope, self.threshold = max_value, negative_slope, threshold

    def call(self, inputs: Tensor) -> Tensor:
        if self.negative_slope or self.threshold:
            below = self.negative_slope * (inputs - self.threshold)
            result = where_v2(inputs > self.threshold, inputs, below)
        else:
            result = nn.relu(inputs)
        return result if self.max_value is None else minimum(result, self.max_value)


class LeakyReLU(ReLU):
    """Its input, times `negative_slope` where that is negative."""

    def __init__(self, negative_slope: float = 0.3, **kwargs: Any) -> None:
        super().__init__(negative_slope=negative_slope, **kwargs)


class Softmax(Layer):
    """Probabilities along an axis."""

    supports_masking, _casts = True, False

    def __init__(self, axis: int = -1, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.axis = axis

    def call(self, inputs: Tensor) -> Tensor:
        result = nn.softmax(inputs, self.axis)
        return _noted("softmax", result, inputs) if self.axis == -1 else result
