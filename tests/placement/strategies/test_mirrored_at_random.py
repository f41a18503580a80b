"""Random graphs under random options agree with one device, and their replicas never drift.

For a longer campaign, set DATAFLOW_TEST_SEEDS=20.
"""

import os
from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest

import dataflow as df
from dataflow.ir.builder import Builder
from dataflow.ir.evaluator import evaluate
from dataflow.lowering.request import Request
from dataflow.primitives import elementwise
from dataflow.primitives.boundary import Write
from placement.pipeline import Options, make_plan
from tests.dataflow.oracle import Oracle
from tests.placement.sharding.test_collectives import on_hosts
from tests.placement.strategies.models import numpy_devices
from tests.system.random_graphs import RandomGraph

SCALE = int(os.environ.get("DATAFLOW_TEST_SEEDS", 1))

pytestmark = pytest.mark.filterwarnings("ignore:MirroredStrategy found no batch")


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr("placement.sharding.ownership._LEAST_PIECE_BYTES", 32)


def drawn(seed, names):
    random = np.random.default_rng(seed)
    shares = (random.integers(4, size=len(names)) + np.eye(len(names))[seed % len(names)]).tolist()
    strategy = df.distribute.MirroredStrategy(
        shares=shares if seed % 5 else "auto",
        microbatches=int(random.integers(1, 4)),
        shard_optimizer=bool(random.integers(2)),
    )
    return RandomGraph(seed, names, random.choice([0, 0, 0.15])), strategy


@pytest.mark.parametrize("seed", range(20 * SCALE))
def test_the_answer_is_that_of_one_device(seed, local_session, monkeypatch):
    monkeypatch.setattr("placement.topology.Topology.are_alike", bool(seed % 2))
    graph, strategy = drawn(seed, ["CPU:0", "CPU:1", "CPU:2"])
    session = local_session(devices=numpy_devices(3), strategy=strategy, deterministic=True)
    for ours, theirs in zip(graph.three_runs(session), graph.three_runs(Oracle()), strict=True):
        for actual, expected in zip(ours, theirs, strict=True):
            if expected is not None:
                np.testing.assert_allclose(actual, expected, rtol=1e-7, atol=1e-9, strict=True)


def rounding_apart(placed):
    """Each device's arithmetic is a little off in its own way, and its copies have own names."""
    emit, new = Builder(), {}
    for node in placed.nodes:
        primitive, inputs = node.primitive, [new[x] for x in node.inputs]
        if isinstance(primitive, Write):
            primitive = Write(f"{primitive.variable} {primitive.region}@{node.device}")
        new[node] = emit(primitive, *inputs)
        if node.type.dtype.is_floating and node.primitive.flops(node.type, *node.operand_types):
            error = emit.constant(np.array(1 + 1e-12 * node.device, node.type.dtype.dtype))
            new[node] = emit(elementwise.multiply, new[node], error)
    return placed.with_nodes(emit.nodes)


@pytest.mark.parametrize("seed", range(100, 100 + 20 * SCALE))
def test_replicas_on_unlike_devices_of_several_hosts_get_the_same_bits(seed):
    topology = on_hosts([0, 0, 1, 1, 2])
    devices = tuple(replace(x, model=str(number)) for number, x in enumerate(topology.devices))
    graph, strategy = drawn(seed, [str(device.name) for device in devices])
    request = Request(df.get_default_graph(), graph.fetches, graph.feeds)
    computation, read = request.lower(), Oracle().read
    plan = make_plan(computation, replace(topology, devices=devices), Options(strategy))
    expected = evaluate(computation, request.feeds, read).writes
    for name, value in evaluate(plan._decisions.placed, request.feeds, read).writes.items():
        np.testing.assert_allclose(value, expected[name], rtol=1e-7, atol=1e-9)
    versions, apart = defaultdict(set), rounding_apart(plan._decisions.placed)
    for name, value in evaluate(apart, request.feeds, read).writes.items():
        versions[name.rpartition("@")[0]].add(value.tobytes())
    assert {len(each) for each in versions.values()} == {1}
