"""Products, norms, solves and factorisations."""

import numpy as np

from tests.dataflow.rows.row import Input, given, ints, named, real, row

BLOCK = real(5, 3, 4)
# Well away from singular, and the second also symmetric and positive definite.
SQUARES = Input((5, 3, 3), -1, 1, then=lambda x: x + np.diag([3, -4, 5]))
DEFINITE = Input((5, 3, 3), -1, 1, then=lambda x: x @ x.mT + np.diag([1, 4, 9]))
TALL = Input((3, 4, 2), -1, 1, then=lambda x: x + np.eye(4, 2) * [6, 2])
WIDE = Input((3, 2, 4), -1, 1, then=lambda x: x + np.eye(2, 4) * [[6], [2]])


def einsum(equation, *inputs, **options):
    return row(f"einsum {equation}", lambda m, *xs: m.einsum(equation, *xs), *inputs, **options)


def unsigned(op, **arguments):
    """The squares of a factorisation's elements, since the sign of each vector is arbitrary."""
    return lambda m, x: [m.square(part) for part in getattr(m.linalg, op)(x, **arguments)]


def rebuilt(m, x):
    s, u, v = m.linalg.svd(x)
    q, r = m.linalg.qr(x)
    return [m.matmul(u * s[..., None, :], v, adjoint_b=True), q @ r]


ROWS = [
    row(
        "matvec",
        lambda m, a, b, c: [m.linalg.matvec(a, b), m.linalg.matvec(a, c, True)],
        BLOCK,
        real(4),
        real(5, 3),
    ),
    einsum("bij,bkj->bki", BLOCK, real(5, 2, 4)),
    einsum("...ij,...jk->...ik", real(5, 1, 2, 3), real(2, 3, 4)),
    einsum("abc,cbd,de,e->a", BLOCK, real(4, 3, 2), real(2, 6), real(6)),
    einsum("bi,bj->jbi", real(5, 3), real(5, 2)),
    einsum("ijk->ki", BLOCK),
    einsum("biij,jj->bi", real(5, 3, 3, 2), real(2, 2), their_orders=0),
    einsum("ij,k,->", real(5, 3), real(2), real()),
    row(
        "tensordot",
        lambda m, a, b: [m.tensordot(a, b, axes) for axes in (1, [[-1, 1], [0, 1]], 0)],
        BLOCK,
        real(4, 3),
    ),
    row(
        "diagonals",
        lambda m, x: [
            m.trace(x),
            *(m.linalg.diag_part(x, k=k) for k in (0, 2, -1)),
            m.linalg.diag(x),
            m.linalg.diag(x[0], k=-1, padding_value=3.0),
            m.linalg.set_diag(x, x[:, 0, :3]),
            m.linalg.set_diag(x, x[:, 0, :2], k=2),
        ],
        BLOCK,
        their_orders=0,
    ),
    row(
        "tensor diagonals",
        lambda m, x, y: [m.diag(x), m.diag_part(y)],
        real(3, 2),
        real(3, 2, 3, 2),
    ),
    row(
        "bands",
        lambda m, x, n: [
            m.linalg.band_part(x, -1, 0),
            m.linalg.band_part(x, n, n + 1),
            m.matrix_transpose(x),
            m.eye(m.shape(x)[0], 3, [2], m.int32),
        ],
        BLOCK,
        given(0, np.int32),
    ),
    named("linalg.logdet", DEFINITE, orders=1),
    einsum("kj,ji", real(5, 2), real(2, 3)),
    named("norm of zeros", given([[0, 0], [3, 4]]), axis=1, orders=1),
    named("cross", real(5, 3), real(5, 3)),
    row(
        "norms of vectors",
        lambda m, x: [
            m.norm(x),
            *(m.norm(x, order, -1, keepdims=True) for order in (1, 3, np.inf)),
            *m.linalg.normalize(x, axis=1),
            m.nn.l2_normalize(x, dim=[0, 2]),
        ],
        BLOCK,
    ),
    row(
        "norms of matrices",
        lambda m, x: [m.norm(x, order, [-1, 1]) for order in ("fro", 1, 2, np.inf)],
        TALL,
        their_orders=1,
    ),
    row(
        "solves",
        lambda m, a, b: [
            m.linalg.solve(a, b, adjoint=True),
            m.linalg.triangular_solve(a, b),
            m.linalg.triangular_solve(a, b[0], lower=False, adjoint=True),
            m.linalg.inv(a),
        ],
        SQUARES,
        real(5, 3, 2),
    ),
    row(
        "determinants",
        lambda m, a: [m.linalg.det(a), *m.linalg.slogdet(a)],
        SQUARES,
        their_orders=0,
    ),
    row(
        "determinants of nothing",
        lambda m, a: [m.linalg.det(a), *m.linalg.slogdet(a)],
        real(2, 0, 0),
        orders=0,
    ),
    row(
        "cholesky",
        lambda m, a, b: [m.cholesky(a), m.cholesky_solve(m.cholesky(a), b)],
        DEFINITE,
        real(5, 3, 2),
    ),
    row(
        "lstsq",
        lambda m, tall, wide, b: [
            m.linalg.lstsq(tall, b),
            m.linalg.lstsq(wide, b[:, :2], 0.5),
            m.linalg.pinv(wide),
        ],
        TALL,
        WIDE,
        real(3, 4, 1),
        their_orders=0,
    ),
    named(
        "linalg.lstsq of low rank",
        given([[1, 2], [2, 4], [3, 6]]),
        real(3, 1),
        fast=False,
        orders=0,
    ),
    *(
        row(f"{op} {name}", unsigned(op), shape, their_orders=0)
        for op in ("qr", "svd")
        for name, shape in {"tall": TALL, "wide": WIDE}.items()
    ),
    row("factors multiplied", rebuilt, TALL, against=lambda x: [x, x]),
    row("qr in full", unsigned("qr", full_matrices=True), TALL, orders=0),
    row("svd in full", unsigned("svd", full_matrices=True), real(3, 3, 2), orders=0),
    row("eigh", unsigned("eigh"), DEFINITE, their_orders=1),
    named("linalg.eigvalsh that repeat", given(np.eye(3) * 2), orders=1),
    named("matmul", real(5, 7), real(7, 19)),
    named("matmul a", real(7, 5), real(7, 3), transpose_a=True),
    named("matmul b", real(5, 7), real(3, 7), transpose_b=True),
    named("matmul ab", real(7, 5), real(3, 7), transpose_a=True, transpose_b=True),
    named("matmul batched", real(5, 1, 2, 3), real(2, 3, 4)),
    named("matmul tall", real(5, 2, 3), real(3, 4)),
    row("matmul ints", lambda m, a, b: a @ b, ints(5, 7), ints(7, 3)),
    named("matmul empty", real(3, 0), real(0, 2)),
]
