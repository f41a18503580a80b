"""Fused attention in whole runs: with new sizes, on several devices, and in little memory."""

import numpy as np
import pytest

import dataflow as df
from dataflow.ir.attention import AttentionOp
from placement.schedule.program import Launch
from tests.dataflow.oracle import Oracle

NUMPY = df.LogicalDevice("CPU", driver="numpy")
WIDTH = 8


def kernels(plan):
    steps = (step for program in plan._schedule.programs for step in program.steps)
    return [x.kernel for x in steps if isinstance(x, Launch) and x.kernel.find(AttentionOp)]


def model(layers, dropout=0.2):
    """Gives its input, its loss and its training op."""
    df.set_random_seed(0)
    rng = np.random.default_rng(0)
    x = h = df.placeholder(df.float32, [None, None, WIDTH])
    seen = (x[:, :, 0] > -1)[:, None, None]
    for _ in range(layers):
        weights = df.Variable(rng.normal(0, 0.4, (WIDTH, 2 * WIDTH)).astype("f"))
        heads = df.reshape(h @ weights, [df.shape(x)[0], df.shape(x)[1], 4, WIDTH // 2])
        q, k, v = df.split(heads, [2, 1, 1], 2)
        y = df.nn.dot_product_attention(q, k, v, None, seen, None, True, dropout_rate=dropout)
        h = h + df.reshape(y, df.shape(x))
    loss = df.reduce_mean(h * h)
    return x, loss, df.train.GradientDescentOptimizer(0.1).minimize(loss)


def trained(session, layers, shapes, monkeypatch):
    """The last plan, having seen that the losses are those of the ops as they were written."""
    x, loss, train = model(layers)
    batches = [np.random.default_rng(0).normal(size=(*each, WIDTH)) for each in shapes]
    found = [session.run([loss, train], {x: batch})[0] for batch in batches]
    plan = session.plan([loss, train], {x: batches[-1]})
    monkeypatch.setenv("DATAFLOW_DISABLE", "attention")
    oracle = Oracle()
    expected = [oracle.run([loss, train], {x: batch})[0] for batch in batches]
    np.testing.assert_allclose(found, expected, rtol=1e-4)
    return plan


def test_one_plan_serves_new_batches_and_lengths(local_session, monkeypatch):
    session, shapes = local_session(devices=1), [(2, 20), (3, 31), (5, 140), (4, 9)]
    plans = []
    make = session._client.runner.run
    monkeypatch.setattr(
        session._client.runner, "run", lambda x, *a, **k: plans.append(x) or make(x, *a, **k)
    )
    plan = trained(session, 1, shapes, monkeypatch)
    assert len(kernels(plan)) == 2 and plans[-1] is plans[-2]
    assert "attention" in plan.explain("attention/matmul_1")


@pytest.mark.parametrize(
    "strategy, pieces",
    [
        (df.distribute.MirroredStrategy(shares=[2, 3]), 2),
        (df.distribute.PipelineStrategy(microbatches=3), 3),
    ],
)
def test_each_piece_of_a_batch_draws_its_own_dropout(local_session, monkeypatch, strategy, pieces):
    session = local_session(devices=[NUMPY] * 2, strategy=strategy)
    plan = trained(session, 2, [(10, 13), (10, 13), (15, 12)], monkeypatch)
    assert len(kernels(plan)) == 2 * 2 * pieces


def test_equal_layers_are_planned_once(local_session, monkeypatch):
    plan = trained(local_session(devices=[NUMPY]), 12, [(2, 9)] * 2, monkeypatch)
    assert len(kernels(plan)) == 24 and plan._decided.computation.repetition


@pytest.mark.filterwarnings("ignore:The step would not fit")
def test_it_is_computed_again_where_memory_is_short(local_session, monkeypatch):
    with df.Graph().as_default():
        x, loss, train = model(8)
        plan = local_session(devices=[NUMPY]).plan([loss, train], {x: np.ones((64, 32, WIDTH))})
    limit = int(0.6 * plan._schedule.programs[0].nbytes)
    session = local_session(devices=[df.LogicalDevice("CPU", driver="numpy", memory_limit=limit)])
    assert len(kernels(trained(session, 8, [(64, 32)] * 2, monkeypatch))) > 16


def test_two_heads_of_8192_tokens_train_in_less_memory_than_one_head_s_scores(local_session):
    length, rng = 8192, np.random.default_rng(0)
    start = [rng.normal(size=(1, length, 2, 16)).astype("f") for _ in range(3)]
    q, k, v = map(df.Variable, start)
    y = df.nn.dot_product_attention(q, k, v, is_causal=True)
    loss = df.reduce_sum(y * y)
    train = df.train.GradientDescentOptimizer(0.02).minimize(loss)
    session = local_session(devices=[df.LogicalDevice("CPU", memory_limit=length * length // 4)])
    (first, output, _), (second, *_) = (session.run([loss, y, train]) for _ in range(2))
    assert second < first
    for row in (0, 4097, length - 1):
        weights = np.exp(start[1][0, : row + 1, 1] @ start[0][0, row, 1].astype("d") / 4)
        expected = weights @ start[2][0, : row + 1, 1] / weights.sum()
        np.testing.assert_allclose(output[0, row, 1], expected, atol=1e-5)
