"""What a read sees, the order of writes, and the optimisers' formulas."""

import numpy as np
import pytest

import dataflow as df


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
