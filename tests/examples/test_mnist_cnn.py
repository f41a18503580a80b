import gzip
import importlib
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import dataflow as df
from workers.session import LocalSession


@pytest.fixture
def demo(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    return importlib.import_module("mnist_cnn")


@pytest.fixture
def main(demo, monkeypatch, tmp_path, capsys):
    """Runs the demo in this process, which has Ray running already."""

    def run(*arguments):
        monkeypatch.setattr(
            sys, "argv", ["mnist_cnn.py", "--output", str(tmp_path), *map(str, arguments)]
        )
        with df.Graph().as_default():
            return demo.main(), capsys.readouterr().out

    return run


def encoded(array):
    return bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.tobytes()


IMAGES = np.random.default_rng(0).integers(256, size=(200, 28, 28), dtype=np.uint8)
LABELS = np.arange(200, dtype=np.uint8) % 10


def write(folder, name="{part}-{kind}-idx{rank}-ubyte", pack=bytes):
    for part in "train", "t10k":
        for kind, array in ("images", IMAGES), ("labels", LABELS):
            path = folder / name.format(part=part, kind=kind, rank=array.ndim)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(pack(encoded(array)))
    return folder


@pytest.mark.parametrize("gpus", [0, pytest.param(2, marks=pytest.mark.long)])
def test_it_learns_the_digits_on_two_devices(main, tmp_path, simulated_gpus, gpus):
    simulated_gpus(gpus)
    status, printed = main("--epochs", 4)
    assert status == 0
    assert float(re.search(r"1,000 held-out images: ([\d.]+)%", printed)[1]) >= 96
    assert "examples/s" in printed
    assert f"dataflow dashboard {tmp_path}" in printed
    assert '"training_loss"' in next(tmp_path.rglob("*.jsonl")).read_text()
    assert len(re.findall(rf"{'G' if gpus else 'C'}PU:\d .* 32 ", printed)) == 2


def test_two_gpus_of_an_unfamiliar_driver_give_numpys_losses(demo, rusticl, tmp_path):
    """That driver is thousands of times slower than PoCL, so the digits are few and small."""
    for part, digits in zip(("train", "t10k"), demo.load(None), strict=True):
        images = np.ascontiguousarray(digits.images[:5, 3:25:3, 3:25:3])
        (tmp_path / f"{part}-images-idx3-ubyte").write_bytes(encoded(images))
        labels = digits.labels[:5].astype(np.uint8)
        (tmp_path / f"{part}-labels-idx1-ubyte").write_bytes(encoded(labels))
    command = [sys.executable, demo.__file__, "--data", tmp_path, "--epochs", "4"]
    done = subprocess.run(
        [*command, "--output", tmp_path], env=rusticl, capture_output=True, text=True, timeout=900
    )
    assert done.returncode == 0, done.stderr
    assert re.findall(r"GPU:\d +\S +(\w+)", done.stdout) == ["rusticl"] * 2

    digits, _ = demo.load(tmp_path)
    network = demo.Network(8, 8, int(digits.labels.max()) + 1, 4)
    with LocalSession(devices=[df.LogicalDevice("CPU", driver="numpy")]) as session:
        steps = (network.feeds(digits, rows) for rows in demo.batches(5, 4))
        expected = [session.run(network.training, feeds)[0] for feeds in steps]
    (events,) = tmp_path.rglob("events.out.*")
    logged = EventAccumulator(str(events)).Reload().Scalars("training_loss")
    np.testing.assert_allclose([x.value for x in logged], expected, rtol=1e-3)
    assert expected[-1] < expected[0]


def test_it_resumes_after_ctrl_c_to_the_same_weights(demo, main, tmp_path, monkeypatch):
    arguments = "--data", write(tmp_path / "noise"), "--epochs", 2

    def weights():
        (file,) = tmp_path.rglob("*.safetensors")
        return safetensors.numpy.load_file(file)

    main(*arguments)
    undisturbed, feeds, calls = weights(), demo.Network.feeds, iter(range(99))

    def interrupted(*given):
        if next(calls) == 5:
            raise KeyboardInterrupt
        return feeds(*given)

    monkeypatch.setattr(demo.Network, "feeds", interrupted)
    assert main(*arguments)[0] == 130
    assert "Resuming at step 5" in main(*arguments)[1]
    np.testing.assert_equal(weights(), undisturbed)


@pytest.mark.parametrize(
    ("name", "pack"),
    [
        ("{part}-{kind}-idx{rank}-ubyte.gz", gzip.compress),
        ("{part}-{kind}-idx{rank}-ubyte.gz", bytes),
        ("{part}-{kind}.idx{rank}-ubyte", bytes),
        ("{part}-{kind}-idx{rank}-ubyte/{part}-{kind}.idx{rank}-ubyte", bytes),
    ],
)
def test_idx_files_read_alike_however_they_were_unpacked(name, pack, demo, tmp_path):
    for part in demo.load(write(tmp_path, name, pack)):
        np.testing.assert_array_equal(part.images, IMAGES, strict=True)
        np.testing.assert_array_equal(part.labels, LABELS, strict=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pack": lambda data: data[:-1]}, "should hold 156,800 values, but has 156,799"),
        ({"pack": lambda data: gzip.compress(data)[:-20]}, "is damaged"),
        ({"pack": lambda data: b"<html>Not found</html>"}, "is not an IDX file"),
        ({"name": "{part}-{kind}.csv"}, "has no train-images"),
    ],
)
def test_bad_data_is_named(options, message, main, tmp_path, capsys):
    with pytest.raises(SystemExit):
        main("--data", write(tmp_path, **options))
    assert message in capsys.readouterr().err
