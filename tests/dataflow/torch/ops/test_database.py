"""A seeded sample of PyTorch's operator database, on OpenCL. `benchmarks.torch_ops` runs it all."""

import random
import re
from pathlib import Path

import pytest
import torch

from benchmarks import torch_ops
from benchmarks.torch_ops import ENTRIES, PASSED, judged, samples_of

# Each entry that does not pass on the device, then a colon, then its verdict.
_LINES = Path(__file__).with_name("not_passed.txt").read_text().splitlines()
NOT_PASSED = dict(line.split(": ") for line in _LINES)
# Entries with more samples than this take seconds each.
MOST_SAMPLES = 24


@pytest.mark.parametrize("seed", range(6))
def test_a_sample_of_the_entries(seed):
    names = sorted(ENTRIES)
    random.Random(0).shuffle(names)
    short = (name for name in names[seed::6] if len(samples_of(name)) <= MOST_SAMPLES)
    for name, _ in zip(short, range(10), strict=False):
        outcome = judged(name)
        assert outcome.verdict == NOT_PASSED.get(name, PASSED), f"{name}: {outcome.detail}"


def test_the_manual_gives_the_same_list():
    rows = torch_ops.PAGE.read_text().partition(torch_ops.HEADING)[2].splitlines()
    (passed,) = (row for row in rows if row.startswith("| Passed |"))
    assert set(re.findall(r"`(.+?)`", passed)) == ENTRIES.keys() - NOT_PASSED.keys()
    assert set(NOT_PASSED.values()) <= set(torch_ops.SOUND)


def test_a_wrong_operator_is_found(monkeypatch):
    from dataflow.torch import convert
    from dataflow.torch.registry import Converter

    find = convert._converter
    wrong = Converter(lambda call, x: x)
    monkeypatch.setattr(
        convert,
        "_converter",
        lambda op, *x: wrong if op is torch.ops.aten.neg.default else find(op, *x),
    )
    assert judged("neg", "numpy").verdict == "wrong"
