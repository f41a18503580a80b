"""Fused ops: several results, each an ordinary node, and one kernel for them all."""

from contextlib import closing
from dataclasses import dataclass

import numpy as np
import pytest

import dataflow as df
from dataflow.core.origin import Origin
from dataflow.core.shapes import TensorType
from dataflow.ir.builder import Builder
from dataflow.ir.fused import Fused, Splitting
from dataflow.ir.importing import computation_of
from dataflow.primitives.boundary import Feed, Fetch
from dataflow.primitives.elementwise import add, multiply, tanh
from dataflow.primitives.reduction import Reduce
from placement.schedule.program import Launch
from workers.config import ClientOptions
from workers.driver.hosting import OnThreads

X = np.random.default_rng(0).normal(size=(7, 5)).astype("f")
EXPECTED = np.tanh(X), np.tanh(X).sum(0, keepdims=True), np.tanh(X) * X


@dataclass(frozen=True)
class Squashed(Fused):
    schedules: tuple[str, ...] = ("cpu",)

    def result_types(self, x):
        return x, x.with_shape((1, x.shape[1])), x

    def decompose(self, emit, x):
        y = emit(tanh, x)
        return y, Reduce(add, (0,)).lower(emit, y), emit(multiply, y, x)

    def has_kernel(self, schedule, x):
        return schedule in self.schedules

    def splits(self, x):
        yield Splitting((0,), (0, add, 0))


def kernels_of(fused, wanted=(0, 1, 2), devices=1, **options):
    """Those that its results take, having seen that they are right."""
    emit = Builder()
    emit.origin = Origin("squashed")
    results = fused.emit(emit, emit(Feed(0, TensorType(df.float32, X.shape))))
    for at, number in enumerate(wanted):
        emit(Fetch(at), results[number])
    devices = [df.LogicalDevice("CPU", driver="numpy")] * devices
    with closing(ClientOptions(devices=devices, **options).open(OnThreads)) as client:
        step = client.compile(computation_of(emit.nodes, batched_feeds=[0]))
        for got, number in zip(step(X), wanted, strict=True):
            np.testing.assert_allclose(got, EXPECTED[number], atol=1e-6)
        programs = step.plan()._schedule.programs
    return [x.kernel for each in programs for x in each.steps if isinstance(x, Launch)]


@pytest.mark.parametrize("wanted", [(0, 1, 2), (2, 1), (1,)])
@pytest.mark.parametrize("disabled", ["", "fusion"])
def test_one_kernel_gives_the_results_that_are_read(monkeypatch, wanted, disabled):
    monkeypatch.setenv("DATAFLOW_DISABLE", disabled)
    assert [x.fused_results for x in kernels_of(Squashed(), wanted)] == [tuple(sorted(wanted))]


def test_each_replica_has_one_kernel_for_its_share():
    strategy = df.distribute.MirroredStrategy(shares=[2, 5])
    kernels = [x for x in kernels_of(Squashed(), devices=2, strategy=strategy) if x.find(Fused)]
    assert [(x.inputs[0].shape[0], x.fused_results) for x in kernels] == [
        (2, (0, 1, 2)),
        (5, (0, 1, 2)),
    ]


def test_a_target_with_no_kernel_gets_one_decomposition():
    kernels = kernels_of(Squashed(("gpu",)))
    kinds = [step.primitive.kind for kernel in kernels for step in kernel.body]
    assert sorted(kinds) == ["multiply", "reduce_add", "tanh"]


@pytest.mark.parametrize(
    "variable, value", [("DATAFLOW_DISABLE", "fused_ops"), ("DATAFLOW_SCHEDULE", "gpu")]
)
def test_the_switches_decompose_it(monkeypatch, variable, value):
    monkeypatch.setenv(variable, value)
    assert not any(x.find(Fused) for x in kernels_of(Squashed()))
