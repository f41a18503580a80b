"""Users' own kernels, on OpenCL."""

import pickle
import runpy
from pathlib import Path

import numpy as np
import pytest

import dataflow as df
from dataflow.errors import InvalidArgumentError
from dataflow.lowering.request import Request

X = np.arange(15, dtype=np.float32).reshape(5, 3)
SCALE = """
float changed(float x) { return x * FACTOR; }
// kernel void not_this_one()
__kernel void apply(__global const float *x, __global float *y)
{
    y[get_global_id(0)] = changed(x[get_global_id(0)]);
}
"""
TOTALS = """
kernel void totals(global const float *x, global const int *weights, global double *y, long rows,
                   uint columns, float bias)
{
    const size_t row = get_global_id(0);
    y[row] = bias + 100 * rows;
    for (int i = 0; i < columns; i++)
        y[row] += x[row * columns + i] * weights[i];
}
"""


def scale(factor, **arguments):
    return df.custom_kernel(SCALE.replace("FACTOR", factor), lambda x: x, **arguments)


def totals(**changes):
    arguments = {"dtype": df.float64, "arguments": lambda x, w: [*x, 0.5]} | changes
    return df.custom_kernel(TOTALS, lambda x, w: x[0], **arguments)


def test_like_names_do_not_clash_and_ops_fit_around(local_session):
    x = df.placeholder(df.float32, [None, 3])
    double, triple = scale("2", gradient=lambda grad, y, x: grad * 2), scale("3")
    y = double(df.reshape(x + 1, [-1]), name="twice")
    fetches = [y, triple(x), triple(7.0), df.gradients(y * y, x)[0]]
    assert (y.name, fetches[1].shape) == ("twice:0", [None, 3])
    session = local_session(devices=1)
    for value in X, X[:0]:
        expected = [2 * value.ravel() + 2, 3 * value, 21, 8 * value + 8]
        for ours, theirs in zip(session.run(fetches, {x: value}), expected, strict=True):
            np.testing.assert_array_equal(ours, theirs)
    assert session.run(totals()(X[:, :0], np.int32([]))).tolist() == [500.5] * 5


def test_a_strategy_splits_only_what_is_batched(local_session):
    """The kernel adds 100 for each row that it sees, which shows how it was split."""
    x = df.placeholder(df.float32, [None, 3])
    fetches = [totals(batched=batched)(x, [1, 2, 3]) for batched in ([], [0])]
    session = local_session(devices=2, strategy=df.distribute.MirroredStrategy())
    whole, split = (session.run(y, {x: X}) - (X @ [1, 2, 3] + 0.5) for y in fetches)
    assert whole.tolist() == [500] * 5
    assert split.tolist() == [300, 300, 300, 200, 200]


def test_it_is_placed_only_on_opencl(local_session):
    y, numpy = scale("2")(X), df.LogicalDevice("CPU", driver="numpy")
    session = local_session(devices=[numpy, df.LogicalDevice("CPU")])
    np.testing.assert_array_equal(session.run(y), 2 * X)
    assert str(session.plan(y).device_of(y)).endswith("CPU:1")
    with pytest.raises(InvalidArgumentError, match="needs an OpenCL driver"):
        local_session(devices=[numpy]).run(y)


def test_a_faulty_kernel_is_reported_and_the_session_goes_on(local_session):
    session, count, weights = local_session(devices=1), df.Variable(0), [1, 2, 3]
    for result, message in [
        (
            scale("oops")(X),
            r"(?s)'apply' \(test_custom_kernels.py:.*source:2:.*oops.*2 \| float ch",
        ),
        (scale("2")(np.int32(X)), r"`float\* x` for a tensor of int32"),
        (scale("2", function="absent")(X), "not in its source, which has apply"),
        (totals(arguments=None)(X, weights), "has 6 parameters"),
        (totals(arguments=lambda x, w: [5, -3, 0])(X, weights), "`uint columns`.*argument -3"),
        (scale("2", local_size=1 << 20)(df.zeros([1 << 20])), "allows it"),
        (scale("2", local_size=4)(X), r"\(15,\) is no multiple of the local size \(4,\)"),
        (scale("2", cost=lambda x: x[7])(X), "`cost` raised IndexError"),
        (totals(batched=[1])(X, weights), "Input 1 is `batched`"),
    ]:
        with pytest.raises(InvalidArgumentError, match=message):
            session.run([result, count.assign_add(1)])
    assert session.run(count) == 0
    np.testing.assert_array_equal(session.run(scale("2", local_size=5)(X)), 2 * X)


def test_a_shape_rule_may_meet_unknown_sizes():
    def same(a, b):
        assert a == b, "They differ."
        return a

    x = df.placeholder(df.float32, [None, 3])
    assert df.custom_kernel(SCALE, lambda x: (x[0] * 2 + 1, x[1] * 2))(x).shape == [None, 6]
    assert df.custom_kernel(SCALE, lambda x: min(x))(x).shape.rank is None
    assert df.custom_kernel(SCALE, same)(x, x).shape == [None, 3]
    with pytest.raises(ValueError, match="They differ"):
        df.custom_kernel(SCALE, same)(x, x[:, :2])


def test_mistakes_while_building():
    x = df.constant(X)
    with pytest.raises(ValueError, match="the kernels apply, totals"):
        df.custom_kernel(SCALE + TOTALS, lambda x: x)
    with pytest.raises(TypeError, match="`shape` is a function"):
        df.custom_kernel(SCALE, [3])
    with pytest.raises(ValueError, match="has no gradient"):
        df.gradients(scale("2")(x), x)
    with pytest.raises(ValueError, match="gave 2 values for 1 inputs"):
        df.gradients(scale("2", gradient=lambda grad, y, x: [grad, grad])(x), x)


def test_what_reaches_a_worker_holds_no_python_function(graph):
    nodes = Request(graph, scale("2", batched=[0])(X), {}).lower().nodes
    primitives = [node.primitive for node in nodes]
    assert pickle.loads(pickle.dumps(primitives)) == primitives


@pytest.mark.parametrize("devices", [1, 2])
def test_the_example_fits_its_curve(devices, local_session):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples/custom_kernel.py"))
    strategy = df.distribute.MirroredStrategy() if devices > 1 else None
    assert example["train"](local_session(devices=devices, strategy=strategy)) < 0.01
