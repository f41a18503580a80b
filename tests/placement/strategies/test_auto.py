import json
from dataclasses import replace

import pytest

import dataflow as df
from dataflow.lowering.request import Request
from placement.pipeline import Options, make_plan
from placement.topology import Link, Topology
from tests.placement.made_up import cpus
from tests.placement.models import Deep


def plan_of(model, rows, topology):
    computation = Request(df.get_default_graph(), model.step, model.feeds(rows)).lower()
    options = Options(df.distribute.AutoStrategy(), deterministic=True)
    return make_plan(computation, topology, options)


def rivals_of(plan):
    return {rival["name"]: rival for rival in json.loads(plan.to_json())["rivals"]}


def chosen(plan):
    (name,) = (name for name, rival in rivals_of(plan).items() if rival["chosen"])
    return name


def limited(count, memory):
    return Topology(tuple(replace(device, memory=int(memory)) for device in cpus(count).devices))


def test_a_tiny_step_stays_on_one_device_and_every_rival_is_recorded():
    model = Deep(width=8, layers=2)
    plan = plan_of(model, 4, cpus(2))
    rivals = rivals_of(plan)
    assert list(rivals) == ["one device", "placement", "mirrored", "sharded", "pipelined"]
    assert chosen(plan) == "one device"
    assert rivals["one device"]["seconds"] == plan.predicted_seconds
    assert plan.transfers == []
    assert all(name in plan.explain(model.loss) for name in rivals)


def test_a_large_batch_is_split():
    plan = plan_of(Deep(width=64, layers=3), 8192, cpus(2))
    assert chosen(plan) == "mirrored"
    assert list(plan.shares.values()) == [4096, 4096]


def test_large_weights_behind_a_slow_link_are_pipelined():
    topology = replace(cpus(2), default_link=Link(bytes_per_second=1e8, medium="cable"))
    assert chosen(plan_of(Deep(width=1024, layers=8), 128, topology)) == "pipelined"


def test_plans_that_do_not_fit_drop_out():
    model = Deep(width=256, layers=8)
    plan = plan_of(model, 16, limited(2, 0.9 * model.state_bytes))
    rivals = rivals_of(plan)
    assert rivals["one device"]["refused"] == rivals["mirrored"]["refused"] is not None
    assert chosen(plan) in ("placement", "pipelined")


def test_micro_batches_are_the_way_out_for_a_large_batch():
    plan = plan_of(Deep(width=16, layers=8), 4096, limited(1, 3 * 4096 * 16 * 4))
    assert chosen(plan) == list(rivals_of(plan))[-1]
    assert "micro-batches" in chosen(plan)


def test_when_nothing_fits_the_error_lists_what_was_tried():
    with pytest.raises(df.errors.ResourceExhaustedError, match=r"(?s)mirrored.*pipelined.*limit"):
        plan_of(Deep(width=64, layers=2), 8, limited(2, 1000))
