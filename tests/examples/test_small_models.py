import functools
import re
import runpy
import sys
from pathlib import Path

import mlxtend.data
import pytest

import dataflow as df
from workers.session import LocalSession

EXAMPLES = Path(__file__).parents[2] / "examples"
digits = functools.cache(mlxtend.data.mnist_data)


@pytest.fixture(
    params=[(1, "numpy"), (2, "numpy"), pytest.param((2, None), marks=pytest.mark.long)],
    ids=["one", "two", "opencl"],
)
def run(request, monkeypatch, capsys):
    """Runs an example on threads and NumPy to save compiling, and once as a user would."""
    count, driver = request.param

    def on_threads(devices, strategy):
        assert devices == count
        numpy = df.LogicalDevice("CPU", driver="numpy")
        return LocalSession(devices=[numpy] * devices, strategy=strategy)

    def run(name, *arguments):
        more = ["--devices", "2"] if count == 2 else []
        monkeypatch.setattr(sys, "argv", [name, *arguments, *more])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    if driver:
        monkeypatch.setattr(df, "Session", on_threads)
    monkeypatch.setattr(mlxtend.data, "mnist_data", digits)
    return run


@pytest.mark.parametrize(
    ("name", "least"),
    [("logistic_regression.py", 93), ("nearest_neighbour.py", 93), ("echo_rnn.py", 99)],
)
def test_it_reaches_its_accuracy(name, least, run):
    (accuracy,) = re.findall(r"Test accuracy: (\S+)%", run(name))
    assert float(accuracy) >= least


def test_the_transformer_learns_and_writes(run):
    *_, score, written = run("char_transformer.py", "--steps", "100").splitlines()
    # Letters' frequencies alone give 2.88. Under 1 could only come from seeing the answer.
    assert 1 < float(re.match(r"Test loss: (\S+)", score)[1]) < 2.7
    assert written.startswith("the value of") and len(written) == 212
    assert 20 < len(written.split()) < 70
