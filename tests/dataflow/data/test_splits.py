"""Parts of one shuffle never overlap or miss a row."""

import numpy as np
import pytest

import dataflow as df
from dataflow.support import nest
from tests.dataflow.data.test_iterators import shuffling_loader

Dataset = df.data.Dataset


def rows_of(dataset):
    return [int(x) for element in dataset for x in np.ravel(nest.flatten(element)[-1])]


def halves(rows, first=80):
    return rows.take(first), rows.skip(first)


def by_number(rows):
    numbered = rows.enumerate()
    return numbered.filter(lambda n, _: n % 5 > 0), numbered.filter(lambda n, _: n % 5 < 1)


SPLITS = {
    "take and skip": halves,
    "skip first": lambda x: (x.skip(20), x.take(20)),
    "repeated once": lambda x: halves(x.repeat(1)),
    "three": lambda x: (x.take(70), x.skip(70).take(15), x.skip(85)),
    "nested": lambda x: (x.take(70), *halves(x.skip(70), 15)),
    "fold": lambda x: (x.take(40).concatenate(x.skip(60)), x.skip(40).take(20)),
    "shards": lambda x: [x.shard(3, index) for index in range(3)],
    "batches": lambda x: halves(x.batch(8).prefetch(), 10),
    "each mapped": lambda x: (x.map(df.identity).take(80), x.map(lambda n: int(n)).skip(80)),
    "sampled": lambda x: (x.take(80).map(lambda n: int(n)), x.skip(80)),
    "filtered": lambda x: halves(x.filter(lambda n: n >= 0)),
    "zipped": lambda x: halves(Dataset.zip(Dataset.range(100), x)),
    "by number": by_number,
    "by windows": lambda x: [
        y.flat_map(lambda window: window) for y in (x.window(4, 5), x.skip(4).window(1, 5))
    ],
    "twice shuffled": lambda x: halves(x.shuffle(10)),
    "part shuffled": lambda x: (*halves(x.take(80).shuffle(80), 60), x.skip(80)),
    "within": lambda x: halves(
        x.batch(50).flat_map(lambda y: Dataset.from_tensor_slices(np.array(y)).shuffle(50))
    ),
}


@pytest.mark.parametrize("name", SPLITS)
@pytest.mark.parametrize(("size", "seed"), [(100, None), (30, 1)])
def test_each_part_keeps_its_rows(name, size, seed):
    parts = SPLITS[name](Dataset.range(100).shuffle(size, seed))
    seen = [{*rows_of(part), *rows_of(part), *rows_of(part.repeat(2))} for part in parts]
    assert sorted(row for rows in seen for row in rows) == list(range(100))


def test_a_part_has_a_new_order_in_each_pass():
    for part in halves(Dataset.range(100).shuffle(100)):
        assert rows_of(part) != rows_of(part)


def test_a_lone_take_draws_afresh():
    halves(Dataset.range(100).shuffle(100, seed=0))
    rows = Dataset.range(100).shuffle(100, seed=0)
    for part in rows.take(10), rows.take(20):
        assert len(set(rows_of(part.repeat(5)))) > 20


def test_shuffles_with_one_seed_are_one_shuffle():
    train = Dataset.range(100).shuffle(100, seed=1).take(80)
    held_out = Dataset.range(100).shuffle(100, seed=1).skip(80)
    assert sorted({*rows_of(train.repeat(3))}) == sorted({*range(100)} - {*rows_of(held_out)})
    labels, _ = halves(Dataset.range(100).map(df.negative).shuffle(100, seed=1))
    assert all(a == -b for a, b in Dataset.zip(train, labels).repeat(3))


def test_a_part_may_be_made_after_one_pass_over_another_but_not_after_two():
    rows = Dataset.range(100).shuffle(100)
    for _ in range(3):
        list(rows.batch(32).take(1))
    train = rows_of(rows.take(80))
    assert sorted(train + rows_of(rows.skip(80))) == list(range(100))
    rows = Dataset.range(100).shuffle(100)
    list(rows.take(80).repeat(2))
    with pytest.raises(df.errors.InvalidArgumentError, match=r"overlap.*before reading"):
        rows.skip(80)


def test_a_program_that_is_run_again_holds_out_the_same_rows():
    def held_out():
        with df.Graph().as_default():
            return [{*rows_of(halves(Dataset.range(100).shuffle(100))[1])} for _ in range(2)]

    first, second = held_out()
    assert held_out() == [first, second]
    assert first != second


def test_a_loader_that_shuffles_is_split_only_once_it_is_cached():
    batches = shuffling_loader()
    assert len(rows_of(batches.take(8))) == 32
    with pytest.raises(ValueError, match=r"overlap.*DataLoader.*cache"):
        batches.skip(8)
    parts = halves(batches.cache(), 8)
    assert sorted(row for part in parts for row in {*rows_of(part.repeat(2))}) == list(range(40))


def shards(rows, count=3):
    return [rows.shard(count, index) for index in range(count)]


def of_unknown_length(rows):
    return rows.filter(lambda n: n >= 0)


AFTER_REPEAT = {
    "take and skip": lambda x: halves(x.repeat(), 20),
    "three times": lambda x: halves(x.repeat(3)),
    "two repeats": lambda x: (x.repeat().take(20), x.repeat().skip(20)),
    "one repeated": lambda x: (x.take(20), x.repeat().skip(20)),
    "repeated twice": lambda x: halves(x.repeat(2).repeat(), 20),
    "three": lambda x: ((y := x.repeat()).take(70), y.skip(85), y.skip(70).take(15)),
    "in one round": lambda x: ((y := x.repeat()).take(80), y.skip(80).take(20)),
    "shards": lambda x: shards(x.repeat()),
    "shards of batches": lambda x: shards(x.repeat().batch(8)),
    "batches": lambda x: halves(x.repeat().batch(8).prefetch(), 3),
    "batched first": lambda x: halves(x.batch(8).repeat(), 3),
    "unknown length": lambda x: halves(of_unknown_length(x).repeat(4), 20),
    "of a part": lambda x: (*halves(x.take(80).repeat(), 20), x.skip(80)),
    "shuffled again": lambda x: [y.shuffle(10).batch(2) for y in halves(x.repeat(), 20)],
    "zipped": lambda x: halves(Dataset.zip(Dataset.range(10**6), x.repeat()), 20),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", AFTER_REPEAT)
@pytest.mark.parametrize("how", [(100,), (30, 1), (100, None, False)])
def test_parts_that_are_cut_after_a_repeat_keep_their_rows(name, how):
    parts = AFTER_REPEAT[name](Dataset.range(100).shuffle(*how))
    seen = [{*rows_of(part.take(400)), *rows_of(part.take(400))} for part in parts]
    assert sorted(row for rows in seen for row in rows) == list(range(100))


def test_a_repeated_part_keeps_its_length_and_has_each_row_once_a_round():
    _, train = halves(Dataset.range(100).shuffle(100, seed=0).repeat(5), 20)
    rows = rows_of(train)
    assert len(rows) == len(train) == 480
    rounds = np.reshape(rows, (6, 80))
    assert np.all(np.sort(rounds) == np.sort(rounds[0])) and len(set(map(tuple, rounds))) == 6
    assert rows_of(train._resumed(0, 0, 250)) == rows_of(train._resumed(0, 0, 0))[250:]


@pytest.mark.filterwarnings("error")
def test_a_lone_cut_or_one_beside_a_peek_leaves_the_stream_as_it_is():
    def stream():
        return Dataset.range(100).shuffle(100, seed=0).repeat(5)

    with df.Graph().as_default():
        whole = rows_of(stream())
    with df.Graph().as_default():
        assert rows_of(stream().shard(3, 1)) == whole[1::3]
    rows = stream()
    list(rows.take(3))
    assert rows_of(rows.skip(50)) == whole[50:]


OVERLAPPING = {
    "past a round": lambda x: halves(x.shuffle(100).repeat(3), 240),
    "with a gap": lambda x: ((y := x.shuffle(100).repeat(3)).take(20), y.skip(30)),
    "filtered": lambda x: halves(of_unknown_length(x.shuffle(100).repeat(3))),
    "shuffled later": lambda x: halves(x.repeat(3).shuffle(100)),
    "shuffled twice": lambda x: halves(x.shuffle(100).repeat(3).shuffle(100)),
}


@pytest.mark.parametrize("name", OVERLAPPING)
def test_parts_that_cannot_be_kept_apart_warn_and_still_work(name):
    with pytest.warns(UserWarning, match="may share rows.*split the dataset first") as caught:
        rows = rows_of(OVERLAPPING[name](Dataset.range(100))[1])
    assert len(rows) in (60, 220, 270) and caught[0].filename == __file__


def test_a_part_that_is_made_after_many_rounds_or_of_a_repeated_loader_warns():
    for rows in Dataset.range(40).shuffle(40).repeat(3), shuffling_loader().repeat(3):
        list(rows.skip(5))
        with pytest.warns(UserWarning, match="may share rows"):
            assert len(list(rows.take(5))) == 5
