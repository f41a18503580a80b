"""A size bound to a shared plan gives what a plan made for it does, errors included."""

import zlib

import numpy as np
import pytest

import dataflow as df
from tests.dataflow.oracle import Oracle
from tests.dataflow.rows import ROWS
from tests.dataflow.rows.row import blaming, listed, report
from tests.system.sizes.graphs import LAYERS, RARE, Model
from tests.system.sizes.harness import (
    assert_agrees_at,
    assert_same_outcome,
    devices,
    outcome,
    shared_runs,
)
from tests.system.test_ops_on_devices import quickest_driver

ways = df.distribute
STRATEGIES = [
    (1, None),
    (2, None),
    (2, ways.MirroredStrategy()),
    (3, ways.MirroredStrategy(shares=[5, 0, 3])),
    (1, ways.MirroredStrategy(microbatches=2)),
    (2, ways.MirroredStrategy(shares="auto", shard_optimizer=True)),
    (3, ways.ParameterServerStrategy()),
    (2, ways.PipelineStrategy(microbatches=2)),
    (2, ways.AutoStrategy()),
    (2, ways.ShardedStrategy()),
    (4, ways.ShardedStrategy(tensor_parallel=2)),
]
pytestmark = pytest.mark.filterwarnings("ignore:.*MirroredStrategy")


def some(quick, all):
    """The first few run in CI."""
    return [pytest.param(x, marks=[pytest.mark.long] * (x >= quick)) for x in range(all)]


@pytest.fixture(autouse=True)
def shared(monkeypatch):
    monkeypatch.setenv("DATAFLOW_DISABLE", "kernel_cache,plan_cache")
    return shared_runs(monkeypatch)


def with_zero_and_one(model, runs, fewest_rows=2):
    yield from model.random_feeds(runs, fewest_rows)
    for sizes in ((0, 5, 3, 2), (1, 5, 3, 2), (fewest_rows, 0, 3, 1), (fewest_rows, 1, 0, 0)):
        yield model.feeds(*sizes)


@pytest.mark.parametrize("layer", LAYERS + RARE, ids=lambda layer: layer.__name__)
def test_each_layer(layer, shared, local_session):
    model = Model(zlib.crc32(layer.__name__.encode()), [layer])
    assert_agrees_at(model, local_session(devices=devices(1)), with_zero_and_one(model, 10))
    assert len(set(shared)) >= 3


@pytest.mark.parametrize("seed", some(16, 200))
def test_sizes_on_both_sides_of_guards(seed, shared, local_session):
    """Small sizes, in layers that clamp, compare or take remainders."""
    rng = np.random.default_rng(seed)
    names = {"sliced", "padded", "by_size", "pooled", "regrouped", "halved_and_doubled"}
    layers = [x for x in LAYERS if x.__name__ in names]
    model = Model(seed, [layers[0], *rng.choice(layers, 2)][::-1])
    sizes = (model.feeds(*rng.integers(2, 13, 4).tolist()) for _ in range(12))
    assert_agrees_at(model, local_session(devices=devices(1)), sizes)
    assert shared


@pytest.mark.parametrize("seed", some(1, 12))
@pytest.mark.parametrize(("count", "strategy"), STRATEGIES, ids=str)
def test_under_each_strategy(count, strategy, seed, shared, local_session):
    model = Model(1000 + 20 * seed + STRATEGIES.index((count, strategy)))
    session = local_session(devices=devices(count), strategy=strategy, deterministic=True)
    assert_agrees_at(model, session, with_zero_and_one(model, 7, fewest_rows=9))
    assert len(set(shared)) >= 2 or set(model.layers) & set(RARE)


@pytest.mark.parametrize("seed", some(4, 40))
@pytest.mark.parametrize("schedule", ["cpu", "gpu"])
def test_on_opencl(schedule, seed, shared, local_session, monkeypatch):
    """It is the source that is checked, so it is built without optimising."""
    monkeypatch.setenv("DATAFLOW_SCHEDULE", schedule)
    monkeypatch.setenv("PYOPENCL_BUILD_OPTIONS", "-cl-opt-disable")
    start = 6 * seed % len(LAYERS)
    model = Model(2000 + seed, LAYERS[start : start + 6] if seed < 4 else None)
    session = local_session(devices=devices(1, quickest_driver()))
    assert session.devices[0].driver != "numpy"
    # The last is large enough for sums to be split, and scatters sorted.
    assert_agrees_at(model, session, [*model.random_feeds(8), model.feeds(24, 70, 9, 5)])
    assert len(set(shared)) >= 2 or set(model.layers) & set(RARE)


def with_gradients(row):
    """The row's results and gradients, with as many sizes unknown as it allows."""
    for shape_of in (lambda x: (None,) * len(x), lambda x: (None, *x[1:]) if x else ()):
        try:
            results, feeds = row.built(shape_of=shape_of)
        except (df.errors.DataflowError, TypeError, ValueError):
            continue
        ys, xs = ([x for x in each if x.dtype.is_floating] for each in (results, feeds))
        grads = df.gradients([df.square(y) for y in ys], xs) if ys and xs and row.orders else []
        return [*results, *(df.convert_to_tensor(x) for x in listed(grads) if x is not None)], feeds
    raise AssertionError("It takes no unknown batch.")


def resized(feeds, new_size):
    """Sizes that were equal stay so, and elements repeat."""
    changed = {}
    for x, array in feeds.items():
        for axis, size in enumerate(array.shape):
            if x._type.shape[axis] is None and size > 1:
                array = np.take(array, np.arange(new_size(size)) % size, axis)
        changed[x] = array
    return changed


@pytest.mark.parametrize("part", some(1, 16))
def test_the_op_table(part, shared, local_session):
    failures = []
    for row in ROWS[part::16]:
        with df.Graph().as_default(), blaming(failures, row):
            (fetches, feeds), oracle = with_gradients(row), Oracle()
            with local_session(devices=devices(1)) as session:
                for change in (lambda n: n + 1, lambda n: n, lambda n: n + 2, lambda n: 2 * n):
                    given = resized(feeds, change)
                    expected, actual = (outcome(x, fetches, given) for x in (oracle, session))
                    assert_same_outcome(actual, expected, max(row.tolerance, 2e-4))
    report(failures)
    assert len(shared) > len(ROWS) // 16
