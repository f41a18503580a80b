"""Only shape rules stand between a saved model and the kernels, so each must refuse nonsense."""

import copy
import json
import warnings
from pathlib import Path

import msgspec
import pytest

import dataflow as df
from dataflow.saved_model import records
from dataflow.saved_model.reader import Reader
from dataflow.saved_model.table import NAMES
from dataflow.saved_model.writer import Writer
from tests.dataflow.rows import batches
from tests.dataflow.saved_model.models import Evaluator
from tests.fuzz.harness import at, capped, places


def smallest_models():
    """For each primitive in the op table's rows and their gradients, a model that ends in it."""
    unseen = {kind for kind in NAMES if isinstance(kind, type)}
    for row in (row for batch in batches(100) for row in batch.values[0]):
        with df.Graph().as_default() as graph:
            results, feeds = row.built()
            if unseen.isdisjoint(type(op._primitive) for op in graph.get_operations()):
                continue
            if row.orders and (ys := [y for y in results if y.dtype.is_floating]):
                df.gradients(ys, list(feeds))
        inputs = {f"x{number}": x for number, x in enumerate(feeds)}
        for op in graph.get_operations():
            if type(op._primitive) in unseen and op.outputs and op._body is None:
                try:
                    written = Writer(graph, inputs, {"y": op.outputs[0]}, False)
                except df.errors.DataflowError:
                    continue
                unseen.remove(type(op._primitive))
                yield json.loads(msgspec.json.encode(written.model)), written.tensors, feeds


def variations(op, earlier):
    """The op, with one attribute changed or with one operand of another type."""
    for path in places({"attributes": op.get("attributes", {})}):
        match at(op, path) if path[1:] else None:
            case bool(flag):
                others = [not flag]
            case int(number):
                others = [number + 1, number - 1, number + 7, -number - 3, 0, 2**40]
            case list(items):
                others = [[], items[:-1], items + items[-1:], items[::-1]]
            case _:
                others = []
        for other in others:
            changed = copy.deepcopy(op)
            at(changed, path[:-1])[path[-1]] = other
            yield changed
    by_type = {json.dumps(x.get("type")): number for number, x in enumerate(earlier)}
    for position in range(len(operands := op.get("inputs", []))):
        for number in list(by_type.values())[:8]:
            yield op | {"inputs": [*operands[:position], number, *operands[position + 1 :]]}


def load_and_run(document, tensors, feeds):
    with capped(), warnings.catch_warnings(action="ignore"), df.Graph().as_default() as graph:
        model = msgspec.json.decode(json.dumps(document), type=records.Model)
        loaded = Reader(Path("model"), model, tensors, graph, {})
        Evaluator().run(loaded.outputs, dict(zip(loaded.inputs.values(), feeds, strict=True)))


@pytest.mark.long
def test_each_op_runs_or_is_refused_however_it_is_changed():
    failures, tried = {}, 0
    for document, tensors, feeds in smallest_models():
        ops, last = document["ops"], document["outputs"]["y"]
        # Otherwise most changes would be refused only because the result's shape changes too.
        ops[last]["type"]["shape"] = None
        for changed in variations(ops[last], ops[:last]):
            ops[last], tried = changed, tried + 1
            try:
                load_and_run(document, tensors, feeds.values())
            except (df.errors.DataflowError, MemoryError):
                pass
            except Exception as error:
                failures[changed["op"]] = changed, error
    assert failures == {}
    assert tried > 1000
