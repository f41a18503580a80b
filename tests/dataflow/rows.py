"""One row for each op: how to build it, what NumPy says that it gives, and inputs to try."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

import dataflow as df
from tests.dataflow.oracle import Oracle


def batched(shape):
    return (None, *shape[1:]) if shape else ()


@dataclass(frozen=True)
class Input:
    shape: tuple[int, ...]
    low: float = -2
    high: float = 2
    dtype: type | None = None  # None for whichever float type the test uses

    def sample(self, rng, floats):
        values = rng.uniform(self.low, self.high, self.shape)
        if self.dtype is None:
            return values.astype(floats)
        return np.asarray(values > 0 if self.dtype is bool else np.floor(values), self.dtype)


@dataclass(frozen=True)
class Row:
    name: str
    build: Callable
    numpy: Callable
    inputs: tuple[Input, ...]

    def arrays(self, floats=np.float32):
        rng = np.random.default_rng(zlib.crc32(self.name.encode()))
        return [spec.sample(rng, floats) for spec in self.inputs]

    def built(self, floats=np.float32, shape_of=batched):
        """The op on new placeholders, and the feeds for them."""
        feeds = {df.placeholder(a.dtype, shape_of(a.shape)): a for a in self.arrays(floats)}
        return self.build(*feeds), feeds

    def __str__(self):
        return self.name


def real(*shape):
    return Input(shape)


def positive(*shape):
    return Input(shape, 0.3, 3)


def ints(*shape, low=-9, high=9, dtype=np.int32):
    return Input(shape, low, high, dtype)


def flags(*shape):
    return Input(shape, dtype=bool)


def row(name, build, numpy, *inputs):
    return Row(name, build, numpy, inputs)


def both(name, function, *inputs):
    """A row whose function works on tensors and on arrays alike."""
    return Row(name, function, function, inputs)


def named(name, numpy, *inputs, **arguments):
    """A row for `df.<name>`. Whatever follows a space only tells rows apart."""
    op = df
    for part in name.split()[0].split("."):
        op = getattr(op, part)
    return Row(name, lambda *xs: op(*xs, **arguments), numpy, inputs)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def softmax(x, axis=-1):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


def windows(x, taps, strides, pads, dilations=(1, 1)):
    """[batch, row, column, channel, tap row, tap column], with NaN for padding."""
    padded = np.pad(x, ((0, 0), *pads, (0, 0)), constant_values=np.nan)
    reach = [(tap - 1) * dilation + 1 for tap, dilation in zip(taps, dilations, strict=True)]
    view = np.lib.stride_tricks.sliding_window_view(padded, reach, axis=(1, 2))
    return view[:, :: strides[0], :: strides[1], :, :: dilations[0], :: dilations[1]]


def conv(strides, pads, dilations=(1, 1)):
    def convolve(x, w):
        patches = np.nan_to_num(windows(x, w.shape[:2], strides, pads, dilations))
        return np.einsum("nhwcij,ijco->nhwo", patches, w)

    return convolve


def pool(combine, taps, strides, pads):
    return lambda x: combine(windows(x, taps, strides, pads), axis=(4, 5))


def normalized(x, offset, scale):
    return df.nn.batch_normalization(x, *df.nn.moments(x, [0, 1]), offset, scale, 1e-3)


NO_PADS = ((0, 0), (0, 0))
M = real(5, 19)

ROWS = [
    *(
        named(name, numpy, M)
        for name, numpy in {
            "negative": np.negative,
            "abs": np.abs,
            "sign": np.sign,
            "floor": np.floor,
            "ceil": np.ceil,
            "round": np.rint,
            "square": np.square,
            "exp": np.exp,
            "expm1": np.expm1,
            "sin": np.sin,
            "cos": np.cos,
            "tanh": np.tanh,
            "sigmoid": sigmoid,
            "nn.tanh": np.tanh,
            "nn.sigmoid": sigmoid,
            "identity": np.array,
            "convert_to_tensor": np.array,
            "zeros_like": np.zeros_like,
            "ones_like": np.ones_like,
            "transpose": np.transpose,
            "shape": lambda x: np.int32(x.shape),
            "size": lambda x: np.int32(x.size),
            "nn.relu": lambda x: np.maximum(x, 0),
            "nn.elu": lambda x: np.where(x > 0, x, np.expm1(x)),
            "nn.leaky_relu": lambda x: np.maximum(x, x / 5),
            "nn.softplus": lambda x: np.log1p(np.exp(x)),
            "nn.softmax": softmax,
            "nn.log_softmax": lambda x: np.log(softmax(x)),
            "nn.l2_loss": lambda x: (x * x).sum() / 2,
        }.items()
    ),
    *(
        named(name, numpy, positive(5, 19))
        for name, numpy in {
            "sqrt": np.sqrt,
            "rsqrt": lambda x: x**-0.5,
            "reciprocal": np.reciprocal,
            "log": np.log,
            "log1p": np.log1p,
        }.items()
    ),
    *(
        named(name, numpy, real(5, 1, 9), real(3, 1))
        for name, numpy in {
            "add": np.add,
            "subtract": np.subtract,
            "multiply": np.multiply,
            "maximum": np.maximum,
            "minimum": np.minimum,
            "squared_difference": lambda a, b: (a - b) ** 2,
        }.items()
    ),
    *(
        named(name, numpy, ints(5, 19, low=0, high=3), ints(19, low=0, high=3))
        for name, numpy in {
            "equal": np.equal,
            "not_equal": np.not_equal,
            "less": np.less,
            "greater": np.greater,
            "less_equal": np.less_equal,
            "greater_equal": np.greater_equal,
            "pow ints": np.power,
        }.items()
    ),
    *(
        named(name, getattr(np, name), flags(5, 19), flags(5, 1))
        for name in ("logical_and", "logical_or", "logical_xor")
    ),
    named("logical_not", np.logical_not, flags(5, 19)),
    named("nn.relu6", lambda x: np.clip(x, 0, 6), Input((5, 19), -3, 9)),
    named("divide", np.divide, M, positive(5, 1)),
    named("divide ints", np.divide, ints(5, 3), ints(3, low=1)),
    named("floordiv", lambda a, b: np.floor(a / b), M, positive(19)),
    named("floormod", np.mod, M, positive(19)),
    named("floordiv ints", np.floor_divide, ints(5, 19), ints(19, high=0)),
    named("floormod ints", np.mod, ints(5, 19, dtype=np.int64), ints(19, low=1, dtype=np.int64)),
    named("pow", np.power, positive(5, 19), real(19)),
    named("multiply wraps", np.multiply, *[ints(5, 19, low=-128, high=128, dtype=np.int8)] * 2),
    named("subtract wraps", np.subtract, *[ints(5, 19, low=0, high=999, dtype=np.uint16)] * 2),
    named("cast", lambda x: x.astype(np.int16), M, dtype=df.int16),
    named(
        "cast saturates",
        lambda x: x.clip(0, 255).astype(np.uint8),
        Input((5, 19), -300, 600),
        dtype=df.uint8,
    ),
    named("cast to bool", lambda x: x != 0, ints(5, 19, low=-1, high=2), dtype=df.bool),
    named("cast from bool", np.float32, flags(5, 19), dtype=df.float32),
    named("where", np.where, flags(5, 19), M, M),
    named(
        "where rows", lambda c, a, b: np.where(c[:, None], a, b), flags(5), real(5, 5), real(5, 5)
    ),
    named("where_v2", np.where, flags(5), real(5, 5), real(5, 1)),
    named("clip_by_value", lambda x: x.clip(-1, 0.5), M, clip_value_min=-1, clip_value_max=0.5),
    named("ensure_shape", np.array, M, shape=[5, None]),
    named("placeholder_with_default", np.array, M, shape=[None, 19]),
    row("add_n", lambda *xs: df.add_n(xs), lambda *xs: sum(xs), M, M, M),
    both("operators", lambda a, b: (2 - a) * b / (1 + abs(b)) ** 2 + -(a**3) - 2**a, M, M),
    both("comparisons", lambda a, b: (a > b) & ~(a <= 0) | (b >= 1) ^ (a < 1), M, M),
    both("integer operators", lambda a: a // 4 + 2 * (a % -3), ints(5, 19)),
    *(
        named(
            f"reduce_{name} {axis}",
            lambda x, f=numpy, axis=axis: f(x, axis),
            real(5, 3, 4),
            axis=axis,
        )
        for name, numpy in {"sum": np.sum, "mean": np.mean, "max": np.max, "min": np.min}.items()
        for axis in (None, 0, -1, (0, 2))
    ),
    named(
        "reduce_sum kept", lambda x: x.sum(1, keepdims=True), real(5, 3, 4), axis=1, keepdims=True
    ),
    named("reduce_sum of no axes", np.array, M, axis=[]),
    named("reduce_prod", lambda x: x.prod(0), real(5, 3), axis=0),
    named("reduce_mean ints", lambda x: np.int32(np.trunc(x.mean(0))), ints(5, 19), axis=0),
    named("reduce_all", lambda x: x.all(0), flags(3, 19), axis=0),
    named("reduce_any", lambda x: x.any(1), flags(9, 2), axis=1),
    named("reduce_logsumexp", lambda x: np.log(np.exp(x).sum(0)), M, axis=0),
    named("argmax", lambda x: x.argmax(0), ints(5, 19, low=0, high=3)),
    named("argmin", lambda x: np.int32(x.argmin(-1)), M, axis=-1, output_type=df.int32),
    named("matmul", np.matmul, real(5, 7), real(7, 19)),
    named("matmul a", lambda a, b: a.T @ b, real(7, 5), real(7, 3), transpose_a=True),
    named("matmul b", lambda a, b: a @ b.T, real(5, 7), real(3, 7), transpose_b=True),
    named(
        "matmul ab",
        lambda a, b: a.T @ b.T,
        real(7, 5),
        real(3, 7),
        transpose_a=True,
        transpose_b=True,
    ),
    named("matmul batched", np.matmul, real(5, 1, 2, 3), real(2, 3, 4)),
    named("matmul tall", np.matmul, real(5, 2, 3), real(3, 4)),
    both("matmul ints", lambda a, b: a @ b, ints(5, 7), ints(7, 3)),
    named("reshape", lambda x: x.reshape(-1, 2, 3), real(5, 12), shape=[-1, 2, 3]),
    named("reshape across rows", lambda x: x.reshape(2, -1), real(5, 4), shape=[2, -1]),
    row(
        "reshape by shape",
        lambda x: df.reshape(x, [df.shape(x)[0] * 3, -1]),
        lambda x: x.reshape(15, 4),
        real(5, 3, 4),
    ),
    named("expand_dims", lambda x: x[..., None], M, axis=-1),
    named("squeeze", np.squeeze, real(5, 1, 3, 1), axis=[1, -1]),
    named("transpose 3", lambda x: x.transpose(1, 2, 0), real(5, 3, 4), perm=[1, 2, 0]),
    named("broadcast_to", lambda x: np.broadcast_to(x, (2, 5, 3)), real(5, 1), shape=[2, 5, 3]),
    named("tile", lambda x: np.tile(x, (2, 3)), real(5, 2), multiples=[2, 3]),
    named("pad", lambda x: np.pad(x, [(0, 0), (2, 1)]), M, paddings=[[0, 0], [2, 1]]),
    named(
        "pad with value",
        lambda x: np.pad(x, 1, constant_values=7),
        real(5, 3),
        paddings=[[1, 1]] * 2,
        constant_values=7,
    ),
    named("slice", lambda x: x[1:, 2:5], M, begin=[1, 2], size=[-1, 3]),
    row(
        "concat",
        lambda *xs: df.concat(xs, -1),
        lambda *xs: np.hstack(xs),
        M,
        real(5, 0),
        real(5, 2),
    ),
    row(
        "concat rows",
        lambda *xs: df.concat(xs, 0),
        lambda *xs: np.vstack(xs),
        real(5, 3),
        real(2, 3),
    ),
    row("stack", lambda *xs: df.stack(xs, 1), lambda *xs: np.stack(xs, 1), M, M),
    both("subscript", lambda x: x[:, ::-2, None, -1], real(5, 7, 3)),
    both("subscript rows", lambda x: x[-2:0:-1, ..., 1:99], real(5, 2, 3)),
    both("subscript by tensor", lambda x, i: x[:, i], M, ints(low=-5, high=0)),
    row("subscript by size", lambda x: x[: df.shape(x)[0] // 2], lambda x: x[:2], M),
    named("gather", lambda t, i: t[i], real(7, 3), ints(5, 2, low=0, high=7)),
    named(
        "gather axis",
        lambda t, i: t[:, i],
        real(5, 4, 3),
        ints(6, low=0, high=4, dtype=np.int64),
        axis=1,
    ),
    named(
        "one_hot",
        lambda i: np.float32(i[:, None] == np.arange(4)),
        ints(9, low=-1, high=5),
        depth=4,
    ),
    named(
        "one_hot axis",
        lambda i: np.int32(np.where(i == np.arange(4)[:, None], 5, -1)),
        ints(9, low=0, high=4),
        depth=4,
        on_value=5,
        off_value=-1,
        axis=0,
    ),
    row("range", lambda x: df.range(df.shape(x)[0], -3, -2), lambda x: np.int32([5, 3, 1, -1]), M),
    row("range floats", lambda: df.range(0.5, 2, 0.4), lambda: np.float32([0.5, 0.9, 1.3, 1.7])),
    row("fill", lambda x, v: df.fill(df.shape(x), v), np.full_like, M, real()),
    row("zeros", lambda: df.zeros([2, 3], df.int64), lambda: np.zeros((2, 3), np.int64)),
    row("ones", lambda: df.ones(3), lambda: np.ones(3, np.float32)),
    row(
        "constant",
        lambda: df.constant([1, 2, 3, 4], shape=[2, 2]),
        lambda: np.int32([[1, 2], [3, 4]]),
    ),
    named("nn.bias_add", np.add, M, real(19)),
    named(
        "nn.bias_add channels first",
        lambda x, b: x + b[:, None],
        real(5, 3, 3),
        real(3),
        data_format="NCW",
    ),
    row("transpose by range", lambda x: df.transpose(x, df.range(1, -1, -1)), np.transpose, M),
    named("nn.softmax rows", lambda x: softmax(x, 0), M, axis=0),
    row(
        "nn.softmax_cross_entropy_with_logits",
        lambda y, x: df.nn.softmax_cross_entropy_with_logits(labels=df.one_hot(y, 19), logits=x),
        lambda y, x: -np.log(softmax(x))[np.arange(5), y],
        ints(5, low=0, high=19),
        M,
    ),
    named(
        "nn.softmax_cross_entropy_with_logits_v2",
        lambda y, x: -(y * np.log(softmax(x))).sum(1),
        positive(5, 19),
        M,
    ),
    row(
        "nn.sparse_softmax_cross_entropy_with_logits",
        lambda y, x: df.nn.sparse_softmax_cross_entropy_with_logits(labels=y, logits=x),
        lambda y, x: -np.log(softmax(x))[np.arange(5), y],
        ints(5, low=0, high=19),
        M,
    ),
    row(
        "nn.sigmoid_cross_entropy_with_logits",
        lambda y, x: df.nn.sigmoid_cross_entropy_with_logits(labels=y, logits=x),
        lambda y, x: -y * np.log(sigmoid(x)) - (1 - y) * np.log(sigmoid(-x)),
        Input((5, 3), 0, 1),
        real(5, 3),
    ),
    row(
        "nn.moments",
        lambda x: df.stack(df.nn.moments(x, [0])),
        lambda x: np.stack([x.mean(0), x.var(0)]),
        M,
    ),
    row(
        "nn.batch_normalization",
        normalized,
        lambda x, b, s: s * (x - x.mean((0, 1))) / np.sqrt(x.var((0, 1)) + 1e-3) + b,
        real(5, 2, 3),
        real(3),
        real(3),
    ),
    named(
        "nn.conv2d",
        conv((1, 1), ((1, 1), (1, 1))),
        real(3, 5, 4, 2),
        real(3, 3, 2, 3),
        strides=1,
        padding="SAME",
    ),
    named(
        "nn.conv2d strided",
        conv((2, 3), ((0, 1), (0, 1))),
        real(3, 6, 7, 1),
        real(3, 2, 1, 2),
        strides=[1, 2, 3, 1],
        padding="SAME",
    ),
    named(
        "nn.conv2d dilated",
        conv((1, 2), NO_PADS, (2, 1)),
        real(3, 6, 5, 2),
        real(2, 2, 2, 1),
        strides=[1, 2],
        padding="VALID",
        dilations=[2, 1],
    ),
    named(
        "nn.conv2d channels first",
        lambda x, w: conv((1, 1), ((2, 0), (0, 1)))(x.transpose(0, 2, 3, 1), w).transpose(
            0, 3, 1, 2
        ),
        real(3, 2, 4, 3),
        real(2, 2, 2, 3),
        strides=1,
        padding=[[0, 0], [0, 0], [2, 0], [0, 1]],
        data_format="NCHW",
    ),
    named(
        "nn.max_pool",
        pool(np.nanmax, (2, 2), (2, 2), NO_PADS),
        real(3, 5, 4, 3),
        ksize=2,
        strides=2,
        padding="VALID",
    ),
    named(
        "nn.max_pool overlapping",
        pool(np.nanmax, (3, 2), (2, 1), ((1, 1), (0, 1))),
        Input((3, 5, 4, 2), -3, -1),
        ksize=[1, 3, 2, 1],
        strides=[1, 2, 1, 1],
        padding="SAME",
    ),
    named(
        "nn.avg_pool",
        pool(np.nanmean, (3, 3), (2, 2), ((1, 1), (0, 1))),
        real(3, 5, 4, 2),
        ksize=3,
        strides=2,
        padding="SAME",
    ),
    named(
        "nn.avg_pool valid",
        pool(np.nanmean, (2, 2), (1, 1), NO_PADS),
        real(3, 4, 3, 2),
        ksize=2,
        strides=1,
        padding="VALID",
    ),
    both("empty doubled", lambda x: x * 2, real(0, 3)),
    named("reduce_sum empty", lambda x: x.sum(0), real(0, 3), axis=0),
    named("reduce_max empty", lambda x: x.max(0, initial=-np.inf), real(0, 3), axis=0),
    named("matmul empty", np.matmul, real(3, 0), real(0, 2)),
]


def derivatives(result, feeds):
    """A row's gradients for its float inputs, then the gradients of those, as dense tensors.

    Each is weighted by a new placeholder, whose value is added to `feeds`.
    """
    weights = []
    firsts = _gradients([result], list(feeds), feeds, weights)
    return firsts + _gradients(firsts, weights[:1], feeds, weights)


def _gradients(ys, xs, feeds, weights):
    ys = [y for y in ys if y.dtype.is_floating]
    if not ys or not xs:
        return []
    rng = np.random.default_rng(0)
    arrays = [rng.uniform(-1, 1, np.shape(y)).astype(y.dtype) for y in Oracle().run(ys, feeds)]
    fresh = {df.placeholder(a.dtype, batched(a.shape)): a for a in arrays}
    feeds.update(fresh)
    weights.extend(fresh)
    found = df.gradients(ys, xs, grad_ys=list(fresh))
    return [df.convert_to_tensor(grad) for grad in found if grad is not None]
