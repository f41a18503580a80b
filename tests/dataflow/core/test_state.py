"""What a read sees, the order of writes, and the optimisers' formulas."""

import numpy as np
import pytest

import dataflow as df
from tests.dataflow.oracle import Oracle


def test_a_read_sees_the_start_of_the_run_unless_it_follows_a_write(run):
    v = df.Variable(5)
    write = v.assign(7)
    unordered, by_data = v * 1, write + v
    with df.control_dependencies([write]):
        by_control = v.read_value()
    later = v.assign_add(1)
    assert run([v, unordered, by_data, by_control, later]) == [5, 5, 14, 7, 8]
    assert run(v) == 8


def test_unordered_writes_apply_in_building_order(run):
    v = df.Variable(1)
    writes = [v.assign_add(2), v.assign(10), v.assign_sub(3)]
    assert run(writes[::-1]) == [7, 10, 3]
    assert run(v) == 7


def test_two_variables_swap(run):
    a, b = df.Variable(1), df.Variable(2)
    run([a.assign(b), b.assign(a)])
    assert run([a, b]) == [2, 1]


def test_feeding_a_write_skips_it(run):
    v = df.Variable(5)
    write = v.assign(7)
    assert run(write + v, {write: 1}) == 6
    assert run(v) == 5


def test_a_gradient_sees_what_its_forward_op_saw(run):
    v, x = df.Variable(3.0), df.constant(1.0)
    product = v * x
    with df.control_dependencies([v.assign(100.0)]):
        loss = df.identity(product)
    assert run(df.gradients(loss, x)) == [3]


def test_an_initial_value_may_read_another_variable(run):
    w = df.Variable(df.random_normal([3]))
    twice = df.Variable(w.initialized_value() * 2)
    assert run(twice).tolist() == (2 * run(w)).tolist()


def descent(w, g, state, t):
    return w - 0.1 * g


def momentum(w, g, state, t, nesterov=False):
    state["a"] = state.get("a", 0) * 0.9 + g
    return w - 0.1 * (g + 0.9 * state["a"] if nesterov else state["a"])


def adam(w, g, state, t):
    state["m"] = 0.9 * state.get("m", 0) + 0.1 * g
    state["v"] = 0.999 * state.get("v", 0) + 0.001 * g * g
    rate = 0.1 * np.sqrt(1 - 0.999**t) / (1 - 0.9**t)
    return w - rate * state["m"] / (np.sqrt(state["v"]) + 1e-8)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("make", "formula"),
    [
        (df.train.GradientDescentOptimizer, descent),
        (lambda rate: df.train.MomentumOptimizer(rate, 0.9), momentum),
        (
            lambda rate: df.train.MomentumOptimizer(rate, 0.9, use_nesterov=True),
            lambda *arguments: momentum(*arguments, nesterov=True),
        ),
        (df.train.AdamOptimizer, adam),
    ],
)
def test_five_steps_follow_the_formula(make, formula, dtype, run):
    expected, state = np.array([1.0, -2, 0.5]), {}
    w, rate = df.Variable(expected.astype(dtype)), df.placeholder(dtype)
    count = df.train.get_or_create_global_step()
    step = make(rate).minimize(df.reduce_sum(df.sin(w)), count)
    for t in range(1, 6):
        run(step, {rate: 0.1})
        expected = formula(expected, np.cos(expected), state, t)
    np.testing.assert_allclose(
        run(w), expected, rtol=0, atol=5e-6 if dtype is np.float32 else 1e-12
    )
    assert run(count) == 5
    assert df.trainable_variables() == [w]


def test_the_gradient_of_a_lookup_is_sparse_unless_the_table_is_also_used_whole(run):
    table = df.Variable(np.zeros((4, 2), np.float32))
    looked_up = df.reduce_sum(df.gather(table, [[1, 1]])) + 2 * df.reduce_sum(df.gather(table, 3))
    (sparse,) = df.gradients(looked_up, table)
    (dense,) = df.gradients(looked_up + df.reduce_sum(table), table)
    assert sorted(run(sparse).indices) == [1, 1, 3]
    assert run(sparse).dense_shape.tolist() == [4, 2]
    assert run(dense)[:, 0].tolist() == [1, 3, 1, 3]


@pytest.mark.parametrize(
    "make", [lambda: df.train.MomentumOptimizer(0.1, 0.9), df.train.AdamOptimizer]
)
def test_two_steps_in_one_run_apply_in_turn(make, graph):
    w, optimizer = df.Variable(1.0), make()
    steps = [optimizer.minimize(w * slope) for slope in (1, 2)]
    together, apart = Oracle(graph), Oracle(graph)
    for _ in range(3):
        together.run(steps)
        for step in steps:
            apart.run(step)
    assert together.run(df.global_variables()) == apart.run(df.global_variables())


def test_clipping_keeps_a_gradient_sparse(run):
    table = df.Variable(df.zeros([3]))
    (grad,) = df.gradients(df.gather(table, [1, 1]), table)
    clipped = df.clip_by_value(grad, -0.25, 0.25)
    run(df.train.GradientDescentOptimizer(lambda: 1.0).apply_gradients([(clipped, table)]))
    assert run(table).tolist() == [0, -0.25, 0]


def test_a_sparse_gradient_made_by_hand_is_checked(run):
    table, rows = df.Variable(df.zeros([3])), df.placeholder(df.int32, [1])
    grad = df.IndexedSlices(df.ones([1]), rows)
    step = df.train.MomentumOptimizer(1, 0.5).apply_gradients([(grad, table)])
    run(step, {rows: [2]})
    with pytest.raises(df.errors.InvalidArgumentError, match="Index 7 is outside"):
        run(step, {rows: [7]})
    assert run(table).tolist() == [0, 0, -1]


def test_a_copy_starts_from_its_source_as_that_was_when_it_was_built(local_session):
    session = local_session(devices=[df.LogicalDevice("CPU", driver="numpy")])
    w = df.Variable(1.0)
    step, early = w.assign_add(1.0), df.Variable(w.initialized_value())
    session.run(step)
    late = df.Variable(w)
    session.run(step)
    assert [v.eval(session) for v in (w, early, late)] == [3, 1, 2]
