"""Random graphs agree with the NumPy evaluator, with every variable cut or on one server."""

import numpy as np
import pytest

from placement.strategies.servers import allotment
from placement.strategies.servers.strategy import ParameterServerStrategy
from tests.dataflow.oracle import Oracle
from tests.placement.strategies.models import numpy_devices
from tests.system.random_graphs import RandomGraph
from tests.system.test_random_graphs import SCALE


@pytest.mark.parametrize("seed", range(12 * SCALE))
def test_the_exact_modes(seed, local_session, monkeypatch):
    monkeypatch.setattr(allotment, "SHARDED_FROM_BYTES", 9 if seed % 4 else 1000)
    strategy = ParameterServerStrategy(servers=2, synchronous=seed % 3 > 0, max_staleness=0)
    session = local_session(devices=numpy_devices(4), strategy=strategy, deterministic=True)
    graph = RandomGraph(seed, [device.name for device in session.devices], 0.15 * (seed % 3 == 1))
    for ours, theirs in zip(graph.three_runs(session), graph.three_runs(Oracle()), strict=True):
        for actual, expected in zip(ours, theirs, strict=True):
            if expected is not None:
                np.testing.assert_allclose(actual, expected, rtol=1e-7, atol=1e-9, strict=True)
