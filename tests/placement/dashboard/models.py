"""A three-block transformer, in our own layers and in PyTorch's."""

import numpy as np

import dataflow as df

BLOCKS, WORDS, CLASSES = 3, 50, 4


class Transformer:
    def __init__(self, width=16, tokens=8, batch=8, devices=("", "", "")):
        """`devices` pins each block."""
        self.width, self.tokens, self.batch = width, tokens, batch
        self.graph, self._rng = df.Graph(), np.random.default_rng(0)
        with self.graph.as_default():
            self.words = df.placeholder(df.int32, [None, tokens], name="words")
            self.labels = df.placeholder(df.int32, [None], name="labels")
            with df.name_scope("embedding"), df.device(devices[0]):
                x = df.gather(self._weights(WORDS, width), self.words)
            for number in range(BLOCKS):
                with df.name_scope(f"block{number}"), df.device(devices[number]):
                    x = self._block(x)
            with df.name_scope("head"), df.device(devices[-1]):
                logits = self._dense(df.reduce_mean(x, 1), CLASSES, "logits")
                losses = df.nn.sparse_softmax_cross_entropy_with_logits(
                    labels=self.labels, logits=logits
                )
                self.loss = df.reduce_mean(losses)
            step = df.train.AdamOptimizer(0.01).minimize(self.loss)
            self.fetches = [self.loss, step, df.summary.scalar("loss", self.loss)]

    def feeds(self):
        words = self._rng.integers(WORDS, size=(self.batch, self.tokens), dtype=np.int32)
        return {self.words: words, self.labels: words[:, 0] % CLASSES}

    def train(self, steps, session=df.Session, **options):
        with session(graph=self.graph, **options) as sess:
            for _ in range(steps):
                sess.run(self.fetches, self.feeds())

    def _weights(self, rows, columns):
        values = self._rng.normal(size=(rows, columns)) / rows**0.5
        return df.Variable(np.float32(values), name="kernel")

    def _dense(self, x, units, name):
        with df.name_scope(name):
            product = df.matmul(x, self._weights(x.shape.as_list()[-1], units), name="matmul")
            return product + df.Variable(np.zeros(units, np.float32), name="bias")

    def _block(self, x):
        with df.name_scope("attention"):
            q, k, v = (self._dense(x, self.width, name) for name in ("query", "key", "value"))
            weights = df.nn.softmax(df.matmul(q, k, transpose_b=True) * self.width**-0.5)
            x += self._dense(weights @ v, self.width, "mix")
        with df.name_scope("mlp"):
            rows = df.reshape(x, [-1, self.width])
            hidden = df.nn.gelu(self._dense(rows, 4 * self.width, "up"))
            rows += self._dense(hidden, self.width, "down")
            return df.reshape(rows * 0.5, [-1, self.tokens, self.width])
