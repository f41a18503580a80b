"""Elementwise arithmetic, comparison and logic."""

import numpy as np

from tests.dataflow.rows.row import Input, flags, given, ints, named, positive, real, row

M = real(5, 19)
TIED = Input((5, 19), -2, 2, then=np.round)


def each(names, *inputs, **options):
    """One row for several ops that take the same inputs."""
    return row(
        names, lambda m, *xs: [getattr(m, op)(*xs) for op in names.split()], *inputs, **options
    )


ROWS = [
    each("negative abs sign floor ceil square", M),
    each("exp expm1 sin cos tanh sigmoid", M),
    each("sqrt rsqrt reciprocal log log1p", positive(5, 19)),
    each("add subtract multiply squared_difference", real(5, 1, 9), real(3, 1)),
    each("maximum minimum", TIED, TIED),
    each("abs sign", TIED),
    named("round halves", given([-2.5, -1.5, -0.5, 0.5, 1.5, 2.5, 0.49999997, 2.6])),
    each(
        "equal not_equal less greater less_equal greater_equal pow",
        ints(5, 19, low=0, high=3),
        ints(19, low=0, high=3),
    ),
    each("logical_and logical_or logical_xor", flags(5, 19), flags(5, 1)),
    named("logical_not", flags(5, 19)),
    each("divide floordiv floormod", M, positive(19)),
    each("floordiv floormod divide", ints(5, 19), ints(19, high=0)),
    each("floormod floordiv", ints(5, 19, dtype=np.int64), ints(19, low=1, dtype=np.int64)),
    named("pow", positive(5, 19), real(19)),
    named("multiply wraps", *[ints(5, 19, low=-128, high=128, dtype=np.int8)] * 2),
    named("subtract wraps", *[ints(5, 19, low=0, high=999, dtype=np.uint16)] * 2),
    named("cast", M, dtype=np.int16),
    named(
        "cast saturates",
        Input((5, 19), -300, 600),
        dtype=np.uint8,
        against=lambda x: x.clip(0, 255).astype(np.uint8),
    ),
    named("cast to bool", ints(5, 19, low=-1, high=2), dtype=np.bool_),
    named("cast from bool", flags(5, 19), dtype=np.float32),
    named("where", flags(5, 19), M, M),
    named("where rows", flags(5), real(5, 5), real(5, 5)),
    named("where_v2", flags(5), real(5, 5), real(5, 1)),
    named("clip_by_value", TIED, clip_value_min=-1, clip_value_max=0.5),
    row("add_n", lambda m, *xs: m.add_n(xs), M, M, M),
    row("operators", lambda m, a, b: (2 - a) * b / (1 + abs(b)) ** 2 + -(a**3) - 2**a, M, M),
    row("comparisons", lambda m, a, b: (a > b) & ~(a <= 0) | (b >= 1) ^ (a < 1), M, M),
    row("integer operators", lambda m, a: a // 4 + 2 * (a % -3), ints(5, 19)),
    row("empty doubled", lambda m, x: x * 2, real(0, 3)),
]
