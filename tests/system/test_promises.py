"""Small inputs on which other systems have failed their users, through a real Session."""

import warnings
from dataclasses import replace

import numpy as np
import pytest

import dataflow as df
from placement.topology import Topology
from tests.placement.made_up import cpus, schedule_of


def replicas(count, **arguments):
    return df.Session(devices=count, strategy=df.distribute.MirroredStrategy(), **arguments)


def rows(dtype=df.float32, *rest, name=None):
    return df.placeholder(dtype, [None, *rest], name)


def on_each_replica(session, variable, count):
    """Each replica's copy of a scalar: every row of a batch reads its own device's."""
    x = rows()
    return session.run(x + variable, {x: np.zeros(count)}).tolist()


def test_an_idle_replica_neither_spoils_the_mean_nor_falls_behind():
    x, w = rows(), df.Variable(1.0)
    loss = df.reduce_mean(w * x)
    step = df.train.GradientDescentOptimizer(0.25).minimize(loss)
    with replicas(4) as session:
        assert list(session.plan([loss, step], {x: [1, 2, 6]}).shares.values()) == [1, 1, 1, 0]
        assert session.run([loss, step], {x: [1, 2, 6]})[0] == 3
        assert on_each_replica(session, w, 4) == pytest.approx([0.25] * 4)
        assert len(set(on_each_replica(session, w, 4))) == 1


def test_a_short_last_batch_counts_each_row_once():
    x, w, seen = rows(), df.Variable(0.0), df.Variable(0.0)
    step = df.train.GradientDescentOptimizer(1.0).minimize(df.reduce_mean(w * x))
    count = seen.assign_add(df.reduce_sum(x))
    data = 2.0 ** np.arange(10)
    with replicas(2) as session:
        for start in range(0, 10, 8):
            session.run([step, count], {x: data[start : start + 8]})
        assert session.run([seen, w]) == [1023, -(255 / 8 + 768 / 2)]


@pytest.mark.parametrize("count", [1, 2, 4])
def test_gradients_do_not_scale_with_the_replicas(count):
    x, w = rows(), df.Variable(1.0)
    grads = [df.gradients(reduce(w * x), w)[0] for reduce in (df.reduce_sum, df.reduce_mean)]
    with replicas(count) as session:
        assert session.run(grads, {x: [1, 2, 3, 4]}) == [10, 2.5]


def test_dropout_masks_differ_repeat_and_serve_the_backward_pass():
    x = rows(df.float32, 64)
    y = df.nn.dropout(x, 0.5, seed=7)
    (grad,) = df.gradients(y, x)

    def two_steps(count):
        with replicas(count) as session:
            return np.array([session.run([y, grad], {x: np.ones((2, 64))}) for _ in range(2)])

    steps = two_steps(2)
    assert len(np.unique(steps[:, 0].reshape(4, 64), axis=0)) == 4
    np.testing.assert_array_equal(steps[:, 0], steps[:, 1])
    np.testing.assert_array_equal(steps, two_steps(2))
    np.testing.assert_array_equal(steps, two_steps(1))


def test_accuracy_and_predictions_cover_the_batch_in_order():
    logits, labels = rows(df.float32, 5), rows(df.int64)
    predictions = df.argmax(logits, 1)
    accuracy = df.reduce_mean(df.cast(df.equal(predictions, labels), df.float32))
    with replicas(2) as session:
        found = session.run([predictions, accuracy], {logits: np.eye(5)[::-1], labels: [0] * 5})
    assert found[0].tolist() == [4, 3, 2, 1, 0]
    assert found[1] == pytest.approx(1 / 5)


def test_batch_statistics_are_those_of_the_whole_batch():
    x, running = rows(), df.Variable(0.0)
    mean, variance = df.nn.moments(x, [0])
    fetches, feeds = [mean, variance, running.assign_add(variance / 10)], {x: [0, 2, 4, 6, 8, 10]}
    with df.Session(devices=2, strategy=df.distribute.MirroredStrategy(shares=[1, 2])) as session:
        assert list(session.plan(fetches, feeds).shares.values()) == [2, 4]
        assert session.run(fetches, feeds) == pytest.approx([5, 70 / 6, 7 / 6])
        assert on_each_replica(session, running, 3) == [session.run(running)] * 3


def test_a_head_that_the_loss_ignores_stays_still():
    a, b = df.Variable(1.0), df.Variable(1.0)
    optimizer = df.train.MomentumOptimizer(0.1, 0.9)
    train_a, train_b = optimizer.minimize(a * a), optimizer.minimize(b * b)
    state = [b, optimizer.get_slot(b, "momentum")]
    assert df.gradients(a * a, b) == [None]
    with df.Session(devices=2) as session:
        session.run(train_b)
        before = session.run(state)
        for _ in range(5):
            session.run(train_a)
        assert session.run(state) == before == pytest.approx([0.8, 2])
        assert session.run(a) != 1


@pytest.mark.parametrize("count", [1, 2])
def test_momentum_moves_only_the_rows_looked_up(count):
    ids, table = rows(df.int32), df.Variable(df.zeros([4, 2]))
    step = df.train.MomentumOptimizer(0.1, 0.9).minimize(df.reduce_sum(df.gather(table, ids)))
    with replicas(count) as session:
        session.run(step, {ids: [1, 1, 2]})
        assert session.run(table)[:, 0] == pytest.approx([0, -0.2, -0.1, 0])
        session.run(step, {ids: [0]})
        assert session.run(table)[:, 0] == pytest.approx([-0.1, -0.2, -0.1, 0])


@pytest.fixture(params=["CPU", "GPU"])
def session(request, simulated_gpus):
    """Two replicas, on CPU devices and then on devices presented as GPUs."""
    simulated_gpus(2 if request.param == "GPU" else 0)
    with replicas(2) as opened:
        assert {device.kind for device in opened.devices} == {request.param}
        yield opened


def test_a_million_rows_keep_their_mean(session):
    x = rows(df.float32, 3)
    means = session.run(df.reduce_mean(x, 0), {x: np.full((1_000_000, 3), 0.1, np.float32)})
    assert means == pytest.approx([0.1] * 3, rel=1e-5)


def test_cross_entropy_of_very_small_logits(session):
    logits, labels = rows(df.float32, 2), rows(df.int32)
    loss = df.nn.sparse_softmax_cross_entropy_with_logits(labels=labels, logits=logits)
    value, (grad,) = session.run(
        [loss, df.gradients(loss, logits)], {logits: [[-1000, -1000]], labels: [0]}
    )
    assert value == pytest.approx([np.log(2)])
    assert grad.tolist() == [[-0.5, 0.5]]


def test_a_maximum_sees_no_padding(session):
    x = rows()
    largest = df.reduce_max(x)
    assert [session.run(largest, {x: np.full(n, -2)}) for n in (1, 7, 1001, 70_001) * 2] == [-2] * 8


def test_a_feed_means_the_same_in_any_layout(session):
    matrix = np.arange(15, dtype=np.float32).reshape(5, 3)
    stepped = np.repeat(np.repeat(matrix, 2, 0), 3, 1)[::2, ::3]
    x = rows(df.float32, 3)
    doubled = x * 2
    for form in (
        matrix,
        np.asfortranarray(matrix),
        stepped,
        matrix.tolist(),
        np.float64(matrix),
        matrix.astype(">f4"),
    ):
        np.testing.assert_array_equal(session.run(doubled, {x: form}), matrix * 2, strict=True)


def test_an_empty_batch(session):
    x = rows(df.float32, 3)
    doubled, sums = session.run([x * 2, df.reduce_sum(x * 2, 0)], {x: np.zeros((0, 3))})
    assert doubled.shape == (0, 3)
    assert sums.tolist() == [0, 0, 0]


def test_an_index_out_of_range_fails_the_run_and_changes_nothing(session):
    ids, labels, table = rows(df.int32), rows(df.int64), df.Variable(df.ones([4, 3]))
    loss = df.nn.sparse_softmax_cross_entropy_with_logits(
        labels=labels, logits=df.gather(table, ids)
    )
    step = df.train.AdamOptimizer().minimize(loss)
    before = session.run(df.global_variables())
    for feeds, message in [
        ({ids: [0, 1], labels: [3, 0]}, r"Label 3 is outside the range \[0, 3\)"),
        ({ids: [0, 1], labels: [0, 3]}, r"Label 3 is outside the range \[0, 3\)"),
        ({ids: [4, 0], labels: [0, 0]}, r"Index 4 is outside the range \[0, 4\)"),
        ({ids: [0, -1], labels: [0, 0]}, r"gather .*test_promises.py.*Index -1 is outside"),
    ]:
        with pytest.raises(df.errors.InvalidArgumentError, match=message):
            session.run(step, feeds)
    np.testing.assert_equal(session.run(df.global_variables()), before)
    assert on_each_replica(session, df.reduce_sum(table), 2) == [12, 12]


def test_fractions_are_not_fed_to_integers(session):
    labels = rows(df.int32, name="labels")
    with pytest.raises(TypeError, match=r"'labels'.*int32.*float64 value 0.9"):
        session.run(labels + 1, {labels: [0.9, 1.7]})
    with pytest.raises(TypeError, match="4294967296 cannot be held by int32"):
        session.run(labels + 1, {labels: [2**32]})


@pytest.mark.parametrize("replicated", [False, True])
def test_float64_goes_only_where_it_can_run(replicated):
    first, second = cpus(2).devices
    narrow = replace(first, float64=False)
    x = rows(df.float64, name="precise")
    fetch, feeds = df.exp(x), {x: [1, 2]}
    schedule = schedule_of(fetch, feeds, Topology((narrow, second)), replicated=replicated)
    assert [program.device for program in schedule.programs] == [1]
    with pytest.raises(df.errors.DataflowError, match=r"'precise'.*float64"):
        schedule_of(fetch, feeds, Topology((narrow,)), replicated=replicated)


def test_a_write_on_another_device_follows_the_one_before():
    with df.device("CPU:0"):
        v = df.Variable(5)
        seven = v.assign(7)
    with df.device("CPU:1"), df.control_dependencies([seven]):
        eight = v.assign_add(1)
    with df.Session(devices=2) as session:
        assert session.plan(eight).device_of(eight) == session.devices[1].name
        for _ in range(20):
            session.run(v.initializer)
            assert [session.run(eight), session.run(v)] == [8, 8]


def test_two_spellings_of_a_device_are_one_device(simulated_gpus):
    simulated_gpus(2)
    with df.device("/gpu:0"):
        a = df.constant(1.0)
    with df.device("/device:GPU:0"), df.colocate_with(a):
        b = a + 1
    with df.Session() as session, warnings.catch_warnings(action="error"):
        assert session.run(b) == 2
        plan = session.plan(b)
    assert plan.device_of(a) == plan.device_of(b) == "/job:worker/task:0/device:GPU:0"


def test_colocated_ops_pinned_apart_are_refused_with_what_links_them():
    with df.device("CPU:0"):
        first = df.constant(1.0, name="first")
    with df.colocate_with(first):
        link = df.exp(first, name="link")
    with df.device("CPU:1"), df.colocate_with(link):
        last = df.exp(link, name="last")
    with df.Session(devices=2) as session, pytest.raises(df.errors.InvalidArgumentError) as caught:
        session.run(last)
    for part in "'first'", "'link'", "'last'", "CPU:0", "CPU:1", "colocated", "test_promises.py:":
        assert part in str(caught.value)
