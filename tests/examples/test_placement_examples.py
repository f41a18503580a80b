import re
import runpy
import sys
from pathlib import Path

EXAMPLES = Path(__file__).parents[2] / "examples"


def run(name, monkeypatch, capsys):
    """In this process, which has Ray running already."""
    monkeypatch.setattr(sys, "argv", [name])
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    return capsys.readouterr().out


def test_multigpu_matmul(monkeypatch, capsys):
    printed = run("multigpu_matmul.py", monkeypatch, capsys)
    assert printed.count("It is pinned to") == printed.count("Chosen by cost") == 2
    assert "Both give the same sum." in printed


def test_model_parallel(monkeypatch, capsys):
    printed = run("model_parallel.py", monkeypatch, capsys)
    assert "One device refuses it" in printed
    assert len(re.findall(r"device:[CG]PU:\d: layer", printed)) == 2
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", printed)]
    assert losses[-1] < losses[0] / 10
