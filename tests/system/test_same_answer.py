"""A model trains to the same losses on any number of devices, of either kind."""

import numpy as np
import pytest

import dataflow as df
from tests.dataflow.oracle import Oracle

STEPS, BATCH = 20, 13


def model():
    """A convolutional classifier with batch statistics and dropout."""
    df.set_random_seed(3)
    images, labels = df.placeholder(df.float32, [None, 9, 9, 2]), df.placeholder(df.int64, [None])

    def weights(*shape):
        return df.Variable(df.truncated_normal(shape, stddev=0.2))

    features = df.nn.conv2d(images, weights(3, 3, 2, 6), 1, "SAME")
    mean, variance = df.nn.moments(features, [0, 1, 2])
    features = df.nn.batch_normalization(features, mean, variance, weights(6), 1 + weights(6), 1e-3)
    features = df.nn.max_pool(df.nn.relu(features), 2, 2, "SAME")
    features = df.nn.dropout(df.reshape(features, [-1, 150]), rate=0.25)
    logits = features @ weights(150, 4) + weights(4)
    loss = df.reduce_mean(
        df.nn.sparse_softmax_cross_entropy_with_logits(labels=labels, logits=logits)
    )
    running = df.Variable(df.zeros([6]), trainable=False)
    step = df.group(
        df.train.AdamOptimizer(0.01).minimize(loss), running.assign_add((mean - running) / 10)
    )

    def train(session):
        rng, losses = np.random.default_rng(0), []
        for _ in range(STEPS):
            classes = rng.integers(4, size=BATCH)
            pixels = rng.normal(size=(BATCH, 9, 9, 2)) + np.eye(9)[classes, :, None, None] * 3
            losses.append(session.run([loss, step], {images: pixels, labels: classes})[0])
        return np.array(losses), session.run(running)

    return train


@pytest.mark.parametrize("kind", ["CPU", "GPU"])
@pytest.mark.parametrize(
    ("count", "strategy", "transport"),
    [
        (1, None, "auto"),
        (2, None, "auto"),
        (2, df.distribute.MirroredStrategy(), "auto"),
        (2, df.distribute.MirroredStrategy(), "ray"),
        pytest.param(3, df.distribute.MirroredStrategy(), "auto", marks=pytest.mark.long),
        (3, df.distribute.MirroredStrategy(shares=[5, 1, 3]), "auto"),
    ],
    ids=str,
)
def test_twenty_steps_match_one_device(kind, count, strategy, transport, simulated_gpus):
    simulated_gpus(count if kind == "GPU" else 0)
    train = model()
    expected_losses, expected_running = train(Oracle())
    with df.Session(devices=count, strategy=strategy, transport=transport) as session:
        assert [(d.kind, d.driver != "numpy") for d in session.devices] == [(kind, True)] * count
        losses, running = train(session)
    assert losses[-5:].mean() < losses[:5].mean() / 2
    np.testing.assert_allclose(losses, expected_losses, rtol=5e-5)
    np.testing.assert_allclose(running, expected_running, atol=1e-5)


def test_a_rerun_repeats_bit_for_bit():
    train, runs = model(), []
    for _ in range(2):
        with df.Session(devices=2, strategy=df.distribute.MirroredStrategy()) as session:
            runs.append(train(session))
    np.testing.assert_equal(*runs)
