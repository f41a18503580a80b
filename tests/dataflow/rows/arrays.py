"""Making, reshaping, rearranging and joining."""

import numpy as np

from tests.dataflow.rows.row import fixed, given, ints, named, real, row

M = real(5, 19)

ELSEWHERE = {
    "tests/dataflow/core/test_state.py": ["assign", "assign_add", "assign_sub"],
}


def after_others(m, x):
    with m.control_dependencies([m.group(x * 2, m.no_op())]):
        return x + 1


ROWS = [
    row("several", lambda m, *xs: [*m.tuple(xs), *m.shape_n(xs)], M, real(3)),
    row("group", after_others, M),
    row(
        "passed on",
        lambda m, x: [
            m.identity(x),
            m.convert_to_tensor(x),
            m.ensure_shape(x, [5, None]),
            m.stop_gradient(x) * x,
        ],
        M,
    ),
    named("placeholder_with_default", M, shape=[None, 19], is_static=False),
    row(
        "like", lambda m, x: [m.zeros_like(x), m.ones_like(x), m.shape(x), m.size(x), m.rank(x)], M
    ),
    named("reshape", real(5, 12), shape=[-1, 2, 3]),
    named("reshape across rows", real(5, 4), shape=[2, -1]),
    row("reshape by shape", lambda m, x: m.reshape(x, [m.shape(x)[0] * 3, -1]), real(5, 3, 4)),
    named("expand_dims", M, dim=-1),
    named("squeeze", real(5, 1, 3, 1), axis=[1, -1]),
    named("transpose", M),
    named("transpose 3", real(5, 3, 4), perm=[1, 2, 0]),
    row("transpose by range", lambda m, x: m.transpose(x, m.range(1, -1, -1)), M),
    named("broadcast_to", real(5, 1), shape=[2, 5, 3]),
    named("tile", real(5, 2), multiples=[2, 3]),
    named("pad", M, paddings=[[0, 0], [2, 1]]),
    named("pad with value", real(5, 3), paddings=[[1, 1]] * 2, constant_values=7),
    row(
        "pad by mirrors",
        lambda m, x: [
            m.pad(x, [[2, 0], [1, 2]], "REFLECT"),
            m.pad(x, [[0, 1], [3, 2]], "symmetric"),
        ],
        real(5, 3),
    ),
    named("reverse", real(5, 3, 2), axis=[0, -1]),
    named("split", real(5, 6), num_or_size_splits=3, axis=-1),
    named("split by sizes", real(5, 6), num_or_size_splits=[1, -1, 0, 2]),
    named("unstack", real(5, 3, 2), num=3, axis=-2),
    named("unstack rows", fixed(real(2, 3))),
    row(
        "blocks",
        lambda m, x: [m.depth_to_space(x, 2), m.space_to_depth(x, 2)],
        real(3, 2, 4, 8),
    ),
    row(
        "blocks with the channels first",
        lambda m, x: m.depth_to_space(x, 2, data_format="NCHW"),
        real(3, 4, 1, 2),
        against=lambda x: x.reshape(3, 2, 2, 1, 2).transpose(0, 3, 1, 4, 2).reshape(3, 1, 2, 4),
    ),
    row(
        "linspace",
        lambda m, a, b: [m.linspace(a, b, 4, axis=-1), m.linspace(a, b, 1), m.linspace(0, 10, 3)],
        real(5),
        real(5),
        their_orders=1,
    ),
    row(
        "meshgrid",
        lambda m, *xs: m.meshgrid(*xs) + m.meshgrid(*xs[:2], indexing="ij"),
        real(5),
        real(2),
        real(3),
    ),
    named("sequence_mask", ints(5, 2, low=0, high=6), maxlen=4, dtype=np.float32),
    named("sequence_mask to the longest", given([1, 3, 0], np.int32), is_static=False),
    named("slice", M, begin=[1, 2], size=[-1, 3]),
    row("concat", lambda m, *xs: m.concat(xs, -1), M, real(5, 0), real(5, 2)),
    row("concat rows", lambda m, *xs: m.concat(xs, 0), real(5, 3), real(2, 3)),
    row("stack", lambda m, *xs: m.stack(xs, 1), M, M),
    row("subscript", lambda m, x: x[:, ::-2, None, -1], real(5, 7, 3)),
    row("subscript rows", lambda m, x: x[-2:0:-1, ..., 1:99], real(5, 2, 3)),
    row("subscript by tensor", lambda m, x, i: x[:, i], M, ints(low=-5, high=0)),
    row("subscript by size", lambda m, x: x[: m.shape(x)[0] // 2], M),
    named("gather", real(7, 3), ints(5, 2, low=0, high=7)),
    named("gather axis", real(5, 4, 3), ints(6, low=0, high=4, dtype=np.int64), axis=1),
    named("one_hot", ints(9, low=-1, high=5), depth=4),
    named("one_hot axis", ints(9, low=0, high=4), depth=4, on_value=5, off_value=-1, axis=0),
    row("range", lambda m, x: [m.range(m.shape(x)[0], -3, -2), m.range(0.5, 2, 0.4)], M),
    row("fill", lambda m, x, v: m.fill(m.shape(x), v), M, real()),
    row(
        "constants",
        lambda m: [m.zeros([2, 3], m.int64), m.ones(3), m.constant([1, 2, 3, 4], shape=[2, 2])],
    ),
]
