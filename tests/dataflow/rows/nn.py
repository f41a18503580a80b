"""Activations, cross-entropies and normalisation."""

import numpy as np
from scipy import special

from tests.dataflow.rows.row import Input, given, ints, named, positive, real, row

M = real(5, 19)
LABELS = ints(5, low=0, high=19)


def each(names, *inputs, **options):
    return row(
        names, lambda m, *xs: [getattr(m.nn, op)(*xs) for op in names.split()], *inputs, **options
    )


def log_softmax(x):
    return x - np.log(np.exp(x).sum(-1, keepdims=True))


def attention(q, k, v, bias=0, mask=True, scale=None, is_causal=False):
    k, v = (x.repeat(q.shape[2] // x.shape[2], 2) for x in (k, v))
    logits = np.einsum("btnh,bsnh->bnts", q, k) * (scale or q.shape[-1] ** -0.5) + bias
    weights = np.exp(logits) * mask * (np.tri(*logits.shape[2:], dtype=bool) | (not is_causal))
    weights /= np.maximum(weights.sum(-1, keepdims=True), 1e-30)
    return np.einsum("bnts,bsnh->btnh", weights, v)


def standardized(x, axes):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 1e-7)


def sampled_losses(m, weights, biases, labels, x, expected):
    sample = m.constant([1, 4, 6], m.int64), expected, m.constant([0.5, 0.3, 0.2], x.dtype)
    sample = [m.stop_gradient(part) for part in sample]
    return [
        loss(weights, biases, labels, x, 3, 7, num_true=2, sampled_values=sample)
        for loss in (m.nn.nce_loss, m.nn.sampled_softmax_loss)
    ]


QKV = real(3, 4, 2, 5), real(3, 6, 2, 5), real(3, 6, 2, 3)
IMAGES = real(3, 2, 2, 4)

ROWS = [
    named("log_sigmoid", given([-200, -3, 0, 0.5, 40])),
    row(
        "gelu",
        lambda m, x: [m.nn.gelu(x), m.nn.gelu(x, approximate=True)],
        M,
        against=lambda x: [
            x * special.ndtr(x),
            x * special.expit((8 / np.pi) ** 0.5 * (x + 0.044715 * x**3)),
        ],
    ),
    named("nn.xw_plus_b", M, real(19, 3), real(3)),
    named("nn.weighted_cross_entropy_with_logits", Input((5, 3), 0, 1), real(5, 3), positive(3)),
    named("nn.embedding_lookup", real(7, 3), ints(5, 2, low=0, high=7), max_norm=1.5),
    row(
        "embedding_lookup in parts",
        lambda m, ids, *parts: [m.nn.embedding_lookup([*parts], ids, by) for by in ("mod", "div")],
        given(range(7), np.int32),
        real(3, 2),
        real(2, 2),
        real(2, 2),
        their_orders=0,
    ),
    row(
        "sampled losses",
        sampled_losses,
        real(7, 3),
        real(7),
        ints(5, 2, low=0, high=7, dtype=np.int64),
        real(5, 3),
        positive(5, 2),
        orders=1,
    ),
    named("nn.dot_product_attention", *QKV, against=attention),
    named(
        "nn.dot_product_attention in groups, and causal",
        real(3, 4, 4, 5),
        *QKV[1:],
        scale=0.3,
        is_causal=True,
        against=lambda *xs: attention(*xs, scale=0.3, is_causal=True),
    ),
    named(
        "nn.dot_product_attention with rows that see nothing",
        *QKV,
        real(2, 4, 6),
        Input((3, 1, 4, 6), -2, 0.5, bool),
        against=attention,
    ),
    named(
        "nn.layer_normalization",
        M,
        real(19),
        real(19),
        against=lambda x, gamma, beta: standardized(x, -1) * gamma + beta,
    ),
    named(
        "nn.layer_normalization of inner axes",
        real(5, 3, 2, 4),
        real(3, 4),
        axis=[1, 3],
        against=lambda x, gamma: standardized(x, (1, 3)) * gamma[:, None],
    ),
    named(
        "nn.rms_normalization",
        M,
        real(19),
        against=lambda x, scale: x * scale / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-7),
    ),
    row(
        "weighted_moments",
        lambda m, x, w: m.nn.weighted_moments(x, [0], w),
        M,
        positive(5, 1),
        their_orders=1,
    ),
    named("nn.fused_batch_norm", IMAGES, real(4), real(4), their_orders=0),
    named(
        "nn.fused_batch_norm blended",
        IMAGES,
        *[positive(2)] * 4,
        data_format="NCHW",
        exponential_avg_factor=0.1,
        their_orders=0,
    ),
    row(
        "fused_batch_norm in inference",
        lambda m, *xs: m.nn.fused_batch_norm(*xs, is_training=False)[0],
        IMAGES,
        *[positive(4)] * 4,
        their_orders=0,
    ),
    named("nn.lrn", IMAGES, depth_radius=1, bias=2, alpha=0.3, beta=0.75),
    each("relu elu selu crelu leaky_relu softplus softsign swish l2_loss", M),
    each("softmax log_softmax", M),
    named("nn.relu6", Input((5, 19), -3, 9)),
    named("nn.bias_add", M, real(19)),
    named("nn.bias_add channels first", real(5, 3, 3), real(3), data_format="NCW"),
    named("nn.softmax rows", M, dim=0),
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
