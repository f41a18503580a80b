"""A random graph as it is built: the values so far, and the choices that a step can make.

A value's `dims` are ints, or names for sizes that only a run knows. `BATCH` is one such name.
"""

import math
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import numpy as np

import dataflow as df

BATCH = "batch"
# Sizes on both sides of the vector widths and tiles of the kernels.
_SMALL = (1, 2, 2, 3, 3, 4, 5, 6, 7, 8, 9, 12, 16, 17)
_LARGE = (3, 8, 16, 24, 31, 32, 33, 48, 64, 70, 130)


@dataclass(frozen=True, eq=False)
class Value:
    tensor: df.Tensor
    dims: tuple

    @property
    def rank(self):
        return len(self.dims)

    @property
    def is_fixed(self):
        return all(isinstance(size, int) for size in self.dims)

    def like(self, tensor):
        return Value(tensor, self.dims)

    def size(self, axis):
        """An int, or else a tensor."""
        size = self.dims[axis]
        return size if isinstance(size, int) else df.shape(self.tensor)[axis]

    def sizes(self):
        return [self.size(axis) for axis in range(self.rank)]


@dataclass(frozen=True)
class Input:
    """A tensor to feed: with normal numbers, or with integers below `bound`."""

    value: Value
    bound: int | None = None
    is_index: bool = False

    def drawn(self, rng, batch):
        shape = [batch if size == BATCH else size for size in self.value.dims]
        if self.bound is None:
            return rng.normal(size=shape)
        return rng.integers(self.bound, size=shape).astype(self.value.tensor.dtype.as_numpy_dtype)


class Draft:
    def __init__(self, rng, dtype, is_large, devices, asking_share):
        self.rng, self.dtype, self.is_large = rng, dtype, is_large
        self.values, self.inputs, self.variables = [], [], []
        # Variables that steps assign to, and the assignments that a training step must run.
        self.states, self.updates = [], []
        # Integers and booleans that were met on the way, to be fetched.
        self.exact = []
        # How many branches and loops enclose the ops being built.
        self.depth = 0
        # Whether the gradient is that of the values, which rounding or stopping it undoes.
        self.is_smooth = True
        self._devices, self._asking_share = devices, asking_share
        self._names = 0

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def chance(self, probability=0.5):
        return bool(self.rng.random() < probability)

    def between(self, least, most):
        return int(self.rng.integers(least, most + 1))

    def width(self):
        return self.pick(*(_LARGE if self.is_large else _SMALL))

    def fresh_size(self):
        self._names += 1
        return f"size {self._names}"

    def has_room_for(self, dims):
        batch, most = (40, 200_000) if self.is_large else (8, 4000)
        return (
            len(dims) <= 4 and math.prod(x if isinstance(x, int) else batch for x in dims) <= most
        )

    def axis(self, x):
        return self.between(0, x.rank - 1)

    def fixed_axis(self, x):
        """An axis whose size is known, and so is not zero. None if it has none."""
        axes = [axis for axis, size in enumerate(x.dims) if isinstance(size, int)]
        return self.pick(*axes) if axes else None

    def array(self, *shape, scale=0.5):
        return np.asarray(self.rng.normal(size=shape) * scale, self.dtype.as_numpy_dtype)

    def variable(self, *shape, scale=0.5, trainable=True):
        """A new one or, now and then, one that is in use already."""
        tied = [x for x in self.variables if x.shape == shape and x not in self.states]
        if tied and trainable and self.chance(0.15):
            return self.pick(*tied)
        self.variables.append(df.Variable(self.array(*shape, scale=scale), trainable=trainable))
        return self.variables[-1]

    def state(self, *shape):
        alike = [x for x in self.states if x.shape == shape]
        if alike and self.chance(0.7):
            return self.pick(*alike)
        self.states.append(self.variable(*shape, trainable=False))
        return self.states[-1]

    def fed(self, dims, dtype=None, bound=None, is_index=False):
        shape = [None if size == BATCH else size for size in dims]
        value = Value(df.placeholder(dtype or self.dtype, shape), tuple(dims))
        self.inputs.append(Input(value, bound, is_index))
        return value

    def indices(self, dims, bound):
        """Fed or constant."""
        dtype = self.pick(df.int32, df.int64)
        if BATCH in dims or self.chance():
            return self.fed(dims, dtype, bound, is_index=True).tensor
        return df.constant(self.rng.integers(bound, size=dims), dtype)

    def partner(self, x):
        """A tensor that broadcasts to `x`."""
        fits = [
            y.tensor
            for y in self.values
            if y.rank <= x.rank
            and all(a in (1, b) for a, b in zip(y.dims[::-1], x.dims[::-1], strict=False))
        ]
        if fits and self.chance(0.6):
            return self.pick(*fits)
        dims = [size if self.chance(0.7) else 1 for size in x.dims[self.between(0, x.rank) :]]
        if self.chance(0.25):
            return self.fed([n if n == BATCH or isinstance(n, int) else 1 for n in dims]).tensor
        shape = [size if isinstance(size, int) else 1 for size in dims]
        return self.variable(*shape) if self.chance(0.7) else df.constant(self.array(*shape))

    def mean(self, x, axes=None, keepdims=False):
        """Of a tensor. Mostly it is 0 for an empty one, since a NaN would hide every fault."""
        if x.shape.is_fully_defined() or self.chance(0.05):
            return df.reduce_mean(x, axes, keepdims=keepdims)
        count = df.reduce_sum(df.ones_like(x), axes, keepdims=keepdims)
        return df.reduce_sum(x, axes, keepdims=keepdims) / df.maximum(count, 1)

    @contextmanager
    def somewhere(self):
        """Perhaps with a pin or a hint. It draws the same numbers whatever the devices are."""
        asks, is_soft, share = self.chance(self._asking_share), self.chance(0.3), self.rng.random()
        with ExitStack() as stack:
            if asks:
                device = self._devices[int(share * len(self._devices))]
                stack.enter_context(df.device(device, soft=is_soft))
            yield

    @contextmanager
    def inside(self):
        """The values that are built in a branch or a loop stay there. It gives its updates."""
        outer = self.values, self.updates, self.exact
        self.values, self.updates, self.exact = list(self.values), [], []
        self.depth += 1
        try:
            yield self.updates
        finally:
            self.depth -= 1
            self.values, self.updates, self.exact = outer
