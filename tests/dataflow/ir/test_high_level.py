"""High-level ops: one node with several results, which its decomposition defines."""

from dataclasses import dataclass

import numpy as np
import onnx.parser
import pytest

import dataflow as df
from dataflow.ir.evaluator import evaluate
from dataflow.ir.high_level import HighLevelOp
from dataflow.ir.patterns import op, rule
from dataflow.ir.rewriter import rewrite
from dataflow.lowering.request import Request
from dataflow.lowering.segment import BoundaryPolicy
from dataflow.lowering.segment_cache import SegmentCache
from dataflow.nn.attention import Attention
from dataflow.passes.decompose import decompose, inline
from dataflow.primitives import elementwise as each
from dataflow.primitives.flow import TupleType
from tests.dataflow.oracle import Oracle

X = np.array([0.5, -1.0, 2.0])


@dataclass(frozen=True)
class Swish(HighLevelOp):
    """x times its sigmoid, and that sigmoid."""

    def build(self, x):
        decay = df.exp(-x, name="decay")
        gate = 1 / (1 + decay)
        return x * gate, gate


@pytest.fixture
def x(graph):
    return df.placeholder(df.float64, [3], name="x")


def lowered(fetches, feeds):
    graph = df.get_default_graph()
    run = Request(graph, fetches, feeds).start(SegmentCache(graph, BoundaryPolicy()))
    return run.segment.lowered, run.feeds


def whole(computation):
    return [node for node in computation.nodes if isinstance(node.type, TupleType)]


def test_it_is_one_node_that_evaluates_and_prints_as_its_decomposition(x):
    computation, feeds = lowered(Swish().apply(x=x), {x: X})
    kinds = [node.primitive.kind for node in computation.nodes]
    assert kinds == ["feed", "swish", "result", "result", "fetch", "fetch"]
    gate = 1 / (1 + np.exp(-X))
    np.testing.assert_allclose(evaluate(computation, feeds).fetches, [X * gate, gate])
    assert "%1: (float64[3], float64[3]) = Swish(operand_names=('x',))(%0)" in str(computation)
    assert "\n    %2: float64[3] = exp(%1)  # decay\n" in str(computation)


def test_decomposing_gives_the_very_nodes_of_the_ops_written_out():
    def listing(build):
        with df.Graph().as_default():
            x = df.placeholder(df.float64, [3])
            y, gate = build(x=build(x=x)[0])
            computation, feeds = lowered([y, gate, df.gradients(y, x)], {x: X})
            values = evaluate(computation, feeds).fetches
            return len(whole(computation)), str(decompose(computation)), np.array(values).tolist()

    assert listing(Swish().apply) == (2, *listing(Swish().build)[1:])


def test_a_value_that_is_read_from_outside_is_a_further_result(graph, x):
    y, _ = Swish().apply(x=x)
    computation, feeds = lowered([y, graph.get_tensor_by_name("decay:0")], {x: X})
    assert [len(node.type.elements) for node in whole(computation)] == [3]
    np.testing.assert_allclose(evaluate(computation, feeds).fetches[1], np.exp(-X))


def test_a_call_with_a_fed_value_inside_stays_decomposed(graph, x):
    y, _ = Swish().apply(x=x)
    computation, feeds = lowered(y, {x: X, graph.get_tensor_by_name("decay:0"): np.ones(3)})
    assert not whole(computation)
    np.testing.assert_allclose(evaluate(computation, feeds).fetches[0], X / 2)


def test_each_iteration_of_an_unrolled_loop_is_a_call(x):
    y = df.foldl(lambda value, _: Swish().apply(x=value)[0], df.zeros([3]), x)
    computation, feeds = lowered(y, {x: X})
    assert len(whole(computation)) == 3
    wanted = X
    for _ in range(3):
        wanted = wanted / (1 + np.exp(-wanted))
    np.testing.assert_allclose(evaluate(computation, feeds).fetches[0], wanted)


def test_an_earlier_rule_takes_the_place_of_the_decomposition(x):
    @rule(op(Swish, "x"))
    def by_sigmoid(emit, node, x):
        gate = emit(each.sigmoid, x)
        return emit(each.multiply, x, gate), gate

    before, feeds = lowered(Swish().apply(x=x), {x: X})
    after = rewrite(before, by_sigmoid, inline)
    assert [node.primitive.kind for node in after.nodes[1:-2]] == ["sigmoid", "multiply"]
    np.testing.assert_allclose(evaluate(after, feeds).fetches, evaluate(before, feeds).fetches)


def test_decomposed_nodes_keep_their_requests_and_take_the_call_s_device(x):
    with df.device("/cpu:1"):
        y, _ = Swish().apply(x=x)
    inner = decompose(lowered(y, {x: X})[0].on_devices(lambda node: 1)).nodes[1:]
    assert "decay" in {node.origin.name for node in inner}
    assert all(node.device == 1 and node.origin.is_constrained for node in inner)


def from_onnx(x):
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 23]>
        g (double[2, 3, 4, 5] x) => (double[2, 3, 4, 5] y) { y = Attention<is_causal=1>(x, x, x) }
    """)
    return df.onnx.load(model, inputs={"x": x}).outputs["y"]


def from_layer(x):
    x = df.reshape(x, [2, 3, 20])
    return df.layers.MultiHeadAttention(2, 4, dropout=0.5, dtype=df.float64)(x, x)


@pytest.mark.parametrize(
    "attend", [lambda x: df.nn.dot_product_attention(x, x, x), from_layer, from_onnx]
)
def test_every_way_to_attention_is_the_one_op(graph, attend):
    x = df.placeholder(df.float64, [2, 3, 4, 5])
    y, feeds = attend(x), {x: np.random.default_rng(0).normal(size=(2, 3, 4, 5))}
    fetches, oracle = [y, *df.gradients(y * y, x)], Oracle()
    computation, arrays = lowered(fetches, feeds)
    assert [type(node.primitive) for node in whole(computation)] == [Attention]
    values = evaluate(computation, arrays, oracle.read).fetches
    for got, wanted in zip(values, oracle.run(fetches, feeds), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-9)


def test_attention_that_draws_random_numbers_stays_decomposed(graph):
    x = df.ones([2, 3, 4, 5])
    assert not whole(lowered(df.nn.dot_product_attention(x, x, x, dropout_rate=0.5), {})[0])


@pytest.mark.parametrize("groups", [1, 2, 4])
@pytest.mark.parametrize("rows", [(2, 2), (1, 2), (2, 1)])
def test_heads_that_share_keys_act_as_if_those_were_repeated(graph, groups, rows):
    rng = np.random.default_rng(0)
    shapes = (rows[0], 3, 4, 5), (rows[1], 6, groups, 5), (rows[1], 6, groups, 2)
    feeds = {df.placeholder(df.float64, [None] * 4): rng.normal(size=shape) for shape in shapes}
    q, k, v = feeds
    repeated = (df.gather(x, np.arange(4) * groups // 4, axis=2) for x in (k, v))
    outputs = df.nn.dot_product_attention(q, k, v), df.nn.dot_product_attention(q, *repeated)
    shared, plain = Oracle().run([[y, *df.gradients(y * y, [q, k, v])] for y in outputs], feeds)
    for got, wanted in zip(shared, plain, strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-12)
