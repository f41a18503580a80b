"""Every row of the op table, with its gradient, is exported and then run by onnxruntime."""

import re
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

import dataflow as df
from dataflow.onnx import export
from tests.dataflow.onnx.runtime import on_onnxruntime
from tests.dataflow.oracle import Oracle
from tests.dataflow.rows import batches
from tests.dataflow.rows.row import ITSELF, assert_same, blaming, program, report

# What a refusal may say, of a row's values and of its gradients. Any other fails the row.
ABSENT = (
    "solve|cholesky|svd|singularvalues|(log)?determinant|pseudoinverse|qr|eigh|lgamma"
    "|bitcast|halfbits"
)
OF_VALUES = rf"(ONNX has no ({ABSENT})|It calls Python|It resizes .* unknown)\."
OF_GRADIENTS = OF_VALUES + "|.* (through a branch or a loop|addlists|element from a list)."


@pytest.mark.parametrize("rows", batches(100))
def test_rows(rows, tmp_path):
    failures = []
    for row in rows:
        with blaming(failures, row), df.Graph().as_default() as graph:
            made, oracle = program(row, orders=1), Oracle(graph)
            session = SimpleNamespace(
                graph=graph, _read_variables=lambda names, o=oracle: {x: o.read(x) for x in names}
            )
            for orders in range(len(made.fetches), 0, -1):
                fetches = [y for order in made.fetches[:orders] for y in order]
                try:
                    check(row, session, fetches, made.feeds, oracle, tmp_path / "row.onnx")
                    break
                except df.errors.UnimplementedError as error:
                    allowed = OF_VALUES if orders == 1 else OF_GRADIENTS
                    reasons = {line.split(": ", 1)[-1] for line in str(error).splitlines()[1:]}
                    assert [x for x in reasons if not re.fullmatch(allowed, x)] == []
    report(failures)


def check(row, session, fetches, feeds, oracle, path):
    expected = oracle.run(fetches, feeds)
    inputs = {f"x{number}": x for number, x in enumerate(feeds)}
    outputs = {
        f"y{number}": df.ensure_shape(y, [None] * np.ndim(value))
        for number, (y, value) in enumerate(zip(fetches, expected, strict=True))
    }
    export(session, inputs, outputs, path)
    onnx.checker.check_model(path, full_check=True)
    actual = on_onnxruntime(path, {name: feeds[x] for name, x in inputs.items()})
    if row.against == ITSELF:
        assert [(x.shape, x.dtype) for x in actual] == [(x.shape, x.dtype) for x in expected]
    else:
        assert_same([actual], [expected], row.tolerance)
