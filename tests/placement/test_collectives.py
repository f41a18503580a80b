"""Collectives on made-up devices of several hosts."""

import numpy as np
import pytest

import dataflow as df
from dataflow.devices import DeviceName
from placement.topology import Device, Topology
from tests.dataflow.oracle import Oracle
from tests.placement.made_up import between_devices, mirrored, schedule_of


def on_hosts(hosts):
    return Topology(tuple(Device(DeviceName(host, "CPU", n)) for n, host in enumerate(hosts)))


def model(width):
    x = df.placeholder(df.float32, [None, width])
    w = df.Variable(df.random_normal([width, width], stddev=0.1, seed=0), name="w")
    step = df.train.GradientDescentOptimizer(0.1).minimize(df.reduce_mean(df.square(x @ w - x)))
    return step, w, {x: np.random.default_rng(0).normal(size=(13, width))}


@pytest.mark.parametrize(
    ("hosts", "width", "tensors", "without"),
    [([0, 0, 0, 1, 1, 1], 5, 2, 18), ([0, 1, 2, 0, 1, 2], 300, 4, 8)],
)
def test_a_gradient_is_reduced_within_each_host_first(hosts, width, tensors, without, monkeypatch):
    step, _, feeds = model(width)

    def crossing():
        edges = between_devices(schedule_of(step, feeds, on_hosts(hosts), replicated=True))
        sizes = [x.nbytes for x in edges for to in x.destinations if hosts[to] != hosts[x.source]]
        return sum(sizes) / (4 * width**2)

    assert crossing() == tensors
    monkeypatch.setenv("DATAFLOW_DISABLE", "reduce_by_host")
    assert crossing() == without


@pytest.mark.parametrize("width", [5, 300])
@pytest.mark.parametrize("shares", [[1] * 6, [0, 1, 2, 1, 1, 0], [1, 0, 1, 1, 0, 1]], ids=str)
def test_the_answer_is_that_of_one_device_even_when_a_host_has_no_rows(width, shares):
    step, w, feeds = model(width)
    topology = on_hosts([0, 1, 2, 0, 1, 2])
    split, whole = Oracle(rewrite=lambda x: mirrored(x, topology, shares)), Oracle()
    for oracle in (split, whole):
        oracle.run(step, feeds)
    np.testing.assert_allclose(split.run(w), whole.run(w), rtol=1e-4, atol=1e-6)


def test_shares_follow_the_devices_that_are_left():
    strategy = df.distribute.MirroredStrategy(shares=[3, 0, 1])
    assert repr(strategy._among([0, 2])) == "MirroredStrategy(shares=[3.0, 1.0])"
    assert repr(strategy._among([1])) == "MirroredStrategy(shares='even')"
