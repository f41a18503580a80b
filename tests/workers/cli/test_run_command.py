import contextlib

import numpy as np
import onnx
import pytest

import dataflow as df
from tests.dataflow.onnx.small import model_of
from workers.cli import main
from workers.cli.run import _read
from workers.session import LocalSession

A, B = np.float32([[1, 2]]), np.float32([[5, 7]])


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    def on_numpy(devices, **options):
        chosen = [df.LogicalDevice("CPU", driver="numpy")] * (devices or 1)
        return LocalSession(devices=chosen, **options)

    monkeypatch.setattr(df, "Session", on_numpy, raising=False)
    monkeypatch.chdir(tmp_path)
    text = """m (float[1, 2] a, float[1, 2] b) => (float[1, 2] file, float[1, 2] y) {
        file = Sub(a, b)
        y = Mul(a, w) }"""
    onnx.save(model_of(text, w=np.float32([2, 3])), "m.onnx")
    for name, array in {"a": A, "b": B, "one": A, "two": B, "tall": np.vstack([A, B])}.items():
        np.save(name, array)
    np.savez("both", b=B, a=A)
    np.savez_compressed("in order", A, B)
    np.save("é=1", np.asfortranarray(A, ">f8"))
    np.save("objects", np.array([{}]), allow_pickle=True)
    np.save("words", np.array([["x", "y"]]))
    (tmp_path / "cut.npz").write_bytes((tmp_path / "both.npz").read_bytes()[:100])


@pytest.mark.parametrize(
    "given",
    [
        ["both.npz"],
        ["in order.npz"],
        ["b.npy", "a.npy"],
        ["one.npy", "two.npy"],
        ["b=two.npy", "é=1.npy"],
        ["--devices", "1", "a=é=1.npy", "b.npy"],
    ],
)
def test_it_writes_the_outputs_and_reports_latency(given, capsys):
    assert main(["run", "m.onnx", *given]) == 0
    np.testing.assert_equal(dict(np.load("outputs.npz")), {"file": A - B, "y": A * [2, 3]})
    assert "Latency over 10 runs: median" in capsys.readouterr().out


def test_an_inputs_name_may_have_any_letters():
    onnx.save(
        model_of('m (float[1, 2] "a/b=c:0") => (float[1, 2] "y/z") { "y/z" = Neg("a/b=c:0") }'),
        "n.onnx",
    )
    assert main(["run", "n.onnx", "a/b=c:0=a.npy"]) == 0
    np.testing.assert_equal(dict(np.load("outputs.npz")), {"y/z": -A})


@pytest.mark.parametrize("name", ["a.npy", "in order.npz"])
def test_changed_bytes_raise_only_our_errors(name, tmp_path):
    whole = (tmp_path / name).read_bytes()
    for at in range(len(whole)):
        (tmp_path / name).write_bytes(whole[:at] + bytes([whole[at] ^ 9]) + whole[at + 1 :])
        with contextlib.suppress(df.errors.DataLossError):
            _read(tmp_path / name)


def test_it_takes_devices_a_logdir_and_another_batch(tmp_path, capsys):
    options = "--devices 2 --logdir log --dynamic-batch --repeat 0 -o out.npz"
    assert main(["run", "m.onnx", "tall.npy", "tall.npy", *options.split()]) == 0
    np.testing.assert_array_equal(np.load("out.npz")["y"], [[2, 6], [10, 21]])
    assert "CPU:1" in capsys.readouterr().out
    assert main(["report", "log", "-o", "report.html"]) == 0


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("absent.onnx", "no file absent.onnx"),
        ("a.npy", "a.npy is a NumPy .npy file"),
        ("m.onnx a.npy", "No array is given for 'b'"),
        ("m.onnx both.npz one.npy", "Too many"),
        ("m.onnx both.npz a.npy", "'a' is given twice"),
        ("m.onnx c=a.npy", "'c' is no input"),
        ("m.onnx absent.npy", "no file absent.npy"),
        ("m.onnx objects.npy", "plain arrays"),
        ("m.onnx cut.npz", "cut.npz is damaged"),
        ("m.onnx tall.npy b.npy", "--dynamic-batch"),
        ("m.onnx words.npy b.npy", "'a'"),
        ("m.onnx both.npz -o absent/out.npz", "Cannot write"),
        ("m.onnx", "No array is given for 'a'"),
        ("m.onnx both.npz -o ./both.npz", "would replace both.npz"),
        ("m.onnx both.npz -o m.onnx", "would replace m.onnx"),
        ("m.onnx both.npz -o out.npy", "2 outputs"),
        ("m.onnx both.npz --repeat -1", "--repeat"),
    ],
)
def test_a_mistake_gets_one_line(arguments, complaint, capsys):
    assert main(["run", *arguments.split()]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert complaint in line
