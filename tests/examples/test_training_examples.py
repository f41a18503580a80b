import re
import runpy
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize(
    "arguments", [pytest.param([], marks=pytest.mark.long), ["--devices", "2"]], ids=["one", "two"]
)
@pytest.mark.parametrize(("name", "least"), [("iris_rmsprop.py", 93), ("mnist_five_layers.py", 92)])
def test_it_reaches_its_accuracy(name, least, arguments, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [name, *arguments])
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    (accuracy,) = re.findall(r"Test accuracy: (\S+)%", capsys.readouterr().out)
    assert float(accuracy) >= least
