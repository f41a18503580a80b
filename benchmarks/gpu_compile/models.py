"""The training steps whose plans are compiled. They are never run, so no weight is ever made."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

import dataflow as df
from dataflow.lowering.request import Request

Feeds = dict[df.Tensor, np.ndarray]


def _fed(feeds: Feeds, dtype: str, *shape: int) -> df.Tensor:
    placeholder = df.placeholder(dtype, shape)
    feeds[placeholder] = np.zeros(shape, dtype)
    return placeholder


def _weights(*shape: int) -> df.Variable:
    return df.Variable(df.random_normal(shape, stddev=0.02))


def _loss(feeds: Feeds, logits: df.Tensor) -> df.Tensor:
    labels = _fed(feeds, "int64", *logits.shape.as_list()[:-1])
    return df.reduce_mean(
        df.nn.sparse_softmax_cross_entropy_with_logits(labels=labels, logits=logits)
    )


def _attend(query: df.Tensor, key: df.Tensor, value: df.Tensor, depth: int) -> df.Tensor:
    batch, length, width = query.shape.as_list()
    heads = (df.reshape(x, [batch, length, -1, depth]) for x in (query, key, value))
    return df.reshape(df.nn.dot_product_attention(*heads, is_causal=True), [batch, length, width])


def gpt2(feeds: Feeds) -> df.Tensor:
    """GPT-2 small, on 8 x 1,024 tokens."""
    dense, norm, words = df.layers.Dense, df.layers.LayerNormalization, _weights(50257, 768)
    x = df.gather(words, _fed(feeds, "int64", 8, 1024)) + _weights(1024, 768)
    for _ in range(12):
        x += dense(768)(_attend(*df.split(dense(3 * 768)(norm()(x)), 3, -1), depth=64))
        x += dense(768)(df.nn.gelu(dense(4 * 768)(norm()(x)), approximate=True))
    return _loss(feeds, df.matmul(df.reshape(norm()(x), [-1, 768]), words, transpose_b=True))


def llama(feeds: Feeds) -> df.Tensor:
    """One block of Llama 3 8B, on 2 x 2,048 tokens."""

    def dense(x: df.Tensor, width: int) -> df.Tensor:
        return df.layers.Dense(width, use_bias=False)(x)

    def norm(x: df.Tensor) -> df.Tensor:
        return df.nn.rms_normalization(x, _weights(4096))

    def rotated(x: df.Tensor) -> df.Tensor:
        first, second = df.split(df.reshape(x, [2, 2048, -1, 128]), 2, -1)
        turned = df.concat([first * cos - second * sin, second * cos + first * sin], -1)
        return df.reshape(turned, x.shape.as_list())

    cos, sin = (_fed(feeds, "float32", 2048, 1, 64) for _ in range(2))
    y = norm(x := _fed(feeds, "float32", 2, 2048, 4096))
    attended = _attend(rotated(dense(y, 4096)), rotated(dense(y, 1024)), dense(y, 1024), depth=128)
    y = norm(x := x + dense(attended, 4096))
    return df.reduce_mean(df.square(x + dense(df.nn.silu(dense(y, 14336)) * dense(y, 14336), 4096)))


def resnet50(feeds: Feeds) -> df.Tensor:
    """On 64 images of 224 x 224."""

    def conv(x: df.Tensor, channels: int, taps: int, stride: int = 1) -> df.Tensor:
        y = df.nn.conv2d(x, _weights(taps, taps, x.shape.as_list()[3], channels), stride, "SAME")
        return df.layers.BatchNormalization()(y, training=True)

    x = df.nn.relu(conv(_fed(feeds, "float32", 64, 224, 224, 3), 64, 7, 2))
    x = df.nn.max_pool(x, 3, 2, "SAME")
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            stride = 2 if width > 64 and not block else 1
            y = df.nn.relu(conv(df.nn.relu(conv(x, width, 1)), width, 3, stride))
            x = df.nn.relu(conv(y, 4 * width, 1) + (x if block else conv(x, 4 * width, 1, stride)))
    return _loss(feeds, df.layers.Dense(1000)(df.reduce_mean(x, (1, 2))))


MODELS: dict[str, Callable[[Feeds], df.Tensor]] = {x.__name__: x for x in (gpt2, resnet50, llama)}


def training_step(name: str) -> Request:
    """One Adam step."""
    feeds: Feeds = {}
    with df.Graph().as_default() as graph:
        loss = MODELS[name](feeds)
        updates = df.get_collection(df.GraphKeys.UPDATE_OPS)
        return Request(graph, [loss, df.train.AdamOptimizer().minimize(loss), updates], feeds)
