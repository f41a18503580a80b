"""The errors for a name, a member or a layer's argument that does not exist. A ported script most
often asks for one of TensorFlow's, so each says that, and what to use instead where that is known.
"""

from __future__ import annotations

import difflib
import pkgutil
import sys
from collections.abc import Iterator
from functools import cache
from types import ModuleType
from typing import TYPE_CHECKING, NoReturn

_EAGER = "Nothing runs eagerly: build a graph and run it in a Session, or wrap it in df.function."
_INPUT = "Read input with df.data.Dataset."
_SPARSE = "There are no sparse or ragged tensors: pad and mask, or use indices and segment ops."
_GRAPH_FILES = "TensorFlow's graph files are not read or written: use df.saved_model, or ONNX."
_PROFILES = "Session.plan tells where ops run, and Session(logdir=...) records their times."

# The first entry that has a piece of the name, in lower case and without underscores, advises.
_ADVICE = {
    ("gradienttape",): "Use df.gradients.",
    ("eager",): _EAGER,
    ("runoptions", "runmetadata", "profiler", "timeline"): _PROFILES,
    ("registergradient", "overridemap"): "Use df.custom_gradient.",
    ("loadoplibrary", "rawops"): "df.custom_kernel takes a kernel of your own.",
    ("checkpointreader",): "Use df.train.list_variables and df.train.load_variable.",
    ("tablesinitializer", "uninitialized", "variableinitialized"): (
        "Nothing needs initialising: a variable takes its initial value when first used."
    ),
    ("distributions",): "Draw with df.random, and write out the density.",
    ("sparse", "ragged"): _SPARSE,
    ("queue", "reader", "inputproducer", "coordinator", "shufflebatch", "parse"): _INPUT,
    ("tfrecord",): _INPUT,
    ("graphdef", "metagraph"): _GRAPH_FILES,
    ("clusterspec", "replicadevicesetter", "monitored", "supervisor", "syncreplicas"): (
        "Give df.Session a `strategy` from df.distribute, and an `address` for a cluster."
    ),
    ("keras", "estimator", "contrib", "models"): (
        "Drop the prefix: there are df.layers, df.Model, df.Sequential, df.losses and df.metrics."
    ),
    ("optimizers",): "Use df.train.AdamOptimizer and its like, or give compile a name: 'adam'.",
    ("activations",): "Use df.nn, or give a layer the activation's name.",
    ("tocategorical", "utils"): "For one-hot labels use df.one_hot, or a sparse loss.",
    ("flags", "app"): "Use argparse, or the absl package that TensorFlow takes this from.",
    ("gfile",): "Use pathlib.",
    ("vectorizedmap",): "Use df.map_fn.",
    ("identityn",): "Use df.tuple.",
    ("accumulaten",): "Use df.add_n.",
    ("backprop",): "Use df.gradients, or df.nn.conv2d_transpose.",
    ("spacetobatch", "batchtospace"): "Convolution and df.nn.pool take dilations directly.",
    ("stateless",): "A seeded op of df.random gives the same numbers on any devices.",
    ("mul", "sub", "neg", "pack"): "Use df.multiply, df.subtract, df.negative or df.stack.",
    ("scalarsummary", "histogramsummary", "summarywriter", "allsummaries"): "See df.summary.",
    ("inputlayer",): "Begin the model with a df.Input.",
    ("reducelr", "learningratescheduler"): (
        "Give the optimiser a schedule from df.train, or a variable that a callback sets."
    ),
    ("tensorboard",): "Give fit a `logdir`, which TensorBoard and the dashboard both read.",
    ("checkpoint",): "Use df.train.Saver and df.train.latest_checkpoint.",
    ("setseed",): "Use df.set_random_seed.",
    ("config",): "See df.list_devices and df.LogicalDevice.",
    ("version",): "Use df.__version__.",
    ("pyfunction",): "Use df.py_func, whose function is given arrays.",
    ("aggregationmethod",): "Leave it out.",
    ("unconnectedgradients",): "Pass 'none' or 'zero'.",
    ("operror",): "Catch df.errors.DataflowError.",
}
# A shorter piece must be the whole name.
_SHORTEST_PIECE = 5
_INSTEAD_OF_MEMBER = {
    "T": "Use df.transpose.",
    "apply": "Call the layer itself.",
    "get_config": "Keep the code that builds it, or use df.saved_model.",
    "input_shape": "Use `input.shape`.",
    "metrics_names": "Give evaluate return_dict=True.",
    "numpy": "It has no value until it is run: use Session.run, Model.predict or df.function.",
    "output_shape": "Use `output.shape`.",
    "save": "Use `save_weights`, or `export` for a model that loads without its code.",
    "train_on_batch": "Use `fit`, or write the step as a df.function.",
}
_INSTEAD_OF_ARGUMENT = {
    "activity_regularizer": "Call `add_loss` in a layer's `call`.",
    "alpha": "Keras 3 calls it `negative_slope`.",
    "batch_input_shape": "Begin the model with df.Input(shape, batch_size).",
    "input_length": "Leave it out, or begin the model with a df.Input.",
    "weights": "Give df.initializers.constant(values) as its initialiser.",
}


class Explaining:
    """The base of a class whose counterpart in TensorFlow or Keras has more members."""

    # Type checkers would take any name to exist.
    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> NoReturn:
            if name.startswith("_") or hasattr(type(self), name):
                # It raises the plain error, or again that of a property.
                return object.__getattribute__(self, name)
            raise AttributeError(
                f"{type(self).__name__} has no {name!r}. If TensorFlow or Keras has it, it is not "
                f"implemented here. {_INSTEAD_OF_MEMBER.get(name, '')}".strip()
            )


def argument(layer: str, name: str) -> str:
    """The message for an argument that a layer does not take."""
    problem = f"{layer} has no argument `{name}`. If Keras has it, it is not implemented here."
    return f"{problem} {_INSTEAD_OF_ARGUMENT.get(name, '')}".strip()


def refuse(module: str, name: str) -> NoReturn:
    """Raise the error for a name that this public module does not offer."""
    # `from dataflow import ops` asks first, and imports the submodule on an AttributeError.
    if name.startswith("_") or is_submodule(sys.modules[module], name):
        raise AttributeError(f"module {module!r} has no public attribute {name!r}")
    shown = "df" + "".join(module.partition(".")[1:])
    raise AttributeError(
        f"{shown} has no {name!r}. If TensorFlow has it, it is not implemented here. "
        f"{_advice(sys.modules[module], name)}",
        name=name,
    )


def is_submodule(package: ModuleType, name: str) -> bool:
    return name in _submodules(package)


@cache
def _submodules(package: ModuleType) -> set[str]:
    return {found.name for found in pkgutil.iter_modules(vars(package).get("__path__", []))}


def _namespaces(module: ModuleType, path: str) -> Iterator[tuple[str, ModuleType]]:
    yield path, module
    for name in sorted(_submodules(module) & set(dir(module))):
        yield from _namespaces(getattr(module, name), f"{path}.{name}")


def _advice(module: ModuleType, name: str) -> str:
    # Keras spells as classes much that TensorFlow 1 spells in lower case, and the reverse.
    plain, by_plain = _plain(name), {_plain(known): known for known in dir(module)}
    if plain in by_plain:
        return f"There is {by_plain[plain]}, whose arguments and defaults may differ."
    for path, namespace in _namespaces(sys.modules["dataflow"], "df"):
        if name in dir(namespace):
            return f"There is {path}.{name}."
    for pieces, advice in _ADVICE.items():
        if any(
            piece in plain if len(piece) >= _SHORTEST_PIECE else piece == plain for piece in pieces
        ):
            return advice
    if near := difflib.get_close_matches(plain, by_plain, 3, 0.75):
        return f"The nearest names are {', '.join(by_plain[each] for each in near)}."
    return "docs/reference.md lists what there is, and df.py_func runs any Python function."


def _plain(name: str) -> str:
    return name.lower().replace("_", "")
