"""What is loaded computes what was saved."""

import math
import subprocess
import sys

import numpy as np
import pytest

import dataflow as df
from dataflow.primitives.flow import Call
from tests.dataflow.rows import CHOSEN, batches
from tests.dataflow.rows.row import blaming, report
from tests.dataflow.saved_model.models import Evaluator, reloaded

X = np.linspace(-1, 1, 15, dtype=np.float32).reshape(5, 3)


def dense(x, name="w", width=3):
    return x @ df.Variable(df.random_normal([x.shape[1], width], seed=1), name=name)


def form(op):
    """An op's primitive, its count of operands, and the Python types in its attributes."""

    def kinds(value):
        return frozenset(map(kinds, value)) if isinstance(value, tuple) else type(value)

    fields = getattr(op._primitive, "__dataclass_fields__", ())
    attributes = (kinds(getattr(op._primitive, name)) for name in fields)
    return op._primitive.kind, type(op._primitive), min(len(op.inputs), 4), *attributes


def test_the_rows_of_the_op_table_and_their_gradients(tmp_path, monkeypatch):
    """Those with an op of a form that no earlier row has; or all that DATAFLOW_ROWS chooses."""
    monkeypatch.setattr("os.fsync", lambda descriptor: None)
    failures, seen = [], set()
    for row in (row for batch in batches(100) for row in batch.values[0]):
        with blaming(failures, row), df.Graph().as_default() as graph:
            results, feeds = row.built()
            forms = set(map(form, graph.get_operations()))
            if (forms <= seen and not CHOSEN) or any(each[1] is Call for each in forms):
                continue
            seen |= forms
            if row.orders and (ys := [y for y in results if y.dtype.is_floating]):
                found = df.gradients(ys, list(feeds))
                results += [df.convert_to_tensor(grad) for grad in found if grad is not None]
            sess, arrays = Evaluator(), {f"x{i}": x for i, x in enumerate(feeds.values())}
            outputs = {str(i): y for i, y in enumerate(results)}
            model, call = reloaded(tmp_path, sess, dict(zip(arrays, feeds, strict=True)), outputs)
            np.testing.assert_equal(call(**arrays), sess.run(outputs, feeds))
            assert [y._type for y in model.outputs.values()] == [y._type for y in results]
    report(failures)


def test_a_fresh_process_needs_none_of_the_code(tmp_path, local_session):
    x = df.placeholder(df.float32, [None, 3])
    y = df.tanh(dense(x))
    sess = local_session(devices=[df.LogicalDevice("CPU", driver="numpy")])
    sess.run(df.train.GradientDescentOptimizer(0.1).minimize(y), {x: X})
    df.saved_model.simple_save(sess, tmp_path, {"x": x}, {"y": y})
    script = f"""
import dataflow as df
from workers.session import LocalSession
model = df.saved_model.load({str(tmp_path)!r})
with LocalSession(devices=[df.LogicalDevice("CPU", driver="numpy")]) as sess:
    print(*sess.run(model.outputs["y"], {{model.inputs["x"]: [[1, 2, 3]]}})[0])
"""
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    np.testing.assert_allclose(np.array(printed.split(), float), sess.run(y, {x: [[1, 2, 3]]})[0])


def test_only_what_the_outputs_need_is_saved(tmp_path):
    x, labels = df.placeholder(df.float32, [None, 3]), df.placeholder(df.float32, [None, 3])
    hidden = df.nn.relu(dense(x), name="hidden")
    unused = df.Variable(1.0, name="unused")
    y, _ = df.cond(x[0, 0] < 0, lambda: (hidden, labels * unused), lambda: (-hidden, labels))
    _, _, y = df.while_loop(
        lambda i, a, b: i < 2, lambda i, a, b: (i + 1, a + labels, b * 2), [0, labels, y]
    )
    df.train.AdamOptimizer().minimize(y - labels)
    sess = Evaluator()
    model, call = reloaded(tmp_path, sess, {"x": x}, {"y": y})
    assert [v.op.name for v in model.variables] == ["w"]
    assert model.tensor("hidden:0") is model.tensor("hidden") and model.tensor("hidden").ndim == 2
    for rows in (X, X[3:]):
        np.testing.assert_array_equal(call(x=rows)["y"], sess.run(y, {x: rows}))
    with pytest.raises(df.errors.NotFoundError, match="no tensor 'unused'"):
        model.tensor("unused")


def test_freezing_keeps_only_the_variables_that_are_written(tmp_path):
    x, calls = df.placeholder(df.float32, [None, 3]), df.Variable(0, name="calls")
    with df.control_dependencies([calls.assign_add(1)]):
        outputs = {"y": df.nn.dropout(dense(x), rate=0.5), "calls": calls + 0}
    sess = Evaluator()
    sess.run(outputs, {x: X})
    model, call = reloaded(tmp_path, sess, {"x": x}, outputs, frozen=True)
    assert [(v.op.name, v.trainable) for v in model.variables] == [("calls", False)]
    for count in (2, 3):
        np.testing.assert_equal(found := call(x=X), sess.run(outputs, {x: X}))
        assert found["calls"] == count


def recurrent(x):
    w, steps = df.Variable(X[:3], name="w"), df.Variable(0, False, name="steps")

    def step(state, row):
        with df.control_dependencies([steps.assign_add(1)]):
            new = df.tanh(state @ w + row) / df.cast(steps + 0, df.float32)
        return df.cond(row[0] > 0, lambda: df.map_fn(df.sin, new), lambda: new * new)

    return df.reduce_sum(df.scan(step, x, df.ones([1, 3]))) + df.cast(steps, df.float32), w


def test_loops_keep_their_writes_and_their_gradients(tmp_path):
    x = df.placeholder(df.float32, [None, 3])
    y, w = recurrent(x)
    sess, outputs = Evaluator(), {"y": y, "slope": df.gradients(y, w)[0]}
    model, call = reloaded(tmp_path, sess, {"x": x}, outputs)
    (anew,) = df.gradients(model.outputs["y"], model.tensor("w"))
    expected = sess.run(outputs, {x: X})
    np.testing.assert_equal(call(x=X), expected)
    found = Evaluator(anew.graph).run(anew, {model.inputs["x"]: X})
    np.testing.assert_allclose(found, expected["slope"], 1e-6)
    np.testing.assert_equal(call(x=X[:2]), sess.run(outputs, {x: X[:2]}))


def test_it_is_wired_in_twice_and_fine_tuned_on_two_devices(tmp_path, local_session):
    with df.Graph().as_default():
        x = df.placeholder(df.float32, [None, 3])
        with df.device("GPU:7"):
            y = df.tanh(dense(x))
        df.saved_model.save(Evaluator(), tmp_path, {"x": x}, {"y": y})
    mine = df.placeholder(df.float32, [None, 3])
    first = df.saved_model.load(tmp_path, {"x": mine * 2}, name="base")
    second = df.saved_model.load(tmp_path, {"x": first.outputs["y"]})
    assert [v.op.name for v in df.trainable_variables()] == ["base/w", "w"]
    loss = df.reduce_mean(df.square(second.outputs["y"] - 0.1 * mine))
    step, feeds = df.train.AdamOptimizer(0.05).minimize(loss), {mine: X}
    devices = [df.LogicalDevice("CPU", driver="numpy")] * 2
    sess = local_session(devices=devices, strategy=df.distribute.MirroredStrategy())
    losses, alone = [sess.run([loss, step], feeds)[0] for _ in range(10)], Evaluator()
    np.testing.assert_allclose(losses, [alone.run([loss, step], feeds)[0] for _ in losses], 1e-3)
    assert losses[-1] < losses[0] / 2 and sorted(sess.plan(loss, feeds).shares.values()) == [2, 3]


def test_it_loads_inside_a_branch(tmp_path, run):
    with df.Graph().as_default():
        x = df.placeholder(df.float32, [None, 3])
        y, _ = recurrent(x)
        df.saved_model.save(Evaluator(), tmp_path, {"x": x}, {"y": y})
        expected = Evaluator().run(y, {x: X})
    flag = df.placeholder(df.bool, [])
    y = df.cond(flag, lambda: df.saved_model.load(tmp_path, {"x": X}).outputs["y"], lambda: 0.0)
    assert [run(y, {flag: False}), run(y, {flag: True})] == [0, pytest.approx(expected)]


def test_constants_of_every_type(tmp_path):
    values = [np.ones((2, 1), dtype.dtype) for dtype in df.dtypes.ALL]
    values += [[b"", b"a\0", "é"], "", np.zeros((0, 2)), 1 - 2j, np.complex64([[1j, 2]])]
    outputs, sess = {str(i): df.constant(x) for i, x in enumerate(values)}, Evaluator()
    np.testing.assert_equal(reloaded(tmp_path, sess, {}, outputs)[1](), sess.run(outputs))


def test_checks_printing_and_image_files_survive(tmp_path, capsys):
    name = df.placeholder(df.string, [])
    image = df.image.decode_png(df.read_file(name), 1)
    with df.control_dependencies([df.assert_less(image, 9), df.print("size", df.size(image))]):
        outputs = {"png": df.image.encode_png(image + 1)}
    with pytest.raises(ValueError, match=r"reads files.*trusted=True"):
        reloaded(tmp_path, Evaluator(), {"name": name}, outputs)
    _, call = reloaded(tmp_path, Evaluator(), {"name": name}, outputs, trusted=True)
    file = tmp_path / "picture"
    file.write_bytes(Evaluator().run(df.image.encode_png(np.uint8([[[8], [0]]]))))
    file.write_bytes(call(name=str(file))["png"])
    assert capsys.readouterr().err == "size 2\n"
    with pytest.raises(df.errors.InvalidArgumentError, match=r"assert_less.*x = \[9\]"):
        call(name=str(file))


ROW_SUMS = """
kernel void row_sums(global const float *x, global float *y, int rows, int width, float scale)
{
    const int row = get_global_id(0);
    float total = 0;
    for (int i = 0; row < rows && i < width; i++)
        total += x[row * width + i];
    if (row < rows)
        y[row] = total * scale;
}
"""


def test_a_custom_kernel_keeps_its_rules_for_any_size(tmp_path, local_session):
    with df.Graph().as_default():
        op = df.custom_kernel(
            ROW_SUMS,
            lambda x: x[:1],
            arguments=lambda x: [x[0], np.prod(x[1:]), 1 / x[1]],
            global_size=lambda x: math.ceil(x[0] / 4) * 4,
            local_size=[4],
            cost=lambda x: max(x),
            gradient=lambda grad, y, x: grad,
        )
        x = df.placeholder(df.float32, [None, None])
        df.saved_model.save(Evaluator(), tmp_path, {"x": x}, {"y": op(x)})
        tested = df.custom_kernel(ROW_SUMS, lambda x: [min(x[0], 2)])(x)
        with pytest.raises(df.errors.UnimplementedError, match="`shape` of custom_kernel"):
            df.saved_model.save(Evaluator(), tmp_path, {"x": x}, {"y": tested})
    with pytest.raises(ValueError, match="runs native code"):
        df.saved_model.load(tmp_path)
    model = df.saved_model.load(tmp_path, trusted=True)
    x, y = model.inputs["x"], model.outputs["y"]
    np.testing.assert_allclose(local_session().run(y, {x: X}), X.mean(1), atol=1e-6)
    with pytest.raises(ValueError, match="has no gradient"):
        df.gradients(y, x)


def test_a_custom_gradient_is_not_replaced_in_silence(tmp_path):
    @df.custom_gradient
    def straight_through(x):
        return df.round(x), lambda grad: grad

    x = df.placeholder(df.float32, [None, 3])
    model, call = reloaded(tmp_path, Evaluator(), {"x": x}, {"y": straight_through(x)})
    np.testing.assert_array_equal(call(x=X)["y"], X.round())
    with pytest.raises(df.errors.UnimplementedError, match="gradient of 'straight_through'"):
        df.gradients(model.outputs["y"], model.inputs["x"])


def test_what_cannot_be_saved_is_named_and_can_be_cut_off(tmp_path):
    dataset = df.data.Dataset.from_tensor_slices(X).batch(2)
    sources = {
        "a dataset cannot be saved": df.data.make_one_shot_iterator(dataset).get_next(),
        r"py_func 'mine.*is Python": df.py_func(np.negative, [X], df.float32, name="mine"),
        r"need placeholder 'labels'": df.placeholder(df.float32, name="labels"),
    }
    for complaint, x in sources.items():
        with pytest.raises(df.errors.DataflowError, match=complaint):
            df.saved_model.save(Evaluator(), tmp_path / "refused", {}, {"y": x + 1})
        _, call = reloaded(tmp_path, Evaluator(), {"x": x}, {"y": x + 1})
        np.testing.assert_array_equal(call(x=X)["y"], X + 1)
    assert not (tmp_path / "refused").exists()


def test_wrong_arguments(tmp_path, graph):
    x = df.placeholder(df.float32, [None, 3])
    with pytest.raises(TypeError, match="`inputs` is a dict"):
        df.saved_model.save(Evaluator(), tmp_path, [x], {"y": x})
    with pytest.raises(df.errors.NotFoundError, match="no saved model"):
        df.saved_model.load(tmp_path)
    df.saved_model.save(Evaluator(), tmp_path, {"x": x}, {"y": dense(x)})
    with pytest.raises(KeyError, match=r"no input 'z'. It has \['x'\]"):
        df.saved_model.load(tmp_path, {"z": x})
    with pytest.raises(ValueError, match=r"'x' takes float32\[\?,3\]"):
        df.saved_model.load(tmp_path, {"x": x[:, :2]})
    assert len(df.global_variables()) == 1
