"""The options for fine-tuning."""

import numpy as np
import pytest

import dataflow as df
from tests.dataflow.onnx.runtime import on_onnxruntime
from tests.dataflow.onnx.small import classifier, images, model_of

WEIGHTS = ["b", "head", "scale", "shift", "v", "w"]


def names(variables):
    return sorted(variable.op.name for variable in variables)


@pytest.mark.parametrize(
    ("choice", "trained"),
    [
        (True, WEIGHTS),
        (False, []),
        (["head", "mean"], ["head"]),
        (lambda name: name.startswith("s"), ["scale", "shift"]),
    ],
)
def test_the_weights_chosen_are_trainable(choice, trained):
    model = df.onnx.load(classifier(), choice)
    assert names(model.variables) == sorted([*WEIGHTS, "mean", "variance"])
    assert names(model.trainable_variables) == names(df.trainable_variables()) == trained


def test_a_statistic_that_was_stored_once_with_a_scale_is_its_own_variable():
    text = """m (float[2, 3] x) => (float[2, 3] y) {
        variance = Identity(scale)
        mean = Identity(shift)
        y = BatchNormalization(x, scale, shift, mean, variance) }"""
    proto = model_of(text, scale=(3,), shift=(3,))
    model = df.onnx.load(proto)
    assert (len(model.variables), names(model.trainable_variables)) == (4, ["scale", "shift"])
    assert len(proto.graph.node) == 3


def test_a_new_head_trains_on_a_frozen_backbone_fed_from_the_users_tensor(run):
    pixels = df.placeholder(df.float32, [None, 8, 8, 3])
    x = df.transpose(pixels, [0, 3, 1, 2])
    model = df.onnx.load(classifier(), False, inputs={"x": x}, name="backbone")
    assert model.inputs == {"x": x} and model.tensor("c").op.name == "backbone/first"
    loss = df.reduce_mean(df.layers.Dense(1)(model.tensor("features")) ** 2)
    step, feeds = (
        df.train.AdamOptimizer(0.1).minimize(loss),
        {pixels: images(4).reshape(4, 8, 8, 3)},
    )
    before, losses = run(model.variables), [run([loss, step], feeds)[0] for _ in range(60)]
    assert losses[-1] < losses[0] / 2
    np.testing.assert_equal(run(model.variables), before)


def test_statistics_move_in_a_training_step_alone(run):
    training = df.placeholder_with_default(False, [])
    model = df.onnx.load(classifier(), training=training)
    y, mean, feeds = model.outputs["y"], model.tensor("mean"), {model.inputs["x"]: images(6)}
    step, first = df.train.GradientDescentOptimizer(0.0).minimize(df.reduce_sum(y)), run(mean)
    np.testing.assert_allclose(run(y, feeds), *on_onnxruntime(classifier(), {"x": images(6)}), 1e-4)
    inner = run([model.tensor(name) for name in ("c", "n", "dropped")], feeds | {training: True})
    np.testing.assert_allclose(inner[1].mean((0, 2, 3)), run(model.tensor("shift")), 1e-4)
    assert 0 < np.count_nonzero(inner[2]) < inner[2].size
    np.testing.assert_array_equal(run(mean), first)
    run(step, feeds | {training: True})
    np.testing.assert_allclose(run(mean), 0.9 * first + 0.1 * inner[0].mean((0, 2, 3)), 1e-5)


@pytest.mark.parametrize("batch", [1, 2])
def test_a_fixed_batch_is_freed(batch, run):
    model = df.onnx.load(classifier(batch), dynamic_batch=True)
    actual = run(model.outputs["y"], {model.inputs["x"]: images(5)})
    np.testing.assert_allclose(actual, *on_onnxruntime(classifier(), {"x": images(5)}), 1e-4)


def test_a_batch_is_followed_through_attentions_reshapes(run):
    text = """m (float[1, 6, 4] x) => (float[1, 24] y) {
        steps = Transpose <perm = [1, 0, 2]> (x)
        heads = Reshape(steps, by_head)
        q = Transpose <perm = [1, 0, 2]> (heads)
        mixed = Softmax <axis = 1> (q)
        whole = Reshape(mixed, by_example)
        table = Reshape(w, by_example)
        sum = Add(whole, table)
        y = Reshape(sum, flat) }"""
    targets = {"by_head": [6, 2, 2], "by_example": [1, 2, 6, 2], "flat": [1, -1]}
    proto = model_of(text, w=(24,), **{name: np.array(x) for name, x in targets.items()})
    model = df.onnx.load(proto, dynamic_batch=True)
    x = np.random.default_rng(0).normal(size=(3, 6, 4)).astype(np.float32)
    expected = np.concatenate([on_onnxruntime(proto, {"x": row[None]})[0] for row in x])
    np.testing.assert_allclose(run(model.outputs["y"], {model.inputs["x"]: x}), expected, 1e-5)


def test_wrong_options_are_explained():
    with pytest.raises(df.errors.NotFoundError, match="no weight named 'heads'"):
        df.onnx.load(classifier(), ["heads"])
    with pytest.raises(TypeError, match="list of names"):
        df.onnx.load(classifier(), "head")
    with pytest.raises(df.errors.NotFoundError, match=r"no input named 'z'. It has \['x'\]"):
        df.onnx.load(classifier(), inputs={"z": images(1)})
    with pytest.raises(ValueError, match="dynamic_batch=True"):
        df.onnx.load(classifier(1), inputs={"x": images(2)})
    with pytest.raises(TypeError, match="input 'x' is float32"):
        df.onnx.load(classifier(), inputs={"x": df.zeros([1, 3, 8, 8], df.int32)})
    with pytest.raises(KeyError, match="nowhere"):
        df.onnx.load(classifier()).tensor("nowhere")
