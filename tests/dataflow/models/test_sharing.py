"""A Session that the user opens never takes a trained Model for an untrained one."""

from typing import Protocol

import numpy as np
import pytest

import dataflow as df
from dataflow.models.session import Session

ONE = np.ones((1, 1), np.float32)


@pytest.fixture
def model():
    """Each step takes its weight half of the way to 1."""
    model = df.Sequential([df.Input([1]), df.layers.Dense(1, None, False, "zeros")])
    model.compile(df.train.GradientDescentOptimizer(0.25), "mse")
    return model


def output(model, session):
    return session.run(model.output, {model.input: ONE}).item()


def open_session():
    return df.Session(devices=1, graph=None)


@pytest.mark.parametrize("closes", [False, True])
def test_it_runs_saves_and_exports_the_trained_weights(model, closes, tmp_path):
    model.fit(ONE, ONE)
    if closes:
        model.close()
    with open_session() as session:
        assert output(model, session) == 0.5
    with open_session() as session:
        path = df.train.Saver().save(session, tmp_path / "model")
    with open_session() as session:
        df.saved_model.save(session, tmp_path / "saved", {"x": model.input}, {"y": model.output})
    assert df.train.load_variable(path, model.weights[0].op.name) == 0.5
    with df.Graph().as_default(), open_session() as session:
        assert session.run(df.saved_model.load(tmp_path / "saved").variables) == [0.5]


def test_it_follows_whatever_is_written_after_it_opened(model):
    session, own = open_session(), df.Variable(0)
    session.run([df.global_variables_initializer()])
    session.run(own.assign(7))
    assert df.function(lambda: own + 0)() == 0
    for expected in (0.5, 0.75):
        model.fit(ONE, ONE, devices=int(4 * expected))
        assert output(model, session) == expected
    model.set_weights([3 * ONE])
    assert output(model, session) == 3
    df.function(lambda: model.weights[0].assign_add(ONE))()
    assert (output(model, session), session.run(own)) == (4, 7)


def test_a_model_in_its_block_sees_its_writes_but_not_an_initializer(model):
    model.fit(ONE, ONE)
    with open_session() as session:
        session.run(df.global_variables_initializer())
        assert (output(model, session), model.predict(ONE)) == (0, 0.5)
        model.weights[0].load(3 * ONE)
        assert model.get_weights()[0] == model.predict(ONE) == 3
        model.fit(ONE, ONE)
        assert output(model, session) == 2
        session.run(model.weights[0].assign(9 * ONE))
    assert model.predict(ONE) == 2


def test_weights_that_went_with_a_closed_session_are_not_replaced_in_silence(model, tmp_path):
    with open_session():
        model.fit(ONE, ONE)
        model.save_weights(tmp_path / "weights")
        assert output(model, open_session()) == 0.5
    with pytest.raises(ValueError, match="now closed"):
        df.Model(model.input, model.output).predict(ONE)
    with open_session() as session:
        with pytest.raises(ValueError, match="now closed"):
            output(model, session)
        model.load_weights(tmp_path / "weights")
        assert model.predict(ONE) == 0.5


def test_closing_a_model_s_own_session_keeps_its_weights(model):
    model.fit(ONE, ONE)
    with model.session as session:
        assert output(model, session) == 0.5
    model.fit(ONE, ONE)
    assert model.predict(ONE) == 0.75


def test_a_session_has_all_that_models_ask_of_one(local_session):
    session = local_session(devices=[df.LogicalDevice("CPU", driver="numpy")])
    ours = [base for base in Session.__mro__ if base.__module__.startswith("dataflow.")]
    wanted = {x for base in ours for x in (*vars(base), *base.__annotations__)}
    wanted -= {*dir(Protocol), *(x for x in wanted if x.startswith("__"))}
    assert {"run", "_sync", "_own_values"} <= wanted <= set(dir(session))
