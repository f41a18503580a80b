"""CPU replicas each reduce a slice of a gradient for its norm. The oracle is one device."""

from dataclasses import replace

import numpy as np
import pytest

import dataflow as df
from placement.schedule.program import Launch, Role
from tests.placement.made_up import between_devices, cpus, schedule_of


def clipped_step():
    rng, x = np.random.default_rng(0), df.placeholder(df.float32, [None, 301])
    weights = [
        df.Variable(0.05 * rng.standard_normal(s, np.float32)) for s in [(301, 503), (503, 2)]
    ]
    loss = df.reduce_sum(df.square(df.matmul(df.tanh(df.matmul(x, weights[0])), weights[1])))
    raw = df.gradients(loss, weights)
    gradients, norm = df.clip_by_global_norm(raw, 0.5)
    step = df.train.MomentumOptimizer(0.1, 0.9).apply_gradients(
        zip(gradients, weights, strict=True)
    )
    return x, weights, step, [norm, df.reduce_max(df.abs(raw[0]))]


@pytest.mark.parametrize(
    "options", [{}, {"shares": [1, 0, 2]}, {"microbatches": 2}, {"shard_optimizer": True}]
)
def test_norms_and_weights_are_those_of_one_device(options, local_session):
    x, weights, step, norms = clipped_step()
    rows, results = np.random.default_rng(1).standard_normal((10, 301)), []
    for count, strategy in (1, None), (3, df.distribute.MirroredStrategy(**options)):
        devices = [df.LogicalDevice("CPU", driver="numpy")] * count
        session = local_session(devices=devices, strategy=strategy)
        results.append([*session.run([step, *norms], {x: rows})[1:], *session.run(weights)])
    for alone, mirrored in zip(*results, strict=True):
        np.testing.assert_allclose(mirrored, alone, rtol=1e-4, atol=1e-6)


def test_the_sum_of_the_terms_is_never_stored(monkeypatch):
    x, _, step, _ = clipped_step()
    topology = replace(cpus(2), devices=tuple(replace(x, driver="pocl") for x in cpus(2).devices))

    def stored():
        feeds = {x: np.zeros((2000, 301))}
        return [
            value
            for program in schedule_of(step, feeds, topology, replicated=True).programs
            for launch in program.steps
            if isinstance(launch, Launch)
            for value in launch.outputs
            if value.type.shape == (301, 503)
            and program.buffers[value.buffer].role is Role.TEMPORARY
        ]

    assert not stored()
    monkeypatch.setenv("DATAFLOW_DISABLE", "divided_sums")
    assert len(stored()) == 2


def test_a_transposed_gradient_is_turned_in_its_update():
    x, weights = df.placeholder(df.float32, [None, 6, 6, 4]), df.Variable(df.zeros([8, 4, 3, 3]))
    outputs = df.nn.conv2d(x, df.transpose(weights, [2, 3, 1, 0]), 1, "SAME")
    step = df.train.GradientDescentOptimizer(0.1).minimize(df.reduce_sum(df.tanh(outputs)))
    schedule = schedule_of(step, {x: np.zeros((4, 6, 6, 4))}, replicated=True)
    assert {edge.type.shape for edge in between_devices(schedule)} == {(3, 3, 4, 8)}
