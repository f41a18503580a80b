"""`dynamic_batch`, on the ways in which exporters bake a batch size in."""

import numpy as np
import pytest

import dataflow as df
from dataflow.onnx import batch
from tests.dataflow.onnx.runtime import on_onnxruntime
from tests.dataflow.onnx.small import classifier, images, model_of
from tests.placement.made_up import split_oracle

X = np.random.default_rng(0).normal(size=(3, 6, 4)).astype(np.float32)
STORED = {
    "token": (1, 1, 4),
    "w": (1, 12, 4),
    "r": (1, 12, 3),
    "state": (1, 1, 3),
    "row": (4,),
    "tall": (6, 3),
    "square": (4, 4),
    "heads": (6, 4, 2),
    "by_head": np.array([6, 2, 2]),
    "by_example": np.array([1, 2, 6, 2]),
    "flat": np.array([1, -1]),
    "larger": np.array([1, 6, 8]),
    "wider": np.array([2, 1, 6, 4]),
    "twice": np.array([2, 1, 1]),
    "places": np.array([[[0, 5], [0, 1]]]),
    "zero": np.array(0),
    "zeros": np.array([0]),
    "ones": np.array([1]),
    "margins": np.array([0, 1, 0, 0, 1, 2]),
    "pads": np.array([1, 0, 0, 0, 1, 0]),
}
BAKED = {
    "attention": """t = Transpose <perm = [1, 0, 2]> (x) h = Reshape(t, by_head)
        q = Transpose <perm = [1, 0, 2]> (h) s = Softmax <axis = 1> (q)
        y = Reshape(s, by_example)""",
    "class token": "c = Concat <axis = 1> (token, x) y = Reshape(c, flat)",
    "initial state": """t = Transpose <perm = [1, 0, 2]> (x)
        all, y = LSTM <hidden_size = 3> (t, w, r, "", "", state, state)""",
    "resizing": 'y = Resize <mode = "linear"> (x, "", "", larger)',
    "squeezing": "s = Squeeze(x) u = Softmax <axis = 0> (s) y = Unsqueeze(u, zeros)",
    "the first example": "a = Gather(x, zero) b = Slice(x, zeros, ones, zeros) y = Mul(a, b)",
    "a mean of all": "m = ReduceMean <keepdims = 0> (x) y = Sub(x, m)",
    "its size": "s = Shape(x) n = Gather(s, zero) f = Cast <to = 1> (n) y = Div(x, f)",
    "coordinates": "g = GatherND(x, places) n = Neg(g) y = ScatterND(x, places, n)",
    "own indices": "i = ArgMax <axis = 2> (x) g = Gather <axis = 1> (x, i) y = Reshape(g, flat)",
    "more rows": """e = Expand(x, wider) t = Tile(x, twice) p = Pad(x, pads)
        a = Flatten <axis = 0> (e) b = Reshape(t, flat) c = Reshape(p, flat)
        y = Concat <axis = 1> (a, b, c)""",
    "weights first": 'y = Einsum <equation = "oi,bti->bto"> (square, x)',
    "transposed": """s = Squeeze(x) a = Gemm <transA = 1> (s, tall) b = Gemm <transB = 1> (a, a)
        c = Gemm <transB = 1> (square, s) d = MatMul(b, c) y = Reshape(d, flat)""",
    "heads": 'y = Einsum <equation = "bti,tio->bto"> (x, heads)',
    "products": """s = Squeeze(x, zeros) t = Transpose(s) m = MatMul(s, t)
        y = Einsum <equation = "ij,bjk,k->bi"> (m, x, row)""",
}
BY_ROWS = [
    "half = Constant <value_float = 0.5> () y = Pad(x, margins, half)",
    "m = MatMul(x, square) y = Softmax(m)",
    "i = ArgMax <axis = 2> (x) y = GatherElements <axis = 2> (x, i)",
]


def model_for(text, size=1):
    proto = model_of(f"m (float[{size}, 6, 4] x) => (float[] y) {{ {text} }}", **STORED)
    (y,) = on_onnxruntime(proto, {"x": X[:size]})
    for _ in y.shape:
        proto.graph.output[0].type.tensor_type.shape.dim.add()
    return proto


def each_alone(proto):
    return [on_onnxruntime(proto, {"x": row[None]})[0] for row in X]


@pytest.mark.parametrize("kind", BAKED)
def test_each_example_gets_what_it_would_alone_with_no_loop(kind, monkeypatch):
    monkeypatch.delattr(batch, "iterate")
    proto = model_for(BAKED[kind])
    model = df.onnx.load(proto, dynamic_batch=True)
    actual = split_oracle([2, 1]).run(model.outputs["y"], {model.inputs["x"]: X})
    np.testing.assert_allclose(actual, np.concatenate(each_alone(proto)), 1e-5, 1e-6, strict=True)


def test_each_example_takes_its_own_branch(run):
    proto = model_for(
        """m = ReduceMean <keepdims = 0> (x) level = Constant <value_float = 0.0> ()
        above = Greater(m, level)
        y = If(above) <then_branch = a () => (float[] t) { t = Exp(x) },
                       else_branch = b () => (float[] u) { u = Neg(x) }>"""
    )
    assert len({row.mean() > 0 for row in X}) == 2
    model = df.onnx.load(proto, dynamic_batch=True)
    actual = run(model.outputs["y"], {model.inputs["x"]: X})
    np.testing.assert_allclose(actual, np.concatenate(each_alone(proto)), 1e-5)


def test_a_value_that_has_no_batch_first_gains_an_axis(run):
    proto = model_for("y = Transpose <perm = [1, 0, 2]> (x)")
    model = df.onnx.load(proto, dynamic_batch=True)
    actual = run(model.outputs["y"], {model.inputs["x"]: X})
    np.testing.assert_array_equal(actual, np.stack(each_alone(proto)), strict=True)


@pytest.mark.parametrize("size", [1, 2])
def test_a_plain_network_takes_any_batch_and_trains_on_all_of_it(size, run):
    training = df.placeholder_with_default(False, [])
    model = df.onnx.load(classifier(size), dynamic_batch=True, training=training)
    feeds = {model.inputs["x"]: images(5)}
    (expected,) = on_onnxruntime(classifier(), {"x": images(5)})
    np.testing.assert_allclose(run(model.outputs["y"], feeds), expected, 1e-4)
    means = run(model.tensor("n"), feeds | {training: True}).mean((2, 3))
    np.testing.assert_allclose(means.mean(0), run(model.tensor("shift")), 1e-4)
    assert means.std(0).min() > 1e-3


@pytest.mark.parametrize("text", BY_ROWS)
def test_a_short_last_group_runs_where_rows_are_treated_alike(text, run):
    proto = model_for(text, size=2)
    model = df.onnx.load(proto, dynamic_batch=True)
    first, last = (on_onnxruntime(proto, {"x": x})[0] for x in (X[:2], X[1:]))
    actual = run(model.outputs["y"], {model.inputs["x"]: X})
    np.testing.assert_allclose(actual, np.concatenate([first, last[1:]]), 1e-5, 1e-6, strict=True)


def test_each_example_draws_its_own_numbers(run):
    model = df.onnx.load(model_for("y = Dropout(x)"), dynamic_batch=True, training=True)
    dropped = run(model.outputs["y"], {model.inputs["x"]: np.ones((3, 6, 4))}) == 0
    assert len(np.unique(dropped, axis=0)) > 1


def test_what_cannot_be_freed_is_refused(run):
    model = df.onnx.load(model_for("y = Softmax <axis = 0> (x)", size=2), dynamic_batch=True)
    with pytest.raises(df.errors.InvalidArgumentError, match="multiple of 2"):
        run(model.outputs["y"], {model.inputs["x"]: X})
    text = "m (float[1, 4] a, float[1, 4] b) => (float[1, 4] y) { y = Add(a, b) }"
    model = df.onnx.load(model_of(text), dynamic_batch=True)
    with pytest.raises(df.errors.InvalidArgumentError, match="1 examples, but the first has 6"):
        run(model.outputs["y"], {model.inputs["a"]: X[0], model.inputs["b"]: X[0, :1]})
    text = "m (float[1, 4] a) => (int64[2, N] y) { y = NonZero(a) }"
    with pytest.raises(df.errors.UnimplementedError, match=r"NonZero .* dynamic_batch"):
        df.onnx.load(model_of(text), dynamic_batch=True)
