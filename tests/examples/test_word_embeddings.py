import re
import runpy
import sys
from pathlib import Path

import dataflow as df
from workers.session import LocalSession

EXAMPLE = Path(__file__).parents[2] / "examples" / "word_embeddings.py"


def test_it_learns_with_a_sharded_table(monkeypatch, capsys):
    def on_threads(devices, strategy):
        numpy = df.LogicalDevice("CPU", driver="numpy")
        return LocalSession(devices=[numpy] * len(devices), strategy=strategy)

    monkeypatch.setattr(df, "Session", on_threads)
    monkeypatch.setattr(sys, "argv", [EXAMPLE.name, "--steps", "400"])
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    printed = capsys.readouterr().out
    assert "each hold some of its rows" in printed and "nearest to loop: " in printed
    sizes = re.search(r"hold (\d+) bytes and a step moves (\d+)", printed.replace(",", ""))
    assert int(sizes[2]) < int(sizes[1]) / 2
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", printed)]
    assert losses[-1] < 0.9 * losses[0]
