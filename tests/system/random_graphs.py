"""Seeded graphs of assorted ops, with variables, gradients and pins."""

from contextlib import nullcontext

import numpy as np

import dataflow as df


class RandomGraph:
    """Every value is a float64 matrix, so that rounding cannot hide a fault or fake one."""

    def __init__(self, seed, devices, pinned_share, size=14):
        self.rng = np.random.default_rng(seed)
        self.devices, self.pinned_share = devices, pinned_share
        self.values, self.feeds, self.variables, writes = [], {}, [], []
        df.set_random_seed(seed)
        batch, width = int(self.rng.integers(1, 9)), int(self.rng.integers(1, 12))
        for _ in range(2):
            with self.somewhere():
                x = df.placeholder(df.float64, [None, width])
            self.feeds[x] = self.rng.normal(size=(batch, width))
            self.values.append((x, (batch, width)))
        for _ in range(size):
            x, shape = self.pick(self.values[-4:])
            with self.somewhere():
                self.values.append(self.pick(self.STEPS)(self, x, *shape))
        loss = df.add_n([df.reduce_mean(df.sin(x)) for x, _ in self.values[-5:]])
        with self.somewhere():
            loss += df.reduce_sum(self.variable(1, 2) ** 2)
            optimizer = self.pick(
                [df.train.GradientDescentOptimizer(0.1), df.train.MomentumOptimizer(0.1, 0.5)]
            )
            writes.append(optimizer.minimize(loss, colocate_gradients_with_ops=self.chance(0.5)))
        for _ in range(2):
            a = self.pick(self.variables)
            b = self.pick([v for v in self.variables if v.shape == a.shape])
            with self.somewhere():
                writes += self.pick([self.swap, self.reverse, self.nudge])(a, b)
        self.fetches = [loss, df.group(writes), *(self.pick(self.values)[0] for _ in range(3))]

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def chance(self, probability):
        return self.rng.random() < probability

    def somewhere(self):
        if not self.chance(self.pinned_share):
            return nullcontext()
        return df.device(self.devices[self.rng.integers(len(self.devices))])

    def variable(self, *shape):
        self.variables.append(df.Variable(self.rng.normal(size=shape) / 2))
        return self.variables[-1]

    def swap(self, a, b):
        return [a.assign(b), b.assign(a)]

    def reverse(self, a, b):
        return [a.assign(b[::-1, ::-1])]

    def nudge(self, a, b):
        return [a.assign_add(b.assign_sub(a / 8) / 8)]

    def elementwise(self, x, rows, columns):
        return self.pick([df.tanh, df.sin, df.nn.softplus, df.identity, df.negative])(x), (
            rows,
            columns,
        )

    def combine(self, x, rows, columns):
        fits = [y for y, (r, c) in self.values if r in (1, rows) and c in (1, columns)]
        return self.pick([df.add, df.multiply, df.subtract])(x, df.tanh(self.pick(fits))), (
            rows,
            columns,
        )

    def dense(self, x, rows, columns):
        width = int(self.rng.integers(1, 20))
        return df.nn.leaky_relu(x @ self.variable(columns, width) + self.variable(1, width)), (
            rows,
            width,
        )

    def gram(self, x, rows, columns):
        if self.chance(0.5):
            return df.matmul(x, df.cos(x), transpose_a=True) / rows, (columns, columns)
        return df.matmul(x, df.cos(x), transpose_b=True) / columns, (rows, rows)

    def reduce(self, x, rows, columns):
        axis = int(self.rng.integers(2))
        reduction = self.pick([df.reduce_sum, df.reduce_mean, df.reduce_logsumexp])
        return reduction(x, axis, keepdims=True), ((1, columns), (rows, 1))[axis]

    def softmax(self, x, rows, columns):
        return df.nn.softmax(x, int(self.rng.integers(2))), (rows, columns)

    def transpose(self, x, rows, columns):
        return df.transpose(x), (columns, rows)

    def reshape(self, x, rows, columns):
        size = rows * columns
        width = self.pick([n for n in range(1, size + 1) if size % n == 0])
        return df.reshape(x, [-1, width]), (size // width, width)

    def slice(self, x, rows, columns):
        key = tuple(
            self.pick([np.s_[:], np.s_[::-1], np.s_[::2], np.s_[n // 2 :]]) for n in (rows, columns)
        )
        return x[key], np.empty((rows, columns))[key].shape

    def pad(self, x, rows, columns):
        amounts = self.rng.integers(3, size=(2, 2)) * self.rng.integers(2, size=(2, 1))
        return df.pad(x, amounts), tuple((amounts.sum(1) + np.array([rows, columns])).tolist())

    def concat(self, x, rows, columns):
        axis = int(self.rng.integers(2))
        y, shape = self.pick([v for v in self.values if v[1][1 - axis] == (columns, rows)[axis]])
        return df.concat([x, y], axis), ((rows + shape[0], columns), (rows, columns + shape[1]))[
            axis
        ]

    def lookup(self, x, rows, columns):
        indices = df.placeholder(df.int32, [None])
        self.feeds[indices] = self.rng.integers(rows, size=5)
        return df.gather(x if self.chance(0.5) else self.variable(rows, columns), indices), (
            5,
            columns,
        )

    def dropout(self, x, rows, columns):
        return df.nn.dropout(x, 0.75), (rows, columns)

    def convolve(self, x, rows, columns):
        images = df.reshape(x, [-1, columns, 1, 1])
        features = df.nn.conv2d(images, self.variable(2, 1, 1, 3), 1, "SAME")
        pooled = df.nn.avg_pool(features, [2, 1], [2, 1], "SAME")
        width = (columns + 1) // 2 * 3
        return df.reshape(pooled, [-1, width]), (rows, width)

    STEPS = (
        elementwise, combine, combine, dense, gram, reduce, softmax, transpose, reshape, slice, pad,
        concat, lookup, dropout, convolve,
    )  # fmt: skip

    def three_runs(self, session):
        return [session.run(self.fetches, self.feeds) for _ in range(3)] + [
            session.run(self.variables)
        ]
