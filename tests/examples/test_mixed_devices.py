import re

from tests.examples.test_placement_examples import run


def test_mixed_devices(monkeypatch, capsys):
    printed = run("mixed_devices.py", monkeypatch, capsys)
    shares = re.findall(r"\((\w+)\) takes (\d+) rows", printed)
    assert len(shares) == 2 and sum(int(rows) for _, rows in shares) == 256
    assert len({driver for driver, _ in shares}) == 2
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", printed)]
    assert losses[-1] < losses[0] / 10
