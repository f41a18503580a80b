"""Dropout and random numbers. A seed makes them repeat, but each runtime draws its own."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

import dataflow as df
from dataflow.dtypes import DType
from dataflow.onnx.known import value_of
from dataflow.onnx.node import Node
from dataflow.onnx.registry import converts
from dataflow.ops.precision import as_type, widened
from dataflow.primitives.elementwise import select
from dataflow.primitives.movement import Reshape, sizes_of
from dataflow.shapes import Size
from dataflow.tensor import Tensor


def _seed(seed: float | None) -> int | None:
    return None if seed is None else int(np.float32(seed).view(np.uint32))


@converts("Dropout", settings=[1, 2])
def dropout(
    x: Tensor,
    share: Tensor | None = None,
    trains: Tensor | None = None,
    *,
    ratio: float = 0.5,
    seed: int | None = None,
    node: Node,
) -> list[Tensor]:
    mask_type = df.bool if node.opset >= 10 else x.dtype
    mode = False if trains is None else value_of(trains)
    if not (node.training or mode is None or mode):
        return [x, df.ones_like(x, mask_type)] if node.wants(1) else [x]
    rate = df.constant(ratio) if share is None else as_type(Reshape(())(share), df.float32)
    if trains is not None and mode is None and not node.training:
        rate = select(Reshape(())(trains), rate, 0)
    kept, values = df.random_uniform(sizes_of(x), seed=seed) >= rate, widened(x)
    result = select(kept, values / as_type(1 - rate, values.dtype), 0)
    return [as_type(result, x.dtype), as_type(kept, mask_type)]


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


@converts("RandomUniformLike", settings=[0])
def uniform_like(
    x: Tensor, *, low: float, high: float, dtype: DType | None = None, seed: float | None = None
) -> Tensor:
    return uniform(shape=sizes_of(x), dtype=dtype or x.dtype, low=low, high=high, seed=seed)


@converts("RandomNormalLike", settings=[0])
def normal_like(
    x: Tensor, *, mean: float, scale: float, dtype: DType | None = None, seed: float | None = None
) -> Tensor:
    return normal(shape=sizes_of(x), dtype=dtype or x.dtype, mean=mean, scale=scale, seed=seed)


@converts("Bernoulli")
def bernoulli(chance: Tensor, *, dtype: DType | None = None, seed: float | None = None) -> Tensor:
    wide = widened(chance)
    return as_type(uniform_like(wide, low=0, high=1, seed=seed) < wide, dtype or chance.dtype)


@converts("Multinomial")
def multinomial(
    logits: Tensor, *, sample_size: int, dtype: DType, seed: float | None = None
) -> Tensor:
    return df.random.categorical(logits, sample_size, dtype, _seed(seed))
