"""Ops that put values in place, and those that learn an operand's rank from their arguments."""

import numpy as np

from tests.dataflow.rows.row import given, real, row


def stitched(m, x, y):
    return m.dynamic_stitch([[4, 0, 2, 6, 1], [[3, 5]], 2], [x, y[None, :2], y[2]])


def filled(m, labels):
    places = m.stack([m.range(5), labels], 1)
    return [m.sparse_to_dense(places, [5, 3], 1.0, -1.0), m.sparse_to_dense([1, 3], [4], [7, 8])]


def of_unknown_rank(m, x):
    y = m.placeholder_with_default(x, None)
    results = m.transpose(y, [1, 0]), m.tile(y, [1, 2]), m.pad(y, [[0, 0], [1, 0]])
    return [*results, m.slice(y, [0, 1], [-1, 1]), m.concat([y, x], 1)]


ROWS = [
    row("dynamic_stitch", stitched, real(5, 2), real(5, 2), their_orders=0, is_static=False),
    row("sparse_to_dense", filled, given([2, 0, 1, 1, 0], np.int32)),
    row("unknown ranks", of_unknown_rank, real(5, 2), is_static=False),
]
