"""A seeded model, trained by one or two optimisers, and the runs that a program makes of it."""

from dataclasses import dataclass

import numpy as np

import dataflow as df
from tests.system.campaign import flow, steps
from tests.system.campaign.draft import BATCH, Draft, Input, Value

STEPS = 10
# With a large epsilon, a gradient that is zero but for rounding moves nothing.
_OPTIMISERS = (
    lambda rate: df.train.GradientDescentOptimizer(rate),
    lambda rate: df.train.MomentumOptimizer(rate, 0.5),
    lambda rate: df.train.MomentumOptimizer(rate, 0.5, use_nesterov=True),
    lambda rate: df.train.AdamOptimizer(rate, epsilon=0.01),
    lambda rate: df.train.AdagradOptimizer(rate),
    lambda rate: df.train.RMSPropOptimizer(rate, momentum=0.5, epsilon=0.01),
    lambda rate: df.train.AdadeltaOptimizer(rate, epsilon=0.01),
)


@dataclass(frozen=True)
class Run:
    name: str
    fetches: dict
    feeds: dict


class RandomModel:
    """Each step draws from a stream of its own, so leaving some out changes the others little."""

    def __init__(self, seed, devices, asking_share, without=()):
        self._seed, self.described = seed, []
        df.set_random_seed(seed)
        rng = self._stream(0)
        dtype = df.float32 if rng.random() < 0.6 else df.float64
        g = self.draft = Draft(rng, dtype, rng.random() < 0.2, devices, asking_share)
        choices = [
            *steps.PLAIN,
            *flow.FLOW * g.pick(0, 0, 0, 2),
            *[steps.other_precision] * g.pick(0, 0, 0, 2),
        ]
        rows = BATCH if g.chance(0.85) else g.width()
        with g.somewhere():
            g.values.append(g.fed((rows, *g.pick([], [], [g.between(1, 5)]), g.width())))
        for number in range(g.between(3, STEPS)):
            g.rng = self._stream(1, number)
            if number not in without:
                self._add(number, choices)
        g.rng = self._stream(2)
        self.loss = df.add_n([g.mean(df.sin(x.tensor)) for x in g.values[-3:]])
        self.loss += df.nn.l2_loss(g.variable(2, 2))
        self._weights = [x for x in g.variables if x not in g.states]
        self._train = self._training()
        self.runs = self._runs(self._stream(3))

    def _stream(self, *key):
        return np.random.default_rng([self._seed, len(key), *key])

    def _add(self, number, choices):
        g = self.draft
        for _ in range(10):
            step, x = g.pick(*choices), g.values[-1] if g.chance(0.75) else g.pick(*g.values)
            with g.somewhere():
                y = step(g, x)
            if y and g.has_room_for(y.dims):
                g.values.append(y)
                self.described.append(f"{number}: {step.__name__} {x.dims} -> {y.dims}")
                return

    def _training(self):
        g, rate, count = self.draft, 0.05, df.train.get_or_create_global_step()
        if g.chance(0.3):
            rate = df.cast(df.train.exponential_decay(rate, count, 2, 0.5), g.dtype)
        with g.somewhere():
            colocate = g.chance(0.3)
            found = df.gradients(self.loss, self._weights, colocate_gradients_with_ops=colocate)
            pairs = [(a, b) for a, b in zip(found, self._weights, strict=True) if a is not None]
            self.gradients = {weight: df.convert_to_tensor(x) for x, weight in pairs}
            gradients, weights = zip(*pairs, strict=True)
            if g.chance(0.3):
                gradients, _ = df.clip_by_global_norm(gradients, 0.5)
            pairs, parts = list(zip(gradients, weights, strict=True)), g.pick(1, 1, 2)
            applied = [
                g.pick(*_OPTIMISERS)(rate).apply_gradients(some, None if part else count)
                for part in range(parts)
                if (some := pairs[part::parts])
            ]
        with df.control_dependencies(applied if g.chance() else []), g.somewhere():
            rewrites = [self._rewrite() for _ in range(g.pick(0, 0, 1, 2))]
        return df.group(applied, rewrites, g.updates)

    def _rewrite(self):
        g = self.draft
        a = g.pick(*g.variables)
        b = g.pick(*(x for x in g.variables if x.shape == a.shape))
        return g.pick(
            lambda: df.group(a.assign(b), b.assign(a)),
            lambda: a.assign(b[::-1] if a.shape.rank else b),
            lambda: a.assign_add(b.assign_sub(a / 8) / 8),
            lambda: a.assign(df.clip_by_value(a, -0.61, 0.59)),
            lambda: df.train.ExponentialMovingAverage(0.5, name=g.fresh_size()).apply([a]),
        )()

    def _runs(self, rng):
        g = self.draft
        g.rng = rng
        batches = (16, 33, 40, 64) if g.is_large else (2, 3, 4, 5, 8, 9, 13)
        usual, odd = g.pick(*batches), g.pick(0, 1, 1, 2, g.pick(*batches))
        training = {"loss": self.loss, "step": self._train}
        if g.chance(0.4):
            training["value"] = g.pick(*g.values).tensor
        looking = {f"value {n}": x.tensor for n, x in enumerate(g.values) if g.chance(0.3)}
        looking |= {f"exact {n}": x for n, x in enumerate(g.exact) if g.chance()}
        looking |= {"last": g.values[-1].tensor}
        if g.chance(0.3):
            looking["gradient"] = g.pick(*self.gradients.values())
        known = [x for x in g.values if Value(None, [n for n in x.dims if n != BATCH]).is_fixed]
        midway = [Input(g.pick(*known))] if g.chance() else []
        runs = [Run("first step", training, self.feeds(rng, usual))]
        if (indices := [x for x in g.inputs if x.is_index]) and g.chance(0.3):
            feeds, bad = self.feeds(rng, usual), g.pick(*indices)
            feeds[bad.value.tensor].flat[-1] = bad.bound
            runs.append(Run("step with a bad index", training, feeds))
        variables = {x.name: x for x in df.global_variables()}
        return [
            *runs,
            Run("evaluation", looking, self.feeds(rng, g.pick(usual, odd), midway)),
            Run("second step", training, self.feeds(rng, usual)),
            Run(f"step on {odd} rows", training, self.feeds(rng, odd, midway * g.chance(0.3))),
            Run("variables", variables, {}),
        ]

    def feeds(self, rng, batch, more=()):
        return {x.value.tensor: x.drawn(rng, batch) for x in (*self.draft.inputs, *more)}
