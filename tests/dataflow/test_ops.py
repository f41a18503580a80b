"""Every op's value against NumPy, and every gradient against finite differences."""

import inspect

import numpy as np
import pytest

import dataflow as df
from dataflow.primitives import elementwise
from dataflow.primitives.base import Primitive
from dataflow.request import Request
from tests.dataflow.rows import ROWS, derivatives

KNOWN = {
    "all sizes": lambda shape: shape,
    "the rank": lambda shape: (None,) * len(shape),
}


@pytest.mark.parametrize("known", KNOWN)
@pytest.mark.parametrize("row", ROWS, ids=str)
def test_value_type_and_inferred_shape(row, known, run):
    result, feeds = row.built(shape_of=KNOWN[known])
    expected = np.asarray(row.numpy(*feeds.values()))

    np.testing.assert_allclose(run(result, feeds), expected, rtol=2e-5, atol=2e-6, strict=True)
    assert result.dtype == expected.dtype
    if known == "all sizes" and row.name != "placeholder_with_default":
        assert result.shape == expected.shape


def weighed(tensor):
    """A scalar that depends on each element differently, and not linearly."""
    flat = df.reshape(tensor, [-1])
    return df.reduce_sum(df.sin(flat + df.cast(df.range(df.size(flat)) % 7, flat.dtype)))


@pytest.mark.parametrize("row", ROWS, ids=str)
def test_first_and_second_gradients(row, run):
    result, feeds = row.built(np.float64)
    xs = [x for x in feeds if x.dtype.is_floating and feeds[x].size]
    if not xs or not result.dtype.is_floating:
        assert not xs or df.gradients(result, xs) == [None] * len(xs)
        return
    rng, target = np.random.default_rng(0), weighed(result)
    for _ in ("first", "second"):
        found = df.gradients(target, xs)
        grads = [
            df.zeros_like(x) if g is None else df.identity(g)
            for g, x in zip(found, xs, strict=True)
        ]
        for x, grad in zip(xs, run(grads, feeds), strict=True):
            step = rng.normal(size=feeds[x].shape) * 1e-7
            ahead, behind = (run(target, {**feeds, x: feeds[x] + s}) for s in (step, -step))
            assert np.shape(grad) == feeds[x].shape
            assert np.sum(grad * step) == pytest.approx((ahead - behind) / 2, rel=1e-4, abs=1e-12)
        target = df.add_n([weighed(grad) for grad in grads])


def test_every_public_op_has_a_row():
    tested_elsewhere = {
        "assign", "assign_add", "assign_sub", "group", "no_op", "placeholder", "stop_gradient",
        "random_normal", "random_uniform", "truncated_normal", "nn.dropout",
    }  # fmt: skip
    ops = {
        prefix + name
        for prefix, module in (("", df), ("nn.", df.nn))
        for name in module.__all__
        if inspect.isfunction(op := vars(module).get(name)) and hasattr(op, "__wrapped__")
    }
    assert len(ops) > 90
    assert ops - tested_elsewhere - {row.name.split()[0] for row in ROWS} == set()


def test_the_rows_reach_every_primitive_that_computes(graph):
    reached = set()
    for result, feeds in [(df.random_uniform([2]), {}), *(row.built() for row in ROWS)]:
        fetches = [result, *derivatives(result, feeds)]
        request = Request(graph, fetches, feeds)
        reached |= {node.primitive for node in request.lower().nodes}

    def leaves(cls):
        ours = (sub for sub in cls.__subclasses__() if sub.__module__.startswith("dataflow."))
        return {leaf for sub in ours for leaf in leaves(sub)} or {cls}

    computing = {cls for cls in leaves(Primitive) if cls.evaluate is not Primitive.evaluate}
    assert computing - set(map(type, reached)) == set()
    assert set(elementwise.DECLARED.values()) - reached == {elementwise.copy}


@pytest.mark.parametrize("values", [[0.0, 2, 3], [0.0, 0, 3], [0.0, 0, 0]])
def test_a_product_has_its_derivatives_at_zeros(values, run):
    x = df.constant(values)
    (grad,) = df.gradients(df.reduce_prod(x), x)
    (second,) = df.gradients(grad[0], x)
    a, b, c = values
    assert run(grad).tolist() == [b * c, a * c, a * b]
    assert run(second).tolist() == [0, c, b]


def test_ties_share_a_reduction_and_go_first_in_a_pool(run):
    x = df.ones([1, 2, 2, 1])
    shared, first = (
        df.gradients(y, x)[0] for y in (df.reduce_max(x), df.nn.max_pool(x, 2, 2, "SAME"))
    )
    assert run(shared).ravel().tolist() == [0.25] * 4
    assert run(first).ravel().tolist() == [1, 0, 0, 0]


def test_gradients_stop_where_asked(run):
    x = df.constant(3.0)
    y = x * x
    assert run(df.gradients(df.stop_gradient(y) * x, x)) == [9]
    assert run(df.gradients(y * x, [x, y], stop_gradients=[y])) == [9, 3]
    assert run(df.gradients(y, x, grad_ys=2.0)) == [12]


def test_a_placeholder_of_unknown_rank_trains(run):
    x, y, w = df.placeholder("float"), df.placeholder("float"), df.Variable(0.0)
    loss = df.reduce_mean(df.reduce_sum(df.pow(df.nn.dropout(x, 1.0) * w - y, 2), axis=-1))
    step = df.train.GradientDescentOptimizer(0.05).minimize(loss)
    for _ in range(30):
        run(step, {x: [[1, 2]], y: [[3, 6]]})
    assert run(w) == pytest.approx(3)


def test_a_masked_class_adds_nothing_to_the_cross_entropy(run):
    logits = df.constant([[0, 0, -np.inf]], df.float32)
    dense = df.nn.softmax_cross_entropy_with_logits(labels=[[1.0, 0, 0]], logits=logits)
    sparse = df.nn.sparse_softmax_cross_entropy_with_logits(labels=[0], logits=logits)
    for loss in dense, sparse:
        assert run(loss) == pytest.approx(np.log(2))
        assert run(df.gradients(loss, logits)[0]).tolist() == [[-0.5, 0.5, 0]]
