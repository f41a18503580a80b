"""A step made up by hand: A computes a gradient, which B waits for and applies."""

import json

import msgspec
import pytest

from placement.dashboard import analysis
from placement.dashboard.records import Point, Timing
from placement.explain.crossings import edges
from placement.explain.described import Described
from placement.explain.exports import chrome_trace
from placement.explain.findings import findings

TIMING = Timing(0, 1, 10.0, {0: [(0, 4), (4, 5)], 1: [(0, 1), (1, 6), (6, 9)]})


def op(name, device, inputs=(), forward=None, weight=None):
    return {
        "name": name, "kind": "add", "type": None, "inputs": inputs, "forward": forward,
        "request": None, "colocated_with": [], "weight": weight, "devices": [device],
        "reason": {"kind": "cost", "text": "", "related": None},
    }  # fmt: skip


def step(kind, name, edge=None):
    return {"kind": kind, "ops": [name], "edge": edge, "start": 0, "end": 1}


@pytest.fixture
def plan():
    device = {"name": "", "model": "", "memory_limit": 100, "peak_bytes": 10}
    device |= {"compute_seconds": 1, "transfer_seconds": 0, "idle_seconds": 0}
    transfer = {"edge": 0, "kind": "tensor", "source": 0, "destination": 1, "op": "g", "bytes": 64}
    receiving = [step("launch", "other"), step("receive", "g", 0), step("launch", "update")]
    fields = {
        "strategy": None,
        "costs": "calibrated",
        "predicted_seconds": 10,
        "devices": [device | {"short_name": name} for name in "ABC"],
        "ops": [
            op("g", 0, forward="dense/MatMul", weight="dense/w"),
            op("other", 1),
            op("update", 1, ["g"], weight="dense/w"),
        ],
        "programs": [
            {"device": 0, "steps": [step("launch", "g"), step("send", "g", 0)]},
            {"device": 1, "steps": receiving},
        ],
        "transfers": [transfer | {"start": 0, "end": 1}],
        "critical_path": [],
    }
    return msgspec.convert(fields, Described)


def test_a_receive_is_idle_until_its_message_is_sent(plan):
    trace = analysis.measured(plan, [TIMING]).typical
    assert [tuple(vars(x).values()) for x in trace.shares] == [(4, 1, 5), (4, 1, 5), (0, 0, 10)]
    assert trace.critical_path == [(0, 0), (0, 1), (1, 1), (1, 2)]
    assert trace.transfers == [(4, 6)]
    assert [(a.name, b.name, moved) for a, b, moved in edges(plan)] == [("g", "update", 64)]


def test_the_median_step_is_shown_and_one_of_another_plan_is_not(plan):
    timings = [msgspec.structs.replace(TIMING, seconds=x) for x in (90.0, 11.0, 10.0)]
    assert analysis.measured(plan, timings).typical.seconds == 11
    assert analysis.measured(plan, [Timing(0, 1, 1.0, {0: [(0, 1)]})]) is None


def test_findings_name_the_device_the_share_and_the_variable(plan):
    plan.devices[0].peak_bytes = 95
    curves = {"loss": [Point(6, 0, 1, 1, 1), Point(7, 0, None, None, None)]}
    found = findings(analysis.measured(plan, [TIMING]), 20.0)
    assert analysis.divergences(curves) == [(7, "loss")]
    assert [x.text for x in found if x.level == "warning"] == [
        "A is nearly full: the plan takes 95 B of its 100 B.",
        "B waits 40% of the step for the gradient of dense/w from A.",
        "A step takes 2.0× as long as predicted. Other programs may be competing.",
    ]
    notes = " ".join(x.text for x in found if x.level == "note")
    assert "4.0 s on A, 40% of the step" in notes and "no work for C" in notes
    plan.devices[2].rows = 8
    assert not any("no work" in x.text for x in findings(analysis.measured(plan, [TIMING]), None))


def test_a_slow_replica_is_blamed_and_not_the_tensor_that_is_awaited(plan):
    plan.strategy, plan.devices[0].rows, plan.devices[1].rows = "MirroredStrategy", 8, 8
    timing = Timing(0, 1, 10.0, {0: [(0, 8), (8, 8.1)], 1: [(0, 1), (1, 8.2), (8.2, 9.2)]})
    found = findings(analysis.measured(plan, [timing]), None)
    assert [x.text for x in found if x.level == "warning"] == [
        "A sets the pace: it computes for 80% of the step on 8 rows, and B for 20% on 8. "
        'With shares="auto" it would get fewer rows.'
    ]


def test_a_variable_that_fills_the_link_comes_first(plan):
    plan.ops[0].weight = "table"
    plan.transfers[0].bytes = 2_000_000
    timing = Timing(0, 1, 10.0, {0: [(0, 3), (3, 3.1)], 1: [(0, 1), (1, 9), (9, 10)]})
    found = findings(analysis.measured(plan, [timing]))
    first, second = (x for x in found if x.level == "warning")
    assert first.text.endswith("Of the 2 MB that it moves, 2 MB are the gradient of table.")
    assert second.text == "B waits 21% of the step for the gradient of table from A."


def test_a_device_that_starts_late_is_named(plan):
    timing = Timing(0, 1, 10.0, {0: [(0, 4), (4, 5)], 1: [(3, 5), (5, 6), (6, 9)]})
    found = findings(analysis.measured(plan, [timing]), None)
    assert [x.text for x in found if x.level == "warning"] == [
        "B starts late, 30% of the step after the first device."
    ]


def stalling(kernel):
    """A step in which one of B's two kernels stalls. A's takes 2 seconds every time."""
    first, second = (7, 0.1) if kernel else (0.1, 7)
    ends = max(first, 2.1), max(first, 2.1) + second
    return Timing(0, 1, ends[1], {0: [(0, 2), (2, 2)], 1: [(0, first), (first, ends[0]), ends]})


def test_each_op_has_its_own_median_so_that_no_stall_is_blamed_on_it(plan):
    calm = Timing(0, 1, 2.2, {0: [(0, 2), (2, 2)], 1: [(0, 0.1), (0.1, 2.1), (2.1, 2.2)]})
    profile = analysis.measured(plan, [calm, *[stalling(0), stalling(1)] * 2])
    assert profile.typical.steps[1][0] == (0, 7)
    assert profile.ops["other"][1] == pytest.approx((0.1, 0.1, 7))
    assert profile.ops["g"] == {0: (2, 2, 2)}
    assert [x.text for x in findings(profile)] == [
        "B loses 76% of the step to stalls, which strike other kernels each time. "
        "Another program may be using it.",
        "The costliest op is g: 2.0 s on A, 28% of the step.",
        "This plan has no work for C. Moving ops there is not predicted to repay the transfers.",
    ]


def test_a_wait_that_few_steps_show_is_no_finding(plan):
    busy = Timing(0, 1, 10.0, {0: [(0, 4), (4, 5)], 1: [(0, 5), (5, 5), (5, 10)]})
    for waiting, is_found in ((5, False), (7, True)):
        found = findings(analysis.measured(plan, [TIMING] * waiting + [busy] * (9 - waiting)))
        assert any(x.text.startswith("B waits 40%") for x in found) == is_found
        assert (shares := [x.share for x in found if x.share]) == sorted(shares, reverse=True)


def test_a_chrome_trace_has_a_slice_for_each_step_and_an_arrow_for_each_message(plan):
    trace = chrome_trace(plan, {"Measured": analysis.measured(plan, [TIMING]).typical})
    events = json.loads(trace)["traceEvents"]
    assert [(x["tid"], x["name"], x["ts"], x["dur"]) for x in events if x["ph"] == "X"] == [
        (1, "g", 0, 4e6), (1, "send g", 4e6, 1e6),
        (2, "other", 0, 1e6), (2, "receive g", 5e6, 1e6), (2, "update", 6e6, 3e6),
    ]  # fmt: skip
    start, finish = (x for x in events if x["ph"] in "sf")
    assert (start["tid"], finish["tid"], start["id"]) == (1, 2, finish["id"])
