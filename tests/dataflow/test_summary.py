"""Summaries, as TensorBoard's own reader finds them."""

import io
import subprocess
import sys
import wave

import numpy as np
import pytest
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import dataflow as df


@pytest.fixture
def written(local_session, tmp_path):
    def write(feeds=None):
        with df.summary.FileWriter(tmp_path) as writer:
            writer.add_summary(local_session().run(df.summary.merge_all(), feeds), np.int64(7))
        return EventAccumulator(str(tmp_path)).Reload()

    return write


def test_scalars_are_named_as_ops_are(written):
    with df.name_scope("層 <b>"):
        df.summary.scalar("loss", df.constant([2.5]))
        df.summary.scalar("loss", 3)
    df.summary.scalar("w:0", True)
    df.summary.scalar("rate", 0.5, family="tuning")
    df.summary.scalar("apart", 1, collections=["other"])
    events = written()
    assert {tag: events.Scalars(tag)[0].value for tag in events.Tags()["scalars"]} == {
        "層 <b>/loss": 2.5, "層 <b>/loss_1": 3, "w_0": 1, "tuning/tuning/rate": 0.5,
    }  # fmt: skip
    assert events.Scalars("w_0")[0].step == 7


def test_a_histogram_counts_the_finite_values(written):
    values = np.float32([*np.random.default_rng(0).normal(size=500), 0, 1e30])
    df.summary.histogram("some", np.append(values, [np.nan, np.inf]))
    df.summary.histogram("none", [np.nan])
    events = written()
    some = events.Histograms("some")[0].histogram_value
    assert (some.num, some.min, some.max) == (502, values.min(), values.max())
    below = [np.sum(np.float64(values) < limit) for limit in some.bucket_limit]
    assert np.cumsum(some.bucket).tolist() == below
    assert events.Histograms("none")[0].histogram_value.num == 0
    assert [events.Scalars(f"{tag}/not_finite")[0].value for tag in ("some", "none")] == [2, 1]


def test_images_are_scaled_one_by_one(written):
    x = df.placeholder(df.float32, [None, 1, 3, 1])
    df.summary.image("grey", x, max_outputs=2)
    df.summary.image("colour", np.uint8([[[[1, 2, 3]]]]), max_outputs=1)
    events = written({x: np.reshape([[0, 1, 4], [-2, 0, 1], [9, 9, 9]], (3, 1, 3, 1))})
    pictures = {tag: events.Images(tag)[0].encoded_image_string for tag in events.Tags()["images"]}
    assert {tag: np.ravel(Image.open(io.BytesIO(x))).tolist() for tag, x in pictures.items()} == {
        "grey/image/0": [0, 63, 255], "grey/image/1": [1, 128, 191], "colour/image": [1, 2, 3],
    }  # fmt: skip


def test_audio_is_a_wave_file(written):
    df.summary.audio("clip", np.float32([[0, 0.5, -3, np.nan]]), 8000)
    with wave.open(io.BytesIO(written().Audio("clip/audio/0")[0].encoded_audio_string)) as file:
        assert (file.getframerate(), file.getnchannels()) == (8000, 1)
        assert np.frombuffer(file.readframes(9), np.int16).tolist() == [0, 16384, -32768, 0]


def test_text_is_strings_or_numbers(written):
    df.summary.text("notes", "**層**")
    df.summary.text("table", df.constant([[1, 2]]))
    events = written()
    notes, table = (events.Tensors(tag)[0].tensor_proto for tag in ("notes", "table"))
    assert notes.string_val == ["**層**".encode()]
    assert (table.string_val, [x.size for x in table.tensor_shape.dim]) == ([b"1", b"2"], [1, 2])
    assert events.SummaryMetadata("notes").plugin_data.plugin_name == "text"


def test_a_summary_nests_among_other_fetches(local_session):
    assert df.summary.merge_all() is None
    x = df.placeholder(df.float32)
    summary = df.summary.scalar("x", x)
    with local_session() as sess:
        assert sess.run({"a": [summary], "b": x}, {x: 2}) == {"a": [summary.eval({x: 2})], "b": 2}
        with pytest.raises(df.errors.InvalidArgumentError):
            sess.run(summary, {x: [1, 2]})


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda: df.summary.scalar("s", [1, 2]), r"summary.scalar 's' \(test_summary.py"),
        (lambda: df.summary.scalar(df.constant(1), "s"), "first argument is its name"),
        (lambda: df.summary.image("s", np.ones((1, 2, 2, 2), np.float32)), "channels"),
        (lambda: df.summary.image("s", np.ones((1, 2, 2, 1), np.int32)), "floats or uint8"),
        (lambda: df.summary.image("s", np.ones((1, 2, 2, 1), np.uint8), 0), "max_outputs"),
        (lambda: df.summary.audio("s", [0.0], 8000), "frames"),
        (lambda: df.summary.audio("s", [[0.0]], 0), "sample_rate"),
        (lambda: df.summary.merge([df.constant(1)]), "Only summaries"),
    ],
)
def test_mistakes_are_found_while_building(build, words):
    with pytest.raises(df.errors.InvalidArgumentError, match=words):
        build()


def test_a_writer_refuses_what_is_not_a_summary(tmp_path):
    writer = df.summary.FileWriter(tmp_path)
    for arguments in [
        (df.summary.scalar("s", 1),),
        (b"\xff",),
        (b"\n\x05\n",),
        (b"", 1.5),
        (b"", 2**63),
    ]:
        with pytest.raises(df.errors.InvalidArgumentError):
            writer.add_summary(*arguments)
    writer.close()
    with pytest.raises(ValueError, match="closed"):
        writer.add_summary(b"")


def test_a_writer_takes_numbers_as_pytorchs_does(tmp_path):
    with df.summary.FileWriter(tmp_path) as writer:
        for step, number in enumerate([2, np.float32([0.5]), -1e300], -1):
            writer.add_scalar("loss", number, step)
        for arguments in [(1.0, "loss"), ("loss", "1"), ("loss", np.ones(2))]:
            with pytest.raises(df.errors.InvalidArgumentError, match="add_scalar"):
                writer.add_scalar(*arguments)
    found = EventAccumulator(str(tmp_path)).Reload().Scalars("loss")
    assert [(x.step, x.value) for x in found] == [(-1, 2), (0, 0.5), (1, -np.inf)]


def test_building_a_summary_imports_nothing_heavy():
    program = "import sys, dataflow as df; df.summary.scalar('s', 1); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert {"tensorboardX", "PIL", "placement", "google.protobuf"}.isdisjoint(loaded)
