"""Elementwise arithmetic, comparison and logic."""

from operator import attrgetter

import numpy as np

from tests.dataflow.rows.row import Input, fixed, flags, given, ints, named, positive, real, row

M = real(5, 19)
AWKWARD = given([[0, -0.0, 1.5], [np.inf, -np.inf, np.nan]])
TIED = Input((5, 19), -2, 2, then=np.round)


def each(names, *inputs, **options):
    """One row for several ops that take the same inputs."""
    return row(
        names, lambda m, *xs: [attrgetter(op)(m)(*xs) for op in names.split()], *inputs, **options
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
    named("where with one argument", flags(5, 3), is_static=False),
    row("hessians", lambda m, x: m.hessians(m.sin(x * x[::-1]), x), fixed(real(2, 2)), orders=0),
    named("where_v2", flags(5), real(5, 5), real(5, 1)),
    named("clip_by_value", TIED, clip_value_min=-1, clip_value_max=0.5),
    row("add_n", lambda m, *xs: m.add_n(xs), M, M, M),
    row("operators", lambda m, a, b: (2 - a) * b / (1 + abs(b)) ** 2 + -(a**3) - 2**a, M, M),
    row("comparisons", lambda m, a, b: (a > b) & ~(a <= 0) | (b >= 1) ^ (a < 1), M, M),
    row("integer operators", lambda m, a: a // 4 + 2 * (a % -3), ints(5, 19)),
    each("tan asin acos atanh", Input((5, 19), -0.9, 0.9)),
    each("atan sinh cosh asinh erf erfc rint", M),
    named("acosh", Input((5, 19), 1.1, 9)),
    named("atan2", M, real(19)),
    each("lgamma digamma", given([-3.6, -1.3, -0.4, 0.01, 0.5, 1, 1.46, 2, 7.5, 300])),
    each("is_nan is_inf is_finite", AWKWARD),
    each("div realdiv truncatemod", M, Input((19,), -3, -0.3), their_orders=0),
    named("truncatediv", M, positive(19), against=lambda x, y: np.trunc(x / y)),
    each("div truncatediv truncatemod", ints(5, 19), given([-4, -1, 3, 2] * 4 + [9] * 3, np.int32)),
    each("math.divide_no_nan math.multiply_no_nan", M, TIED, their_orders=1, orders=1),
    each(
        "math.xdivy math.xlogy math.xlog1py", given([0, 0, 2, -1]), given([0, 3, 0.5, 2]), orders=0
    ),
    each("math.xdivy math.xlogy math.xlog1py math.divide_no_nan", M, positive(19)),
    each("math.multiply_no_nan math.divide_no_nan", AWKWARD, given([0, 0, 0]), orders=0),
    each("math.xlogy math.xlog1py", given([0, 2]), given([3, 2]), orders=1),
    named("math.reciprocal_no_nan", TIED, orders=1),
    row(
        "polyval", lambda m, x, c: [m.math.polyval([c, 2.0, -c], x), m.scalar_mul(c, x)], M, real()
    ),
    *(
        each(
            "bitwise.bitwise_and bitwise.bitwise_or bitwise.bitwise_xor "
            "bitwise.left_shift bitwise.right_shift",
            ints(5, 19, low=low, high=120, dtype=dtype),
            ints(19, low=low // 50, high=12, dtype=dtype),
        )
        for low, dtype in [(-120, np.int8), (0, np.uint32)]
    ),
    row(
        "invert",
        lambda m, *xs: [m.bitwise.invert(x) for x in xs],
        ints(5, 19),
        ints(5, low=0, dtype=np.uint8),
    ),
    row(
        "bitcast",
        lambda m, x, n: [
            *(m.bitcast(m.cast(x, m.float32), to) for to in (m.int32, m.uint8, m.float16)),
            *(m.bitcast(n, to) for to in (m.int64, m.uint32)),
            m.bitcast(m.bitcast(m.cast(x, m.float16), m.int8), m.float16),
        ],
        given([[1.5, -2], [3, 0.125], [7, 9]]),
        ints(5, 2),
        orders=0,
    ),
    row(
        "conversions",
        lambda m, x, n: [
            *(op(x) for op in (m.to_int32, m.to_int64, m.to_double)),
            m.to_float(n),
            *(m.saturate_cast(y, to) for y in (x, n) for to in (m.int8, m.uint16)),
        ],
        Input((5, 19), -300, 300),
        ints(5, 19, low=-300, high=70000),
        orders=1,
    ),
    row(
        "clip_by_norm",
        lambda m, x: [m.clip_by_norm(x, 2.0), m.clip_by_norm(x, 2.0, [1]), m.clip_by_norm(x, 99.0)],
        given([[0, 0, 0], [3, 4, 1], [0.5, -1, 0.2]]),
    ),
    row(
        "clip_by_global_norm",
        lambda m, a, b: [
            *m.clip_by_global_norm([a, None, b], 2.0)[0][::2],
            *m.clip_by_global_norm([a, b], 99.0)[0],
            m.global_norm([a, m.IndexedSlices(b, m.constant([2, 0, 1]))]),
        ],
        M,
        real(3, 2),
    ),
    row("empty doubled", lambda m, x: x * 2, real(0, 3)),
]
