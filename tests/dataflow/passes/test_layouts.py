"""Transposes between channels-first ops cancel, and scales fold into filters."""

import numpy as np
import pytest

import dataflow as df
from dataflow.primitives import elementwise
from dataflow.primitives.movement import Transpose
from tests.dataflow.oracle import Oracle

RNG = np.random.default_rng(0)
IMAGES = RNG.normal(size=(7, 3, 6, 5)).astype(np.float32)


def weight(*shape):
    return df.Variable(RNG.normal(size=shape).astype(np.float32))


def convolved(x, channels):
    filters = df.transpose(weight(channels, x.shape[1], 3, 3), [2, 3, 1, 0])
    return df.nn.conv2d(x, filters, 1, "SAME", data_format="NCHW")


def network(x):
    first = convolved(x, 4)
    mean, variance = df.nn.moments(first, [0, 2, 3], keep_dims=True)
    first = df.nn.relu((first - mean) * df.rsqrt(variance + 1) * weight(4, 1, 1))
    joined = df.concat([first, convolved(first, 2)], 1)
    padded = df.pad(joined, [[0, 0], [0, 0], [1, 0], [0, 2]])[:, 1:, ::2]
    pooled = df.nn.max_pool(padded, 2, 1, "VALID", data_format="NCHW")
    gate = df.sigmoid(df.reduce_max(pooled, [2, 3], keepdims=True))
    return df.reduce_mean(convolved(pooled * gate, 5) + pooled * weight(6), [2, 3])


def image_transposes(nodes):
    return sum(isinstance(x.primitive, Transpose) and x.type.shape[0] == 7 for x in nodes)


@pytest.mark.parametrize("backward", [False, True])
def test_only_the_input_is_transposed(backward, monkeypatch):
    x = df.placeholder(df.float32, [None, 3, 6, 5])
    y = network(x)
    fetches = [y, *(df.gradients(df.reduce_sum(y**2), df.trainable_variables()) * backward)]
    assert image_transposes(Oracle().nodes(fetches, {x: IMAGES})) == 1
    actual = Oracle().run(fetches, {x: IMAGES})
    monkeypatch.setenv("DATAFLOW_DISABLE", "layouts")
    assert image_transposes(Oracle().nodes(fetches, {x: IMAGES})) >= 7
    for ours, plain in zip(actual, Oracle().run(fetches, {x: IMAGES}), strict=True):
        np.testing.assert_allclose(ours, plain, 1e-4, 1e-5 * np.abs(plain).max())


def test_inner_values_come_out_as_written(monkeypatch):
    y = convolved(df.constant(IMAGES), 3)
    fetches = [
        y,
        df.argmax(y, 2),
        y + IMAGES,
        df.reshape(y, [7, -1]),
        df.transpose(y, [3, 1, 0, 2]),
    ]
    actual = Oracle().run(fetches)
    monkeypatch.setenv("DATAFLOW_DISABLE", "layouts")
    np.testing.assert_equal(actual, Oracle().run(fetches))


def test_each_op_still_has_a_device(local_session):
    with df.device("CPU:1"):
        first = convolved(df.constant(IMAGES), 3)
    scaled = first * weight(3, 1, 1)
    with df.device("CPU:0"):
        second = convolved(scaled, 3) * weight(3, 1, 1)
    plan = local_session(devices=[df.LogicalDevice("CPU", driver="numpy")] * 2).plan(second)
    assert [plan.device_of(x)[-5:] for x in (first, second)] == ["CPU:1", "CPU:0"]
    assert plan.device_of(scaled)


@pytest.mark.parametrize(("off", "ops"), [("", 1), ("fold_scales", 4)])
def test_normalisation_folds_into_the_filters(off, ops, monkeypatch):
    x = df.placeholder(df.float32, [None, 3, 6, 5])
    plain, (bias, mean, scale, shift) = convolved(x, 4), (weight(4, 1, 1) for _ in range(4))
    y = (plain + bias - mean) * scale + shift
    monkeypatch.setenv("DATAFLOW_DISABLE", off)
    on_images = [node for node in Oracle().nodes(y, {x: IMAGES}) if node.type.shape[:1] == (7,)]
    assert sum(isinstance(node.primitive, elementwise.Function) for node in on_images) == ops
    a, b, m, s, t = Oracle().run([plain, bias, mean, scale, shift], {x: IMAGES})
    np.testing.assert_allclose(Oracle().run(y, {x: IMAGES}), (a + b - m) * s + t, 1e-4, 1e-5)


def test_a_scale_stays_out_of_float16_filters_that_it_would_overflow():
    x = df.placeholder(df.float16, [1, 2, 3, 3])
    filters = df.transpose(df.Variable(np.full((4, 2, 3, 3), 512, "f2")), [2, 3, 1, 0])
    plain = df.nn.conv2d(x, filters, 1, "VALID", data_format="NCHW")
    y = plain * df.Variable(np.full((4, 1, 1), 256, "f2"))
    actual = Oracle().run(y, {x: np.full((1, 2, 3, 3), 2**-10)})
    np.testing.assert_array_equal(actual, np.full((1, 4, 1, 1), 9 * 256, "f2"), strict=True)


def test_large_filters_are_copied_in_slices_when_memory_is_short(local_session, monkeypatch):
    y = convolved(df.constant(RNG.normal(size=(1, 256, 2, 2)), df.float32), 600) * weight(600, 1, 1)
    device = df.LogicalDevice("CPU", driver="numpy", memory_limit=8 << 20)
    np.testing.assert_allclose(local_session(devices=[device]).run(y), Oracle().run(y), 1e-4, 1e-4)
    monkeypatch.setenv("DATAFLOW_DISABLE", "filter_slices")
    with pytest.raises(df.errors.ResourceExhaustedError):
        local_session(devices=[device]).run(y)


def test_dense_layers_between_convolutions_need_no_transpose(monkeypatch):
    """As in ConvNeXt, and in a transformer that convolves its tokens."""
    x = df.placeholder(df.float32, [None, 3, 6, 5])
    tokens = df.transpose(df.reshape(convolved(x, 4), [-1, 4, 30]), [0, 2, 1]) @ weight(4, 4)
    stem = df.reshape(df.transpose(tokens, [0, 2, 1]), [-1, 4, 6, 5])
    mixed = df.transpose(convolved(stem, 4), [0, 2, 3, 1]) @ weight(4, 4)
    y = df.reduce_mean(convolved(stem + df.transpose(mixed, [0, 3, 1, 2]), 2) ** 2)
    fetches = [y, *df.gradients(y, df.trainable_variables())]
    assert image_transposes(Oracle().nodes(fetches, {x: IMAGES})) == 1
    actual = Oracle().run(fetches, {x: IMAGES})
    monkeypatch.setenv("DATAFLOW_DISABLE", "simplify")
    for ours, plain in zip(actual, Oracle().run(fetches, {x: IMAGES}), strict=True):
        np.testing.assert_allclose(ours, plain, 1e-4, 1e-5 * np.abs(plain).max())
