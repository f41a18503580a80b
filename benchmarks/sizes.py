"""What a size costs that a plan was not made for.

    python -m benchmarks.sizes [new] [rotation] [cache] [--ways WAY ...] [--devices N] [--seed S]

new       DistilBERT's training step, through each way in. Two sizes come first, and make the plans.
          Then each new length or batch size is run three times, and the quicker repeat is taken
          from the first.
rotation  A small transformer's step among 1,000 lengths, against each of some lengths alone.
cache     SmolLM2-135M from ONNX, whose fed key-value cache grows by a token in each step, against
          the same step again.
"""

from __future__ import annotations

import argparse
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import dataflow as df
from benchmarks import compilation
from examples import smollm2

Step = Callable[[np.ndarray, np.ndarray], object]
WORDS, WIDTH, CLASSES, RATE = 30522, 768, 10, 1e-4
clock = time.perf_counter


class Encoder(df.Model):
    def __init__(self, depth: int, **options: Any) -> None:
        super().__init__(**options)
        layers = df.layers
        self.words, self.positions = layers.Embedding(WORDS, WIDTH), layers.Embedding(512, WIDTH)
        self.blocks = [
            (
                layers.MultiHeadAttention(12, 64, dropout=0.1),
                layers.LayerNormalization(),
                df.Sequential(
                    [layers.Dense(3072, "gelu"), layers.Dense(WIDTH), layers.Dropout(0.1)]
                ),
                layers.LayerNormalization(),
            )
            for _ in range(depth)
        ]
        self.head = df.Sequential([layers.Dense(WIDTH, "relu"), layers.Dense(CLASSES)])

    def call(self, tokens: df.Tensor, training: bool = False) -> df.Tensor:
        x = self.words(tokens) + self.positions(df.range(df.shape(tokens)[1]))
        for attention, first_norm, dense, second_norm in self.blocks:
            x = first_norm(x + attention(x, x, training=training))
            x = second_norm(x + dense(x, training=training))
        return self.head(x[:, 0])


def _update(logits: df.Tensor, labels: df.Tensor, optimizer: Any) -> list[Any]:
    loss = df.reduce_mean(
        df.nn.sparse_softmax_cross_entropy_with_logits(labels=labels, logits=logits)
    )
    return [loss, optimizer.minimize(loss)]


def _in_session(logits_of: Callable[[df.Tensor], df.Tensor], options: dict[str, Any]) -> Step:
    x, y = df.placeholder(df.int64, [None, None]), df.placeholder(df.int64, [None])
    fetches, session = _update(logits_of(x), y, df.train.AdamOptimizer(RATE)), df.Session(**options)
    return lambda tokens, labels: session.run(fetches, {x: tokens, y: labels})


def as_graph(depth: int, options: dict[str, Any]) -> Step:
    return _in_session(partial(Encoder(depth), training=True), options)


def as_function(depth: int, options: dict[str, Any]) -> Step:
    model, optimizer = Encoder(depth), df.train.AdamOptimizer(RATE)
    return df.function(lambda x, y: _update(model(x, training=True), y, optimizer)[0], **options)


def as_model(depth: int, options: dict[str, Any]) -> Step:
    model = Encoder(depth, **options)
    model.compile(df.train.AdamOptimizer(RATE), df.losses.SparseCategoricalCrossentropy(True))
    return lambda tokens, labels: model.fit(tokens, labels, batch_size=len(labels), verbose=0)


def _distilbert(depth: int) -> Any:
    import transformers

    config = transformers.DistilBertConfig(num_labels=CLASSES, n_layers=depth)
    return transformers.DistilBertForSequenceClassification(config)


def from_onnx(depth: int, options: dict[str, Any]) -> Step:
    import torch

    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            _distilbert(depth).eval(),
            (torch.ones(2, 9, dtype=torch.int64),),
            file := Path(folder, "model.onnx"),
            input_names=["tokens"],
            output_names=["logits"],
            dynamic_axes={"tokens": {0: "batch", 1: "length"}},
            dynamo=False,
        )
        load = partial(df.onnx.load, file, training=True)
        return _in_session(lambda x: load(inputs={"tokens": x}).outputs["logits"], options)


def in_pytorch(depth: int, options: dict[str, Any]) -> Step:
    import torch

    module = _distilbert(depth).train()
    optimizer = torch.optim.Adam(module.parameters(), RATE)

    @df.torch.function(**options)
    def step(tokens: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        loss = module(tokens, attention_mask=tokens > 0, labels=labels).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return lambda tokens, labels: step(torch.from_numpy(tokens), torch.from_numpy(labels)).item()


WAYS = {
    "graph": as_graph,
    "function": as_function,
    "model": as_model,
    "onnx": from_onnx,
    "pytorch": in_pytorch,
}


def timed(call: Callable[..., object], *arguments: object) -> float:
    began = clock()
    call(*arguments)
    return clock() - began


def new(arguments: argparse.Namespace, options: dict[str, Any]) -> None:
    for way in arguments.ways:
        rng = np.random.default_rng(arguments.seed)

        def batch(rows: int, length: int, rng: np.random.Generator = rng) -> tuple[Any, Any]:
            return rng.integers(1, WORDS, (rows, length)), rng.integers(CLASSES, size=rows)

        with df.Graph().as_default():
            step = WAYS[way](arguments.layers, options)
            first = [timed(step, *batch(*sizes)) for sizes in ((8, 40), (7, 48))]
            added = []
            for length in rng.choice(range(8, arguments.longest), arguments.sizes, replace=False):
                data = batch(rng.integers(4, 9), length)
                seconds = [timed(step, *data) for _ in range(3)]
                added.append(1e3 * (seconds[0] - min(seconds[1:])))
        print(
            f"{way:9} first two sizes {first[0]:.1f} and {first[1]:.1f} s; a new size adds "
            f"{np.median(added):.0f} ms in the median: {' '.join(f'{x:.0f}' for x in added)}"
        )


def rotation(arguments: argparse.Namespace, options: dict[str, Any]) -> None:
    rng = np.random.default_rng(arguments.seed)
    with df.Graph().as_default(), df.Session(**options) as session:
        tokens, labels, update, _ = compilation.model(longest=1024)
        text = rng.integers(compilation.VOCABULARY, size=(2 * arguments.devices, 1025), dtype="i4")

        def step(length: int) -> None:
            session.run(update, {tokens: text[:, :length], labels: text[:, 1 : length + 1]})

        lengths = range(2, 2 + arguments.lengths)
        _, lap = ({x: timed(step, x) for x in rng.permutation(lengths)} for _ in range(2))
    for length in (x + rng.integers(x // 4) for x in (20, 80, 200, 600) if x * 5 // 4 < len(lap)):
        with df.Graph().as_default(), df.Session(**options) as session:
            tokens, labels, update, _ = compilation.model(longest=1024)
            alone = np.median([timed(step, length) for _ in range(42)][2:])
        # One step is a noisy sample, and those of the nearest lengths take about as long.
        among = np.median([lap[x] for x in range(length - 4, length + 5) if x in lap])
        print(f"length {length}: {1e3 * alone:.2f} ms alone, {among / alone:.2f}× that in rotation")


def cache(arguments: argparse.Namespace, options: dict[str, Any]) -> None:
    with df.Graph().as_default(), df.Session(**options) as session:
        model = df.onnx.load(smollm2.exported(), trainable=False)
        pasts = [x for name, x in model.inputs.items() if name.startswith("past")]
        held = {x: np.zeros((1, x.shape[1], 0, x.shape[3]), np.float32) for x in pasts}
        fetches, length, seconds = list(model.outputs.values()), 0, []
        for count in (20, *[1] * arguments.tokens):
            feeds = held | {
                model.inputs["input_ids"]: np.full((1, count), 100),
                model.inputs["attention_mask"]: np.ones((1, length + count), np.int64),
                model.inputs["position_ids"]: np.arange(length, length + count)[None],
            }
            began, (_, *presents) = clock(), session.run(fetches, feeds)
            seconds.append((clock() - began, timed(session.run, fetches, feeds)))
            held, length = dict(zip(pasts, presents, strict=True)), length + count
    grown, again = 1e3 * np.transpose(seconds[2:])
    print(
        f"A token takes {np.median(grown):.1f} ms, of which a new length is "
        f"{np.median(grown - again):.2f} ms in the median "
        f"and {np.mean(grown - again):.2f} in the mean"
    )


PARTS = {"new": new, "rotation": rotation, "cache": cache}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("parts", nargs="*", help=", ".join(PARTS))
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=list(WAYS))
    parser.add_argument("--devices", type=int, default=1, help="several are mirrored")
    parser.add_argument("--driver")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--layers", type=int, default=6)
    parser.add_argument("--sizes", type=int, default=6, help="new ones for each way")
    parser.add_argument("--longest", type=int, default=128)
    parser.add_argument("--lengths", type=int, default=1000, help="in rotation")
    parser.add_argument("--tokens", type=int, default=100)
    arguments = parser.parse_args()
    options = {
        "devices": [df.LogicalDevice("CPU", driver=arguments.driver)] * arguments.devices,
        "strategy": df.distribute.MirroredStrategy() if arguments.devices > 1 else None,
    }
    for part in arguments.parts or PARTS:
        PARTS[part](arguments, options)


if __name__ == "__main__":
    main()
