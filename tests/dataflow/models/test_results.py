"""Losses, metrics and weights give the right numbers, however they and the data are given."""

import copy
import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import dataflow as df
from dataflow import layers
from tests.dataflow.oracle import Oracle

STILL = df.train.GradientDescentOptimizer(0.0)
N = np.arange(4.0)


def passing(shape, activation=None, **compiled):
    """Its output is its input."""
    model = df.Sequential([df.Input(shape), layers.Dense(shape[-1], activation, False)])
    model.set_weights([np.eye(shape[-1])])
    model.compile(STILL, **compiled)
    return model


def mean_square(a, b):
    return df.reduce_mean(df.square(a - b))


class Squared(df.losses.Loss):
    def call(self, y_true, y_pred):
        return df.reduce_mean(df.square(y_true - y_pred), -1)


class Called(df.losses.Loss):
    def __call__(self, y_true, y_pred, sample_weight=None):
        return mean_square(y_true, y_pred)


@pytest.mark.parametrize("labels", [N, N[:, None], N.astype(int)])
@pytest.mark.parametrize("loss", [mean_square, Squared(), Called()])
def test_a_prediction_meets_only_its_own_label(loss, labels):
    metrics = [mean_square, df.metrics.MeanMetricWrapper(Squared())]
    model = passing([1], loss=loss, metrics=metrics)
    assert model.evaluate(N, labels) == [0, 0, 0]
    assert model.evaluate(N + 2, labels) == [4, 4, 4]


def test_so_it_does_in_compute_loss_for_flat_outputs_and_for_sequences():
    class Own(df.Model):
        def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None):
            return mean_square(y, y_pred)

    own = Own(passing([1]))
    own.compile()
    flat = df.Sequential([passing([1]), lambda x: x[:, 0]])
    flat.compile(loss=mean_square)
    steps = np.arange(16.0).reshape(4, 4)
    assert own.evaluate(N, N) == flat.evaluate(N, N[:, None]) == 0
    assert passing([None, 1], loss=mean_square).evaluate(steps, steps) == 0
    with pytest.raises(ValueError, match="does not use its `sample_weight`"):
        own.fit(N, N, class_weight={0: 2})


def test_a_metric_of_class_numbers_takes_a_column_and_pairs_of_rows_may_be_meant():
    def hits(y_true, y_pred):
        return df.cast(df.equal(y_true, df.argmax(y_pred, -1)), df.float32)

    def ranked(y_true, y_pred):
        gaps = (y_true[:, None] - y_true) - (y_pred - df.transpose(y_pred))
        return df.reduce_mean(df.square(gaps))

    model = passing([4], "softmax", loss="sparse_categorical_crossentropy", metrics=[hits])
    assert model.evaluate(np.eye(4), np.arange(4)[:, None])[1] == 1
    assert passing([1], loss=ranked).evaluate(N + 7, N) == 0
    assert passing([1], loss=lambda a, b: mean_square(a, b[:, 0])).evaluate(N, N[:, None]) == 0
    with pytest.raises(ValueError, match="each row of the labels"):
        passing([1], loss=lambda a, b: mean_square(df.reshape(a, [-1]), b)).evaluate(N, N)


@pytest.mark.parametrize(
    "head",
    [
        lambda: [layers.Activation("sigmoid")],
        lambda: [df.sigmoid],
        lambda: [layers.Activation("sigmoid"), layers.Flatten()],
        list,
    ],
)
def test_accuracy_cuts_at_even_odds_whatever_the_head(head):
    model = df.Sequential([passing([1]), *head()])
    metrics = ["accuracy", "binary_accuracy", df.metrics.AUC(from_logits=True)]
    model.compile(loss=df.losses.BinaryCrossentropy(from_logits=True), metrics=metrics)
    logits = np.array([-9.0, -0.2, 0.2, 9])
    loss = np.log1p(np.exp(-abs(logits))).mean()
    assert model.evaluate(logits, logits > 0) == pytest.approx([loss, 1, 1, 1], rel=1e-5)


@pytest.mark.parametrize(
    "loss",
    [
        df.nn.sigmoid_cross_entropy_with_logits,
        lambda a, b: df.losses.sigmoid_cross_entropy(a, b[:, 0]),
        lambda a, b: df.losses.BinaryCrossentropy(from_logits=True)(a, b),
        lambda a, b: mean_square(a, df.sigmoid(b)),
    ],
)
def test_accuracy_knows_logits_by_what_a_loss_of_one_s_own_does_with_them(loss):
    logits = np.array([-9.0, -0.2, 0.2, 9])
    model = passing([1], loss=loss, metrics=["accuracy", "binary_accuracy"])
    assert model.evaluate(logits, np.float32(logits > 0))[1:] == [1, 1]
    model.compile(loss=lambda a, b: df.losses.BinaryCrossentropy()(a, b), metrics=["accuracy"])
    assert model.evaluate(N / 3, np.float32(N > 1))[1] == 1


@pytest.mark.parametrize("head", [None, "sigmoid", "softmax"])
@pytest.mark.parametrize("threshold", [0.0, 0.5])
def test_even_odds_may_be_given_as_a_logit_or_as_a_probability(head, threshold):
    loss = df.losses.BinaryCrossentropy(from_logits=True)
    model = passing([2], head, loss=loss, metrics=[df.metrics.BinaryAccuracy(threshold=threshold)])
    logits = np.array([[-0.2, 0.2], [3, -3]])
    assert model.evaluate(logits, logits > 0)[1] == 1


def test_a_softmax_is_not_taken_twice_and_a_hinge_s_accuracy_is_by_sign():
    model = df.Sequential([passing([2]), df.nn.softmax])
    model.compile(loss=df.losses.SparseCategoricalCrossentropy(from_logits=True))
    assert model.evaluate([[0.0, 3.0]], [1]) == pytest.approx(np.log1p(np.exp(-3)), rel=1e-4)
    hinged = passing([1], loss="hinge", metrics=["accuracy"])
    assert hinged.evaluate([-0.25, 0.25], [-1, 1]) == [0.75, 1]


EVEN = np.array([0, 1, 1, 0])


@pytest.mark.parametrize(
    "weights",
    [{"0": 1, "1": 9}, {1.0: 9}, {True: 9}, [1, 9], np.array([1, 9]), pd.Series([9, 1], [1, 0])],
)
def test_class_weights_apply_in_any_form(weights):
    model = passing([1], "sigmoid", loss="binary_crossentropy")
    loss = model.fit(0 * N, EVEN, class_weight=weights).history["loss"]
    assert loss == pytest.approx([5 * np.log(2)])


@pytest.mark.parametrize(
    ("shape", "loss", "labels"),
    [
        ([1], "binary", EVEN[:, None] > 0),
        ([2], "categorical", np.eye(2)[EVEN]),
        ([2, 1], "binary", EVEN.reshape(2, 2)),
        ([2, 2], "sparse_categorical", EVEN.reshape(2, 2)),
        ([2, 2], "sparse_categorical", EVEN.reshape(2, 2, 1)),
        ([2, 2], "categorical", np.eye(2)[EVEN.reshape(2, 2)]),
        ([1, 2], "sparse_categorical", EVEN[:, None]),
    ],
)
def test_class_weights_apply_to_labels_of_any_shape(shape, loss, labels):
    model = passing(
        shape, "sigmoid" if loss == "binary" else "softmax", loss=f"{loss}_crossentropy"
    )
    history = model.fit(np.zeros([len(labels), *shape]), [labels], class_weight={1: 9}).history
    assert history["loss"] == pytest.approx([5 * np.log(2)])


@pytest.mark.parametrize(
    ("weights", "complaint"),
    [
        ({"cat": 2}, "class numbers"),
        ({0.5: 2}, "class numbers"),
        ({1: 2, "1": 3}, "each once"),
        ({1: -2}, "numbers from 0"),
        ("balanced", "maps class numbers"),
        ({2: 2}, "classes are 0 to 1"),
        ({1: 2}, "not one-hot"),
    ],
)
def test_class_weights_that_cannot_apply_are_refused(weights, complaint):
    model = passing([2], "sigmoid", loss="binary_crossentropy")
    with pytest.raises(df.errors.InvalidArgumentError, match=complaint):
        model.fit(np.ones((4, 2)), np.ones((4, 2)), class_weight=weights)


def test_a_binary_model_has_no_class_2():
    with pytest.raises(ValueError, match="classes are 0 to 1"):
        passing([1], "sigmoid", loss="binary_crossentropy").fit(N, N > 1, class_weight={1: 1, 2: 9})


IDS = np.array([[1, 2, 2, 1], [2, 0, 0, 0], [1, 0, 0, 0]])


def tagger(*head):
    """It is right about ids 1 and 2, and sure that padding is of class 1."""
    table = df.constant_initializer([[9.0], [-1.0], [2.0]])
    return [layers.Embedding(3, 1, table, mask_zero=True), *head]


@pytest.mark.parametrize("head", [lambda: layers.Activation("sigmoid"), lambda: df.sigmoid])
def test_every_metric_and_the_loss_heed_the_mask_whatever_the_batches(head):
    def right(y_true, y_pred):
        return 100 * df.reduce_mean(df.cast(df.equal(y_true > 0, y_pred > 0.5), df.float32))

    def exact(y_true, y_pred):
        said = df.round(y_pred)
        return df.reduce_sum(said * y_true) / df.maximum(df.reduce_sum(said), 1)

    model = df.Sequential(tagger(head()))
    metrics = ["precision", "recall", "auc", "accuracy", right]
    model.compile(loss="binary_crossentropy", metrics=metrics)
    labels, loss = np.float32(IDS == 2), np.log1p(np.exp([-1, -2])).mean()
    for size in (1, 2, 3):
        assert model.evaluate(IDS, labels, size) == pytest.approx([loss, 1, 1, 1, 1, 100], rel=1e-5)
    model.compile(loss=mean_square, metrics=[exact])
    square = np.mean(1 / (1 + np.exp([1, 2])) ** 2)
    assert model.evaluate(IDS, labels) == pytest.approx([square, 1], rel=1e-5)


@pytest.mark.parametrize("steps", [4, None])
@pytest.mark.parametrize(
    ("metric", "expected"),
    [
        (lambda x: df.reduce_mean(x, [0, 1, 2]), 3 / 6),
        (lambda x: df.reduce_mean(abs(df.reshape(x, [-1]))), 9 / 6),
        (lambda x: df.reduce_mean(df.reduce_sum(df.reshape(x, [-1, 1]), -1)), 3 / 6),
        (lambda x: df.reduce_mean(df.reduce_sum(x, 1)), 3 / 3),
        (lambda x: df.reduce_mean(df.reduce_mean(x, [1, 2])), 1.5 / 3),
        (lambda x: df.reduce_sum(x) / df.cast(df.shape(x)[0], df.float32), 3 / 3),
        (lambda x: df.reduce_mean(df.boolean_mask(y := df.reshape(x, [-1]), y < 0)), -1),
        (lambda x: df.reduce_mean(df.nn.softmax(x)), 1),
        (df.reduce_max, 2),
    ],
)
def test_padding_is_left_out_however_a_function_comes_to_its_scalar(metric, expected, steps):
    model = df.Sequential([df.Input([steps], dtype="int32"), *tagger()])
    model.compile(STILL, lambda _, y: metric(y), metrics=[lambda _, y: metric(y)])
    assert model.fit(IDS, 0.0 * IDS).history["loss"] == pytest.approx([expected])
    assert model.evaluate(IDS, 0.0 * IDS) == pytest.approx([expected] * 2)


@pytest.mark.parametrize("steps", [4, None])
def test_a_loss_may_shift_the_steps_and_have_labels_of_another_length(steps):
    def loss(y_true, y_pred):
        shifted = df.reduce_mean(y_pred[:, 1:] * df.cast(IDS[:, 1:, None] > 0, df.float32))
        return shifted + df.reduce_sum(df.reduce_sum(y_true, 1))

    model = df.Sequential([df.Input([steps], dtype="int32"), *tagger()])
    model.compile(STILL, loss)
    for length in (4, 3, 2):
        found = model.evaluate(IDS, np.ones((3, length)))
        assert found == pytest.approx(3 / 9 + 3 * length)


def test_a_masked_factor_counts_as_one():
    embed = tagger()[0]
    a, b = embed(df.constant([[2, 2, 0, 0]])), embed(df.constant([[1, 0, 1, 0]]))
    both, one = Oracle().run([layers.multiply([a, b]), layers.multiply([a, df.constant([[3.0]])])])
    assert both.ravel().tolist() == [-2, 2, -1, 0]
    assert one.ravel().tolist() == [6, 6, 3, 3]


def test_padding_is_left_out_of_statistics_inside_time_distributed():
    norm = layers.TimeDistributed(layers.BatchNormalization(epsilon=0.0))
    found = Oracle().run(df.Sequential(tagger(norm))(df.constant(IDS), training=True))
    np.testing.assert_allclose(found[0, :, 0], [-1, 1, 1, -1], atol=1e-6)


def test_outputs_go_by_their_layers_names():
    x = df.Input([1])
    size, price = (layers.Dense(1, None, False, "ones", name=name)(x) for name in ("size", "price"))
    model = df.Model(x, [size, price])
    model.compile(STILL, {"price": "mse", "size": "mae"}, {"price": 2}, {"price": "mae"})
    labels = {"price": N + 3, "size": N + 1}
    expected = {"loss": 19, "size_loss": 1, "price_loss": 9, "price_mae": 3}
    assert model.evaluate(N, labels, return_dict=True) == expected
    assert model.evaluate(N, [N + 1, N + 3], sample_weight={"size": 0 * N})[0] == 18
    history = model.fit(N, labels, validation_split=0.5).history
    assert history["price_loss"] == history["val_price_loss"] == [9]
    with pytest.raises(ValueError, match=r"names, \['size', 'price'\]"):
        model.evaluate(N, {"prize": N, "size": N})


def test_inputs_go_by_their_names_though_the_graph_has_had_those_before():
    for _ in range(2):
        b, a = df.Input([1], name="b"), df.Input([1], name="a")
        model = df.Model([b, a], b - a)
        assert model.predict({"a": [1.0], "b": [3.0]}) == 2
    with pytest.raises(ValueError, match=r"named \['b', 'a'\]"):
        model.predict({"a": [1.0], "c": [3.0]})


@pytest.mark.parametrize("steps", [1, 7, 300])
def test_asynchronous_steps_each_count_once(steps, tmp_path):
    model, rows = passing([1], loss="mse", metrics=["mae"]), np.arange(2.0 * steps) % 5
    strategy = df.distribute.ParameterServerStrategy(synchronous=False)
    where = {"devices": 3, "strategy": strategy, "checkpoint_dir": tmp_path}
    history = model.fit(rows, 0 * rows, 2, 1 if steps > 9 else 3, **where).history
    for name, expected in (("loss", rows**2), ("mae", rows)):
        assert history[name] == pytest.approx([expected.mean()] * len(history[name]))


FRAME = pd.get_dummies(pd.DataFrame({"size": [1.5, 2.5, 4.0], "kind": list("aba")}))
ROWS = np.array([[1.5, 1, 0], [2.5, 0, 1], [4, 1, 0]])


@pytest.mark.parametrize(
    "form",
    [
        FRAME,
        FRAME.to_numpy(),
        FRAME.convert_dtypes(),
        scipy.sparse.csr_matrix(ROWS),
        scipy.sparse.coo_array(ROWS),
        scipy.sparse.dok_matrix(ROWS),
    ],
)
def test_tables_and_sparse_rows_are_numbers(form, tmp_path):
    model = passing([3], loss="mse")
    assert model.predict(form, 2).tolist() == ROWS.tolist()
    assert model.evaluate([(form, form)]) == 0
    assert model.session.run(model.output, {model.input: form}).tolist() == ROWS.tolist()
    arguments = {"validation_split": 0.3, "checkpoint_dir": tmp_path}
    assert model.fit(form, ROWS + 1, 2, **arguments).history == {"loss": [1], "val_loss": [1]}
    assert model.fit(ROWS, ROWS + 1, 2, 2, **arguments).epoch == [0, 1]


def test_a_function_takes_a_table_and_a_column_of_text_is_named():
    gaps = pd.DataFrame({"a": pd.array([True, None]), "b": [1, 2]})
    np.testing.assert_equal(df.function(df.identity)(gaps), [[1, 1], [np.nan, 2]])
    with pytest.raises(TypeError, match="columns 'kind'"):
        passing([2]).predict(pd.DataFrame({"size": [1.5], "kind": ["1"]}))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickle.dumps])
def test_a_copy_of_a_built_model_is_refused_by_name(duplicate):
    model = passing([1], loss="mse")
    model.fit(N, N)
    with pytest.raises(TypeError, match=r"copy\.deepcopy and pickle.*set_weights"):
        duplicate(model)


class Numbered:
    """Like Keras's PyDataset, it never raises IndexError."""

    def __init__(self):
        self.events, self.count = [], 4

    def __len__(self):
        return self.count

    def __getitem__(self, number):
        self.events.append(number)
        return N[number : number + 1], N[number : number + 1]


class Hooked(Numbered):
    def on_epoch_begin(self):
        self.events = self.events if self.count < 4 else []

    def on_epoch_end(self):
        self.events.append("end")
        self.count -= 1


def test_numbered_batches_are_read_as_keras_reads_them():
    model, data, held_out = passing([1], loss="mse"), Hooked(), Hooked()
    model.fit(data, epochs=2, validation_data=held_out, shuffle=False)
    assert data.events == held_out.events == [0, 1, 2, 3, "end", 0, 1, 2, "end"]
    model.fit(data := Hooked(), seed=1)
    assert sorted(data.events[:4]) == [0, 1, 2, 3] != data.events[:4]
    assert (
        model.predict(Numbered())[:, 0].tolist() == model.predict(Hooked())[:, 0].tolist() == [*N]
    )


@pytest.mark.parametrize("name", ["hard_silu", "mish"])
def test_an_activation_of_a_large_float16_is_finite_and_so_is_its_gradient(name):
    x = df.constant([20000.0], df.float16)
    y = layers.Activation(name)(x)
    assert Oracle().run([y, df.gradients(y, x, df.ones_like(y) * 8)[0]]) == [20000, 8]
