import os

import numpy as np
import onnx
import pytest

import dataflow as df
from dataflow.onnx.exporting import model as exporting
from tests.dataflow.onnx.runtime import on_onnxruntime
from tests.dataflow.onnx.small import classifier, images
from tests.dataflow.oracle import Oracle


@pytest.fixture
def sess(local_session):
    return local_session(devices=[df.LogicalDevice("CPU", driver="numpy")])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "m.onnx"


def assert_kept(sess, x, y, path, *values):
    """Both onnxruntime and `load` give what the graph does. It gives the operators used."""
    df.onnx.export(sess, {"x": x}, {"y": y}, path)
    onnx.checker.check_model(path, full_check=True)
    with df.Graph().as_default():
        loaded, oracle = df.onnx.load(path), Oracle()
    for value in values:
        expected = sess.run(y, {x: value})
        (theirs,) = on_onnxruntime(path, {"x": value}, optimise=True)
        for actual in (theirs, oracle.run(loaded.outputs["y"], {loaded.inputs["x"]: value})):
            np.testing.assert_allclose(actual, expected, 1e-4, 1e-5, strict=True)
    return {node.op_type for node in onnx.load(path).graph.node}


def test_a_trained_network_is_exported_in_its_default_mode_for_any_batch(sess, path):
    x, layers = df.placeholder(df.float32, [None, 3, 8, 8]), df.layers
    training, keep = df.placeholder_with_default(False, []), df.placeholder_with_default(1.0, [])
    hidden = layers.Conv2D(4, 3, 2, "same")(df.transpose(x, [0, 2, 3, 1]))
    hidden = df.nn.relu(layers.BatchNormalization(momentum=0.5)(hidden, training=training))
    hidden = layers.Flatten()(layers.MaxPooling2D()(hidden))
    y = layers.Dense(3)(df.nn.dropout(layers.Dropout(0.3)(hidden, training=training), keep))
    step = df.train.AdamOptimizer(0.1).minimize(df.reduce_mean(y**2))
    sess.run(step, {x: images(4), training: True, keep: 0.8})
    operators = assert_kept(sess, x, y, path, images(1), images(5))
    assert "Conv" in operators and not operators & {"If", "RandomUniformLike", "Where"}


def test_a_loaded_model_is_exported_again(sess, path):
    model = df.onnx.load(classifier(), training=df.placeholder_with_default(False, []))
    assert_kept(sess, model.inputs["x"], model.outputs["y"], path, images(3))
    # Those around the one bias that is added with the channels last.
    assert [node.op_type for node in onnx.load(path).graph.node].count("Transpose") == 2


def test_recurrent_layers_take_any_length(sess, path):
    x = df.placeholder(df.float32, [None, None, 8])
    y = df.layers.GRU(3)(df.layers.LSTM(4, return_sequences=True)(x))
    assert "Loop" in assert_kept(sess, x, y, path, images(1)[0], images(2)[1, :2, :5])


def test_branches_and_loops_follow_the_data(sess, path):
    x, factor = df.placeholder(df.float32, [None]), df.Variable(3.0)

    def grow(v):
        return df.cond(v[0] > 4, lambda: v + 5, lambda: v * factor)

    y = df.while_loop(lambda v: df.reduce_sum(v) < 50, grow, [x])
    assert_kept(sess, x, y, path, np.float32([1, 2]), np.float32([60]))


def test_large_weights_go_to_a_file_beside_the_model(sess, path, monkeypatch):
    monkeypatch.setattr(exporting, "_MOST_INSIDE", 1000)
    x = df.placeholder(df.float32, [None, 8])
    y = df.layers.Dense(50)(df.layers.Dense(50)(x))
    assert_kept(sess, x, y, path, images(1)[0, 0])
    assert sorted(os.listdir(path.parent)) == ["m.onnx", "m.onnx.data"]
    assert path.stat().st_size < 50 * 50 * 4


def test_one_error_lists_all_that_cannot_be_exported(sess, path):
    x, other = df.placeholder(df.float32, [2, 2]), df.placeholder(df.float32, [], name="other")
    counted = df.Variable(0.0, name="count").assign_add(1.0)
    y = df.math.lgamma(df.linalg.cholesky(x)) + other + counted
    path.write_text("earlier")
    with pytest.raises(df.errors.UnimplementedError) as caught:
        df.onnx.export(sess, {"x": x}, {"y": y}, path)
    for word in ("lgamma", "cholesky", "'other'", "'count'", "test_export.py"):
        assert word in str(caught.value)
    assert path.read_text() == "earlier"


def test_a_failed_write_leaves_the_earlier_file(sess, path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    x = df.placeholder(df.float32, [None])
    path.write_text("earlier")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(df.errors.InvalidArgumentError, match="No space"):
        df.onnx.export(sess, {"x": x}, {"y": x + 1}, path)
    assert (os.listdir(path.parent), path.read_text()) == (["m.onnx"], "earlier")


def test_wrong_arguments_are_explained(sess, path):
    x = df.placeholder(df.float32, [None])
    with pytest.raises(TypeError, match="dict"):
        df.onnx.export(sess, [x], {"y": x}, path)
    with pytest.raises(ValueError, match="both"):
        df.onnx.export(sess, {"x": x}, {"x": x}, path)
    with pytest.raises(df.errors.UnimplementedError, match="ensure_shape"):
        df.onnx.export(sess, {"x": x}, {"y": df.squeeze(x)}, path)
