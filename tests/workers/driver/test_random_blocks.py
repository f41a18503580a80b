"""Random nests of loops and branches on the workers, against the driver's own interpretation.

They pass on many values that change places, fill arrays and assign variables, which is what could
lead two values to share a buffer wrongly.
"""

import warnings

import numpy as np
import pytest

import dataflow as df
from dataflow.support import nest
from tests.dataflow.oracle import Oracle
from workers.session import LocalSession

ROWS = 5


class Nest:
    def __init__(self, seed, devices):
        self.rng, self.devices = np.random.default_rng(seed), devices
        self.x, self.count = df.placeholder(df.float64, [3, 2]), df.placeholder(df.int32, [])
        self.w, self.state = (df.Variable(self.rng.normal(size=(2, 2))) for _ in range(2))
        self.pins = self.pick(0, 0, 0.3)
        array = df.TensorArray(df.float64, ROWS, element_shape=[3, 2])
        array = self.pick(array, array.write(0, self.x), array.unstack([self.x] * ROWS))
        first = [self.x, df.zeros_like(self.x), df.sin(self.x)], array
        values, array = self.pick(self.loop, self.branch)(*self.body(*first, 0), 1)
        loss = sum(df.reduce_sum(df.sin(x)) for x in [*values[: self.pick(1, 3)], array.stack()])
        self.fetches = [loss, *df.gradients(loss, [self.x, self.w]), self.state]
        self.fetches = [x for x in self.fetches if x is not None]

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def position(self, values):
        return self.pick(
            lambda: self.pick(*range(ROWS)),
            lambda: self.count % ROWS,
            lambda: df.cast(abs(df.reduce_sum(values[0])) * 1.37 + 0.01, df.int32) % ROWS,
        )()

    def body(self, values, array, depth):
        values = list(values)
        for _ in range(self.pick(0, 1, 2, 3)):
            at, a, b = self.pick(0, 1, 2), self.pick(*values), self.pick(*values)
            kind = self.pick(*range(9 if 0 < depth < 3 else 7))
            if kind > 6:
                values, array = self.pick(self.loop, self.branch)(values, array, depth + 1)
                continue
            is_pinned = self.rng.random() < self.pins
            with df.device(f"CPU:{self.rng.integers(self.devices)}" if is_pinned else None):
                if kind == 0:
                    values = [values[x] for x in self.rng.permutation(3)]
                elif kind == 1:
                    values[at] = a
                elif kind == 2:
                    values[at] = df.tanh(a @ self.w) + b / 2
                elif kind == 3:
                    values[at] = df.cos(a * b - df.reduce_mean(b, 0))
                elif kind == 4:
                    array = array.write(self.position(values), a)
                elif kind == 5:
                    values[at] = df.sin(array.read(self.position(values))) + a / 2
                else:
                    new = self.state.assign(df.tanh(self.state + df.reduce_mean(a)))
                    values[at] = df.sin(b @ df.stop_gradient(new))
        return values, array

    def branch(self, values, array, depth):
        selector = df.cast(abs(df.reduce_sum(self.pick(*values))) * 3.3 + 0.01, df.int32) % 3
        arms = [lambda: self.body(values, array, depth)] * self.pick(2, 3)
        return df.switch_case(selector, arms)

    def loop(self, values, array, depth):
        count, is_tested = self.pick(self.count, self.count // 2, 2), self.pick(False, True)

        def goes_on(i, values, _):
            return (i < count) & (df.reduce_mean(values[0]) < 0.837) if is_tested else i < count

        def iteration(i, values, array):
            return i + 1, *self.body(values, array, depth)

        return df.while_loop(goes_on, iteration, (0, values, array))[1:]


def check(seed, driver="numpy"):
    rng = np.random.default_rng([seed, 1])
    devices, distribute = int(rng.integers(1, 4)), df.distribute
    strategies = [None, distribute.MirroredStrategy(), distribute.MirroredStrategy(microbatches=2)]
    several = [distribute.PipelineStrategy(microbatches=2), distribute.ParameterServerStrategy()]
    strategy = rng.choice(strategies + several * (devices > 1))
    model, oracle = Nest(seed, devices), Oracle()
    chosen = [df.LogicalDevice("CPU", driver=driver)] * devices
    with LocalSession(devices=chosen, strategy=strategy) as session:
        for count in (3, 0, 5):
            feeds = {model.x: rng.normal(size=(3, 2)), model.count: count}
            with warnings.catch_warnings(action="ignore"):
                ours = session.run(model.fetches, feeds)
            for a, b in zip(nest.flatten(ours), oracle.run(model.fetches, feeds), strict=True):
                np.testing.assert_allclose(a, b, rtol=1e-7, atol=1e-9)
        return session._runner.runs


@pytest.mark.parametrize("seed", range(24))
def test_the_workers_agree_with_the_driver_in_one_run(seed):
    assert check(seed) == 3
