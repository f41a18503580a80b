"""Branches and loops, against the same arithmetic written out, however the run is cut up."""

import numpy as np
import pytest

import dataflow as df
from dataflow.lowering import segment
from tests.dataflow.oracle import Oracle
from tests.placement.made_up import split_oracle

RNG = np.random.default_rng(0)


@pytest.fixture(params=["unrolled", "segments", "split", "workers"])
def run(request, monkeypatch, graph, local_session):
    """In the driver, with short loops unrolled and with none; and as split blocks."""
    if request.param != "unrolled":
        monkeypatch.setenv("DATAFLOW_DISABLE", "unroll")
        monkeypatch.setattr(segment, "LARGEST_FETCHED", 0)
    if request.param == "workers":
        devices = [df.LogicalDevice("CPU", driver="numpy")] * 2
        return local_session(devices=devices, strategy=df.distribute.MirroredStrategy()).run
    return (split_oracle([1, 2]) if request.param == "split" else Oracle(graph)).run


def real(*shape):
    return RNG.normal(size=shape) * 0.7


def agree(run, ours, plain, sources, feeds=None, orders=2):
    """Values, and then gradients of gradients."""
    both = [list(ours), list(plain)]
    for tensors in both:
        ys = list(tensors)
        for _ in range(orders):
            ys = list(map(df.convert_to_tensor, df.gradients([df.sin(y) for y in ys], sources)))
            tensors += ys
    for a, b in zip(run(both[0], feeds), run(both[1], feeds), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-9, atol=1e-10)


def stepped(x, step, count):
    return df.while_loop(lambda i, x: i < count, lambda i, x: (i + 1, step(x)), [0, x])[1]


def test_a_branch_on_a_variable_has_the_gradients_of_the_one_taken(run):
    x, w = df.placeholder(df.float64, [None, 3]), df.Variable(real(3, 3))
    flag = df.Variable(True)
    branches = (lambda: df.tanh(x @ w) * x, lambda: df.exp(x * df.reduce_sum(w)))
    y, feeds = df.cond(flag, *branches), {x: real(5, 3)}
    agree(run, [y], [branches[0]()], [x, w], feeds)
    run(flag.assign(False))
    agree(run, [y], [branches[1]()], [x, w], feeds)


def test_a_branch_not_taken_checks_writes_and_calls_nothing(run):
    count, calls = df.Variable(0), []
    index = df.placeholder(df.int32, [])

    def risky():
        noted = df.py_func(lambda: calls.append(1), [], [])
        with df.control_dependencies([count.assign_add(1), noted]):
            return df.gather([5, 6], index)

    y = df.cond(index + count < 3, risky, lambda: -1)
    assert [run(y, {index: i}) for i in (9, 1, 0, 1)] == [-1, 6, 5, -1]
    assert run(count) == len(calls) == 2
    run(count.assign(0))
    with pytest.raises(df.errors.InvalidArgumentError, match="Index 2 is outside"):
        run(y, {index: 2})
    assert run(count) == 0


def test_case_and_switch_case(run):
    x = df.placeholder(df.int32, [])
    pairs = [(x > 5, lambda: {"a": x * 2}), (x > 2, lambda: {"a": x * 3})]
    first = df.case(pairs, default=lambda: {"a": 0})["a"]
    numbered = df.switch_case(x, {1: lambda: 10.0, 0: lambda: 20.0}, default=lambda: 30.0)
    found = [run([first, numbered], {x: value}) for value in (-1, 0, 1, 3, 6)]
    assert found == [[0, 30], [0, 20], [0, 10], [9, 30], [12, 30]]
    with pytest.raises(df.errors.InvalidArgumentError, match="2 predicates are true"):
        run(df.case(pairs, exclusive=True), {x: 6})
    with pytest.raises(df.errors.InvalidArgumentError, match="No predicate is true"):
        run(df.case(pairs), {x: 0})


@pytest.mark.parametrize(("length", "orders"), [(0, 1), (2, 2), (9, 1)])
def test_a_recurrent_network_by_scan(run, length, orders):
    x, w = df.placeholder(df.float64, [None, None, 3]), df.Variable(real(3, 3))
    rows, first = df.transpose(x, [1, 0, 2]), df.ones([df.shape(x)[0], 3], df.float64) * w[0]

    def cell(state, row):
        return df.tanh(state @ df.transpose(w) + row) * row

    states = [first]
    for t in range(length):
        states.append(cell(states[-1], rows[t]))
    plain = df.stack(states)[1:] + 0 * df.reduce_sum(x)
    agree(run, [df.scan(cell, rows, first)], [plain], [x, w], {x: real(4, length, 3)}, orders)


def test_a_loop_that_data_ends_with_a_branch_and_a_loop_inside(run):
    x, w = df.placeholder(df.float64, [None]), df.Variable(real())
    three = df.Variable(3)

    def body(i, y):
        y = df.cond(
            df.equal(i % 2, 0), lambda: stepped(y, lambda z: df.sin(z * w), i + 1), lambda: y * x
        )
        return i + 1, y + w

    plain = x
    for i in range(3):
        for _ in range(i + 1 if i % 2 == 0 else 0):
            plain = df.sin(plain * w)
        plain = (plain * x if i % 2 else plain) + w
    _, y = df.while_loop(lambda i, _: i < three, body, [0, x])
    agree(run, [y], [plain], [x, w], {x: real(4)})


def test_shapes_may_grow_where_the_invariants_allow(run):
    x = df.placeholder(df.float64, [1, 2])

    def grow(rows):
        return df.concat([rows, df.cos(rows[-1:]) * x], 0)

    y = df.while_loop(lambda r: df.shape(r)[0] < 4, grow, [x], [df.TensorShape([None, 2])])
    agree(run, [y], [grow(grow(grow(x)))], [x], {x: real(1, 2)})
    with pytest.raises(ValueError, match="put None in `shape_invariants`"):
        df.while_loop(lambda r: df.shape(r)[0] < 4, grow, [x])


def test_nested_values_and_maximum_iterations(run):
    most = df.placeholder(df.int32, [])
    found = df.while_loop(
        lambda i, d: d["a"] < 100,
        lambda i, d: [i + 1, {"a": d["a"] + d["b"][0], "b": (d["a"],)}],
        (0, {"a": 1, "b": (1,)}),
        maximum_iterations=most,
    )
    assert run(found, {most: 3}) == (3, {"a": 5, "b": (3,)})
    assert run(found, {most: 99}) == (10, {"a": 144, "b": (89,)})
    assert run(found, {most: 0}) == (0, {"a": 1, "b": (1,)})


def test_an_iteration_sees_the_writes_of_the_last_and_gradients_see_what_it_saw(run):
    x, v = df.placeholder(df.float64, []), df.Variable(np.float64(2))

    def step(y):
        y = y * v
        with df.control_dependencies([y]), df.control_dependencies([v.assign_add(1)]):
            return df.identity(y)

    with df.control_dependencies([v.assign(3)]):
        y = stepped(x, step, 3)
    with df.control_dependencies([y]):
        after = df.identity(v)
    assert run([y, df.gradients(y, x)[0], v, after], {x: 2}) == [120, 60, 2, 6]
    assert run(v) == 6


def test_training_inside_a_loop_is_as_many_steps(run):
    x, data = df.placeholder(df.float64, [None, 2]), real(5, 2)
    inner, outer = (df.Variable(np.ones((2, 1))) for _ in range(2))

    def train(w):
        return df.train.AdamOptimizer(0.1).minimize(df.reduce_mean((x @ w - 3) ** 2), var_list=[w])

    def body(i):
        with df.control_dependencies([train(inner)]):
            return i + 1

    run(df.while_loop(lambda i: i < 10, body, [0]), {x: data})
    step = train(outer)
    for _ in range(10):
        run(step, {x: data})
    np.testing.assert_allclose(*run([inner, outer]), rtol=1e-12)


def test_random_numbers_are_fresh_in_each_iteration_and_the_same_in_the_gradient(run, graph):
    x = df.placeholder(df.float32, [10, None, 16])
    y = df.map_fn(lambda row: df.nn.dropout(row, rate=0.5), x)
    fetches, feeds = [y, df.gradients(y, x)[0]], {x: np.ones((10, 3, 16))}
    (first, grad), (second, _) = run(fetches, feeds), run(fetches, feeds)
    assert len({row.tobytes() for row in [*first, *second]}) == 20
    np.testing.assert_array_equal(first, grad)
    np.testing.assert_array_equal(first, Oracle(graph).run(y, feeds))


def test_lookups_in_bodies_keep_their_gradients_sparse(run):
    table, unused = df.Variable(real(6, 2)), df.Variable(real())
    ids = df.placeholder(df.int32, [None])

    def add(total, i):
        return total + df.cond(i > 0, lambda: df.gather(table, i) ** 2, lambda: total * 0)

    zero = np.zeros(2)
    total, _ = df.foldl(lambda s, i: (add(s[0], i), s[1] * unused), ids, (zero, zero))
    grad, none = df.gradients(total, [table, unused])
    assert none is None
    assert sorted(run(grad, {ids: [4, 0, 1, 4, 0, 0]}).indices) == [1, 4, 4]
    plain = df.reduce_sum(df.gather(table, [4, 1, 4]) ** 2, 0)
    agree(run, [total], [plain], [table], {ids: [4, 0, 1, 4, 0, 0]})


def test_tensor_arrays_in_a_ported_decoding_loop(run):
    x = df.placeholder(df.float64, [None, 2])
    inputs = df.TensorArray(df.float64, df.shape(x)[0]).unstack(x)
    outputs = df.TensorArray(df.float64, 0, dynamic_size=True).write(0, x[0])

    def body(i, outputs):
        return i + 1, outputs.write(i, outputs.read(i - 1) * inputs.read(i) + inputs.read(0))

    _, outputs = df.while_loop(lambda i, _: i < inputs.size(), body, [1, outputs])
    rows = [x[0]]
    for i in range(1, 6):
        rows.append(rows[-1] * x[i] + x[0])
    ours = [outputs.stack(), outputs.concat(), outputs.gather([2, 0])]
    plain = [df.stack(rows), df.concat(rows, 0), df.stack([rows[2], rows[0]])]
    agree(run, ours, plain, [x], {x: real(6, 2)})
    assert run(outputs.size(), {x: real(6, 2)}) == 6
    with pytest.raises(df.errors.InvalidArgumentError, match=r"Index 6 is outside the range"):
        run(inputs.read(6), {x: real(6, 2)})


def test_tensor_arrays_scatter_split_and_overwrite(run):
    x = df.placeholder(df.float64, [3])
    scattered = df.TensorArray(df.float64, 4).scatter([3, 0, 1], x).write(1, x[0] * x[1])
    parts = df.TensorArray(df.float64, 2, infer_shape=False).split(x, [2, 1])
    ours = [scattered.stack(), parts.read(0) * parts.read(1)]
    plain = [df.stack([x[1], x[0] * x[1], x[0] * 0, x[0]]), x[:2] * x[2]]
    agree(run, ours, plain, [x], {x: real(3)})


def test_a_failed_iteration_leaves_variables_as_they_were(run):
    v = df.Variable(0)
    with pytest.raises(df.errors.InvalidArgumentError, match="Index 12 is outside"):
        run(stepped(0, lambda x: x + df.gather(df.range(12), v.assign_add(1)), 40))
    assert run(v) == 0


def test_a_custom_gradient_in_a_loop(run):
    x, w = df.placeholder(df.float64, [None]), df.Variable(real())

    @df.custom_gradient
    def layer(x):
        y = df.exp(x * w)
        return y, lambda g, variables: (2 * g * y * w, [df.reduce_sum(g * y * x)])

    def plain(x):
        return df.exp((2 * x - df.stop_gradient(x)) * w)

    agree(run, [stepped(x, layer, 2)], [plain(plain(x))], [x, w], {x: real(3)}, orders=1)


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda x: df.cond(x, lambda: 1, lambda: 2), TypeError, "A predicate is one bool"),
        (lambda x: df.cond(x > 0, 1, 2), TypeError, "A branch is a function"),
        (lambda x: df.cond(x > 0, lambda: (x, x), lambda: x), ValueError, "different structures"),
        (lambda x: df.cond(x > 0, lambda: x, lambda: x > 1), TypeError, "bool and float32"),
        (lambda x: stepped(x, lambda y: y > 0, 2), TypeError, "Value 1 enters the body as"),
        (lambda x: df.while_loop(lambda *_: True, lambda a, b: a, [x, x]), ValueError, "nested"),
        (lambda x: df.map_fn(df.exp, x), ValueError, "equally many rows"),
        (lambda x: df.switch_case(0, {1: lambda: x}), ValueError, "numbered from 0"),
    ],
)
def test_mistakes_are_named_while_building(build, error, message):
    with pytest.raises(error, match=message) as caught:
        build(df.placeholder(df.float32, []))
    assert "test_control_flow.py:" in str(caught.value)


def test_a_body_keeps_its_tensors_to_itself():
    leaked = []
    stepped(1.0, lambda y: leaked.append(y * 2) or y, 2)
    with pytest.raises(ValueError, match="built inside a branch or a loop"):
        leaked[0] + 1
    with pytest.raises(ValueError, match="cannot be fetched or fed"):
        Oracle().run(leaked[0])
    with pytest.raises(ValueError, match=r"\[2\] and \[3\] differ"):
        x, y = (df.placeholder(df.float32, [None]) for _ in range(2))
        Oracle().run(df.map_fn(sum, (x, y)), {x: [1, 2], y: [1, 2, 3]})
