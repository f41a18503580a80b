"""What a script written for TensorFlow meets, beyond the values of ops."""

import inspect
import logging
from operator import attrgetter

import numpy as np
import pytest

import dataflow as df
from tests.dataflow.oracle import Oracle
from tests.dataflow.rows.row import tensorflow
from tests.dataflow.test_table import public_ops


def old_script(tf, images, labels):
    """A model in the idiom of 2017."""
    x, y = tf.placeholder("float", [None, 36]), tf.placeholder(tf.int64)
    keep_prob = tf.placeholder_with_default(1.0, [])
    y.set_shape([None])

    def weights(name, shape):
        start = np.random.default_rng(len(name)).normal(size=shape) / 3
        return tf.get_variable(name, shape, initializer=tf.constant_initializer(start))

    with tf.variable_scope("model", reuse=tf.AUTO_REUSE):
        net = tf.expand_dims(tf.reshape(x, [-1, 6, 6]), dim=3)
        net = tf.nn.conv2d(
            net, weights("conv", [3, 3, 1, 4]), [1, 1, 1, 1], "SAME", use_cudnn_on_gpu=True
        )
        net = tf.nn.max_pool(tf.nn.lrn(tf.nn.relu(net), 1), [1, 3, 3, 1], [1, 2, 2, 1], "SAME")
        left, right = tf.split(net, 2, axis=3)
        net = tf.nn.dropout(left * tf.sigmoid(right), keep_prob=keep_prob)
        width = int(np.prod(net.get_shape().as_list()[1:]))
        logits = tf.nn.xw_plus_b(
            tf.reshape(net, [-1, width]), weights("dense", [width, 3]), weights("b", [3])
        )
    tf.losses.sparse_softmax_cross_entropy(y, logits)
    tf.losses.add_loss(tf.reduce_mean(tf.reduce_sum(tf.div(logits, 9.0) ** 2, reduction_indices=1)))
    loss = tf.losses.get_total_loss()
    accuracy = tf.reduce_mean(tf.to_float(tf.equal(tf.argmax(logits, dimension=1), y)))
    variables = tf.trainable_variables()
    grads, norm = tf.clip_by_global_norm(tf.gradients(loss, variables), 0.5)
    with tf.control_dependencies([loss, accuracy, norm]):
        step = tf.train.MomentumOptimizer(0.3, 0.9).apply_gradients(zip(grads, variables))  # noqa: B905
    return [loss, accuracy, norm, step], {x: images, y: labels}


def test_an_old_script_trains_as_it_does_in_tensorflow():
    import dataflow.compat.v1 as ours

    rng, tf = np.random.default_rng(0), tensorflow()
    data = rng.normal(size=(8, 36)), rng.integers(3, size=8)
    step, oracle = old_script(ours, *data), Oracle()
    actual = [oracle.run(*step)[:3] for _ in range(5)]
    with tf.Graph().as_default(), tf.Session() as session:
        step = old_script(tf, *data)
        session.run(tf.global_variables_initializer())
        expected = [session.run(*step)[:3] for _ in range(5)]
    np.testing.assert_allclose(actual, expected, rtol=1e-4)


def test_positional_arguments_come_in_tensorflows_order():
    def positional(function):
        parameters = inspect.signature(function).parameters.values()
        return [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]

    compared, differing = 0, []
    for name, op in public_ops():
        try:
            theirs = positional(attrgetter(name)(tensorflow()))
        except (AttributeError, ValueError):
            continue
        compared += 1
        theirs, ours = [op._spellings.get(each) or each for each in theirs], positional(op)
        # Nobody passes a name by position after an argument that is newer than the script.
        pairs = zip(ours, theirs, strict=False)
        if any(a != b and a != "name" and (a in theirs or b in ours) for a, b in pairs):
            differing.append(name)
    assert compared > 300
    assert differing == []


def test_two_spellings_of_one_argument_are_refused():
    with pytest.raises(TypeError, match="`dim` is another name for `axis`"):
        df.nn.softmax([1.0], axis=0, dim=0)


def test_sizes_have_values_and_unknown_ones_do_on_request(run):
    x = df.placeholder(df.float32, [None, 2, 3])
    assert (x.shape[0], x.shape[1].value, x.shape.dims[0].value) == (None, 2, None)
    df.disable_v2_behavior()
    try:
        assert [size.value for size in x.get_shape()] == [None, 2, 3]
        assert df.placeholder(df.int32, [x.shape[0], x.shape[1] * 2]).shape == [None, 4]
        flat = df.reshape(df.nn.softmax(x), [-1, x.shape[1] * x.shape[2]])
        assert run(flat, {x: np.ones((4, 2, 3))}).shape == (4, 6)
    finally:
        df.enable_v2_tensorshape()
    assert x.shape[0] is None


def test_shapes_merge_and_join():
    shape = df.TensorShape([None, 2])
    assert shape.merge_with([5, None]) + [3] == [5, 2, 3]  # noqa: RUF005
    assert df.TensorShape(None).with_rank(2).is_compatible_with(shape)
    assert not shape.is_compatible_with([2])
    with pytest.raises(ValueError, match="fewer than 3"):
        shape.with_rank_at_least(3)


def test_static_values():
    x = df.placeholder(df.float32, [None, 4])
    assert df.get_static_value(df.shape(x)[1] * 2) == 8
    assert df.get_static_value(df.shape(x)) is None


def test_a_scripts_messages_follow_its_verbosity(caplog):
    df.logging.set_verbosity(df.logging.INFO)
    df.logging.info("step %d", 3)
    df.logging.debug("hidden")
    df.logging.set_verbosity(logging.NOTSET)
    assert caplog.messages == ["step 3"]


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("GradientTape", "df.gradients"),
        ("train.string_input_producer", "df.data"),
        ("nn.embedding_lookup_sparse", "no sparse"),
        ("reduce_std", "df.math.reduce_std"),
        ("linalg.choleski", "nearest names are cholesky"),
        ("math.bessel_i0", "docs/reference.md"),
        ("dtypes.qint8", "int8|reference"),
    ],
)
def test_a_name_that_is_missing_says_so_and_points_elsewhere(name, advice):
    with pytest.raises(AttributeError, match=f"TensorFlow.*not implemented here.*({advice})"):
        attrgetter(name)(df)
