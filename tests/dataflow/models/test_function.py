import gc
import weakref

import numpy as np
import pytest

import dataflow as df
from workers import session

NUMPY = [df.LogicalDevice("CPU", driver="numpy")]


def test_it_traces_by_type_and_rank_and_not_by_size():
    traced = []

    @df.function
    def total(inputs, axis=None):
        traced.append(inputs["x"].shape)
        return {"sum": df.reduce_sum(inputs["x"], axis), "note": "kept"}

    for rows in range(4):
        for columns in range(3, 6):
            assert total({"x": np.ones((rows, columns))}) == {"sum": rows * columns, "note": "kept"}
    assert total({"x": np.ones(3, np.int32)})["sum"].dtype == np.int32
    assert total({"x": np.ones((2, 3))}, axis=0)["sum"].tolist() == [2, 2, 2]
    assert traced == [(None, 3), (None, None), (None,), (None, 3)]


def test_a_function_that_needs_a_size_is_traced_for_each():
    halved = df.function(lambda x: x[:, : x.shape[1] // 2])
    assert [halved(np.ones((1, n))).shape for n in (4, 6)] == [(1, 2), (1, 3)]


def test_writes_run_in_order_though_nothing_returns_them():
    v = df.Variable(1)

    @df.function
    def bump(by):
        before = v * 1
        v.assign_add(by)
        v.assign(v * 2)
        return before, v

    assert [bump(np.int32(1)), bump(np.int32(2))] == [(1, 4), (4, 12)]


def test_functions_share_values_and_take_them_to_other_devices(opened):
    # At this rate, descent diverges from a weight above a half.
    layer = df.layers.Dense(1, kernel_initializer=df.constant_initializer(-0.5))
    norm = df.layers.BatchNormalization(momentum=0.0)
    optimizer = df.train.MomentumOptimizer(0.1, 0.5)

    @df.function
    def forward(x):
        return layer(norm(x, training=True))

    @df.function(devices=2, strategy=df.distribute.MirroredStrategy())
    def train(x, y):
        optimizer.minimize(df.reduce_mean((forward(x) - y) ** 2))

    x = np.float32([[0], [1], [2], [5], [7]])
    assert not np.allclose(forward(x), 2 * x, atol=1)
    assert norm.get_weights()[2] == 0
    for _ in range(60):
        train(x, 2 * x)
    np.testing.assert_allclose(forward(x), 2 * x, atol=0.01)
    assert norm.get_weights()[2] == pytest.approx(3)
    assert sorted(train.plan(x, x).shares.values()) == [2, 3]
    assert [each["devices"] for each in opened] == [None, 2]


def test_variables_made_inside_last_or_are_refused():
    @df.function
    def named(x):
        return df.get_variable("count", initializer=0).assign_add(1)

    @df.function
    def unnamed(x):
        return df.Variable(0).assign_add(1)

    assert [named(np.ones(shape)) for shape in (1, 2, (1, 1))] == [1, 2, 3]
    assert [unnamed(np.ones(shape)) for shape in (1, 2)] == [1, 2]
    with pytest.raises(ValueError, match=r"test_function.py:\d+\) anew each time"):
        unnamed(np.ones((1, 1)))


def test_a_step_that_first_appears_in_a_later_trace_is_taken_once():
    w, optimizer = df.Variable(0.0), df.train.MomentumOptimizer(1.0, 0.0)

    @df.function
    def step(learns):
        if learns:
            optimizer.minimize(w * 1)
        return w

    assert [step(False), step(True), step(True)] == [0, -1, -2]


def test_a_method_with_a_signature():
    class Scaler(df.Module):
        def __init__(self, factor):
            self.factor = df.Variable(factor)

        @df.function(input_signature=[df.TensorSpec([2])])
        def apply(self, x):
            return sum(x) * self.factor

    assert [Scaler(factor).apply([1, 2]) for factor in (1.0, 2.0)] == [3, 6]
    with pytest.raises(ValueError, match="`x` does not fit"):
        Scaler(1.0).apply([1, 2, 3])


def test_it_runs_in_the_enclosing_session_and_never_silently_in_a_fresh_one(local_session, opened):
    v = df.Variable(0)
    bump = df.function(lambda: v.assign_add(1))
    with local_session(devices=NUMPY):
        assert (bump(), v.eval()) == (1, 1)
        with pytest.raises(ValueError, match="give devices"):
            df.function(lambda: v, devices=2)()
    with pytest.raises(ValueError, match="now closed"):
        bump()
    assert not opened


def test_the_shared_session_ends_with_its_graph(monkeypatch):
    monkeypatch.setattr(session, "Session", session.LocalSession)
    function = df.function(lambda x: x + df.Variable(1), devices=NUMPY)
    with df.Graph().as_default():
        assert function(np.int32(1)) == 2
        shared = weakref.ref(function.session)
    gc.collect()
    assert shared() is None


def test_unnamed_functional_layers_are_shared_by_traces_and_not_by_functions():
    first, second = (df.function(lambda x: df.layers.dense(x, 1)) for _ in range(2))
    assert first(np.ones((1, 2))) == first(np.ones((1, 1, 2))) != second(np.ones((1, 2)))
    assert len(df.trainable_variables()) == 4
