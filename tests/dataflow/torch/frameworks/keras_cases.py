"""Keras's own `fit`, with `train_step` decorated, against plain Keras. `test_keras.py` runs it."""

import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose

import dataflow as df

# Keras would import it if it could, which takes seconds.
sys.modules["tensorflow"] = None

import keras  # noqa: E402
from keras import layers, optimizers  # noqa: E402

NUMPY = {"devices": [df.LogicalDevice("CPU", driver="numpy")]}
MIRRORED = {"devices": 2, "strategy": df.distribute.MirroredStrategy()}
X = np.random.default_rng(0).normal(size=(40, 6, 6, 3)).astype("float32")
Y = np.random.default_rng(1).integers(3, size=40)


def classifier(body, optimizer, options=None):
    keras.utils.set_random_seed(0)
    head = [layers.Flatten(), layers.Dense(3, "softmax")]
    model = keras.Sequential([keras.Input(X.shape[1:]), *body(), *head])
    metrics = ["accuracy", keras.metrics.SparseCategoricalCrossentropy()]
    model.compile(optimizer(), "sparse_categorical_crossentropy", metrics=metrics)
    if options:
        model.train_step = df.torch.function(model.train_step, **options)
    return model


def fit(model, **settings):
    return model.fit(X, Y, 16, 2, verbose=0, validation_data=(X, Y), **settings).history


def convolutional():
    return [layers.Conv2D(4, 3, use_bias=False), layers.BatchNormalization(), layers.MaxPooling2D()]


def regularised():
    penalties = {"kernel_regularizer": "l2", "activity_regularizer": "l1"}
    return [layers.Dense(3, kernel_constraint="max_norm", **penalties), layers.LayerNormalization()]


def recurrent():
    return [layers.Reshape((3, 36)), layers.Bidirectional(layers.LSTM(2))]


def warming():
    schedule = optimizers.schedules.CosineDecay(0.0, 9, warmup_target=0.1, warmup_steps=2)
    return optimizers.SGD(schedule, momentum=0.9)


def halving():
    return {"callbacks": [keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2)]}


def weighted():
    return {"class_weight": {0: 1.0, 1: 2.0, 2: 3.0}}


CASES = {
    "a schedule": (convolutional, warming, dict, NUMPY, 2),
    "two devices": (list, lambda: optimizers.AdamW(global_clipnorm=1.0), halving, MIRRORED, 1),
    "added losses": (regularised, optimizers.RMSprop, weighted, NUMPY, 1),
    "a recurrent layer": (recurrent, optimizers.Adagrad, dict, NUMPY, 2),
    "accumulation": (list, lambda: optimizers.Adam(gradient_accumulation_steps=2), dict, NUMPY, 2),
}


@pytest.mark.parametrize("case", CASES)
def test_fit_gives_what_plain_keras_does(case):
    body, optimizer, settings, options, most = CASES[case]
    theirs = classifier(body, optimizer)
    expected = fit(theirs, **settings())
    ours = classifier(body, optimizer, options)
    history = fit(ours, **settings())
    assert history.keys() == expected.keys()
    for name, values in expected.items():
        assert_allclose(history[name], values, rtol=1e-4, err_msg=name)
    pairs = zip(*([*x.variables, *x.optimizer.variables] for x in (ours, theirs)), strict=True)
    for found, wanted in pairs:
        assert_allclose(found.numpy(), wanted.numpy(), atol=1e-5, rtol=1e-4, err_msg=found.path)
    assert ours.train_step._steps.count <= most


def test_a_saved_model_loads_and_trains_on(tmp_path):
    model = classifier(list, optimizers.Adam, NUMPY)
    fit(model, callbacks=[keras.callbacks.ModelCheckpoint(tmp_path / "last.keras")])
    model.save(tmp_path / "model.keras")
    loaded = [keras.saving.load_model(tmp_path / f"{name}.keras") for name in ("model", "last")]
    expected = fit(model, shuffle=False)["loss"]
    for each in loaded:
        assert_allclose(fit(each, shuffle=False)["loss"], expected, rtol=1e-4)


def test_evaluate_and_predict_can_be_decorated_too():
    model = classifier(convolutional, optimizers.SGD)
    expected = model.evaluate(X, Y, verbose=0), model.predict(X, verbose=0)
    model = classifier(convolutional, optimizers.SGD)
    model.test_step = df.torch.function(model.test_step, **NUMPY)
    model.predict_step = df.torch.function(model.predict_step, **NUMPY)
    assert_allclose(model.evaluate(X, Y, verbose=0), expected[0], rtol=1e-4)
    assert_allclose(model.predict(X, verbose=0), expected[1], atol=1e-5)


@pytest.mark.parametrize(
    "make",
    [
        lambda: layers.Dropout(0.5),
        lambda: layers.Dropout(0.5, seed=1),
        lambda: layers.GaussianNoise(1.0),
        lambda: layers.RandomFlip(),
        lambda: layers.RandomRotation(0.2),
    ],
)
def test_a_random_layer_draws_afresh_at_each_step_and_follows_the_seed(make):
    def losses():
        model = classifier(lambda: [make()], lambda: optimizers.SGD(0.0), NUMPY)
        found = model.fit(X, Y, len(X), 4, verbose=0, shuffle=False).history["loss"]
        assert model.train_step._steps.count == 1
        return found

    first = losses()
    assert len(set(first)) == 4 and first == losses()


def test_layers_with_one_seed_draw_alike():
    image, mask = (layers.RandomFlip(seed=7) for _ in range(2))
    flip = df.torch.function(lambda x: (image(x), mask(x)), **NUMPY)
    (a, b), (c, _) = (flip(keras.ops.convert_to_tensor(X)) for _ in range(2))
    assert a.equal(b) and not a.equal(c)
    assert_allclose(a.sum((1, 2)), X.sum((1, 2)), atol=1e-4)


def test_an_optimiser_that_needs_values_in_python_is_refused_at_the_users_line():
    model = classifier(list, optimizers.Nadam, NUMPY)
    with pytest.raises(df.errors.UnimplementedError, match=r"keras_cases\.py:\d+"):
        fit(model)
