import numpy as np
import pytest

import dataflow as df
from tests.dataflow.train.peers import assert_close, on_both

RNG = np.random.default_rng(0)
BATCHES = [(RNG.integers(0, 2, n), RNG.random(n), RNG.random(n)) for n in (7, 0, 4)]


def streaming(m, run):
    labels, scores, weights = inputs = [m.placeholder(m.float32, [None]) for _ in range(3)]
    said, metrics = m.cast(scores > 0.5, m.float32), m.metrics
    pairs = [
        metrics.mean(scores),
        metrics.mean(scores, 2.0),
        metrics.accuracy(labels, said[:, None]),
        metrics.accuracy(labels, said, weights),
        metrics.precision(labels, said),
        metrics.recall(labels, said, weights),
        metrics.true_negatives(labels, said),
        metrics.mean_absolute_error(labels, scores, weights),
        metrics.mean_squared_error(labels, scores),
        metrics.root_mean_squared_error(labels, scores),
        metrics.auc(labels, scores, weights),
        metrics.auc(labels, scores, num_thresholds=9, curve="PR", summation_method="minoring"),
    ]
    values, updates = zip(*pairs, strict=True)
    assert not m.global_variables()
    run(m.local_variables_initializer())
    seen = [run(values)]
    seen += [run(updates, dict(zip(inputs, batch, strict=True))) for batch in BATCHES]
    return seen, run(values), [x.name for x in m.local_variables("accuracy")]


def test_streaming_metrics_match_tensorflow():
    on_both(streaming)


def test_they_are_the_same_under_an_uneven_split(local_session):
    found = []
    for shares in ([1], [3, 0, 1]):
        with df.Graph().as_default():
            devices = [df.LogicalDevice("CPU", driver="numpy")] * len(shares)
            strategy = df.distribute.MirroredStrategy(shares=shares)
            found.append(streaming(df, local_session(devices=devices, strategy=strategy).run))
    assert_close(*found, 1e-6)


def test_logits_and_unlike_shapes_are_refused(run):
    with pytest.raises(df.errors.InvalidArgumentError, match=r"2\.5, which is no probability"):
        run(df.metrics.auc([1, 0], [2.5, 0.1])[1])
    with pytest.raises(ValueError, match="shapes must match"):
        df.metrics.accuracy([1, 0], [[1, 0], [0, 1]])
