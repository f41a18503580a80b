"""The page states every limit. Input at a limit is taken, and input past it is refused by name.

The limits of kernels and of ONNX models are tested with those.
"""

import csv
import io
import json
import re
import struct
import zlib
from dataclasses import replace
from functools import reduce
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import dataflow as df
from dataflow.support import limits
from dataflow.train import checkpoints
from placement.placer.search.files import parse
from workers.cli import main

ROOT = Path(__file__).parents[3]
LIMITS = {name: x for name, x in vars(limits).items() if isinstance(x, limits.Limit)}
NUMPY = df.LogicalDevice("CPU", driver="numpy")


def refused(limit):
    words = re.escape(f"past the limit of {limit.most:,} {limit.unit}")
    return pytest.raises(df.errors.InvalidArgumentError, match=words)


@pytest.fixture
def lowered(monkeypatch):
    """For a limit that would take gigabytes to reach."""

    def lower(name, most):
        monkeypatch.setattr(limits, name, replace(LIMITS[name], most=most))
        return getattr(limits, name)

    return lower


def nested(depth, leaf):
    return reduce(lambda inner, level: {"a": inner} if level % 2 else [inner], range(depth), leaf)


def problem(devices=1, nodes=1, **notes):
    listed = [{"name": str(x), "cost": [1] * devices} for x in range(nodes)]
    fields = {"devices": [{"name": str(x)} for x in range(devices)], "nodes": listed, "edges": []}
    return json.dumps(fields | notes).encode()


def test_the_page_states_each_limit():
    rows = re.findall(r"^\| ([0-9,]+) \| (.+?) \|", (ROOT / "docs/limits.md").read_text(), re.M)
    assert sorted(rows) == sorted((f"{x.most:,}", x.unit) for x in LIMITS.values())


def test_ops(lowered, graph):
    limit, x = lowered("OPS", 3), df.placeholder(df.float32)
    df.exp(df.exp(x))
    with refused(limit):
        df.exp(x)
    assert len(graph.get_operations()) == 3
    with refused(limit):
        parse(problem(nodes=4))


def test_rank(run):
    shape = (1,) * 30 + (2, 3)
    x, free = df.placeholder(df.float32, shape), df.placeholder(df.float32)
    (slope,) = df.gradients(df.reduce_sum(df.transpose(x) * df.transpose(x), 0), x)
    np.testing.assert_array_equal(run(slope, {x: np.ones(shape)}), np.full(shape, 2))
    for excess in (
        lambda: df.expand_dims(x, 0),
        lambda: df.constant(np.ones((1,) * 33)),
        lambda: df.placeholder(df.float32, [None] * 33),
        lambda: run(free, {free: np.ones((1,) * 33)}),
    ):
        with refused(limits.RANK):
            excess()


def test_tensor_bytes(run):
    df.zeros([2**23, 2**23])
    size = df.placeholder(df.int64, [])
    for excess in (
        lambda: df.zeros([2**23, 2**23 + 1]),
        lambda: df.zeros([2**70, 0]),
        lambda: df.placeholder(df.uint8, [None, 2**48 + 1]),
        lambda: run(df.reduce_sum(df.ones([size, size])), {size: 2**32}),
    ):
        with refused(limits.TENSOR_BYTES):
            excess()


@pytest.mark.parametrize("is_known", [True, False])
def test_a_size_never_wraps(run, is_known):
    length = df.placeholder(df.int64, [])
    x = df.ones([2**32 + 1 if is_known else length])
    wide = [df.size(x, out_type=df.int64), df.shape(x, out_type=df.int64)[0]]
    assert run(wide, {length: 2**32 + 1}) == [2**32 + 1] * 2
    for narrow in (df.size, df.shape, lambda x: df.argmax(x, output_type=df.int32)):
        with pytest.raises(df.errors.InvalidArgumentError, match="int32 cannot hold 4,294,967,29"):
            run(narrow(x), {length: 2**32 + 1})


def test_devices(local_session):
    assert len(parse(problem(2048)).devices) == 2048
    for excess in (
        lambda: parse(problem(2049)),
        lambda: local_session(devices=10**12),
        lambda: local_session(devices=[NUMPY] * 2049),
    ):
        with refused(limits.DEVICES):
            excess()


def test_nesting(local_session, tmp_path):
    x, session, saver = df.Variable(1), local_session(devices=[NUMPY]), df.train.Saver()
    assert session.run(nested(64, x)) == nested(64, 1)
    path = saver.save(session, tmp_path / "model", metadata=nested(64, 1))
    assert saver.restore(session, path) == nested(64, 1)
    loop = []
    loop += [loop, loop]
    for excess in (
        lambda: session.run(nested(65, x)),
        lambda: session.run(loop),
        lambda: saver.save(session, path, metadata=nested(65, 1)),
        lambda: saver.save(session, path, metadata=loop),
        lambda: df.data.Dataset.from_tensors(reduce(lambda x, _: (x,), range(5000), 1)),
        lambda: df.cond(x > 0, lambda: loop, lambda: loop),
        lambda: parse(problem(note=nested(65, 1))),
        lambda: parse(b"[" * 100_000),
    ):
        with refused(limits.NESTING):
            excess()


def test_control_flow(local_session, tmp_path):
    def doubled(depth, x):
        return df.cond(x > 0, lambda: doubled(depth - 1, x), lambda: x) if depth else 2 * x

    x = df.placeholder(df.float32, [])
    df.saved_model.save(local_session(devices=[NUMPY]), tmp_path, {"x": x}, {"y": doubled(64, x)})
    y = df.saved_model.load(tmp_path, {"x": x}).outputs["y"]
    assert local_session(devices=[NUMPY]).run([y, *df.gradients(y, x)], {x: 3}) == [6, 2]
    with refused(limits.CONTROL_FLOW):
        doubled(65, x)


def test_json_bytes(tmp_path, capsys):
    file = tmp_path / "checkpoints.json"
    with file.open("wb") as sparse:
        sparse.truncate(limits.JSON_BYTES.most + 1)
    with refused(limits.JSON_BYTES):
        df.train.latest_checkpoint(tmp_path)
    assert main(["place", str(file)]) == 1
    assert limits.JSON_BYTES.unit in capsys.readouterr().err
    file.unlink()


def test_a_checkpoint_s_header(lowered, local_session, tmp_path):
    variables = [df.Variable(np.zeros((1,) * rank), name=f'é"{rank}') for rank in range(3)]
    session, saver = local_session(devices=[NUMPY]), df.train.Saver(variables)
    file = Path(saver.save(session, tmp_path / "model", metadata='"é' * 99) + ".safetensors")
    whole = file.read_bytes()
    with refused(lowered("CHECKPOINT_HEADER", struct.unpack_from("<Q", whole)[0] - 1)):
        saver.save(session, tmp_path / "model", metadata='"é' * 99)
    assert file.read_bytes() == whole


def test_idx_bytes(tmp_path):
    (tmp_path / "images").write_bytes(b"\0\0\x08\x02" + struct.pack(">II", 2**18, 2**18 + 1))
    with refused(limits.IDX_BYTES):
        df.data.Dataset.from_idx(tmp_path / "images")


@pytest.mark.filterwarnings("ignore:::PIL")
@pytest.mark.parametrize("height", [17_501, 2**31 - 1])
def test_pixels(height, run, tmp_path):
    Image.new("L", (1, 1)).save(file := io.BytesIO(), "PNG")
    header = b"IHDR" + struct.pack(">II", 10_000, height) + file.getvalue()[24:29]
    png = (
        file.getvalue()[:12] + header + struct.pack(">I", zlib.crc32(header)) + file.getvalue()[33:]
    )
    (tmp_path / "cats").mkdir()
    (tmp_path / "cats" / "vast.png").write_bytes(png)
    with refused(limits.PIXELS):
        run(df.io.decode_png(png))
    with refused(limits.PIXELS):
        list(df.data.Dataset.from_image_folder(tmp_path, (2, 2)))


def test_the_frames_of_an_animation_add_up(lowered, run):
    first, *rest = (Image.new("L", (4, 5), shade) for shade in range(3))
    first.save(file := io.BytesIO(), "GIF", save_all=True, append_images=rest)
    limit = lowered("PIXELS", 59)
    assert run(df.io.decode_image(file.getvalue(), expand_animations=False)).shape == (5, 4, 3)
    with refused(limit):
        run(df.io.decode_image(file.getvalue()))


def test_a_line(lowered, tmp_path):
    (tmp_path / "text").write_text("x" * 9 + "\n" + "x" * 11)
    lines = iter(df.data.TextLineDataset(tmp_path / "text"))
    limit = lowered("LINE", 10)
    assert next(lines) == b"x" * 9
    with refused(limit):
        next(lines)


def test_a_field(tmp_path):
    file, before = tmp_path / "texts.csv", csv.field_size_limit(1 << 17)
    file.write_text(f"label,text\n1,{'x' * 200_000}\n")
    assert len(next(iter(df.data.Dataset.from_csv(file)))["text"]) == 200_000
    file.write_text(f'label,text\n1,"{"x" * (limits.FIELD.most + 1)}\n')
    with refused(limits.FIELD):
        df.data.Dataset.from_csv(file)
    csv.field_size_limit(before)


@pytest.mark.long
def test_a_checkpoint_holds_a_tensor_past_32_bit_offsets(tmp_path):
    values = np.zeros(2**32 + 5, np.uint8)
    values[[0, 2**31, -1]] = 1, 2, 3
    checkpoints.write_alone(
        tmp_path / "vast", checkpoints.Contents({"a": values, "b": values[-2:]})
    )
    found = df.train.load_variable(tmp_path / "vast", "a")
    assert (found.shape, found[[0, 2**31, -1]].tolist()) == (values.shape, [1, 2, 3])
    assert df.train.load_variable(tmp_path / "vast", "b").tolist() == [0, 3]
    (tmp_path / "vast").unlink()
