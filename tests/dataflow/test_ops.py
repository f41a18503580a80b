"""Corners of ops and gradients that the op table cannot express."""

import numpy as np
import pytest

import dataflow as df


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
