"""Elements as tensors, in Sessions and in checkpoints."""

import threading
from contextlib import suppress
from unittest.mock import Mock

import numpy as np
import pytest

import dataflow as df
from tests.placement.strategies.models import numpy_devices
from workers.driver.loaded import Loaded
from workers.driver.runner import Runner

Dataset = df.data.Dataset


@pytest.fixture
def session(local_session):
    return local_session(devices=numpy_devices(1))


def drained(session, fetches):
    values = []
    with suppress(df.errors.OutOfRangeError):
        while True:
            values.append(session.run(fetches))
    return values


def test_each_row_counts_once_when_batches_are_split(local_session):
    rows = Dataset.from_tensor_slices(np.arange(10.0)).batch(8).make_one_shot_iterator().get_next()
    session = local_session(devices=numpy_devices(2), strategy=df.distribute.MirroredStrategy())
    fetches = df.reduce_mean(rows), df.reduce_sum(rows)
    assert list(session.plan(fetches).shares.values()) == [4, 4]
    assert drained(session, fetches) == [(3.5, 28), (8.5, 17)]


def test_a_run_draws_only_if_it_needs_to_and_sessions_are_apart(session, local_session):
    number, square = Dataset.range(9).map(lambda n: (n, n * n)).make_one_shot_iterator().get_next()
    assert [session.run(number), session.run(df.constant(7)), session.run(square)] == [0, 7, 1]
    assert session.run(number + 1, {number: 40}) == 41
    assert session.run([number, square]) == [2, 4]
    assert local_session(devices=numpy_devices(1)).run(number) == 0


def test_an_initializer_takes_feeds_and_starts_a_new_order(session):
    values, size = df.placeholder(df.int32, [None]), df.placeholder(df.int64, [])
    dataset = Dataset.from_tensor_slices(values).shuffle(20).batch(size)
    iterator = df.data.make_initializable_iterator(dataset)
    batch, epochs = iterator.get_next(), []
    with pytest.raises(df.errors.InvalidArgumentError, match="needs a value"):
        session.run(batch)
    for rows in (15, 20):
        session.run(iterator.initializer, {values: np.arange(20), size: rows})
        epochs.append(drained(session, batch))
    assert [[len(x) for x in epoch] for epoch in epochs] == [[15, 5], [20]]
    assert np.concatenate(epochs[0]).tolist() != epochs[1][0].tolist()


def test_one_iterator_serves_training_and_validation(session):
    train, held_out = Dataset.range(3), Dataset.range(10, 12)
    iterator = df.data.Iterator.from_structure(train.output_types, train.output_shapes)
    number = iterator.get_next()
    with pytest.raises(df.errors.InvalidArgumentError, match="make_initializer"):
        session.run(number)
    for dataset in (train, held_out, train):
        session.run(iterator.make_initializer(dataset))
        assert drained(session, number) == list(dataset)
    with pytest.raises(TypeError, match="float32"):
        iterator.make_initializer(Dataset.from_tensors(1.0))


def test_no_element_is_lost_to_an_interruption(session):
    interruptions = [KeyboardInterrupt()]

    def numbers():
        for number in range(4):
            if number == 2 and interruptions:
                raise interruptions.pop()
            yield number

    number = Dataset.from_generator(numbers, df.int32, []).make_one_shot_iterator().get_next()
    assert [session.run(number), session.run(number)] == [0, 1]
    with pytest.raises(KeyboardInterrupt):
        session.run(number)
    assert drained(session, number) == [2, 3]


def test_a_checkpoint_holds_the_position_and_the_unseeded_order(local_session, tmp_path):
    def program():
        with df.Graph().as_default() as graph:
            dataset = Dataset.range(10).shuffle(6).map(lambda n: (n, df.random_normal([])))
            element = dataset.repeat(3).batch(4).prefetch(3).make_one_shot_iterator().get_next()
            df.Variable(0.0)
            return local_session(devices=numpy_devices(1), graph=graph), element, df.train.Saver()

    session, element, saver = program()
    for _ in range(3):
        session.run(element)
    path, rest = saver.save(session, tmp_path / "model"), drained(session, element)
    session, element, saver = program()
    saver.restore(session, path)
    np.testing.assert_equal(drained(session, element), rest)
    assert len(rest) == 5


def test_a_fed_handle_chooses_an_iterator_and_each_keeps_its_place(session):
    handle = df.placeholder(df.string, [])
    element = df.data.Iterator.from_string_handle(handle, df.int64, []).get_next()
    datasets = Dataset.range(9), Dataset.range(20, 21), Dataset.from_tensors(0.5)
    train, test, unfit = session.run([x.make_one_shot_iterator().string_handle() for x in datasets])
    assert [session.run(element, {handle: x}) for x in (train, test, train)] == [0, 20, 1]
    for fed, problem in (test, "end of its"), (unfit, "float32"), ("nonsense", "string_handle"):
        with pytest.raises(df.errors.DataflowError, match=problem):
            session.run(element, {handle: fed})
    with pytest.raises(df.errors.InvalidArgumentError, match="Placeholder"):
        session.run(element)


@pytest.mark.parametrize(
    "error",
    [
        KeyboardInterrupt,
        df.errors.DeadlineExceededError,
        df.errors.ResourceExhaustedError,
        df.errors.UnavailableError,
    ],
)
@pytest.mark.parametrize("moment", ["run", "execute", "fill"])
def test_a_run_that_is_cut_short_counts_each_batch_once(session, error, moment, monkeypatch):
    """Only a run that is cut short while its results are read has updated the variable."""
    number = (
        Dataset.range(4).map(lambda n: np.int64(10 ** int(n))).make_one_shot_iterator().get_next()
    )
    total = df.Variable(np.int64(0))
    step = total.assign_add(number)
    session.run(step)

    def fail(*_, **__):
        raise error

    with monkeypatch.context() as patch, pytest.raises(error):
        patch.setattr(Loaded if moment == "fill" else Runner, moment, fail)
        session.run(step)
    assert drained(session, step)[-1] == 1111


def test_results_that_were_never_seen_are_given_again(session, monkeypatch, tmp_path):
    number = Dataset.range(3).make_one_shot_iterator().get_next()
    fetches, _ = (number * 2, df.random_uniform([])), df.Variable(0)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Loaded, "fill", Mock(side_effect=KeyboardInterrupt))
        session.run(fetches)
    saver = df.train.Saver()
    path = saver.save(session, tmp_path / "model")
    assert [x for x, _ in drained(session, fetches)] == [0, 2, 4]
    saver.restore(session, path)
    assert drained(session, number) == [0, 1, 2]


def test_a_run_that_times_out_keeps_its_batch(local_session):
    released = threading.Event()
    number = Dataset.range(3).make_one_shot_iterator().get_next()
    slow = df.py_func(lambda n: released.wait(20) and n, [number + 1], df.int64)
    session = local_session(devices=numpy_devices(1), timeout=2)
    with pytest.raises(df.errors.DeadlineExceededError):
        session.run(slow)
    released.set()
    assert drained(session, number) == [0, 1, 2]


def test_a_batch_that_fails_on_its_own_values_is_used_up(session):
    index = Dataset.from_tensor_slices([0, 7, 1]).make_one_shot_iterator().get_next()
    picked = df.gather([10, 20], index)
    assert session.run(picked) == 10
    with pytest.raises(df.errors.InvalidArgumentError):
        session.run(picked)
    assert drained(session, picked) == [20]


def shuffling_generator():
    return Dataset.from_generator(lambda: np.random.permutation(40).reshape(10, 4))


def shuffling_loader():
    from torch.utils.data import DataLoader

    return Dataset.from_iterable(DataLoader(range(40), 4, shuffle=True))


@pytest.mark.parametrize("source", [shuffling_generator, shuffling_loader])
def test_an_iterable_that_shuffles_goes_on_in_its_order(source, session, tmp_path):
    interruptions = []

    def interrupting(batch, rng):
        if interruptions:
            raise interruptions.pop()
        return batch

    batch = source().map(interrupting, seed=0).repeat(2).make_one_shot_iterator().get_next()
    df.Variable(0)
    seen = [session.run(batch) for _ in range(13)]
    interruptions.append(KeyboardInterrupt())
    with pytest.raises(KeyboardInterrupt):
        session.run(batch)
    seen.append(session.run(batch))
    path, rest = df.train.Saver().save(session, tmp_path / "model"), drained(session, batch)
    first, second = np.reshape([*seen, *rest], (2, 40)).tolist()
    assert sorted(first) == sorted(second) == list(range(40)) and first != second
    df.train.Saver().restore(session, path)
    np.testing.assert_equal(drained(session, batch), rest)


@pytest.mark.parametrize("seed", [None, 3])
def test_each_session_has_its_own_order_of_the_same_split(local_session, seed):
    df.set_random_seed(seed)
    rows = df.data.Dataset.range(60).shuffle(60)
    parts = rows.take(20), rows.skip(20).shuffle(40)
    batches = [df.data.make_one_shot_iterator(part.batch(60)).get_next() for part in parts]
    devices = [df.LogicalDevice("CPU", driver="numpy")]
    trials = [local_session(devices=devices).run(batches) for _ in range(3)]
    assert len({tuple(trained) for _, trained in trials}) == (3 if seed is None else 1)
    assert all(sorted([*trials[0][0], *trained]) == [*range(60)] for _, trained in trials)


def test_a_fixed_order_keeps_two_iterators_in_step_in_every_session(local_session):
    rows = df.data.Dataset.range(60).shuffle(60, reshuffle_each_iteration=False).batch(60)
    batches = [df.data.make_one_shot_iterator(rows).get_next() for _ in range(2)]
    for _ in range(2):
        session = local_session(devices=[df.LogicalDevice("CPU", driver="numpy")])
        np.testing.assert_array_equal(*session.run(batches))
