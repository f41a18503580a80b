import signal

import numpy as np
import pytest

import dataflow as df
from dataflow import layers
from tests.dataflow.oracle import Oracle

RNG = np.random.default_rng(0)
X = RNG.normal(size=(26, 4))
Y = (X[:, :2] > 0).sum(1)


def classifier(**arguments):
    df.set_random_seed(1)
    stack = [layers.Dense(8, "relu"), layers.BatchNormalization(), layers.Dropout(0.3)]
    model = df.Sequential([*stack, layers.Dense(3, "softmax")], **arguments)
    rate = df.train.exponential_decay(0.05, df.train.get_or_create_global_step(), 5, 0.8)
    model.compile(df.train.AdamOptimizer(rate), "sparse_categorical_crossentropy", None, ["acc"])
    return model


def line(**compiled):
    model = df.Model([df.Input([1]), layers.Dense(1, use_bias=False, kernel_initializer="zeros")])
    model.compile(**{"optimizer": df.train.GradientDescentOptimizer(0.1), "loss": "mse"} | compiled)
    return model


class After(df.callbacks.Callback):
    def __init__(self, steps, action):
        self.left, self.action = steps, action

    def on_batch_end(self, batch, logs=None):
        self.left -= 1
        if not self.left:
            self.action()


def test_it_learns_alike_on_one_device_and_three(capsys):
    results = []
    for where in ({}, {"devices": 3, "strategy": df.distribute.MirroredStrategy()}):
        with df.Graph().as_default():
            model = classifier()
            history = model.fit(X, Y, 8, 4, validation_split=0.3, **where).history
            results.append([*history.values(), model.predict(X, 25), *model.get_weights()])
    assert list(history) == ["loss", "acc", "val_loss", "val_acc"]
    assert history["loss"][-1] < history["loss"][0]
    for one, three in zip(*results, strict=True):
        np.testing.assert_allclose(one, three, atol=2e-3)
    assert not capsys.readouterr().out


def test_results_count_each_row_once_whatever_the_batches():
    model = classifier()
    scores = model.predict(X, 7)
    expected = [-np.log(scores[range(26), Y]).mean(), (scores.argmax(1) == Y).mean()]
    batches = [(X[:25], Y[:25]), (X[:0], Y[:0]), (X[25:], Y[25:])]
    dataset = df.data.Dataset.from_tensor_slices((X, Y)).batch(10)
    for data in ((X, Y, 25), (X.tolist(), Y.tolist()), (batches,), (iter(batches),), (dataset,)):
        assert model.evaluate(*data) == pytest.approx(expected, rel=1e-5)
    assert model.predict(X[:0]).shape == (0, 3)
    np.testing.assert_allclose(model.predict(batches), scores, atol=1e-6)


def test_each_epoch_and_each_fit_shuffles_afresh_by_the_seed():
    def orders(seed):
        # Each step forgets all before it, so an epoch's loss tells its order.
        model = line(optimizer=df.train.GradientDescentOptimizer(0.5))
        fits = [model.fit(np.ones(9), np.arange(9.0) ** 2, 1, 2, seed=seed) for _ in range(2)]
        return [loss for fit in fits for loss in fit.history["loss"]]

    assert orders(1) == orders(1) != orders(2)
    assert len(set(orders(1))) == 4


def shuffled():
    return df.data.Dataset.from_tensor_slices((X, Y)).shuffle(26).batch(8)


DATA = {
    "arrays": lambda: {"x": X, "y": Y, "batch_size": 8},
    "a list": lambda: {"x": [(X[i : i + 8], Y[i : i + 8]) for i in range(0, 26, 8)]},
    "a dataset, in epochs of 3": lambda: {"x": shuffled(), "steps_per_epoch": 3},
}


@pytest.mark.parametrize(
    ("data", "steps", "error"),
    [
        ("arrays", 6, KeyboardInterrupt),
        ("arrays", 8, KeyboardInterrupt),
        ("a list", 7, ZeroDivisionError),
        ("a dataset, in epochs of 3", 5, KeyboardInterrupt),
    ],
)
def test_it_resumes_exactly(data, steps, error, tmp_path):
    def fit(*more, **arguments):
        with df.Graph().as_default():
            model = classifier()
            best = df.callbacks.EarlyStopping(mode="max", patience=9, restore_best_weights=True)
            history = model.fit(
                **DATA[data](),
                epochs=3,
                validation_data=(X, Y),
                callbacks=[best, *more],
                **arguments,
            )
            return history.history, [x.tolist() for x in model.get_weights()]

    def stop():
        signal.raise_signal(signal.SIGINT) if error is KeyboardInterrupt else 1 / 0

    with pytest.raises(error):
        fit(After(steps, stop), checkpoint_dir=tmp_path, checkpoint_steps=3)
    kept = steps if error is KeyboardInterrupt else 6
    assert df.train.latest_checkpoint(tmp_path).endswith(f"fit-{kept}")
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    straight = fit()
    assert fit(checkpoint_dir=tmp_path) == straight
    assert fit(After(1, pytest.fail), checkpoint_dir=tmp_path) == straight


def test_ctrl_c_saves_even_if_it_has_ended_the_loader(tmp_path):
    def loader():
        yield X, Y
        signal.raise_signal(signal.SIGINT)
        raise RuntimeError("The loader's worker exited unexpectedly.")

    with pytest.raises(KeyboardInterrupt, match=r"Saved .*fit-1\."):
        classifier().fit(loader(), checkpoint_dir=tmp_path)


def test_a_checkpoint_of_other_batches_or_of_another_model_is_refused(tmp_path):
    def rows(size):
        return df.data.Dataset.from_tensor_slices((Y, Y)).batch(size)

    with pytest.raises(KeyboardInterrupt):
        stop = After(1, lambda: signal.raise_signal(signal.SIGINT))
        line().fit(rows(8), callbacks=[stop], checkpoint_dir=tmp_path)
    with pytest.raises(ValueError, match="another batch size"):
        line().fit(rows(4), checkpoint_dir=tmp_path)
    with pytest.raises(ValueError, match="other metrics"):
        line(metrics=["mae"]).fit(rows(8), checkpoint_dir=tmp_path)
    with pytest.raises(df.errors.NotFoundError, match="another `checkpoint_dir`"):
        line(optimizer="adam").fit(rows(8), checkpoint_dir=tmp_path)


def test_a_bad_argument_opens_no_session(opened):
    for arguments in {"epochs": -1}, {"callbacks": [print]}, {"batch_size": 0}:
        with pytest.raises(df.errors.InvalidArgumentError):
            line().fit(Y, Y, **arguments)
    assert opened == []


def test_it_resumes_exactly_when_lengths_vary(tmp_path):
    batches = [(np.ones((2, length, 3)), np.ones(2)) for length in (2, 3, 4)]

    def fit(epochs, folder):
        with df.Graph().as_default():
            df.set_random_seed(0)
            model = df.Sequential([layers.Dropout(0.5), layers.GlobalAvgPool1D(), layers.Dense(1)])
            model.compile("sgd", "mae")
            return model.fit(batches, epochs=epochs, checkpoint_dir=folder).history

    fit(1, tmp_path)
    assert fit(2, tmp_path) == fit(2, None)


def test_early_stopping_and_the_best_checkpoint_keep_the_best_epoch(tmp_path):
    model, one = line(metrics=["mae"]), np.ones(1)
    stopping = df.callbacks.EarlyStopping("val_mae", patience=2, restore_best_weights=True)
    saving = df.callbacks.ModelCheckpoint(tmp_path / "{epoch}.weights", save_best_only=True)
    history = model.fit(one, one, 1, 20, 0, [stopping, saving], validation_data=(one, 0.5 * one))
    # The weight goes 0.2, 0.36, 0.488, 0.59...
    assert (history.epoch[-1], stopping.best_epoch) == (4, 2)
    assert sorted(x.name for x in tmp_path.iterdir()) == ["1.weights", "2.weights", "3.weights"]
    other = line()
    other.load_weights(tmp_path / "3.weights")
    assert other.predict(one) == model.predict(one) == pytest.approx(0.488)


def test_weights_survive_a_change_of_devices_a_refused_one_and_closing():
    model, one = line(), np.ones(1)
    model.set_weights([[[2.0]]])
    model.fit(one, one, devices=2)
    with pytest.raises(ValueError, match="3 weights"):
        model.predict(one, devices=2, strategy=df.distribute.MirroredStrategy(shares=[1, 1, 1]))
    assert model.predict(one) == pytest.approx(1.8)
    model.close()
    assert model.get_weights()[0] == model.predict(one) == pytest.approx(1.8)


def test_a_wired_model_with_two_inputs_and_outputs():
    a, b = df.Input([2], name="a"), df.Input([None], dtype=df.int32, name="b")
    shared, scale = layers.Dense(2), df.Variable(2.0)
    hidden = shared(a) * scale + shared(df.reduce_mean(layers.Embedding(5, 2)(b), 1))
    model = df.Model([a, b], {"kept": hidden, "dropped": layers.Dropout(0.5)(hidden)})
    model.compile("sgd", "mse", {"dropped": 3}, {"kept": "mae"})
    x, y = [X[:, :2], RNG.integers(0, 5, (26, 3))], X[:, 2:]
    results = model.evaluate(x, y, return_dict=True)
    errors = model.predict({"b": x[1], "a": x[0]})["dropped"] - y
    square, size = (errors**2).mean(), abs(errors).mean()
    expected = {"loss": 4 * square, "kept_loss": square, "dropped_loss": square, "kept_mae": size}
    assert results == pytest.approx(expected, rel=1e-5)
    history = model.fit(x, y).history
    assert history["kept_loss"] == pytest.approx([square]) != history["dropped_loss"]
    assert len(model.weights) == 4
    assert model.session.run(scale) != 2


def test_a_subclass_with_losses_of_its_own_and_weighted_rows():
    class Penalised(df.Model):
        def __init__(self):
            super().__init__()
            self.dense = layers.Dense(
                1, None, False, "ones", kernel_regularizer=df.regularizers.L2(3)
            )

        def call(self, x, training=False):
            self.add_loss(100.0 if training else 10.0)
            return self.dense(x)

    def gap(y_true, y_pred):
        return abs(y_pred[:, 0] - y_true)

    model, x, y = Penalised(), np.ones((2, 1)), np.array([0.0, 3.0])
    model.compile("sgd", gap, metrics=[gap], weighted_metrics=[gap])
    assert model.evaluate(x, y, sample_weight=[3, 1]) == pytest.approx([15.5, 1.5, 1.25])
    assert model.fit(x, y, class_weight={3: 2}).history["loss"] == pytest.approx([105.5])


def test_progress_summary_and_logs(capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("FORCE_COLOR", "1")
    model = df.Sequential([layers.Dense(3, name="[/bold]", input_shape=[4]), df.nn.softmax])
    model.compile("adam", "sparse_categorical_crossentropy", metrics="accuracy")
    model.summary()
    model.fit(X, Y, epochs=2, logdir=tmp_path)
    model.close()
    printed = capsys.readouterr().out
    for text in ("[/bold] (Dense)", "[?,3]", "15 parameters", "Epoch 2/2", "accuracy 0."):
        assert text in printed
    events = b"".join(x.read_bytes() for x in tmp_path.rglob("*tfevents*"))
    assert events.count(b"epoch_accuracy") == 2


class Forgetful(df.Model):
    def call(self, x):
        return layers.Dense(1)(x)


def on_logits():
    model = df.Sequential([layers.Dense(3)])
    model.compile(loss="sparse_categorical_crossentropy")
    model.fit(X, Y)


def making_layers_in_call():
    model = Forgetful()
    model.compile(loss="mse")
    model.predict(X)
    model.evaluate(X, Y)


@pytest.mark.parametrize(
    ("mistake", "complaint"),
    [
        (on_logits, "from_logits=True"),
        (making_layers_in_call, "anew each time"),
        (lambda: Forgetful().fit(X, Y), "Call compile"),
        (lambda: Forgetful().load_weights("x"), "no weights yet"),
        (lambda: line(loss="msa"), "No loss is named"),
        (lambda: line(metrics=["acuracy"]), "No metric is named"),
        (lambda: line().fit(X[:, 0], Y[:5]), "a row for each example"),
        (lambda: line().fit(X, Y), r"takes float32\[\?,1\]"),
        (lambda: line().fit(X[:, 0], X), "shapes must match"),
        (lambda: line().fit(X[:, 0]), "need labels"),
        (lambda: line().fit(iter([(Y, Y)]), epochs=2), "used up"),
        (lambda: line().fit(shuffled().repeat()), "for ever"),
        (lambda: line().fit(shuffled().unbatch()), "whole batches"),
        (lambda: line().get_layer(index=1), "none is at 1"),
        (lambda: line().fit(Y, Y, callbacks=[df.callbacks.EarlyStopping()]), "validation data"),
        (lambda: classifier().fit(X, np.eye(3)[Y]), "For one-hot labels"),
    ],
)
def test_a_mistake_is_named(mistake, complaint):
    with pytest.raises(df.errors.InvalidArgumentError, match=complaint):
        mistake()


def test_a_new_head_trains_on_a_frozen_part_of_another_model():
    base = df.Sequential([df.Input([4]), layers.Dense(3, name="features"), layers.Dense(9)])
    base.trainable = False
    model = df.Model(base.input, layers.Dense(1)(base.get_layer("features").output))
    model.compile("adam", "mse")
    before = model.get_weights()
    model.fit([[X, Y]])
    moved = [(a != b).any() for a, b in zip(before, model.get_weights(), strict=True)]
    assert moved == [False, False, True, True]


@pytest.mark.parametrize("name", [None, "features"])
def test_an_exported_model_predicts_the_same(name, tmp_path):
    model = classifier()
    if name:
        model = df.Sequential([df.Input([4], name=name), model])
        model.compile(loss="sparse_categorical_crossentropy")
    model.fit(X, Y)
    model.export(tmp_path, frozen=True)
    with df.Graph().as_default():
        loaded = df.saved_model.load(tmp_path)
        found = Oracle().run(loaded.outputs["output"], {loaded.inputs[name or "input"]: X})
    np.testing.assert_allclose(found, model.predict(X), atol=1e-6)
