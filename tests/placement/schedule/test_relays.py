"""Large products are summed in one buffer, or made in pieces, and the results stay the same."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

import dataflow as df
from dataflow.core.device_names import DeviceName
from dataflow.lowering.request import Request
from dataflow.primitives.matmul import MatMul
from placement.pipeline import Options, make_plan
from placement.schedule.program import Launch, Role
from placement.schedule.verify import BadScheduleError, verify
from placement.topology import Topology
from tests.dataflow.oracle import Oracle
from tests.placement.made_up import cpus, schedule_of
from tests.placement.strategies.models import Model, assert_same_state, numpy_devices, weights

WIDTHS = (300, 331, 402, 3)
ROWS = 13


def wide(widths=WIDTHS, *, clipped=False):
    x = hidden = df.placeholder(df.float32, [None, widths[0]])
    for number, shape in enumerate(pairwise(widths)):
        hidden = df.tanh(hidden @ weights(f"layer{number}", *shape))
    loss = df.reduce_mean(df.square(hidden))
    optimizer = df.train.AdamOptimizer(1e-3, epsilon=1e-4)
    grads, variables = zip(*optimizer.compute_gradients(loss), strict=True)
    grads = df.clip_by_global_norm(grads, 0.1)[0] if clipped else grads
    step = optimizer.apply_gradients(zip(grads, variables, strict=True))
    return Model(loss, step, lambda random, rows: {x: random.normal(size=(rows, widths[0])) / 20})


def mirrored_step(model, devices=2, rows=ROWS):
    return schedule_of(model.step, model.feeds(rows=rows), devices, replicated=True)


def relays(schedule):
    return [edge for edge in schedule.edges if edge.reuses is not None]


def products(program):
    return [x for x in program.steps if isinstance(x, Launch) and x.kernel.find(MatMul)]


def test_each_device_holds_one_buffer_for_a_large_gradient(monkeypatch):
    model = wide()
    schedule = mirrored_step(model)
    monkeypatch.setenv("DATAFLOW_DISABLE", "relays")
    direct = mirrored_step(model)
    assert not relays(direct)
    shapes = {edge.source: edge.type.shape for edge in relays(schedule)}
    assert shapes == {0: (300, 331), 1: (331, 402)}
    saved = sum(edge.nbytes for edge in relays(schedule))
    for program, before in zip(schedule.programs, direct.programs, strict=True):
        assert before.nbytes - program.nbytes > 0.95 * saved
        assert len(program.steps) == len(before.steps)
        (adding,) = (x for x in products(program) if x.outputs[0] in x.inputs)
        assert program.buffers[adding.outputs[0].buffer].role is Role.EDGE


def test_a_product_that_would_be_waited_for_is_exchanged_directly():
    assert not relays(mirrored_step(wide((300, 331, 3)), rows=200))
    with df.Graph().as_default():
        (edge,) = relays(mirrored_step(wide((3000, 331, 402, 3)), rows=200))
        assert edge.type.shape == (331, 402)


@pytest.mark.parametrize("other", [{"name": DeviceName(1, "CPU", 0)}, {"uses_host_memory": False}])
def test_only_devices_that_share_memory_relay(other):
    one, two = cpus(2).devices
    assert not relays(mirrored_step(wide(), Topology((one, replace(two, **other)))))


def test_a_sum_that_a_third_device_needs_is_exchanged_directly():
    assert not relays(mirrored_step(wide(), devices=3, rows=2))


@pytest.mark.parametrize("device", ["CPU:0", "CPU:1"])
def test_a_sum_that_one_replica_only_fetches(device, local_session):
    model = wide()
    grads = df.gradients(model.loss, df.trainable_variables())
    with df.device(device):
        fetches = [*grads, *(df.reduce_sum(x * x) for x in grads)]
    session = local_session(devices=numpy_devices(2), strategy=df.distribute.MirroredStrategy())
    feeds = model.feeds(rows=ROWS)
    for ours, right in zip(session.run(fetches, feeds), Oracle().run(fetches, feeds), strict=True):
        np.testing.assert_allclose(ours, right, rtol=1e-4, atol=1e-6)


def test_a_slot_that_another_device_may_still_read_is_not_taken_over():
    schedule = mirrored_step(wide())
    one, other = relays(schedule)
    edges = [replace(x, reuses=other.reuses) if x is one else x for x in schedule.edges]
    with pytest.raises(BadScheduleError, match="take over"):
        verify(replace(schedule, edges=tuple(edges)))


@pytest.mark.parametrize(("driver", "clipped"), [("numpy", True), ("pocl", False)])
def test_a_relay_changes_no_bit(driver, clipped, local_session, monkeypatch):
    model, states = wide(clipped=clipped), []
    for disabled in ("", "relays"):
        monkeypatch.setenv("DATAFLOW_DISABLE", disabled)
        devices = [df.LogicalDevice("CPU", driver=driver)] * 2
        session = local_session(devices=devices, strategy=df.distribute.MirroredStrategy())
        model.train(session, range(3))
        plan = session.plan([model.loss, model.step], model.feeds())
        assert len(relays(plan._schedule)) == (0 if disabled else 2)
        states.append(model.state(session))
    np.testing.assert_equal(*states)


def test_a_sharded_optimiser_stores_no_whole_gradient_and_no_square_of_one(monkeypatch):
    model = wide()
    computation = Request(df.get_default_graph(), model.step, model.feeds()).lower()
    options = Options(df.distribute.MirroredStrategy(shard_optimizer=True))

    def large_temporaries():
        program = make_plan(computation, cpus(2), options)._schedule.programs[0]
        sizes = [x.nbytes for x in program.buffers if x.role is Role.TEMPORARY]
        return sorted(size // 4 for size in sizes if size > 100_000)

    assert large_temporaries() == [150 * 331, 166 * 402]
    monkeypatch.setenv("DATAFLOW_DISABLE", "product_pieces")
    assert 331 * 402 in large_temporaries()


def test_products_in_pieces_train_as_one_device_does(local_session):
    model, oracle = wide(clipped=True), Oracle()
    strategy = df.distribute.MirroredStrategy(shard_optimizer=True)
    session = local_session(devices=numpy_devices(2), strategy=strategy)
    np.testing.assert_allclose(model.train(session, range(3)), model.train(oracle, range(3)), 1e-4)
    assert_same_state(model.state(session), model.state(oracle))
