"""Initial values are made on the devices, and are the same bits on all of them."""

import json
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import dataflow as df
from dataflow.core.shapes import TensorType
from dataflow.lowering.fills import portable_math, rejection, terms
from dataflow.lowering.fills.fill import Fill
from dataflow.lowering.initial_values import initial_value
from dataflow.primitives.boundary import Piece
from tests.workers.driver import initialisers
from tests.workers.driver.test_mishaps import failing, inject_after_commit
from workers.backends.opencl import OpenCLBackend
from workers.driver import transfers, variables
from workers.runtime import filling

NUMPY = df.LogicalDevice("CPU", driver="numpy")
POCL, INTEL = (df.LogicalDevice("CPU", driver=name) for name in ("pocl", "intel"))
MIRRORED = df.distribute.MirroredStrategy


def described(variable):
    return initial_value(variable.graph, variable.op.name, read=None)


@pytest.fixture
def by_kernel(monkeypatch):
    """Even small variables get a kernel, and take several parts. Gives the kernels built."""
    built, kernel = [], filling._kernel
    monkeypatch.setattr(filling, "_kernel", lambda *x: built.append(kernel(*x)) or built[-1])
    for module in filling, variables:
        monkeypatch.setattr(module, "WORTH_A_KERNEL", 1)
    for name in "_HOST_PART", "_GPU_PART", "_MENDED_PART":
        monkeypatch.setattr(filling, name, 4096)
    return built


@pytest.mark.parametrize("disabled", ["", "fills"])
def test_seeded_values_are_the_first_releases(disabled, local_session, monkeypatch):
    monkeypatch.setenv("DATAFLOW_DISABLE", disabled)
    expected = json.loads(Path(__file__).with_name("initial_values_v1.json").read_text())
    made = initialisers.variables()
    found = initialisers.samples(local_session(devices=[NUMPY]), made)
    assert found.keys() == expected.keys()
    for name, variable in made.items():
        eps = np.finfo(variable.dtype.dtype).eps if variable.dtype.is_floating else 0
        np.testing.assert_allclose(found[name], expected[name], rtol=6 * eps, err_msg=name)
    fills = {name for name, x in made.items() if isinstance(described(x), Fill)}
    assert fills == (set() if disabled else made.keys() - {"multiplied"})


def test_unlike_replicas_make_the_same_bits(by_kernel, local_session, simulated_gpus):
    simulated_gpus(1)
    made = initialisers.variables()
    session = local_session(devices=[POCL, INTEL, df.LogicalDevice("GPU"), NUMPY])
    session._runner.variables.define(made)
    values = {name: session._runner.variables.value(name) for name in made}
    uploads = [transfers.Upload((0, 1, 2, 3), name, x) for name, x in values.items()]
    transfers.write(session._runner.worker_group, uploads)
    for name, value in values.items():
        expected = np.asarray(value)
        for device in range(4):
            found = np.empty_like(expected)
            transfers.read(session._runner.worker_group, [transfers.Download(device, name, found)])
            assert found.tobytes() == expected.tobytes(), (name, device)
    # A driver's own exponential may round in any way, so the script computes that one.
    assert len(by_kernel) == 3 * 8 and not values["exponential"].is_portable


def test_a_model_needs_one_kernel_for_each_initialiser(by_kernel, local_session, monkeypatch):
    shapes = [(70, 90), (3, 3, 40, 50), (5000,), (9001, 1)]
    weights = [df.Variable(df.initializers.glorot_uniform()(shape)) for shape in shapes]
    state = [df.Variable(df.zeros_like(x)) for x in weights] + [df.Variable(df.ones([2]))]
    sent = []
    monkeypatch.setattr(transfers, "_parts", lambda x: sent.append(x.nbytes) or [x])
    session = local_session(devices=[INTEL])
    session._runner.variables.arrange(session.plan(weights + state)._schedule)
    assert len(by_kernel) == 1 and sent == []


def test_a_cpu_draws_again_only_where_it_must():
    drawn = df.truncated_normal([50_000], 1.0, 0.5, seed=1)
    fill = described(df.Variable(drawn))
    first = rejection.first_draws(fill)
    whole, found = np.asarray(fill), np.asarray(first)
    kept = ~np.isnan(found)
    assert 0.99 < kept.mean() < 1 and (found[kept] == whole[kept]).all()
    assert first.flops < 0.4 * fill.flops and rejection.seldom_rejects(first)
    for hides_nan in df.cast(drawn, df.int32), df.cast(drawn > 1, df.float32), df.sign(drawn):
        assert rejection.first_draws(described(df.Variable(hides_nan))) is None


def test_one_computed_number_fills_a_variable_with_no_kernel(by_kernel, local_session):
    shape = [70, 71]
    values = df.ones(shape) * 0.25, df.zeros(shape) + df.random_uniform([], 3, 4, df.float32) // 1
    made = [df.Variable(value) for value in values]
    assert all(described(x).is_uniform for x in made)
    found = local_session(devices=[POCL]).run(made)
    assert [np.unique(x).tolist() for x in found] == [[0.25], [3]]
    assert not by_kernel


def test_a_large_identity_is_not_stored():
    fill = described(df.Variable(df.initializers.identity(0.5)([70, 90])))
    assert isinstance(fill, Fill) and (np.asarray(fill) == np.eye(70, 90) / 2).all()


def test_small_variables_need_no_kernel(local_session, monkeypatch):
    v, session = df.Variable(df.truncated_normal([100, 100])), local_session(devices=[INTEL])
    monkeypatch.setattr(OpenCLBackend, "prepare", None)
    session._runner.variables.arrange(session.plan(v)._schedule)
    assert session._runner.variables.homes().keys() == {v.op.name}


def test_the_script_never_holds_a_random_variable_or_its_optimisers_state(local_session):
    v = df.Variable(df.random_uniform([2048, 4096], seed=1))
    average = df.Variable(v.initialized_value() * 0.5)
    loss = df.reduce_sum(v * df.placeholder_with_default(1.0, []))
    step = df.train.AdamOptimizer().minimize(loss, var_list=[v])
    session = local_session(devices=[INTEL])
    session.plan(step)
    tracemalloc.start()
    try:
        session.run(df.global_variables_initializer())
        session.run(step)
        corner = session.run(average[-1, -1])
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < v._type.nbytes / 2
    assert corner == described(v).elements(v._type.size - 1, v._type.size)[0] / 2


def test_a_variable_is_the_same_before_a_plan_places_it(by_kernel, local_session, monkeypatch):
    monkeypatch.setattr(transfers, "_SCRATCH_BYTES", 20_000)
    v, session = df.Variable(df.random_uniform([99, 101]), name="v"), local_session(devices=[INTEL])
    before = session._read_variables(["v"])["v"]
    assert by_kernel and session._runner.variables._held == [set()]
    np.testing.assert_array_equal(before, session.run(v))
    np.testing.assert_array_equal(before, described(v))


@pytest.mark.parametrize("is_written", [False, True])
def test_a_lost_variable_is_made_again_unless_it_was_written(is_written, local_session):
    v, session = df.Variable(df.random_normal([5000]), name="v"), local_session(devices=[NUMPY])
    before = session.run(v)
    if is_written:
        session.run(v.assign(v + 1))
    session.run(step := df.Variable(0.0).assign_add(1.0))
    inject_after_commit(session, 0, failing(MemoryError))
    with pytest.raises(df.errors.UnavailableError) as caught:
        session.run(step)
    assert ("'v'" in str(caught.value)) == is_written
    if not is_written:
        np.testing.assert_array_equal(session.run(v), before)


@pytest.mark.parametrize("seed", range(20))
def test_moved_elements_and_pieces_are_numpys(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    x = df.random_uniform(rng.permutation([1, 23, 24, 26]).tolist(), seed=seed)
    for _ in range(3):
        shape, axis = x.shape.as_list(), int(rng.integers(4))
        counts = df.reshape(df.range(shape[axis]), [-1] + [1] * (3 - axis))
        x = [
            df.transpose(x, rng.permutation(4).tolist()),
            x[(slice(None),) * axis + (slice(-1, 0 if shape[axis] > 1 else None, -1),)],
            df.concat([x, df.zeros_like(x), x * 2], axis),
            x + df.cast(counts, df.float32),
            df.reshape(x, shape[::-1]),
        ][rng.integers(5)]
    v = df.Variable(x)
    fill = described(v)
    monkeypatch.setenv("DATAFLOW_DISABLE", "fills")
    expected = described(v)
    assert isinstance(fill, Fill) and isinstance(expected, np.ndarray)
    np.testing.assert_array_equal(fill, expected)
    for axis, size in enumerate(expected.shape):
        piece = Piece(axis, size // 3, max(size - 1, 1), size)
        np.testing.assert_array_equal(terms.piece_of(fill, piece), expected[piece.index])


def test_functions_outside_their_stand_ins_domains_are_numpys():
    u = df.random_uniform([5000], seed=1)
    for x, function in [(u - 0.5, df.log), (u * 1e6, df.sin), (u - 0.5, df.sqrt)]:
        fill = described(df.Variable(function(x)))
        with np.errstate(invalid="ignore"):
            expected = getattr(np, function.__name__)(np.asarray(described(df.Variable(x))))
        np.testing.assert_array_equal(fill, expected)
        assert not fill.is_portable
    thirds = described(df.Variable(df.cast(df.range(5000) * 41, df.float32) / 41))
    np.testing.assert_array_equal(thirds, np.arange(5000))


@pytest.mark.parametrize("rounded", [df.floor, lambda x: df.cast(x, df.int32)])
def test_a_random_quotient_that_is_rounded_is_exact(rounded):
    whole = df.floor(df.random_uniform([5000], maxval=100, seed=1))
    expected = np.asarray(described(df.Variable(whole))) // 41
    np.testing.assert_array_equal(described(df.Variable(rounded(whole / 41))), expected)


@pytest.mark.parametrize("length", [16, 400])
def test_a_long_initial_value_is_left_to_numpy(length, monkeypatch):
    x = df.random_uniform([70, 70], seed=1)
    for _ in range(length):
        # The first reaches each element in 2 ** 16 ways.
        x = x + df.transpose(x) if length < 100 else df.abs(-x)
    found = described(v := df.Variable(x))
    monkeypatch.setenv("DATAFLOW_DISABLE", "fills")
    np.testing.assert_array_equal(found, described(v))


def test_a_check_in_an_initial_value_is_made(local_session):
    high = df.placeholder(df.int32, [])
    v = df.Variable(df.random_uniform([5000], 3, high, df.int32))
    session = local_session(devices=[NUMPY])
    with pytest.raises(df.errors.InvalidArgumentError):
        session.run(v.initializer, {high: 3})
    session.run(v.initializer, {high: 5})
    assert set(session.run(v)) == {3, 4}


@pytest.mark.parametrize("dtype", [df.float32, df.float64])
@pytest.mark.parametrize("primitive", portable_math.DOMAINS, ids=str)
def test_portable_functions_err_by_two_units_at_most(primitive, dtype):
    function, least, greatest = portable_math.DOMAINS[primitive]
    rng, count = np.random.default_rng(0), 20_000
    if least < 0:
        x = [rng.uniform(least, greatest, count), np.arange(-6, 7) * np.pi / 2]
    else:
        x = [10 ** rng.uniform(-37, 37, count), 1 - rng.random(count) ** 8, [least, 1, greatest]]
    x = np.concatenate(x).astype(dtype.dtype)
    x = x[x >= least]
    fill = terms.as_fill(function(terms.Term(dtype, scalar=x)), TensorType(dtype, x.shape))
    exact = primitive.evaluate(x.astype(np.longdouble))
    errors = np.abs(fill.at(None) - exact) / np.spacing(np.abs(exact).astype(dtype.dtype))
    assert fill.is_portable and errors.max() <= 2
