"""Attention is recognised with its gradient however it was written, and keeps its values."""

import numpy as np
import onnx.parser
import pytest

import dataflow as df
from dataflow.ir.attention import AttentionOp
from tests.dataflow.oracle import Oracle

B, H, T, S, D = 2, 4, 7, 11, 3
RNG = np.random.default_rng(0)
MASK = RNG.random((B, 1, T, S)) < 0.7
MASK[1, :, 2] = False


def fed(*shapes, dtype=df.float64):
    rng = np.random.default_rng(1)
    return {df.placeholder(dtype, shape): rng.normal(size=shape) for shape in shapes}


def heads(groups=H):
    return fed((B, H, T, D), (B, groups, S, D), (B, groups, S, D + 2))


def with_gradients(y, xs):
    return [y, *df.gradients(df.sin(y), list(xs))]


def fused(fetches, feeds, monkeypatch):
    """The nodes that the run simplifies to, having seen that they give what the ops do."""
    nodes, found = Oracle().nodes(fetches, feeds), Oracle().run(fetches, feeds)
    with monkeypatch.context() as patch:
        patch.setenv("DATAFLOW_DISABLE", "attention")
        assert not calls(Oracle().nodes(fetches, feeds))
        for got, wanted in zip(found, Oracle().run(fetches, feeds), strict=True):
            np.testing.assert_allclose(got, wanted, rtol=1e-9, atol=1e-12)
    return nodes


def calls(nodes):
    return list({(x.primitive.call, x.inputs): x.primitive for x in nodes if is_fused(x)}.values())


def is_fused(node):
    return isinstance(node.primitive, AttentionOp)


def steps(nodes):
    return " ".join(step.change.name.lower() for step in calls(nodes)[0].steps)


def stores_scores(nodes):
    return any(x.type.shape[-1:] == (S,) and x.type.size == B * H * T * S for x in nodes)


def products(q, k):
    return df.matmul(q, k, transpose_b=True)


def causal(offset=0):
    return df.range(S)[None] <= df.range(T)[:, None] + offset


def same_document():
    documents = df.placeholder_with_default(np.arange(S) // 3, [S])
    return df.equal(documents[:T, None], documents[None])


def where(mask, x, fill):
    return df.where(df.broadcast_to(mask, x.shape), x, df.fill(x.shape, np.float64(fill)))


BY_HAND = {
    "": lambda s: df.nn.softmax(s),
    "scale": lambda s: df.nn.softmax(s / 3.0),
    "scale bias": lambda s: df.nn.softmax(0.5 * s - 1e9 * (1 - df.cast(MASK, s.dtype))),
    "mask scale": lambda s: df.nn.softmax(where(MASK, s, -1e30) * 0.3),
    "mask": lambda s: df.nn.softmax(where(MASK[0], s, -np.inf)),
    "scale tanh scale": lambda s: df.nn.softmax(df.tanh(s / 2.0) * 2.0),
    "scale scale": lambda s: df.nn.softmax(s * RNG.normal(size=(H, 1, 1)) * 2.0),
    "bias": lambda s: df.nn.dropout(df.nn.softmax(s + RNG.normal(size=S)), rate=0.3, seed=1),
    "order": lambda s: (e := df.exp(where(causal(), s, -np.inf))) / df.reduce_sum(e, -1, True),
    "order order": lambda s: df.nn.softmax(where(causal(3) & ~causal(-2), s, -np.inf)),
    "order order order": lambda s: df.nn.softmax(where(causal() & same_document(), s, -np.inf)),
}


@pytest.mark.parametrize("expected", BY_HAND)
def test_written_by_hand(monkeypatch, expected):
    q, k, v = feeds = heads()
    y = BY_HAND[expected](products(q, k)) @ v
    nodes = fused(with_gradients(y, feeds), feeds, monkeypatch)
    assert (len(calls(nodes)), steps(nodes), stores_scores(nodes)) == (2, expected, False)


@pytest.mark.parametrize("leading", [(), (6,), (2, 3, 2)])
def test_any_rank_with_operands_stored_either_way(monkeypatch, leading):
    q, k, v = feeds = fed((*leading, D, T), (*leading, D, S), (*leading, 5, S))
    weights = df.nn.softmax(
        df.matmul(q, k, transpose_a=True) + RNG.normal(size=(*leading[1:], 1, S))
    )
    y = df.matmul(v, weights, transpose_b=True)
    assert len(calls(fused(with_gradients(y, feeds), feeds, monkeypatch))) == 2


@pytest.mark.parametrize("groups", [1, 2, H])
def test_the_library_s_with_every_option(monkeypatch, groups):
    q, k, v = feeds = fed((B, T, H, D), (B, S, groups, D), (B, S, groups, 5))
    options = {"attn_logits_soft_cap": 3.0, "dropout_rate": 0.25, "seed": 0, "is_causal": True}
    y = df.nn.dot_product_attention(q, k, v, RNG.normal(size=(H, 1, S)), MASK, **options)
    nodes = fused(with_gradients(y, feeds), feeds, monkeypatch)
    assert steps(nodes) == "scale scale tanh scale bias mask order" and not stores_scores(nodes)
    assert not any(x.primitive.kind == "transpose" for x in nodes)


def test_a_bias_s_gradient_comes_from_the_same_kernel(monkeypatch):
    q, k, v, bias = feeds = fed((B, T, H, D), (B, S, H, D), (B, S, H, D), (H, T, S))
    y = df.nn.dot_product_attention(q, k, v, bias, MASK)
    nodes = fused(with_gradients(y, feeds), feeds, monkeypatch)
    assert len(calls(nodes)) == 2 and not any(x.primitive.kind == "matmul" for x in nodes)


@pytest.mark.parametrize("wanted", [(0,), (1, 2), (0, 1, 2)])
def test_gradients_without_the_output(monkeypatch, wanted):
    q, k, v = feeds = heads()
    y = df.nn.softmax(products(q, k)) @ v
    grads = df.gradients(y, [(q, k, v)[x] for x in wanted])
    assert not stores_scores(fused(grads, feeds, monkeypatch))


def test_two_losses_share_the_forward_call(monkeypatch):
    q, k, v = feeds = heads()
    y = df.nn.softmax(products(q, k)) @ v
    fetches = [*df.gradients(y * y, [q, v]), *df.gradients(df.cos(y), [k, v])]
    assert len(calls(fused(fetches, feeds, monkeypatch))) == 3


def test_it_stays_as_written_where_the_weights_are_needed(monkeypatch):
    q, k, v = feeds = heads()
    y = (weights := df.nn.softmax(products(q, k))) @ v
    (first,) = df.gradients(y * y, q)
    for fetches in ([y, weights], df.gradients(first * first, k), [y + (weights * weights) @ v]):
        assert not calls(fused(fetches, feeds, monkeypatch))


def test_a_gradient_that_is_not_the_softmax_s_stays_as_written(monkeypatch):
    q, k, v = feeds = heads()
    e = df.exp(products(q, k))
    y = (e / df.stop_gradient(df.reduce_sum(e, -1, True))) @ v
    assert calls(fused([y], feeds, monkeypatch))
    assert not calls(fused(with_gradients(y, feeds), feeds, monkeypatch))


def test_an_op_that_asked_for_a_device_of_its_own_keeps_its_node(monkeypatch):
    q, k, v = feeds = heads()
    with df.device("/cpu:1"):
        weights = df.nn.softmax(products(q, k))
        together = weights @ v
    assert calls(fused([together], feeds, monkeypatch))
    assert not calls(fused([weights @ v], feeds, monkeypatch))


def test_the_layer_with_a_rate_that_is_fed(monkeypatch):
    (x,) = feeds = fed((B, S, 6))
    rate = df.placeholder(df.float64, [])
    layer = df.layers.MultiHeadAttention(H, D, dropout=rate, dtype=df.float64, seed=0)
    df.set_random_seed(0)
    y = layer(x, x, use_causal_mask=True, training=True)
    nodes = fused(with_gradients(y, [x]), feeds | {rate: 0.4}, monkeypatch)
    assert [call.drops for call in calls(nodes)] == [True, True]


@pytest.mark.parametrize(
    "body, expected",
    [
        ("y = Attention<is_causal=1>(q, k, v)", "scale order"),
        (
            """t = Transpose<perm=[0, 1, 3, 2]>(k)  s = MatMul(q, t)  m = Add(s, b)  p = Softmax(m)
            n = IsNaN(p)  z = Constant<value=double{0}>()  w = Where(n, z, p)  y = MatMul(w, v)""",
            "bias",
        ),
    ],
)
def test_from_onnx(monkeypatch, body, expected):
    feeds = heads()
    types = (f"double{list(x.shape)} {name}" for name, x in zip("qkv", feeds.values(), strict=True))
    model = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["": 23]>
        g ({", ".join(types)}, double{list(MASK.shape)} b) => (double[?, ?, ?, ?] y)
        {{ {body} }}""")
    inputs = dict(zip("qkvb", [*feeds, df.constant(np.where(MASK, 0, -np.inf))], strict=True))
    y = df.onnx.load(model, inputs=inputs).outputs["y"]
    assert steps(fused([y], feeds, monkeypatch)) == expected
