"""A tensor that fits on no device is split, whatever kind it is."""

import numpy as np
import pytest

import dataflow as df
from dataflow.ir.evaluator import evaluate
from dataflow.lowering.request import Request
from placement.sharding.mesh import Mesh, by_large_tensors
from tests.dataflow.oracle import Oracle
from tests.placement.made_up import cpus
from tests.placement.strategies.models import Model, assert_same_state, weights
from tests.placement.strategies.test_sharded import limited

pytestmark = pytest.mark.filterwarnings("ignore:The step would not fit")
STRATEGIES = [None, df.distribute.AutoStrategy(), df.distribute.ShardedStrategy()]
# Each model has a tensor of about this many bytes.
LARGE = 4 * 601 * 500


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def fed(*shape, rows=False):
    x = df.placeholder(df.float32, [None, *shape[1:]] if rows else shape)
    return x, {x: normal(*shape)}


def trained(loss, feeds):
    step = df.train.MomentumOptimizer(0.1, 0.5).minimize(loss)
    return Model(loss, step, lambda *_: feeds)


def fed_matrix():
    (x, batch), (matrix, feeds) = fed(3, 500, rows=True), fed(601, 500)
    scores = df.matmul(x * weights("scale", 500), matrix, transpose_b=True)
    return trained(df.reduce_mean(df.square(df.tanh(scores) @ matrix)) / 1000, batch | feeds)


def outer_product():
    x, feeds = fed(1, 549, rows=True)
    y = (x * weights("scale", 549))[:, :, None]
    pairs = df.tanh(df.matmul(y, y, transpose_b=True))
    return trained(df.reduce_mean(df.square(pairs @ y)) / 100, feeds)


def long_sequence():
    x, feeds = fed(1, 4001, 3, rows=True)
    hidden = df.tanh(df.layers.Dense(75)(x))
    return trained(df.reduce_mean(df.square(df.layers.Dense(3)(hidden) - x)), feeds)


def large_image():
    x, feeds = fed(1, 301, 125, 1, rows=True)
    hidden = df.tanh(df.nn.conv2d(x, weights("first", 3, 3, 1, 8), 1, "SAME"))
    hidden = df.nn.conv2d(hidden, weights("second", 3, 3, 8, 8), 1, "SAME")
    return trained(df.reduce_mean(df.square(df.nn.max_pool(hidden, 3, 2, "SAME"))), feeds)


def constant():
    x, feeds = fed(1, 500, rows=True)
    sums = df.reduce_sum(df.tanh(x * weights("scale", 500) + normal(601, 500)), 1)
    return trained(df.reduce_mean(df.square(sums)) / 100, feeds)


def variable_that_no_product_reads():
    (x, feeds), large = fed(1, 500, rows=True), df.Variable(normal(601, 500))
    loss = df.reduce_mean(df.square(large - x))
    return Model(loss, large.assign(0.5 * large + x).op, lambda *_: feeds)


@pytest.mark.parametrize("strategy", STRATEGIES, ids=str)
@pytest.mark.parametrize(
    ("build", "shares"),
    [
        (fed_matrix, (0.9, 0.5)),
        (outer_product, (0.9,) * 3),
        (long_sequence, (0.9,) * 3),
        pytest.param(large_image, (0.9,) * 6, marks=pytest.mark.long),
        (constant, (0.9,) * 3),
        (variable_that_no_product_reads, (0.7, 0.7)),
    ],
    ids=lambda x: getattr(x, "__name__", ""),
)
def test_a_tensor_that_fits_no_device_is_split(build, shares, strategy, local_session):
    model, oracle = build(), Oracle()
    session = local_session(devices=limited(*(x * LARGE for x in shares)), strategy=strategy)
    np.testing.assert_allclose(model.train(session, range(2)), model.train(oracle, range(2)), 1e-4)
    assert_same_state(model.state(session), model.state(oracle))


def test_a_value_that_is_wanted_along_two_axes_is_never_whole(local_session):
    x, feeds = fed(549, 549)
    y = df.cumsum(df.cumsum(x, 0), 1)
    session = local_session(devices=limited(*[0.9 * LARGE] * 4))
    expected = feeds[x].cumsum(0).cumsum(1)
    np.testing.assert_allclose(session.run(y, feeds), expected, atol=1e-2)
    assert "split along axis 0, so that the run's large" in session.plan(y, feeds).explain(y)


@pytest.mark.parametrize("seed", range(16))
def test_windows_in_strips_give_what_whole_images_do(seed):
    random = np.random.default_rng(seed)
    taps, stride, pool, step = map(int, random.integers(1, 5, 4))
    paddings = random.choice(["SAME", "VALID"], 2).tolist()
    dilation = int(random.integers(1, 3)) if stride == 1 else 1
    x, feeds = fed(1, *random.permutation([int(random.integers(60, 90)), 20]).tolist(), 2)
    filters = df.constant(normal(taps, taps, 2, 2))
    y = df.nn.conv2d(x, filters, stride, paddings[0], dilations=dilation)
    y = (df.nn.max_pool if seed % 2 else df.nn.avg_pool)(y, pool, step, paddings[1])
    first = df.gradients(df.reduce_sum(df.square(y)), [x, filters])
    fetches = [y, *first, *df.gradients(df.reduce_sum(df.square(first[0])), x)]
    whole = Request(df.get_default_graph(), fetches, feeds).lower()
    placed = by_large_tensors(whole, Mesh(cpus(3), 3), {}, {})
    assert not any(node.type.shape == feeds[x].shape for node in placed.nodes)
    for got, wanted in zip(
        *(evaluate(c, [feeds[x]]).fetches for c in (placed, whole)), strict=True
    ):
        np.testing.assert_allclose(got, wanted, atol=1e-4 * np.abs(wanted).max())


@pytest.mark.parametrize("strategy", STRATEGIES, ids=str)
def test_a_refusal_names_the_tensor_and_the_memory_that_would_do(strategy, local_session):
    model = fed_matrix()
    session = local_session(devices=limited(*[LARGE / 4] * 2), strategy=strategy)
    with pytest.raises(df.errors.ResourceExhaustedError, match="'Placeholder_1'") as raised:
        model.train(session, range(1))
    factor = float(str(raised.value).split(" times ")[0].split()[-1])
    session = local_session(devices=limited(*[factor * LARGE / 4] * 2), strategy=strategy)
    assert factor < 3 and np.isfinite(model.train(session, range(1)))
