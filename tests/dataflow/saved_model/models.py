"""Models to save, and a Session of the NumPy evaluator to save them from."""

import numpy as np

import dataflow as df
from dataflow.support.file_arrays import copy
from tests.dataflow.oracle import Oracle


class Evaluator(Oracle):
    def _define_variables(self, names):
        for name in names:
            self.read(name)

    def _copy_from_variables(self, arrays):
        for name, array in arrays.items():
            copy(np.asarray(self.read(name)), array)


def reloaded(path, sess, inputs, outputs, frozen=False, **options):
    """The model in a graph of its own, and a function that runs it on feeds by name."""
    df.saved_model.save(sess, path, inputs, outputs, frozen=frozen)
    with df.Graph().as_default() as graph:
        model = df.saved_model.load(path, **options)
    evaluator = Evaluator(graph)

    def call(**feeds):
        return evaluator.run(model.outputs, {model.inputs[k]: v for k, v in feeds.items()})

    return model, call


def varied():
    """The model in version_1/, whose inputs and outputs are in `VARIED_FEEDS` and a JSON file."""
    df.set_random_seed(1)
    x = df.placeholder(df.float32, [None, 4, 4, 1], name="x")
    word = df.placeholder(df.string, [], name="word")
    training = df.placeholder_with_default(False, [], name="training")
    filters = df.Variable(np.linspace(-1, 1, 8, dtype=np.float32).reshape(2, 2, 1, 2), name="f")
    weights = df.Variable(np.cos(np.arange(24, dtype=np.float32)).reshape(8, 3), name="w")
    maps = df.nn.relu(df.nn.conv2d(x, filters, [1, 1, 1, 1], "SAME"), name="maps")
    flat = df.reshape(df.nn.max_pool(maps, 2, 2, "VALID"), [df.shape(x)[0], -1])
    flat.set_shape([None, 8])
    logits = df.cond(training, lambda: df.nn.dropout(flat, rate=0.5), lambda: flat) @ weights
    outputs = {
        "chances": df.nn.softmax(logits),
        "best": df.argmax(logits, 1),
        "running": df.scan(lambda total, row: df.tanh(total + row), logits),
        "noise": df.random_uniform([2]),
        "small": df.image.resize(x, [1, 2], "area"),
        "spectrum": df.abs(df.signal.rfft(logits)),
        "known": df.equal(word, ["cat", "dog"]),
    }
    return {"x": x, "word": word, "training": training}, outputs


VARIED_FEEDS = {"x": np.sin(np.arange(32)).reshape(2, 4, 4, 1), "word": "dog"}
