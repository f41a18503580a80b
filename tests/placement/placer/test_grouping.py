"""The placer's tasks, which come from fusion."""

import numpy as np
import pytest

import dataflow as df
from dataflow.lowering.request import Request
from placement.fusion.fuse import fuse
from placement.placer.constraints import Colocation, resolve
from placement.placer.grouping import group, is_local
from tests.placement.made_up import cpus
from tests.workers.codegen.graphs import random_graph


def test_the_tasks_of_a_training_step_are_its_kernels():
    x, w = df.placeholder(df.float32, [64, 32]), df.Variable(np.ones((32, 32), np.float32))
    hidden = df.nn.relu(x @ w)
    loss = df.reduce_sum(df.square(hidden - df.reduce_mean(hidden, 1, keepdims=True)))
    fetches = [loss, df.train.MomentumOptimizer(0.1, 0.9).minimize(loss)]
    computation = Request(df.get_default_graph(), fetches, {x: np.ones((64, 32))}).lower()
    grouping = group(computation, resolve(computation, cpus(2)))
    kernels = fuse(computation)
    assert any(len(kernel.outputs) > 1 for kernel in kernels)
    tasks = [{grouping.task_of[x] for x in kernel.outputs} for kernel in kernels]
    assert all(len(each) == 1 for each in tasks)
    assert len(set().union(*tasks)) == len(kernels)


@pytest.mark.parametrize(("choices", "compute_bound"), [(1, 10), (1, 0), (3, 0)])
def test_tasks_keep_constraints_apart_and_follow_what_they_read(
    monkeypatch, choices, compute_bound
):
    monkeypatch.setattr("placement.placer.grouping._COMPUTE_BOUND", compute_bound)
    for seed in range(150):
        computation, rng = random_graph(seed, 40).computation(), np.random.default_rng(seed)
        colocations = {}
        for node in computation.nodes:
            devices = (int(rng.integers(choices)),)
            colocations[node.origin.name] = Colocation(devices, devices, members=(node.origin,))
        grouping = group(computation, colocations)
        for task, subgraph in enumerate(grouping.subgraphs):
            allowed = {colocations[x.origin.name].allowed for x in subgraph.nodes}
            assert allowed == {subgraph.colocation.allowed}
            assert all(grouping.task_of[x] < task for x in subgraph.inputs if not is_local(x))
