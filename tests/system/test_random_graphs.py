"""Random graphs, under random placements and splits, agree with the NumPy evaluator.

For a longer campaign: DATAFLOW_TEST_SEEDS=20 pytest tests/system/test_random_graphs.py
"""

import os

import numpy as np
import pytest

import dataflow as df
from placement.partition import partition
from tests.dataflow.oracle import Oracle
from tests.system.random_graphs import RandomGraph

SCALE = int(os.environ.get("DATAFLOW_TEST_SEEDS", 1))

pytestmark = pytest.mark.filterwarnings("ignore:MirroredStrategy found no batch")


def check(seed, open_session, devices):
    rng = np.random.default_rng(seed)
    shares = (rng.integers(4, size=3) + np.eye(3)[seed % 3]).tolist()
    strategy = df.distribute.MirroredStrategy(shares=shares) if seed % 2 else None
    session = open_session(devices=devices, strategy=strategy, deterministic=True)
    pinned_share = rng.choice([0, 0.15] if strategy else [0.3, 1])
    graph = RandomGraph(seed, [device.name for device in session.devices], pinned_share)
    for ours, theirs in zip(graph.three_runs(session), graph.three_runs(Oracle()), strict=True):
        for actual, expected in zip(ours, theirs, strict=True):
            if expected is not None:
                np.testing.assert_allclose(actual, expected, rtol=1e-7, atol=1e-9, strict=True)


@pytest.mark.parametrize("seed", range(100 * SCALE))
def test_on_numpy_devices(seed, local_session):
    check(seed, local_session, [df.LogicalDevice("CPU", driver="numpy")] * 3)


@pytest.mark.parametrize("seed", range(500, 500 + 40 * SCALE))
def test_with_lean_schedules(seed, local_session, monkeypatch):
    monkeypatch.setattr(
        "placement.place.partition", lambda *given, lean: partition(*given, lean=True)
    )
    check(seed, local_session, [df.LogicalDevice("CPU", driver="numpy")] * 3)


@pytest.mark.parametrize("seed", range(1000, 1000 + 4 * SCALE))
def test_on_opencl(seed, local_session):
    check(seed, local_session, 3)


@pytest.mark.parametrize("seed", range(2000, 2000 + 2 * SCALE))
def test_on_devices_presented_as_gpus(seed, local_session, simulated_gpus):
    simulated_gpus(3)
    check(seed, local_session, 3)
