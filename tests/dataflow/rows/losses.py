"""`df.losses`."""

from tests.dataflow.rows.row import Input, fixed, given, ints, named, real, row

M = real(5, 3)
CHANCES = Input((5, 3), 0.05, 0.95)
WEIGHTS = given([[2], [0], [0.5], [1], [0]])
REDUCTIONS = "NONE", "SUM", "MEAN", "SUM_OVER_BATCH_SIZE", "SUM_BY_NONZERO_WEIGHTS"


def reduced(m, losses, weights):
    return [
        m.losses.compute_weighted_loss(losses, weights, reduction=getattr(m.losses.Reduction, how))
        for how in REDUCTIONS
    ]


def collected(m, labels, x):
    with m.name_scope("collected") as scope:
        m.losses.mean_squared_error(labels, x)
        m.losses.absolute_difference(labels, x, loss_collection=None)
        m.losses.add_loss(m.reduce_sum(x))
        m.add_to_collection(m.GraphKeys.REGULARIZATION_LOSSES, m.nn.l2_loss(x))
    return [m.losses.get_total_loss(scope=scope), m.losses.get_regularization_loss(scope)]


ROWS = [
    row("loss reductions", lambda m, x, w: reduced(m, x, m.stop_gradient(w)), M, WEIGHTS, orders=1),
    row(
        "no loss counts",
        lambda m, x, y: reduced(m, x, 0.0)[2:] + reduced(m, y, 1.0)[1:],
        M,
        real(0),
        orders=1,
    ),
    row(
        "pairwise losses",
        lambda m, labels, x: [
            m.losses.absolute_difference(labels, x, 3.0),
            m.losses.mean_squared_error(labels, x),
            m.losses.huber_loss(labels, x, delta=0.3),
            m.losses.log_loss(labels, x),
            m.losses.hinge_loss(m.round(labels), 3 * x),
            m.losses.cosine_distance(labels, x, dim=1),
        ],
        CHANCES,
        CHANCES,
        orders=1,
    ),
    named("losses.sigmoid_cross_entropy", ints(5, 3, low=0, high=2), M, label_smoothing=0.1),
    row(
        "softmax_cross_entropy",
        lambda m, y, x: m.losses.softmax_cross_entropy(m.one_hot(y, 3), x, [1, 0, 2, 1, 3], 0.1),
        ints(5, low=0, high=3),
        M,
    ),
    row(
        "sparse_softmax_cross_entropy of a column",
        lambda m, y, x, w: m.losses.sparse_softmax_cross_entropy(y, x, m.stop_gradient(w)),
        fixed(ints(5, 1, low=0, high=3)),
        M,
        fixed(WEIGHTS),
    ),
    row("collected", collected, M, M, orders=1),
]
