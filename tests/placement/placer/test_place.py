"""The placer, its reasons and its predictions, on devices that do not exist."""

import json
from dataclasses import replace

import numpy as np
import pytest

import dataflow as df
from dataflow.core.device_names import DeviceName
from dataflow.lowering.request import Request
from placement.advice import mirroring_note
from placement.cost.refine import corrected
from placement.pipeline import Options, make_plan
from placement.schedule.schedule import Home
from placement.topology import Device, DriverCosts, Link, Rates, Topology
from tests.placement.models import Deep, chain

CPU0, CPU1 = (f"/job:worker/task:0/device:CPU:{index}" for index in range(2))
GPU0 = "/job:worker/task:0/device:GPU:0"


def cpu(index, **facts):
    return Device(DeviceName(0, "CPU", index), **facts)


def gpu(index, **facts):
    fast = {"uses_host_memory": False, "rates": Rates(launch_seconds=1e-4).times(20)}
    return Device(DeviceName(0, "GPU", index), **fast | facts)


def plan_of(fetches, feeds=None, devices=None, **options):
    devices = devices or (cpu(0), cpu(1))
    topology = devices if isinstance(devices, Topology) else Topology(tuple(devices))
    computation = Request(df.get_default_graph(), fetches, feeds).lower()
    return make_plan(computation, topology, Options(**options))


def described(plan, tensor):
    return next(op for op in json.loads(plan.to_json())["ops"] if op["name"] == tensor.op.name)


def reason(plan, tensor):
    return described(plan, tensor)["reason"]["kind"]


def peaks(plan):
    return [device["peak_bytes"] for device in json.loads(plan.to_json())["devices"]]


def two_chains(size=512):
    (a, left), (b, right) = chain(size, name="left"), chain(size, name="right")
    return (a, b), (left, right), left + right


def test_two_chains_get_a_device_each_and_one_transfer():
    matrices, ends, total = two_chains()
    plan, single = plan_of(total), plan_of(total, devices=[cpu(0)])
    assert {plan.device_of(end) for end in ends} == {CPU0, CPU1}
    assert [plan.device_of(x) for x in matrices] == [plan.device_of(x) for x in ends]
    (transfer,) = plan.transfers
    assert {transfer.source, transfer.destination} == {CPU0, CPU1}
    assert transfer.bytes == 512 * 512 * 4
    assert plan.predicted_seconds < 0.53 * single.predicted_seconds
    assert (reason(plan, ends[0]), reason(single, ends[0])) == ("cost", "only_device")
    middle = ends[0].op.inputs[0].op.inputs[0]
    (other,) = described(plan, middle)["alternatives"]
    assert other["seconds"] > 1.1 * plan.predicted_seconds
    assert "next best" in plan.explain(middle)


@pytest.mark.parametrize(
    ("size", "topology"),
    [
        (4, Topology((cpu(0), cpu(1)))),
        (512, Topology(tuple(cpu(i, processors=frozenset({"core:0"})) for i in range(2)))),
        (512, Topology((cpu(0), cpu(1)), Link(bytes_per_second=1e6))),
        (512, Topology((cpu(0, rates=Rates().times(0.01)), cpu(1)))),
    ],
    ids=["tiny graph", "shared core", "slow link", "slow device"],
)
def test_a_second_device_that_would_not_help_is_left_idle(size, topology):
    total = two_chains(size)[2]
    plan = plan_of(total, devices=topology)
    assert sorted(peaks(plan))[0] == 0
    alone = plan_of(total, devices=topology.devices[1:])
    assert plan.predicted_seconds == pytest.approx(alone.predicted_seconds)


@pytest.mark.parametrize("batch", [1, 64, 2048])
def test_no_plan_is_predicted_slower_than_the_best_single_device(batch):
    model, devices = Deep(), [cpu(0), cpu(1), gpu(0)]
    best = min(plan_of(model.step, model.feeds(batch), [x]).predicted_seconds for x in devices)
    assert plan_of(model.step, model.feeds(batch), devices).predicted_seconds <= best


def test_a_partial_name_leaves_the_choice_to_cost():
    with df.device("CPU"):
        _, ends, total = two_chains()
    plan = plan_of(total, devices=[gpu(0), cpu(0), cpu(1)])
    assert {plan.device_of(end) for end in ends} == {CPU0, CPU1}
    assert reason(plan, ends[0]) == "pinned"
    assert described(plan, ends[0])["alternatives"][0]["excluded"] == "request"


def test_float64_goes_to_a_device_that_has_it_or_is_refused_by_name():
    x = df.placeholder(df.float64, [300, 300])
    wide, (_, narrow) = df.matmul(x, x, name="wide"), chain(512)
    feeds = {x: np.zeros((300, 300))}
    plan = plan_of([wide, narrow], feeds, [gpu(0, float64=False), cpu(0)])
    assert (plan.device_of(wide), plan.device_of(narrow)) == (CPU0, GPU0)
    assert reason(plan, wide) == "capability"
    assert "It needs float64, which is missing on GPU:0" in plan.explain(wide)
    with pytest.raises(df.errors.InvalidArgumentError, match=r"test_place.py.*needs float64"):
        plan_of(wide, feeds, [gpu(0, float64=False)])


def test_two_spellings_of_one_device_do_not_conflict():
    with df.device("/gpu:0"):
        a = df.Variable(1.0) + 1.0
    with df.device("/device:GPU:0"), df.colocate_with(a):
        b = a * 2.0
    with df.colocate_with(b):
        c = b * b
    plan = plan_of(c, devices=[cpu(0), gpu(0)])
    assert {plan.device_of(x) for x in (a, b, c)} == {GPU0}
    assert reason(plan, c) == "colocated"


def test_a_conflict_names_both_ops_their_lines_and_the_chain():
    with df.device("CPU:0"):
        first = df.Variable(1.0, name="first")
    with df.colocate_with(first):
        link = df.add(first, 1.0, name="link")
    with df.device("CPU:1"), df.colocate_with(link):
        last = df.square(link, name="last")
    with pytest.raises(df.errors.InvalidArgumentError) as raised:
        plan_of(last)
    for words in (first.op._origin, last.op._origin, "'last' - 'link' - 'first'"):
        assert str(words) in str(raised.value)


def hinted(name, dtype=np.float32, size=4):
    with df.device(name, soft=True):
        return df.exp(df.Variable(np.ones((size, size), dtype)), name="asked")


def pinned_elsewhere():
    with df.device("CPU:0"):
        anchor = df.Variable(1.0, name="anchor")
    with df.colocate_with(anchor):
        return hinted("GPU:0")


def hinted_elsewhere():
    with df.device("CPU:0", soft=True):
        anchor = df.Variable(1.0, name="anchor")
    with df.device("GPU:0", soft=True), df.colocate_with(anchor):
        return df.exp(anchor)


@pytest.mark.parametrize(
    ("build", "asked", "why"),
    [
        (lambda: hinted("GPU:7"), "GPU:7", "there is no such device"),
        (lambda: hinted("GPU:0", np.float64), "GPU:0", "it needs float64"),
        (lambda: hinted("GPU:0", size=600), "GPU:0", "memory"),
        (pinned_elsewhere, "GPU:0", "'anchor'"),
        (hinted_elsewhere, "GPU:0", "has the hint /device:CPU:0"),
    ],
)
def test_a_hint_that_gives_way_says_where_what_and_why(build, asked, why):
    tensor = build()
    plan = plan_of(tensor, devices=[gpu(0, float64=False, memory=1 << 20), cpu(0)])
    op = described(plan, tensor)
    assert op["devices"] == [1]
    assert op["request"] == {"device": f"/device:{asked}", "soft": True}
    assert op["reason"]["kind"] == "hint_overruled"
    assert all(words in plan.explain(tensor) for words in (CPU0, asked, why))


def test_a_hint_is_kept_though_it_is_slower():
    with df.device("CPU:0", soft=True):
        _, end = chain(512)
    plan = plan_of(end, devices=[gpu(0), cpu(0)])
    assert (plan.device_of(end), reason(plan, end)) == (CPU0, "hint_kept")


def test_soft_placement_sends_a_missing_gpu_to_the_cpu_of_its_number():
    with df.device("GPU:1"):
        y = df.Variable(1.0) + 1.0
    plan = plan_of(y, allow_soft_placement=True)
    assert (plan.device_of(y), reason(plan, y)) == (CPU1, "hint_overruled")


@pytest.mark.parametrize(("count", "fraction"), [(2, 0.95), (2, 0.8), (3, 0.6), (4, 0.42)])
def test_a_model_that_fits_no_one_device_is_spread(count, fraction):
    model = Deep()
    limit = int(model.state_bytes * fraction)
    plan = plan_of(model.step, model.feeds(), [cpu(i, memory=limit) for i in range(count)])
    assert max(peaks(plan)) <= limit
    assert {reason(plan, w) for w in model.weights} == {"memory"}


def test_a_model_that_fits_nowhere_is_refused_with_its_needs():
    model = Deep()
    limit = model.state_bytes // 3
    with pytest.raises(df.errors.ResourceExhaustedError) as raised:
        plan_of(model.step, model.feeds(), [cpu(0, memory=limit), cpu(1, memory=limit)])
    for words in (f"{limit:,}", "device:CPU:", "65,536 bytes: float32[128,128]", "models.py:"):
        assert words in str(raised.value)


@pytest.mark.parametrize("bound", ["memory", "largest_allocation"])
def test_a_large_tensor_goes_where_it_fits_or_is_split_or_is_refused_by_name(bound):
    column = df.Variable(np.ones((1000, 1), np.float32))
    outer = df.matmul(column, column, transpose_b=True, name="outer")
    small = gpu(0, **{bound: 3_000_000})
    plan = plan_of(df.matmul(outer, outer), devices=[small, cpu(0)])
    assert (plan.device_of(outer), reason(plan, outer)) == (CPU0, "memory")
    words = f"'outer'.* 4,000,000 bytes .*{GPU0}.* 3,000,000 bytes"
    with pytest.raises(df.errors.ResourceExhaustedError, match=words):
        plan_of(outer, devices=[small])
    plan = plan_of(outer, devices=[small, replace(small, name=DeviceName(0, "GPU", 1))])
    assert "Whole tensors do not fit" in plan.explain(outer)


def test_a_tensor_that_is_fused_away_needs_no_room():
    row = df.Variable(np.ones(2000, np.float32))
    total = df.reduce_sum(df.reshape(row, [2000, 1]) * row, axis=1)
    assert max(peaks(plan_of(total, devices=[cpu(i, memory=1 << 20) for i in range(2)]))) < 1 << 20


def test_room_is_left_for_other_plans_variables_where_it_can_be():
    matrix, end = chain()
    homes = {"other": Home(matrix._type.with_shape((3 << 18,)), (0,))}
    devices = [cpu(index, memory=7 << 19) for index in range(2)]
    assert plan_of(end, devices=devices).device_of(matrix) == CPU0
    assert plan_of(end, devices=devices, homes=homes).device_of(matrix) == CPU1
    homes["other"] = replace(homes["other"], devices=(0, 1))
    assert plan_of(end, devices=devices, homes=homes).device_of(matrix)


def test_variables_move_only_for_a_gain_and_only_if_no_other_plan_keeps_them():
    matrices, ends, total = two_chains()
    homes = {matrix.op.name: Home(matrix._type, (1,)) for matrix in matrices}
    alone = plan_of(ends[0], homes=homes)
    assert (alone.device_of(matrices[0]), reason(alone, matrices[0])) == (CPU1, "home")
    assert {plan_of(total, homes=homes).device_of(x) for x in matrices} == {CPU0, CPU1}
    guest = plan_of(total, homes=homes, settled=frozenset(homes))
    assert {guest.device_of(x) for x in matrices} == {CPU1}
    assert {guest.device_of(x) for x in ends} == {CPU0, CPU1}


def test_the_simulator_adds_up_a_run_that_can_be_worked_out_by_hand():
    rates = Rates(4.096e6, 1e6, 1e30, 1e30, launch_seconds=0.0, drain_seconds=0.0)
    link = Link(latency=0.5, bytes_per_second=1024.0, handling_seconds=0.0)
    devices = cpu(0, rates=rates), cpu(1, rates=rates)
    topology = Topology(devices, link, driver=DriverCosts(2.0, 0.0, 0.0, 1e30))
    with df.device("CPU:0"):
        w = df.Variable(np.ones((16, 16), np.float32))
        a = df.matmul(w, w, name="a")
        b = df.matmul(w, w, transpose_a=True, name="b")
    with df.device("CPU:1"):
        c = df.matmul(a, b, name="c")
    # Products take 2 ms, and each KiB spends one second on the link and half on the way.
    plan = plan_of(c, devices=topology)
    assert plan.predicted_seconds == pytest.approx(2 + 0.004 + 1.5 + 0.002)
    shared = replace(topology, default_link=replace(link, medium="wire"))
    assert plan_of(c, devices=shared).predicted_seconds == pytest.approx(2 + 0.002 + 2.5 + 0.002)
    data = json.loads(plan.to_json())
    path = [data["programs"][x["device"]]["steps"][x["step"]] for x in data["critical_path"]]
    assert [step["ops"] for step in path if step["kind"] == "launch"] == [["a"], ["b"], ["c"]]
    assert data["devices"][1]["idle_seconds"] == pytest.approx(plan.predicted_seconds - 0.002)


def test_replicas_on_one_core_take_turns():
    model, strategy = Deep(256), df.distribute.MirroredStrategy()
    crowded = [cpu(index, processors=frozenset({"core:0"})) for index in range(2)]
    apart, together = (
        plan_of(model.step, model.feeds(1001), devices, strategy=strategy)
        for devices in (None, crowded)
    )
    assert together.predicted_seconds > 1.8 * apart.predicted_seconds
    assert sorted(apart.shares.values()) == [500, 501] and set(apart.shares) == {CPU0, CPU1}


@pytest.mark.parametrize("strategy", [None, df.distribute.MirroredStrategy()])
def test_the_json_form_is_whole_and_consistent(strategy):
    model = Deep()
    devices = [cpu(i, memory=model.state_bytes * (4 if strategy else 1)) for i in range(2)]
    plan = plan_of(model.step, model.feeds(), devices, strategy=strategy)
    data = json.loads(plan.to_json())
    assert (data["format"], data["version"]) == ("dataflow-plan", 1)
    ops = {op["name"]: op for op in data["ops"]}
    assert any(op["forward"] == model.loss.op.name for op in ops.values())
    for op in ops.values():
        assert ops.keys() >= set(op["inputs"])
        assert op["source"]["file"].endswith("models.py")
        assert bool(op["devices"]) != (op["reason"]["kind"] == "no_work")
    arrivals = {(x["edge"], x["destination"]): x["end"] for x in data["transfers"]}
    for program, device in zip(data["programs"], data["devices"], strict=True):
        now = 0
        for step in program["steps"]:
            assert now <= step["start"] <= step["end"] <= data["predicted_seconds"]
            assert device["variable_bytes"] <= step["live_bytes"] <= device["peak_bytes"]
            assert ops.keys() >= set(step["ops"])
            if step["kind"] == "receive":
                assert step["start"] >= arrivals[step["edge"], program["device"]]
            now = step["end"]
    assert sum(x["kind"] == "tensor" for x in data["transfers"]) == len(plan.transfers) > 0


def test_a_name_may_have_dots_as_in_pytorch_and_a_wrong_one_gets_a_hint():
    with df.name_scope("encoder/fc"):
        plan = plan_of(df.Variable(1.0, name="weight") + 1.0)
    assert plan.explain("encoder.fc.weight") == plan.explain("encoder/fc/weight")
    for wrong in ("encoder.fc", "encoder/fc/wieght"):
        with pytest.raises(df.errors.NotFoundError, match=r"Did you mean .*'encoder/fc/weight'"):
            plan.explain(wrong)


def test_asking_about_something_outside_the_plan():
    y, unused = df.Variable(1.0, name="v") + 1.0, df.constant(2.0, name="unused")
    same = df.identity(y)
    plan = plan_of(same)
    assert plan.device_of(same) == plan.device_of("v:0") == CPU0
    with pytest.raises(df.errors.NotFoundError, match="'unused' takes no part"):
        plan.explain(unused)
    with pytest.raises(TypeError):
        plan.device_of(3)


def test_mirroring_is_suggested_only_where_it_would_clearly_gain():
    model = Deep(256, 3)
    assert "MirroredStrategy" in mirroring_note(plan_of(model.step, model.feeds(8192)), Options())
    assert mirroring_note(plan_of(model.step, model.feeds(4)), Options()) is None
    slow = Topology((cpu(0), cpu(1)), Link(bytes_per_second=1e6))
    assert mirroring_note(plan_of(model.step, model.feeds(8192), slow), Options()) is None


def test_measured_times_correct_the_topology():
    plan = plan_of(two_chains()[2])

    def timed(factors):
        spans = plan._simulation.steps
        return {d: [span.seconds * factors[d] for span in spans[d]] for d in spans}

    assert corrected(plan._topology, plan._schedule, timed([1.05, 0.95])) is None
    topology = corrected(plan._topology, plan._schedule, timed([1, 10]))
    flops = [device.rates.flops for device in topology.devices]
    assert flops == pytest.approx([Rates().flops, Rates().flops / 10], rel=0.01)
    assert corrected(topology, plan._schedule, timed([1, 10])) is None
