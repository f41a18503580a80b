"""ShardedStrategy keeps every value, and no device holds more than its part."""

import json
from dataclasses import replace

import numpy as np
import pytest

import dataflow as df
from dataflow.lowering.request import Request
from dataflow.primitives.convolution import Conv
from dataflow.primitives.matmul import MatMul
from placement.pipeline import Options, make_plan
from placement.schedule.program import Commit, Launch, Recv, Send, values_written
from placement.topology import Rates
from tests.dataflow.oracle import Oracle
from tests.placement.made_up import between_devices, cpus
from tests.placement.strategies.models import (
    Model,
    assert_same_state,
    convolutional,
    cross_entropy,
    dense,
    numpy_devices,
    tied_embedding,
)

Sharded = df.distribute.ShardedStrategy
MIB = 1 << 20


def matrix(name, *shape, trainable=True):
    values = df.random_normal(shape, stddev=shape[0] ** -0.5, seed=sum(name.encode()))
    return df.Variable(values, name=name, trainable=trainable)


def transformer(layers=2, words=37, heads=5, depth=4, hidden=53, length=7):
    width = heads * depth
    tokens = df.placeholder(df.int64, [None, length])
    table = matrix("table", words, width)
    x = df.gather(table, tokens)

    def times(x, name, columns):
        rows = df.reshape(x, [-1, x.shape[-1]])
        return df.reshape(rows @ matrix(name, int(x.shape[-1]), columns), [-1, length, columns])

    def by_head(x):
        return df.transpose(df.reshape(x, [-1, length, heads, depth]), [0, 2, 1, 3])

    for layer in range(layers):
        mean, variance = df.nn.moments(x, [2], keepdims=True)
        normal = (x - mean) * df.rsqrt(variance + 1e-5) * df.Variable(df.ones([width]))
        q, k, v = (by_head(times(normal, f"{name}{layer}", width)) for name in "qkv")
        mixed = df.nn.softmax(df.matmul(q, k, transpose_b=True) / 2) @ v
        mixed = df.reshape(df.transpose(mixed, [0, 2, 1, 3]), [-1, length, width])
        x += times(mixed, f"out{layer}", width)
        wide = df.tanh(times(x, f"up{layer}", hidden) + df.Variable(df.zeros([hidden])))
        x += times(df.nn.dropout(wide, rate=0.1, seed=layer), f"down{layer}", width)
    logits = df.matmul(df.reshape(x, [-1, width]), table, transpose_b=True)
    loss = df.reduce_mean(cross_entropy(df.reshape(tokens, [-1]), logits))
    optimizer = df.train.AdamOptimizer(0.01, epsilon=1e-4)
    grads, variables = zip(*optimizer.compute_gradients(loss), strict=True)
    step = optimizer.apply_gradients(
        zip(df.clip_by_global_norm(grads, 1.0)[0], variables, strict=True)
    )
    return Model(loss, step, lambda rng, rows: {tokens: rng.integers(words, size=(rows, length))})


def deep(layers=24, width=128, frozen=()):
    x = hidden = df.placeholder(df.float32, [None, width])
    for layer in range(layers):
        hidden += df.tanh(hidden @ matrix(f"w{layer}", width, width, trainable=layer not in frozen))
    loss = df.reduce_mean(df.square(hidden))
    optimizer = df.train.AdamOptimizer(1e-3, epsilon=1e-4)
    grads, variables = zip(*optimizer.compute_gradients(loss), strict=True)
    step = optimizer.apply_gradients(
        zip(df.clip_by_global_norm(grads, 1.0)[0], variables, strict=True)
    )
    return Model(loss, step, lambda rng, rows: {x: rng.normal(size=(rows, width))})


def limited(*limits):
    return [df.LogicalDevice("CPU", driver="numpy", memory_limit=int(x)) for x in limits]


def planned(model, strategy, topology, rows=12, **options):
    computation = Request(df.get_default_graph(), model.step, model.feeds(rows=rows)).lower()
    return make_plan(computation, topology, Options(strategy, **options))


def with_devices(**changes):
    devices = cpus(len(next(iter(changes.values())))).devices
    each = [{name: values[d] for name, values in changes.items()} for d in range(len(devices))]
    return replace(cpus(1), devices=tuple(map(lambda x, y: replace(x, **y), devices, each)))


def launches(program):
    return [step for step in program.steps if isinstance(step, Launch)]


def shapes_held(plan):
    programs = plan._schedule.programs
    made = (x.type.shape for p in programs for step in p.steps for x in values_written(step))
    homes = plan._schedule.homes.values()
    return {*made, *(home.type_of(copy).shape for home in homes for copy in home.copies)}


def assert_trains_alike(model, session, steps=20, rows=13):
    oracle = Oracle()
    expected = model.train(oracle, range(steps), rows)
    np.testing.assert_allclose(model.train(session, range(steps), rows), expected, rtol=1e-4)
    assert_same_state(model.state(session), model.state(oracle))


@pytest.mark.parametrize(
    ("build", "memories", "strategy"),
    [
        (transformer, (3, 1, 2), Sharded(shares=[1, 4, 2])),
        (transformer, (2, 3), Sharded(tensor_parallel=2)),
        (transformer, (2, 3, 1, 4), Sharded(shares=[1, 1, 2, 3], tensor_parallel=2)),
        (convolutional, (1, 2, 2), Sharded(tensor_parallel=3)),
        (tied_embedding, (1, 2, 2), Sharded(tensor_parallel=3, microbatches=2)),
        (dense, (3, 1), Sharded(microbatches=3)),
    ],
    ids=lambda x: getattr(x, "__name__", str(x)),
)
def test_twenty_steps_on_unlike_memories_match_one_device(build, memories, strategy, local_session):
    devices = limited(*(x * 64 * MIB for x in memories))
    assert_trains_alike(build(), local_session(devices=devices, strategy=strategy))


def test_state_follows_memory_and_the_batch_follows_speed():
    rates = [Rates().times(0.25), Rates()]
    topology = with_devices(memory=[300 * MIB, 100 * MIB], rates=rates)
    plan = planned(deep(4, frozen=[1]), Sharded(), topology, rows=2000)
    slow, fast = plan.shares.values()
    assert 3 < fast / slow < 6
    homes = plan._schedule.homes
    assert {home.bytes_on(0) / home.bytes_on(1) for home in homes.values() if home.type.rank} == {3}
    assert [name for name in homes if name.startswith("w1")] == ["w1"]
    assert "axis 0, by the devices' memory: 0:96 on CPU:0, 96:128 on CPU:1" in plan.explain("w1")


def test_a_weight_is_sent_ahead_for_each_pass_and_its_gradient_leaves_at_once():
    plan = planned(deep(), Sharded(), cpus(2))
    schedule, (program, _) = plan._schedule, plan._schedule.programs
    assert sum(edge.op == "w12" for edge in between_devices(schedule)) == 2 * 2
    products, sent, received = 0, [], []
    for step in program.steps:
        products += isinstance(step, Launch) and bool(step.kernel.find(MatMul))
        if isinstance(step, Send | Recv) and schedule.edges[step.edge].op == "w12":
            (sent if isinstance(step, Send) else received).append(products)
    assert all(0 < early < late <= early + 8 for early, late in zip(sent, received, strict=True))
    weights = 24 * 128 * 128 * 4
    # Half of the weights, their two moments and their gradients, and room for a few layers.
    assert program.nbytes < (4 / 2 + 0.8) * weights
    updates = program.steps[program.steps.index(Commit()) + 1 :]
    assert all(len(x.outputs) == 3 for x in updates if x.outputs[0].type.rank)


@pytest.mark.parametrize("switch", ["slot_reuse", "regathering"])
def test_a_switch_turns_off_a_saving_of_memory(switch, monkeypatch):
    model = deep()
    usual = planned(model, Sharded(), cpus(2))._schedule.peak_bytes(0)
    monkeypatch.setenv("DATAFLOW_DISABLE", switch)
    assert planned(model, Sharded(), cpus(2))._schedule.peak_bytes(0) > 1.1 * usual


def test_micro_batches_keep_no_whole_gradient():
    model = deep()
    one, four = (planned(model, Sharded(microbatches=n), cpus(2))._schedule for n in (1, 4))
    assert four.peak_bytes(0) < 1.15 * one.peak_bytes(0)


def test_weights_travel_as_bfloat16_and_gradients_do_not():
    plan = planned(deep(3), Sharded(), cpus(2), precision="bfloat16")
    large = [edge for edge in between_devices(plan._schedule) if edge.type.rank == 2]
    assert {x.type.dtype for x in large if x.op.startswith("w")} == {df.bfloat16}
    assert {x.type.dtype for x in large if not x.op.startswith("w")} == {df.float32}


def test_a_transformer_is_split_as_megatron_splits_it():
    plan = planned(transformer(heads=6, hidden=54, words=38), Sharded(tensor_parallel=2), cpus(2))
    axes = {
        name: home.regions[0].axis for name, home in plan._schedule.homes.items() if home.regions
    }
    expected = {"q1": 1, "k1": 1, "v1": 1, "out1": 0, "up1": 1, "down1": 0, "table": 0}
    assert expected.items() <= axes.items()
    assert axes["up1/Adam"] == axes["up1/Adam_1"] == 1
    whole = {(24, 24), (24, 54), (54, 24), (38, 24), (12 * 7, 38), (12, 7, 6, 4), (12, 6, 7, 4)}
    assert not whole & shapes_held(plan)
    # Two sums a layer in each pass, and one each way for the vocabulary.
    sums = [x for x in between_devices(plan._schedule) if x.source and x.type.size >= 12 * 7 * 24]
    assert len(sums) == 2 * 2 * 2 + 2
    assert "no device holds it whole" in plan.explain("up1")
    texts = " ".join(op["reason"]["text"] for op in json.loads(plan.to_json())["ops"])
    assert "splits what it sums over" in texts and "splits its result along axis 1" in texts


def test_groups_divide_each_piece_of_a_weight_again():
    plan = planned(transformer(hidden=64), Sharded(tensor_parallel=2), cpus(4))
    home = plan._schedule.homes["up0"]
    assert [(x.axis, x.start, x.stop) for x in home.regions] == [
        (1, start, start + 16) for start in (0, 32, 16, 48)
    ]
    assert list(plan.shares.values()) == [6] * 4 and (20, 64) not in shapes_held(plan)


def test_convolutions_are_split_by_channels(local_session):
    images = df.placeholder(df.float32, [None, 6, 6, 3])
    x = df.nn.relu(df.nn.conv2d(images, matrix("first", 3, 3, 3, 23), 1, "SAME"))
    x = df.tanh(df.nn.depthwise_conv2d(x, matrix("each", 3, 3, 23, 1), [1, 1, 1, 1], "SAME"))
    x = df.nn.conv2d(x, matrix("second", 3, 3, 23, 9), 1, "SAME")
    x = df.nn.max_pool(
        df.nn.conv2d(df.tanh(x), matrix("third", 3, 3, 9, 11), 1, "SAME"), 2, 2, "SAME"
    )
    loss = df.reduce_mean(df.square(x))
    step = df.train.MomentumOptimizer(1e-3, 0.5).minimize(loss)
    model = Model(loss, step, lambda rng, rows: {images: rng.normal(size=(rows, 6, 6, 3))})
    session = local_session(devices=numpy_devices(2), strategy=Sharded(tensor_parallel=2))
    assert_trains_alike(model, session, 3)
    plan = session.plan(step, model.feeds())
    assert not {(3, 3, 3, 23), (3, 3, 23, 9), (3, 3, 9, 11)} & shapes_held(plan)
    assert all(any(x.kernel.find(Conv) for x in launches(p)) for p in plan._schedule.programs)


@pytest.mark.parametrize("lanes", [1, 2])
def test_a_table_with_sparse_updates_and_a_bad_index(lanes, local_session):
    rows = df.placeholder(df.int32, [None])
    loss = df.reduce_sum(df.square(df.gather(matrix("table", 101, 8), rows)))
    step = df.train.AdagradOptimizer(0.1).minimize(loss)
    model = Model(loss, step, lambda rng, count: {rows: rng.integers(101, size=count)})
    session = local_session(devices=numpy_devices(2), strategy=Sharded(tensor_parallel=lanes))
    with pytest.raises(df.errors.InvalidArgumentError, match="101 is outside"):
        session.run(step, {rows: [0, 101]})
    assert_trains_alike(model, session, 5)
    assert (101, 8) not in shapes_held(session.plan(step, model.feeds()))


@pytest.mark.filterwarnings("ignore:The step would not fit")
@pytest.mark.parametrize(("shares", "rows"), [("auto", 8), ("even", 8), ("even", 64)])
def test_state_of_four_fifths_of_all_memory_trains_on_limits_of_three_to_one(
    shares, rows, local_session
):
    model, total = deep(), 4 * 24 * 128 * 128 * 4 / 0.8
    devices = limited(total * 3 / 4, total / 4)
    session = local_session(devices=devices, strategy=Sharded(shares=shares))
    assert_trains_alike(model, session, 3, rows)
    assert all(session.plan(model.step, model.feeds(rows=rows)).shares.values())


def wide_layer(width, columns):
    x = df.placeholder(df.float32, [None, width])
    loss = df.reduce_mean(df.square(df.tanh(x @ matrix("wide", width, columns)) - 0.5))
    step = df.train.GradientDescentOptimizer(10.0).minimize(loss)
    return Model(loss, step, lambda rng, rows: {x: rng.normal(size=(rows, width))})


@pytest.mark.parametrize("strategy", [None, Sharded()], ids=str)
def test_a_layer_that_fits_no_device_trains_with_no_hints(strategy, local_session):
    model = wide_layer(1024, 4160)  # With its gradient, a quarter of 130 MiB.
    session = local_session(devices=limited(*[90 * MIB / 4] * 2), strategy=strategy)
    assert_trains_alike(model, session, 2, 4)
    training, scoring = (session.plan(x, model.feeds(rows=4)) for x in (model.step, model.loss))
    assert "as by ShardedStrategy(shares='auto', tensor_parallel=2)" in training.explain("wide")
    assert scoring._schedule.homes["wide"] == training._schedule.homes["wide"]


@pytest.mark.parametrize(
    ("strategy", "build", "limit", "words"),
    [
        (Sharded(), lambda: wide_layer(512, 512), MIB / 2, "One weight is too large.*\n.*if each"),
        (df.distribute.MirroredStrategy(), deep, 4 * MIB, r"ShardedStrategy\(\) would divide"),
        (Sharded(), deep, MIB, "variables alone take 4,718,6.. bytes, so more devices"),
    ],
)
def test_a_refusal_says_what_would_fit(strategy, build, limit, words):
    model = build()
    with pytest.raises(df.errors.ResourceExhaustedError, match=words) as raised:
        planned(model, strategy, with_devices(memory=[limit] * 2))
    enough = str(raised.value).split("memory_limit of ")[1].split()[0].replace(",", "")
    assert planned(model, strategy, with_devices(memory=[int(enough)] * 2))


def test_groups_grow_only_until_a_layer_fits():
    model, topology = wide_layer(512, 1024), with_devices(memory=[3 * MIB // 2] * 8)
    assert "tensor_parallel=4)" in planned(model, Sharded(), topology).explain("wide")


def test_a_refusal_does_not_blame_the_batch_for_a_piece_of_a_weight(local_session):
    model, devices = deep(1, 512), limited(*[0.9 * MIB] * 4)
    session = local_session(devices=devices, strategy=Sharded(tensor_parallel=2))
    with pytest.raises(df.errors.ResourceExhaustedError, match="Even a piece of one weight"):
        session.plan(model.step, model.feeds(rows=2))


@pytest.mark.parametrize("stored", [df.constant, df.Variable])
@pytest.mark.parametrize("is_product", [False, True])
def test_any_stored_tensor_that_fits_no_device_is_split(stored, is_product, local_session):
    random = np.random.default_rng(0)
    values, fed = (random.normal(size=x).astype(np.float32) for x in [(301, 500), (1, 500)])
    x, large = df.placeholder(df.float32, [1, 500]), stored(values)
    y = df.matmul(x, large, transpose_b=True)[0] if is_product else df.reduce_sum(x * large, 1)
    session = local_session(devices=limited(*[0.7 * values.nbytes] * 2))
    np.testing.assert_allclose(session.run(y, {x: fed}), values @ fed[0], atol=1e-3)


def test_with_no_strategy_a_refusal_says_what_splitting_would_need():
    model = wide_layer(512, 512)
    with pytest.raises(df.errors.ResourceExhaustedError, match="1,048,576 bytes") as raised:
        planned(model, None, with_devices(memory=[MIB // 2] * 2))
    factor = float(str(raised.value).split("if each had ")[1].split()[0])
    assert factor < 3 and planned(model, None, with_devices(memory=[int(factor * MIB / 2)] * 2))


@pytest.mark.parametrize("lanes", [1, 2])
def test_other_runs_leave_the_variables_where_training_has_them(lanes, local_session):
    model = transformer(layers=1)
    strategy = Sharded(tensor_parallel=lanes)
    session = local_session(
        devices=limited(*(x * MIB for x in (30, 50, 20, 40))), strategy=strategy
    )
    model.train(session, range(1))
    homes = session.plan([model.loss, model.step], model.feeds())._schedule.homes
    doubled = [2 * x for x in df.trainable_variables()]
    for fetches, feeds in ((model.loss, model.feeds(rows=5)), (doubled, None)):
        theirs = session.plan(fetches, feeds)._schedule.homes
        assert all(home == homes[name] for name, home in theirs.items() if home.type.size > 4)


@pytest.mark.usefixtures("stored_results")
def test_a_stored_plan_trains_alike_in_bfloat16(local_session, monkeypatch):
    model, options = transformer(layers=1), {"precision": "bfloat16", "deterministic": True}
    expected = model.train(local_session(devices=numpy_devices(1), **options), range(2))
    for _ in range(2):
        strategy = Sharded(tensor_parallel=2)
        session = local_session(devices=numpy_devices(4), strategy=strategy, **options)
        np.testing.assert_allclose(model.train(session, range(2)), expected, rtol=1e-3)
        monkeypatch.setattr("placement.strategies.sharded.across_lanes", None)


def test_arguments_are_checked(local_session):
    with pytest.raises(df.errors.BadValueError, match="`tensor_parallel` is at least 1"):
        Sharded(tensor_parallel=0)
    with pytest.raises(df.errors.BadValueError, match="3 devices cannot make groups"):
        local_session(devices=numpy_devices(3), strategy=Sharded(tensor_parallel=2))
    assert repr(Sharded(tensor_parallel=4)._among([0, 1, 3])).endswith("tensor_parallel=3)")
