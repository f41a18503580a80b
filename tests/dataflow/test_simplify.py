import numpy as np

import dataflow as df
from dataflow.request import Request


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
