import numpy as np
import pytest

import dataflow as df
from dataflow.lowering.request import Request


def kinds(fetches, feeds):
    computation = Request(df.get_default_graph(), fetches, feeds).lower()
    boundary = ("feed", "fetch", "constant")
    return [n.primitive.kind for n in computation.nodes if n.primitive.kind not in boundary]


def test_needless_work_is_dropped_unless_switched_off(graph, monkeypatch):
    x = df.placeholder(df.float32, [2, 2])
    y = df.matmul(df.transpose(df.exp(x)), df.exp(x) * df.ones([2, 2])) * (df.constant(2.0) + 1)
    feeds = {x: np.eye(2)}
    assert kinds(y, feeds) == ["exp", "matmul", "multiply"]
    monkeypatch.setenv("DATAFLOW_DISABLE", "simplify")
    assert len(kinds(y, feeds)) == 8


def test_ops_that_ask_for_different_devices_stay_apart(graph):
    x = df.placeholder(df.float32, [2])
    with df.device("CPU:0"):
        first, scalar = df.exp(x), df.constant(1.0)
    with df.device("CPU:1"):
        second, moved, bumped = df.exp(x), df.identity(first), scalar + 1
    assert kinds([first, second, moved, bumped], {x: [1, 2]}) == ["exp", "exp", "copy", "add"]


@pytest.mark.parametrize(
    ("taps", "stride", "padding"), [(2, 2, "VALID"), (3, 1, "VALID"), (3, 2, "SAME")]
)
def test_the_backward_pass_of_a_pooled_relu_works_on_the_small_side(
    taps, stride, padding, graph, run, monkeypatch
):
    x, bias = df.placeholder(df.float64, [2, 7, 6, 3]), df.constant([-1.5, 0, 1], df.float64)
    pooled = df.nn.max_pool(df.nn.relu(x + bias), taps, stride, padding)
    grads = df.gradients(df.sin(pooled), [x, bias])
    feeds = {x: np.random.default_rng(0).normal(size=(2, 7, 6, 3))}

    nodes = Request(graph, grads, feeds).lower().nodes
    large = {
        n.primitive.kind for n in nodes if any(t.shape == (2, 7, 6, 3) for t in n.operand_types)
    }
    assert large.isdisjoint({"select", "less"})
    assert ("reduce_add" in large) == (padding == "SAME")
    simplified = run(grads, feeds)
    monkeypatch.setenv("DATAFLOW_DISABLE", "simplify")
    for ours, plain in zip(simplified, run(grads, feeds), strict=True):
        np.testing.assert_allclose(ours, plain, rtol=1e-12)
