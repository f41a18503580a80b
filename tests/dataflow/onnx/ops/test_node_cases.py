"""ONNX's own cases. Each must load, but exactly those in refused.txt, and seeded samples must pass.

`python -m benchmarks.onnx_cases` runs them all.
"""

import random
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import dataflow as df
from benchmarks import onnx_cases
from dataflow.onnx import registry

ON_OPENCL, ON_NUMPY = 10, 200
REFUSED = set(Path(__file__).with_name("refused.txt").read_text().split())


def is_refused(case):
    with df.Graph().as_default():
        try:
            df.onnx.load(case.model)
        except df.errors.UnimplementedError:
            return True
    return False


def test_conformance():
    """One test, since generating the cases takes seconds in each process."""
    cases = sorted(onnx_cases.node_cases(), key=lambda case: case.name)
    assert {case.name for case in cases if is_refused(case)} == REFUSED
    sample = random.Random(0).sample
    for count, driver in [(ON_NUMPY, "numpy"), (ON_OPENCL, None)]:
        results = onnx_cases.outcomes(sample(cases, count), driver)
        assert [x for x in results if x.verdict != "passed" and x.case not in REFUSED] == []

    # The runner can tell a wrong value, a wrong type, and an operator that NumPy computes.
    case = next(case for case in cases if case.name == "test_exp")
    ((inputs, (y,)),) = case.data_sets
    spoilt = [replace(case, data_sets=[(inputs, [z])]) for z in (y * 1.01, y.astype(np.float64))]
    assert [x.verdict for x in onnx_cases.outcomes(spoilt, "numpy")] == ["wrong", "wrong"]
    with pytest.MonkeyPatch.context() as patch:
        (converter,) = registry.CONVERTERS["Exp"]
        hosted = replace(converter, build=lambda x: df.numpy_function(np.exp, [x], x.dtype))
        patch.setattr("dataflow.onnx.context.find", lambda *key: (registry.find(*key)[0], hosted))
        assert [x.verdict for x in onnx_cases.outcomes([case], "numpy")] == ["on the host"]
