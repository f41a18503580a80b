import json
import re
from dataclasses import replace

import pytest

import dataflow as df
from benchmarks.scaling import cluster
from dataflow.lowering.request import Request
from placement.pipeline import Options, make_plan
from placement.topology import Link, Rates, Topology
from tests.dataflow.oracle import Oracle
from tests.placement.made_up import cpus
from tests.placement.models import Deep
from tests.placement.strategies.models import numpy_devices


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
    assert {"one device", "placement", "mirrored", "sharded", "pipelined"} <= rivals.keys()
    assert rivals["sharded"]["estimated"] and not rivals["one device"]["estimated"]
    assert rivals["one device"]["peak_bytes"] == plan._schedule.peak_bytes(0)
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
    assert chosen(plan_of(Deep(width=1024, layers=8), 128, topology)).startswith("pipelined")


def test_plans_that_do_not_fit_drop_out():
    model = Deep(width=256, layers=8)
    plan = plan_of(model, 16, limited(2, 0.9 * model.state_bytes))
    rivals = rivals_of(plan)
    for name in ("one device", "mirrored"):
        assert "variables alone take 111%" in rivals[name]["refused"]
    assert all(x.nbytes <= 0.9 * model.state_bytes for x in plan._schedule.programs)


def test_micro_batches_are_the_way_out_for_a_large_batch():
    plan = plan_of(Deep(width=16, layers=8), 4096, limited(1, 3 * 4096 * 16 * 4))
    assert "micro-batches" in chosen(plan)


def test_a_refusal_says_what_is_too_large_and_its_advice_is_enough():
    model = Deep(width=64, layers=4)
    with pytest.raises(df.errors.ResourceExhaustedError, match=r"state, take 128 KiB") as refusal:
        plan_of(model, 8, limited(2, 1000))
    limit = re.search(r"limits of ([\d.]+) KiB", str(refusal.value))
    assert plan_of(model, 8, limited(2, float(limit[1]) * 1024))


def test_a_refusal_names_the_tensors_of_the_leanest_plan():
    with pytest.raises(df.errors.ResourceExhaustedError, match=r"(?s)It planned.*largest tensors"):
        plan_of(Deep(width=64, layers=2), 8, limited(2, 40_000))


def test_a_layer_that_fits_no_device_is_split_among_unlike_ones():
    model, (fast, slow) = Deep(width=1024, layers=1), cpus(2).devices
    fast = replace(fast, memory=int(0.49 * model.state_bytes))
    slow = replace(
        slow, model="slow", rates=Rates().times(0.5), memory=int(1.45 * model.state_bytes)
    )
    plan = plan_of(model, 8, Topology((fast, slow)))
    assert chosen(plan).startswith("tensors split")
    assert plan._schedule.homes["w/Momentum"] == plan._schedule.homes["w"]
    assert plan._schedule.homes["w"].bytes_on(1) > 2 * plan._schedule.homes["w"].bytes_on(0)


def test_hosts_behind_a_slow_network_are_stages_whose_devices_share_the_batch():
    model, topology = Deep(width=1024, layers=8), cluster(8, gigabits=10)
    alone = plan_of(model, 4096, topology)
    assert chosen(alone) == "mirrored on task 0 alone"
    assert list(alone.shares.values()) == [1024] * 4 + [0] * 4
    devices = tuple(replace(x, memory=int(1.3 * model.state_bytes)) for x in topology.devices)
    plan = plan_of(model, 4096, replace(topology, devices=devices))
    assert chosen(plan).startswith("2 stages + mirrored 4 ways")
    homes = {plan._schedule.homes[x.op.name].devices for x in model.weights}
    assert homes == {(0, 1, 2, 3), (4, 5, 6, 7)}
    assert "It is in stage 2 of 2" in plan.explain(model.weights[-1])


@pytest.mark.parametrize(
    ("width", "rows", "topology"),
    [(1024, 4, cpus(2)), (512, 8, cpus(3)), (512, 2, cluster(4, 10))],
)
def test_the_estimates_lose_little_against_planning_everything(width, rows, topology, monkeypatch):
    model = Deep(width, layers=2)
    plan = plan_of(model, rows, topology)
    monkeypatch.setenv("DATAFLOW_DISABLE", "layout_estimates")
    best = plan_of(model, rows, topology)
    assert plan.predicted_seconds <= 1.03 * best.predicted_seconds
    assert sum(x["estimated"] for x in rivals_of(plan).values()) > 0
    assert not any(x["estimated"] for x in rivals_of(best).values())


def test_an_evaluation_leaves_the_variables_where_training_has_them(local_session):
    model = Deep(width=256, layers=4)
    devices = numpy_devices(4, memory_limit=int(0.6 * model.state_bytes))
    session = local_session(devices=devices, strategy=df.distribute.AutoStrategy())
    oracle = Oracle()
    for _ in range(2):
        got, wanted = (x.run(model.step, model.feeds(8))[0] for x in (session, oracle))
        assert got == pytest.approx(wanted, rel=1e-4)
    homes = dict(session._runner.variables.homes())
    got, wanted = (x.run(model.loss, model.feeds(24)) for x in (session, oracle))
    assert got == pytest.approx(wanted, rel=1e-4)
    assert session._runner.variables.homes() == homes
