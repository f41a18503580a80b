"""Batch statistics take one exchange a layer in each direction. The oracle is float64."""

import numpy as np
import pytest

import dataflow as df
from tests.placement.made_up import between_devices, schedule_of


def normalised(x):
    mean, variance = df.nn.moments(x, [0, 1])
    return df.nn.batch_normalization(x, mean, variance, None, None, 1e-3)


def sends_of_a_step(layers):
    with df.Graph().as_default():
        hidden = x = df.placeholder(df.float32, [None, 3, 4])
        for _ in range(layers):
            hidden = df.tanh(normalised(hidden * df.Variable(np.ones(4, np.float32))))
        step = df.train.GradientDescentOptimizer(0.1).minimize(df.reduce_sum(hidden * x))
        schedule = schedule_of(step, {x: np.ones((6, 3, 4))}, replicated=True)
    return sum(edge.source == 0 for edge in between_devices(schedule))


def test_a_layer_takes_one_exchange_in_each_direction(monkeypatch):
    assert sends_of_a_step(5) - sends_of_a_step(2) == 3 * 2
    monkeypatch.setenv("DATAFLOW_DISABLE", "merged_moments")
    assert sends_of_a_step(5) - sends_of_a_step(2) > 3 * 2


@pytest.mark.parametrize(
    "options", [{}, {"shares": [5, 0, 1]}, {"shares": [1, 2, 4], "microbatches": 2}]
)
def test_moments_are_accurate_far_from_zero_at_any_batch_size(options, local_session):
    x = df.placeholder(df.float32, [None, 3, 4])
    devices = [df.LogicalDevice("CPU", driver="numpy")] * 3
    session = local_session(devices=devices, strategy=df.distribute.MirroredStrategy(**options))
    moments, rng = df.nn.moments(x, [0, 1]), np.random.default_rng(0)
    for rows in (40, 61, 97, 2, 1):
        # The pieces' means differ, and squares about zero would cancel to nothing.
        values = 1e4 + np.arange(rows)[:, None, None] / rows + rng.standard_normal((rows, 3, 4))
        values = values.astype(np.float32)
        mean, variance = session.run(moments, {x: values})
        np.testing.assert_allclose(mean, values.mean((0, 1), np.float64), rtol=1e-6)
        np.testing.assert_allclose(variance, values.var((0, 1), np.float64), rtol=2e-3)
