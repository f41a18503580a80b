"""The programs that wrote the kept files, and that open them again.

A version's files are never written again. For a new version, add a folder beside the old:

    python -m tests.formats.programs tests/formats/version_2
"""

import json
import shutil
import sys
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from unittest import mock

import numpy as np

import dataflow as df
from dataflow import dtypes
from workers.session import LocalSession

VERSION_1 = Path(__file__).parent / "version_1"
NUMPY = df.LogicalDevice("CPU", driver="numpy")
X = np.sin(np.arange(24, dtype=np.float32)).reshape(12, 2)
Y = (X[:, :1] > 0).astype(np.float32)
METADATA = {"époque": 3, "loss": 0.25, "tags": ["a", None, True]}
_TYPES = [x for x in dtypes.ALL if x is not dtypes.bfloat16]  # which came after version 1
TYPED = {x.name: np.arange(6).reshape(3, 2).astype(x.dtype) for x in _TYPES}
TYPED |= {"scalar": np.float32(-1.5), "empty": np.zeros((0, 3), np.float32)}


class Training:
    """It has no seed, so only its checkpoint can say what it draws next."""

    def __init__(self):
        for name, value in TYPED.items():
            df.Variable(np.zeros_like(value), False, name=f"typed/{name}")
        rows = df.data.Dataset.from_tensor_slices(X).shuffle(12).batch(4).repeat()
        self.batch = df.data.make_one_shot_iterator(rows).get_next()
        self.noise = df.random_uniform([4, 2])
        w = df.Variable([1.0, -1.0], name="w")
        self.loss = df.reduce_sum(df.square(df.nn.dropout(self.batch + self.noise, 0.8) * w))
        self.count = df.train.get_or_create_global_step()
        self.step = df.train.AdamOptimizer(0.1).minimize(self.loss, self.count)

    def steps(self, session, count):
        fetches = {"batch": self.batch, "noise": self.noise, "loss": self.loss}
        return [session.run([fetches, self.step])[0] for _ in range(count)]


def write_checkpoints(folder):
    training, saver = Training(), df.train.Saver()
    with LocalSession(devices=[NUMPY]) as session:
        for variable, value in zip(df.global_variables(), TYPED.values(), strict=False):
            variable.load(value, session)
        for _ in range(2):
            training.steps(session, 2)
            saver.save(session, folder / "model", training.count, metadata=METADATA)
        values = session.run({x.op.name: x for x in df.global_variables()})
        return {"variables": values, "next": training.steps(session, 3)}


@contextmanager
def models_on_numpy():
    """A Model's Session has threads for workers."""
    with ExitStack() as sessions:

        def open_session(devices=None, **arguments):
            return sessions.enter_context(LocalSession(devices=[NUMPY], **arguments))

        with mock.patch("workers.session.Session", open_session):
            yield


def classifier():
    df.set_random_seed(1)
    hidden = [df.layers.Dense(3, "tanh"), df.layers.BatchNormalization(), df.layers.Dropout(0.3)]
    model = df.Sequential([df.Input([2]), *hidden, df.layers.Dense(1, "sigmoid")])
    metrics = ["accuracy", df.metrics.AUC(3)]
    model.compile(df.train.AdamOptimizer(0.05), "binary_crossentropy", metrics=metrics)
    return model


class Counter(df.callbacks.Callback):
    def __init__(self, most=None):
        self.steps, self.most = 0, most

    def on_batch_end(self, batch, logs=None):
        self.steps += 1
        if self.steps == self.most:
            raise InterruptedError

    def on_epoch_end(self, epoch, logs=None):
        logs["age"] = float(epoch)


def fit(model, folder, counter):
    """Three epochs of three steps, of which the callbacks take the first for the best."""
    callbacks = [
        counter,
        df.callbacks.EarlyStopping("age", patience=9, mode="min", restore_best_weights=True),
        df.callbacks.ModelCheckpoint(folder / "best.safetensors", "age", 0, True, mode="min"),
    ]
    options = {"callbacks": callbacks, "checkpoint_dir": folder, "checkpoint_steps": 4}
    return model.fit(X, Y, 4, 3, **options).history


def write_fit(folder):
    with df.Graph().as_default(), suppress(InterruptedError):
        fit(classifier(), folder, Counter(5))
    (folder / "best.safetensors").unlink()
    (folder / "fit-3.safetensors").unlink()
    with df.Graph().as_default():
        model = classifier()
        history = fit(model, folder / "unbroken", Counter())
        shutil.rmtree(folder / "unbroken")
        model.save_weights(folder.parent / "weights.safetensors")
        return {"history": history, "weights": model.get_weights(), "scores": model.predict(X)}


def towers():
    """The fetches and feeds of a step with a pin, a hint that gives way, and a summary."""
    x = df.placeholder(df.float32, [None, 2], name="x")
    with df.device("CPU:1"):
        w = df.Variable([[1.0], [2.0]], name="w")
        product = df.matmul(x, w, name="product")
    with df.device("GPU:0", soft=True):
        square = df.square(product, name="square")
    with df.device("CPU:0"):
        loss = df.reduce_sum(square, name="total")
    with df.colocate_with(w):
        step = w.assign_sub(0.01 * df.gradients(loss, w)[0], name="step")
    return [step, df.summary.scalar("loss", loss)], {x: X}


def branching():
    """A run of several segments, since its arms give different shapes."""
    x = df.placeholder(df.float32, [None, 2], name="x")
    w = df.Variable(1.0, name="w")
    return df.cond(df.reduce_sum(x * w) > 0, lambda: x + w, lambda: x[1:] - w), {x: X}


def write_log(folder):
    devices = [df.LogicalDevice("CPU", driver="pocl"), NUMPY]
    fetches, feeds = towers()
    with LocalSession(devices=devices, logdir=folder) as session:
        for _ in range(3):
            session.run(fetches, feeds)
    for events in folder.glob("events.*"):
        events.unlink()


def plan_json():
    with LocalSession(devices=[NUMPY] * 2, strategy=df.distribute.AutoStrategy()) as session:
        return session.plan(*branching()).to_json()


def write_all(folder):
    # The files name neither this machine nor a folder of it.
    for build in (towers, branching):
        build.__code__ = _renamed(build.__code__)
    expected = {}
    with mock.patch("socket.gethostname", lambda: "host"), models_on_numpy():
        for name, write in (("checkpoints", write_checkpoints), ("fit", write_fit)):
            with df.Graph().as_default():
                expected[name] = write(folder / name)
        with df.Graph().as_default():
            write_log(folder / "run")
        with df.Graph().as_default():
            (folder / "plan.json").write_text(plan_json() + "\n")
    (folder / "expected.json").write_text(json.dumps(expected, default=lambda x: x.tolist()) + "\n")


def _renamed(code):
    inner = [_renamed(x) if isinstance(x, type(code)) else x for x in code.co_consts]
    return code.replace(co_filename="train.py", co_consts=tuple(inner))


if __name__ == "__main__":
    write_all(Path(sys.argv[1]))
