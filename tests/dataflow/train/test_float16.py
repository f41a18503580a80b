"""float16 only stores: optimisers, statistics and activations work in float32."""

import numpy as np
import pytest

import dataflow as df
from dataflow.train import checkpoints
from tests.dataflow.train.test_optimizers import OPTIMIZERS

NUMPY = df.LogicalDevice("CPU", driver="numpy")
DEFAULTS = {
    "descent": lambda: df.train.GradientDescentOptimizer(1e-3),
    "momentum": lambda: df.train.MomentumOptimizer(1e-3, 0.9),
    "adagrad": lambda: df.train.AdagradOptimizer(0.1),
    "adadelta": lambda: df.train.AdadeltaOptimizer(10.0),
    "rmsprop": lambda: df.train.RMSPropOptimizer(0.1, centered=True, initial_mean_square=0),
    "adam": df.train.AdamOptimizer,
    "adamw": lambda: df.train.AdamWOptimizer(0.1),
}
WIDE = np.float16(np.random.default_rng(0).normal(size=(64, 3)) * 300)


def test_adam_takes_its_usual_first_step(local_session):
    w = df.Variable(np.ones(3, np.float16))
    step = df.train.AdamOptimizer().apply_gradients([(np.float16([0, 1e-3, 1]), w)])
    session = local_session(devices=1)
    session.run(step)
    np.testing.assert_array_equal(session.run(w), np.float16([1, 0.999, 0.999]), strict=True)


@pytest.mark.parametrize("rows", [None, [0, 1, 2, 3, 3]], ids=["dense", "sparse"])
@pytest.mark.parametrize("name", DEFAULTS)
def test_each_optimiser_follows_its_float32_self(name, rows, run):
    slopes, found = np.float16([0, 1e-4, 1, 40_000, 40_000]), []
    for dtype in np.float16, np.float32:
        w = df.Variable(np.ones(5, dtype))
        loss = (w if rows is None else df.gather(w, rows)) * slopes.astype(dtype)
        step = DEFAULTS[name]().minimize(loss)
        for _ in range(3):
            run(step)
        found.append(run(w))
    np.testing.assert_allclose(*found, rtol=2e-3, atol=1e-3)


@pytest.mark.parametrize("debias", [False, True])
def test_a_moving_average_moves_by_less_than_its_rounding(debias, run):
    w = df.Variable(np.float16(1))
    averaged = df.identity(w) if debias else w
    averages = df.train.ExponentialMovingAverage(0.999, zero_debias=debias)
    update = averages.apply([averaged])
    run(averages.average(averaged).initializer)
    run(w.assign(1.25))
    for _ in range(100):
        run(update)
    found = run(averages.average(averaged))
    assert found == np.float16(1.25 if debias else 1.25 - 0.25 * 0.999**100)


def test_a_schedule_counts_past_float16s_range(run):
    rate = df.train.exponential_decay(np.float16(1), 100_000, 100_000, 0.5)
    assert run(rate) == 0.5


@pytest.mark.parametrize("mask", [None, np.ones(64, bool)], ids=["plain", "masked"])
def test_batch_normalisation_of_wide_data(mask, run):
    layer = df.layers.BatchNormalization(momentum=0.0, dtype="float16")
    masking = {} if mask is None else {"mask": df.constant(mask)}
    trained = layer(df.constant(WIDE), training=True, **masking)
    np.testing.assert_allclose(np.float64(run(trained)).std(0), 1, 1e-3)
    run(df.train.GradientDescentOptimizer(0.0).minimize(trained))
    assert trained.dtype is df.float16
    np.testing.assert_array_equal(run(layer(df.constant(WIDE))), run(trained))


def test_moments_that_overflow_still_normalise(run):
    x = df.constant(WIDE)
    for moments in df.nn.moments(x, [0]), df.nn.weighted_moments(x, [0], 1.0, keep_dims=True):
        found = run(df.nn.batch_normalization(x, *moments, None, None, 1e-3))
        np.testing.assert_allclose(np.float64(found).std(0), 1, 1e-3)


@pytest.mark.parametrize(("dtype", "far"), [(np.float16, 2000), (np.float32, 1e30)])
@pytest.mark.parametrize(
    "activation",
    [lambda x: df.nn.gelu(x, approximate=True), df.nn.gelu, df.nn.swish, df.nn.softplus],
    ids=["approximate gelu", "gelu", "swish", "softplus"],
)
def test_an_activations_slope_far_from_zero(activation, dtype, far, run):
    x = df.constant(np.array([far, -far], dtype))
    y = activation(x)
    assert run(y).tolist() == [dtype(far), 0]
    for scale in 1, 1024:
        assert run(df.gradients(y * scale, x)[0]).tolist() == [scale, 0]


def test_a_penalty_whose_squares_overflow(run):
    found = run(df.regularizers.L2(1e-8)(WIDE))
    assert found == pytest.approx(1e-8 * np.square(np.float64(WIDE)).sum(), 1e-3)


def test_state_that_was_stored_in_float16_restores(local_session, tmp_path):
    layer = df.layers.BatchNormalization(dtype="float16")
    OPTIMIZERS["adam"](df).minimize(layer(df.constant(WIDE), training=True))
    df.train.ExponentialMovingAverage(0.9).apply([layer.gamma])
    variables = {x.op.name: x for x in df.global_variables()}
    stored = {
        name: np.full(x.shape, 3, np.float16 if x.dtype.is_floating else np.int64)
        for name, x in variables.items()
        if not name.endswith("remainder")
    }
    checkpoints.write_alone(tmp_path / "old", checkpoints.Contents(stored))
    session = local_session(devices=[NUMPY])

    df.train.Saver().restore(session, tmp_path / "old")

    for name, value in session.run(variables).items():
        assert value.dtype == variables[name].dtype.dtype
        assert (value == (3 if name in stored else 0)).all()
    other = df.Variable(np.zeros(3, np.float32))
    with pytest.raises(df.errors.InvalidArgumentError, match="float16"):
        df.train.Saver({layer.gamma.op.name: other}).restore(session, tmp_path / "old")


def test_the_slope_of_an_angle_whose_squares_overflow(run):
    y = df.constant(np.float16(300))
    assert run(df.gradients(df.atan2(y, np.float16(400)), y)[0]) == np.float16(400 / 500**2)


@pytest.mark.parametrize("name", ["mish", "hard_silu"])
def test_a_layers_activation_far_from_zero(name, run):
    x = df.constant(np.float16(12_000))
    y = df.layers.Activation(name)(x)
    assert run([y, df.gradients(y * 4, x)[0]]) == [12_000, 4]
