"""Activations are computed twice where keeping them would not fit."""

import json
from dataclasses import replace

import numpy as np
import pytest

import dataflow as df
from dataflow.lowering.request import Request
from placement.pipeline import Options, make_plan
from placement.topology import Topology
from tests.placement.made_up import cpus


def network(layers=16, width=32, *, residual=False, dropout=False):
    """Its activations far outweigh its variables."""
    random = np.random.default_rng(0)
    df.set_random_seed(3)
    x = hidden = df.placeholder(df.float32, [None, width], name="x")
    for _ in range(layers):
        w = df.Variable(np.float32(random.standard_normal((width, width)) / width**0.5))
        made = df.tanh(df.matmul(hidden, w), name="activation")
        made = df.nn.dropout(made, rate=0.1) if dropout else made
        hidden = hidden + made if residual else made
    loss = df.reduce_mean(df.square(hidden - x))
    step = df.train.MomentumOptimizer(0.001, 0.9).minimize(loss)
    return [loss, step], {x: np.float32(random.standard_normal((1024, width)))}


def plan_within(limit, fetches, feeds, devices=1, strategy=None):
    computation = Request(df.get_default_graph(), fetches, feeds).lower()
    topology = Topology(tuple(replace(x, memory=int(limit)) for x in cpus(devices).devices))
    return make_plan(computation, topology, Options(strategy))


def peak(plan):
    return max(program.nbytes for program in plan._schedule.programs)


def products(plan):
    return sum(node.primitive.kind == "matmul" for node in plan._decisions.placed.nodes)


@pytest.mark.parametrize(
    ("model", "devices", "strategy"),
    [
        ({}, 1, None),
        ({"residual": True, "dropout": True}, 1, None),
        ({}, 2, df.distribute.MirroredStrategy()),
        ({}, 2, df.distribute.ParameterServerStrategy()),
        ({}, 2, df.distribute.ParameterServerStrategy(synchronous=False)),
        ({"layers": 32}, 2, df.distribute.PipelineStrategy(microbatches=1)),
    ],
    ids=str,
)
def test_it_trains_under_a_limit_that_refuses_it_otherwise(
    local_session, monkeypatch, model, devices, strategy
):
    fetches, feeds = network(**model)
    limit = int(0.6 * peak(plan_within(1e12, fetches, feeds, devices, strategy)))

    def losses(memory_limit):
        device = df.LogicalDevice("CPU", driver="numpy", memory_limit=memory_limit)
        sess = local_session(devices=[device] * devices, strategy=strategy)
        return [sess.run(fetches, feeds)[0] for _ in range(3)]

    with pytest.warns(UserWarning, match="recomputes"):
        assert losses(limit) == losses(None)
    monkeypatch.setenv("DATAFLOW_DISABLE", "recompute")
    with pytest.raises(df.errors.ResourceExhaustedError):
        losses(limit)


def test_a_tighter_limit_redoes_more_but_nothing_three_times():
    fetches, feeds = network(layers=36)
    free = plan_within(1e12, fetches, feeds)
    loose, tight = (plan_within(share * peak(free), fetches, feeds) for share in (0.7, 0.4))
    assert not free._decisions.notes
    assert products(free) < products(loose) < products(tight) < products(free) + 36


def test_cheap_values_are_redone_before_any_product():
    fetches, feeds = network(dropout=True)
    free = plan_within(1e12, fetches, feeds)
    lean = plan_within(0.7 * peak(free), fetches, feeds)
    assert lean._decisions.recomputed
    assert products(lean) == products(free)


def test_a_worker_needs_no_more_memory_than_one_device():
    fetches, feeds = network(layers=6, dropout=True)
    served = plan_within(1e12, fetches, feeds, 2, df.distribute.ParameterServerStrategy())
    assert peak(served) < 1.02 * peak(plan_within(1e12, fetches, feeds))


def test_the_plan_says_what_it_recomputes():
    fetches, feeds = network()
    plan = plan_within(0.6 * peak(plan_within(1e12, fetches, feeds)), fetches, feeds)
    described = json.loads(plan.to_json())
    redone = [op["name"] for op in described["ops"] if op["recomputed"]]
    assert "activation" in redone
    assert "activation_15" not in redone
    assert "its value is recomputed" in plan.explain("activation")
    assert f"recomputes the values of {len(redone)} ops" in described["notes"][0]


def test_what_cannot_fit_even_so_is_refused():
    fetches, feeds = network()
    with pytest.raises(df.errors.ResourceExhaustedError, match="does not fit"):
        plan_within(3 * 1024 * 32 * 4, fetches, feeds)
