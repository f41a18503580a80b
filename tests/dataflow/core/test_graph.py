"""Names, scopes, fetches, feeds, and the errors that building and running give."""

import collections
import pickle
import subprocess
import sys
import threading

import numpy as np
import pytest

import dataflow as df


def test_names_follow_scopes_and_stay_unique(graph):
    with df.name_scope("layer") as scope:
        w = df.Variable([[1.0]], name="w")
        first, second = df.matmul(w, w), df.matmul(w, w)
    with df.name_scope("layer"):
        other = df.reduce_mean(w, None, None, "loss")
    with df.name_scope(scope):
        again = df.identity(w, name="w")
    assert [t.name for t in (w, first, second, other, again)] == [
        "layer/w:0", "layer/MatMul:0", "layer/MatMul_1:0", "layer_1/loss:0", "layer/w_1:0",
    ]  # fmt: skip
    assert graph.get_tensor_by_name("layer_1/loss:0") is other
    with pytest.raises(KeyError, match="no op named 'nothing'"):
        graph.get_operation_by_name("nothing")


def test_an_op_joins_its_operands_graph(graph):
    with df.Graph().as_default() as other:
        x = df.constant(1.0)
    assert (2 * x + df.reduce_sum([x, 3])).graph is other
    with pytest.raises(ValueError, match="belongs to another graph"):
        x + df.constant(1.0)


def test_scopes_belong_to_their_thread(graph):
    x, names = df.constant(1.0), []
    with df.name_scope("mine"), df.device("CPU:1"):
        thread = threading.Thread(target=lambda: names.append(((-x).name, (-x).device)))
        thread.start()
        thread.join()
    assert names == [("Neg:0", "")]


@pytest.mark.parametrize("name", ["/gpu:1", "GPU:1", "/device:gpu:1", " /device:GPU:1 "])
def test_device_names_have_several_spellings_and_nest(name, graph):
    with df.device("/task:2"), df.device(name):
        assert df.constant(1).device == "/job:worker/task:2/device:GPU:1"
        with df.device(None):
            assert df.constant(1).device == ""


@pytest.mark.parametrize("name", ["TPU:0", "gpu:-1", "/job:ps/task:0", "gpu:0:1", 0])
def test_a_bad_device_name_is_refused(name, graph):
    with pytest.raises(ValueError, match="is not a device name"):
        df.device(name)


def test_a_building_error_names_the_op_the_line_and_the_values(graph):
    a, b = df.zeros([64, 784]), df.zeros([128, 10])
    with df.name_scope("fc1"), pytest.raises(df.errors.InvalidArgumentError) as caught:
        df.matmul(a, b)
    line = caught.tb.tb_lineno
    assert isinstance(caught.value, ValueError)
    assert str(pickle.loads(pickle.dumps(caught.value))) == (
        f"matmul 'fc1/MatMul' (test_graph.py:{line}): float32[64,784], float32[128,10]\n"
        "The inner sizes differ: 784 and 128."
    )


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda x: x + df.constant(1), TypeError, "float32 and int32"),
        (lambda x: df.constant([1, 2]) * 0.5, TypeError, "0.5 cannot be held by int32"),
        (lambda x: df.exp(df.constant(1)), TypeError, "takes floats"),
        (lambda x: x + df.zeros([2]), ValueError, "do not broadcast"),
        (lambda x: df.reshape(x, [4, -1]), ValueError, "6 elements"),
        (lambda x: df.reshape(x, [None, 3]), TypeError, "df.shape"),
        (lambda x: df.reduce_sum(x, 2), ValueError, "Axis 2 is out of range"),
        (lambda x: df.reduce_sum(x, [0, -2]), ValueError, "one axis twice"),
        (lambda x: df.concat([x, df.zeros([3, 2])], 0), ValueError, "differ"),
        (lambda x: df.slice(x, [1, 0], [2, 1]), ValueError, "not inside"),
        (lambda x: x[2], ValueError, "Index 2 is out of range"),
        (lambda x: x[[0, 1]], TypeError, "df.gather"),
        (lambda x: x[0, 0, 0], ValueError, "Too many"),
        (lambda x: bool(x), TypeError, "has no value until"),
        (lambda x: df.constant([[1], [2, 3]]), ValueError, "not a rectangular"),
        (lambda x: df.constant([None]), TypeError, "Expected numbers"),
        (lambda x: df.placeholder("datetime64"), TypeError, "not an element type"),
        (lambda x: df.placeholder(df.int32, [-1]), ValueError, "None means any"),
        (lambda x: df.transpose(df.placeholder(df.int32)), ValueError, "rank of an operand"),
        (lambda x: df.assign(x, x), TypeError, "Only a Variable"),
        (lambda x: df.Variable(x).assign([1.0]), ValueError, "differ"),
        (lambda x: df.Variable(df.placeholder(df.int32, [None])), ValueError, "fixed shape"),
        (lambda x: df.nn.dropout(x, rate=1), ValueError, "share to keep"),
        (lambda x: df.nn.max_pool(x[None, ..., None], 3, 1, "VALID"), ValueError, "window spans"),
        (lambda x: df.nn.max_pool(x[None, ..., None], 1, 1, "same"), ValueError, "'SAME'"),
        (lambda x: df.train.AdamOptimizer().minimize(x), ValueError, "no gradient"),
    ],
)
def test_mistakes_are_named_while_building(build, error, message, graph):
    with pytest.raises(error, match=message) as caught:
        build(df.zeros([2, 3]))
    assert isinstance(caught.value, df.errors.DataflowError)


def test_a_mistake_that_only_the_feeds_reveal_names_the_op(run):
    a, b = df.placeholder(df.float32, [None]), df.placeholder(df.float32, [None], name="b")
    total = df.add(a, b, name="total")
    with pytest.raises(
        ValueError, match=r"'total' \(test_graph.py:\d+\): float32\[2\], float32\[3\]"
    ):
        run(total, {a: [1, 2], b: [1, 2, 3]})
    with pytest.raises(df.errors.InvalidArgumentError, match=r"'b' .* needs a value"):
        run(total, {a: [1, 2]})
    with pytest.raises(ValueError, match=r"Cannot feed .*'b'.*\[1,1\]"):
        run(total, {a: [1], b: [[1]]})


def test_fetches_nest_and_any_tensor_can_be_fed(run):
    Pair = collections.namedtuple("Pair", "left right")
    x = df.placeholder(df.int32, [])
    doubled = df.multiply(x, 2, name="doubled")
    fetches = {"a": [doubled + 1, (df.no_op(),)], "b": Pair("doubled:0", doubled)}
    assert run(fetches, {"doubled:0": 5}) == {"a": [6, (None,)], "b": Pair(5, 5)}
    with pytest.raises(TypeError, match="Cannot fetch None"):
        run([None])


def test_a_fed_value_may_decide_a_shape(graph, run):
    rows, scale = df.placeholder(df.int32, []), df.placeholder(df.float32, [])
    filled = df.ones([rows + 1, 2]) * scale
    assert filled.shape == [None, 2]
    assert run(filled, {rows: 2, scale: 4}).tolist() == [[4, 4]] * 3
    assert run(df.zeros([df.Variable(2).assign_add(1)])).tolist() == [0] * 3


def test_integer_division_by_zero_is_an_error(run):
    x = df.placeholder(df.int32, [2])
    with pytest.raises(df.errors.InvalidArgumentError, match="division by zero"):
        run(6 // x, {x: [1, 0]})


def test_a_constant_keeps_a_copy(run):
    array = np.ones(2)
    x = df.constant(array)
    array[0] = 5
    assert run(x).tolist() == [1, 1]


def test_a_long_chain_needs_no_recursion(run):
    y = x = df.placeholder(df.float32, [2])
    for _ in range(2 * sys.getrecursionlimit()):
        y = y + x
    assert run(df.gradients(y, x), {x: [1, 1]})[0][0] == 2 * sys.getrecursionlimit() + 1


def test_importing_loads_neither_ray_nor_opencl():
    code = "import sys, dataflow; print({'ray', 'pyopencl', 'workers'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_a_constant_that_building_relied_on_cannot_be_fed(run):
    length, divisor, free = df.constant(3), df.constant(2), df.placeholder_with_default(3, [])
    fetches = [df.zeros([length + 1]), 7 // divisor, df.zeros([free])]
    for tensor in length, divisor:
        with pytest.raises(ValueError, match="relied on while building"):
            run(fetches, {tensor: 0})
    assert run(fetches, {free: 5})[2].shape == (5,)


def test_slice_takes_its_sizes_from_ints_or_tensors(run):
    x, sizes = df.placeholder(df.int32, [None, None]), df.placeholder(df.int32, [2])
    assert df.slice(x, [0, 1], [2, -1]).shape == [2, None]
    feeds = {x: np.arange(9).reshape(3, 3), sizes: [-1, 2]}
    assert run(df.slice(x, [1, 0], sizes), feeds).tolist() == [[3, 4], [6, 7]]


def test_the_gradient_of_a_long_concatenation_takes_a_few_ops_for_each_piece(graph):
    pieces = [df.placeholder(df.float32, [None]) for _ in range(100)]
    df.gradients(df.concat(pieces, 0), pieces)
    assert len(graph.get_operations()) < 10 * len(pieces)


def test_a_collection_is_filtered_by_a_regular_expression():
    w, _ = df.Variable(0, name="layer/w"), df.Variable(0, name="layer/b")
    assert df.trainable_variables(".*/w") == [w]
