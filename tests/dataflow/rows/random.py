"""Random ops. Their distributions are tested in test_random.py."""

from tests.dataflow.rows.row import ITSELF, ints, real, row

M = real(5, 19)

ROWS = [
    row("random_uniform", lambda m, x: m.random_uniform(m.shape(x)), M, against=ITSELF),
    row("random_normal", lambda m, x: m.random_normal(m.shape(x)), M, against=ITSELF),
    row("truncated_normal", lambda m, x: m.truncated_normal(m.shape(x)), M, against=ITSELF),
    row(
        "categorical",
        lambda m, x: [m.random.categorical(x, 3), m.multinomial(x, 1)],
        M,
        against=ITSELF,
    ),
    row("shuffle", lambda m, x: m.random.shuffle(x), M, against=ITSELF),
    row(
        "log_uniform_candidate_sampler",
        lambda m, labels: m.nn.log_uniform_candidate_sampler(labels, 1, 4, True, 9),
        ints(5, 1, low=0),
        against=ITSELF,
    ),
    row("dropout", lambda m, x: m.nn.dropout(x, rate=0.5), M, against=ITSELF),
]
