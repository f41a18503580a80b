"""What a row of the op table is made of."""

import gc
import zlib
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from operator import attrgetter

import numpy as np

import dataflow as df
from tests.dataflow.oracle import Oracle

# What a row is compared with, unless that is a function of NumPy arrays.
TENSORFLOW = "tensorflow"
ITSELF = "itself"  # for random ops: devices and splits must agree with the evaluator, and no more


def batched(shape):
    return (None, *shape[1:]) if shape else ()


@dataclass(frozen=True)
class Input:
    """A placeholder, and the values to feed it: uniform in [low, high), then through `then`."""

    shape: tuple[int, ...]
    low: float = -2
    high: float = 2
    dtype: type | None = None  # None for whichever float type the test uses
    then: Callable = np.asarray
    is_fixed: bool = False  # the placeholder knows all its sizes

    def sample(self, rng, floats):
        values = self.then(rng.uniform(self.low, self.high, self.shape))
        if self.dtype is None or np.dtype(self.dtype).kind not in "biu":
            return np.asarray(values, self.dtype or floats)
        if self.dtype is bool:
            return np.asarray(values > 0)
        return np.asarray(np.floor(values) if values.dtype.kind == "f" else values, self.dtype)


def real(*shape):
    return Input(shape)


def positive(*shape):
    return Input(shape, 0.3, 3)


def ints(*shape, low=-9, high=9, dtype=np.int32):
    return Input(shape, low, high, dtype)


def flags(*shape):
    return Input(shape, dtype=bool)


def given(values, dtype=None):
    """Exactly these values: floats, unless `dtype` says otherwise."""
    return Input(np.shape(values), dtype=dtype, then=lambda _: np.asarray(values))


def fixed(spec):
    return replace(spec, is_fixed=True)


@dataclass(frozen=True, eq=False)
class Row:
    name: str
    build: Callable  # (module, *placeholders) -> a tensor, or a list of them
    inputs: tuple[Input, ...]
    against: Callable | str = TENSORFLOW
    # How many orders of gradient to take from TensorFlow. The rest come from finite differences.
    their_orders: int = 2
    # How many orders of gradient to check at all.
    orders: int = 2
    # False where the result's shape is not known while building, though the inputs' are.
    is_static: bool = True
    tolerance: float = 1e-4

    def arrays(self, floats=np.float32):
        rng = np.random.default_rng(zlib.crc32(self.name.encode()))
        return [spec.sample(rng, floats) for spec in self.inputs]

    def built(self, floats=np.float32, shape_of=batched, module=df):
        """The results on new placeholders, as a list, and the feeds for them."""
        placeholders, arrays = [], self.arrays(floats)
        for spec, array in zip(self.inputs, arrays, strict=True):
            shape = array.shape if spec.is_fixed else shape_of(array.shape)
            placeholders.append(module.placeholder(array.dtype, shape))
        results = listed(self.build(module, *placeholders))
        dense = [module.convert_to_tensor(result) for result in results]
        return dense, dict(zip(placeholders, arrays, strict=True))

    def __str__(self):
        return self.name


_OPTIONS = {"against", "their_orders", "orders", "is_static", "tolerance"}


def row(name, build, *inputs, **options):
    return Row(name, build, inputs, **options)


def named(name, *inputs, **arguments):
    """A row that calls `module.<name>(*inputs, **arguments)`. What follows a space is a remark."""
    options = {key: arguments.pop(key) for key in _OPTIONS & set(arguments)}
    op = attrgetter(name.split()[0])
    return Row(name, lambda module, *xs: op(module)(*xs, **arguments), inputs, **options)


def listed(value):
    return list(value) if isinstance(value, list | tuple) else [value]


def weighed(module, ys, shapes, xs, feeds):
    """The dense gradient for each of `xs`, or None, and the new placeholders that weigh `ys`.

    `shapes` has the shape of each of `ys`, or None for one to leave out. The weights join `feeds`.
    """
    rng, weights = np.random.default_rng(len(feeds)), {}
    for y, shape in zip(ys, shapes, strict=True):
        if shape is not None:
            values = rng.uniform(-1, 1, shape).astype(y.dtype.as_numpy_dtype)
            weight = module.placeholder(y.dtype, batched(shape))
            feeds[weight], weights[weight] = values, y
    if not weights or not xs:
        return [None] * len(xs), list(weights)
    found = module.gradients(list(weights.values()), xs, grad_ys=list(weights))
    return [g if g is None else module.convert_to_tensor(g) for g in found], list(weights)


@dataclass
class Program:
    """A row with its gradients, in the default graph of one module."""

    feeds: dict
    # The results, the first gradients and the second.
    fetches: list[list]
    # For each order of gradient, what it is taken for, and what weighs the order before it.
    sources: list[list]
    weights: list[list]


def program(row, shapes=None, floats=np.float32, module=df, orders=2):
    """Build a row. `shapes` has those of its results; without it, the evaluator finds them."""
    results, feeds = row.built(floats, module=module)
    made = Program(feeds, [results], [], [])
    xs = [x for x in feeds if x.dtype.is_floating]
    if not xs or not min(orders, row.orders):
        return made
    shapes = shapes or [np.shape(value) for value in Oracle().run(results, feeds)]
    shapes = [s if y.dtype.is_floating else None for y, s in zip(results, shapes, strict=True)]
    for _ in range(min(orders, row.orders)):
        grads, weights = weighed(module, made.fetches[-1], shapes, xs, feeds)
        # Zeros stand in for None, so that both modules weigh the next order alike.
        pairs = zip(grads, xs, strict=True)
        made.fetches.append([module.zeros_like(x) if g is None else g for g, x in pairs])
        made.sources.append(xs)
        made.weights.append(weights)
        shapes, xs = [feeds[x].shape for x in xs], xs + weights
    return made


def derivatives(results, feeds):
    """The gradients of `results` for the float feeds, then theirs. Their weights join `feeds`."""
    found, xs = [], [x for x in feeds if x.dtype.is_floating]
    for _ in range(2):
        ys = [y for y in listed(results) if y.dtype.is_floating]
        shapes = [np.shape(value) for value in Oracle().run(ys, feeds)]
        grads, weights = weighed(df, ys, shapes, xs, feeds)
        results, xs = [grad for grad in grads if grad is not None], xs + weights
        found += results
    return found


@cache
def tensorflow():
    import tensorflow.compat.v1 as module

    # Otherwise every full collection walks TensorFlow's modules, for half a second.
    gc.collect()
    gc.freeze()
    return module


@contextmanager
def blaming(failures, row):
    """Keeps one row's failure for `report`, so that the rest of its batch is still tried."""
    try:
        yield
    except Exception as error:
        error.add_note(f"In the row {row.name!r}.")
        failures.append(error)


def report(failures):
    if failures:
        rows = " ".join(error.__notes__[-1] for error in failures)
        raise ExceptionGroup(rows, failures)


def assert_same(actual, expected, tolerance):
    """Lists of results, of first gradients and so on: as many as `expected` has."""
    for what, ours, theirs in zip(
        ("value", "gradient", "second gradient"), actual, expected, strict=False
    ):
        for number, (a, b) in enumerate(zip(ours, theirs, strict=True)):
            a, b, message = np.asarray(a), np.asarray(b), f"{what} {number}"
            if b.dtype.kind != "f":
                np.testing.assert_array_equal(a, b, message, strict=True)
                continue
            scale = np.abs(b[np.isfinite(b)]).max(initial=1)
            np.testing.assert_allclose(
                a, b, tolerance, tolerance / 10 * scale, err_msg=message, strict=True
            )
