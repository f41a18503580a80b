"""Strings, Python functions and the driver's lists."""

import numpy as np
import pytest

import dataflow as df
from dataflow.core.host_values import Items


def test_strings_are_fed_moved_compared_and_fetched(run):
    words, scores = df.placeholder(df.string, [None]), df.Variable([[0.1, 0.9], [0.8, 0.2]])
    labels = df.gather(["cat", "día"], df.argmax(scores, 1))
    hits = df.reduce_sum(df.cast(df.equal(labels, words), df.float32) * scores[0])
    joined = df.reshape(df.concat([labels, words], 0), [2, 2])
    found = run([hits, joined, words[1]], {words: ["día", b"a\0"]})
    assert found[0] == np.float32(0.1)
    assert found[1].tolist() == [["día".encode(), b"cat"], ["día".encode(), b"a\0"]]
    assert found[2] == b"a\0"
    assert run(df.unique(words)[0], {words: ["b", "a", "b"]}).tolist() == [b"b", b"a"]


def test_strings_pass_through_branches_loops_and_functions(run):
    def shout(word):
        loud = df.py_func(lambda text: text.upper() + b"!", [word], df.string)
        return df.cond(df.equal(word, "b"), lambda: "-", lambda: loud)

    assert run(df.map_fn(shout, df.constant(["a", "b", "c"]))).tolist() == [b"A!", b"-", b"C!"]


def test_no_kernel_takes_a_string():
    word = df.constant("a")
    for build in (df.exp, lambda x: x + x, lambda x: df.cast(x, df.int32), df.Variable):
        with pytest.raises(TypeError, match="string"):
            build(word)
    with pytest.raises(TypeError, match="Expected numbers"):
        df.constant("1", df.float32)


def test_a_python_function_is_held_to_what_was_declared(run):
    x = df.placeholder(df.float32, [None])
    y = df.py_func(lambda a: a[a > 0], [x], df.float32)
    assert run(y + 1, {x: [1, -1, 2]}).tolist() == [2, 3]
    assert run(y + 1, {x: []}).tolist() == []
    y.set_shape([1])
    with pytest.raises(ValueError, match=r"py_func .*not as declared.*\[1\] and \[2\]"):
        run(y, {x: [1, 2]})
    with pytest.raises(TypeError, match=r"test_host_values.py:\d+.*cannot be held by int32"):
        run(df.py_func(lambda: 0.5, [], df.int32))
    with pytest.raises(df.errors.OutOfRangeError):
        run(df.py_func(lambda: next(iter(())), [], df.int32))


def test_every_version_of_a_list_keeps_its_own_elements():
    rng, versions = np.random.default_rng(0), [(Items(), {})]
    for value in range(2000):
        items, plain = versions[-1 if rng.random() < 0.9 else rng.integers(len(versions))]
        change = {int(rng.integers(20)): value}
        versions.append((items.changed(change), plain | change))
        items, plain = versions[rng.integers(len(versions))]
        assert {at: x for at, x in items.table().items() if x is not None} == plain
