import json
from dataclasses import replace
from itertools import groupby

import numpy as np
import pytest

import dataflow as df
from dataflow.lowering.request import Request
from placement.pipeline import Options, make_plan
from placement.topology import Topology
from tests.dataflow.oracle import Oracle
from tests.placement.made_up import cpus
from tests.placement.models import Deep
from tests.placement.strategies.models import convolutional, numpy_devices, tied_embedding


def plan_of(fetches, feeds, topology, **arguments):
    computation = Request(df.get_default_graph(), fetches, feeds).lower()
    return make_plan(computation, topology, Options(df.distribute.PipelineStrategy(**arguments)))


def stages_of(plan, weights):
    return [int(plan.device_of(each)[-1]) for each in weights]


def test_equal_layers_make_equal_stages():
    model = Deep(width=256, layers=12)
    plan = plan_of(model.step, model.feeds(256), cpus(4))
    assert stages_of(plan, model.weights) == [0] * 3 + [1] * 3 + [2] * 3 + [3] * 3
    assert "stage 2 of 4" in plan.explain(model.weights[4])
    # Only activations and their gradients cross, once for each micro-batch.
    large = [x.bytes for x in plan.transfers if x.bytes > 100]
    assert large == [64 * 256 * 4] * (3 * 2 * 4)


def test_a_faster_device_takes_more_layers():
    model, (fast, slow) = Deep(width=256, layers=12), cpus(2).devices
    topology = Topology((fast, replace(slow, rates=slow.rates.times(1 / 3))))
    plan = plan_of(model.step, model.feeds(256), topology)
    assert stages_of(plan, model.weights) == [0] * 9 + [1] * 3


def test_a_small_device_takes_only_what_fits():
    model, (large, small) = Deep(width=256, layers=12), cpus(2).devices
    topology = Topology((large, replace(small, memory=model.state_bytes // 2)))
    plan = plan_of(model.step, model.feeds(16), topology)
    assert 1 <= stages_of(plan, model.weights).count(1) <= 3


def test_each_stage_alternates_forward_and_backward():
    model = Deep(width=64, layers=6)
    plan = plan_of(model.step, model.feeds(60), cpus(3), microbatches=5)
    products = [x for x in plan._decisions.placed.nodes if x.primitive.kind == "matmul"]

    def turns(device):
        own = (x for x in products if x.device == device)
        labels = (f"{'B' if x.origin.is_backward else 'F'}{x.microbatch}" for x in own)
        return " ".join(label for label, _ in groupby(labels))

    assert turns(0) == "F0 F1 F2 B0 F3 B1 F4 B2 B3 B4"
    assert turns(2) == "F0 B0 F1 B1 F2 B2 F3 B3 F4 B4"


def test_micro_batches_let_the_stages_work_at_once():
    model = Deep(width=512, layers=8)
    one, eight = (plan_of(model.step, model.feeds(4096), cpus(4), microbatches=m) for m in (1, 8))
    # At best (8 + 3) / 32.
    assert eight.predicted_seconds < 0.45 * one.predicted_seconds


def test_batch_statistics_are_named_and_a_masked_mean_holds_nothing_up():
    model = convolutional()
    (note,) = json.loads(plan_of(model.step, model.feeds(), cpus(2)).to_json())["notes"]
    assert "moments" in note
    assert "needs every row" in note
    model = tied_embedding()
    assert json.loads(plan_of(model.step, model.feeds(), cpus(2)).to_json())["notes"] == []


def test_a_pin_holds():
    model = Deep(width=32, layers=4)
    with df.device("CPU:0"):
        doubled = model.loss * 2
    plan = plan_of([doubled, model.step], model.feeds(), cpus(2))
    assert plan.device_of(doubled).endswith("CPU:0")
    assert plan.device_of(model.loss).endswith("CPU:1")


@pytest.mark.parametrize("rows", [0, 1, 7])
def test_more_devices_than_ops_and_more_pieces_than_rows(local_session, rows):
    x = df.placeholder(df.float32, [None, 3])
    y, feeds = x * df.Variable([1.0, 2.0, 3.0]), {x: np.ones((rows, 3))}
    strategy = df.distribute.PipelineStrategy(microbatches=16)
    session = local_session(devices=numpy_devices(3), strategy=strategy)
    np.testing.assert_array_equal(session.run(y, feeds), Oracle().run(y, feeds))
    assert session.run(df.constant(2) + 3) == 5


@pytest.mark.parametrize(("bad", "error"), [(0, ValueError), (2.5, TypeError), (True, TypeError)])
def test_bad_counts_are_refused(bad, error):
    with pytest.raises(error, match="microbatches"):
        df.distribute.PipelineStrategy(microbatches=bad)
