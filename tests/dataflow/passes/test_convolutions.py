"""Convolutions take over the padding before them, and read 1 x 1 filters as they are stored."""

import numpy as np
import pytest

import dataflow as df
from dataflow.primitives.movement import Pad, Slice, Transpose
from tests.dataflow.oracle import Oracle


def whole_numbers(*shape):
    return np.random.default_rng(0).integers(-3, 4, shape).astype(np.float32)


def copies(fetches, switch, monkeypatch, kinds=Pad | Slice | Transpose):
    """How many there are with the rewrite and without, once the results are known to agree."""
    counts, results = [], []
    for off in ("", switch):
        monkeypatch.setenv("DATAFLOW_DISABLE", off)
        nodes = Oracle().nodes(fetches)
        counts.append(sum(isinstance(x.primitive, kinds) for x in nodes))
        results.append(Oracle().run(fetches))
    np.testing.assert_equal(*results)
    return counts


@pytest.mark.parametrize(
    ("margins", "padding", "left"),
    [
        ([[0, 0], [0, 1], [2, 4], [0, 0]], "VALID", 0),
        ([[0, 0], [1, 0], [0, 0], [0, 0]], [[0, 0], [1, 1], [0, 2], [0, 0]], 0),
        ([[0, 0], [0, 1], [2, 4], [0, 0]], "SAME", 2),
        ([[1, 0], [0, 1], [2, 4], [0, 0]], "VALID", 2),
    ],
)
def test_padding_folds_into_the_window(margins, padding, left, monkeypatch):
    x, filters = df.Variable(whole_numbers(2, 6, 5, 4)), df.Variable(whole_numbers(3, 2, 2, 6))
    y = df.nn.conv2d(df.pad(x, margins), filters, 2, padding)
    fetches = [y, *df.gradients(y * y, [x, filters])]
    assert copies(fetches, "fold_padding", monkeypatch) == [left, 2]


@pytest.mark.parametrize(
    ("strides", "padding", "taken"),
    [(1, "VALID", 4), (2, "VALID", 4), ([3, 1], "SAME", 4), (4, "SAME", 4), (1, "VALID", 2)],
)
def test_pointwise_filters_are_trained_with_no_transpose(strides, padding, taken, monkeypatch):
    x, filters = df.Variable(whole_numbers(2, 6, 5, 4)), df.Variable(whole_numbers(6, taken, 1, 1))
    y = df.nn.conv2d(x, df.transpose(filters, [2, 3, 1, 0]), strides, padding)
    of_images, of_filters = df.gradients(y * y, [x, filters])
    fetches = [y, of_images, filters.assign_sub(of_filters)]
    left = 0 if taken == 4 else 2
    assert copies(fetches, "pointwise_products", monkeypatch, Transpose) == [left, 2]
    assert copies(y, "pointwise_products", monkeypatch) == [1, 1]


def test_strided_pointwise_filters_serve_images_of_any_size(graph, local_session, monkeypatch):
    x = df.placeholder("float32", [None, None, None, 4])
    filters = df.Variable(whole_numbers(6, 4, 1, 1))
    y = df.nn.conv2d(x, df.transpose(filters, [2, 3, 1, 0]), 2, "VALID")
    of_images, of_filters = df.gradients(y * y, [x, filters])
    fetches, results = [y, of_images, filters.assign_sub(of_filters)], []
    for off in ("", "pointwise_products"):
        monkeypatch.setenv("DATAFLOW_DISABLE", off)
        session = local_session(devices=[df.LogicalDevice("CPU", driver="numpy")])
        for size in ((2, 6, 5), (3, 7, 8), (4, 9, 6), (1, 1, 2)):
            session.run(filters.initializer)
            results.append(session.run(fetches, {x: whole_numbers(*size, 4)}))
    np.testing.assert_equal(results[:4], results[4:])
