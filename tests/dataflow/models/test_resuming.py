"""A `checkpoint_dir` resumes its own `fit` as if unbroken, and no other."""

import contextlib
import itertools
import random

import numpy as np
import pytest

import dataflow as df
from dataflow import layers
from dataflow.models.fitting import fingerprints
from dataflow.models.fitting.batches import Batch
from dataflow.models.fitting.fingerprints import Fingerprint, Sketch
from dataflow.models.fitting.sources import source_of

RNG = np.random.default_rng(0)
X = RNG.normal(size=(24, 3)).astype(np.float32)
Y = (X[:, 0] > 0).astype(np.float32)


class Stop(df.callbacks.Callback):
    def __init__(self, steps):
        self.left = steps

    def on_batch_begin(self, batch, logs=None):
        if not self.left:
            raise InterruptedError
        self.left -= 1


def job(folder, activation="relu", rate=0.1, optimizer=df.train.AdamOptimizer, **arguments):
    stack = [layers.Dense(4, activation), layers.Dropout(arguments.pop("dropout", 0.5))]
    model = df.Sequential([*stack, layers.Dense(1, "sigmoid")])
    model.compile(optimizer(rate), arguments.pop("loss", "mse"), metrics=arguments.pop("more", []))
    given = {"x": X, "y": Y, "batch_size": 12, "validation_data": (X, Y)}
    return model.fit(**given | arguments, checkpoint_dir=folder)


@pytest.mark.parametrize(
    ("change", "named", "may_go_on"),
    [
        ({"x": X + 1}, "training data's inputs", False),
        ({"y": np.r_[1 - Y[:1], Y[1:]]}, "training data's labels", False),
        ({"y": Y[::-1]}, "training data's labels", False),
        ({"sample_weight": Y}, "sample weights", False),
        ({"activation": "tanh"}, "the model's layers", False),
        ({"dropout": 0.25}, "the model's layers", False),
        ({"loss": "mae"}, "the loss", False),
        ({"class_weight": {1: 2}}, "class_weight", False),
        ({"optimizer": df.train.AdamWOptimizer}, "the optimiser", False),
        ({"rate": 0.01}, "optimiser's settings", True),
        ({"batch_size": 6}, "batch size", True),
        ({"more": ["mae"]}, "the metrics", True),
        ({"validation_data": (X, 1 - Y)}, "validation data's labels", True),
    ],
)
def test_another_job_is_refused_and_a_setting_may_change_to_train_further(
    change, named, may_go_on, tmp_path
):
    job(tmp_path)
    files = {x: x.read_bytes() for x in tmp_path.iterdir()}
    with pytest.raises(ValueError, match=named):
        job(tmp_path, **change)
    assert files == {x: x.read_bytes() for x in tmp_path.iterdir()}
    with contextlib.nullcontext() if may_go_on else pytest.raises(ValueError, match=named):
        assert job(tmp_path, epochs=2, **change).epoch == [0, 1]


def test_the_same_job_is_known_in_other_types_orders_and_places(tmp_path):
    history = job(tmp_path).history
    mirrored = {"devices": 2, "strategy": df.distribute.MirroredStrategy()}
    for same in ({"x": np.float64(X), "y": Y.astype(int)}, {"x": X[::-1], "y": Y[::-1]}, mirrored):
        assert job(tmp_path, **same).history == history
    assert job(tmp_path, x=[(X, Y)], y=None, batch_size=None, epochs=2).epoch == [0, 1]


def test_a_rerun_cell_draws_as_the_unbroken_one_in_every_trace_and_in_validation(tmp_path):
    batches = [(np.ones((2, length, 3)), np.ones(2)) for length in (2, 3)]

    def cell(epochs, folder, *callbacks):
        def noisy(x):
            return x + df.random_normal(df.shape(x))

        stack = [layers.GRU(2, dropout=0.5), layers.Dropout(0.5), layers.Dense(1), noisy]
        model = df.Sequential(stack)
        model.compile("sgd", "mae")
        options = {"callbacks": callbacks, "checkpoint_dir": folder, "checkpoint_steps": 1}
        return model.fit(batches, epochs=epochs, validation_data=batches, **options).history

    with df.Graph().as_default():
        df.set_random_seed(0)
        unbroken = cell(3, tmp_path / "unbroken")
    df.set_random_seed(0)
    with pytest.raises(InterruptedError):
        cell(2, tmp_path, Stop(1))
    cell(2, tmp_path)
    assert cell(3, tmp_path) == unbroken


@pytest.mark.parametrize("event", ["on_epoch_end", "on_epoch_begin"])
def test_a_rate_that_a_callback_halves_goes_on_from_where_it_was(event, tmp_path):
    def fit(epochs, folder, *more, first=0.5):
        rate, halving = df.Variable(first, trainable=False), df.callbacks.Callback()
        model = df.Model([df.Input([3]), layers.Dense(1, kernel_initializer="zeros")])
        model.compile(df.train.GradientDescentOptimizer(rate), "mse")
        setattr(halving, event, lambda *_: model.session.run(rate.assign(rate / 2)))
        options = {"checkpoint_dir": folder, "checkpoint_steps": 1, "seed": 0}
        history = model.fit(X, Y, 12, epochs, callbacks=[halving, *more], **options).history
        return history, model.session.run(rate)

    with pytest.raises(InterruptedError):
        fit(3, tmp_path, Stop(3))
    fit(3, tmp_path)
    assert fit(5, tmp_path) == fit(5, tmp_path / "unbroken")
    assert fit(6, tmp_path, first=4.0)[1] == 2


ROWS = np.eye(24, dtype=np.float32)


class Loader:
    def __init__(self, shuffle):
        self.shuffle = shuffle

    def __iter__(self):
        self.shuffle(order := list(range(24)))
        return ((ROWS[order[i : i + 4]], np.zeros(4)) for i in range(0, 24, 4))


class Reshuffled:
    def __init__(self):
        self.on_epoch_end()

    def __len__(self):
        return 6

    def __getitem__(self, number):
        return ROWS[self.order[4 * number : 4 * number + 4]], np.zeros(4)

    def on_epoch_end(self):
        self.order = RNG.permutation(24)


def torch_loader():
    import torch

    rows = torch.utils.data.TensorDataset(torch.from_numpy(ROWS), torch.zeros(24))
    return torch.utils.data.DataLoader(rows, 4, shuffle=True)


def endless():
    return itertools.chain.from_iterable(itertools.repeat(Loader(RNG.shuffle)))


@pytest.mark.parametrize("stop", [4, 10])
@pytest.mark.parametrize(
    ("data", "steps", "repeats"),
    [
        (torch_loader, None, True),
        (lambda: Loader(np.random.shuffle), None, True),
        (lambda: Loader(random.shuffle), 6, True),
        (lambda: Loader(RNG.shuffle), None, False),
        (lambda: df.data.Dataset.from_iterable(Loader(RNG.shuffle)), None, False),
        (Reshuffled, None, False),
        (endless, 6, False),
    ],
)
def test_the_weights_see_each_row_once_an_epoch_though_the_loader_shuffles(
    data, steps, repeats, stop, tmp_path
):
    def fit(stopper):
        model = counting()
        options = {"checkpoint_dir": tmp_path, "checkpoint_steps": 1, "steps_per_epoch": steps}
        model.fit(data(), epochs=2, callbacks=[stopper], **options)
        return model.get_weights()[0]

    with pytest.raises(InterruptedError):
        fit(Stop(stop))
    assert (fit(counter := Stop(99)) == 2).all()
    assert 99 - counter.left == 12 - (stop if repeats else stop // 6 * 6)
    assert (fit(Stop(0)) == 2).all()
    assert len(list(tmp_path.glob("*.safetensors"))) == 2


def test_a_source_that_is_reshuffled_partway_through_a_pass_is_known_again(tmp_path):
    options = {"checkpoint_dir": tmp_path, "steps_per_epoch": 3}
    counting().fit(Reshuffled(), epochs=2, **options)
    assert len(counting().fit(Reshuffled(), epochs=3, **options).history["loss"]) == 3
    with pytest.raises(ValueError, match="training data's inputs"):
        counting().fit([(2 * ROWS, np.zeros(24))] * 6, epochs=4, **options)


def counting():
    """Each weight counts the times that its row has been trained on."""
    model = df.Model([df.Input([24]), layers.Dense(1, None, False, "zeros")])
    model.compile(df.train.GradientDescentOptimizer(1.0), lambda _, y: -df.reduce_sum(y))
    return model


def test_the_epoch_of_a_generator_in_another_order_starts_over(tmp_path):
    options = {"checkpoint_dir": tmp_path, "checkpoint_steps": 1}
    with pytest.raises(InterruptedError):
        counting().fit(iter(Loader(RNG.shuffle)), callbacks=[Stop(4)], **options)
    (model := counting()).fit(iter(Loader(RNG.shuffle)), **options)
    assert (model.get_weights()[0] == 1).all()
    with pytest.raises(ValueError, match="training data's inputs"):
        counting().fit(iter([(2 * ROWS, np.zeros(24))]), **options)


class Shuffling:
    def __init__(self, x, y, change=lambda x: x, kept=None):
        self.x, self.y, self.change, self.kept = x, y, change, kept

    def __iter__(self):
        for rows in np.array_split(RNG.permutation(len(self.x))[: self.kept], len(self.x) // 50):
            yield self.change(self.x[rows]), self.y[rows]


MANY = RNG.normal(size=(3000, 2))
CLASSES = RNG.integers(0, 3, 3000)
VARIATIONS = {
    "shuffled": {},
    "a short batch dropped": {"kept": -20},
    "half sampled": {"kept": 200},
    "flipped": {"change": lambda x: x * RNG.choice([-1, 1], (len(x), 1))},
    "flipped by the batch": {"change": lambda x: x * RNG.choice([-1, 1])},
    "noisy": {"change": lambda x: x + RNG.normal(size=x.shape)},
}


def sketched(data, batches=None):
    source, sketch = source_of(Batch(data), None, None), Sketch()
    for _ in range(1 if batches else 2):
        list(itertools.islice(sketch.recording(source.open((0, 0), 0), None), batches))
    return lambda other: sketch.difference(source_of(Batch(other), None, None), True)


@pytest.mark.parametrize("rows", [400, 3000])
@pytest.mark.parametrize("variation", VARIATIONS)
def test_a_loader_is_told_from_another_whatever_it_does_at_random(variation, rows, monkeypatch):
    monkeypatch.setattr(fingerprints, "_LOOK_ROWS", 1600)
    x, y, how = MANY[:rows], CLASSES[:rows], VARIATIONS[variation]
    for batches in (2, None):
        differs = sketched(Shuffling(x, y, **how), batches)
        assert differs(Shuffling(x, y, **how)) is None
    if variation != "noisy":
        assert differs(Shuffling(x + 1, y, **how)) == "inputs"
    elif rows < 1600:
        assert differs(Shuffling(x + 2, y, **how)) == "inputs or labels"
        assert sketched(Shuffling(x, x[:, 0] > 0, **how))(Shuffling(x, x[:, 0] < 0, **how))
    if variation in ("shuffled", "a short batch dropped"):
        assert "labels" in differs(Shuffling(x, y[::-1], **how))
        fold = np.r_[x[: rows * 3 // 4], x[rows * 3 // 4 :] + 1]
        assert differs(Shuffling(fold, y, **how)) == "inputs"


def test_a_rare_transformation_that_training_saw_is_not_other_data():
    x, y, signs = MANY[:200], CLASSES[:200], iter([-1])
    differs = sketched(Shuffling(x, y, lambda x: x * next(signs, 1)))
    assert differs(Shuffling(x, y)) is None
    assert differs(Shuffling(x + 1, y)) == "inputs"


def test_large_arrays_are_read_only_in_part():
    def sums(row):
        # It would take 400 GB, were it not one row repeated.
        x = np.broadcast_to(row, (10**4, len(row)))
        return Fingerprint.of(source_of(Batch(x), None, None)).sums

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fingerprints, "_ARRAY_VALUES", 10**5)
        assert sums(np.ones(10**7, np.float32)) != sums(np.zeros(10**7, np.float32))
