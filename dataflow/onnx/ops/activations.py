"""Activations and softmax. Those that are missing here are built from ONNX's own definitions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal

import dataflow as df
from dataflow.core.shapes import normal_axis
from dataflow.core.tensor import Tensor
from dataflow.nn.activations import exponential_linear
from dataflow.onnx.node import Node
from dataflow.onnx.ops.shapes import flatten
from dataflow.onnx.registry import converts
from dataflow.ops.precision import as_type, widened
from dataflow.primitives import elementwise as each
from dataflow.primitives.elementwise import select
from dataflow.primitives.movement import ReshapeLike, sizes_of

converts("Relu")(lambda x: each.relu(x))
converts("Sigmoid")(lambda x: each.sigmoid(x))
converts("Softplus")(lambda x: df.nn.softplus(x))
converts("Softsign")(lambda x: df.nn.softsign(x))
converts("PRelu")(lambda x, slope: df.nn.leaky_relu(x, slope))


@converts("Mish")
def mish(x: Tensor) -> Tensor:
    return x * each.tanh(df.nn.softplus(x))


@converts("LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float) -> Tensor:
    return df.nn.leaky_relu(x, alpha)


@converts("ThresholdedRelu")
def thresholded_relu(x: Tensor, *, alpha: float) -> Tensor:
    return select(x > alpha, x, 0)


@converts("Shrink")
def shrink(x: Tensor, *, bias: float, lambd: float) -> Tensor:
    values = x if x.dtype.is_floating else as_type(x, df.float64)
    moved = select(values < -lambd, values + bias, select(values > lambd, values - bias, 0))
    return as_type(moved, x.dtype)


@converts("Elu")
def elu(x: Tensor, *, alpha: float) -> Tensor:
    return exponential_linear(x, alpha)


@converts("Selu")
def selu(x: Tensor, *, alpha: float, gamma: float) -> Tensor:
    return gamma * exponential_linear(x, alpha)


@converts("HardSigmoid")
def hard_sigmoid(x: Tensor, *, alpha: float, beta: float) -> Tensor:
    return df.clip_by_value(x * alpha + beta, 0, 1)


@converts("Gelu")
def gelu(x: Tensor, *, approximate: Literal["none", "tanh"]) -> Tensor:
    return df.nn.gelu(x, approximate == "tanh")


def _log_softmax(x: Tensor, axis: int) -> Tensor:
    """ONNX wants a logarithm near zero to keep its digits, so the sum leaves out its leading 1."""
    values = widened(x)
    shifted = values - df.stop_gradient(df.reduce_max(values, axis, keepdims=True))
    ones = as_type(df.equal(shifted, 0), values.dtype)
    rest = df.reduce_sum(each.exp(shifted) - ones, axis, keepdims=True)
    ties = df.reduce_sum(ones, axis, keepdims=True) - 1
    return as_type(shifted - each.log1p(rest + ties), x.dtype)


def _hardmax(x: Tensor, axis: int) -> Tensor:
    along = normal_axis(axis, x._type.rank)
    return df.one_hot(df.argmax(x, along), sizes_of(x)[along], axis=along, dtype=x.dtype)


def _along_an_axis(apply: Callable[[Tensor, int], Tensor]) -> Callable[..., Tensor]:
    def convert(x: Tensor, *, axis: int, node: Node) -> Tensor:
        if node.opset >= 13 or axis == -1 or axis == x._type.rank - 1:
            return apply(x, axis)
        # Until opset 13, every axis from `axis` on is part of the row.
        return ReshapeLike()(apply(flatten(x, axis=axis), 1), x)

    return convert


converts("Softmax")(_along_an_axis(df.nn.softmax))
converts("LogSoftmax")(_along_an_axis(_log_softmax))
converts("Hardmax")(_along_an_axis(_hardmax))
