"""Small models that every strategy must train as one device does."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

import dataflow as df


@dataclass
class Model:
    loss: df.Tensor
    step: df.Operation
    # Makes a feed_dict from a random generator and a number of rows.
    batch: Callable

    def __post_init__(self):
        self.variables = df.global_variables()

    def feeds(self, number=0, rows=13):
        return self.batch(np.random.default_rng(number), rows)

    def train(self, session, steps=range(20), rows=13):
        """The loss at each step. `session` may be an Oracle."""
        fetches = [self.loss, self.step]
        return np.array([session.run(fetches, self.feeds(number, rows))[0] for number in steps])

    def state(self, session):
        return dict(
            zip((x.op.name for x in self.variables), session.run(self.variables), strict=True)
        )


def weights(name, *shape):
    return df.Variable(df.truncated_normal(shape, stddev=0.2, seed=len(shape)), name=name)


def cross_entropy(labels, logits):
    return df.nn.sparse_softmax_cross_entropy_with_logits(labels=labels, logits=logits)


def dense(width=96):
    """Adam, with weight decay and clipping by the global norm."""
    x, labels = df.placeholder(df.float32, [None, 10]), df.placeholder(df.int64, [None])
    hidden = df.tanh(x @ weights("first", 10, width) + weights("first_bias", width))
    square = weights("second", width, width)
    hidden = df.tanh(hidden @ square + weights("second_bias", width))
    loss = df.reduce_mean(cross_entropy(labels, hidden @ weights("last", width, 4)))
    loss += 1e-3 * df.reduce_sum(df.square(square))
    optimizer = df.train.AdamOptimizer(0.01, epsilon=1e-4)
    grads, variables = zip(*optimizer.compute_gradients(loss), strict=True)
    norm = df.sqrt(df.add_n([df.reduce_sum(df.square(grad)) for grad in grads]))
    clipped = [grad / df.maximum(norm, 1.0) for grad in grads]
    step = optimizer.apply_gradients(zip(clipped, variables, strict=True))

    def batch(random, rows):
        classes = random.integers(4, size=rows)
        return {x: random.normal(size=(rows, 10)) + 3 * np.eye(10)[classes], labels: classes}

    return Model(loss, step, batch)


def convolutional():
    """Batch statistics, a running mean and dropout, with momentum."""
    images, labels = df.placeholder(df.float32, [None, 9, 9, 2]), df.placeholder(df.int64, [None])
    features = df.nn.conv2d(images, weights("filters", 3, 3, 2, 6), 1, "SAME")
    mean, variance = df.nn.moments(features, [0, 1, 2])
    offset, scale = weights("offset", 6), 1 + weights("scale", 6)
    features = df.nn.batch_normalization(features, mean, variance, offset, scale, 1e-3)
    features = df.nn.max_pool(df.nn.relu(features), 2, 2, "SAME")
    features = df.nn.dropout(df.reshape(features, [-1, 150]), rate=0.25, seed=1)
    loss = df.reduce_mean(cross_entropy(labels, features @ weights("last", 150, 4)))
    running = df.Variable(df.zeros([6]), trainable=False, name="running")
    descent = df.train.MomentumOptimizer(0.01, 0.8).minimize(loss)

    def batch(random, rows):
        classes = random.integers(4, size=rows)
        pixels = random.normal(size=(rows, 9, 9, 2)) + np.eye(9)[classes, :, None, None] * 3
        return {images: pixels, labels: classes}

    return Model(loss, df.group(descent, running.assign_add((mean - running) / 10)), batch)


def tied_embedding(words=300, width=32):
    """One table both looks words up and scores them. The mean leaves out the padding, word 0."""
    tokens = df.placeholder(df.int64, [None, 5])
    table = weights("table", words, width)
    hidden = df.tanh(
        df.reshape(df.gather(table, tokens), [-1, width]) @ weights("mix", width, width)
    )
    targets = df.reshape(tokens, [-1])
    counted = df.cast(targets > 0, df.float32)
    losses = cross_entropy(targets, df.matmul(hidden, table, transpose_b=True))
    loss = df.reduce_sum(losses * counted) / df.reduce_sum(counted)
    step = df.train.AdamOptimizer(0.02, epsilon=1e-4).minimize(loss)
    return Model(loss, step, lambda random, rows: {tokens: random.integers(12, size=(rows, 5))})


MODELS = [dense, convolutional, tied_embedding]


def numpy_devices(count, **details):
    return [df.LogicalDevice("CPU", driver="numpy", **details)] * count


def assert_same_state(state, expected):
    assert state.keys() == expected.keys()
    for name, value in state.items():
        scale = np.abs(expected[name]).max()
        np.testing.assert_allclose(
            value, expected[name], rtol=1e-4, atol=1e-4 * scale, err_msg=name
        )
