"""A call written for TensorFlow or Keras means the same here, or is refused.

It would not if an argument had another place or another default, or were accepted and ignored.
"""

import ast
import inspect
import re
import textwrap
from functools import cache
from importlib import import_module

import dataflow as df
from docs import reference
from tests.dataflow.rows.row import tensorflow
from tests.dataflow.train.peers import keras_module

# The manual gives each of these a meaning of its own.
OUR_OWN = {
    *("Session", "InteractiveSession", "distribute.MirroredStrategy", "device", "Graph.device"),
    *("saved_model.load", "saved_model.save", "metrics.Metric", "all_variables"),
}
OTHER_DEFAULTS = {("callbacks.ModelCheckpoint", "save_weights_only")}
# TensorFlow 2 put this before `name`, and scripts that pass a name by position are older.
NEWER_THAN_SCRIPTS = {"bad_indices_policy"}
# The library calls these, and Keras itself names their parameters in several ways.
CALLED_BY_POSITION = r"(\.build|\.compute_mask|Cell\.call)$"
# For a parameter, defaults that mean the same.
ALIKE = {
    "data_format": {None, "NWC", "NHWC", "NDHWC"},
    "dilations": {None, 1},
    "axis": {None, -1},
    "epsilon": {None, 1e-7},
    "keepdims": {None, False},
    "msg": {None, ""},
    "out_type": {None, "int32"},
    "training": {None, False},
}


def counterpart(path):
    *space, name = path.split(".")
    tf, keras = tensorflow(), keras_module()
    legacy = "tensorflow.python.keras"
    if space == ["layers"]:
        files = ("core", "convolutional", "pooling") if name.islower() else ()
        places = [*(import_module(f"{legacy}.legacy_tf_layers.{x}") for x in files), keras.layers]
    elif space == ["nn", "rnn_cell"]:
        places = [import_module(f"{legacy}.layers.legacy_rnn.rnn_cell_impl")]
    elif path == "data.Dataset":
        places = [import_module("tensorflow").data]
    elif path in ("Model", "Sequential", "Input"):
        places = [keras]
    elif re.match(r"callbacks\.|regularizers\.|(losses|metrics)\.[A-Z]", path):
        places = [getattr(keras, space[0])]
    else:
        place = tf
        for step in space:
            place = getattr(place, step, None)
        places = [place, import_module("tensorflow").nn, keras.ops] if space == ["nn"] else [place]
    return next((getattr(place, name) for place in places if hasattr(place, name)), None)


@cache
def callables():
    """Each public function, constructor and method: its path, it, and its counterpart or None."""
    found = []
    for space, module in reference.namespaces():
        for name, ours in reference.offered(module):
            if not reference.is_ours(ours):
                continue
            path = f"{space}.{name}".removeprefix("df.")
            theirs = counterpart(path)
            if not inspect.isclass(ours):
                found.append((path, ours, theirs))
                continue
            if reference.is_made_by_users(ours) and inspect.isfunction(ours.__init__):
                found.append((path, ours, theirs))
            for key, member in reference.members(ours).items():
                if inspect.isfunction(member) and (key == "__call__" or key[0] != "_"):
                    found.append((f"{path}.{key}", member, getattr(theirs, key, None)))
    return found


def parameters_of(theirs):
    """Many of their classes hide the constructor behind a metaclass or `__new__`."""
    function = theirs.__init__ if inspect.isclass(theirs) else theirs
    try:
        return [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    except ValueError:  # It is written in C++.
        return [inspect.Parameter("args", inspect.Parameter.VAR_POSITIONAL)]


def plain(default):
    if isinstance(default, list | tuple) and len(set(default)) == 1:
        return default[0]
    if isinstance(default, df.DType | tensorflow().DType):
        return default.name
    if inspect.isfunction(default):
        return default.__name__
    if type(default).__module__.startswith(("tensorflow", "dataflow")):
        return getattr(default, "value", type(default).__name__.lower())
    return default


def differences(path, ours, theirs):
    spellings = getattr(ours, "_spellings", {})
    own, given = reference.parameters(ours), parameters_of(theirs)
    places = [
        spellings.get(p.name) or p.name
        for p in given
        if p.kind is p.POSITIONAL_OR_KEYWORD and p.name not in NEWER_THAN_SCRIPTS
    ]
    if not any(p.kind is p.VAR_POSITIONAL for p in given):
        for number, p in enumerate(p for p in own if p.kind is p.POSITIONAL_OR_KEYWORD):
            if places[number : number + 1] != [p.name]:
                yield f"`{p.name}` is in the place of {places[number : number + 1] or 'nothing'}"
    defaults = {p.name: p.default for p in own if p.default is not p.empty}
    for p in reversed(given):
        name = spellings.get(p.name) or p.name
        # A later spelling of an argument has None for "not given".
        is_second = p.default is None and name != p.name
        if p.default is p.empty or is_second or name not in defaults:
            continue
        pair = {plain(defaults[name]), plain(p.default)}
        is_harmless = name in ("name", *ignored(ours)) or (path, name) in OTHER_DEFAULTS
        if len(pair) > 1 and not is_harmless and not pair <= ALIKE.get(name, set()):
            yield f"`{name}` is {defaults[name]!r} and not {p.default!r}"


@cache
def ignored(ours):
    """The arguments that it accepts and never reads."""
    function = inspect.unwrap(ours.__init__ if inspect.isclass(ours) else ours)
    hints = {old for old, new in getattr(ours, "_spellings", {}).items() if new is None}
    if function.__code__.co_filename.startswith("<"):  # A dataclass stores them all.
        return hints
    (tree,) = ast.parse(textwrap.dedent(inspect.getsource(function))).body
    read = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    taken = {each.arg for each in (*tree.args.args, *tree.args.kwonlyargs)}
    # `composite` reads the last two.
    return hints | (taken - read - {"self", "name", "scope"})


def test_shared_names_take_the_same_arguments_in_the_same_places():
    shared = [each for each in callables() if callable(each[2]) and each[0] not in OUR_OWN]
    shared = [each for each in shared if not re.search(CALLED_BY_POSITION, each[0])]
    assert len(shared) > 900
    assert [f"{each[0]}: {x}" for each in shared for x in differences(*each)] == []


def test_the_porting_guide_lists_exactly_the_arguments_that_are_ignored():
    is_hook = re.compile(r"\.(on_\w+|build|compute_loss|compute_mask|call)$").search
    found = {x for path, ours, _ in callables() if not is_hook(path) for x in ignored(ours)}
    guide = reference.PAGE.with_name("porting.md").read_text("utf-8")
    table = guide.partition("## Arguments that change nothing")[2].partition("\n## ")[0]
    first_column = " ".join(re.findall(r"^\|([^|]*)", table, re.MULTILINE))
    assert found == set(re.findall(r"`(\w+)`", first_column))


def test_the_comparison_sees_a_moved_argument_and_another_default():
    def pad(tensor, paddings, name=None, mode="REFLECT", *, constant_values=0):
        return tensor, paddings, name, mode, constant_values

    assert list(differences("pad", pad, tensorflow().pad)) == [
        "`name` is in the place of ['mode']",
        "`mode` is in the place of ['name']",
        "`mode` is 'REFLECT' and not 'CONSTANT'",
    ]
