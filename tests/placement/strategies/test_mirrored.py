"""What each of MirroredStrategy's options saves, and what it must keep."""

import os
import re
from dataclasses import replace

import numpy as np
import pytest

import dataflow as df
from dataflow.lowering.request import Request
from dataflow.support.spool import Spool
from placement.pipeline import Options, make_plan
from placement.schedule.program import Commit, Launch
from placement.topology import Topology
from tests.dataflow.oracle import Oracle
from tests.placement.made_up import cpus
from tests.placement.models import Deep
from tests.placement.sharding.test_collectives import on_hosts
from tests.placement.strategies.models import (
    MODELS,
    assert_same_state,
    dense,
    numpy_devices,
    tied_embedding,
)
from workers.planning.planner import Sample

Mirrored = df.distribute.MirroredStrategy


def planned(fetches, feeds, topology, **options):
    computation = Request(df.get_default_graph(), fetches, feeds).lower()
    topology = cpus(topology) if isinstance(topology, int) else topology
    return make_plan(computation, topology, Options(Mirrored(**options)))


def changed(*changes):
    devices = cpus(len(changes)).devices
    return Topology(tuple(replace(x, **each) for x, each in zip(devices, changes, strict=True)))


def peaks(plan):
    return [program.nbytes for program in plan._schedule.programs]


def sent(plan):
    return sum(transfer.bytes for transfer in plan.transfers)


def on_oracle(topology, **options):
    def rewrite(computation):
        return make_plan(computation, topology, Options(Mirrored(**options)))._decisions.placed

    return Oracle(rewrite=rewrite)


def test_microbatches_train_under_a_limit_that_refuses_the_whole_batch(local_session):
    model, oracle = Deep(width=16), Oracle()
    feeds = model.feeds(2048)
    devices = numpy_devices(2, memory_limit=150_000)
    with pytest.raises(df.errors.ResourceExhaustedError):
        local_session(devices=devices, strategy=Mirrored()).run(model.step, feeds)
    session = local_session(devices=devices, strategy=Mirrored(microbatches=8))
    for _ in range(3):
        expected = oracle.run(model.step, feeds)[0]
        assert session.run(model.step, feeds)[0] == pytest.approx(expected, rel=1e-5)
    assert not session.plan(model.step, feeds)._decisions.recomputed


def test_microbatches_keep_one_sum_of_each_gradient_and_send_it_once():
    model = Deep(width=256, layers=4)
    whole, two, many = (planned(model.step, model.feeds(32), 2, microbatches=n) for n in (1, 2, 16))
    assert sent(whole) == sent(many)
    assert peaks(many)[0] < 1.2 * peaks(two)[0]


def test_a_masked_mean_does_not_keep_every_microbatchs_activations():
    model = tied_embedding()
    step, feeds = [model.loss, model.step], model.feeds(rows=512)
    whole, pieces = (planned(step, feeds, 1, microbatches=count) for count in (1, 8))
    assert peaks(pieces)[0] < peaks(whole)[0] / 4


@pytest.mark.parametrize("rows", [1, 3, 11])
def test_rows_come_back_in_order_from_any_number_of_microbatches(rows):
    x = df.placeholder(df.float32, [None, 2])
    fetches = [x - df.reduce_mean(x, 0), df.reduce_max(x), df.argmax(x, 0), x[::-1]]
    feeds = {x: np.random.default_rng(0).normal(size=(rows, 2))}
    results = on_oracle(cpus(2), microbatches=1000).run(fetches, feeds)
    for result, expected in zip(results, Oracle().run(fetches, feeds), strict=True):
        np.testing.assert_allclose(result, expected, atol=1e-6)


def test_the_optimisers_state_falls_with_the_number_of_devices():
    model = dense(width=256)
    weights = sum(x._type.nbytes for x in df.trainable_variables())
    for count in (1, 2, 4, 8):
        plan = planned(model.step, model.feeds(), count, shard_optimizer=True)
        for program in plan._schedule.programs:
            held = sum(x.nbytes for x in program.buffers if x.variable is not None)
            assert held - weights < 2 * weights * (1 / count + 0.04)
        assert plan._schedule.homes["second"].devices == tuple(range(count))
        assert sent(plan) <= 2 * (count - 1) * weights + 100 * count**2


@pytest.mark.parametrize(
    "optimizer",
    [
        lambda: df.train.MomentumOptimizer(0.1, 0.9, use_nesterov=True),
        lambda: df.train.AdagradOptimizer(0.1),
        lambda: df.train.AdadeltaOptimizer(0.1),
        lambda: df.train.RMSPropOptimizer(0.01, momentum=0.5, centered=True),
        lambda: df.train.AdamWOptimizer(learning_rate=0.01, weight_decay=0.1),
    ],
)
def test_every_optimisers_state_is_sharded_even_with_clipping(optimizer):
    model, optimizer = Deep(width=128, layers=2), optimizer()
    grads, _ = df.clip_by_global_norm(df.gradients(model.loss, model.weights), 0.1)
    step = optimizer.apply_gradients(zip(grads, model.weights, strict=True))
    plan = planned(step, model.feeds(), 2, shard_optimizer=True)
    slots = [x for x in optimizer.variables() if x.shape == model.weights[0].shape]
    assert {plan._schedule.homes[x.op.name].bytes_on(0) for x in slots} == {128 * 64 * 4}
    assert sent(plan) < 2 * 2 * 128 * 128 * 4 + 100
    split, whole = on_oracle(cpus(2), shard_optimizer=True), Oracle()
    for oracle in (split, whole, split, whole):
        oracle.run(step, model.feeds())
    assert_same_state(split.state, whole.state)


def test_sharded_state_is_updated_in_place():
    model = dense(width=256)
    program = planned(model.step, model.feeds(), 2, shard_optimizer=True)._schedule.programs[0]
    late = program.steps[program.steps.index(Commit()) :]
    (update,) = (
        step
        for step in late
        if isinstance(step, Launch)
        and any(program.buffers[x.buffer].variable == "second/Adam" for x in step.outputs)
    )
    assert {x.buffer for x in update.outputs} <= {x.buffer for x in update.inputs}


def test_a_sharded_optimiser_trains_under_a_limit_that_refuses_replicas(local_session, monkeypatch):
    monkeypatch.setenv("DATAFLOW_DISABLE", "recompute")
    x = hidden = df.placeholder(df.float32, [None, 128])
    for seed in range(8):
        hidden = df.tanh(hidden @ df.Variable(df.random_normal([128, 128], stddev=0.1, seed=seed)))
    loss = df.reduce_mean(df.square(hidden - x))
    step, feeds = [loss, df.train.AdamOptimizer().minimize(loss)], {x: np.ones((8, 128))}
    devices, oracle = numpy_devices(4, memory_limit=int(3.3 * 8 * 4 * 128**2)), Oracle()
    with pytest.raises(df.errors.ResourceExhaustedError):
        local_session(devices=devices, strategy=Mirrored()).run(step, feeds)
    session = local_session(devices=devices, strategy=Mirrored(shard_optimizer=True))
    for _ in range(3):
        assert session.run(step, feeds)[0] == pytest.approx(oracle.run(step, feeds)[0], rel=1e-4)


@pytest.mark.parametrize("build", MODELS)
def test_unlike_devices_on_several_hosts_match_one_device(build):
    topology = on_hosts([0, 0, 1, 1, 1])
    devices = (replace(x, model=str(number)) for number, x in enumerate(topology.devices))
    model, whole = build(), Oracle()
    split = on_oracle(replace(topology, devices=tuple(devices)), microbatches=2)
    np.testing.assert_allclose(
        model.train(split, range(2)), model.train(whole, range(2)), rtol=1e-5
    )
    assert_same_state(split.state, whole.state)


def test_unlike_devices_share_out_the_updates_and_compute_each_value_once():
    model = dense(width=256)
    plan = planned(model.step, model.feeds(), changed({}, {"driver": "intel"}))
    roots = [0, 0]
    for node in plan._decisions.placed.nodes:
        if node.primitive.kind == "sqrt" and node.type.size > 1:
            roots[node.device] += node.type.size
    assert sum(roots) == sum(x._type.size for x in df.trainable_variables())
    assert max(roots) < 1.1 * min(roots)
    assert {home.devices for home in plan._schedule.homes.values()} == {(0, 1)}


@pytest.mark.parametrize("method", ["scatter_add", "scatter_update"])
def test_unlike_devices_send_only_the_rows_of_a_table_that_change(method):
    table = df.Variable(df.random_normal([10_000, 8], seed=0), name="table")
    rows, x = df.placeholder(df.int64, [None]), df.placeholder(df.float32, [None, 8])
    step = getattr(table, method)(df.IndexedSlices(df.tanh(df.gather(table, rows) + x), rows)).op
    feeds = {rows: [7, 9_999, 7, 0, 3, 7], x: np.arange(48).reshape(6, 8) / 48}
    topology = changed({}, {"driver": "intel"})
    plan = planned(step, feeds, topology)
    assert sent(plan) < 1000
    scatters = [x for x in plan._decisions.placed.nodes if x.inputs and x.type == table._type]
    assert {x.primitive.kind for x in scatters} == {"scatter_update", "write"}
    split, whole = on_oracle(topology), Oracle()
    for oracle in (split, whole):
        oracle.run(step, feeds)
    np.testing.assert_allclose(split.run(table), whole.run(table), rtol=1e-6)


def copies(session, name):
    """Each replica of a variable, as its own device holds it."""
    variables = session._runner.variables
    held = variables.homes()[name].copies
    return [variables._assemble({name: [x]}, Spool())[name] for x in held]


def test_three_drivers_train_together_and_their_replicas_stay_identical():
    drivers = ["pocl", "intel", "numpy"]
    if missing := set(drivers[:2]) - {device.driver for device in df.list_devices()}:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"No driver: {missing}")
    model, oracle = dense(), Oracle()
    devices = [df.LogicalDevice("CPU", driver=driver) for driver in drivers]
    strategy = Mirrored(shares=[2, 2, 1])
    with df.Session(devices=devices, strategy=strategy, deterministic=True) as session:
        assert [device.driver for device in session.devices] == drivers
        np.testing.assert_allclose(model.train(session), model.train(oracle), rtol=1e-4)
        for variable in model.variables:
            replicas = copies(session, variable.op.name)
            assert len(replicas) == 3 and len({x.tobytes() for x in replicas}) == 1
        assert_same_state(model.state(session), model.state(oracle))


@pytest.mark.parametrize("topology", [cpus(2), on_hosts(range(4))], ids=["direct", "sliced"])
def test_compression_halves_the_bytes_sent(topology):
    model = Deep(width=512, layers=2)
    exact, rounded = (
        planned(model.step[1], model.feeds(), topology, compression=x) for x in (None, "bfloat16")
    )
    assert sent(rounded) == sent(exact) / 2


def test_compression_rounds_gradients_alone_and_replicas_stay_identical(local_session):
    x, w = df.placeholder(df.float32, [None, 40]), df.Variable(df.zeros([40]), name="w")
    total = df.Variable(df.zeros([40]), trainable=False)
    step = df.train.GradientDescentOptimizer(1.0).minimize(-df.reduce_sum(x * w))
    rows = np.random.default_rng(0).uniform(1, 2, size=(4, 40)).astype(np.float32)
    session = local_session(devices=2, strategy=Mirrored(compression="bfloat16"))
    session.run([step, total.assign_add(df.reduce_sum(x * x, 0))], {x: rows})
    first, second = copies(session, "w")
    assert first.tobytes() == second.tobytes()
    assert not (first.view(np.uint32) & 0xFFFF).any()
    np.testing.assert_allclose(first, rows.sum(0), rtol=2**-7)
    np.testing.assert_allclose(session.run(total), (rows * rows).sum(0), rtol=1e-6)


def test_compression_spares_a_sum_that_is_both_a_gradient_and_a_metric():
    x, w = df.placeholder(df.float32, [None, 40]), df.Variable(df.zeros([40]))
    step = df.train.GradientDescentOptimizer(1.0).minimize(df.reduce_sum(x * w))
    rows = np.random.default_rng(0).uniform(1, 2, size=(4, 40)).astype(np.float32)
    _, total = on_oracle(cpus(2), compression="bfloat16").run(
        [step, df.reduce_sum(x, 0)], {x: rows}
    )
    np.testing.assert_allclose(total, rows.sum(0), rtol=1e-6)


def test_auto_shares_follow_speed():
    model, rates = Deep(), cpus(1).devices[0].rates

    def shares(*changes):
        plan = planned(model.step, model.feeds(1200), changed(*changes), shares="auto")
        return list(plan.shares.values())

    assert shares({}, {}) == [600, 600]
    # Slow devices get a little less than their speed alone would give them.
    assert shares({}, {"rates": rates.times(1 / 3)}) == pytest.approx([915, 285], abs=25)
    alone, crowded = {"processors": frozenset("a")}, {"processors": frozenset("b")}
    assert shares(alone, crowded, crowded) == pytest.approx([620, 290, 290], abs=25)


def test_auto_shares_stay_within_each_devices_memory():
    model = Deep(width=32)
    limit = peaks(planned(model.step, model.feeds(400), 2))[0]
    plan = planned(model.step, model.feeds(2000), changed({"memory": limit}, {}), shares="auto")
    assert 150 < next(iter(plan.shares.values())) < 400
    assert peaks(plan)[0] <= limit and not plan._decisions.recomputed


@pytest.mark.parametrize("deterministic", [False, True])
def test_auto_shares_follow_a_slow_down_but_not_a_blip(deterministic, local_session, monkeypatch):
    monkeypatch.setattr("workers.devices.cores.usable", lambda: (0, 1))
    monkeypatch.setattr("workers.planning.planner._RESHARING_PAUSE_PER_SECOND_SPENT", 0)
    monkeypatch.setenv("DATAFLOW_DISABLE", "calibration,kernel_timings")
    model = Deep(width=64, layers=4)
    feeds = model.feeds(2000)
    session = local_session(
        devices=numpy_devices(2), strategy=Mirrored(shares="auto"), deterministic=deterministic
    )
    nominal = session.plan(model.step, feeds)._topology

    def shares_after(*slowdowns):
        for slowdown in slowdowns:
            plan = session.plan(model.step, feeds)
            spans = replace(plan, _topology=nominal)._simulation.steps
            times = {0: np.array(spans[0]), 1: np.array(spans[1]) * slowdown}
            for listener in session._device_set.sampler.listeners:
                listener(Sample(plan, 0, 0.0, 1.0, times))
        return list(session.plan(model.step, feeds).shares.values())

    assert shares_after(1, 9, 1, 1, 1.05, 1.05, 1.05, 1.05) == [1000, 1000]
    slowed = shares_after(*[3] * 4)
    assert slowed == ([1000, 1000] if deterministic else pytest.approx([1500, 500], abs=60))
    assert shares_after(*[3.1] * 5) == slowed
    assert shares_after(*[1] * 8) == pytest.approx([1000, 1000], abs=60)


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("microbatches", 0, ValueError),
        ("microbatches", 2.5, TypeError),
        ("microbatches", True, TypeError),
        ("shard_optimizer", "yes", TypeError),
        ("compression", "float16", ValueError),
        ("shares", {0: 0.25, 1: 0.75}, ValueError),
    ],
)
def test_bad_arguments_are_refused_by_name(name, value, error):
    with pytest.raises(error, match=f"`{name}`.*{re.escape(str(value))}"):
        Mirrored(**{name: value})
