"""Seeded samples of ONNX's own cases. `python -m benchmarks.onnx_cases` runs them all."""

import random
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

import dataflow as df
from benchmarks import onnx_cases
from dataflow.onnx import registry

ON_OPENCL, ON_NUMPY = 10, 200


def verdicts(cases, driver):
    results = list(onnx_cases.outcomes(cases, driver))
    assert [x for x in results if x.verdict not in ("passed", "refused")] == []
    return Counter(x.verdict for x in results)


def test_samples():
    """One test, since generating the cases takes seconds in each process."""
    cases = sorted(onnx_cases.node_cases(), key=lambda case: case.name)
    sample = random.Random(0).sample
    assert verdicts(sample(cases, ON_NUMPY), "numpy")["passed"] >= 0.8 * ON_NUMPY
    assert verdicts(sample(cases, ON_OPENCL), None)["passed"] >= 0.6 * ON_OPENCL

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
