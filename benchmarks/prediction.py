"""Predicted step times beside measured ones, and what the placer gains with no hints.

python -m benchmarks.prediction
"""

import argparse
import os
import statistics
import time
import warnings
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import pairwise, product

import numpy as np

import dataflow as df
from placement.cost.simulate import simulate

RANDOM = np.random.default_rng(0)


def weights(*shape):
    return df.Variable(df.truncated_normal(shape, stddev=float(np.prod(shape[:-1])) ** -0.5))


def dense(x, sizes):
    for index, (inputs, outputs) in enumerate(pairwise(sizes)):
        x = df.matmul(df.nn.relu(x) if index else x, weights(inputs, outputs))
        x += df.Variable(df.zeros([outputs]))
    return x


def training(x, examples, logits):
    labels = df.placeholder(df.int64, [None])
    losses = df.nn.sparse_softmax_cross_entropy_with_logits(labels=labels, logits=logits)
    loss = df.reduce_mean(losses)
    feeds = {x: examples, labels: RANDOM.integers(0, 10, len(examples))}
    return [loss, df.train.AdamOptimizer(1e-4).minimize(loss)], feeds


def perceptron(sizes, batch):
    x = df.placeholder(df.float32, [None, sizes[0]])
    return training(x, RANDOM.random((batch, sizes[0]), np.float32), dense(x, sizes))


def convolutional(side, channels, batch):
    y = x = df.placeholder(df.float32, [None, side, side, channels[0]])
    for inputs, outputs in pairwise(channels):
        y = df.nn.conv2d(y, weights(3, 3, inputs, outputs), [1, 1, 1, 1], "SAME")
        y = df.nn.relu(y + df.Variable(df.zeros([outputs])))
        y = df.nn.max_pool(y, [1, 2, 2, 1], [1, 2, 2, 1], "SAME")
    width = int(np.prod(y.shape.as_list()[1:]))
    images = RANDOM.random((batch, side, side, channels[0]), np.float32)
    return training(x, images, dense(df.reshape(y, [-1, width]), [width, 128, 10]))


def embedding():
    words = df.placeholder(df.int32, [None, 32])
    mean = df.reduce_mean(df.gather(weights(5000, 64), words), axis=1)
    return training(words, RANDOM.integers(0, 5000, (256, 32), np.int32), dense(mean, [64, 10]))


def recurrent():
    x = df.placeholder(df.float32, [None, 8, 64])
    reading, keeping = weights(64, 256), weights(256, 256)
    state = df.tanh(df.matmul(x[:, 0], reading))
    for step in range(1, 8):
        state = df.tanh(df.matmul(x[:, step], reading) + df.matmul(state, keeping))
    return training(x, RANDOM.random((64, 8, 64), np.float32), dense(state, [256, 10]))


MODELS = {
    "mlp": lambda: perceptron([784, 200, 100, 60, 30, 10], 100),
    "wide": lambda: perceptron([784, 1024, 1024, 10], 512),
    "deep": lambda: perceptron([300] * 9 + [10], 77),
    "cnn": lambda: convolutional(28, [1, 32, 64], 128),
    "colour cnn": lambda: convolutional(32, [3, 24, 48, 96], 50),
    "embedding": embedding,
    "recurrent": recurrent,
    "mlp 37": lambda: perceptron([784, 200, 100, 60, 30, 10], 37),
    "wide 37": lambda: perceptron([784, 1024, 1024, 10], 37),
    "cnn 5": lambda: convolutional(28, [1, 32, 64], 5),
}
REAL = "distilbert", "gpt2:bfloat16", "llama", "resnet50", "mobilenet", "lstm"
WAYS = {
    "one": (1, None),
    "placed": (2, None),
    "mirrored": (2, df.distribute.MirroredStrategy()),
    "optimiser": (2, df.distribute.MirroredStrategy(shard_optimizer=True)),
    "sharded": (2, df.distribute.ShardedStrategy()),
    "pipelined": (2, df.distribute.PipelineStrategy()),
}
# The last stands for two simulated GPUs.
DRIVERS = "pocl", "intel", "gpus"


def measured(actions, rounds=5, seconds=0.3):
    """The best median of each action. They take turns, so that noise falls on all alike."""
    best = [float("inf")] * len(actions)
    for _ in range(rounds):
        for index, action in enumerate(actions):
            action()
            times, end = [], time.perf_counter() + seconds
            while (start := time.perf_counter()) < end or len(times) < 3:
                action()
                times.append(time.perf_counter() - start)
            best[index] = min(best[index], statistics.median(times))
    return best


@contextmanager
def small_step(name, **options):
    with df.Graph().as_default(), df.Session(**options) as session:
        step = MODELS[name]()
        yield partial(session.plan, *step), partial(session.run, *step)


@contextmanager
def real_step(name, **options):
    """`name` is one of benchmarks/real_models, and perhaps a precision after a colon."""
    from benchmarks.real_models import models, steps

    name, _, precision = name.partition(":")
    plain, (batch, _) = steps.training_step(models.MODELS[name], "eager", precision, "")
    step = df.torch.function(plain, **options)
    with step.session:
        yield partial(step.plan, batch), partial(step, batch)


def predictions(names, ways, drivers):
    """Each prediction is made before the model's first step, and again after all its steps.

    The last column is no prediction, but the step itself timed again. It shows the machine's noise.
    """
    errors = {"by rates": [], "before": [], "after": [], "again": []}
    print(f"{'model':20}{'way':11}{'driver':7}{'measured':>12}", *(f"{x:>9}" for x in errors))
    for name, way, driver in product(names, ways, drivers):
        count, strategy = WAYS[way]
        os.environ["DATAFLOW_SIMULATED_GPUS"] = "2" if driver == "gpus" else "0"
        device = df.LogicalDevice("CPU", driver=driver, cores=2 // count)
        devices = [f"GPU:{x}" for x in range(count)] if driver == "gpus" else [device] * count
        opened = small_step if name in MODELS else real_step
        with opened(name, devices=devices, strategy=strategy) as (plan, run):
            first = plan()
            rates = replace(first._topology, timings={}, op_factors={})
            (actual,) = measured([run], rounds=3)
            times = simulate(first._schedule, rates).seconds, first.predicted_seconds
            ratios = [x / actual for x in (*times, plan().predicted_seconds, *measured([run], 1))]
        for each, ratio in zip(errors.values(), ratios, strict=True):
            each.append(abs(ratio - 1))
        cells = (f"{x:9.2f}" for x in ratios)
        print(f"{name:20}{way:11}{driver:7}{actual * 1e3:9.2f} ms", *cells, flush=True)
    for when, each in errors.items():
        print(f"{when}: median error {statistics.median(each):.0%}, worst {max(each):.0%}")
    print("The target, before the first step: a median of 10%, and none over 25%.")


def two_chains(devices):
    ends = []
    for device in devices:
        with df.device(device):
            product = matrix = weights(1024, 1024)
            for _ in range(10):
                product = df.matmul(product, matrix)
            ends.append(product)
    return ends[0] + ends[1]


def gains():
    with df.Session(devices=2) as two:
        free, pinned = two_chains([None, None]), two_chains([x.name for x in two.devices])
        ours, theirs = measured([lambda: two.run(free), lambda: two.run(pinned)])
        print(f"Two chains, no hints over pinned by hand: {ours / theirs:.3f} (target: 1.05)")
        step = perceptron([8, 8, 10], 4)
        half = df.LogicalDevice(two.devices[0].kind, cores=max(os.cpu_count() // 2, 1))
        for what, devices in (("devices=1", 1), ("one of the two", [half])):
            with df.Session(devices=devices, graph=two.graph) as one:
                ours, theirs = measured([partial(x.run, *step) for x in (two, one)])
            print(f"A tiny graph, devices=2 over {what}: {ours / theirs:.3f} (target: 1.00)")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=[*MODELS, *REAL])
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=list(WAYS))
    parser.add_argument("--drivers", nargs="+", choices=DRIVERS, default=DRIVERS[:2])
    parser.add_argument("--gains", action="store_true", help="time the placer instead")
    options = parser.parse_args()
    warnings.filterwarnings("ignore", ".*MirroredStrategy")
    if options.gains:
        gains()
    else:
        predictions(options.models, options.ways, options.drivers)
