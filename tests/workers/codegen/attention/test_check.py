"""A GPU proves its attention before the first use."""

from dataclasses import replace

import numpy as np
import pytest

import dataflow as df
from tests.workers.codegen.harness import DEVICE, backend
from workers import selftest
from workers.backends.opencl import OpenCLBackend
from workers.codegen.attention import gpu
from workers.codegen.source import render
from workers.devices import verdicts
from workers.devices.hardware import WRONG


def checked():
    device = OpenCLBackend(backend("gpu").device, target=backend("gpu").target)
    selftest._run_feature(device, replace(DEVICE, forced_schedule="gpu"), gpu.PLAIN)


@pytest.mark.long
def test_the_check_passes_and_catches_a_slightly_wrong_exponential(monkeypatch):
    def wrong(template, **names):
        return render(template, **names).replace("own_exp_float(x);", "own_exp_float(x * 1.001f);")

    checked()
    monkeypatch.setattr(gpu, "render", wrong)
    with pytest.raises(selftest.Mismatch):
        checked()


def test_a_gpu_that_fails_it_runs_no_fused_attention(monkeypatch, simulated_gpus, local_session):
    monkeypatch.setattr(verdicts, "feature_fault", lambda *x: f"{WRONG}no" * (x[2] == gpu.PLAIN))
    simulated_gpus(1)
    x, ones = df.placeholder(df.float32, [1, 16, 1, 4]), np.ones((1, 16, 1, 4))
    session = local_session(devices=["GPU:0"])
    with pytest.raises(df.errors.UnimplementedError, match="DATAFLOW_DISABLE=attention"):
        session.run(df.nn.dot_product_attention(x, x, x), {x: ones})
    np.testing.assert_array_equal(session.run(-x, {x: ones}), -ones)
