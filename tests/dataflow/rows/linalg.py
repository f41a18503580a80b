"""Products, norms, solves and factorisations."""

from tests.dataflow.rows.row import ints, named, real, row

ROWS = [
    named("matmul", real(5, 7), real(7, 19)),
    named("matmul a", real(7, 5), real(7, 3), transpose_a=True),
    named("matmul b", real(5, 7), real(3, 7), transpose_b=True),
    named("matmul ab", real(7, 5), real(3, 7), transpose_a=True, transpose_b=True),
    named("matmul batched", real(5, 1, 2, 3), real(2, 3, 4)),
    named("matmul tall", real(5, 2, 3), real(3, 4)),
    row("matmul ints", lambda m, a, b: a @ b, ints(5, 7), ints(7, 3)),
    named("matmul empty", real(3, 0), real(0, 2)),
]
