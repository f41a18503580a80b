import itertools

import pytest

from benchmarks.training import measures, report
from benchmarks.training.on_dataflow import model
from benchmarks.training.trainers import Trainer
from benchmarks.training.workloads import Plain, ResNet, Transformer
from tests.dataflow.oracle import Oracle


@pytest.mark.parametrize(
    "workload", [Plain(4, (2,), (5,)), Transformer(4, 5, 6, 2, 7), ResNet(4, 6, (2, 3))]
)
def test_each_kind_of_model_learns_a_batch(workload):
    graph, fetches, feeds = model(workload)
    oracle = Oracle(graph)
    first, second, third = (oracle.run(fetches, feeds[0])[0] for _ in range(3))
    assert first > second > third


@pytest.mark.parametrize("fall", [0, 0.9 * 0.004, float("nan")])
def test_a_system_that_learns_otherwise_is_not_compared_though_its_losses_are_close(fall):
    def falling(by):
        losses = itertools.count(2.3, -by)
        return Trainer(lambda workload: lambda batch: next(losses))

    alike = {"a": falling(0.004), "b": falling(0.00401)}
    assert measures.step_seconds(alike, "mlp", 1, 0)["b"] > 0
    with pytest.raises(SystemExit, match="losses of mlp differ"):
        measures.step_seconds({"a": falling(0.004), "b": falling(fall)}, "mlp", 1, 0)


def test_a_lead_is_over_the_fastest_peer_on_two_devices():
    seconds = {"pocl": 2, "intel": 8, "pytorch": 6, "jax": 4, "jax-plain": 1}
    assert report.leads(seconds) == {"pocl": 2, "intel": 0.5}


def test_rounded_losses_may_differ_only_towards_the_exact_ones():
    exact, peer = [8.0, 5.0, 2.0], [8.0, 5.5, 3.0]
    measures.require_same_losses("net", {"peer": peer, "ours": [8.0, 5.2, 2.4]}, exact)
    with pytest.raises(SystemExit, match="differ"):
        measures.require_same_losses("net", {"peer": peer, "ours": [8.0, 5.7, 3.6]}, exact)
