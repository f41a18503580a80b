"""A saved model loads whole, or leaves the graph as it was."""

import json

import numpy as np
from hypothesis import given

import dataflow as df
from tests.dataflow.oracle import Oracle
from tests.dataflow.saved_model.models import VARIED_FEEDS
from tests.dataflow.saved_model.test_format import VERSION_1
from tests.formats import rewriting
from tests.fuzz.harness import REFUSED, attempt, damaged_bytes, damaged_json, fuzzed

FILE = VERSION_1 / "saved_model.safetensors"
TENSORS, MANIFEST = rewriting.opened(FILE)
GRAPH = TENSORS[":graph"].tobytes()


def with_graph(data):
    tensors = TENSORS | {":graph": np.frombuffer(data, np.uint8)}
    return rewriting.sealed(tensors, MANIFEST | {"checksums": rewriting.checksums(tensors)})


def test_damage_is_noticed(tmp_path):
    @fuzzed(25)
    @given(damaged_bytes(FILE.read_bytes()))
    def check(data):
        (tmp_path / FILE.name).write_bytes(data)
        with df.Graph().as_default():
            if attempt(df.saved_model.load, tmp_path) is not REFUSED:
                np.testing.assert_equal(rewriting.opened(tmp_path / FILE.name), (TENSORS, MANIFEST))

    check()


def test_a_graph_that_makes_no_sense_fails_clearly_by_the_time_it_runs(tmp_path):
    @fuzzed(30)
    @given(damaged_json(json.loads(GRAPH)).map(str.encode))
    def check(data):
        (tmp_path / FILE.name).write_bytes(with_graph(data))
        with df.Graph().as_default() as graph:
            if (model := attempt(df.saved_model.load, tmp_path)) is REFUSED:
                assert not graph.get_operations()
                return
        feeds = {x: VARIED_FEEDS[name] for name, x in model.inputs.items() if name in VARIED_FEEDS}
        # It may be a sound program that asks for any memory.
        attempt(Oracle(graph).run, model.outputs, feeds, may_exhaust=True)

    check()
