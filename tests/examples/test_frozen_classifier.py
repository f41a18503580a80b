import re
import runpy
import sys
from pathlib import Path

from threadpoolctl import threadpool_limits

import dataflow as df
from workers.session import LocalSession

EXAMPLE = Path(__file__).parents[2] / "examples" / "frozen_classifier.py"


def test_it_reads_a_digit_that_it_has_not_seen(monkeypatch, capsys):
    def on_threads(devices=1, strategy=None):
        numpy = df.LogicalDevice("CPU", driver="numpy")
        return LocalSession(devices=[numpy] * devices, strategy=strategy)

    monkeypatch.setattr(df, "Session", on_threads)
    monkeypatch.setattr(sys, "argv", [EXAMPLE.name, "--devices", "2"])
    with threadpool_limits(1):
        runpy.run_path(str(EXAMPLE), run_name="__main__")
    found = re.search(r"three.png shows a 3, with probability (\S+)", capsys.readouterr().out)
    assert float(found[1]) > 0.8
