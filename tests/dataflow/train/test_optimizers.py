"""Optimisers, schedules and moving averages, against TensorFlow."""

import numpy as np
import pytest

import dataflow as df
from dataflow.lowering.request import Request
from tests.dataflow.train.peers import on_both

OPTIMIZERS = {
    "descent": lambda m: m.train.GradientDescentOptimizer(0.1, False, "Named"),
    "momentum": lambda m: m.train.MomentumOptimizer(0.1, 0.9),
    "nesterov": lambda m: m.train.MomentumOptimizer(0.1, 0.9, False, "Named", True),
    "adagrad": lambda m: m.train.AdagradOptimizer(0.1, 0.3),
    "adadelta": lambda m: m.train.AdadeltaOptimizer(1.0, 0.9, 1e-3),
    "rmsprop": lambda m: m.train.RMSPropOptimizer(0.1, use_locking=True),
    "rmsprop momentum": lambda m: m.train.RMSPropOptimizer(0.1, 0.8, 0.5, 1e-2),
    "rmsprop centred": lambda m: m.train.RMSPropOptimizer(0.1, 0.8, 0.5, 1e-2, False, True),
    "adam": lambda m: m.train.AdamOptimizer(0.1, 0.8, 0.9, 1e-2),
}
LOOKUPS = [[1, 1, 2], [0], [2, 4, 2, 2], [], [4, 1]]
TABLE = np.random.default_rng(0).normal(size=(6, 2)).astype(np.float32)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_five_steps_dense_and_sparse(name):
    def program(m, run):
        dense, sparse, ids = m.Variable(TABLE), m.Variable(TABLE), m.placeholder(m.int32, [None])
        loss = m.reduce_sum(m.sin(dense)) + m.reduce_sum(m.sin(m.gather(sparse, ids)))
        optimizer, count = OPTIMIZERS[name](m), m.train.get_or_create_global_step()
        step = optimizer.minimize(loss, count)
        names = optimizer.get_slot_names()
        slots = {x: [optimizer.get_slot(v, x) for v in (dense, sparse)] for x in names}
        run(m.global_variables_initializer())
        seen = []
        for rows in LOOKUPS:
            run(step, {ids: rows})
            seen.append(run([dense, sparse, count, slots]))
        return seen

    on_both(program)


@pytest.mark.parametrize("name", [name for name in OPTIMIZERS if name != "adam"])
def test_a_sparse_step_computes_nothing_as_large_as_the_table(name, graph):
    table = df.Variable(df.zeros([1000, 4]))
    optimizer = OPTIMIZERS[name](df)
    step = optimizer.minimize(df.reduce_sum(df.gather(table, [1, 1, 7]) ** 2))
    nodes = Request(graph, step, None).lower().nodes
    large = [type(x.primitive).__name__ for x in nodes if x.type.size >= 1000]
    assert sorted(large) == sorted(["Read", "Scatter", "Write"] * (1 + len(optimizer.variables())))


def test_only_the_rows_looked_up_move(local_session):
    table, ids = df.Variable(df.zeros([3])), df.placeholder(df.int32, [None])
    step = df.train.MomentumOptimizer(0.1, 0.9).minimize(df.reduce_sum(df.gather(table, ids)))
    session = local_session(devices=1)
    session.run(step, {ids: [1, 1, 2]})
    session.run(step, {ids: [0, 0, 0]})
    np.testing.assert_allclose(session.run(table), [-0.3, -0.2, -0.1], rtol=1e-6)


def test_adamw_shrinks_before_it_steps_and_spares_those_excluded(run):
    kernel, bias = df.Variable(TABLE, name="kernel"), df.Variable(TABLE, name="bias")
    optimizer = df.train.AdamWOptimizer(0.1, 0.5, exclude_from_weight_decay="bias")
    step = optimizer.minimize(df.reduce_sum(df.sin(kernel) + df.sin(bias)))
    for _ in range(5):
        run(step)
    for variable, decay in ((kernel, 0.5), (bias, 0)):
        w, m, v = TABLE.astype(float), 0, 0
        for t in range(1, 6):
            m, v = 0.9 * m + 0.1 * np.cos(w), 0.999 * v + 0.001 * np.cos(w) ** 2
            rate = 0.1 * np.sqrt(1 - 0.999**t) / (1 - 0.9**t)
            w = w * (1 - 0.1 * decay) - rate * m / (np.sqrt(v) + 1e-7)
        np.testing.assert_allclose(run(variable), w, atol=1e-5)


def test_centred_rmsprop_stays_finite_under_a_steady_gradient(run):
    w = df.Variable(df.zeros([200]))
    slopes = np.linspace(1, 100, 200, dtype=np.float32)
    step = df.train.RMSPropOptimizer(0.1, 0.5, centered=True).minimize(df.reduce_sum(w * slopes))
    for _ in range(40):
        run(step)
    assert np.isfinite(run(w)).all()


def test_schedules():
    def program(m, run):
        step, train = m.placeholder(m.int64, []), m.train
        falling = train.exponential_decay, train.natural_exp_decay, train.inverse_time_decay
        rates = [fall(0.5, step, 4, 0.7, stairs) for fall in falling for stairs in (False, True)]
        rates += [
            train.piecewise_constant(step, [3, 8], [1.0, 0.5, 0.1]),
            train.polynomial_decay(0.5, step, 10),
            train.polynomial_decay(0.5, step, 4, 0.1, 2.0, cycle=True),
            train.cosine_decay(0.5, step, 10, alpha=0.1),
            train.cosine_decay_restarts(0.5, step, 3, m_mul=0.5, alpha=0.1),
            train.cosine_decay_restarts(0.5, step, 4, t_mul=1.0),
        ]
        return [run(rates, {step: number}) for number in range(14)]

    on_both(program)


def test_a_schedule_can_follow_a_warm_up(run):
    step = df.placeholder(df.int64, [])
    fall = df.train.polynomial_decay(1, df.maximum(step - 4, 0), 2, 0)
    rate = df.train.linear_warmup(fall, step, 4)
    assert [run(rate, {step: n}) for n in range(8)] == [0, 0.25, 0.5, 0.75, 1, 0.5, 0, 0]


@pytest.mark.parametrize(
    ("build", "complaint"),
    [
        (lambda: df.train.exponential_decay(0.1, None, 10, 0.5), "global_step"),
        (lambda: df.train.cosine_decay(0.1, 3, 0), "positive"),
        (lambda: df.train.piecewise_constant(1, [5], [0.1]), "take 2 values"),
        (lambda: df.train.piecewise_constant(1, [5, 2], [0.1, 0.2, 0.3]), "increase"),
        (lambda: df.train.AdagradOptimizer(0.1, 0), "positive"),
        (lambda: setattr(df.train.AdamOptimizer(), "learning_rate", 0.1), "df.Variable"),
        (lambda: [df.train.create_global_step() for _ in range(2)], "has a global step"),
    ],
)
def test_bad_settings_are_named(build, complaint):
    with pytest.raises(ValueError, match=complaint):
        build()


@pytest.mark.parametrize("settings", [{}, {"zero_debias": True}, {"num_updates": 3}])
def test_moving_averages(settings):
    def program(m, run):
        w, x = m.Variable([1.0, 2.0], name="w"), m.placeholder(m.float32, [], name="x")
        averages = m.train.ExponentialMovingAverage(0.8, **settings)
        with m.control_dependencies([w.assign_add([1.0, -3.0])]):
            update = averages.apply([w, x])
        assert averages.average_name(w) == "w/ExponentialMovingAverage"
        assert averages.variables_to_restore()["w/ExponentialMovingAverage"] is w
        assert m.moving_average_variables() == [w]
        run(m.global_variables_initializer())
        for value in (5, 7, 1):
            run(update, {x: value})
        return run([averages.average(w), averages.average(x)])

    on_both(program)


def test_rmsprop_can_start_as_keras_does(run):
    w = df.Variable(1.0)
    run(df.train.RMSPropOptimizer(0.1, initial_mean_square=0.0).minimize(3 * w))
    assert run(w) == pytest.approx(1 - 0.1 * 3 / np.sqrt(0.1 * 3**2))
