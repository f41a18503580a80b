import numpy as np
import onnx
import pytest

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


def relocate(path, location):
    model = onnx.load(path, load_external_data=False)
    for entry in (x for tensor in model.graph.initializer for x in tensor.external_data):
        entry.value = location if entry.key == "location" else entry.value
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
