"""A sparse gradient is clipped as the dense one would be, however often a row was looked up."""

import numpy as np
import pytest

import dataflow as df

CLIPPERS = {
    "global norm": lambda g: df.clip_by_global_norm([g, df.ones([2], g.dtype)], 1.0)[0][0],
    "norm": lambda g: df.clip_by_norm(g, 1.0),
    "each row's norm": lambda g: df.clip_by_norm(g, 1.5, [1]),
    "each column's norm": lambda g: df.clip_by_norm(g, 1.5, [0]),
    "value": lambda g: df.clip_by_value(g, -0.5, 0.75),
}


def test_a_row_that_is_looked_up_sixteen_times(run):
    w = df.Variable(df.zeros([3]))
    (clipped,), norm = df.clip_by_global_norm(df.gradients(df.gather(w, [0] * 16), w), 1.0)
    assert run(norm) == 16
    assert run(df.convert_to_tensor(clipped)).tolist() == [1, 0, 0]


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("name", CLIPPERS)
def test_each_clipper(name, dtype, run):
    table, ids = df.Variable(np.zeros((7, 3), dtype)), df.placeholder(df.int32, [None])
    slopes = df.placeholder(dtype, [None, 3])
    (sparse,) = df.gradients(df.gather(table, ids) * slopes, table)
    found, expected = CLIPPERS[name](sparse), CLIPPERS[name](df.convert_to_tensor(sparse))
    assert isinstance(found, df.IndexedSlices)
    rng = np.random.default_rng(0)
    for count in 0, 1, 12:
        feeds = {ids: rng.integers(5, size=count), slopes: rng.normal(size=(count, 3))}
        np.testing.assert_allclose(*run([df.convert_to_tensor(found), expected], feeds), atol=2e-3)


def test_limits_that_exclude_zero_apply_once_to_a_repeated_row(run):
    sparse = df.IndexedSlices(df.ones([3]), df.constant([1, 0, 1]), df.constant([2]))
    assert run(df.convert_to_tensor(df.clip_by_value(sparse, 1.5, 9))).tolist() == [1.5, 2]


@pytest.mark.parametrize("strategy", ["MirroredStrategy", "ParameterServerStrategy"])
def test_a_row_that_several_devices_look_up(strategy, local_session):
    w, ids = df.Variable(df.zeros([3])), df.placeholder(df.int32, [None])
    grads, norm = df.clip_by_global_norm(df.gradients(df.gather(w, ids), w), 1.0)
    step = df.train.GradientDescentOptimizer(1.0).apply_gradients(zip(grads, [w], strict=True))
    devices = [df.LogicalDevice("CPU", driver="numpy")] * 3
    session = local_session(devices=devices, strategy=getattr(df.distribute, strategy)())
    assert session.run([norm, step], {ids: [2, 0, 2, 0, 2, 0, 2]})[0] == 5
    np.testing.assert_allclose(session.run(w), [-0.6, 0, -0.8], 1e-6)
