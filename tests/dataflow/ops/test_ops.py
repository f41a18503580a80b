"""Corners of ops and gradients that the op table cannot express."""

import numpy as np
import pytest

import dataflow as df


@pytest.mark.parametrize("values", [[0.0, 2, 3], [0.0, 0, 3], [0.0, 0, 0]])
def test_a_product_has_its_derivatives_at_zeros(values, run):
    x = df.constant(values)
    (grad,) = df.gradients(df.reduce_prod(x), x)
    (second,) = df.gradients(grad[0], x)
    a, b, c = values
    assert run(grad).tolist() == [b * c, a * c, a * b]
    assert run(second).tolist() == [0, c, b]


def test_ties_share_a_reduction_and_go_first_in_a_pool(run):
    x = df.ones([1, 2, 2, 1])
    shared, first = (
        df.gradients(y, x)[0] for y in (df.reduce_max(x), df.nn.max_pool(x, 2, 2, "SAME"))
    )
    assert run(shared).ravel().tolist() == [0.25] * 4
    assert run(first).ravel().tolist() == [1, 0, 0, 0]


def test_gradients_stop_where_asked(run):
    x = df.constant(3.0)
    y = x * x
    assert run(df.gradients(df.stop_gradient(y) * x, x)) == [9]
    assert run(df.gradients(y * x, [x, y], stop_gradients=[y])) == [9, 3]
    assert run(df.gradients(y, x, grad_ys=2.0)) == [12]


def test_a_placeholder_of_unknown_rank_trains(run):
    x, y, w = df.placeholder("float"), df.placeholder("float"), df.Variable(0.0)
    loss = df.reduce_mean(df.reduce_sum(df.pow(df.nn.dropout(x, 1.0) * w - y, 2), axis=-1))
    step = df.train.GradientDescentOptimizer(0.05).minimize(loss)
    for _ in range(30):
        run(step, {x: [[1, 2]], y: [[3, 6]]})
    assert run(w) == pytest.approx(3)


def test_a_masked_class_adds_nothing_to_the_cross_entropy(run):
    logits = df.constant([[0, 0, -np.inf]], df.float32)
    dense = df.nn.softmax_cross_entropy_with_logits(labels=[[1.0, 0, 0]], logits=logits)
    sparse = df.nn.sparse_softmax_cross_entropy_with_logits(labels=[0], logits=logits)
    for loss in dense, sparse:
        assert run(loss) == pytest.approx(np.log(2))
        assert run(df.gradients(loss, logits)[0]).tolist() == [[-0.5, 0.5, 0]]


def test_an_embeddings_gradient_stays_sparse_through_the_clippers(run):
    table = df.Variable(np.ones((9, 2), np.float32))
    (grad,) = df.gradients(df.nn.embedding_lookup(table, [[1, 4]], max_norm=9) * 3, table)
    (clipped,), norm = df.clip_by_global_norm([grad], 3)
    for sparse in clipped, df.clip_by_norm(grad, 3), df.scalar_mul(0.5, grad):
        found = run(sparse)
        assert (found.indices.tolist(), found.values.tolist()) == ([1, 4], [[1.5, 1.5]] * 2)
    assert run(norm) == 6


def test_an_infinite_global_norm_spoils_every_tensor(run):
    clipped, _ = df.clip_by_global_norm([[np.inf], [1.0]], 1)
    assert np.isnan(run(clipped)).all()


def test_einsum_multiplies_a_chain_in_a_cheap_order(graph):
    df.einsum("ij,jk,k->i", df.ones([50, 60]), df.ones([60, 70]), df.ones([70]))
    assert [50, 70] not in [x.shape for op in graph.get_operations() for x in op.outputs]


def test_digamma_has_no_value_at_its_poles(run):
    np.testing.assert_equal(run(df.digamma([0.0, -1, -7])), [-np.inf, np.nan, np.nan])


MISTAKES = {
    "does not split evenly into 4": lambda x: df.split(x, 4, 1),
    "the pieces add up to 5": lambda x: df.split(x, [2, 3], 1),
    "not inside an axis": lambda x: df.pad(x, [[0, 0], [6, 0]], "REFLECT"),
    "labelled 'j' have the sizes 6 and 2": lambda x: df.einsum("ij,ji->", x, x),
    "must name each label": lambda x: df.einsum("ij->ik", x),
    "is not an equation": lambda x: df.einsum("i.j", x),
    "summed axes have the sizes": lambda x: df.tensordot(x, x, [[0, 1], [1, 0]]),
    "square matrices, not 2 by 6": df.linalg.det,
    "not invertible": lambda x: df.linalg.inv(x[:, :2]),
    "is not invertible": lambda x: df.linalg.triangular_solve(x[:, :2] * 0, x),
    "not positive definite": lambda x: df.cholesky(-x[:, :2]),
    "depth, 6, is no multiple of 4": lambda x: df.depth_to_space(x[None, None], 2),
    "but a float64 takes 2": lambda x: df.bitcast(x, df.float64),
    "have the losses' rank": lambda x: df.losses.mean_squared_error(x, x, x[0]),
    "differ": lambda x: df.losses.mean_squared_error(x[:, :1], x),
    "has 6 heads": lambda x: df.nn.dot_product_attention(
        x[None, :, :, None], *[x[None, :, :4, None]] * 2
    ),
    "6 channels, but the filters take 3": lambda x: df.nn.depthwise_conv2d(
        x[None, None], df.ones([1, 1, 3, 2]), 1, "SAME"
    ),
    "a batch of 3": lambda x: df.nn.conv1d_transpose(x[None], df.ones([1, 1, 6]), [3, 2, 1], 1),
    "`strides` takes a positive": lambda x: df.nn.max_pool1d(x[None], 1, [2, 1, 1], "SAME"),
}


@pytest.mark.parametrize("shape", [(2, 6), (None, None)], ids=str)
@pytest.mark.parametrize("cause", MISTAKES)
def test_a_mistake_is_named_whether_or_not_sizes_are_known(cause, shape, run):
    x = df.placeholder(df.float32, shape)
    with pytest.raises(df.errors.InvalidArgumentError, match=cause):
        run(MISTAKES[cause](x), {x: np.ones((2, 6))})


def test_a_size_or_a_position_that_would_wrap_is_refused(run):
    with pytest.raises(ValueError, match="int32 cannot hold 4,294,967,296"):
        run(df.size(df.zeros([1 << 16, 1 << 16])))
    x = df.placeholder(df.float32, [None])
    for position in (df.argmax(x, output_type=df.int8), df.math.top_k(x, index_type=df.int8)[1]):
        assert run(position, {x: np.arange(100)}) == 99
        with pytest.raises(ValueError, match="int8 cannot hold"):
            run(position, {x: np.arange(300)})
    with pytest.raises(ValueError, match="uint8 cannot hold 256"):
        df.arg_min(df.zeros([257]), 0, df.uint8)


@pytest.mark.parametrize(("dtype", "value"), [(np.uint8, 200), (np.int8, -100), (np.float16, 3)])
def test_a_segments_mean_does_not_overflow_its_type(dtype, value, run):
    data, ids = np.full(70_225, value, dtype), np.zeros(70_225, np.int32)
    sorted_mean, mean = run([df.segment_mean(data, ids), df.unsorted_segment_mean(data, ids, 2)])
    assert (sorted_mean.dtype, sorted_mean.tolist(), mean.tolist()) == (dtype, [value], [value, 0])
    if dtype is np.float16:
        assert run(df.unsorted_segment_sqrt_n(data, ids, 1)).tolist() == [3 * 265]


def test_float16_steps_are_counted_in_float32(run):
    zero, one, step = np.float16([0, 1, 2**-17])
    spaced, counted = run([df.linspace(zero, one, 2**17 + 1), df.range(zero, one, step)])
    expected = np.linspace(0, 1, 2**17 + 1).astype(np.float16)
    np.testing.assert_array_equal(spaced, expected, strict=True)
    np.testing.assert_array_equal(counted, expected[:-1], strict=True)


@pytest.mark.parametrize(("dtype", "low"), [(df.float16, 1), (df.float32, 10_000)])
def test_a_uniform_draw_is_never_its_upper_end(dtype, low, run):
    drawn = run(df.random_uniform([20_000], low, low + 1, dtype, seed=0))
    assert low <= drawn.min() and low + 0.99 < drawn.max() < low + 1


def test_a_cast_of_pythons_floats_does_not_pass_through_float32(run):
    assert run(df.cast(20240101.0, df.int64)) == 20240101
    assert run(df.cast([[20240101.5, -1e30]], df.int32)).tolist() == [[20240101, -(2**31)]]
    assert run(df.cast([0.1, 2], df.float64)).tolist() == [0.1, 2]


def test_the_gaps_of_a_masked_array_are_never_read_as_numbers(run):
    x = df.placeholder(df.float64, [2])
    assert run(x + 1, {x: np.ma.masked_equal([1.0, 2], -9999)}).tolist() == [2, 3]
    with pytest.raises(ValueError, match="filled"):
        run(x + 1, {x: np.ma.masked_equal([1.0, -9999], -9999)})
