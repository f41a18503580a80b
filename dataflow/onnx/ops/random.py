"""Dropout and random numbers. A seed makes them repeat, but each runtime draws its own."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

import dataflow as df
from dataflow.core.shapes import Size
from dataflow.core.tensor import Tensor
from dataflow.dtypes import DType
from dataflow.layers.base import by_phase
from dataflow.onnx.known import value_of
from dataflow.onnx.node import Node
from dataflow.onnx.registry import converts
from dataflow.onnx.types import UnsupportedError
from dataflow.ops.precision import as_type, widened
from dataflow.primitives.elementwise import select
from dataflow.primitives.movement import Reshape, sizes_of


def _seed(seed: float | None) -> int | None:
    return None if seed is None else int(np.float32(seed).view(np.uint32))


@converts("Dropout", settings=[1, 2], whole_batch=[0, 1])
def dropout(
    x: Tensor,
    share: Tensor | None = None,
    trains: Tensor | None = None,
    *,
    ratio: float = 0.5,
    seed: int | None = None,
    node: Node,
) -> list[Tensor]:
    def whole() -> list[Tensor]:
        return [x, df.ones_like(x, mask_type)] if node.wants(1) else [x]

    def thinned() -> list[Tensor]:
        rate = df.constant(ratio) if share is None else as_type(Reshape(())(share), df.float32)
        kept, values = df.random_uniform(sizes_of(x), seed=seed) >= rate, widened(x)
        result = as_type(select(kept, values / as_type(1 - rate, values.dtype), 0), x.dtype)
        return [result, as_type(kept, mask_type)] if node.wants(1) else [result]

    mask_type, phase = df.bool if node.opset >= 10 else x.dtype, node.training
    if phase is False and trains is not None:
        told = value_of(trains)
        phase = Reshape(())(trains) if told is None else bool(told)
        if phase is not False and seed is not None:
            raise UnsupportedError("a seed for its own training mode, whose mask we cannot repeat")
    return by_phase(phase, thinned, whole)


@converts("RandomUniform")
def uniform(
    *, shape: Sequence[Size], dtype: DType, low: float, high: float, seed: float | None = None
) -> Tensor:
    return df.random_uniform(shape, low, high, dtype, _seed(seed))


@converts("RandomNormal")
def normal(
    *, shape: Sequence[Size], dtype: DType, mean: float, scale: float, seed: float | None = None
) -> Tensor:
    return df.random_normal(shape, mean, scale, dtype, _seed(seed))


@converts("RandomUniformLike", settings=[0], whole_batch=[0])
def uniform_like(
    x: Tensor, *, low: float, high: float, dtype: DType | None = None, seed: float | None = None
) -> Tensor:
    return uniform(shape=sizes_of(x), dtype=dtype or x.dtype, low=low, high=high, seed=seed)


@converts("RandomNormalLike", settings=[0], whole_batch=[0])
def normal_like(
    x: Tensor, *, mean: float, scale: float, dtype: DType | None = None, seed: float | None = None
) -> Tensor:
    return normal(shape=sizes_of(x), dtype=dtype or x.dtype, mean=mean, scale=scale, seed=seed)


@converts("Multinomial", whole_batch=[0])
def multinomial(
    logits: Tensor, *, sample_size: int, dtype: DType, seed: float | None = None
) -> Tensor:
    return df.random.categorical(logits, sample_size, dtype, _seed(seed))
