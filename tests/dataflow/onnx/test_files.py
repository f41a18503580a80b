import contextlib
import random

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import dataflow as df
from tests.dataflow.onnx.runtime import on_onnxruntime
from tests.dataflow.onnx.small import classifier, images, model_of


@pytest.fixture
def split(tmp_path):
    """A model whose weights are in a file beside it."""
    (tmp_path / "model").mkdir()
    path = tmp_path / "model" / "m.onnx"
    onnx.save(classifier(), path, save_as_external_data=True, location="data", size_threshold=64)
    return path


def relocate(path, value, key="location"):
    model = onnx.load(path, load_external_data=False)
    for entry in (x for tensor in model.graph.initializer for x in tensor.external_data):
        entry.value = value if entry.key == key else entry.value
    path.write_bytes(model.SerializeToString())


def assert_loads(path, run):
    model = df.onnx.load(path)
    (expected,) = on_onnxruntime(classifier(), {"x": images(2)})
    np.testing.assert_allclose(
        run(model.outputs["y"], {model.inputs["x"]: images(2)}), expected, 1e-4
    )


def test_external_data_is_read(split, run):
    assert_loads(split, run)


def test_a_model_and_its_data_may_both_be_links_into_one_folder(split, tmp_path, run):
    (tmp_path / "snapshot").mkdir()
    for name in ("m.onnx", "data"):
        (tmp_path / "snapshot" / name).symlink_to(split.with_name(name))
    assert_loads(tmp_path / "snapshot" / "m.onnx", run)


@pytest.mark.parametrize("way", ["relative", "absolute", "link", "linked folder"])
def test_external_data_outside_the_folder_is_refused(split, tmp_path, way):
    outside = split.with_name("data").rename(tmp_path / "data")
    split.with_name("link").symlink_to(outside)
    split.with_name("up").symlink_to(tmp_path)
    ways = {"relative": "../data", "absolute": str(outside), "linked folder": "up/data"}
    relocate(split, ways.get(way, "link"))
    with pytest.raises(df.errors.InvalidArgumentError, match="outside its folder"):
        df.onnx.load(split)


def test_external_data_that_is_short_or_missing(split):
    data = split.with_name("data")
    data.write_bytes(data.read_bytes()[:-4])
    with pytest.raises(df.errors.DataLossError, match="ends before"):
        df.onnx.load(split)
    data.unlink()
    with pytest.raises(df.errors.NotFoundError, match="data"):
        df.onnx.load(split)
    with pytest.raises(df.errors.InvalidArgumentError, match="path"):
        df.onnx.load(onnx.load(split, load_external_data=False))


@pytest.mark.parametrize(
    ("key", "value"), [("offset", 10**30), ("offset", -1), ("length", 10**12), ("length", "x")]
)
def test_an_impossible_range_of_external_data(split, key, value):
    relocate(split, str(value), key)
    with pytest.raises(df.errors.DataLossError, match=r"m\.onnx is damaged"):
        df.onnx.load(split)


def test_external_data_needs_no_length(split, run):
    model = onnx.load(split, load_external_data=False)
    for tensor in model.graph.initializer:
        assert all(x.key == "length" for x in tensor.external_data[2:])
        del tensor.external_data[2:]
    split.write_bytes(model.SerializeToString())
    assert_loads(split, run)


def test_nodes_may_be_out_of_order_but_not_in_a_cycle(tmp_path, run):
    model, nodes = classifier(), classifier().graph.node
    del model.graph.node[:]
    model.graph.node.extend(nodes[::-1])
    assert_loads(model, run)
    assert model.graph.node[0].output == ["y"]
    model.graph.node[-1].input[0] = "y"
    with pytest.raises(df.errors.InvalidArgumentError, match="topologically"):
        df.onnx.load(model)


def test_changed_bytes_raise_only_our_errors(tmp_path):
    text = """m (float[1, 4, 2, 2] x) => (float[1, 1, 4, 4] y) {
        a = DepthToSpace <blocksize = 2> (x)
        b = Conv <strides = [1, 1]> (a, w)
        y = Reshape(b, shape) }"""
    whole = model_of(text, w=(1, 1, 1, 1), shape=np.array([1, 1, 4, 4])).SerializeToString()
    choose = random.Random(0).choice
    for at in range(len(whole)):
        changed = whole[:at] + bytes([choose([0, 1, 7, 127, 255])]) + whole[at + 1 :]
        (tmp_path / "m.onnx").write_bytes(changed)
        with contextlib.suppress(df.errors.DataflowError):
            df.onnx.load(tmp_path / "m.onnx")
    with pytest.raises(df.errors.InvalidArgumentError, match="DepthToSpace 'a'"):
        df.onnx.load(model_of(text.replace("= 2>", "= 0>"), w=(1,) * 4, shape=np.array([16])))


def test_a_small_file_cannot_ask_for_much_memory_or_time():
    text = "m (float[1, 1, 1] x) => (float[1, 1, 1] y) { y = %s }"
    sparse, parts = model_of(text % "Add(x, s)"), (np.float32([1]), np.int64([0]))
    values, indices = (numpy_helper.from_array(part, "s") for part in parts)
    sparse.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [10**10]))
    for model in (sparse, model_of(text % "LRN <size = 1000000000> (x)")):
        with pytest.raises(df.errors.InvalidArgumentError, match="past the limit"):
            df.onnx.load(model)


def test_a_pointer_in_a_models_place_is_recognised(tmp_path):
    (tmp_path / "m.onnx").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(df.errors.DataLossError, match="git lfs pull"):
        df.onnx.load(tmp_path / "m.onnx")


def test_a_damaged_file_is_named(tmp_path):
    whole, short, loose = classifier().SerializeToString(), classifier(), classifier()
    short.graph.initializer[0].raw_data += b"more"
    loose.graph.node[1].input[0] = "nowhere"
    cuts = [whole[:end] for end in range(0, len(whole), 37)]
    for content in (*cuts, b"<html>", short.SerializeToString(), loose.SerializeToString()):
        (tmp_path / "bad.onnx").write_bytes(content)
        with pytest.raises(df.errors.DataLossError, match=r"bad\.onnx is damaged"):
            df.onnx.load(tmp_path / "bad.onnx")


def test_what_is_no_file(tmp_path):
    with pytest.raises(df.errors.NotFoundError, match="absent"):
        df.onnx.load(tmp_path / "absent.onnx")
    with pytest.raises(df.errors.InvalidArgumentError, match="not a file"):
        df.onnx.load(tmp_path)
    with pytest.raises(TypeError, match="path"):
        df.onnx.load(3)


def test_unknown_operators_are_listed_and_leave_no_variables():
    model = model_of(
        "m (float[2] x) => (float[2] y) { a = Add(x, w) b = Novel(a) y = Newer(b) }", w=(2,)
    )
    with pytest.raises(df.errors.UnimplementedError, match=r"(?s)Newer.*Novel"):
        df.onnx.load(model)
    assert df.global_variables() == []
