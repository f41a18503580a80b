"""Pipelines give what tf.data gives, from any position."""

import threading
from itertools import count, islice

import numpy as np
import pytest

import dataflow as df
from dataflow.support import nest
from tests.dataflow.rows.row import tensorflow

Dataset = df.data.Dataset
MATRIX = np.arange(21, dtype=np.float32).reshape(7, 3)


def ragged(m):
    def sentences():
        for length in (3, 1, 6, 2, 5, 1, 8, 3):
            yield list(range(1, length + 1)), length

    return m.data.Dataset.from_generator(sentences, (m.int32, m.int64), ([None], []))


def slices(m):
    return m.data.Dataset.from_tensor_slices({"x": MATRIX, "y": (np.arange(7), [0.5] * 7)})


PIPELINES = {
    "batch": lambda m: slices(m).batch(3),
    "only full": lambda m: slices(m).repeat(2).batch(4, drop_remainder=True),
    "batch, repeat": lambda m: slices(m).batch(4).repeat(3).skip(1).take(4),
    "map": lambda m: slices(m).map(lambda e: (m.cast(e["y"][0], m.float32) * e["x"], 1), 2),
    "filter": lambda m: m.data.Dataset.range(3, 20, 2).filter(lambda n: m.equal(n % 3, 0)),
    "padded": lambda m: ragged(m).padded_batch(3).prefetch(2),
    "padded to": lambda m: ragged(m).padded_batch(5, ([9], []), (-1, np.int64(0))),
    "buckets": lambda m: ragged(m).bucket_by_sequence_length(
        lambda words, _: m.shape(words)[0], [3, 6], [2, 2, 3]
    ),
    "to boundary": lambda m: ragged(m).bucket_by_sequence_length(
        lambda words, _: m.shape(words)[0], [4, 9], [2, 2, 2], pad_to_bucket_boundary=True
    ),
    "zip": lambda m: m.data.Dataset.zip((m.data.Dataset.range(5), slices(m))).shard(2, 1),
    "joined": lambda m: slices(m).take(2).concatenate(slices(m).skip(5)).enumerate(4).cache(),
    "unbatch": lambda m: m.data.Dataset.from_tensors(MATRIX).repeat(2).unbatch(),
    "strings": lambda m: m.data.Dataset.from_tensor_slices(["a", "né", ""]).batch(2),
    "flat_map": lambda m: slices(m).batch(3).flat_map(m.data.Dataset.from_tensor_slices),
    "interleave": lambda m: m.data.Dataset.range(7).interleave(
        lambda n: m.data.Dataset.range(10 * n, 10 * n + n % 4 * 3 // 2), 3, 2
    ),
    "window": lambda m: (
        m.data.Dataset.range(9).window(3, 2, 2).flat_map(lambda w: w.map(m.square).batch(3))
    ),
    "windows apart": lambda m: (
        m.data.Dataset.from_tensor_slices((MATRIX, np.arange(7)))
        .window(2, 3, drop_remainder=True)
        .flat_map(lambda x, y: m.data.Dataset.zip((x.batch(2, True), y.skip(1))))
    ),
    "nothing": lambda m: slices(m).take(0).repeat().batch(2),
}


def assert_same(ours, theirs):
    assert len(ours) == len(theirs)
    for one, other in zip(ours, theirs, strict=True):
        assert nest.outline(one) == nest.outline(other)
        for a, b in zip(nest.flatten(one), nest.flatten(other), strict=True):
            np.testing.assert_array_equal(a, b, strict=True)


def in_tensorflow(build):
    tf, elements = tensorflow(), []
    with tf.Graph().as_default(), tf.Session() as session:
        dataset = build(tf)
        element = tf.data.make_one_shot_iterator(dataset).get_next()
        with pytest.raises(tf.errors.OutOfRangeError):
            while True:
                elements.append(session.run(element))
    return elements, [spec.shape.as_list() for spec in nest.flatten(dataset.element_spec)]


@pytest.mark.parametrize("name", PIPELINES)
def test_elements_and_shapes_are_tensorflow_s(name):
    dataset = PIPELINES[name](df)
    elements, shapes = in_tensorflow(PIPELINES[name])
    assert_same(list(dataset), elements)
    assert [spec.shape.as_list() for spec in nest.flatten(dataset.element_spec)] == shapes
    assert dataset.cardinality() in (len(elements), df.data.UNKNOWN_CARDINALITY)


def noisy(m):
    return m.data.Dataset.range(9).shuffle(4).map(lambda n: (n, m.random_uniform([2])), 3).repeat(3)


@pytest.mark.parametrize(
    "build", [*PIPELINES.values(), noisy, lambda m: noisy(m).shuffle(5).batch(4)]
)
def test_a_pass_resumes_at_any_element(build):
    dataset = build(df)
    whole = list(dataset._resumed(7, 1, 0))
    for start in range(len(whole) + 2):
        assert_same(list(dataset._resumed(7, 1, start)), whole[start:])


def test_resuming_does_not_read_the_rounds_before():
    seen = []
    dataset = Dataset.range(10).map(lambda n, rng: seen.append(n) or n, seed=0).shuffle(4).repeat()
    seen.clear()
    next(dataset.batch(5)._resumed(0, 0, 10**9))
    assert len(seen) <= 10


def test_shuffling_is_complete_seeded_and_new_in_each_round():
    def rounds(**arguments):
        return [x.tolist() for x in Dataset.range(30).shuffle(30, **arguments).repeat(2).batch(30)]

    first, second = rounds(seed=1)
    assert sorted(first) == sorted(second) == list(range(30))
    assert first != second
    assert rounds(seed=1) == [first, second] != rounds(seed=2)
    same, again = rounds(reshuffle_each_iteration=False)
    assert same == again
    assert all(x <= n + 4 for n, x in enumerate(Dataset.range(100).shuffle(5)))


def test_one_seed_keeps_two_datasets_in_step_whatever_came_before():
    images, labels = Dataset.range(30).map(df.negative).cache(), Dataset.range(30)
    pairs = list(Dataset.zip(images.shuffle(30, seed=1), labels.shuffle(30, seed=1)).repeat(2))
    assert all(image == -label for image, label in pairs)


@pytest.mark.parametrize("anew", [True, False])
def test_unseeded_shuffles_agree_only_if_told_to_keep_their_order(anew, local_session):
    rows = Dataset.range(30).shuffle(30, reshuffle_each_iteration=anew)
    one, other = rows.batch(30), rows.batch(30)
    session = local_session(devices=[df.LogicalDevice("CPU", driver="numpy")])
    zipped, looped = next(iter(Dataset.zip(one, other))), (*one, *other)
    fetched = session.run([x.make_one_shot_iterator().get_next() for x in (one, other)])
    assert [np.array_equal(*pair) for pair in (zipped, looped, fetched)] == [not anew] * 3


def test_files_are_interleaved_and_add_nothing_to_the_graph(tmp_path, graph):
    for name, text in ("a", "1\n2\n3"), ("b", "4"):
        (tmp_path / name).write_text(text)
    files = Dataset.list_files(tmp_path / "*", shuffle=False)
    lines = files.interleave(
        lambda x: df.data.TextLineDataset(x).filter(lambda _: df.constant(True))
    )
    built = len(graph.get_operations())
    assert list(lines) == [b"1", b"4", b"2", b"3"]
    assert len(graph.get_operations()) == built
    with pytest.raises(TypeError, match="must give a Dataset"):
        files.flat_map(lambda path: path)
    with pytest.raises(AttributeError, match="flat_map"):
        files.window(2).batch(2)


def test_every_order_is_as_likely():
    orders = [tuple(x) for x in Dataset.range(3).shuffle(3, seed=0).repeat(1200).batch(3)]
    assert all(150 < orders.count(order) < 250 for order in set(orders))


@pytest.mark.parametrize(
    ("function", "seed"),
    [(lambda n: df.random_uniform([]), None), (lambda n, rng: rng.random(), 5)],
)
def test_random_maps_differ_by_element_but_not_by_threads(function, seed):
    drawn = []
    for threads in (None, 4):
        with df.Graph().as_default():
            df.set_random_seed(1)
            drawn.append(list(Dataset.range(10).map(function, threads, seed=seed).repeat(2)))
    assert drawn[0] == drawn[1]
    assert len(set(drawn[0])) == 20


def test_a_numpy_function_gets_arrays_that_it_may_change():
    def flipped(row):
        row[:] = np.flip(row).copy()
        return row[: int(row[0]) % 2 + 1]

    source = MATRIX.copy()
    dataset = Dataset.from_tensor_slices(source).map(flipped)
    assert [x.tolist() for x in dataset.take(2)] == [[2], [5, 4]]
    np.testing.assert_array_equal(source, MATRIX)


def test_a_parallel_map_works_on_elements_at_once():
    met, sampled = threading.Barrier(2, timeout=20), threading.Event()

    def meet(n, rng):
        if sampled.is_set():
            met.wait()
        return n

    dataset = Dataset.range(6).map(meet, 2, seed=0)
    sampled.set()
    assert list(dataset) == list(range(6))


def test_prefetch_loads_ahead_no_further_than_asked_and_its_thread_ends():
    made, third = [], threading.Event()

    def numbers():
        for number in count():
            made.append(number)
            if number == 2:
                third.set()
            yield number

    before = set(threading.enumerate())
    elements = iter(Dataset.from_generator(numbers, df.int32).prefetch(2))
    assert next(elements) == 0
    assert third.wait(20)
    (thread,) = (x for x in set(threading.enumerate()) - before if "prefetch" in x.name)
    elements.close()
    thread.join(20)
    assert not thread.is_alive()
    assert made == [0, 1, 2]


def test_an_error_comes_after_the_elements_before_it():
    def numbers():
        yield from range(3)
        raise KeyError("mine")

    elements = iter(Dataset.from_generator(numbers, df.int32).map(lambda n: n + 1, 4).prefetch(9))
    assert list(islice(elements, 3)) == [1, 2, 3]
    with pytest.raises(KeyError, match="mine"):
        next(elements)


def test_batches_from_an_iterable_may_end_with_a_short_one():
    batches = [[MATRIX[:rows], np.arange(rows)] for rows in [4] * 10 + [1]]
    dataset = Dataset.from_iterable(batches)
    assert dataset.element_spec == (df.TensorSpec([None, 3]), df.TensorSpec([None], df.int64))
    assert [len(labels) for _, labels in dataset.repeat(2)] == ([4] * 10 + [1]) * 2


def test_a_running_generator_loses_nothing_and_cannot_be_repeated():
    dataset = Dataset.from_iterable(number / 2 if number % 2 else number for number in range(12))
    assert [x[:4].tolist() for x in dataset.batch(12)] == [[0, 0.5, 2, 1.5]]
    with pytest.raises(df.errors.InvalidArgumentError, match="only once"):
        list(dataset)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Dataset.from_tensor_slices((MATRIX, [1, 2])), r"\[7, 2\]"),
        (lambda: Dataset.from_tensor_slices(3), "one axis"),
        (lambda: slices(df).batch(0), "batch_size"),
        (lambda: ragged(df).batch(2), "padded_batch"),
        (lambda: ragged(df).padded_batch(2, ([4], [])), "larger than the padded"),
        (lambda: slices(df).filter(lambda e: e["x"]), "one bool"),
        (lambda: Dataset.from_generator(lambda: [1, 2.5], df.int32), "2.5"),
        (lambda: Dataset.from_generator(lambda: [[1, 2]], df.int32, [3]), "differ"),
        (lambda: Dataset.range(2).map(lambda n: n * df.Variable(np.int64(2))), "cannot read"),
    ],
)
def test_mistakes_are_named(build, message):
    with pytest.raises(df.errors.DataflowError, match=message):
        list(build())


@pytest.mark.parametrize("source", [Dataset.from_generator, lambda x: Dataset.from_iterable(x())])
def test_a_generator_may_fill_one_array_again(source):
    def rows():
        row = np.zeros(1)
        for row[0] in range(12):
            yield row

    assert next(iter(source(rows).batch(12))).ravel().tolist() == list(range(12))
