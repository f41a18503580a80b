"""The models and data. Each model is written once, over layers that every system has its own of."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

CLASSES = 10
ADAM_EPSILON = 1e-8
NORM_EPSILON, NORM_MOMENTUM = 1e-5, 0.9

Arrays = dict[str, np.ndarray]
_Shapes = dict[str, tuple[int, ...]]


class Layers(Protocol):
    """A layer's arrays are `name.kernel`, `name.bias`, `name.scale` and so on.

    Images are [batch, height, width, channels], filters [height, width, in, out], and padding SAME.
    """

    def dense(self, x: Any, name: str) -> Any: ...
    def conv(self, x: Any, name: str, stride: int = 1) -> Any: ...
    def batch_norm(self, x: Any, name: str) -> Any: ...
    def layer_norm(self, x: Any, name: str) -> Any: ...
    def embed(self, tokens: Any, name: str) -> Any: ...
    def attend(self, q: Any, k: Any, v: Any, heads: int) -> Any: ...
    def relu(self, x: Any) -> Any: ...
    def gelu(self, x: Any) -> Any: ...
    def max_pool(self, x: Any) -> Any: ...
    def flatten(self, x: Any) -> Any: ...
    def mean(self, x: Any, axes: tuple[int, ...]) -> Any: ...


@dataclass(frozen=True)
class Workload:
    batch: int
    learning_rate: float = field(default=1e-3, kw_only=True)

    def logits(self, layers: Layers, x: Any) -> Any:
        raise NotImplementedError

    def _shapes(self) -> _Shapes:
        raise NotImplementedError

    def _inputs(self, rng: np.random.Generator, labels: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def arrays(self) -> Arrays:
        """The first value of each parameter, and of each running statistic."""
        rng, arrays = np.random.default_rng(0), {}
        for name, shape in self._shapes().items():
            if len(shape) > 1:
                arrays[name] = np.float32(rng.normal(size=shape) / math.sqrt(math.prod(shape[:-1])))
            else:
                arrays[name] = np.full(shape, name.endswith((".scale", ".variance")), np.float32)
        return arrays

    def batches(self) -> list[tuple[np.ndarray, np.ndarray]]:
        rng = np.random.default_rng(1)
        labels = rng.integers(CLASSES, size=(16, self.batch))
        return [(self._inputs(rng, each), each) for each in labels]


def is_trained(name: str) -> bool:
    return not name.endswith((".mean", ".variance"))


def _images(rng: np.random.Generator, labels: np.ndarray, *shape: int) -> np.ndarray:
    """Standardised noise over a faint pattern for each class.

    The data must be learnable. With nothing to learn most ReLUs die, which would flatter any system
    that skips zeros. Half the results of `wide` are zero here, or fewer, as on Fashion-MNIST.
    """
    patterns = np.random.default_rng(2).standard_normal((CLASSES, *shape), np.float32)
    return rng.standard_normal((len(labels), *shape), np.float32) + patterns[labels] / 8


def _linear(name: str, *shape: int) -> _Shapes:
    return {f"{name}.kernel": shape, f"{name}.bias": shape[-1:]}


def _vectors(name: str, size: int, *parts: str) -> _Shapes:
    return {f"{name}.{part}": (size,) for part in parts}


@dataclass(frozen=True)
class Plain(Workload):
    """Convolutions (3×3, ReLU, 2×2 max-pool) on 28×28×1 images, then dense layers."""

    channels: tuple[int, ...]
    widths: tuple[int, ...]

    def logits(self, layers: Layers, x: Any) -> Any:
        for number in range(len(self.channels)):
            x = layers.max_pool(layers.relu(layers.conv(x, f"conv{number}")))
        x = layers.flatten(x)
        for number in range(len(self.widths)):
            x = layers.relu(layers.dense(x, f"dense{number}"))
        return layers.dense(x, f"dense{len(self.widths)}")

    def _shapes(self) -> _Shapes:
        depths, shapes = (1, *self.channels), {}
        for number, pair in enumerate(itertools.pairwise(depths)):
            shapes |= _linear(f"conv{number}", 3, 3, *pair)
        sizes = ((28 >> len(self.channels)) ** 2 * depths[-1], *self.widths, CLASSES)
        for number, pair in enumerate(itertools.pairwise(sizes)):
            shapes |= _linear(f"dense{number}", *pair)
        return shapes

    def _inputs(self, rng: np.random.Generator, labels: np.ndarray) -> np.ndarray:
        return _images(rng, labels, 28, 28, 1)


@dataclass(frozen=True)
class Transformer(Workload):
    """An encoder, normalised after each residual, that classifies a sequence."""

    tokens: int
    width: int
    heads: int
    hidden: int
    vocabulary: int = 256
    depth: int = 2

    def logits(self, layers: Layers, x: Any) -> Any:
        x = layers.embed(x, "embedding")
        for n in range(self.depth):
            q, k, v = (layers.dense(x, f"{part}{n}") for part in "qkv")
            mixed = layers.dense(layers.attend(q, k, v, self.heads), f"mix{n}")
            x = layers.layer_norm(x + mixed, f"first{n}")
            fed = layers.dense(layers.gelu(layers.dense(x, f"up{n}")), f"down{n}")
            x = layers.layer_norm(x + fed, f"second{n}")
        return layers.dense(layers.mean(x, (1,)), "head")

    def _shapes(self) -> _Shapes:
        width = self.width
        shapes = {
            "embedding.table": (self.vocabulary, width),
            "embedding.positions": (self.tokens, width),
        }
        for n in range(self.depth):
            for part in ("q", "k", "v", "mix"):
                shapes |= _linear(f"{part}{n}", width, width)
            shapes |= _linear(f"up{n}", width, self.hidden)
            shapes |= _linear(f"down{n}", self.hidden, width)
            for part in ("first", "second"):
                shapes |= _vectors(f"{part}{n}", width, "scale", "offset")
        return shapes | _linear("head", width, CLASSES)

    def _inputs(self, rng: np.random.Generator, labels: np.ndarray) -> np.ndarray:
        return rng.integers(self.vocabulary, size=(self.batch, self.tokens))


@dataclass(frozen=True)
class ResNet(Workload):
    """A stem, then a block of two 3×3 convolutions for each stage. Later ones halve the image."""

    side: int
    channels: tuple[int, ...]

    def logits(self, layers: Layers, x: Any) -> Any:
        def normalised(x: Any, name: str, stride: int = 1) -> Any:
            return layers.batch_norm(layers.conv(x, name, stride), name)

        x = layers.relu(normalised(x, "stem"))
        for n in range(len(self.channels)):
            inner = layers.relu(normalised(x, f"first{n}", 2 if n else 1))
            shortcut = normalised(x, f"shortcut{n}", 2) if n else x
            x = layers.relu(normalised(inner, f"second{n}") + shortcut)
        return layers.dense(layers.mean(x, (1, 2)), "head")

    def _shapes(self) -> _Shapes:
        filters = {"stem": (3, 3, 3, self.channels[0])}
        for n, (before, depth) in enumerate(itertools.pairwise(self.channels[:1] + self.channels)):
            filters |= {f"first{n}": (3, 3, before, depth), f"second{n}": (3, 3, depth, depth)}
            if n:
                filters[f"shortcut{n}"] = (1, 1, before, depth)
        shapes: _Shapes = {}
        for name, shape in filters.items():
            shapes[f"{name}.kernel"] = shape
            shapes |= _vectors(name, shape[-1], "scale", "offset", "mean", "variance")
        return shapes | _linear("head", self.channels[-1], CLASSES)

    def _inputs(self, rng: np.random.Generator, labels: np.ndarray) -> np.ndarray:
        return _images(rng, labels, self.side, self.side, 3)


# JAX splits a batch only evenly, so an odd twin's batch is twice an odd number.
WORKLOADS: dict[str, Workload] = {
    "mlp": Plain(100, (), (200, 100, 60, 30)),
    "wide": Plain(512, (), (1024, 1024)),
    "cnn": Plain(128, (32, 64), (128,)),
    "transformer": Transformer(32, tokens=64, width=128, heads=4, hidden=512),
    "resnet": ResNet(64, 32, (16, 32, 64)),
    "mlp-odd": Plain(94, (), (203, 97, 61, 29)),
    "wide-odd": Plain(502, (), (1001, 1037)),
    "cnn-odd": Plain(118, (27, 53), (111,)),
    "transformer-odd": Transformer(30, tokens=61, width=135, heads=5, hidden=499),
    "resnet-odd": ResNet(58, 31, (19, 29, 61)),
}
