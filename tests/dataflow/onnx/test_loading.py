"""The options for fine-tuning."""

import numpy as np
import pytest

import dataflow as df
from tests.dataflow.onnx.runtime import on_onnxruntime
from tests.dataflow.onnx.small import classifier, images, model_of
from tests.dataflow.oracle import Oracle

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


def test_equal_weights_that_pytorch_stored_once_are_trained_apart():
    old = """m (float[2, 3] x) => (float[2, 3] y) {
        second = Identity(first)
        h = Mul(x, first)
        y = Mul(h, second) }"""
    proto = model_of(old, first=(3,))
    assert names(df.onnx.load(proto, name="a").variables) == ["a/first"]
    proto.producer_name = "pytorch"
    assert names(df.onnx.load(proto, ["second"], name="b").trainable_variables) == ["b/second"]
    new = """m (float[2, 3] x) => (float[2, 3] y) {
        h = BatchNormalization(x, ones, zeros, zeros, ones)
        y = BatchNormalization(h, ones, zeros, zeros, ones) }"""
    model = df.onnx.load(model_of(new, ones=np.ones(3, "f"), zeros=np.zeros(3, "f")))
    assert len(model.variables) == 8
    assert names(model.trainable_variables) == ["ones", "y.bias", "y.scale", "zeros"]


def test_weights_whose_ops_would_share_a_name_are_chosen_apart():
    text = 'm (float[3] x) => (float[3] y) { y = Sum(x, "w:0", w_0) }'
    model = df.onnx.load(model_of(text, **{"w:0": (3,), "w_0": (3,)}), ["w_0"])
    assert [model.tensor(name).trainable for name in ("w:0", "w_0")] == [False, True]


def test_a_tensor_is_found_by_listing_or_from_its_nodes_name():
    model = df.onnx.load(classifier())
    assert model.tensor_names[-3:] == ["features", "dropped", "y"]
    assert all(isinstance(model.tensor(name), df.Tensor) for name in model.tensor_names)
    for wrong, right in (("first", "c"), ("feature", "features")):
        with pytest.raises(KeyError, match=f"Did you mean '{right}'"):
            model.tensor(wrong)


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


def test_wrong_options_are_explained():
    with pytest.raises(df.errors.NotFoundError, match="no weight named 'heads'"):
        df.onnx.load(classifier(), ["heads"])
    with pytest.warns(UserWarning, match="chose none"):
        df.onnx.load(classifier(), lambda name: name.startswith("layer4."))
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


def test_the_newer_exporters_metadata_tells_of_buffers_and_of_dropped_tensors():
    text = """m (float[3, 3] x) => (float[3, 3] y) {
        a = Add(x, positions)
        b = Add(a, cut)
        c = LayerNormalization(b, "one.weight", "one.bias")
        d = LayerNormalization(c, "one.weight", "one.bias")
        e = LayerNormalization(d, "one.weight", "one.bias")
        y = MatMul(e, turned) }"""
    shapes = dict.fromkeys(["positions", "cut", "one.weight", "one.bias"], (3,))
    proto = model_of(text, turned=(3, 3), **shapes)
    parameters = ["one.weight", "one.bias", "two.weight", "two.bias", "head.weight"]
    signature = [f"p_{x.replace('.', '_')}: PARAMETER target='{x}'" for x in parameters]
    signature += [f"b_{x}: BUFFER target='{x}' persistent=True" for x in ("positions", "long")]
    key = "pkg.torch.export.ExportedProgram.graph_signature"
    proto.graph.metadata_props.add(key=key, value="\n".join(signature))
    for name, source in {"cut": "long", "turned": "head.weight"}.items():
        folded = proto.graph.value_info.add(name=name).metadata_props
        folded.add(key="pkg.onnxscript.optimizer.folded_from", value=f"['{source}', 'val_0']")
    for node, layer in zip(proto.graph.node[2:5], ["one", "two", "two"], strict=True):
        call = f"%norm = call_function(args = (%x, [3], %p_{layer}_weight, %p_{layer}_bias))"
        node.metadata_props.add(key="pkg.torch.onnx.fx_node", value=call)

    model = df.onnx.load(proto)
    assert names(model.trainable_variables) == sorted([*parameters[:4], "turned"])
    feeds = {"x": np.eye(3, dtype=np.float32)}
    ours = Oracle().run(model.outputs["y"], {model.inputs["x"]: feeds["x"]})
    np.testing.assert_allclose(ours, on_onnxruntime(proto, feeds)[0], 1e-4, 1e-5)
    assert names(df.onnx.load(proto, ["positions"], name="b").trainable_variables) == [
        "b/positions"
    ]


def test_the_older_exporters_copies_of_a_weight_are_trained_as_one():
    text = """m (int64[3] x) => (float[3, 7] y) {
        "onnx::MatMul_2" = Identity("onnx::MatMul_1")
        "onnx::MatMul_3" = Identity("onnx::MatMul_1")
        a = Gather(table, x)
        ["/one/MatMul"] b = MatMul(a, "onnx::MatMul_1")
        ["/one_1/MatMul"] c = MatMul(b, "onnx::MatMul_2")
        ["/clone/MatMul"] d = MatMul(c, "onnx::MatMul_3")
        y = MatMul(d, "onnx::MatMul_4") }"""
    table = np.random.default_rng(1).normal(size=(7, 4)).astype(np.float32)
    proto = model_of(text, table=table, **{"onnx::MatMul_1": (4, 4), "onnx::MatMul_4": table.T})
    proto.producer_name = "pytorch"
    model, ids = df.onnx.load(proto), np.array([1, 5, 2])
    assert len(model.variables) == 3
    oracle, feeds = Oracle(), {model.inputs["x"]: ids}
    theirs = on_onnxruntime(proto, {"x": ids})[0]
    np.testing.assert_allclose(oracle.run(model.outputs["y"], feeds), theirs, 1e-4, 1e-5)
    oracle.run(df.train.GradientDescentOptimizer(0.1).minimize(model.outputs["y"] ** 2), feeds)
    first, again, clone, head = oracle.run([model.tensor(f"onnx::MatMul_{n}") for n in "1234"])
    np.testing.assert_array_equal(first, again)
    np.testing.assert_array_equal(head.T, oracle.run(model.tensor("table")))
    assert not np.allclose(first, clone)
    assert not np.allclose(head.T, table)
    apart = df.onnx.load(proto, ["table", "onnx::MatMul_4"], name="b")
    assert len(apart.trainable_variables) == 2


@pytest.mark.parametrize("name", [None, "net"])
def test_a_checkpoint_of_copies_that_were_trained_apart_is_never_half_restored(
    local_session, tmp_path, name
):
    table = np.random.default_rng(1).normal(size=(7, 4)).astype(np.float32)
    text = 'm (int64[3] x) => (float[3, 7] y) { a = Gather(table, x) y = MatMul(a, "onnx::M_1") }'
    proto = model_of(text, table=table, **{"onnx::M_1": table.T})
    proto.producer_name = "pytorch"

    def opened(trainable):
        with df.Graph().as_default():
            model = df.onnx.load(proto, trainable, name=name)
            session = local_session(devices=[df.LogicalDevice("CPU", driver="numpy")])
            return model, df.train.Saver(), session

    model, saver, session = opened(["table", "onnx::M_1"])
    for variable in model.variables:
        variable.load(np.ones(variable.shape), session)
    path = saver.save(session, tmp_path / "model")
    _, saver, session = opened(True)
    with pytest.raises(df.errors.InvalidArgumentError, match=r"onnx::M_1.*`trainable`"):
        saver.restore(session, path)
    saver.restore(session, saver.save(session, tmp_path / "tied"))
    model, saver, session = opened(["table", "onnx::M_1"])
    saver.restore(session, path)
    assert session.run(model.tensor("onnx::M_1")).sum() == 28


def test_the_older_exporters_evident_buffers_are_not_trained():
    angles = np.arange(4)[:, None] * [1, 0.01]
    waves = np.float32([np.sin(angles), np.cos(angles)])
    stored = {
        "pe": waves.transpose(1, 2, 0).reshape(1, 4, 4),
        "halves": np.hstack(waves),
        "mask": np.triu(np.full((4, 4), -np.inf, np.float32), 1),
        "running_var": (4,),
        "learnt": (4, 4),
        "identity": np.eye(4, dtype=np.float32),
        "zeros": np.zeros((4, 4), np.float32),
    }
    text = f"m (float[4, 4] x) => (float[1, 4, 4] y) {{ y = Sum(x, {', '.join(stored)}) }}"
    proto = model_of(text, **stored)
    proto.producer_name = "pytorch"
    assert names(df.onnx.load(proto).trainable_variables) == ["identity", "learnt", "zeros"]
