"""What ONNX's node cases leave out: older opsets, symbolic sizes, gradients and a split batch."""

# ruff: noqa: E501

import numpy as np
import pytest
from onnx import numpy_helper

import dataflow as df
from tests.dataflow.onnx.ops.written import (
    Stored,
    fed,
    floats,
    ints,
    octets,
    real,
    scalar,
    weights,
    written,
)
from tests.dataflow.onnx.runtime import on_onnxruntime
from tests.dataflow.oracle import Oracle
from tests.placement.made_up import split_oracle

IMAGES, ROWS, STEPS = real(3, 4, 7, 6), real(3, 4, 5), real(5, 3, 4)
POSITIVE = floats(0.5, 1, 2, 3)
NONE = floats()
LENGTHS = fed([5, 2, 3], np.int32)
ADDER = "(s, r) => (t, u) { t = Add(s, r) u = Tanh(t) }"
LOOP = "g (int64 n, bool go, float[] s) => (bool on, float[] t, float[] u)"

# fmt: off
ROWS_BY_AREA = {
    "elementwise": [
        (7, "y = Clip<min=-0.5>(a) z = Clip<max=0.3>(a)", ROWS),
        (11, 'y = Clip(a, "", b)', ROWS, scalar(0.2, np.float32)),
        (7, "y = PRelu(a, b) z = Selu(a) w = HardSigmoid(a)", ROWS, weights(4, 1)),
        (12, "y = Pow(a, b) z = Celu<alpha=2.0>(a)", ROWS, scalar(3, np.float32)),
        (14, "y = Div(a, b) z = Mod(a, b) w = Mod<fmod=1>(a, b)", fed([-7, 7, -8]), ints(2, -2, -3)),
        (8, "y = Max(a, b, c) z = Mean(a, b, c)", ROWS, weights(5), weights(4, 1)),
        (11, "y = Softmax(a) z = LogSoftmax<axis=0>(a) w = Hardmax(a)", ROWS),
        (13, "y = Softmax(a) z = LogSoftmax<axis=1>(a) w = Hardmax<axis=1>(a)", ROWS),
        (7, "y = Dropout<ratio=0.3>(a)", ROWS),
    ],
    "shapes": [
        (9, "y = Slice<starts=[1, -3], ends=[99, -1], axes=[1, 2]>(a)", ROWS),
        (10, "y = Slice(a, b, c, d, e)", ROWS, ints(-1, -99), ints(-99, -99), ints(2, 1), ints(-2, -1)),
        (13, "y = Slice(a, b, c, d, e)", ROWS, fed([3]), fed([-2**63]), ints(2), ints(-2)),
        (13, "y = Slice(a, b, c, d)", ROWS, fed([-3]), fed([2**63 - 1]), ints(1)),
        (13, "y = Slice(a, b, c, d, e)", ROWS, fed([1]), fed([9]), fed([-1]), fed([2])),
        (9, "y = Pad<pads=[0, 1, 2, 0, -1, 1], value=1.5>(a)", ROWS),
        (11, 'y = Pad<mode="reflect">(a, b) z = Pad<mode="edge">(a, b)', ROWS, ints(0, 2, -1, 0, 1, 2)),
        (19, 'y = Pad<mode="wrap">(a, b, "", c)', ROWS, fed([2, 3]), fed([-1])),
        (11, "u = Unsqueeze<axes=[-1, 1]>(a) y = Squeeze<axes=[1]>(u)", ROWS),
        (13, "u = Unsqueeze(a, b) y = Neg(u) z = Squeeze(u, b)", ROWS, fed([4, 1])),
        (11, "y, z = Split<axis=-1, split=[2, 3]>(a)", ROWS),
        (18, "y, z, w = Split<axis=2, num_outputs=3>(a)", ROWS),
        (9, "y = Flatten<axis=2>(a) z = Reshape(a, b)", ROWS, ints(0, -1)),
        (13, "s = Shape(a) n = Gather(s, b) u = Unsqueeze(n, c) t = Concat<axis=0>(u, d) "
             "y = Reshape(a, t)", ROWS, scalar(0), ints(0), ints(-1, 2)),
        (13, "s = Shape(a) y = Expand(b, s) z = Expand(a, c) w = Tile(a, d)",
         ROWS, weights(4, 1), ints(2, 1, 1, 5), ints(1, 2, 1)),
        (11, 'y = DepthToSpace<blocksize=2, mode="CRD">(a) z = SpaceToDepth<blocksize=2>(y)', IMAGES),
        (11, "y = OneHot<axis=1>(a, b, c)", fed([[0, -1], [9, 2]]), scalar(3), floats(-1, 2)),
    ],
    "indices": [
        (11, "y = Gather<axis=1>(a, b) z = Gather<axis=-1>(a, c)", ROWS, fed([[0, -1]]), scalar(-1)),
        (11, "y = GatherElements<axis=1>(a, b)", ROWS, fed([[[0, -1]], [[3, 2]], [[1, 1]]])),
        (12, "y = GatherND<batch_dims=1>(a, b)", ROWS, fed([[0, -1], [3, 2], [-2, 1]])),
        (9, "y = Scatter<axis=1>(a, b, c)", real(3, 4), fed([[0, 2], [3, 1]]), real(2, 2)),
        (16, 'y = ScatterND<reduction="add">(a, b, c)', ROWS, fed([[0, -1], [0, 3]]), real(2, 5)),
        (9, "y, z = TopK<k=2, axis=1>(a)", ROWS),
        (11, "y, z = TopK<largest=0>(a, b)", ROWS, fed([3])),
        (11, "m = Greater(a, b) y = NonZero(m) z = Compress<axis=1>(a, c)",
         ROWS, floats(0.5), fed([1, 0, 1], bool)),
        (11, "m = Greater(a, b) y = NonZero(m)", ROWS, floats(99)),
        (11, "y, z, w, n = Unique<sorted=0>(a)", fed([[3, 1], [3, 0], [1, 1]])),
        (11, "y = NonMaxSuppression(a, b, c, d, e)",
         real(2, 9, 4), real(2, 3, 9), ints(4), floats(0.1), floats(-0.5)),
    ],
    "reductions": [
        (11, "y = ReduceSum<axes=[1]>(a) z = ReduceL2<axes=[0, -1], keepdims=0>(a) w = ReduceMax(a)", ROWS),
        (18, "y = ReduceMean(a, b) z = ReduceLogSumExp<keepdims=0>(a, b)", ROWS, fed([2, 1])),
        (11, "y = CumSum<reverse=1>(a, b) z = ArgMax<axis=1>(a)", ROWS, fed(-2)),
        (7, "y = Gemm<transB=1, alpha=0.5, beta=2.0>(a, b, c)", real(3, 4), weights(5, 4), weights(5)),
        (9, "y = MatMul(a, b) z = MatMul(c, a)", ROWS, weights(5), weights(4)),
        (11, "y = Det(a)", real(3, 4, 4)),
        (13, "y, z = SoftmaxCrossEntropyLoss<ignore_index=1>(a, b, c)", real(3, 4), fed([0, 1, 3]), POSITIVE),
    ],
    "windows": [
        (9, "y = Conv<group=2, strides=[2, 1], pads=[1, 0, 2, 1], dilations=[1, 2]>(a, b, c)",
         IMAGES, weights(6, 2, 3, 2), weights(6)),
        (11, 'y = Conv<auto_pad="SAME_LOWER", strides=[2, 2]>(a, b)', IMAGES, weights(2, 4, 2, 3)),
        (11, 'y = Conv<auto_pad="SAME_UPPER">(a, b)', ROWS, weights(2, 4, 2)),
        (11, "y = Conv<pads=[1, 0, 0, 0, 1, 0]>(a, b)", real(3, 2, 3, 4, 3), weights(2, 2, 2, 2, 2)),
        (11, "y = ConvTranspose<group=2, strides=[2, 3], pads=[1, 0, 1, 0], output_padding=[1, 2]>(a, b, c)",
         IMAGES, weights(4, 3, 3, 2), weights(6)),
        (11, 'y = ConvTranspose<strides=[2], auto_pad="SAME_LOWER">(a, b)', ROWS, weights(4, 2, 3)),
        (11, "y = ConvTranspose<strides=[2], output_shape=[10]>(a, b)", ROWS, weights(4, 2, 3)),
        (10, "y, z = MaxPool<kernel_shape=[3, 2], strides=[2, 3], pads=[1, 1, 0, 1], ceil_mode=1>(a)", IMAGES),
        (12, "y, z = MaxPool<kernel_shape=[2, 2], strides=[2, 2], storage_order=1>(a)", IMAGES),
        (12, "y, m = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(a) s = Shape(a) "
             "z = MaxUnpool<kernel_shape=[2, 2], strides=[2, 2]>(y, m, s)", real(3, 2, 4, 6)),
        (7, "y = AveragePool<kernel_shape=[3, 3], pads=[1, 1, 1, 1]>(a) z = GlobalAveragePool(a)", IMAGES),
        (19, "y = AveragePool<kernel_shape=[3, 3], strides=[3, 2], pads=[1, 1, 1, 1], ceil_mode=1, "
             "count_include_pad=1>(a)", IMAGES),
        (11, 'y = LpPool<kernel_shape=[2], p=3, auto_pad="SAME_UPPER">(a)', ROWS),
    ],
    "normalization": [
        (7, "y = BatchNormalization(a, b, c, d, e)", IMAGES, weights(4), weights(4), weights(4), POSITIVE),
        (7, "y = BatchNormalization<spatial=0>(a, b, c, d, e)",
         ROWS, weights(4, 5), weights(4, 5), weights(4, 5), Stored(abs(real(4, 5)))),
        (7, "y = LRN<size=3, alpha=0.5>(a) z = InstanceNormalization(a, b, c)", IMAGES, POSITIVE, weights(4)),
        (17, "y = LayerNormalization<axis=1>(a, b, c)", ROWS, weights(4, 5), weights(4, 5)),
        (21, "y = GroupNormalization<num_groups=2>(a, b, c)", IMAGES, weights(4), weights(4)),
        (23, "y = Attention<q_num_heads=4, kv_num_heads=2, is_causal=1>(a, b, c)",
         real(3, 5, 8), real(3, 5, 4), real(3, 5, 6)),
        (23, "y = RotaryEmbedding(a, b, c, d)", real(3, 2, 2, 4), weights(6, 2), weights(6, 2), fed([[0, 5]] * 3)),
    ],
    "resizing": [
        (7, "y = Upsample<scales=[1.0, 1.0, 2.0, 1.5]>(a)", IMAGES),
        (9, 'y = Upsample<mode="linear">(a, b)', IMAGES, floats(1, 1, 2, 2.5)),
        (10, 'y = Resize(a, b) z = Resize<mode="linear">(a, b)', IMAGES, floats(1, 1, 0.6, 0.7)),
        (11, 'y = Resize<coordinate_transformation_mode="tf_half_pixel_for_nn">(a, b, b, c)',
         IMAGES, NONE, ints(3, 4, 5, 9)),
        (13, 'y = Resize<coordinate_transformation_mode="asymmetric", nearest_mode="floor">(a, "", b)',
         real(3, 1, 10, 10), floats(1, 1, 0.6, 0.7)),
        (13, 'y = Resize<mode="linear", coordinate_transformation_mode="align_corners">(a, "", b)',
         IMAGES, floats(1, 1, 1.5, 0.6)),
        (15, 's = Shape<end=2>(a) t = Concat<axis=0>(s, b) y = Resize<mode="cubic">(a, "", "", t)',
         IMAGES, ints(9, 4)),
        (18, 'y = Resize<mode="linear", antialias=1, exclude_outside=1>(a, "", b)', IMAGES, floats(1, 1, 0.5, 0.4)),
        (16, 'y = GridSample<padding_mode="reflection">(a, b) z = GridSample<mode="bicubic">(a, b) '
             'w = GridSample<padding_mode="border", align_corners=1>(a, b)', IMAGES, real(3, 2, 3, 2)),
        (20, "y = AffineGrid(a, b) z = AffineGrid<align_corners=1>(a, b)", real(3, 2, 3), fed([3, 1, 4, 5])),
        (10, "y = RoiAlign<output_height=2, output_width=3>(a, b, c)",
         IMAGES, floats(0, 0, 5, 6.5, 1.2, 2, 2, 9).value.reshape(2, 4), fed([2, 0])),
    ],
    "recurrent": [
        (7, 'y, z = RNN<hidden_size=2, direction="reverse", activations=["LeakyRelu"], '
            "activation_alpha=[0.3]>(a, b, c, d, e)", STEPS, weights(1, 2, 4), weights(1, 2, 2), weights(1, 4), LENGTHS),
        (7, 'y, z = GRU<hidden_size=2, direction="bidirectional", linear_before_reset=1>(a, b, c, d, e, f)',
         STEPS, weights(2, 6, 4), weights(2, 6, 2), weights(2, 12), LENGTHS, real(2, 3, 2)),
        (14, 'y, z, w = LSTM<hidden_size=2, direction="bidirectional", clip=0.8>(a, b, c, d, e, "", "", f)',
         STEPS, weights(2, 8, 4), weights(2, 8, 2), weights(2, 16), LENGTHS, weights(2, 6)),
        (7, "y = LSTM<hidden_size=2, input_forget=1>(a, b, c)", STEPS, weights(1, 8, 4), weights(1, 8, 2)),
    ],
    "control": [
        (11, "y = If(b) <then_branch = p () => (float[] t) { t = Mul(a, c) }, "
             "else_branch = q () => (float[] u) { u = Concat<axis=1>(a, a) }>", ROWS, fed([flag], bool), weights(5))
        for flag in (True, False)
    ] + [
        (11, f'y, z = Loop(b, "", a) <body = {LOOP} {{ on = Identity(go) t = Mul(s, c) u = Sin(s) }}>',
         ROWS, fed(3), weights(5)),
        (13, f'y, z = Loop(b, "", a) <body = {LOOP} {{ on = Less(n, c) t = Sin(s) u = Cos(s) }}>',
         ROWS, scalar(5), scalar(2)),
        (13, f'y, z = Loop("", b, a) <body = {LOOP} {{ on = Less(n, c) t = Concat<axis=1>(s, a) '
             "u = ReduceMean<axes=[1]>(t) }>", ROWS, scalar(True, bool), fed(2)),
        (11, "y, z = Scan<num_scan_inputs=1, scan_input_axes=[1], scan_input_directions=[1], "
             f"scan_output_axes=[-1], body = g {ADDER}>(a, b)", real(3, 5), ROWS),
        (8, f'y, z = Scan<num_scan_inputs=1, body = g {ADDER}>("", a, b)', real(3, 5), ROWS),
        (11, "s = SplitToSequence<axis=1>(a) t = SequenceErase(s, b) u = SequenceAt(s, b) "
             "v = SequenceInsert(t, u, c) y = ConcatFromSequence<axis=1>(v) z = SequenceLength(t)",
         ROWS, fed(-2), fed(0)),
        (13, 'e = SequenceEmpty() q = Loop(b, "", e) <body = g (int64 n, bool go, seq(float[]) s) => '
             "(bool on, seq(float[]) t) { on = Identity(go) r = Gather<axis=1>(a, n) t = SequenceInsert(s, r) }> "
             "y = ConcatFromSequence<axis=-1, new_axis=1>(q)", ROWS, fed(3)),
        (17, "s = SplitToSequence<axis=2>(a, b) t = SequenceMap<body = g (float[] r) => (float[] u) "
             "{ u = Exp(r) }>(s) y = ConcatFromSequence<axis=2>(t)", ROWS, ints(2, 3)),
    ],
    "integers and signals": [
        (13, "y = QuantizeLinear(a, b) z = DequantizeLinear(y, b)", ROWS, floats(0.01, 0.02, 0.1, 1)),
        (11, "q, z, w = DynamicQuantizeLinear(a) y = MatMulInteger(q, b, w)", ROWS, Stored(octets(5, 2))),
        (10, "y = ConvInteger<pads=[1, 1, 1, 1]>(a, b, c)",
         octets(3, 200, 3, 3), Stored(octets(2, 200, 3, 3)), scalar(7, np.uint8)),
        (17, "y = DFT<onesided=1>(a, b) z = DFT<inverse=1>(y)", real(3, 500, 1) / 20, scalar(512)),
        (17, "y = STFT(a, b, c)", real(3, 20, 1), scalar(3), weights(8)),
    ],
}
# fmt: on


def cases():
    rows = [(area, row) for area, listed in ROWS_BY_AREA.items() for row in listed]
    return [pytest.param(row, id=f"{area}-{number}") for number, (area, row) in enumerate(rows)]


def assert_close(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        if theirs.dtype.kind == "f":
            np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=2e-5, strict=True)
        else:
            np.testing.assert_array_equal(ours, theirs, strict=True)


def loaded(model, feeds):
    result = df.onnx.load(model)
    return result, {result.inputs[name]: x for name, x in feeds.items()}


@pytest.mark.parametrize("row", cases())
def test_values_with_fixed_sizes(row):
    proto, feeds, expected = written(*row)
    model, feeds = loaded(proto, feeds)
    assert_close(Oracle().run(list(model.outputs.values()), feeds), expected)


@pytest.mark.parametrize("row", cases())
def test_values_and_gradients_with_symbolic_sizes_and_a_split(row):
    def varying(x):
        return range(x.ndim) if x.dtype.kind == "f" else ()

    proto, feeds, expected = written(*row, varying=varying)
    model, feeds = loaded(proto, feeds)
    outputs = list(model.outputs.values())
    assert_close(split_oracle([2, 1]).run(outputs, feeds), expected)
    if not any(word in row[1] for word in ("Quantize", "Hardmax")):
        assert_slope_is_the_gradient(model.inputs["a"], outputs, expected, feeds)


def assert_slope_is_the_gradient(x, outputs, values, feeds):
    random = np.random.default_rng(1)
    pairs = [(y, value) for y, value in zip(outputs, values, strict=True) if y.dtype.is_floating]
    if not (pairs and x.dtype.is_floating):
        return
    terms = [df.cast(y, df.float64) * random.normal(size=value.shape) for y, value in pairs]
    total, oracle = df.add_n([df.reduce_sum(term) for term in terms]), Oracle()
    (gradient,) = df.gradients(total, [x])
    gradient = oracle.run(df.convert_to_tensor(gradient), feeds)
    step = (3e-4 * random.normal(size=gradient.shape)).astype(np.float32)
    above, below = (oracle.run(total, feeds | {x: feeds[x] + sign * step}) for sign in (1, -1))
    size = np.linalg.norm(gradient * step)
    assert abs((above - below) / 2 - (gradient * step).sum()) <= 0.05 * size


def can_be_freed(case):
    _, text, a, *_ = case.values[0]
    return a.ndim > 1 and not any(x in text for x in ("NonZero", "NonMax", "Unique", "Sequence"))


@pytest.mark.parametrize("row", list(filter(can_be_freed, cases())))
def test_each_group_of_a_freed_batch_gets_its_own_values(row):
    proto, feeds, first = written(*row)
    joined = {k: x[::-1] for k, x in feeds.items() if x.ndim > 1 and len(x) == len(feeds["a"])}
    for name, x in feeds.items():
        if name not in joined:
            proto.graph.initializer.append(numpy_helper.from_array(x, name))
    second = on_onnxruntime(proto, joined)
    model = df.onnx.load(proto, dynamic_batch=True)
    both = {model.inputs[k]: np.concatenate([feeds[k], x]) for k, x in joined.items()}
    actual = Oracle().run(list(model.outputs.values()), both)
    for y, *pair in zip(actual, first, second, strict=True):
        if y.shape == pair[0].shape:
            y = np.stack([y, y])
        assert_close([y], [np.stack(pair).reshape(y.shape)])


@pytest.mark.parametrize(("opset", "share"), [(11, 1 / 12), (13, 1 / 4)])
def test_softmax_with_no_axis_follows_its_opset(opset, share):
    model, feeds = loaded(*written(opset, "y = Softmax(a)", np.zeros((2, 3, 4), np.float32))[:2])
    np.testing.assert_allclose(Oracle().run(model.outputs["y"], feeds), np.full((2, 3, 4), share))
