"""Bounds, sizes and axes that are slices of other tensors, so that no type tells their length."""

import numpy as np
import pytest

import dataflow as df
from tests.dataflow.onnx.ops.test_against_onnxruntime import assert_close, loaded
from tests.dataflow.onnx.ops.written import fed, real, written
from tests.dataflow.oracle import Oracle

# `s` is b[c:c + 1], `e` is b[c + 1:c + 2] and `p` is b[c:c + 2]. `u` is b[c:d], and `v` is b[d:].
LISTS = """
    zero = Constant<value_ints=[0]>() one = Constant<value_ints=[1]>()
    two = Constant<value_ints=[2]>() far = Constant<value_ints=[9223372036854775807]>()
    c1 = Add(c, one) c2 = Add(two, c)
    s = Slice(b, c, c1) e = Slice(b, c1, c2) p = Slice(b, c, c2)
    u = Slice(b, c, d) v = Slice(b, d, far)
"""
USES = [
    ("y = Slice(a, s, e)", [9, 1, 3]),
    ("y = Slice(a, s, e) z = ReduceMean<axes=[0]>(y) w = ReduceSum(y, zero)", [9, 2, 2]),
    ("y = Slice(a, e, s, one, two)", [9, 6, 1]),
    ("y = Slice(a, zero, e, s)", [9, 1, 3]),
    ("y = Slice(a, u, v)", [9, 1, 2, 3, 5]),
    ("n = Concat<axis=0>(zero, one) y = Slice(a, u, v, n)", [9, 1, 2, 3, 5]),
    ("n = Concat<axis=0>(s, e) y = Reshape(a, n) z = Reshape(a, p)", [9, 8, 3]),
    ("n = Mul(p, two) y = ConstantOfShape(n)", [9, 1, 3]),
    ("n = Concat<axis=0>(e, one, one) y = Expand(a, n) z = Unsqueeze(a, s)", [9, 1, 3]),
    ("y = ReduceSum(a, s)", [9, 1, 3]),
    ("y = Tile(a, u)", [9, 2, 3]),
    ("y, z = Split(a, u)", [9, 1, 3]),
    ("n = Concat<axis=0>(u, v) y = Pad(a, n)", [9, 1, 2, 0, 1]),
    ('n = Cast<to=1>(u) y = Resize(a, "", n)', [9, 2, 3]),
    ("m = Neg(two) n = Slice(b, m, far) y = Reshape(a, n)", [9, 8, 3]),
    ("m = Slice(v, zero, two) y = Reshape(a, m)", [9, 9, 9, 2, 12]),
]


@pytest.mark.parametrize("varying", [lambda x: (), lambda x: (0,) * (x.size > 1)])
@pytest.mark.parametrize(("text", "numbers"), USES)
def test_values(text, numbers, varying):
    operands = real(4, 6), fed(numbers), fed([1]), fed([3])
    proto, feeds, expected = written(17, LISTS + text, *operands, varying=varying)
    model, feeds = loaded(proto, feeds)
    assert_close(Oracle().run(list(model.outputs.values()), feeds), expected)


def test_a_slice_is_still_cut_short_as_data_and_is_an_error_as_a_list():
    text = LISTS + "y = Identity(p) z = ConstantOfShape(p)"
    proto, feeds, _ = written(17, text, real(1), fed([1, 2, 3]), fed([2]), fed([3]))
    model, feeds = loaded(proto, feeds)
    assert Oracle().run(model.outputs["y"], feeds).tolist() == [3]
    with pytest.raises(df.errors.InvalidArgumentError, match=r"ConstantOfShape(?s:.*)1 elements"):
        Oracle().run(model.outputs["z"], feeds)


def test_bags_of_embeddings_in_a_loop():
    text = """
        zero = Constant<value_ints=[0]>() one = Constant<value_ints=[1]>()
        two = Constant<value_ints=[2]>() count = Constant<value_int=3>()
        rows = Gather(a, b)
        y = Loop(count, "") <body = g (int64 i, bool go) => (bool on, float[] bag) {
            on = Identity(go) k = Unsqueeze(i, zero) k1 = Add(k, one) k2 = Add(k, two)
            start = Slice(c, k, k1) end = Slice(c, k1, k2) taken = Slice(rows, start, end)
            bag = ReduceMean<axes=[0], keepdims=0>(taken)
        }>"""
    proto, feeds, expected = written(17, text, real(5, 2), fed([4, 0, 0, 2]), fed([0, 3, 3, 4]))
    model, feeds = loaded(proto, feeds)
    (gradient,) = df.gradients(model.outputs["y"], model.inputs["a"])
    y, gradient = Oracle().run([model.outputs["y"], df.convert_to_tensor(gradient)], feeds)
    assert_close([y], expected)
    np.testing.assert_allclose(gradient[:, 0], [2 / 3, 0, 1, 0, 1 / 3], rtol=1e-6)
