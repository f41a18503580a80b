"""A small model whose every step depends on all the steps before it."""

import numpy as np

import dataflow as df


class Training:
    """Adam, dropout and a step counter, in a graph of its own."""

    def __init__(self, width=16):
        self.graph = df.Graph()
        with self.graph.as_default():
            df.set_random_seed(1)
            self.x = df.placeholder(df.float32, [None, 8])
            first = df.Variable(df.truncated_normal([8, width], stddev=0.3), name="first")
            second = df.Variable(df.truncated_normal([width, 8], stddev=0.1), name="second")
            hidden = df.nn.dropout(df.tanh(df.matmul(self.x, first)), rate=0.25)
            self.outputs = df.matmul(hidden, second)
            self.loss = df.reduce_mean(df.square(self.outputs - self.x))
            self.count = df.train.get_or_create_global_step()
            self.update = df.train.AdamOptimizer(0.01).minimize(self.loss, self.count)
            self.variables = df.global_variables()
            self.saver = df.train.Saver()

    def open(self, **arguments):
        arguments.setdefault("strategy", df.distribute.MirroredStrategy())
        return df.Session(graph=self.graph, **arguments)

    def step(self, session, number):
        """The loss, which one replica holds, and then the outputs, of which each holds some."""
        rows = np.random.default_rng(number).standard_normal((12, 8), np.float32)
        loss, outputs, _ = session.run([self.loss, self.outputs, self.update], {self.x: rows})
        return np.append(loss, outputs)

    def state(self, session):
        return np.concatenate([np.ravel(x) for x in session.run(self.variables)])
