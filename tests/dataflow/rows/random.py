"""Random ops. Their distributions are tested in test_random.py."""

from tests.dataflow.rows.row import ITSELF, real, row

M = real(5, 19)

ROWS = [
    row("random_uniform", lambda m, x: m.random_uniform(m.shape(x)), M, against=ITSELF),
    row("random_normal", lambda m, x: m.random_normal(m.shape(x)), M, against=ITSELF),
    row("truncated_normal", lambda m, x: m.truncated_normal(m.shape(x)), M, against=ITSELF),
    row("dropout", lambda m, x: m.nn.dropout(x, rate=0.5), M, against=ITSELF),
]
