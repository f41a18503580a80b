"""The definitions of the convolution primitives, which every kernel is tested against."""

import numpy as np
import pytest

import dataflow as df
from dataflow.core.shapes import TensorType
from dataflow.primitives.convolution import Conv, ConvFilterGrad, ConvInputGrad
from dataflow.primitives.pooling import PoolTake, Unpool
from dataflow.primitives.window import Window
from tests.dataflow.oracle import Oracle

WINDOW = Window((2, 1), ((1, 2), (0, 3)), (1, 2))


def whole(rng, *shape):
    return rng.integers(-3, 4, shape).astype(np.float64)


@pytest.mark.parametrize(("groups", "before", "after"), [(3, 2, 4), (4, 1, 1), (2, 1, 3)])
def test_groups_are_convolved_apart_and_the_gradients_are_adjoint(groups, before, after):
    rng = np.random.default_rng(0)
    x, w = whole(rng, 2, 6, 5, groups * before), whole(rng, 3, 2, before, groups * after)
    y = Conv(WINDOW).evaluate(x, w)
    apart = map(Conv(WINDOW).evaluate, np.split(x, groups, 3), np.split(w, groups, 3))
    np.testing.assert_array_equal(y, np.concatenate(list(apart), 3))
    grad = whole(rng, *y.shape)
    to_x = ConvInputGrad(WINDOW, (6, 5), groups * before).evaluate(grad, w)
    to_w = ConvFilterGrad(WINDOW, (3, 2), before).evaluate(x, grad)
    assert np.vdot(to_x, x) == np.vdot(y, grad) == np.vdot(to_w, w)


def test_a_grouped_transposed_convolution_is_differentiable_with_sizes_unknown():
    rng = np.random.default_rng(1)
    arrays = whole(rng, 2, 4, 6, 6), whole(rng, 3, 2, 2, 6), whole(rng, 2, 6, 5, 4)
    with df.Graph().as_default():
        y, w, weights = (df.placeholder(df.float64, [None] * 4) for _ in arrays)
        total = df.reduce_sum(ConvInputGrad(WINDOW, (6, 5), 4)(y, w) * weights)
        feeds = dict(zip((y, w, weights), arrays, strict=True))
        value, to_y, to_w = Oracle().run([total, *df.gradients(total, [y, w])], feeds)
    assert np.vdot(to_y, arrays[0]) == value == np.vdot(to_w, arrays[1])


@pytest.mark.parametrize(
    ("primitive", "first", "filters", "cause"),
    [
        (Conv(Window()), (1, 4, 4, 5), (1, 1, 2, 4), "must be a multiple"),
        (Conv(Window()), (1, 4, 4, 6), (1, 1, 2, 4), "3 equal groups"),
        (ConvInputGrad(Window(), (4, 4)), (1, 3, 4, 5), (1, 1, 2, 5), r"gives \[1,4,4,5\], not"),
    ],
)
def test_shapes_that_do_not_fit_are_refused(primitive, first, filters, cause):
    with pytest.raises(ValueError, match=cause):
        primitive.infer(TensorType(df.float32, first), TensorType(df.float32, filters))


@pytest.mark.parametrize(
    ("primitive", "shapes"),
    [
        (ConvFilterGrad(Window(), (2, 2)), [(1, 4, 4, 3), (1, 9, 9, 5)]),
        (ConvFilterGrad(Window(), (2, 2), 2), [(1, 4, 4, 3), (1, 3, 3, 5)]),
        (ConvInputGrad(Window(), (4,)), [(1, 3, 3, 5), (2, 2, 3, 5)]),
        (Unpool(Window((2, 2)), (2, 2), (9, 9)), [(1, 2, 2, 3)]),
        (Unpool(Window((2, 2)), (2, 2), (4, 4)), [(1, 2, 2, 3), (1, 2, 2, 3)]),
        (PoolTake(Window((2, 2)), (2, 2)), [(1, 4, 4, 3), (1, 1, 1, 3)]),
    ],
)
def test_a_gradients_operands_must_agree(primitive, shapes):
    with pytest.raises(df.errors.InvalidArgumentError):
        primitive.infer(*(TensorType(df.float32, shape) for shape in shapes))


@pytest.mark.parametrize("kind", ["forward", "transposed", "max-pool's gradient"])
def test_float16_taps_are_added_in_float32_where_no_device_is_involved(kind):
    """A running float16 sum of ones stops at 2048."""
    taps = 2100
    row, filters = df.ones([1, 1, taps, 1], df.float16), df.ones([1, taps, 1, 1], df.float16)
    peaked = df.pad(row[:, :, :1], [[0, 0], [0, 0], [taps - 1, taps - 1], [0, 0]])
    if kind == "forward":
        sums = df.nn.conv2d(row, filters, 1, "VALID")
    elif kind == "transposed":
        sums = df.nn.conv2d_transpose(row, filters, peaked.shape, 1, "VALID")
    else:
        (sums,) = df.gradients(df.nn.max_pool(peaked, [1, taps], 1, "VALID"), peaked)
    initial = Oracle().run(df.Variable(df.reduce_max(sums)))
    assert initial == taps and initial.dtype == np.float16
