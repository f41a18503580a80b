"""Rows that nothing reads are not computed, and the values stay as they were."""

import numpy as np
import pytest

import dataflow as df
from dataflow.primitives.matmul import MatMul
from tests.dataflow.oracle import Oracle

# As many rows as columns, so that neither may be taken for the other.
BATCH, LENGTH, WIDTH = 2, 6, 12


def layer(x, first, second, gain):
    x = df.cumsum(x, 1)
    hidden = df.nn.dropout(df.nn.relu(x @ first + gain), rate=0.3, seed=1)
    y = x + df.tanh(hidden) @ second + df.sin(df.range(LENGTH, dtype=x.dtype))[:, None]
    mean, variance = df.nn.moments(y, [2], keepdims=True)
    return (y - mean) / df.sqrt(variance + 1e-3) * gain


@pytest.mark.parametrize(
    "taken, rows",
    [
        (lambda y: y[:, 0], BATCH),
        (lambda y: y[:, -1], BATCH),
        (lambda y: y[:, 1::3], 2 * BATCH),
        (lambda y: df.gather(y, 0, axis=1), BATCH),
        (lambda y: y[:, 0] + df.reduce_mean(y, 1), BATCH * LENGTH),
    ],
)
def test_a_layer_runs_on_the_rows_that_are_taken(monkeypatch, taken, rows):
    rng = np.random.default_rng(0)
    shapes = (BATCH, LENGTH, WIDTH), (WIDTH, WIDTH), (WIDTH, WIDTH), (WIDTH,)
    feeds = {df.placeholder(df.float64, shape): rng.normal(size=shape) for shape in shapes}
    y = taken(layer(*feeds))
    fetches = [y, *map(df.convert_to_tensor, df.gradients(df.sin(y), list(feeds)))]
    products = [x for x in Oracle().nodes(fetches, feeds) if isinstance(x.primitive, MatMul)]
    assert [x.inputs[0].type.shape[0] for x in products] == [rows] * 6
    found = Oracle().run(fetches, feeds)
    monkeypatch.setenv("DATAFLOW_DISABLE", "unread_rows")
    for got, wanted in zip(found, Oracle().run(fetches, feeds), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("layers", [2, 12])
def test_a_classifier_trains_on_replicas_at_changing_sizes(local_session, monkeypatch, layers):
    rng = np.random.default_rng(0)
    x = h = df.placeholder(df.float32, [None, None, WIDTH])
    for _ in range(layers):
        weights = df.Variable(rng.normal(0, 0.2, (WIDTH, WIDTH)).astype("f"))
        h = df.tanh((h + df.reduce_mean(h, 1, keepdims=True)) @ weights)
    loss = df.reduce_mean(h[:, -1] ** 2)
    fetches = [loss, df.train.GradientDescentOptimizer(0.5).minimize(loss)]
    devices = [df.LogicalDevice("CPU", driver="numpy")] * 2
    session = local_session(devices=devices, strategy=df.distribute.MirroredStrategy())
    batches = [{x: rng.normal(size=(*each, WIDTH))} for each in ((4, 5), (6, 9), (7, 3), (5, 4))]
    found = [session.run(fetches, feeds)[0] for feeds in batches]
    decided = session.plan(fetches, batches[0])._decided.computation
    assert bool(decided.repetition) == (layers > 2)
    products = [x for x in decided.nodes if isinstance(x.primitive, MatMul)]
    assert sum(x.inputs[0].type.shape[0] == 4 for x in products) == 3
    monkeypatch.setenv("DATAFLOW_DISABLE", "unread_rows")
    oracle = Oracle()
    np.testing.assert_allclose(found, [oracle.run(fetches, x)[0] for x in batches], rtol=1e-4)
