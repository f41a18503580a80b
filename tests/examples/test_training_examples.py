import re
import runpy
import signal
import subprocess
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


@pytest.mark.long
def test_fashion_reaches_ninety_percent_over_a_ctrl_c_and_a_second_device(tmp_path):
    command = [sys.executable, "-u", str(EXAMPLES / "fashion_cnn.py"), "--output", str(tmp_path)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, **pipes) as first:
        assert first.stdout.readline().startswith("Epoch 1/3"), first.stdout.read()
        first.send_signal(signal.SIGINT)
        assert "KeyboardInterrupt: Saved" in first.stdout.read()
    printed = subprocess.run([*command, "--devices", "2"], check=True, **pipes).stdout
    assert printed.startswith("Resuming") and "Epoch 1/3" not in printed
    assert float(re.search(r"Test accuracy: (\S+)%", printed)[1]) >= 90
