import numpy as np
import pytest

import dataflow as df
from dataflow.primitives.elementwise import Philox
from tests.dataflow.oracle import Oracle

COUNT = 100_000


def test_philox_gives_the_published_words_for_a_zero_counter_and_key():
    words = Philox().evaluate(np.arange(4), np.array(0), np.array(0))
    assert words.tolist() == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]


@pytest.mark.parametrize("dtype", [df.float32, df.float64])
def test_distributions(dtype, run):
    df.set_random_seed(1)
    uniform, normal, truncated = run([
        df.random.uniform([COUNT], -1, 3, dtype),
        df.random.normal([COUNT], 1, 2, dtype),
        df.random.truncated_normal([COUNT], dtype=dtype),
    ])  # fmt: skip
    assert uniform.dtype == normal.dtype == truncated.dtype == dtype
    assert np.histogram(uniform, 4, (-1, 3))[0] == pytest.approx([COUNT / 4] * 4, rel=0.02)
    assert [normal.mean(), normal.std(), np.mean(abs(normal - 1) > 4)] == pytest.approx(
        [1, 2, 0.0455], rel=0.04
    )
    assert abs(truncated).max() <= 2
    assert truncated.std() == pytest.approx(0.8796, rel=0.01)
    assert abs(np.corrcoef([uniform, normal, truncated]) - np.eye(3)).max() < 0.015


def test_integers_cover_their_range_evenly(run):
    drawn = run(df.random_uniform([COUNT], -2, 3, df.int32, seed=1))
    assert np.bincount(drawn + 2) == pytest.approx([COUNT / 5] * 5, rel=0.03)


def test_a_stream_depends_on_the_seed_the_name_and_its_own_runs_alone():
    def second_draw(seed, name, busy=False):
        with df.Graph().as_default() as graph:
            df.set_random_seed(seed)
            other = df.random_uniform([4], name="other") if busy else df.no_op()
            draw = df.random_uniform([4], name=name)
        first, _, second = map(Oracle(graph).run, (draw, other, draw))
        assert first.tolist() != second.tolist()
        return second.tolist()

    assert second_draw(1, "a") == second_draw(1, "a", busy=True)
    assert second_draw(2, "a") != second_draw(1, "a") != second_draw(1, "b")
    assert second_draw(None, "a") != second_draw(None, "a")


def test_dropout_keeps_the_mean_and_shares_noise_along_unit_axes(run):
    keep = df.placeholder(df.float32)
    dropped = df.nn.dropout(df.ones([COUNT, 2]), keep, noise_shape=[None, 1], seed=0)
    values = run(dropped, {keep: 0.8})
    assert dropped.shape == [COUNT, 2]
    assert set(np.unique(values)) == {0, 1.25}
    assert values.mean() == pytest.approx(1, abs=0.01)
    assert (values[:, 0] == values[:, 1]).all()
    assert run(dropped, {keep: 1}).min() == 1


def test_classes_are_drawn_by_their_logits(run):
    logits = np.array([np.log([0.1, 0.6, 0.3]) + 50, [0, -np.inf, 0]], np.float32)
    drawn = run(df.random.categorical(logits, COUNT // 4, seed=1))
    shares = [np.bincount(row) / len(row) for row in drawn]
    assert np.ravel(shares) == pytest.approx([0.1, 0.6, 0.3, 0.5, 0, 0.5], rel=0.05)


def test_a_shuffle_gives_every_order_alike(run):
    shuffled = df.random.shuffle([[0, 0], [1, 1], [2, 2]], seed=1)
    orders, counts = np.unique([run(shuffled) for _ in range(240)], axis=0, return_counts=True)
    assert (np.sort(orders, 1) == [[0, 0], [1, 1], [2, 2]]).all()
    assert counts == pytest.approx([40] * 6, abs=20)


@pytest.mark.parametrize("unique", [True, False])
def test_a_samplers_expected_counts_are_unbiased(unique, run):
    drawn, _, expected = df.nn.log_uniform_candidate_sampler([[0]], 1, 400, unique, 1000, seed=1)
    runs = [run([drawn, expected]) for _ in range(10)]
    assert all((len(set(classes)) == 400) == unique for classes, _ in runs)
    # Each class counts once, on average, when it is weighed by one over its expected count.
    assert np.mean([np.sum(1 / counts) for _, counts in runs]) == pytest.approx(1000, rel=0.08)


def test_float16_draws_stay_below_one_and_finite(run):
    uniform, normal = run(
        [draw([COUNT], dtype=df.float16, seed=1) for draw in (df.random.uniform, df.random.normal)]
    )
    assert 0.999 < uniform.max() < 1
    assert normal.astype(float).std() == pytest.approx(1, rel=0.02)


@pytest.mark.parametrize("seed", [None, 3])
def test_each_session_is_a_new_trial_unless_there_is_a_seed(local_session, seed):
    df.set_random_seed(seed)
    weights, noise = df.Variable(df.random_normal([8])), df.random_normal([8])
    fixed, initialise = df.random_normal([8], seed=1), df.global_variables_initializer()
    trials = []
    for _ in range(3):
        session = local_session(devices=[df.LogicalDevice("CPU", driver="numpy")])
        session.run(initialise)
        trials.append([x.tobytes() for x in session.run([weights, noise, fixed])])
    distinct = [len(set(values)) for values in zip(*trials, strict=True)]
    assert distinct == ([3, 3, 1] if seed is None else [1, 1, 1])
