"""Softmax, and the activations whose decompositions would hide them from our rewrites."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from dataflow.core.tensor import Tensor
from dataflow.nn import activations
from dataflow.nn.attention import safe_softmax
from dataflow.ops.reductions import reduce_sum
from dataflow.primitives import elementwise as each
from dataflow.primitives.elementwise import select
from dataflow.primitives.shaping import ExpandDims, Squeeze
from dataflow.torch.ops.nn.gradients import applied, pulled_back
from dataflow.torch.registry import Call, converts


def _along(function: Callable[[Tensor, int], Tensor], x: Tensor, dim: int) -> Tensor:
    """A scalar is taken for a vector."""
    return function(x, dim) if x._type.rank else Squeeze((0,))(function(ExpandDims(0)(x), 0))


def _total(x: Tensor, dim: int) -> Tensor:
    return reduce_sum(x, dim, keepdims=True) if x._type.rank else x


@converts("_softmax")
def softmax(call: Call, x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    return _along(activations.softmax, call.operand(x), dim)


@converts("_safe_softmax")
def softmax_or_zeros(call: Call, x: Tensor, dim: int, dtype: Any) -> Tensor:
    return _along(safe_softmax, call.operand(x), dim)


@converts("_log_softmax")
def log_softmax(call: Call, x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    return _along(activations.log_softmax, call.operand(x), dim)


@converts("_softmax_backward_data")
def softmax_backward(call: Call, grad: Tensor, result: Tensor, dim: int, dtype: Any) -> Tensor:
    g, y = call.operands(grad, result)
    return y * (g - _total(g * y, dim))


@converts("_log_softmax_backward_data")
def log_softmax_backward(call: Call, grad: Tensor, result: Tensor, dim: int, dtype: Any) -> Tensor:
    g, y = call.operands(grad, result)
    return g - each.exp(y) * _total(g, dim)


@converts("threshold_backward")
def threshold_backward(call: Call, grad: Tensor, x: Tensor, threshold: Any) -> Tensor:
    return select(each.less_equal(x, call.operand(threshold, x.dtype)), 0, grad)


@converts("gelu")
def gelu(call: Call, x: Tensor, *, approximate: str = "none") -> Tensor:
    return applied(activations.gelu, x, approximate == "tanh")


@converts("gelu_backward")
def gelu_backward(call: Call, grad: Tensor, x: Tensor, *, approximate: str = "none") -> Any:
    return pulled_back(activations.gelu, x, approximate == "tanh", grads=[grad])[0]


@converts("silu")
def silu(call: Call, x: Tensor) -> Tensor:
    return applied(activations.swish, x)


@converts("silu_backward")
def silu_backward(call: Call, grad: Tensor, x: Tensor) -> Any:
    return pulled_back(activations.swish, x, grads=[grad])[0]
