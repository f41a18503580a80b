"""Runs of several kinds take turns with the same variables, and do not keep moving them."""

import pytest

import dataflow as df
from tests.dataflow.oracle import Oracle
from tests.placement.models import Deep
from tests.placement.strategies.models import assert_same_state, numpy_devices


@pytest.mark.parametrize("main_step_first", [True, False])
@pytest.mark.parametrize(
    ("count", "strategy"),
    [(2, df.distribute.AutoStrategy()), (3, df.distribute.PipelineStrategy(microbatches=2))],
    ids=str,
)
def test_lesser_runs_follow_the_main_step(count, strategy, main_step_first, local_session):
    model, oracle = Deep(width=64, layers=3), Oracle()
    head = df.tanh(df.tanh(model.x @ model.weights[1]) @ model.weights[2])
    runs = [(model.step, model.feeds(4096)), (head, model.feeds(5)), (model.step, model.feeds(3))]
    runs = runs if main_step_first else runs[::-1]
    session = local_session(devices=numpy_devices(count), strategy=strategy, deterministic=True)
    versions = []
    for run in runs * 3:
        session.run(*run)
        oracle.run(*run)
        versions.append(session._runner.variables.version)
    assert len(set(versions[5:])) == 1
    assert (
        len({x.device for x in session.plan(model.step, model.feeds(4096))._schedule.programs}) > 1
    )
    assert_same_state(*(dict(enumerate(x.run(model.weights))) for x in (session, oracle)))


def test_auto_strategy_says_why_it_passed_over_a_faster_plan(local_session):
    model = Deep(width=64, layers=3)
    session = local_session(devices=numpy_devices(2), strategy=df.distribute.AutoStrategy())
    session.run(model.step, model.feeds(4096))
    explanation = session.plan(model.step, model.feeds(3)).explain(model.loss)
    assert "chose 'mirrored'" in explanation
    assert "to move variables; placement" in explanation
