"""Collectives on made-up devices of several hosts."""

from dataclasses import replace

import numpy as np
import pytest

import dataflow as df
from dataflow.core.device_names import DeviceName
from dataflow.core.shapes import TensorType
from dataflow.ir.builder import Builder
from dataflow.ir.evaluator import evaluate
from dataflow.ir.nodes import Computation
from dataflow.lowering.request import Request
from dataflow.primitives import elementwise
from dataflow.primitives.boundary import Feed, Fetch
from placement.cost.simulate import simulate
from placement.schedule.build import build_schedule
from placement.schedule.verify import verify
from placement.sharding import bfloat16
from placement.sharding.all_reduce import Scheme, Schemes
from placement.sharding.collectives import Collectives, combining
from placement.sharding.ordering import ordered
from placement.topology import Device, Link, Topology
from tests.dataflow.oracle import Oracle
from tests.placement.made_up import between_devices, mirrored, schedule_of
from tests.placement.models import Deep
from workers.planning.topology import linked

ETHERNET = Link(100e-6, 1.2e9, 25e-6)


def on_hosts(hosts):
    devices = tuple(Device(DeviceName(host, "CPU", n)) for n, host in enumerate(hosts))
    return linked(Topology(devices), {host: ETHERNET for host in hosts if host})


def model(width):
    x = df.placeholder(df.float32, [None, width])
    w = df.Variable(df.random_normal([width, width], stddev=0.1, seed=0), name="w")
    step = df.train.GradientDescentOptimizer(0.1).minimize(df.reduce_mean(df.square(x @ w - x)))
    return step, w, {x: np.random.default_rng(0).normal(size=(13, width))}


def all_reduce_by(scheme, topology, size, monkeypatch):
    """A run that feeds each device a term, and fetches each one's total."""
    monkeypatch.setattr(Schemes, "best", lambda *_: (scheme, None))
    emit, type, devices = Builder(), TensorType(df.float32, (size,)), range(len(topology.devices))
    terms = {d: emit.on(d)(elementwise.negative, emit(Feed(d, type))) for d in devices}
    totals = Collectives(emit, topology).all_reduce(terms, combining(elementwise.add), devices)
    for d in devices:
        emit.on(d)(Fetch(d), emit(elementwise.negative, totals[d]))
    types = (type,) * len(devices)
    computation = Computation((), types, types).with_nodes(emit.nodes)
    return computation.with_nodes(ordered(computation))


@pytest.mark.parametrize("hosts", [[0] * 3, [0, 0, 1, 1, 1, 2, 2], [0, 1, 2, 3] * 2], ids=str)
@pytest.mark.parametrize("size", [2, 37])
def test_every_scheme_gives_every_device_the_same_sum(hosts, size, monkeypatch):
    topology = on_hosts(hosts)
    terms = np.random.default_rng(0).normal(size=(len(hosts), size)).astype(np.float32)
    for scheme in Schemes(topology).costs(np.argsort(hosts, kind="stable").tolist()):
        computation = all_reduce_by(scheme, topology, size, monkeypatch)
        first, *others = evaluate(computation, list(terms), None).fetches
        np.testing.assert_allclose(first, terms.sum(0), atol=1e-5, err_msg=repr(scheme))
        np.testing.assert_array_equal(others, [first] * len(others))
        verify(build_schedule(computation, topology))


def test_the_cost_of_each_promising_scheme_is_near_the_simulators(monkeypatch):
    topology, size = on_hosts([1, 1, 2, 2, 3, 3, 4, 4]), 1 << 20
    topology = replace(
        topology,
        links={pair: link for pair, link in topology.links.items() if min(pair) >= 0},
        driver=replace(topology.driver, bytes_per_second=np.inf),
    )
    costs = {x: cost.seconds(4 * size) for x, cost in Schemes(topology).costs(range(8)).items()}
    simulated = {
        x: simulate(
            build_schedule(all_reduce_by(x, topology, size, monkeypatch), topology), topology
        ).seconds
        for x in costs
        if x == Scheme() or costs[x] < 2 * min(costs.values())
    }
    assert simulated == pytest.approx({x: costs[x] for x in simulated}, rel=0.4)
    assert simulated[min(costs, key=costs.get)] < 1.1 * min(simulated.values())


def test_the_scheme_follows_the_links_and_the_size():
    def best(topology, nbytes):
        return Schemes(topology).best(range(len(topology.devices)), nbytes)[0]

    assert best(on_hosts([0, 0]), 1 << 24) == Scheme()
    assert best(on_hosts(range(3)), 4) == Scheme()
    assert str(best(on_hosts(range(64)), 4)) == "a tree"
    assert str(best(on_hosts(range(8)), 1 << 20)) == "scatter and gather"
    assert str(best(on_hosts(sorted([0, 1, 2, 3] * 4)), 1 << 24)).startswith("host, then")
    neighbours = {(d, (d + 1) % 6): Link() for d in range(6)}
    chained = Topology(on_hosts([0] * 6).devices, ETHERNET, neighbours)
    assert best(chained, 1 << 24) == Scheme(ring=True)


def test_a_large_gradient_is_reduced_in_slices(monkeypatch):
    step, _, feeds = model(300)

    def tensors_moved():
        edges = between_devices(schedule_of(step, feeds, on_hosts(range(4)), replicated=True))
        return sum(edge.nbytes * len(edge.destinations) for edge in edges) / (4 * 300**2)

    assert tensors_moved() == 2 * 3
    monkeypatch.setenv("DATAFLOW_DISABLE", "reduce_scatter,reduce_ring,reduce_tree")
    assert tensors_moved() == 4 * 3


def test_a_gradient_is_reduced_within_each_host_first(monkeypatch):
    hosts, (step, _, feeds) = [0, 1, 2] * 2, model(1000)

    def crossing():
        edges = between_devices(schedule_of(step, feeds, on_hosts(hosts), replicated=True))
        sizes = [x.nbytes for x in edges for to in x.destinations if hosts[to] != hosts[x.source]]
        return sum(sizes) / (4 * 1000**2)

    assert crossing() == 4
    monkeypatch.setenv("DATAFLOW_DISABLE", "reduce_by_host,reduce_ring,reduce_tree")
    assert crossing() > 5


@pytest.mark.parametrize("width", [5, 300])
@pytest.mark.parametrize("shares", [[1] * 6, [0, 1, 2, 1, 1, 0], [1, 0, 1, 1, 0, 1]], ids=str)
def test_the_answer_is_that_of_one_device_even_when_a_host_has_no_rows(width, shares):
    step, w, feeds = model(width)
    topology = on_hosts([0, 1, 2, 0, 1, 2])
    split, whole = Oracle(rewrite=lambda x: mirrored(x, topology, shares)), Oracle()
    for oracle in (split, whole):
        oracle.run(step, feeds)
    np.testing.assert_allclose(split.run(w), whole.run(w), rtol=1e-4, atol=1e-6)


def test_small_gradients_share_a_message(monkeypatch):
    deep = Deep(width=8)

    def messages():
        return len(
            between_devices(schedule_of(deep.step, deep.feeds(), on_hosts([0, 1]), replicated=True))
        )

    assert messages() == 3  # one each way, and the loss
    monkeypatch.setenv("DATAFLOW_DISABLE", "buckets")
    assert messages() > 2 * len(deep.weights)


def test_gradients_cross_the_network_during_the_backward_pass(monkeypatch):
    deep, topology = Deep(width=512), on_hosts([0, 0, 1, 1])
    topology = replace(topology, links={x: y for x, y in topology.links.items() if min(x) >= 0})
    computation = Request(df.get_default_graph(), deep.step, deep.feeds(512)).lower()

    def predicted():
        return simulate(build_schedule(mirrored(computation, topology), topology), topology).seconds

    overlapped = predicted()
    monkeypatch.setenv("DATAFLOW_DISABLE", "overlap")
    assert overlapped < 0.95 * predicted()


def test_bfloat16_rounds_to_even_and_keeps_what_is_not_a_number():
    cases = {
        0x3F808000: 0x3F800000,  # a tie, down to even
        0x3F818000: 0x3F820000,  # a tie, up to even
        0xBF808001: 0xBF810000,
        0x3F807FFF: 0x3F800000,
        0x80000000: 0x80000000,
        0x7F7FFFFF: 0x7F800000,  # the largest float rounds to infinity
        0xFF800000: 0xFF800000,
        0x7F800001: 0x7FC00000,
        0xFFFFFFFF: 0x7FC00000,
    }
    emit, type = Builder(), TensorType(df.float32, (len(cases),))
    emit(Fetch(0), bfloat16.unpacked(emit, bfloat16.packed(emit, emit(Feed(0, type)))))
    given = np.array(list(cases), np.uint32).view(np.float32)
    (result,) = evaluate(Computation(tuple(emit.nodes), (type,), (type,)), [given], None).fetches
    assert result.view(np.uint32).tolist() == list(cases.values())


def test_shares_follow_the_devices_that_are_left():
    strategy = df.distribute.MirroredStrategy(shares=[3, 0, 1], microbatches=2)
    assert repr(strategy._among([0, 2])) == "MirroredStrategy(shares=[3.0, 1.0], microbatches=2)"
    assert repr(strategy._among([1])) == "MirroredStrategy(shares='even', microbatches=2)"
