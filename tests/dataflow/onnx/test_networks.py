"""Real networks beside onnxruntime and PyTorch, on the NumPy driver. Naming one runs them all:

DATAFLOW_ONNX_DRIVER=pocl pytest tests/dataflow/onnx/test_networks.py
"""

import math
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from huggingface_hub import hf_hub_download
from onnx import helper, numpy_helper

import dataflow as df
from examples import resnet18
from tests.dataflow.onnx.runtime import on_onnxruntime

DRIVER = os.environ.get("DATAFLOW_ONNX_DRIVER", "numpy")
CLASSIC = Path(onnx.__file__).parent / "backend" / "test" / "data" / "light"
CLASSICS = "bvlc_alexnet inception_v2 shufflenet squeezenet"
# These take most of a minute, and have no operator that the others lack.
if "DATAFLOW_ONNX_DRIVER" in os.environ:
    CLASSICS += " inception_v1 resnet50 zfnet512 densenet121 vgg19"
KERAS = """
import sys
sys.modules["tensorflow"] = None
import keras
from keras import layers

keras.utils.set_random_seed(0)
x = keras.Input((16, 16, 3), name="x")
y = layers.BatchNormalization(moving_mean_initializer="normal")(layers.Conv2D(8, 3, 2, "same")(x))
y = layers.MaxPooling2D()(y + layers.DepthwiseConv2D(3, padding="same", activation="swish")(y))
y = layers.Reshape((16, 8))(y)
y = layers.GlobalAveragePooling1D()(layers.MultiHeadAttention(2, 4)(y, y) + y)
model = keras.Model(x, layers.Dense(5, "softmax")(layers.Dropout(0.5)(y)))
model(keras.ops.ones((1, 16, 16, 3)))
model.export(sys.argv[1], format="onnx", verbose=False)
"""


def devices(count, **options):
    return [df.LogicalDevice("CPU", driver=DRIVER, **options) for _ in range(count)]


def pictures(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


def assert_close(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        scale = min(np.abs(theirs).max(), max(np.abs(theirs).max() / 100, 1))
        np.testing.assert_allclose(ours, theirs, 1e-3, 1e-3 * scale, strict=True)


@pytest.fixture
def check(local_session):
    """On one device, and then with the batch split over two."""

    def on_each(model, arrays, expected):
        fetches = list(model.outputs.values())
        feeds = {model.inputs[name]: array for name, array in arrays.items()}
        for count, strategy in ((1, None), (2, df.distribute.MirroredStrategy())):
            with local_session(devices=devices(count), strategy=strategy) as sess:
                assert_close(sess.run(fetches, feeds), expected)
                assert not strategy or list(sess.plan(fetches, feeds).shares.values()) == [1, 1]

    return on_each


def test_minilm(check):
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    ids = np.random.default_rng(0).integers(1000, 30000, (2, 9))
    mask = (np.arange(9) < [[9], [5]]).astype(np.int64)
    arrays = {"input_ids": ids, "attention_mask": mask, "token_type_ids": ids % 2}
    check(df.onnx.load(path), arrays, on_onnxruntime(path, arrays))


def test_resnet18(check, local_session):
    path, arrays = resnet18.exported(), {"images": pictures(2, 3, 64, 64)}
    model, expected = df.onnx.load(path), on_onnxruntime(path, arrays)
    check(model, arrays, expected)
    fetches, feeds = [model.outputs["logits"]], {model.inputs["images"]: arrays["images"]}
    limit = 32 << 20
    assert sum(4 * math.prod(x.shape.as_list()) for x in model.variables) > limit
    with pytest.raises(df.errors.ResourceExhaustedError):
        local_session(devices=devices(1, memory_limit=limit)).run(fetches, feeds)
    assert_close(
        local_session(devices=devices(2, memory_limit=limit)).run(fetches, feeds), expected
    )


@pytest.mark.long
def test_a_keras_export(check, tmp_path):
    path, environment = tmp_path / "keras.onnx", os.environ | {"KERAS_BACKEND": "torch"}
    subprocess.run([sys.executable, "-c", KERAS, path], env=environment, check=True)
    arrays = {"x": pictures(2, 16, 16, 3)}
    check(df.onnx.load(path), arrays, on_onnxruntime(path, arrays))


def with_random_weights(path):
    """They come as constants, with which any mistake in a layout would give the same answer.

    The largest dense layers stay so, to save time, and what the first one takes becomes an output.
    """
    model = onnx.shape_inference.infer_shapes(onnx.load(path))
    graph, pool = model.graph, pictures(100_003)
    sizes = {x.name: numpy_helper.to_array(x) for x in graph.initializer}
    factors = set()
    for node in reversed(graph.node):
        if node.op_type in ("BatchNormalization", "Mul"):
            factors.update(node.input[1::3])
        elif node.op_type == "Unsqueeze" and node.output[0] in factors:
            factors.add(node.input[0])
    for node in [node for node in graph.node if node.op_type == "ConstantOfShape"]:
        shape = tuple(sizes[node.input[0]])
        if math.prod(shape) < 2_500_000:
            values = np.resize(pool := np.roll(pool, 1009), shape)
            if values.size == max(shape):
                values = values / 50 + (node.output[0] in factors)
            else:
                values = values * math.sqrt(1.5 * shape[0] / values.size)
            graph.initializer.append(numpy_helper.from_array(values, node.output[0]))
            graph.node.remove(node)
    inner = next((x.input[0] for x in graph.node if x.op_type in ("Gemm", "Softmax")), None)
    graph.output.extend(x for x in graph.value_info if x.name == inner)
    stored = {x.name for x in graph.initializer}
    (image,) = (x for x in graph.input if x.name not in stored)
    bare = helper.make_graph(graph.node, "classic", [image], graph.output, graph.initializer)
    return helper.make_model(bare, opset_imports=model.opset_import, ir_version=8)


@pytest.mark.parametrize("name", CLASSICS.split())
def test_a_classic_network(name, check):
    proto, x = with_random_weights(CLASSIC / f"light_{name}.onnx"), pictures(2, 3, 224, 224)
    x[1] *= 2
    model = df.onnx.load(proto, dynamic_batch=True)
    (image,) = model.inputs
    rows = [on_onnxruntime(proto, {image: row[None]}) for row in x]
    expected = [np.concatenate(pair) for pair in zip(*rows, strict=True)]
    assert np.abs(expected[-1][0] - expected[-1][1]).max() > 3e-3 * np.abs(expected[-1]).max()
    check(model, {image: x}, expected)


def test_a_fine_tuning_step_has_pytorchs_gradients_and_statistics(local_session):
    import torch

    x, labels, theirs = pictures(4, 3, 48, 48), np.array([1, 50, 207, 999]), resnet18.network()
    theirs.train().double()
    logits = theirs(torch.from_numpy(x).double())
    torch.nn.functional.cross_entropy(logits, torch.from_numpy(labels)).backward()
    expected = {name: weight.grad.numpy() for name, weight in theirs.named_parameters()}

    model = df.onnx.load(resnet18.exported(), training=True)
    loss = df.losses.sparse_softmax_cross_entropy(labels, model.outputs["logits"])
    optimizer = df.train.GradientDescentOptimizer(0.1)
    pairs = optimizer.compute_gradients(loss)
    fetches = {variable.op.name: grad for grad, variable in pairs}, optimizer.apply_gradients(pairs)
    sess = local_session(devices=devices(2), strategy=df.distribute.MirroredStrategy())
    actual, _ = sess.run(fetches, {model.inputs["images"]: x})
    assert actual.keys() == expected.keys()
    for name, grad in expected.items():
        assert np.linalg.norm(actual[name] - grad) < 1e-3 * np.linalg.norm(grad), name
    mean = sess.run(model.tensor("layer4.1.bn2.running_mean"))
    np.testing.assert_allclose(mean, theirs.layer4[1].bn2.running_mean.numpy(), 1e-3, 1e-5)
