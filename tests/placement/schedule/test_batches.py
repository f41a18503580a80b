"""A GPU's like updates share launches."""

import numpy as np
import pytest

import dataflow as df
from dataflow.primitives import elementwise as each
from placement.schedule.batches import batched
from placement.schedule.program import Launch, Value
from tests.workers.codegen.harness import (
    Case,
    backend,
    case,
    check,
    given,
    node,
    oclgrind_report,
    scalar,
)


def update(shape, rate, decay=0.5, dtype=np.float32):
    random = np.random.default_rng(shape)
    weights, gradient = (given(random.normal(size=shape).astype(dtype)) for _ in range(2))
    step = node(each.multiply, gradient, scalar(decay, dtype))
    return case(node(each.subtract, weights, node(each.multiply, step, rate)), step)


def joined(members):
    """The batches of these cases, as cases."""
    arrays = {}

    def value(array, type):
        arrays[id(array)] = array
        return Value(id(array), type)

    launches = [
        Launch(
            x.kernel,
            tuple(map(value, x.arrays, x.kernel.inputs)),
            tuple(Value(-1, x.kernel.type_of(y)) for y in x.kernel.outputs),
            (),
        )
        for x in members
    ]
    return [Case(x.kernel, tuple(arrays[y.buffer] for y in x.inputs)) for x in batched(launches)]


def cases():
    rate, half_rate = given(np.float32(0.1)), given(np.float16(0.1))
    return [
        *joined([update(shape, rate) for shape in [(4,), (33, 32), (1024,), (2, 2, 3)]]),
        *joined([update(shape, rate) for shape in [(257,), (3,), (16, 16)]]),
        *joined([update((8 * n,), half_rate, dtype=np.float16) for n in (1, 200)]),
        *joined([update((12,), given(np.float32(n))) for n in range(3)]),
    ]


def test_each_member_gets_its_own_results():
    assert [x.kernel.members for x in cases()] == [4, 3, 2, 3]
    check(backend("gpu"), cases())


def test_no_member_overruns_or_races():
    assert oclgrind_report(__name__, "cases") == ""


def test_only_equal_arithmetic_joins_and_the_parameters_fit():
    rate = given(np.float32(0.1))
    batches = joined([update((n + 2,), rate, decay=n % 2) for n in range(80)])
    assert sorted(x.kernel.members for x in batches) == [15, 15, 25, 25]
    check(backend("gpu"), batches)


@pytest.mark.parametrize("optimizer", [df.train.AdamOptimizer, df.train.AdagradOptimizer])
def test_training_gives_the_same_bits_in_fewer_launches(optimizer, monkeypatch):
    monkeypatch.setenv("DATAFLOW_SIMULATED_GPUS", "1")

    def trained(disabled):
        monkeypatch.setenv("DATAFLOW_DISABLE", f"ray,{disabled}")
        with df.Graph().as_default():
            df.set_random_seed(0)
            x = df.constant(np.linspace(-1, 1, 24, dtype=np.float32).reshape(4, 6))
            for width in (8, 12, 8, 12):
                x = df.layers.Dense(width, activation="tanh")(x)
            step = optimizer(0.1).minimize(df.reduce_sum(x * x))
            with df.Session(devices=["/gpu:0"]) as session:
                session.run(df.global_variables_initializer())
                for _ in range(3):
                    session.run(step)
                (program,) = session.plan(step)._schedule.programs
                launches = sum(isinstance(x, Launch) for x in program.steps)
                return launches, session.run(df.global_variables())

    (fewer, batched_state), (more, state) = trained(""), trained("batched_updates")
    assert fewer <= more - 6
    for got, expected in zip(batched_state, state, strict=True):
        np.testing.assert_array_equal(got, expected)


def test_updates_that_only_one_arm_makes_stay_in_it(simulated_gpus, local_session):
    simulated_gpus(1)
    with df.Graph().as_default(), local_session(devices=["GPU:0"]) as session:
        first, second, always = ([df.Variable(np.zeros(n, "f")) for n in (4, 8)] for _ in range(3))
        term = df.placeholder(df.float32, ())
        values = df.cond(
            df.reduce_sum(always[0]) < 1,
            lambda: [*(x + term for x in first), *second],
            lambda: [*first, *(x + term for x in second)],
        )
        variables = [*first, *second, *always]
        values = [*values, *(x + term for x in always)]
        step = df.group(*(x.assign(y) for x, y in zip(variables, values, strict=True)))
        session.run(df.global_variables_initializer())
        for added in (1, 2, 4):
            session.run(step, {term: added})
        assert [set(x) for x in session.run(variables)] == [{1}, {1}, {6}, {6}, {7}, {7}]
