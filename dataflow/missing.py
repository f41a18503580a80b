"""The error for a name that a public module lacks. A ported script most often asks for one of
TensorFlow's, so the error says that, and what to use instead where that is known.
"""

from __future__ import annotations

import difflib
import sys
from collections.abc import Iterator
from functools import partial
from types import ModuleType
from typing import NoReturn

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
    ("graphdef", "metagraph"): _GRAPH_FILES,
    ("clusterspec", "replicadevicesetter", "monitored", "supervisor", "syncreplicas"): (
        "Give df.Session a `strategy` from df.distribute, and an `address` for a cluster."
    ),
    ("keras", "estimator", "contrib"): "See df.layers and df.Model.",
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
    ("bfloat16",): "Use float16.",
    ("operror",): "Catch df.errors.DataflowError.",
}
# A shorter piece must be the whole name.
_SHORTEST_PIECE = 5


def refuse(module: str, name: str) -> NoReturn:
    """What a public module's `__getattr__` does."""
    if name.startswith("_"):
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    shown = module.replace("dataflow", "df", 1)
    raise AttributeError(
        f"{shown} has no {name!r}. If TensorFlow has it, it is not implemented here. "
        f"{_advice(sys.modules[module], name)}",
        name=name,
    )


def explain_in_namespaces(module: ModuleType) -> None:
    """Make `refuse` the `__getattr__` of each namespace that `module` exports, and so on down."""
    for _, namespace in _namespaces(module, ""):
        vars(namespace).setdefault("__getattr__", partial(refuse, namespace.__name__))


def _namespaces(module: ModuleType, prefix: str) -> Iterator[tuple[str, ModuleType]]:
    for name in vars(module).get("__all__", ()):
        found = vars(module).get(name)
        if isinstance(found, ModuleType) and found.__name__.startswith("dataflow."):
            yield prefix + name, found
            yield from _namespaces(found, f"{prefix}{name}.")


def _advice(module: ModuleType, name: str) -> str:
    root = sys.modules["dataflow"]
    for path, namespace in [("df", root), *_namespaces(root, "df.")]:
        if namespace is not module and name in vars(namespace).get("__all__", ()):
            return f"There is {path}.{name}."
    plain = name.lower().replace("_", "")
    for pieces, advice in _ADVICE.items():
        if any(
            piece in plain if len(piece) >= _SHORTEST_PIECE else piece == plain for piece in pieces
        ):
            return advice
    near = difflib.get_close_matches(name, vars(module).get("__all__", ()), 3, 0.75)
    if near:
        return f"The nearest names are {', '.join(near)}."
    return "docs/reference.md lists what there is, and df.py_func runs any Python function."
