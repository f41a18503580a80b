"""What a script written for TensorFlow meets, beyond the values of ops."""

import importlib.metadata
import logging
from operator import attrgetter

import numpy as np
import pytest

import dataflow as df
from tests.dataflow.oracle import Oracle
from tests.dataflow.rows.row import tensorflow
from tests.placement.strategies.models import numpy_devices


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


def test_the_library_reads_unknown_sizes_alike_when_scripts_get_them_as_objects(run):
    x, y = (df.placeholder(df.float32, [None, None]) for _ in range(2))
    labels, scores = np.eye(3, dtype=np.float32)[[0, 2]], np.float32([[1, 2, 3], [3, 2, 1]]) / 6

    def values():
        smoothed = df.losses.CategoricalCrossentropy(label_smoothing=0.1)(x, y)
        image = df.placeholder_with_default(df.ones([1, 3, 3, 2]), [None] * 4)
        conv = df.layers.Conv2D(1, 2, kernel_initializer="ones")
        conv.build(df.TensorShape([None, None, None, 2]))
        with df.control_dependencies([df.debugging.assert_shapes([(x, y.shape)])]):
            total = smoothed + df.losses.MeanSquaredError()(x, y) + df.reduce_sum(conv(image))
        with pytest.raises(ValueError, match="must know its input's size"):
            df.layers.Dense(1).build(x.shape)
        return run(total, {x: labels, y: scores})

    expected = values()
    df.disable_v2_behavior()
    try:
        assert values() == expected
    finally:
        df.enable_v2_tensorshape()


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
        ("initializers.HeNormal", "he_normal"),
        ("optimizers", "df.train.AdamOptimizer"),
        ("losses.sparse_categorical_crossentropy", "SparseCategoricalCrossentropy"),
        ("math.bessel_i0", "docs/reference.md"),
        ("dtypes.qint8", "int8"),
    ],
)
def test_a_name_that_is_missing_says_so_and_points_elsewhere(name, advice):
    with pytest.raises(AttributeError, match=f"TensorFlow.*not implemented here.*({advice})"):
        attrgetter(name)(df)


def test_a_member_that_is_missing_says_so_and_a_property_keeps_its_own_error():
    with pytest.raises(AttributeError, match=r"not implemented here.*Session\.run"):
        df.constant(1).numpy()
    with pytest.raises(AttributeError, match="save_weights"):
        df.Sequential().save("model.keras")
    with pytest.raises(AttributeError, match="no output until it is called"):
        df.layers.Dense(1).output  # noqa: B018


def test_a_finalised_graph_runs_and_saves_but_takes_no_op(graph, local_session, tmp_path):
    w = df.Variable([1.0, 2.0], name="w")
    double, saver = w.assign(w * 2), df.train.Saver(max_to_keep=2)
    graph.finalize()
    with pytest.raises(RuntimeError, match="finalised"):
        w + 1
    assert df.train.get_checkpoint_state(tmp_path) is None
    with pytest.raises(df.errors.NotFoundError, match="no checkpoint"):
        df.train.list_variables(tmp_path)
    session, paths = local_session(devices=numpy_devices(1)), []
    for step in range(3):
        session.run(double)
        paths.append(saver.save(session, tmp_path / "model", step, write_meta_graph=False))
    state = df.train.get_checkpoint_state(tmp_path)
    assert (state.model_checkpoint_path, state.all_model_checkpoint_paths) == (paths[2], paths[1:])
    assert df.train.list_variables(tmp_path) == [("w", [2])]
    assert df.train.load_variable(paths[1], "w:0").tolist() == [4, 8]
    with pytest.raises(df.errors.NotFoundError, match="holds no 'v'"):
        df.train.load_variable(tmp_path, "v")


def test_a_summary_made_in_python_is_written(graph, tmp_path):
    with df.summary.FileWriter(tmp_path) as writer:
        writer.add_graph(graph)
        writer.add_summary(df.Summary(value=[df.Summary.Value(tag="reward", simple_value=2)]), 1)
    assert b"reward" in next(tmp_path.rglob("*tfevents*")).read_bytes()


def test_device_count_limits_the_devices(local_session, simulated_gpus):
    def kinds(**counts):
        session = local_session(config=df.ConfigProto(device_count=counts))
        return [device.kind for device in session.devices]

    simulated_gpus(2)
    assert df.test.is_gpu_available() and df.test.gpu_device_name().endswith("GPU:0")
    assert (kinds(GPU=0, CPU=2), kinds(GPU=1)) == (["CPU", "CPU"], ["GPU"])
    with pytest.raises(ValueError, match="device_count"):
        kinds(TPU=1)


def test_the_version_is_the_distributions():
    assert df.__version__ == importlib.metadata.version("dataflow-cl")


def test_unconnected_gradients_are_zeros_on_request(run):
    x, other = df.constant(3.0), df.constant([1.0, 2.0])
    found = run(df.gradients(x * x, [x, other], unconnected_gradients="zero"))
    assert [each.tolist() for each in found] == [6, [0, 0]]


def test_group_takes_a_dict(run):
    count = df.Variable(0)
    run(df.group({"up": count.assign_add(1)}))
    assert run(count) == 1


def test_one_seed_shuffles_two_tensors_alike(run):
    rows = np.arange(30)
    a, b, c, d = run([df.random.shuffle(rows, seed) for seed in (1, 1, None, None)])
    assert a.tolist() == b.tolist() != c.tolist() != d.tolist()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: df.concat(1, [x, x]), "tensors come first"),
        (lambda x: df.reshape(x, [df.Dimension(None), 3]), r"df.shape\(x\)"),
        (lambda x: df.cond(x[0, 0] > 0, x, x), "function"),
        (lambda x: x.__setitem__(0, 1), "tensor_scatter_nd_update"),
    ],
)
def test_a_common_mistake_is_named(mistake, message):
    with pytest.raises(TypeError, match=message):
        mistake(df.placeholder(df.float32, [None, 3]))


def test_too_few_labels_are_named(run):
    x, y = df.placeholder(df.float32, [None, 3]), df.placeholder(df.int32, [None])
    for loss in (
        df.nn.sparse_softmax_cross_entropy_with_logits(y, x),
        df.nn.softmax_cross_entropy_with_logits(df.one_hot(y, 3), x),
    ):
        with pytest.raises(ValueError, match="4 rows of logits, but 1 of labels"):
            run(loss, {x: np.ones((4, 3)), y: [0]})
