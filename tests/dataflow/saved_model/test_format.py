"""The file format: complete, stable, and safe to read."""

import dataclasses
import json
import pkgutil
import shutil
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import dataflow as df
from dataflow.ir.fused import Fused
from dataflow.ir.high_level import HighLevelOp
from dataflow.primitives import elementwise
from dataflow.primitives.base import Primitive
from dataflow.saved_model import records
from dataflow.saved_model.table import NAMES, ROWS
from dataflow.train import checkpoints
from tests.dataflow.saved_model.models import VARIED_FEEDS, Evaluator

VERSION_1 = Path(__file__).parent / "version_1"

NEVER_SAVED = {
    # No result depends on it.
    "Tracer",
    # Made by lowering, or later.
    *("CustomKernel", "Feed", "Fetch", "FirstOf", "Tuple", "Write", "_Nothing"),
    *("Carried", "Choose", "Control", "Last", "Limit", "Merge", "OfLoop", "Dot", "FromRows"),
    *("CheckBounded", "CheckRoom", "Confined", "ConfinedCheck", "ConfinedWrite", "InLayer"),
    *("Empty", "RunningSum", "SizeConstant"),
    # Written by code of their own.
    *("Act", "Constant", "Custom", "Function", "Read"),
    # Made only for PyTorch's steps, whose graphs are not saved.
    *("Eig", "MatrixExponential", "PartialCholesky", "PivotedLU", "ReflectorProduct"),
    *("Reflectors", "RowOrder", "Special", "Substitution"),
    # Refused.
    *("Call", "Command", "Drawn"),
}
# They keep their defaults in a user's graph, and saving fails if they do not.
UNSAVED_FIELDS = {
    "has_axes": {"shape", "differentiable"},
    "has_position": {"shape", "differentiable"},
    "matmul": {"row_axes"},
    "same_shape": {"shape", "differentiable"},
    "same_sizes": {"shape", "differentiable"},
    "scatter": {"start"},
}


def descendants(kind):
    return {x for child in kind.__subclasses__() for x in (child, *descendants(child))}


def test_every_primitive_has_a_row():
    for module in pkgutil.walk_packages(df.__path__, "dataflow."):
        import_module(module.name)
    ours = {x for x in descendants(Primitive) if x.__module__.startswith("dataflow.")}
    concrete = {x for x in ours if "__dataclass_fields__" in vars(x) or not x.__subclasses__()}
    # The user's graph holds only their decompositions.
    concrete = {x for x in concrete if not issubclass(x, HighLevelOp | Fused)}
    bases = {"Contraction", "Pooling", "_Spanned"}
    assert {x.__name__ for x in concrete - NAMES.keys()} - NEVER_SAVED - bases == set()
    assert set(elementwise.DECLARED.values()) - NAMES.keys() == set()


def test_every_field_has_an_attribute():
    for name, row in ROWS.items():
        if isinstance(row.meaning, type):
            fields = {x.name for x in dataclasses.fields(row.meaning) if x.init}
            stored = {row.fields.get(key, key) for key in row.attributes}
            # Only legalising sets it.
            fields -= {"wide_result"}
            assert fields == stored | UNSAVED_FIELDS.get(name, set()), name


def test_no_op_or_attribute_of_version_1_is_withdrawn():
    for line in (VERSION_1 / "ops.txt").read_text().splitlines():
        name, *attributes = line.split()
        assert set(attributes) <= ROWS[name].attributes.keys(), name


def test_a_file_of_version_1_gives_what_it_gave(run):
    model = df.saved_model.load(VERSION_1)
    found = run(model.outputs, {model.inputs[k]: v for k, v in VARIED_FEEDS.items()})
    expected = json.loads((VERSION_1 / "outputs.json").read_text())
    assert list(found) == list(expected)
    for name, value in expected.items():
        np.testing.assert_allclose(found[name], value, 1e-5, 1e-6, err_msg=name)


def rewritten(folder, change, version=1):
    """Version 1's model with its graph's JSON changed, and with checksums to match."""
    tensors = load_file(VERSION_1 / records.FILE)
    graph = json.loads(tensors[":graph"].tobytes())
    text = change(graph)
    encoded = (text if isinstance(text, str) else json.dumps(graph)).encode()
    tensors[":graph"] = np.frombuffer(encoded, np.uint8)
    contents = checkpoints.Contents(tensors, metadata={"saved_model": version})
    checkpoints.write_alone(folder / records.FILE, contents)
    return folder


def first(graph, op):
    return next(x for x in graph["ops"] if x["op"] == op)


def setting(op, /, **changes):
    return lambda graph: first(graph, op).update(changes)


def attribute(op, /, **changes):
    return lambda graph: first(graph, op)["attributes"].update(changes)


# Python 3.14 recurses for as long as the C stack lasts.
NESTED = "[" * 2_000_000 + "]" * 2_000_000
DAMAGE = {
    "a later operand": setting("relu", inputs=[10**6]),
    "too many operands": setting("relu", inputs=[0, 0]),
    "a negative operand": setting("relu", inputs=[-1]),
    "a vast variable": setting("variable", type={"dtype": "float32", "shape": [2**40]}),
    "a vast rank": attribute("reshape", shape=[1] * 10_000),
    "another type": setting("relu", type={"dtype": "int32", "shape": None}),
    "a Python type": attribute("cast", dtype="os.system"),
    "a Python function": attribute("reduce", combine="eval"),
    "no stride": attribute("conv", window={"strides": [0, 1], "padding": "SAME", "dilations": []}),
    "a format string": lambda graph: first(graph, "relu").update(
        op="same_sizes", attributes={"sizes": [1, 2], "complaint": "{0.__class__}"}
    ),
    "a write of another shape": attribute("assign", type={"dtype": "int64", "shape": None}),
    "a body in itself": lambda graph: graph["bodies"][0].update(parent=0),
    "a body used twice": attribute("switch", branches=[0, 0]),
    "a step of zero": attribute("slice", spans=[[0, {"op": 2}, 0]]),
    "too few steps": attribute("iota", steps=[]),
    "a tensor for a list": lambda graph: first(graph, "relu").update(op="list_add", inputs=[0, 0]),
    "a loop as an output": lambda graph: graph["outputs"].update(
        y=graph["ops"].index(first(graph, "loop"))
    ),
    "a repeated name": setting("relu", name="x"),
    "no such output": lambda graph: graph["outputs"].update(y=10**6),
}
EXCESS = {
    "a vast shape": setting("relu", type={"dtype": "float32", "shape": [2**62, 4, 4, 2]}),
    "deep bodies": lambda graph: graph["bodies"].extend({"parent": i} for i in range(2, 10_000)),
    "deep JSON": lambda graph: json.dumps(graph).replace('"add"}', NESTED + "}", 1),
}


@pytest.mark.parametrize("damage", DAMAGE | EXCESS)
def test_nonsense_is_refused_and_leaves_the_graph_alone(tmp_path, graph, damage):
    errors = df.errors.DataLossError if damage in DAMAGE else df.errors.InvalidArgumentError
    with pytest.raises(errors, match="is damaged" if damage in DAMAGE else "past the limit"):
        df.saved_model.load(rewritten(tmp_path, (DAMAGE | EXCESS)[damage]))
    assert graph.get_operations() == []


def test_a_flipped_or_missing_byte_is_noticed(tmp_path):
    whole = (VERSION_1 / records.FILE).read_bytes()
    flipped = (
        whole[:i] + bytes([whole[i] ^ 4]) + whole[i + 1 :] for i in range(7, len(whole), 997)
    )
    for data in (b"", whole[:-1], whole[:100], *flipped):
        (tmp_path / records.FILE).write_bytes(data)
        with pytest.raises(df.errors.DataLossError):
            df.saved_model.load(tmp_path)


def test_a_newer_file_asks_for_an_upgrade(tmp_path):
    for change, version in (
        (id, 2),
        (setting("relu", op="os.system"), 1),
        (attribute("cast", a=1), 1),
    ):
        with pytest.raises(df.errors.UnimplementedError, match="Upgrade"):
            df.saved_model.load(rewritten(tmp_path, change, version))


def test_a_failed_save_leaves_the_old_model(tmp_path, monkeypatch):
    def half(*_):
        raise OSError("The disk has gone.")

    shutil.copy(VERSION_1 / records.FILE, tmp_path)
    monkeypatch.setattr(checkpoints.Draft, "finish", half)
    with pytest.raises(df.errors.UnavailableError, match="disk has gone"):
        df.saved_model.save(Evaluator(), tmp_path, {}, {"y": df.constant(1)})
    assert "chances" in df.saved_model.load(tmp_path).outputs
    assert [x.name for x in tmp_path.iterdir()] == [records.FILE]
