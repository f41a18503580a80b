"""`precision="bfloat16"`, and bfloat16 tensors, through each way in and out."""

import importlib
from pathlib import Path

import numpy as np
import onnx
import pytest

import dataflow as df
from tests.placement.strategies.test_mirrored import copies
from tests.system.test_same_answer import model

NUMPY = [df.LogicalDevice("CPU", driver="numpy")]
RNG = np.random.default_rng(0)
X, W = (RNG.normal(size=shape).astype(np.float32) for shape in ((5, 40), (40, 3)))


def rounded(x):
    return x.astype(df.bfloat16).astype(np.float32)


def assert_mixed(found):
    np.testing.assert_allclose(found, rounded(X) @ rounded(W), atol=1e-5, strict=True)


def test_a_stored_plan_serves_only_its_own_precision(local_session, stored_results):
    x = df.placeholder(df.float32, X.shape)
    product, total = x @ df.Variable(W), df.reduce_sum(x, 1)
    for precision in "float32", "bfloat16", "float32":
        found, sums = local_session(precision=precision).run([product, total], {x: X})
        np.testing.assert_allclose(sums, X.sum(1), atol=1e-5)
        if precision == "bfloat16":
            assert_mixed(found)
        else:
            np.testing.assert_allclose(found, X @ W, atol=1e-5)


@pytest.mark.parametrize("precision", ["float16", df.bfloat16, None], ids=repr)
def test_any_other_precision_is_refused(precision):
    with pytest.raises(ValueError, match="'float32' or 'bfloat16'"):
        df.Session(precision=precision)


def test_a_function_and_a_model_take_the_option_and_keep_it():
    assert_mixed(df.function(lambda x: x @ W, devices=NUMPY, precision="bfloat16")(X))
    with df.Graph().as_default():
        layer = df.layers.Dense(3, kernel_initializer=df.constant_initializer(W))
        network = df.Model([layer], devices=NUMPY)
        np.testing.assert_allclose(network.predict(X), X @ W, atol=1e-5)
        assert_mixed(network.predict(X, precision="bfloat16"))
        assert_mixed(network.predict(X))


def test_transforms_and_factorisations_stay_exact(local_session):
    signal, matrix = df.placeholder(df.float32, X.shape), df.placeholder(df.float32, [3, 3])
    inverse = df.linalg.inv(matrix)
    fetches = [df.signal.rfft(signal), df.gradients(inverse[0, 0], matrix)[0]]
    fetches.append(df.linalg.lstsq(matrix, signal[:3]))
    feeds = {signal: X, matrix: W[:3]}
    exact, mixed = (
        local_session(devices=NUMPY, precision=x).run(fetches, feeds)
        for x in ("float32", "bfloat16")
    )
    np.testing.assert_equal(mixed, exact)


def test_an_outer_product_keeps_a_rotary_embeddings_positions(local_session):
    positions, given = df.placeholder(df.float32, [None, 1]), np.arange(999, dtype="f4")[:, None]
    session = local_session(devices=NUMPY, precision="bfloat16")
    found = session.run(df.cos(positions @ X[:1]), {positions: given})
    np.testing.assert_allclose(found, np.cos(given * X[:1]), atol=1e-5)


def test_bfloat16_weights_pass_through_onnx_and_saved_models(local_session, tmp_path):
    x = df.placeholder(df.bfloat16, [None, 40])
    y, session = df.nn.relu(x @ df.Variable(W.astype(df.bfloat16))), local_session(devices=NUMPY)
    df.onnx.export(session, {"x": x}, {"y": y}, tmp_path / "m.onnx")
    df.saved_model.save(session, tmp_path / "m", {"x": x}, {"y": y})
    stored = {x.data_type for x in onnx.load(tmp_path / "m.onnx").graph.initializer if x.dims[1:]}
    assert stored == {onnx.TensorProto.BFLOAT16}
    expected = np.maximum(rounded(X) @ rounded(W), 0).astype(df.bfloat16)
    for load, name in (df.onnx.load, "m.onnx"), (df.saved_model.load, "m"):
        with df.Graph().as_default():
            loaded = load(tmp_path / name)
            found = local_session(devices=NUMPY).run(loaded.outputs["y"], {loaded.inputs["x"]: X})
        np.testing.assert_array_equal(found, expected, strict=True)


def test_bfloat16_crosses_between_devices(local_session):
    x = df.placeholder(df.bfloat16, X.shape)
    with df.device("CPU:0"):
        doubled = x + x
    with df.device("CPU:1"):
        negated = -doubled
    found = local_session(devices=2).run(negated, {x: X})
    np.testing.assert_array_equal(found, (-2 * X).astype(df.bfloat16), strict=True)


def test_replicas_follow_the_definition_and_stay_identical(local_session):
    train, strategy = model(), df.distribute.MirroredStrategy()
    expected, _ = train(local_session(devices=NUMPY, precision="bfloat16"))
    session = local_session(devices=2, strategy=strategy, precision="bfloat16")
    losses, _ = train(session)
    np.testing.assert_allclose(losses[:2], expected[:2], rtol=1e-4)
    np.testing.assert_allclose(losses, expected, atol=2e-2)
    for variable in df.trainable_variables():
        first, second = copies(session, variable.op.name)
        assert first.tobytes() == second.tobytes()


@pytest.mark.long
def test_it_reaches_the_demos_accuracy(local_session, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    demo = importlib.import_module("mnist_cnn")
    training, held_out = demo.load(None)
    steps = [x for x in demo.batches(len(training.labels), 6) if len(x) == demo.BATCH]
    network, session = demo.Network(28, 28, 10, len(steps)), local_session(precision="bfloat16")
    for rows in steps:
        session.run(network.step, network.feeds(training, rows))
    guesses = session.run(network.predictions, {network.images: held_out.images})
    assert (guesses == held_out.labels).mean() >= 0.96
