"""Products read and write through transposes."""

import itertools

import numpy as np
import pytest

import dataflow as df
from dataflow.core.shapes import TensorType
from dataflow.passes.simplify import simplify
from dataflow.primitives.matmul import MatMul
from dataflow.primitives.movement import Transpose
from tests.dataflow.oracle import Oracle


def arranged(fetches, feeds):
    """The primitives that are left, once the results are known to be the same."""
    nodes = []

    def rewrite(computation):
        computation = simplify(computation)
        nodes.extend(computation.nodes)
        return computation

    np.testing.assert_equal(
        Oracle(rewrite=rewrite).run(fetches, feeds), Oracle().run(fetches, feeds)
    )
    assert all(
        x.primitive.infer(*x.operand_types) == x.type
        for x in nodes
        if isinstance(x.primitive, MatMul)
    )
    return [node.primitive for node in nodes]


def fed(*shapes):
    rng = np.random.default_rng(0)
    return {df.placeholder(df.float64, shape): rng.integers(-3, 4, shape) for shape in shapes}


def transposes(primitives):
    return sum(isinstance(primitive, Transpose) for primitive in primitives)


def test_attention_and_its_gradients_copy_no_transpose(graph, monkeypatch):
    q, k, v, weights = feeds = fed(*[(2, 5, 3, 4)] * 4)
    scores = df.transpose(q, [0, 2, 1, 3]) @ df.transpose(k, [0, 2, 3, 1])
    mixed = df.transpose(scores @ df.transpose(v, [0, 2, 1, 3]), [0, 2, 1, 3])
    fetches = [mixed, *df.gradients(mixed * weights, [q, k, v])]
    assert transposes(arranged(fetches, feeds)) == 0
    monkeypatch.setenv("DATAFLOW_DISABLE", "product_views")
    assert transposes(arranged(fetches, feeds)) == 8


@pytest.mark.parametrize("order", list(itertools.permutations(range(4))))
def test_any_transpose_keeps_the_result(graph, order):
    back = np.argsort(order)
    a, b = feeds = fed(np.array([2, 3, 4, 5])[back], np.array([2, 3, 5, 6])[back])
    arranged(df.transpose(df.transpose(a, order) @ df.transpose(b, order), order), feeds)


def test_interleaved_products_are_cut_where_their_axes_lie():
    product = MatMul(False, True, (-3, -3, -4))
    a, b = (np.random.default_rng(0).integers(9, size=(2, rows, 4, 6)) for rows in (8, 10))
    types = [TensorType(df.int64, x.shape) for x in (a, b)]
    for sharding in product.shardings(product.infer(*types), *types):
        cut = zip((a, b), sharding.operands, strict=True)
        halves = list(
            map(product.evaluate, *([x, x] if n is None else np.split(x, 2, n) for x, n in cut))
        )
        joins = isinstance(sharding.result, int)
        whole = np.concatenate(halves, sharding.result) if joins else sum(halves)
        np.testing.assert_array_equal(whole, product.evaluate(a, b))


def test_merged_batch_axes_hide_no_transpose(monkeypatch):
    q, k, weights = feeds = fed((2, 5, 3, 4), (2, 6, 3, 4), (2, 3, 5, 6))
    left = df.reshape(df.transpose(q, [0, 2, 1, 3]), [6, 5, 4])
    right = df.reshape(df.transpose(k, [0, 2, 3, 1]), [6, 4, 6])
    scores = df.reshape(left @ right, [2, 3, 5, 6])
    fetches = [scores, *df.gradients(scores * weights, [q, k])]
    assert transposes(arranged(fetches, feeds)) == 0
    monkeypatch.setenv("DATAFLOW_DISABLE", "product_views")
    assert transposes(arranged(fetches, feeds)) == 4


def test_rows_that_merge_time_with_the_batch_are_split_among_devices(local_session, monkeypatch):
    x, offsets, weights = feeds = fed((6, 5, 4), (6, 5, 3), (4, 3))
    weights = df.Variable(np.float64(feeds.pop(weights)))
    rows, shifts = (df.reshape(df.transpose(y, [1, 0, 2]), [30, -1]) for y in (x, offsets))
    result = df.transpose(df.reshape(df.nn.relu(rows @ weights + shifts), [5, 6, 3]), [1, 0, 2])
    fetches = [result, *df.gradients(result * offsets, [x, weights])]

    def run():
        devices = [df.LogicalDevice("CPU", driver="numpy")] * 2
        session = local_session(devices=devices, strategy=df.distribute.MirroredStrategy())
        nodes = session.plan(fetches, feeds)._decisions.placed.nodes
        sizes = {
            n for y in nodes if isinstance(y.primitive, MatMul) for n in y.inputs[0].type.shape
        }
        return session.run(fetches, feeds), max(sizes), transposes(y.primitive for y in nodes)

    values, most_rows, copies = run()
    assert (most_rows, copies) == (15, 0)
    monkeypatch.setenv("DATAFLOW_DISABLE", "batch_major")
    plain, most_rows, _ = run()
    assert most_rows == 30
    np.testing.assert_equal(values, plain)
