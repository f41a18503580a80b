"""Weights that are shared or replaced by name."""

import numpy as np
import pytest

import dataflow as df
from tests.dataflow.onnx.small import model_of
from tests.dataflow.oracle import Oracle

RNG = np.random.default_rng(0)
X, A, B = (RNG.normal(size=shape).astype(np.float32) for shape in [(2, 3), (3, 4), (4, 3)])


def layers(first="a", second="b", a=A, b=B):
    text = f"""m (float[N, 3] x) => (float[N, 3] y) {{
        [one] h = MatMul(x, {first})
        [two] g = MatMul(h, {second})
        y = Add(g, bias) }}"""
    proto = model_of(text, **{first: a, second: b}, bias=np.ones(3, np.float32))
    proto.producer_name = "pytorch"
    return proto


def output(oracle, model):
    return oracle.run(model.outputs["y"], {model.inputs["x"]: X})


def trained(model):
    oracle, step = Oracle(), df.train.GradientDescentOptimizer(0.1).minimize(model.outputs["y"])
    before = output(oracle, model)
    oracle.run(step, {model.inputs["x"]: X})
    assert not np.allclose(before, output(oracle, model))
    return oracle


def test_tensors_are_shared_and_arrays_are_first_values():
    own = df.Variable(B * 2, name="own")
    model = df.onnx.load(layers(), weights={"a": A.astype(np.float64) + 1, "b": own})
    assert model.weights["b"] is model.tensor("b") is own
    assert sorted(x.op.name for x in model.variables) == ["a", "bias", "own"]
    assert len(df.global_variables()) == 3
    np.testing.assert_allclose(output(Oracle(), model), X @ (A + 1) @ (B * 2) + 1, rtol=1e-5)


@pytest.mark.parametrize(
    ("names", "values"),
    [
        ([("a", "b"), ("a", "b")], (A, B)),
        ([("val_1", "val_2"), ("val_2", "val_1")], (A, B)),
        ([("a", "b"), ("val_7", "b")], (A, B)),
        ([("val_1", "val_2"), ("val_2", "val_1")], (A[:, :3], A[:, :3])),
    ],
    ids=["named", "numbered otherwise", "named in one file", "equal layers"],
)
def test_a_second_file_uses_the_weights_that_were_just_trained(names, values):
    first = df.onnx.load(layers(*names[0], *values), trainable=[*names[0], "bias"])
    second = df.onnx.load(layers(*names[1], *values), weights=first, name="second")
    assert len(df.global_variables()) == 3
    oracle = trained(first)
    np.testing.assert_array_equal(output(oracle, second), output(oracle, first))


@pytest.mark.parametrize("by_model", [False, True])
def test_a_transposed_copy_follows_the_weight_that_is_shared(by_model):
    first = df.onnx.load(layers("a", "val_1", A, A.T))
    weights = first if by_model else first.weights
    second = df.onnx.load(layers("a", "val_5", A, A.T), False, weights=weights, name="second")
    oracle = trained(first)
    np.testing.assert_array_equal(output(oracle, second), output(oracle, first))


def test_a_numbered_weight_that_was_replaced_is_not_silently_the_files():
    adapted = df.constant(A) + df.Variable(A)
    first = df.onnx.load(layers("val_1"), False, weights={"val_1": adapted})
    with pytest.raises(ValueError, match="whether the weight 'val_1' is"):
        df.onnx.load(layers("val_1"), weights=first)


def test_a_folded_part_of_a_weight_is_refused_but_an_unrelated_weight_is_not():
    first = df.onnx.load(layers())
    with pytest.raises(ValueError, match=r"whether the weight 'val_1' is .* 'a'"):
        df.onnx.load(layers("val_1", "val_2", A[:, 2:], B[2:]), weights=first)
    other = df.onnx.load(layers("val_1", "val_2", X.T, X), weights=first)
    assert other.weights["bias"] is first.weights["bias"]


@pytest.mark.parametrize(
    ("weights", "error", "message"),
    [
        (lambda: {"biass": A}, KeyError, "no weight named 'biass'. Did you mean 'bias'"),
        (
            lambda: {"a": B},
            ValueError,
            r"'a' is float32\[3,4\].*\[4,3\]. The file stores it transp",
        ),
        (lambda: {"a": df.Variable(X)}, ValueError, r"cannot have the shape \[2,3\].$"),
        (lambda: {"a": df.zeros([3, 4], df.int32)}, TypeError, "Convert that with df.cast"),
        (lambda: {"a": "text"}, (TypeError, ValueError), "The weight 'a' is float32"),
        (lambda: [A], TypeError, "`weights` is a dict"),
        (
            lambda: df.onnx.load(layers("c", a=A + 1)),
            ValueError,
            "whether the weight 'a' is .* 'c'",
        ),
        (lambda: df.onnx.load(layers(a=X.T, b=X)), ValueError, "cannot have the shape"),
    ],
)
def test_what_does_not_fit_is_named(weights, error, message):
    with pytest.raises(error, match=message):
        df.onnx.load(layers(), weights=weights())
