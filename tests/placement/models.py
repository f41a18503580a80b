"""Small graphs that give the placer something to decide."""

from itertools import pairwise

import numpy as np

import dataflow as df


def chain(size=256, length=6, name="chain", seed=0):
    """Returns a variable, and the end of a chain of products by it."""
    values = np.random.default_rng(seed).standard_normal((size, size), np.float32) / size**0.5
    with df.name_scope(name):
        product = matrix = df.Variable(values.astype(np.float32), name="matrix")
        for _ in range(length):
            product = df.matmul(product, matrix)
    return matrix, product


class Deep:
    """A stack of square layers, trained with momentum."""

    def __init__(self, width=128, layers=8):
        random = np.random.default_rng(0)
        self.width, self.weights = width, []
        self.x = hidden = df.placeholder(df.float32, [None, width], name="x")
        for shape in pairwise([width] * (layers + 1)):
            values = (random.standard_normal(shape) / width**0.5).astype(np.float32)
            self.weights.append(df.Variable(values, name="w"))
            hidden = df.tanh(df.matmul(hidden, self.weights[-1]))
        self.loss = df.reduce_mean(df.square(hidden - self.x))
        self.step = [self.loss, df.train.MomentumOptimizer(0.1, 0.9).minimize(self.loss)]
        # The weights and their momentum.
        self.state_bytes = 2 * layers * width * width * 4

    def feeds(self, batch=8):
        return {self.x: np.random.default_rng(1).standard_normal((batch, self.width), np.float32)}
