"""DistilBERT and ResNet-50, with random weights, and their training step through each way in.

Each way imports its own library, builds the PyTorch module if it has one, and gives a function that
takes one step of Adam. That function's first call does all the rest: it opens the Session, and it
builds the graph, loads the ONNX file or traces the PyTorch step.
"""

from __future__ import annotations

import importlib
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

import dataflow as df

Step = Callable[[], float]
CLASSES, RATE = 10, 1e-4


@dataclass(frozen=True)
class Problem:
    model: str
    batch: int
    size: int  # of a sequence, or of an image's side
    devices: int
    folder: str  # where the ONNX file is

    @property
    def file(self) -> Path:
        return Path(self.folder, f"{self.model}-{self.batch}-{self.size}.onnx")

    @property
    def options(self) -> dict[str, Any]:
        strategy = df.distribute.MirroredStrategy() if self.devices > 1 else None
        return {"devices": self.devices, "strategy": strategy}

    def data(self) -> tuple[np.ndarray, np.ndarray]:
        """Images have their channels first."""
        rng = np.random.default_rng(0)
        labels = rng.integers(CLASSES, size=self.batch)
        if self.model == "distilbert":
            return rng.integers(1, 30522, size=(self.batch, self.size)), labels
        return rng.standard_normal((self.batch, 3, self.size, self.size), np.float32), labels


def _module(problem: Problem) -> Any:
    import transformers

    if problem.model == "distilbert":
        config = transformers.DistilBertConfig(num_labels=CLASSES)
        return transformers.DistilBertForSequenceClassification(config)
    return transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=CLASSES))


def in_pytorch(problem: Problem, is_ours: bool = True) -> Step:
    import torch

    module, (inputs, labels) = _module(problem).train(), map(torch.from_numpy, problem.data())
    # Fusing spares eager PyTorch the most memory.
    optimizer = torch.optim.Adam(module.parameters(), RATE, fused=not is_ours or None)

    def step(inputs: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        loss = torch.nn.functional.cross_entropy(module(inputs).logits, labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    decorated = cache(lambda: df.torch.function(step, **problem.options) if is_ours else step)
    return lambda: decorated()(inputs, labels).item()


def export(problem: Problem) -> None:
    import torch

    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            _module(problem).eval(),
            (torch.from_numpy(problem.data()[0]),),
            problem.file,
            input_names=["inputs"],
            output_names=["logits"],
            dynamic_axes={"inputs": {0: "batch"}},
            # Folding would merge each batch normalisation into its convolution.
            do_constant_folding=False,
            dynamo=False,
        )


def _trained(problem: Problem, inputs: np.ndarray, logits_of: Callable[[Any], Any]) -> Step:
    @cache
    def start() -> Callable[[], Any]:
        session = df.Session(**problem.options)
        x = df.placeholder(df.as_dtype(inputs.dtype), [None, *inputs.shape[1:]])
        y = df.placeholder(df.int64, [None])
        losses = df.nn.sparse_softmax_cross_entropy_with_logits(labels=y, logits=logits_of(x))
        update = df.train.AdamOptimizer(RATE).minimize(loss := df.reduce_mean(losses))
        fetches = [loss, update, df.get_collection(df.GraphKeys.UPDATE_OPS)]
        return partial(session.run, fetches, {x: inputs, y: problem.data()[1]})

    return lambda: float(start()()[0])


def from_onnx(problem: Problem) -> Step:
    importlib.import_module("onnx")

    def logits_of(x: df.Tensor) -> df.Tensor:
        return df.onnx.load(problem.file, inputs={"inputs": x}, training=True).outputs["logits"]

    return _trained(problem, problem.data()[0], logits_of)


def _distilbert(tokens: df.Tensor) -> df.Tensor:
    layers, length = df.layers, tokens.shape[1]
    drawn = df.initializers.truncated_normal(stddev=0.02)
    dense = partial(layers.Dense, kernel_initializer=drawn)

    def dropped(x: df.Tensor) -> df.Tensor:
        return layers.Dropout(0.1)(x, training=True)

    x = layers.Embedding(30522, 768, drawn)(tokens) + df.Variable(drawn([512, 768]))[:length]
    x = dropped(layers.LayerNormalization()(x))
    for _ in range(6):
        attention = layers.MultiHeadAttention(12, 64, dropout=0.1, kernel_initializer=drawn)
        x = layers.LayerNormalization()(x + attention(x, x, training=True))
        x = layers.LayerNormalization()(x + dropped(dense(768)(dense(3072, "gelu")(x))))
    return dense(CLASSES)(dropped(dense(768, "relu")(x[:, 0])))


def _resnet50(images: df.Tensor) -> df.Tensor:
    layers = df.layers

    def unit(x: df.Tensor, width: int, side: int = 1, stride: int = 1) -> df.Tensor:
        options = {"use_bias": False, "kernel_initializer": "he_normal"}
        x = layers.Conv2D(width, side, stride, "same", **options)(x)
        return layers.BatchNormalization()(x, training=True)

    x = layers.MaxPooling2D(3, 2, "same")(df.nn.relu(unit(images, 64, 7, 2)))
    for width, blocks in (64, 3), (128, 4), (256, 6), (512, 3):
        for block in range(blocks):
            stride = 2 if block == 0 and width > 64 else 1
            inner = df.nn.relu(unit(df.nn.relu(unit(x, width)), width, 3, stride))
            x = df.nn.relu(unit(inner, 4 * width) + (x if block else unit(x, 4 * width, 1, stride)))
    return layers.Dense(CLASSES)(df.reduce_mean(x, [1, 2]))


def as_graph(problem: Problem) -> Step:
    inputs = problem.data()[0]
    if problem.model == "distilbert":
        return _trained(problem, inputs, _distilbert)
    return _trained(problem, np.ascontiguousarray(inputs.transpose(0, 2, 3, 1)), _resnet50)


WAYS = {
    "pytorch": in_pytorch,
    "onnx": from_onnx,
    "graph": as_graph,
    "eager": partial(in_pytorch, is_ours=False),
}
