"""Branches, loops, Python functions, and sizes that depend on data."""

import numpy as np

from tests.dataflow.rows.row import flags, given, ints, named, real, row


def branches(m, x, y):
    positive = m.reduce_sum(x) > 0
    chosen = m.cond(positive, lambda: x * y, lambda: m.sin(x))
    cased = m.case([(~positive, lambda: x * x), (positive, lambda: y * y)], lambda: x)
    return [chosen, cased, m.switch_case(m.cast(positive, m.int32), [lambda: x, lambda: x * y])]


def until_large(m, x):
    return m.while_loop(
        lambda i, y: m.reduce_sum(y * y) < 200, lambda i, y: (i + 1, y * 2 + x), [0, x]
    )


def tensor_array(m, x):
    rows = m.TensorArray(x.dtype, 3, clear_after_read=False).unstack(x)
    grown = m.TensorArray(x.dtype, 0, dynamic_size=True, clear_after_read=False)
    grown = grown.write(0, rows.read(2) * rows.read(0)).write(1, rows.read(2))
    return [grown.stack(), grown.size()]


def clipped_gradient(m, x):
    @m.custom_gradient
    def square(x):
        return x * x, lambda grad: m.minimum(grad, 0.25) * x

    return square(x)


def hosted(m, x):
    doubled, count = m.py_func(lambda a: (a * 2, np.int64(a.size)), [x], [x.dtype, m.int64])
    return [doubled + m.stop_gradient(x), count]


ROWS = [
    row("cond, case and switch_case", branches, real(5, 2), real(5, 2), their_orders=1),
    row("while_loop", until_large, real(5, 2), their_orders=1),
    row(
        "scan",
        lambda m, x: [
            m.scan(lambda a, b: a * b + 1, x),
            m.scan(lambda a, b: a * b[0] - b[1], (x, x * x), x[0], reverse=True),
        ],
        real(3, 2),
        their_orders=1,
    ),
    row(
        "map_fn and the folds",
        lambda m, x: [
            m.map_fn(lambda a: a * a[0], x),
            m.foldl(lambda a, b: a * b + b, x),
            m.foldr(lambda a, b: a * b + b, x, x[0]),
        ],
        real(5, 2),
        their_orders=1,
    ),
    row("TensorArray", tensor_array, real(3, 2), their_orders=1, is_static=False),
    row("custom_gradient", clipped_gradient, real(5), orders=1),
    row("py_func", hosted, real(5, 2), orders=0, is_static=False),
    row("tuple", lambda m, x, y: m.tuple([x, x * y]), real(5), real(5)),
    row(
        "boolean_mask",
        lambda m, x, a: [
            m.boolean_mask(x, a),
            m.boolean_mask(x, a[:, 0]),
            m.boolean_mask(x, a[0], axis=1),
            m.boolean_mask(x, a & ~a),
        ],
        real(5, 3, 2),
        flags(5, 3),
        is_static=False,
    ),
    named("unique", ints(9, low=-2, high=3), is_static=False),
    named("unique_with_counts", given([2.5, -1, 2.5, 0, -1, 2.5]), orders=0, is_static=False),
    row(
        "dynamic_partition",
        lambda m, x, numbers: m.dynamic_partition(x, numbers, 3),
        real(5, 2),
        given([2, 0, 2, 2, 0], np.int32),
        is_static=False,
    ),
]
