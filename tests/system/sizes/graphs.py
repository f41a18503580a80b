"""Random graphs whose sizes vary, and random sizes to run them at.

Each layer takes and gives a tensor of [batch, some length, channels], of which only the last size
is known while building. A layer may refuse some sizes, as a user's would.
"""

from dataclasses import dataclass, field

import numpy as np

import dataflow as df

LAYERS = []
# Those that the driver has a part in, and those that are written for one length at a time.
RARE = []


@dataclass
class Draft:
    rng: np.random.Generator
    x: df.Tensor  # [batch, length, channels]
    past: df.Tensor  # [batch, past, channels]
    mask: df.Tensor  # [batch, past + length]
    ids: df.Tensor  # [batch, length]
    count: df.Tensor  # a scalar
    extra: list = field(default_factory=list)

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def weights(self, *shape):
        return df.Variable(np.float32(self.rng.normal(size=shape) / np.sqrt(shape[0])))

    def to_width(self, x, width):
        return x if x.shape[2] == width else x @ self.weights(x.shape[2], width)


def layer(function):
    LAYERS.append(function)


def rare(function):
    RARE.append(function)


def sizes(x):
    return df.shape(x)[0], df.shape(x)[1], x.shape[2]


@layer
def dense(draft, x):
    width = draft.pick(1, 3, 8, 20, 40)
    y = x @ draft.weights(x.shape[2], width) + draft.weights(width)
    return draft.pick(df.tanh, df.sigmoid, df.sin)(y)


@layer
def normalised(draft, x):
    axes = draft.pick([0], [1], [2], [0, 1], [1, 2])
    centred = x - df.reduce_mean(x, axes, keepdims=True)
    return centred * df.rsqrt(df.reduce_mean(centred * centred, axes, keepdims=True) + 0.1)


@layer
def reduced(draft, x):
    reduce = draft.pick(df.reduce_sum, df.reduce_logsumexp, df.reduce_mean)
    return x + df.tanh(reduce(x, draft.pick(0, 1, [0, 2], None), keepdims=True))


@layer
def softmax(draft, x):
    return x * df.nn.softmax(x, draft.pick(0, 1, 2))


@layer
def attention(draft, x):
    batch, length, _ = sizes(x)
    heads, width = draft.pick(1, 2, 3), draft.pick(1, 4, 16)

    def split():
        y = x @ draft.weights(x.shape[2], heads * width)
        return df.transpose(df.reshape(y, [batch, length, heads, width]), [0, 2, 1, 3])

    scores = df.matmul(split(), split(), transpose_b=True)
    if draft.pick(False, True):
        scores = df.where(df.range(length)[:, None] >= df.range(length), scores, -30.0)
    mixed = df.transpose(df.nn.softmax(scores) @ split(), [0, 2, 1, 3])
    return df.reshape(mixed, [batch, length, heads * width])


@layer
def cached(draft, x):
    keys = df.concat([draft.past, draft.x], 1)
    draft.extra.append(keys)
    scores = df.matmul(draft.to_width(x, keys.shape[2]), keys, transpose_b=True)
    return df.nn.softmax(scores + draft.mask[:, None, :]) @ keys


@layer
def across_the_batch(draft, x):
    turned = df.transpose(x, [1, 0, 2])
    return (
        df.transpose(df.tanh(df.matmul(turned, turned, transpose_b=True)) @ turned, [1, 0, 2]) / 4
    )


@layer
def sliced(draft, x):
    n = df.shape(x)[1]
    ends = None, None, 1, 2, -1, -3, 7, n // 2, n - 2, df.minimum(n, 5), draft.count, -draft.count
    return x[:, draft.pick(*ends[:9]) : draft.pick(*ends) : draft.pick(1, 1, 1, 2, 3, -1, -2)]


@layer
def padded(draft, x):
    n = df.shape(x)[1]
    return df.pad(x, [[0, 0], [draft.pick(0, 2, n), draft.pick(1, -n % 4, draft.count)], [0, 0]])


@layer
def joined(draft, x):
    others = (draft.to_width(y, x.shape[2]) for y in (draft.x, draft.past))
    pieces = [x, *others, df.tanh(x), x[:, :1], x * 2]
    chosen = [draft.pick(*pieces) for _ in range(draft.pick(1, 2, 4))]
    return df.concat([*chosen[:1], x, *chosen[1:]], 1)


@layer
def regrouped(draft, x):
    batch, length, width = sizes(x)
    way = draft.pick(0, 1, 2, 3)
    if way == 0:
        turned = df.transpose(df.reshape(x, [batch, width, length]), [0, 2, 1])
        return x + turned
    if way == 1:
        return df.reshape(df.cumsum(df.reshape(x, [-1, width]), 0) / 8, [batch, length, width])
    if way == 2:
        return df.reshape(x[:, : length // 2 * 2], [batch, length // 2, 2 * width])
    return df.reshape(df.tile(x[:, :, None], [1, 1, 2, 1]), [batch, 2 * length, width])


@layer
def halved_and_doubled(draft, x):
    batch, _, width = sizes(x)
    half = x[:, ::2]
    doubled = df.reshape(df.stack([half, -half], 2), [batch, 2 * df.shape(half)[1], width])
    return x + doubled[:, : df.shape(x)[1]]


@layer
def positions(draft, x):
    batch, length, width = sizes(x)
    table = draft.weights(64, width)
    rows = df.gather(table, (df.range(length) + df.shape(draft.past)[1]) % 64)
    return x * df.cos(df.cast(batch * length, df.float32)) + rows


@layer
def embedded(draft, x):
    rows = df.gather(draft.weights(10, x.shape[2]), draft.ids)
    return df.concat([x, rows], 1)


@layer
def gathered(draft, x):
    n = df.shape(x)[1]
    return df.gather(x, df.range(n) * 7 % df.maximum(n, 1), axis=1)


@layer
def summed_by_segment(draft, x):
    n = df.shape(x)[1]
    sums = df.unsorted_segment_sum(df.transpose(x, [1, 0, 2]), df.range(n) // 3, (n + 2) // 3)
    return df.transpose(sums, [1, 0, 2])


@layer
def scanned(draft, x):
    return df.tanh(df.cumsum(x, draft.pick(0, 1), reverse=draft.pick(False, True)))


@layer
def ranked(draft, x):
    """Of a feed, since the order of computed values would turn on their rounding."""
    draft.extra += [df.argsort(draft.x, draft.pick(0, 1)), df.argmax(draft.mask + 0, 1)]
    return x


@layer
def dropped(draft, x):
    return x * df.random_uniform(df.shape(x), seed=1)


@layer
def by_size(draft, x):
    n = df.shape(x)[1]
    test = draft.pick(n > 6, df.equal(n, 8), df.equal(n % 3, 1), df.equal(n, df.shape(x)[0]))
    draft.extra.append(df.shape(x) * df.size(x))
    if draft.pick(False, True):
        return df.cond(test, lambda: x[:, 1:], lambda: df.tanh(x))
    return df.where(test, x, -x)[:, df.where(test, 1, 0) :]


@layer
def convolved(draft, x):
    """Each row is an image, so only the number of images varies."""
    batch, length, _ = sizes(x)
    images = df.reshape(draft.to_width(x, 32), [-1, 4, 4, 2])
    y = df.nn.conv2d(images, draft.weights(3, 3, 2, 5) / 3, [1, 1, 1, 1], "SAME")
    y = df.nn.avg_pool(df.tanh(y), [1, 2, 2, 1], [1, 2, 2, 1], "VALID")
    return df.reshape(y, [batch, length, 20])


@layer
def pooled(draft, x):
    stride = draft.pick(1, 2, 3)
    return df.nn.avg_pool(x[:, :, None], [1, 3, 1, 1], [1, stride, 1, 1], "SAME")[:, :, 0]


@rare
def convolved_along(draft, x):
    return df.nn.conv1d(x, draft.weights(3, x.shape[2], 4) / 3, draft.pick(1, 2), "SAME")


@rare
def recurrent(draft, x):
    weights = draft.weights(x.shape[2], x.shape[2])
    states = df.scan(
        lambda state, row: df.tanh(state @ weights + row),
        df.transpose(x, [1, 0, 2]),
        df.zeros([df.shape(x)[0], x.shape[2]]),
    )
    return df.transpose(states, [1, 0, 2])


@rare
def selected(draft, x):
    draft.extra.append(df.reduce_sum(df.square(df.boolean_mask(draft.x, draft.ids > 4)), 0))
    return x


@rare
def scaled_in_floats(draft, x):
    return x[:, : df.cast(df.ceil(df.cast(df.shape(x)[1], df.float32) * 0.7), df.int32)]


@rare
def squeezed(draft, x):
    draft.extra.append(df.shape(df.squeeze(x)))
    return x


@rare
def needs_an_even_length(draft, x):
    return df.reshape(x, [df.shape(x)[0], -1, 2 * x.shape[2]])


class Model:
    """A training step, in the default graph."""

    def __init__(self, seed, layers=None):
        self._rng = rng = np.random.default_rng(seed)
        self._width = width = int(rng.choice([1, 2, 5, 16]))
        self.draft = draft = Draft(
            rng,
            df.placeholder(df.float32, [None, None, width], "x"),
            df.placeholder(df.float32, [None, None, width], "past"),
            df.placeholder(df.float32, [None, None], "mask"),
            df.placeholder(df.int32, [None, None], "ids"),
            df.placeholder(df.int32, [], "count"),
        )
        self.layers = layers or [
            draft.pick(*(RARE if rng.random() < 0.1 else LAYERS)) for _ in range(rng.integers(2, 6))
        ]
        y = draft.x * draft.weights(width)
        for each in self.layers:
            y = each(draft, y)
        loss = df.reduce_sum(df.sin(y)) / df.cast(df.size(y) + 1, df.float32)
        self.variables = df.trainable_variables()
        step = df.train.MomentumOptimizer(0.05, 0.5).minimize(loss)
        self.fetches = [y, loss, *draft.extra, step]

    def feeds(self, batch, length, past, count):
        rng, draft = self._rng, self.draft
        return {
            draft.x: np.float32(rng.normal(size=(batch, length, self._width))),
            draft.past: np.float32(rng.normal(size=(batch, past, self._width))),
            draft.mask: np.float32(rng.normal(size=(batch, past + length))),
            draft.ids: rng.integers(10, size=(batch, length)),
            draft.count: count,
        }

    def random_feeds(self, runs, fewest_rows=2):
        """The second run makes the shared plan, at times from sizes that happen to be equal."""
        rng, width = self._rng, self._width

        def size(least, most):
            special = (0, 1, 2, 3, width, 8, 16, 17)
            return int(rng.choice(special) if rng.random() < 0.25 else rng.integers(least, most))

        for run in range(runs):
            batch, length = size(fewest_rows, fewest_rows + 12), size(2, 45)
            if run == 1 and rng.random() < 0.3:
                batch = length = max(batch, fewest_rows)
            yield self.feeds(batch, length, size(2, 20), size(2, 12))

    def __str__(self):
        return ", ".join(each.__name__ for each in self.layers)
