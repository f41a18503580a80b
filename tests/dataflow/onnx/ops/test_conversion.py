"""Refusals, names, and what stays known while a model is converted."""

import inspect

import numpy as np
import onnx
import onnx.parser
import pytest

import dataflow as df
from dataflow.onnx import context, registry
from dataflow.onnx.types import UnsupportedError
from dataflow.primitives.indexing import Gather
from tests.dataflow.onnx.ops.written import fed, ints, real, scalar, written
from tests.dataflow.oracle import Oracle


def parsed(text, opset=21):
    header = f'<ir_version: 10, opset_import: ["" : {opset}, "other" : 1]>'
    return onnx.parser.parse_model(f"{header} model {text}")


def refusal(model):
    with pytest.raises(df.errors.UnimplementedError) as caught:
        df.onnx.load(model)
    return [line.strip() for line in str(caught.value).splitlines()[1:]]


def test_one_refusal_lists_every_operator_attribute_and_type():
    model = parsed("""(float[2, 3] x, int4[2] low, bool flag) => (float[2, 3] y, string[2] s) {
        [first] a = other.Magic(x)
        [second] b = other.Magic(a)
        [padding] c = Pad<mode="sideways">(b, b)
        [narrowing] d = Cast<to=17>(c)
        [words] s = StringConcat(d, d)
        y = If(flag) <
            then_branch = p () => (float[2, 3] t) { [inner] t = Bernoulli(x) },
            else_branch = q () => (float[2, 3] u) { [deeper] u = other.Trick(x) }>
    }""")
    assert refusal(model) == [
        "attribute mode='sideways' of Pad (at 'padding')",
        "operator Bernoulli (at 'inner')",
        "operator StringConcat (at 'words')",
        "operator other.Magic (at 'first' and 1 more)",
        "operator other.Trick (at 'deeper')",
        "type float8e4m3fn (at 'narrowing')",
        "type int4 (at 'low')",
        "type string (at 's')",
    ]


def test_an_attribute_that_a_converter_does_not_read_is_refused(monkeypatch):
    forgetful = registry.Converter(lambda x: x, range(30), (), ())
    monkeypatch.setattr(context, "find", lambda *key: (registry.find(*key)[0], forgetful))
    model = parsed("(float[2, 2] x) => (float[2, 2] y) { y = Transpose<perm=[1, 0]>(x) }")
    assert refusal(model) == ["attribute perm of Transpose (at 'y')"]


def test_an_old_opset_serves_only_for_operators_that_have_not_changed():
    text = "(float[2] x) => (float[2] y) {{ y = {} }}"
    df.onnx.load(parsed(text.format("Relu(x)"), opset=6))
    old = parsed(text.format("Add<broadcast=1>(x, x)"), opset=6)
    assert refusal(old) == ["operator Add as of opset 6 (at 'y')"]


def test_a_shape_of_unknown_length_is_refused():
    model = parsed("(float[6] x, int64[n] s) => (float[?, ?] y) { y = Reshape(x, s) }")
    assert refusal(model) == ["Reshape with a list of sizes or axes whose length varies (at 'y')"]


def test_every_converter_takes_what_each_version_of_its_operator_gives():
    unread = set()
    for op_type, converters in registry.CONVERTERS.items():
        for opset in range(registry.OLDEST, onnx.defs.onnx_opset_version() + 1):
            if not onnx.defs.has(op_type, opset) or opset > registry.NEWEST:
                continue
            schema = onnx.defs.get_schema(op_type, opset)
            (converter,) = [x for x in converters if opset in x.opsets]
            unread |= schema.attributes.keys() - converter.keywords.keys()
            certain = [
                n for n, x in schema.attributes.items() if x.required or x.default_value.type
            ]
            keywords = dict.fromkeys({*certain, "node"} & converter.keywords.keys())
            for count in (schema.min_input, len(schema.inputs)):
                inspect.signature(converter.build).bind(*[None] * count, **keywords)
    assert unread == {"value_string", "value_strings", "pool_strings"}


def test_an_operator_is_supported_in_all_of_its_opsets_or_in_none():
    def is_supported(op_type, opset):
        try:
            return bool(registry.find(op_type, opset))
        except UnsupportedError:
            return False

    opsets = range(registry.OLDEST, min(registry.NEWEST, onnx.defs.onnx_opset_version()) + 1)
    patchy = [
        name
        for name in {x.name for x in onnx.defs.get_all_schemas() if not x.domain}
        if len({is_supported(name, opset) for opset in opsets if onnx.defs.has(name, opset)}) > 1
    ]
    assert patchy == []


def test_ops_and_errors_carry_the_names_of_nodes():
    model = parsed("(float[2, 3] x) => (float[?, ?] y) { y = Softmax(x) }")
    model.graph.node[0].name = "/encoder/layer.0/attention:soft"
    assert df.onnx.load(model).outputs["y"].op.name == "encoder/layer.0/attention_soft"
    model.graph.node[0].op_type = "MatMul"
    model.graph.node[0].input.append("x")
    with pytest.raises(df.errors.InvalidArgumentError, match=r"(?s)attention:soft.*3 and 2"):
        df.onnx.load(model)


def test_local_functions_take_their_callers_attributes():
    model = parsed("""(float[2] x) => (float[2] y) {
        h = other.Leak<slope=0.5>(x)
        y = other.Leak<slope=0.25>(h)
    }
    <domain: "other", opset_import: ["" : 21]>
    Leak <slope> (a) => (b) { b = LeakyRelu<alpha: float = @slope>(a) }""")
    loaded = df.onnx.load(model)
    assert Oracle().run(loaded.outputs["y"], {loaded.inputs["x"]: [-8, 3]}).tolist() == [-1, 3]


def test_a_computed_shape_keeps_the_sizes_that_are_known():
    text = """s = Shape(a) n = Gather(s, b) m = Gather(s, c) h = Div(m, d)
              t = Concat<axis=0>(n, h, d) y = Reshape(a, t) z = Reshape(y, e)"""
    operands = real(3, 12), ints(0), ints(1), ints(4), ints(0, -1)
    model = df.onnx.load(written(13, text, *operands, varying=lambda x: [0])[0])
    assert [y.shape for y in model.outputs.values()] == [(None, 3, 4), (None, 12)]


def test_resizing_to_computed_sizes_leaves_the_batch_alone():
    text = 's = Shape<end=2>(a) t = Concat<axis=0>(s, b) y = Resize(a, "", "", t)'
    proto, feeds, _ = written(15, text, real(3, 2, 4, 4), ints(8, 8), varying=lambda x: [0])
    model = df.onnx.load(proto)
    nodes = Oracle().nodes(model.outputs["y"], {model.inputs["a"]: feeds["a"]})
    assert sorted(x.primitive.axis for x in nodes if isinstance(x.primitive, Gather)) == [2, 3]


@pytest.mark.parametrize(
    ("text", "good", "bad", "complaint"),
    [
        ("y = Gather(a, b)", [-3], [-4], "Index -4"),
        ("y = ReduceSum(a, b)", [0, 1], [0, -2], "one axis twice"),
        ("y = Slice(a, c, d, b)", [1], [2], "Axis 2 is out of range"),
    ],
)
def test_a_bad_value_that_is_fed_is_an_error(text, good, bad, complaint):
    x = real(3, 4)
    model = df.onnx.load(written(13, text, x, fed(good), ints(0), ints(1))[0])
    with pytest.raises(df.errors.InvalidArgumentError, match=complaint):
        Oracle().run(model.outputs["y"], {model.inputs["a"]: x, model.inputs["b"]: bad})


def test_dropout_follows_its_own_flag():
    x = np.ones((40, 50), np.float32)
    proto = written(13, "y, z = Dropout(a, b, c)", x, scalar(0.25, np.float32), fed(True, bool))[0]
    model, oracle = df.onnx.load(proto), Oracle()
    for flag, share in ((True, 0.75), (False, 1)):
        feeds = {model.inputs["a"]: x, model.inputs["c"]: flag}
        y, mask = oracle.run(list(model.outputs.values()), feeds)
        np.testing.assert_allclose(y, mask / share, rtol=1e-6)
        assert mask.mean() == pytest.approx(share, abs=0.04)


def test_random_operators_have_their_distributions():
    text = """y = RandomNormalLike<mean=3.0, scale=2.0, seed=1.0>(a)
              z = RandomUniform<shape=[4000], low=-1.0, high=5.0, dtype=11, seed=2.0>()
              w = Multinomial<sample_size=4000, seed=3.0>(b)"""
    proto, feeds, expected = written(13, text, real(4000), np.log(fed([[1, 3]], np.float32)))
    model = df.onnx.load(proto)
    actual = Oracle().run(list(model.outputs.values()), {model.inputs[n]: feeds[n] for n in feeds})
    for ours, theirs in zip(actual, expected, strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        assert [ours.mean(), ours.std()] == pytest.approx([theirs.mean(), theirs.std()], rel=0.07)
