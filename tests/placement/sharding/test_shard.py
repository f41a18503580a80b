"""The mirrored rewrite keeps every value, and moves no more than it must."""

import warnings

import numpy as np
import pytest

import dataflow as df
from dataflow.lowering.request import Request
from placement.pipeline import Options, make_plan
from placement.schedule.program import Launch
from placement.sharding.layouts import Split
from tests.placement.made_up import between_devices, cpus, schedule_of


@pytest.mark.parametrize(
    ("length", "weights", "sizes"),
    [
        (10, [1, 1, 1], [4, 3, 3]),
        (3, [1] * 4, [1, 1, 1, 0]),
        (8, [3, 1], [6, 2]),
        (1, [0, 0.1], [0, 1]),
    ],
)
def test_rows_are_shared_in_proportion(length, weights, sizes):
    assert np.diff(Split.by_weights(0, length, weights).bounds).tolist() == sizes


def tied_model(width, batch=None):
    x = df.placeholder(df.float32, [batch, width])
    w = df.Variable(df.random_normal([width, width], stddev=0.1, seed=0), name="w")
    hidden = df.nn.dropout(df.tanh(x @ w), 0.5, seed=0)
    loss = df.reduce_mean(df.square(df.matmul(hidden, w, transpose_b=True) - x))
    return df.train.AdamOptimizer().minimize(loss), w, {x: np.ones((12, width))}


@pytest.mark.parametrize("batch", [None, 12])
def test_a_step_sends_each_gradient_once_and_no_device_sees_the_whole_batch(batch):
    step, _, feeds = tied_model(5, batch)
    schedule = schedule_of(step, feeds, replicated=True)
    assert [
        (e.source, e.nbytes) for e in sorted(between_devices(schedule), key=lambda e: e.source)
    ] == [(0, 100), (1, 100)]
    launches = [s for p in schedule.programs for s in p.steps if isinstance(s, Launch)]
    rows = {each.type.shape[:1] for launch in launches for each in launch.kernel.body}
    assert (6,) in rows
    assert (12,) not in rows
    assert schedule.homes["w"].devices == (0, 1)


def test_a_pinned_variable_stays_on_its_device():
    x = df.placeholder(df.float32, [None, 2])
    with df.device("CPU:1"):
        w = df.Variable([1.0, 2.0], name="w")
    step = df.train.MomentumOptimizer(0.1, 0.9).minimize(df.reduce_sum(x * w))
    homes = schedule_of(step, {x: np.ones((4, 2))}, replicated=True).homes
    assert {name: home.devices for name, home in homes.items()} == {"w": (1,), "w/Momentum": (1,)}


def test_training_with_no_batch_warns(graph):
    def plan(fetches, strategy=df.distribute.MirroredStrategy):
        make_plan(Request(graph, fetches, None).lower(), cpus(2), Options(strategy()))

    w = df.Variable(np.eye(3))
    step = df.train.GradientDescentOptimizer(0.1).minimize(df.reduce_sum(w @ w))
    with warnings.catch_warnings(action="error"):
        plan(df.random_normal([3]))
        plan(w.assign(w @ w))
        plan(step, df.distribute.AutoStrategy)
    with pytest.warns(UserWarning, match="no batch to split"):
        plan(step)


@pytest.mark.parametrize("shares", ["fast", [], [0, 0], [1, -1], [1, float("nan")], [1, "2"], 2])
def test_bad_shares_are_refused(shares):
    with pytest.raises(ValueError, match="`shares`"):
        df.distribute.MirroredStrategy(shares=shares)


def test_the_reason_tells_a_split_op_from_a_combined_one_and_a_replica(local_session):
    x, w = df.placeholder(df.float32, [None, 3]), df.Variable(df.ones([3, 3]))
    rows, update = x @ w, df.exp(w)
    gram = df.matmul(rows, rows, transpose_a=True)
    devices = [df.LogicalDevice("CPU", driver="numpy")] * 2
    session = local_session(devices=devices, strategy=df.distribute.MirroredStrategy())
    plan = session.plan(w.assign(gram + update), {x: np.ones((4, 3))})
    assert "splits its work" in plan.explain(rows)
    assert "combines their results" in plan.explain(gram)
    assert "a replica" in plan.explain(update)
