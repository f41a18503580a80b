import numpy as np
import onnx.parser
import pytest

import dataflow as df
from tests.dataflow.onnx.runtime import on_onnxruntime

X = -np.arange(8, dtype=np.float32).reshape(2, 2, 2)
LEAKY = "<a: float = 0.5> (x) => (y) { y = LeakyRelu <alpha: float = @a> (x) }"


def calling_f(*functions, imports='"": 17, ', opset=17):
    head = f'<domain: "own", opset_import: ["": {opset}, "own": 1]>'
    return onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: [{imports}"own": 1]>'
        "m (float[2, 2, 2] x) => (float[2, 2, 2] y) { y = own.f(x) }"
        + "".join(head + function for function in functions)
    )


@pytest.mark.parametrize(
    "proto",
    [
        calling_f(f"f {LEAKY}"),
        calling_f("f <b> (x) => (y) { y = own.g <a: float = @b> (x) }", f"g {LEAKY}"),
        calling_f("f (x) => (y) { h = own.g <a = 0.1> (x) y = own.g(h) }", f"g {LEAKY}"),
        calling_f("f (x) => (y) { y = Softmax(x) }", opset=15),
        calling_f("f (x) => (y) { y = Softmax(x) }", imports=""),
    ],
    ids=["default", "passed on", "overridden", "its own opset", "the only opset"],
)
def test_a_function_keeps_its_meaning(proto, run):
    model = df.onnx.load(proto)
    actual = run(model.outputs["y"], {model.inputs["x"]: X})
    np.testing.assert_allclose(actual, *on_onnxruntime(proto, {"x": X}), 1e-5)


def test_functions_that_grow_without_bound_are_refused():
    with pytest.raises(df.errors.InvalidArgumentError, match="calls itself"):
        df.onnx.load(calling_f("f (x) => (y) { y = own.g(x) }", "g (x) => (y) { y = own.f(x) }"))
    names = ["f" * count for count in range(1, 41)]
    doubling = [f"{f} (x) => (y) {{ h = own.{f}f(x) y = own.{f}f(h) }}" for f in names]
    with pytest.raises(df.errors.InvalidArgumentError, match="past the limit"):
        df.onnx.load(calling_f(*doubling))
