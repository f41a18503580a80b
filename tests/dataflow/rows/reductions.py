"""Reductions."""

import numpy as np

from tests.dataflow.rows.row import Input, flags, ints, named, real, row

M = real(5, 19)
BLOCK = real(5, 3, 4)

ROWS = [
    *(
        row(
            f"reductions along {axis}",
            lambda m, x, axis=axis: [
                op(x, axis) for op in (m.reduce_sum, m.reduce_mean, m.reduce_max, m.reduce_min)
            ],
            BLOCK,
        )
        for axis in (None, 0, -1, (0, 2))
    ),
    named("reduce_max ties", Input((5, 19), then=np.round), axis=1),
    named("reduce_sum kept", BLOCK, axis=1, keepdims=True),
    named("reduce_sum old spellings", BLOCK, reduction_indices=[1], keep_dims=True),
    named("reduce_sum of no axes", M, axis=[]),
    named("reduce_sum empty", real(0, 3), axis=0),
    named("reduce_max empty", real(0, 3), axis=0, orders=1),
    named("reduce_prod", real(5, 3), axis=0),
    named("reduce_mean ints", ints(5, 19), axis=0),
    named("reduce_all", flags(3, 19), axis=0),
    named("reduce_any", flags(9, 2), axis=1),
    named("reduce_logsumexp", M, axis=0),
    row(
        "spreads",
        lambda m, x: [
            m.math.reduce_std(x, [0, -1]),
            m.math.reduce_variance(x, 1, keepdims=True),
            m.math.reduce_euclidean_norm(x, 0),
        ],
        BLOCK,
    ),
    row(
        "zeros counted",
        lambda m, x: [
            m.count_nonzero(x),
            m.count_nonzero(x, 1, True, m.int32),
            m.nn.zero_fraction(x),
        ],
        Input((5, 19), then=np.round),
        orders=0,
    ),
    named(
        "reduce_mean of more float16 than it can count",
        Input((70000,), 1, 2, np.float16),
        against=lambda x: x.mean(dtype=np.float32).astype(np.float16),
        orders=0,
        tolerance=2e-3,
    ),
    named("argmax old spelling", M, dimension=1),
    named("argmax ties", ints(5, 19, low=0, high=3)),
    named("argmin", M, axis=-1, output_type=np.int32),
]
