"""Activations, cross-entropies and normalisation."""

import numpy as np

from tests.dataflow.rows.row import Input, ints, named, positive, real, row

M = real(5, 19)
LABELS = ints(5, low=0, high=19)


def each(names, *inputs, **options):
    return row(
        names, lambda m, *xs: [getattr(m.nn, op)(*xs) for op in names.split()], *inputs, **options
    )


def log_softmax(x):
    return x - np.log(np.exp(x).sum(-1, keepdims=True))


ROWS = [
    each("relu elu leaky_relu softplus l2_loss", M),
    each("softmax log_softmax", M),
    named("nn.relu6", Input((5, 19), -3, 9)),
    named("nn.bias_add", M, real(19)),
    named("nn.bias_add channels first", real(5, 3, 3), real(3), data_format="NCW"),
    named("nn.softmax rows", M, axis=0),
    row(
        "softmax_cross_entropy_with_logits",
        lambda m, y, x: m.nn.softmax_cross_entropy_with_logits(labels=m.one_hot(y, 19), logits=x),
        LABELS,
        M,
    ),
    named(
        "nn.softmax_cross_entropy_with_logits_v2 of labels that do not add up to 1",
        positive(5, 19),
        M,
        against=lambda y, x: -(y * log_softmax(x)).sum(1),
    ),
    row(
        "sparse_softmax_cross_entropy_with_logits",
        lambda m, y, x: m.nn.sparse_softmax_cross_entropy_with_logits(labels=y, logits=x),
        LABELS,
        M,
    ),
    row(
        "sigmoid_cross_entropy_with_logits",
        lambda m, y, x: m.nn.sigmoid_cross_entropy_with_logits(labels=y, logits=x),
        Input((5, 3), 0, 1),
        real(5, 3),
    ),
    named("nn.moments", M, axes=[0], their_orders=1),
    row(
        "batch_normalization",
        lambda m, x, b, s: m.nn.batch_normalization(x, *m.nn.moments(x, [0, 1]), b, s, 1e-3),
        real(5, 2, 3),
        real(3),
        real(3),
        their_orders=1,
    ),
]
