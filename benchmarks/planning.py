"""How long planning takes for 48 equal layers, against 6.

python -m benchmarks.planning [--ways graph function model onnx torch] [--layers 6 48]
                              [--devices one mirrored placed] [--block transformer|dense]

It times `Session.plan` for a training step that is already built, with an empty cache of plans and
then in a new Session with the plan stored. Each figure is the least CPU time of some rounds.
"""

import argparse
import gc
import os
import shutil
import tempfile
import time
import warnings
from pathlib import Path
from unittest import mock

import numpy as np

import dataflow as df
from workers.session import LocalSession
from workers.support import result_cache

ROWS, TOKENS, WIDTH, HEADS = 8, 32, 64, 4
BATCH = np.zeros((ROWS, TOKENS, WIDTH), np.float32)
DEVICES = {
    "one": lambda: {"devices": 1},
    "mirrored": lambda: {"devices": 2, "strategy": df.distribute.MirroredStrategy()},
    "placed": lambda: {"devices": 2},
}


def transformer(x):
    mixed = df.layers.MultiHeadAttention(HEADS, WIDTH // HEADS)(x, x)
    x = df.layers.LayerNormalization()(x + df.layers.Dropout(0.1)(mixed, training=True))
    wide = df.layers.Dense(4 * WIDTH, activation="gelu")(x)
    return df.layers.LayerNormalization()(x + df.layers.Dense(WIDTH)(wide))


def dense(x):
    return df.layers.Dense(WIDTH, activation="tanh")(x)


def stacked(block, layers, x):
    for _ in range(layers):
        x = block(x)
    return x


def trained(x):
    loss = df.reduce_mean(df.square(x))
    return loss, df.train.AdamOptimizer().minimize(loss)


def from_graph(block, layers):
    x = df.placeholder(df.float32, [None, TOKENS, WIDTH])
    return trained(stacked(block, layers, x)), {x: BATCH}


def from_function(block, layers):
    return request_of(lambda: df.function(lambda x: trained(stacked(block, layers, x))[0])(BATCH))


def from_model(block, layers):
    x = df.layers.Input((TOKENS, WIDTH))
    model = df.Model(x, stacked(block, layers, x))
    model.compile("adam", "mse")
    return request_of(lambda: model.fit(BATCH, BATCH, verbose=0))


def from_onnx(block, layers):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        with df.Graph().as_default(), LocalSession() as session:
            x = df.placeholder(df.float32, [None, TOKENS, WIDTH])
            df.onnx.export(session, {"x": x}, {"y": stacked(block, layers, x)}, path)
        model = df.onnx.load(path)
    return trained(model.outputs["y"]), {model.inputs["x"]: BATCH}


def from_torch(block, layers):
    import torch

    def layer():
        if block is dense:
            return torch.nn.Sequential(torch.nn.Linear(WIDTH, WIDTH), torch.nn.Tanh())
        return torch.nn.TransformerEncoderLayer(WIDTH, HEADS, 4 * WIDTH, batch_first=True)

    model = torch.nn.Sequential(*(layer() for _ in range(layers)))
    optimizer = torch.optim.AdamW(model.parameters())

    @df.torch.function
    def step(x):
        loss = model(x).square().mean()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return request_of(lambda: step(torch.from_numpy(BATCH)))


class _Asked(BaseException):
    pass


def request_of(call):
    """The fetches and feeds that a way in gives its Session for a step."""
    run = df.Session.run

    def stop(session, fetches, feeds=None):
        if not any(np.shape(x) == BATCH.shape for x in (feeds or {}).values()):
            return run(session, fetches, feeds)
        raise _Asked(fetches, feeds)

    try:
        with mock.patch.object(df.Session, "run", stop):
            call()
    except _Asked as asked:
        return asked.args
    raise AssertionError("It ran no step.")


WAYS = {
    "graph": from_graph,
    "function": from_function,
    "model": from_model,
    "onnx": from_onnx,
    "torch": from_torch,
}


def seconds_to_plan(fetches, feeds, options):
    with LocalSession(graph=next(iter(feeds)).graph, **options) as session:
        session.plan([])
        gc.collect()
        start = time.process_time()
        session.plan(fetches, feeds)
        return time.process_time() - start


def cold_and_stored(fetches, feeds, devices, rounds, folder):
    times = []
    for _ in range(rounds):
        shutil.rmtree(folder / "plans", ignore_errors=True)
        times.append([seconds_to_plan(fetches, feeds, DEVICES[devices]()) for _ in range(2)])
    return np.min(times, axis=0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=list(WAYS))
    parser.add_argument("--devices", nargs="+", choices=DEVICES, default=list(DEVICES))
    parser.add_argument("--layers", nargs=2, type=int, default=[6, 48])
    parser.add_argument("--block", choices=["transformer", "dense"], default="transformer")
    parser.add_argument("--rounds", type=int, default=1)
    options = parser.parse_args()
    os.environ["DATAFLOW_DISABLE"] = os.environ.get("DATAFLOW_DISABLE", "") + ",ray"
    warnings.filterwarnings("ignore", "This step is predicted")
    block, (few, many) = globals()[options.block], options.layers
    print(f"{'way':10}{'devices':10}{few:6} layers{many:6} layers   ratio   the same, stored")
    with (
        tempfile.TemporaryDirectory() as name,
        mock.patch.object(result_cache, "cache_folder", lambda: Path(name)),
    ):
        # The first plan of a process also pays for imports.
        with df.Graph().as_default():
            cold_and_stored(*from_graph(dense, 9), "placed", 1, Path(name))
        for way in options.ways:
            found = []
            for layers in (few, many):
                with df.Graph().as_default():
                    request = WAYS[way](block, layers)
                    rest = options.rounds, Path(name)
                    found.append([cold_and_stored(*request, x, *rest) for x in options.devices])
            for devices, short, deep in zip(options.devices, *found, strict=True):
                cold = f"{short[0]:11.3f} s{deep[0]:11.3f} s{deep[0] / short[0]:7.1f}x"
                print(f"{way:10}{devices:10}{cold}{short[1]:9.3f} s{deep[1]:7.3f} s", flush=True)


if __name__ == "__main__":
    main()
