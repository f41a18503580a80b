"""Ours. A step is the whole `sess.run`, with its feeds and its fetched loss.

Normalisation, attention and GELU are written out from small ops, as a user might write them.
"""

from __future__ import annotations

import math
import os
import sys
from typing import Any
from unittest import mock

import dataflow as df
from benchmarks.training import workloads
from benchmarks.training.trainers import Step, Steps, Trainer
from benchmarks.training.workloads import NORM_EPSILON, NORM_MOMENTUM, Workload, is_trained


class Layers:
    relu = staticmethod(df.nn.relu)

    def __init__(self, arrays: workloads.Arrays) -> None:
        self.w = {
            name: df.Variable(array, is_trained(name), name=name) for name, array in arrays.items()
        }
        self.updates: list[df.Tensor] = []

    def dense(self, x, name):
        return x @ self.w[f"{name}.kernel"] + self.w[f"{name}.bias"]

    def conv(self, x, name, stride=1):
        y = df.nn.conv2d(x, self.w[f"{name}.kernel"], stride, "SAME")
        return y + self.w[f"{name}.bias"] if f"{name}.bias" in self.w else y

    def batch_norm(self, x, name):
        y, *statistics = self._normalised(x, name, (0, 1, 2))
        for part, value in zip(("mean", "variance"), statistics, strict=True):
            running = self.w[f"{name}.{part}"]
            change = (df.reshape(value, [-1]) - running) * (1 - NORM_MOMENTUM)
            self.updates.append(running.assign_add(change).op)
        return y

    def layer_norm(self, x, name):
        return self._normalised(x, name, (-1,))[0]

    def _normalised(self, x, name, axes):
        mean = df.reduce_mean(x, axes, keepdims=True)
        variance = df.reduce_mean(df.square(x - mean), axes, keepdims=True)
        y = (x - mean) * df.rsqrt(variance + NORM_EPSILON)
        return y * self.w[f"{name}.scale"] + self.w[f"{name}.offset"], mean, variance

    def embed(self, tokens, name):
        return df.gather(self.w[f"{name}.table"], tokens) + self.w[f"{name}.positions"]

    def attend(self, q, k, v, heads):
        _, tokens, width = q.shape.as_list()
        split = [-1, tokens, heads, width // heads]
        q, k, v = (df.transpose(df.reshape(x, split), [0, 2, 1, 3]) for x in (q, k, v))
        weights = df.nn.softmax(df.matmul(q, k, transpose_b=True) * split[-1] ** -0.5)
        return df.reshape(df.transpose(weights @ v, [0, 2, 1, 3]), [-1, tokens, width])

    def gelu(self, x):
        return 0.5 * x * (1 + df.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))

    def max_pool(self, x):
        return df.nn.max_pool(x, 2, 2, "VALID")

    def flatten(self, x):
        return df.reshape(x, [-1, math.prod(x.shape.as_list()[1:])])

    def mean(self, x, axes):
        return df.reduce_mean(x, axes)


def model(workload: Workload) -> tuple[df.Graph, list[Any], list[dict[Any, Any]]]:
    """The graph, a step's fetches with the loss first, and the feeds of each batch."""
    batches = workload.batches()
    with df.Graph().as_default() as graph:
        x, labels = (df.placeholder(array.dtype, [None, *array.shape[1:]]) for array in batches[0])
        layers = Layers(workload.arrays())
        logits = workload.logits(layers, x)
        loss = df.reduce_mean(
            df.nn.sparse_softmax_cross_entropy_with_logits(labels=labels, logits=logits)
        )
        adam = df.train.AdamOptimizer(workload.learning_rate, epsilon=workloads.ADAM_EPSILON)
        fetches = [loss, df.group(adam.minimize(loss), *layers.updates)]
    return graph, fetches, [dict(zip((x, labels), batch, strict=True)) for batch in batches]


class Ours(Trainer):
    """On one-core devices of one OpenCL driver, perhaps `without` an optimisation."""

    def __init__(self, driver: str, devices: int = 2, without: str | None = None) -> None:
        super().__init__(self._open)
        self._switches = {"DATAFLOW_DISABLE": without} if without else {}
        self._devices = [df.LogicalDevice("CPU", driver=driver, cores=1)] * devices
        self._session: df.Session | None = None

    def run(self, workload: str, count: int) -> Steps:
        with mock.patch.dict(os.environ, self._switches):
            return super().run(workload, count)

    def peak_bytes(self, workload: Workload) -> int:
        """All the buffers that the plan gives one device: variables, values, edges and scratch.

        That includes its feeds, and what it reads of the other device's shared memory.
        """
        graph, fetches, feeds = model(workload)
        with self._new_session(graph) as session:
            programs = session.plan(fetches, feeds[0])._schedule.programs
        return max(program.nbytes for program in programs)

    def close(self) -> None:
        if self._session:
            self._session.close()

    def _new_session(self, graph: df.Graph) -> df.Session:
        strategy = df.distribute.MirroredStrategy() if len(self._devices) > 1 else None
        return df.Session(devices=self._devices, strategy=strategy, graph=graph)

    def _open(self, workload: Workload) -> Step:
        self.close()
        graph, fetches, feeds = model(workload)
        session = self._session = self._new_session(graph)
        return lambda number: session.run(fetches, feeds[number % len(feeds)])[0]


if __name__ == "__main__":
    driver, *cores = sys.argv[1:]
    os.sched_setaffinity(0, map(int, cores))
    Ours(driver, len(cores)).serve()
