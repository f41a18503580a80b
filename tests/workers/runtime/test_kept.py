"""Work on weights is done once, and again whenever a variable changes."""

import numpy as np
import pytest

import dataflow as df
from tests.dataflow.oracle import Oracle
from workers.backends import numpy as numpy_backend
from workers.backends.opencl import OpenCLBackend

IMAGES = np.random.default_rng(0).normal(size=(2, 6, 6, 8)).astype(np.float32)
FILTERS = np.random.default_rng(1).normal(size=(16, 8, 3, 3)).astype(np.float32)


@pytest.fixture
def layer():
    x, w = df.placeholder(df.float32, [None, 6, 6, 8]), df.Variable(FILTERS)
    y = df.nn.conv2d(x, df.transpose(w, [2, 3, 1, 0]), 1, "SAME")
    return y, {x: IMAGES}, w, Oracle().run(y, {x: IMAGES})


@pytest.fixture
def launches(monkeypatch):
    calls, run = [], numpy_backend._run
    monkeypatch.setattr(numpy_backend, "_run", lambda call: (calls.append(call), run(call)))
    return calls


@pytest.mark.parametrize(
    ("off", "limit", "later"), [("", None, 1), ("kept_weights", None, 2), ("", 30_000, 2)]
)
def test_a_copy_of_weights_is_made_once(
    off, limit, later, layer, launches, local_session, monkeypatch
):
    monkeypatch.setenv("DATAFLOW_DISABLE", off)
    y, feeds, _, expected = layer
    sess = local_session(devices=[df.LogicalDevice("CPU", driver="numpy", memory_limit=limit)])
    for count in (2, later, later):
        launches.clear()
        np.testing.assert_allclose(sess.run(y, feeds), expected, 1e-4, 1e-4)
        assert len(launches) == count


def test_a_product_of_variables_is_computed_in_every_run(launches, local_session):
    a = df.Variable(FILTERS[0, 0])
    total = df.reduce_sum(df.matmul(df.matmul(a, a), a))
    sess, counts = local_session(devices=[df.LogicalDevice("CPU", driver="numpy")]), []
    for _ in range(2):
        launches.clear()
        sess.run(total)
        counts.append(len(launches))
    assert counts == [3, 3]


@pytest.mark.parametrize("devices", [1, [df.LogicalDevice("CPU", driver="numpy")] * 2])
def test_every_kind_of_change_is_seen(devices, layer, local_session, tmp_path):
    y, feeds, w, expected = layer
    double, saver = w.assign(w * 2), df.train.Saver()
    sess = local_session(devices=devices, strategy=df.distribute.MirroredStrategy())
    saved = saver.save(sess, tmp_path / "model")
    changes = [
        (lambda: None, 1),
        (lambda: sess.run(double), 2),
        (lambda: sess.run([y, double], feeds), 4),
        (lambda: saver.restore(sess, saved), 1),
        (lambda: w.load(-FILTERS, sess), -1),
        (lambda: sess.run(w.initializer), 1),
        (lambda: sess.run(y, {x: value[:1] for x, value in feeds.items()}), 1),
    ]
    for change, factor in changes:
        change()
        for _ in range(2):
            np.testing.assert_allclose(sess.run(y, feeds), factor * expected, 1e-4, 1e-4)


def test_filters_are_packed_once(layer, local_session, monkeypatch):
    counts, launch = [], OpenCLBackend._launch

    def counted(self, stages, call):
        counts[-1] += len(stages)
        launch(self, stages, call)

    monkeypatch.setattr(OpenCLBackend, "_launch", counted)
    sess = local_session(devices=[df.LogicalDevice("CPU")])
    for _ in range(2):
        counts.append(0)
        sess.run(*layer[:2])
    assert counts == [3, 1]
