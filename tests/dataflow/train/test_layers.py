"""Layers, losses and metrics against Keras, and the rules for running statistics."""

import numpy as np
import pytest

import dataflow as df
from dataflow.support import nest
from tests.dataflow.oracle import Oracle
from tests.dataflow.train.peers import assert_close, keras_module

RNG = np.random.default_rng(0)
IMAGES, STEPS, OTHERS = (
    RNG.normal(size=shape).astype(np.float32) for shape in ((2, 5, 6, 4), (3, 4, 5), (3, 2, 6))
)
MASK = np.array([[1, 1, 1, 1], [1, 1, 0, 0], [0, 1, 0, 1]], bool)


def case(kind, *settings, on=(STEPS,), given=None, **named):
    return pytest.param(
        lambda layers: getattr(layers, kind)(*settings, **named), on, given or {}, id=kind
    )


def images(kind, *settings, **named):
    return case(kind, *settings, on=(IMAGES,), **named)


CASES = [
    case("Dense", 3, "gelu"),
    case("Conv1D", 3, 2, padding="causal", dilation_rate=2),
    images("Conv2D", 6, (2, 3), 2, "same", groups=2, activation="relu"),
    images("Conv2DTranspose", 3, (3, 1), 2),
    images("Conv2DTranspose", 3, 3, (2, 3), "same", use_bias=False),
    images("DepthwiseConv2D", 3, 2, "same", 2),
    images("MaxPooling2D", 3, 2, "same"),
    images("AveragePooling2D", 2, padding="same"),
    case("MaxPooling1D"),
    images("GlobalAveragePooling2D", "channels_first", True),
    case("GlobalMaxPooling1D"),
    images("UpSampling2D", (2, 3)),
    images("ZeroPadding2D", (1, (0, 2))),
    case("RepeatVector", 2, on=(STEPS[0],)),
    images("Flatten"),
    images("Reshape", (-1, 8)),
    case("ReLU", 1.0, 0.1, 0.2),
    case("Softmax", 1),
    *(case("Activation", name) for name in ("mish", "hard_silu", "hard_sigmoid", "leaky_relu")),
    images("BatchNormalization", 1, given={"training": True}),
    images("BatchNormalization", scale=False),
    images("LayerNormalization", [1, 3]),
    case("Embedding", 7, 3, on=(np.array([[1, 6], [0, 1]]),)),
    case("MultiHeadAttention", 2, 3, on=(STEPS, STEPS), given={"use_causal_mask": True}),
    case(
        "MultiHeadAttention",
        *(2, 3, 4),
        on=(OTHERS, STEPS),
        given={"attention_mask": np.stack([MASK] * 2, 1), "return_attention_scores": True},
    ),
    case("SimpleRNN", 3, unroll=True, go_backwards=True, return_sequences=True),
    case("GRU", 3, return_sequences=True, given={"mask": MASK}),
    case("GRU", 3, reset_after=False, given={"initial_state": STEPS[:, 0, :3]}),
    case("LSTM", 3, return_state=True, given={"mask": MASK}),
    case("LSTMCell", 2, on=(STEPS[0], [STEPS[1, :, :2], STEPS[2, :, :2]])),
    case("Add", on=([STEPS, STEPS[:, 0]],)),
    case("Concatenate", 1, on=([STEPS, STEPS],)),
    pytest.param(
        lambda layers: layers.Bidirectional(layers.LSTM(2, return_sequences=True)),
        *((STEPS,), {"mask": MASK}),
        id="Bidirectional",
    ),
    pytest.param(
        lambda layers: layers.TimeDistributed(layers.Conv1D(2, 3)),
        (IMAGES,),
        {},
        id="TimeDistributed",
    ),
]


@pytest.mark.parametrize(("make", "inputs", "given"), CASES)
def test_a_layer_with_keras_weights_gives_its_values(make, inputs, given, run):
    keras = keras_module()
    theirs, ours = make(keras.layers), make(df.layers)
    as_keras = keras.ops.convert_to_tensor
    args, kwargs = nest.map_leaves(
        lambda x: as_keras(x) if hasattr(x, "shape") else x, (inputs, given)
    )
    theirs(*args, **kwargs)
    rng = np.random.default_rng(1)
    weights = [rng.uniform(0.1 if w.ndim == 1 else -1, 1, w.shape) for w in theirs.get_weights()]
    theirs.set_weights(weights)

    def free(x):
        return df.placeholder_with_default(x, [None, *x.shape[1:]])

    outputs = ours(*nest.map_leaves(free, inputs), **given)
    ours.set_weights(weights)
    assert_close(ours.get_weights(), weights)
    expected = theirs(*args, **kwargs)
    assert_close(run(outputs), expected, 1e-4)
    assert nest.flatten(outputs)[0].shape[1:] == nest.flatten(expected)[0].shape[1:].as_list()


SCORES, WEIGHTS = RNG.uniform(0.05, 0.95, (9, 4)).astype(np.float32), RNG.random(9)
CLASSES = RNG.integers(0, 4, 9)
ONE_HOT = np.eye(4, dtype=np.float32)[CLASSES]


@pytest.mark.parametrize(
    ("kind", "settings", "labels"),
    [
        ("MeanSquaredError", {"reduction": "sum"}, ONE_HOT),
        ("MeanAbsoluteError", {"reduction": None}, ONE_HOT),
        ("Huber", {"delta": 0.3, "reduction": "mean_with_sample_weight"}, ONE_HOT),
        ("Hinge", {}, ONE_HOT),
        ("BinaryCrossentropy", {"label_smoothing": 0.1}, ONE_HOT),
        ("BinaryCrossentropy", {"from_logits": True}, ONE_HOT),
        ("CategoricalCrossentropy", {"label_smoothing": 0.1}, ONE_HOT),
        ("SparseCategoricalCrossentropy", {}, CLASSES),
        ("SparseCategoricalCrossentropy", {"from_logits": True}, CLASSES[:, None] * 1.0),
    ],
)
def test_a_loss_matches_keras(kind, settings, labels, run):
    ours, theirs = (getattr(m.losses, kind)(**settings) for m in (df, keras_module()))
    assert_close(run(ours(labels, SCORES, WEIGHTS)), theirs(labels, SCORES, WEIGHTS))


@pytest.mark.parametrize(
    "kind", [x for x in df.metrics.__all__ if x[0].isupper() and "Metric" not in x]
)
def test_a_metric_matches_keras(kind, run):
    settings, labels = {"k": 2} if "TopK" in kind else {}, CLASSES if "Sparse" in kind else ONE_HOT
    ours, theirs = (getattr(m.metrics, kind)(**settings) for m in (df, keras_module()))
    sums = run(ours._sums(df.constant(labels), df.constant(SCORES), df.constant(WEIGHTS)))
    assert_close(ours._result(sums), theirs(labels, SCORES, WEIGHTS[:, None]))


PADDED = np.array([[3, 1, 2, 0], [4, 0, 0, 0], [2, 2, 5, 1]])


def tagger(m, x):
    both = m.layers.Bidirectional(m.layers.GRU(2, return_sequences=True))
    both.supports_masking = True  # Some versions of Keras drop the mask here.
    return m.layers.BatchNormalization()(m.layers.Dropout(0)(both(x)))


def encoder(m, x):
    query = m.layers.Dense(3)(x)
    x = m.layers.add([x, m.layers.MultiHeadAttention(2, 2)(query, query)])
    x = m.layers.concatenate([x, m.layers.multiply([x, m.layers.LayerNormalization()(x)])])
    return m.layers.GlobalAveragePooling1D()(x)


def reader(m, x):
    return m.Sequential([m.layers.Masking(), m.layers.LSTM(2, unroll=True)])(
        x * (PADDED > 1)[..., None].astype(np.float32)
    )


@pytest.mark.parametrize("body", [tagger, encoder, reader])
def test_padding_is_left_out_of_layers_losses_and_metrics_as_in_keras(body, local_session):
    def fit(m):
        ids = m.Input([4], 3, "int32")
        features = body(m, m.layers.Embedding(6, 3, mask_zero=True)(ids))
        model = m.Model(ids, m.layers.Dense(2, "softmax")(features))
        rng = np.random.default_rng(0)
        model.set_weights([rng.uniform(0.1, 1, x.shape) for x in model.get_weights()])
        labels = PADDED % 2 if body is tagger else PADDED[:, 0] % 2
        extra = {} if m is df else {"run_eagerly": True}
        model.compile("sgd", "sparse_categorical_crossentropy", metrics=["accuracy"], **extra)
        return model.fit(PADDED, labels, verbose=0, shuffle=False).history, model.get_weights()

    with local_session(devices=[df.LogicalDevice("CPU", driver="numpy")]):
        assert_close(fit(df), fit(keras_module()), 1e-4)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: df.layers.LSTM(2, stateful=True), "stateful layer is not implemented"),
        (lambda: df.layers.GRU(2, kernel_constraint=abs), "no argument `kernel_constraint`"),
        (lambda: df.layers.LeakyReLU(alpha=0.1), "negative_slope"),
    ],
)
def test_an_argument_of_keras_that_is_missing_says_so(make, message):
    with pytest.raises(df.errors.DataflowError, match=message):
        make()


@pytest.mark.parametrize("wrap", [lambda layer: layer, df.layers.TimeDistributed])
def test_a_confident_mistake_keeps_its_gradient(wrap, run):
    logits = df.constant([[[100.0, -100.0]]])
    loss = df.losses.SparseCategoricalCrossentropy()([[1]], wrap(df.layers.Softmax())(logits))
    assert_close(run([loss, df.gradients(loss, logits)]), [200, np.array([[[1, -1]]])])


@pytest.mark.parametrize("uses_collection", [False, True])
def test_running_statistics_update_once_with_the_step_that_depends_on_them(uses_collection, run):
    x, training = df.placeholder(df.float32, [None, 1]), df.placeholder(df.bool, [])
    loss = df.reduce_sum(df.layers.batch_normalization(x, momentum=0.5, training=training) ** 3)
    optimizer = df.train.GradientDescentOptimizer(0.1)
    unrelated = optimizer.minimize(df.Variable(1.0) * df.reduce_sum(x))
    with df.control_dependencies(df.get_collection(df.GraphKeys.UPDATE_OPS) * uses_collection):
        step = optimizer.minimize(loss)
    statistics, batch = (
        df.global_variables("batch_normalization/moving"),
        [[0], [2], [4], [6], [8], [10]],
    )
    run([loss, unrelated], {x: batch, training: True})
    run(step, {x: batch, training: False})
    run(step, {x: np.zeros((0, 1)), training: True})
    assert run(statistics) == [0, 1]
    run(step, {x: batch, training: True})
    np.testing.assert_allclose(run(statistics), [[5 / 2], [(1 + 70 / 6) / 2]], rtol=1e-6)


def test_a_frozen_layer_neither_learns_nor_uses_the_batch(run):
    body = df.Sequential([df.Input([5]), df.layers.Dense(2), df.layers.BatchNormalization()])
    body.trainable = False
    head, before = df.layers.Dense(1), body.get_weights()
    features = body(STEPS[0], training=True)
    step = df.train.AdamOptimizer().minimize(df.reduce_sum(head(features)))
    assert df.trainable_variables() == head.weights
    assert_close(run([features, step])[0], run(body(STEPS[0])))
    assert_close(run(body.weights), before, 0)
    body.trainable = True
    assert body.trainable_weights == body.weights[:4]


def test_an_evaluation_changes_no_later_mask(graph):
    training = df.placeholder_with_default(False, [])
    model = df.Sequential([df.layers.Dropout(0.5)])
    output = model(df.ones([100]), training=training)
    plain, evaluated = Oracle(graph), Oracle(graph)
    assert (evaluated.run(output) == 1).all()
    mask = plain.run(output, {training: True})
    assert set(mask) == {0, 2}
    assert (evaluated.run(output, {training: True}) == mask).all()


def test_functional_layers_share_weights_by_name():
    def network(x, reuse):
        with df.variable_scope("net", reuse=reuse, initializer=df.ones_initializer()):
            x = df.layers.max_pooling2d(df.layers.conv2d(x, 2, 3, activation=df.nn.relu), 2, 2)
            x = df.layers.dropout(df.layers.dense(df.layers.flatten(x), 3), training=True)
            return df.layers.dense(x, 1, use_bias=False)

    assert [network(IMAGES, reuse).shape for reuse in (False, True)] == [(2, 1)] * 2
    names = ["conv2d/kernel", "conv2d/bias", "dense/kernel", "dense/bias", "dense_1/kernel"]
    assert [x.op.name for x in df.trainable_variables()] == [f"net/{name}" for name in names]
    assert (Oracle().run(df.trainable_variables()[-1]) == 1).all()


def test_a_module_finds_each_variable_once_in_order():
    class Tied(df.Module):
        def __init__(self):
            super().__init__()
            self.blocks = {"b": df.layers.Dense(1), "a": [df.layers.Dense(2, use_bias=False)]}
            self.count, self.again, self.itself = df.Variable(0, False), self.blocks["b"], self

    module = Tied()
    second, first = module.submodules[::-1]
    second(first(STEPS))
    assert module.variables == [module.count, first.kernel, first.bias, second.kernel]
    assert module.trainable_variables == module.variables[1:]


def test_weights_that_do_not_fit_or_are_elsewhere_are_refused(local_session):
    layer = df.layers.Dense(2)
    layer.build((None, 3))
    layer(np.ones((1, 3)))
    with pytest.raises(ValueError, match=r"Cannot set 'dense/bias'"):
        layer.set_weights([np.ones((3, 2)), np.ones(3)])
    session = local_session(devices=[df.LogicalDevice("CPU", driver="numpy")])
    with pytest.raises(ValueError, match="are in a Session"):
        layer.get_weights()
    assert not (layer.get_weights(session=session)[0] == 1).any()


def test_fit_follows_keras(local_session):
    def fit(m, optimizer, weights=None):
        dense = m.layers.Dense(3, "tanh", kernel_regularizer=m.regularizers.L1L2(0.01, 0.1))
        norm = m.layers.BatchNormalization(momentum=0.7)
        model = m.Sequential([m.Input([4]), dense, norm, m.layers.Dense(4, "softmax")])
        model.set_weights(weights := weights or model.get_weights())
        extra = {} if m is df else {"run_eagerly": True}
        model.compile(optimizer, "categorical_crossentropy", metrics=["accuracy"], **extra)
        history = model.fit(SCORES, ONE_HOT, 5, 2, 0, None, 0.2, shuffle=False).history
        return weights, (history, model.get_weights())

    keras = keras_module()
    weights, theirs = fit(keras, keras.optimizers.AdamW(0.05, 0.1, epsilon=1e-3))
    with local_session(devices=[df.LogicalDevice("CPU", driver="numpy")]):
        _, ours = fit(df, df.train.AdamWOptimizer(0.05, 0.1, epsilon=1e-3), weights)
    assert_close(ours, theirs, 1e-4)
