"""Lookups, scatters, segments, slices at run-time positions, sorts and scans."""

import numpy as np

from tests.dataflow.rows.row import fixed, given, ints, named, positive, real, row

ELSEWHERE = {
    "tests/dataflow/ops/test_indexing.py": [
        *(f"scatter_{how}" for how in ("update", "add", "sub", "mul", "div", "min", "max")),
        *(f"scatter_nd_{how}" for how in ("update", "add", "sub")),
    ]
}


def at(values, dtype=np.int32):
    return given(values, dtype)


def each(*names, **arguments):
    return lambda m, *xs: [getattr(m.math, name)(*xs, **arguments) for name in names]


def in_turn(table, indices, updates):
    result = table.copy()
    for index, update in zip(indices, updates, strict=True):
        result[tuple(index)] = update
    return result


def every_way(name, axis):
    ways = [(False, False), (True, True), (True, False)]
    return lambda m, x: [getattr(m.math, name)(x, axis, *way) for way in ways]


def exclusive_logsumexp(x):
    return np.logaddexp.accumulate(np.insert(x, 0, -np.inf, 1), 1)[:, 1:-1]


PAIRS = fixed(at([[4, 1], [0, 0], [4, 1], [2, 2], [4, 1]]))
TIES = given([[1, 3, 3, 0], [2, 2, 2, 2], [-1, 5, -1, 5], [0, -0.0, 0, 1], [4, 3, 2, 1]])
ZEROS = given([[2, 0, 3, 0], [0, 0, 0, 2], [1.5, 2, 0, -1], [1, 2, 3, -2], [0, 1, 2, 3]])
NAN = given([[np.nan, 1, -np.inf, np.nan, np.inf, 1]])
UNSORTED, SORTED = at([3, 0, -1, 3, 0]), at([0, 0, 1, 3, 3])

# fmt: off
ROWS = [
    row("gather batch_dims", lambda m, x, i: [
        m.gather(x, i, batch_dims=1), m.gather(x, i, axis=2, batch_dims=1), m.batch_gather(x, i)],
        real(5, 4, 3), ints(5, 6, low=0, high=3)),
    row("gather negative", lambda m, x, i: m.gather(x, i, axis=-1, batch_dims=-1),
        real(5, 2, 3), ints(5, 2, 4, low=0, high=3), their_orders=0),
    named("gather nothing", real(5, 3), ints(0)),
    named("gather_nd", real(5, 3, 2), PAIRS),
    named("gather_nd batch_dims", real(5, 3, 4, 2), fixed(ints(5, 6, 2, low=0, high=3)),
          batch_dims=1, their_orders=0),
    named("gather_nd of no coordinates", real(2, 3), fixed(ints(4, 0)), their_orders=0),
    row("reverse_sequence", lambda m, x, n: [
        m.reverse_sequence(x, n, 1), m.reverse_sequence(x, n, seq_axis=0, batch_axis=2)],
        real(5, 4, 5), at([4, 0, 2, 1, 3], np.int64)),
    row("roll", lambda m, x, n: [m.roll(x, [2, -7, 1], [0, -1, 0]), m.roll(x, n, 1)],
        real(5, 3), at(-4)),
    row("repeat", lambda m, x: [
        m.repeat(x, 2), m.repeat(x, [3], -1), m.repeat(x, [2, 0, 1], 1), m.repeat(x, 0, 0)],
        real(5, 3)),
    named("repeat by data", real(5, 3), at([2, 0, 0, 3, 1]), axis=0, is_static=False),

    row("scatter_nd", lambda m, i, x: [m.scatter_nd(i, x, [6, 3, 2]), m.scatter_nd(
        i, x > 0, [6, 3, 2])], PAIRS, real(5, 2)),
    row("tensor_scatter_nd", lambda m, x, i, u: [
        m.tensor_scatter_nd_add(x, i, u), m.tensor_scatter_nd_sub(x, i, u),
        m.tensor_scatter_nd_update(x, i[1:4], u[1:4])], real(5, 3, 2), PAIRS, real(5, 2)),
    row("tensor_scatter_nd ties", lambda m, x, i, u: [
        m.tensor_scatter_nd_max(x, i, u), m.tensor_scatter_nd_min(x, i, u)],
        TIES, PAIRS, given([3, 0, 3, 7, 1])),
    named("tensor_scatter_nd_update last wins", real(5, 3), PAIRS, real(5), against=in_turn),
    named("tensor_scatter_nd_update nothing", real(5, 3), fixed(ints(0, 1)), real(0, 3)),
    named("invert_permutation", at([3, 4, 0, 2, 1], np.int64)),

    row("unsorted_segment", each(
        "unsorted_segment_sum", "unsorted_segment_mean", "unsorted_segment_sqrt_n",
        num_segments=5), real(5, 3), UNSORTED),
    row("unsorted_segment ties", each(
        "unsorted_segment_max", "unsorted_segment_min", num_segments=5), TIES, UNSORTED,
        orders=1),
    named("unsorted_segment_max", real(5, 3), UNSORTED, num_segments=5, their_orders=1),
    named("unsorted_segment_sum by element", real(5, 2, 3), ints(5, 2, low=-1, high=3),
          num_segments=3),
    named("unsorted_segment_prod", ZEROS, at([1, 1, -1, 3, 1]), num_segments=4, their_orders=1),
    row("unsorted_segment nothing", each(
        "unsorted_segment_sum", "unsorted_segment_max", num_segments=2), real(0, 3), ints(0),
        their_orders=1),
    row("segment", each("segment_sum", "segment_mean", "segment_max", "segment_min"),
        TIES, SORTED, is_static=False, orders=1),
    named("segment_prod", ZEROS, SORTED, is_static=False, their_orders=0),
    named("segment_mean of integers", at([-7, 0, 3, 4, 1]), SORTED, is_static=False),
    named("segment_sum nothing", real(0, 3), ints(0), is_static=False),
    row("bincount", lambda m, i, w: [
        m.bincount(i), m.bincount(i, w, minlength=9), m.bincount(i, maxlength=3, dtype=m.int64),
        m.bincount(i[:0])], at([4, 1, 1, 0, 4]), real(5), is_static=False, their_orders=0),
    row("confusion_matrix", lambda m, a, b, w: [
        m.confusion_matrix(a, b), m.confusion_matrix(a, b, 5, m.float64, weights=w)],
        at([1, 2, 2, 0, 2]), at([1, 3, 3, 0, 1], np.int64), real(5), is_static=False),

    row("subscript from a tensor", lambda m, x, i: [
        x[i : i + 2], x[:, i:], x[-i::-2, None, i], x[i * 9 :], x[-9 * i : i, -1], x[..., ::-i]],
        real(5, 4), at(2), is_static=False),
    row("subscript by mask", lambda m, x, keep: x[keep > 0], real(5, 3), at([1, 0, 0, 1, 1]),
        is_static=False),
    row("slice from a tensor", lambda m, x, at: [
        m.slice(x, at, [2, 3]), m.slice(x, [0, at[1]], [-1, 0])], real(5, 4), fixed(at([3, 1]))),
    row("slice to the end", lambda m, x, at, size: [m.slice(x, at, [-1, 2]), m.slice(x, at, size)],
        real(5, 4), fixed(at([3, 1])), fixed(at([1, -1])), is_static=False),
    row("strided_slice", lambda m, x: [
        m.strided_slice(x, [4, 0], [0, 9], [-2, 1]),
        m.strided_slice(x, [1, 0, 0, -1], [3, 0, 0, 0], [1, 1, 1, 1], begin_mask=1,
                        ellipsis_mask=2, new_axis_mask=4, shrink_axis_mask=8),
        m.strided_slice(x, [1, 1], [2, 2], [1, -1], end_mask=3)], real(5, 4, 3)),

    row("sort", lambda m, x: [m.sort(x), m.sort(x, 0, "DESCENDING"), m.sort(x[0, 0]), m.sort(
        m.cast(x * 9, m.int32), 1)], real(5, 4, 3)),
    row("argsort ties", lambda m, x: [
        m.argsort(x, stable=True), m.argsort(x, 0, "DESCENDING", stable=True)], TIES),
    row("argsort NaN", lambda m, x: [m.argsort(x), m.argsort(x, direction="DESCENDING")], NAN,
        against=lambda x: [np.int32([[2, 1, 5, 4, 0, 3]]), np.int32([[0, 3, 4, 1, 5, 2]])]),
    named("sort nothing", real(5, 0), their_orders=0),
    row("top_k", lambda m, x: [*m.math.top_k(x, 2), *m.nn.top_k(x, 4), *m.nn.top_k(x[2])], TIES),
    row("top_k of a fed count", lambda m, x, k: list(m.nn.top_k(x, k)), real(5, 2, 7), at(3),
        is_static=False),
    row("in_top_k", lambda m, x, i: [m.nn.in_top_k(x, i, 1), m.math.in_top_k(1 / x, i, 3)],
        TIES, at([2, 3, 0, 1, 1])),
    row("searchsorted", lambda m, x, v: [
        m.searchsorted(m.sort(x), v), m.searchsorted(m.sort(x), v, "right", m.int64),
        m.searchsorted(x[1], v[1])], TIES, given([[3, 2, -1]] * 5)),

    row("cumsum", every_way("cumsum", -1), real(5, 4)),
    row("cumsum down the batch", lambda m, x, n: [m.cumsum(x), m.cumsum(n, reverse=True)],
        real(5, 2), ints(5)),
    named("cumsum nothing", real(5, 0), axis=1),
    row("cumprod", every_way("cumprod", 0), positive(5, 3)),
    row("cumprod at zeros", every_way("cumprod", 1), ZEROS, their_orders=0),
    row("cumulative_logsumexp", lambda m, x: [
        m.math.cumulative_logsumexp(x + 90, 1), m.math.cumulative_logsumexp(x, reverse=True)],
        real(5, 4), their_orders=0, tolerance=1e-3),
    row("cumulative_logsumexp exclusive",
        lambda m, x: m.math.cumulative_logsumexp(x, 1, exclusive=True)[:, 1:], real(5, 4),
        against=exclusive_logsumexp),
]
# fmt: on
