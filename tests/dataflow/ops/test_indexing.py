"""Writes to part of a variable, positions known at run time, and their errors."""

import itertools

import numpy as np
import pytest

import dataflow as df
from dataflow.core.shapes import TensorType
from dataflow.core.sparse import IndexedSlices
from dataflow.errors import InvalidArgumentError
from dataflow.primitives import elementwise
from dataflow.primitives.bounds import CheckCoordinates
from dataflow.primitives.indexing import Gather, Scatter, ScatterAdd
from dataflow.primitives.sources import Iota
from placement.schedule.program import Launch

TABLE = np.arange(1, 13, dtype=np.float32).reshape(4, 3)
ROWS, UPDATES = [2, 0, 2], np.float32([[2, 4, 8], [1, 0.5, 16], [32, 2, 0.25]])


@pytest.mark.parametrize(
    ("ops", "combine"),
    [
        ((df.scatter_update, df.scatter_nd_update), lambda old, new: new),
        ((df.scatter_add, df.scatter_nd_add), np.add),
        ((df.scatter_sub, df.scatter_nd_sub), np.subtract),
        ((df.scatter_mul,), np.multiply),
        ((df.scatter_div,), np.divide),
        ((df.scatter_min,), np.minimum),
        ((df.scatter_max,), np.maximum),
    ],
)
def test_scatters_apply_in_order(ops, combine, run):
    expected = TABLE.copy()
    for row, update in zip(ROWS, UPDATES, strict=True):
        expected[row] = combine(expected[row], update)
    elements = [[[row, column] for column in range(3)] for row in ROWS]
    for op, indices in zip(ops, (ROWS, elements), strict=False):
        table = df.Variable(TABLE)
        np.testing.assert_array_equal(run(op(table, indices, UPDATES)), expected)
        np.testing.assert_array_equal(run(table), expected)


def test_scatters_in_one_run_build_on_one_another(run):
    counts = df.Variable([0, 0, 0])
    run([df.scatter_add(counts, [0, 1], 1), df.scatter_add(counts, [], 7)])
    run([df.scatter_add(counts, [1, 2], [10, 10]), df.scatter_mul(counts, 1, 2)])
    assert run(counts).tolist() == [1, 22, 10]


def test_duplicates_are_summed_at_a_fixed_shape(run):
    values, rows = run(IndexedSlices(df.constant(UPDATES), df.constant(ROWS))._summed())
    assert rows.tolist() == [0, 2, -1]
    np.testing.assert_array_equal(values, [UPDATES[1], UPDATES[0] + UPDATES[2], [0, 0, 0]])


def test_pieces_of_a_table_each_take_their_own_rows():
    scatter, indices = Scatter(elementwise.add), np.array(ROWS)
    pieces = [
        scatter.piece((b - a, 3), 0, a).evaluate(TABLE[a:b], UPDATES, indices)
        for a, b in [(0, 1), (1, 4)]
    ]
    np.testing.assert_array_equal(np.concatenate(pieces), scatter.evaluate(TABLE, UPDATES, indices))


def test_slices_by_tensors_are_those_of_python(run):
    x, (start, stop, step) = df.range(4), (df.placeholder(df.int32, []) for _ in range(3))
    parts = [x[start:stop:step], x[start::step], x[:stop:step], x[start:stop], x[start::-1]]
    for a, b, c in itertools.product([-6, -4, -1, 0, 2, 4], [-5, -2, 0, 3, 9], [-3, -1, 2]):
        found, v = run(parts, {start: a, stop: b, step: c}), [0, 1, 2, 3]
        assert [part.tolist() for part in found] == [v[a:b:c], v[a::c], v[:b:c], v[a:b], v[a::-1]]


def test_the_gradient_of_a_subscript_is_dense():
    table, i = df.Variable(TABLE), df.placeholder(df.int32, [])
    for part in table[i], table[i : i + 2]:
        assert isinstance(df.gradients(part, table)[0], df.Tensor)


KEYS = [
    lambda i: i,
    lambda i: -1,
    lambda i: ...,
    lambda i: np.s_[1:3],
    lambda i: np.s_[2:2],
    lambda i: np.s_[:, i],
    lambda i: np.s_[i : i + 9, None, ::-2],
    lambda i: np.s_[-i, ..., 1:],
    lambda i: np.s_[0, i, -2],
]


@pytest.mark.parametrize("key", KEYS)
def test_assigning_to_a_subscript_is_as_in_numpy(key, run):
    expected = np.arange(60).reshape(4, 5, 3)
    variable, i = df.Variable(expected), df.placeholder(df.int32, [])
    value = -1 - expected[key(2)]
    expected[key(2)] = value
    np.testing.assert_array_equal(run(variable[key(i)].assign(value), {i: 2}), expected)
    expected[key(1)] = 7
    run(variable[key(i)].assign(7).op, {i: 1})
    np.testing.assert_array_equal(run(variable), expected)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda v, i: df.scatter_add(v, [0, i], 1.0), r"Index 4 is outside the range \[0, 4\)"),
        (lambda v, i: df.scatter_nd_update(v, [[0, i]], [1.0]), r"4, in \[0, 4\], .*\[0, 3\)"),
        (lambda v, i: df.gather_nd(v, [[-i, 0]]), r"Index -4, in \[-4, 0\], .*\[0, 4\)"),
        (lambda v, i: df.gather(v, [[i]] * 4, batch_dims=1), r"Index 4 .*\[0, 3\)"),
        (lambda v, i: v[:, -i], r"Index -4 .*\[-3, 3\)"),
        (lambda v, i: v[i].assign(0.0), r"Index 4 .*\[-4, 4\)"),
        (lambda v, i: df.slice(v, [i - 1, 0], [2, 1]), r"Start 3 .*\[0, 3\)"),
        (lambda v, i: df.unsorted_segment_max(v, [0, -1, i, 0], 4), r"id 4 .*\[0, 4\)"),
        (lambda v, i: df.segment_sum(v, [0, i, 1, 5]), "id 1 follows 4"),
        (lambda v, i: df.bincount([-i]), r"Value -4 .*\[0, inf\)"),
        (lambda v, i: df.repeat(v, [1, -i, 1], 1), "Count -4"),
        (lambda v, i: df.confusion_matrix([0], [i], 3), r"Prediction 4 .*\[0, 3\)"),
        (lambda v, i: df.reverse_sequence(v, [0, 1, i, 2], 1), r"length 4 .*\[0, 4\)"),
        (lambda v, i: df.nn.in_top_k(v, [0, 0, i, 0], 1), r"Target 4 .*\[0, 3\)"),
        (lambda v, i: df.nn.top_k(v, i), "4 elements from an axis of size 3"),
        (lambda v, i: df.invert_permutation([0, i - 4]), "Index 0 appears more than once"),
        (lambda v, i: v[: i - 1][3], "Index 3 is out of range for an axis of size 3"),
    ],
)
def test_a_bad_position_is_named_and_changes_nothing(build, message, run):
    table, i = df.Variable(TABLE), df.placeholder(df.int32, [])
    with pytest.raises(InvalidArgumentError, match=message):
        run([build(table, i), df.scatter_update(table, 0, 0.0)], {i: 4})
    np.testing.assert_array_equal(run(table), TABLE)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda v: df.scatter_add(v + 1, [0], 1.0), "writes to a Variable"),
        (lambda v: df.scatter_add(v, [0], [1.0, 2]), r"updates of shape \[1,3\], not \[2\]"),
        (lambda v: df.gather_nd(v, [[0, 0, 0]]), "at most 2"),
        (lambda v: df.gather(v, [[0]] * 4, axis=0, batch_dims=1), "shared by `batch_dims`"),
        (lambda v: df.gather(v, [0.5]), "integers"),
        (lambda v: df.sort(v, direction="down"), "'ASCENDING' or 'DESCENDING'"),
        (lambda v: v[..., 0, ...], "only one"),
        (lambda v: v[4], "Index 4 is out of range"),
        (lambda v: v[[0, 1]], "use df.gather"),
        (lambda v: v[1].assign([1.0, 2]), "does not broadcast"),
    ],
)
def test_a_mistake_is_reported_while_building(build, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build(df.Variable(TABLE))


def test_a_cache_is_written_in_place_and_read_with_one_plan(local_session):
    cache, i = df.Variable(df.zeros([2, 40, 3])), df.placeholder(df.int32, [])
    entry = df.placeholder(df.float32, [2, 3])
    write = cache[:, i].assign(entry).op
    reads = [cache[:, i : i + 2], df.slice(cache, [1, i, 0], [1, 2, 3]), cache[0, i]]
    session, expected = local_session(devices=1), np.zeros((2, 40, 3), np.float32)
    plans = []
    for position in reversed(range(30)):
        expected[:, position] = TABLE[:2] + position
        feeds = {i: position, entry: expected[:, position]}
        session.run(write, feeds)
        window, part, one = session.run(reads, {i: position})
        np.testing.assert_array_equal(window, expected[:, position : position + 2])
        np.testing.assert_array_equal(part, window[1:])
        np.testing.assert_array_equal(one, window[0, 0])
        plans += session.plan(write, feeds), session.plan(reads, {i: position})
    assert len(set(map(id, plans))) == 2
    assert list(map(is_in_place, launches_making(plans[0], expected.size))) == [True]


def test_a_variable_can_hold_the_position(run):
    ring, head = df.Variable([0, 0, 0]), df.Variable(0)
    push = [ring[head % 3].assign(head + 1).op, head.assign_add(1).op]
    for _ in range(4):
        run(push)
    assert run(ring).tolist() == [4, 2, 3]
    assert run(df.slice(ring, [head - 3], [2])).tolist() == [2, 3]
    assert run(ring[head - 3 : head + 5]).tolist() == [2, 3]


def test_scatters_to_a_variable_are_in_place(local_session):
    table, rows = df.Variable(df.zeros([100, 10])), df.placeholder(df.int32, [None, 2])
    session = local_session(devices=[df.LogicalDevice("CPU", driver="numpy")] * 2)
    with df.device("CPU:1"):
        writes = df.scatter_sub(table, rows, 1.0), df.scatter_nd_add(table, rows, [1.0])
    for write in writes:
        plan = session.plan(write.op, {rows: [[3, 4]]})
        assert list(map(is_in_place, launches_making(plan, 1000))) == [True]


def test_a_scatter_that_is_also_read_is_not_copied_back(local_session):
    cache, i = df.Variable(df.zeros([2, 40, 3])), df.placeholder(df.int32, [])
    total = df.reduce_sum(cache[1, i].assign(1.0))
    session = local_session(devices=[df.LogicalDevice("CPU", driver="numpy")])
    assert [session.run(total, {i: position}) for position in (4, 7, 4)] == [3, 6, 6]
    made = launches_making(session.plan(total, {i: 0}), 240)
    assert [(bool(x.kernel.find(Scatter)), is_in_place(x)) for x in made] == [(1, 1)]
    # The old table is read too, so the new one is a copy.
    gain = total - df.reduce_sum(cache)
    assert [session.run(gain, {i: position}) for position in (4, 9, 9)] == [0, 3, 0]
    made = launches_making(session.plan(gain, {i: 0}), 240)
    assert [(bool(x.kernel.find(Scatter)), is_in_place(x)) for x in made] == [(1, 0), (1, 1)]


@pytest.mark.parametrize("strategy", [None, df.distribute.MirroredStrategy])
def test_a_scatter_that_was_read_is_taken_back_if_the_run_fails(local_session, strategy):
    table, rows = df.Variable(np.arange(6.0)), df.placeholder(df.int32, [None])
    new = df.scatter_add(table, rows, df.gather(table, rows))
    y = df.gather([1, 2, 3], df.cast(df.reduce_max(new), df.int32) // 8)
    endless = df.while_loop(lambda x: x >= 0, lambda x: x + new[0], [new[1]])
    devices = [df.LogicalDevice("CPU", driver="numpy")] * 2
    session = local_session(devices=devices, strategy=strategy and strategy(), timeout=0.5)
    assert session.run(y, {rows: [5, 2]}) == 2
    with pytest.raises(df.errors.InvalidArgumentError, match="Index 3 is outside"):
        session.run(y, {rows: [5, 1, 5]})
    with pytest.raises(df.errors.DeadlineExceededError):
        session.run(endless, {rows: [3, 4] * 600})
    assert session.run(table).tolist() == [0, 1, 4, 3, 4, 10]


def launches_making(plan, size):
    steps = (step for program in plan._schedule.programs for step in program.steps)
    return [x for x in steps if isinstance(x, Launch) and x.outputs[0].type.size == size]


def is_in_place(launch):
    return launch.outputs[0].buffer in {value.buffer for value in launch.inputs}


@pytest.mark.parametrize(
    ("primitive", "shapes"),
    [
        (Gather(axis=2), [(3, 4), (2,)]),
        (Gather(axis=0, batch=1), [(3, 4), (3,)]),
        (ScatterAdd(length=5, axis=2), [(3, 4), (2,)]),
        (CheckCoordinates((3, 4)), [(5, 3)]),
        (Iota(df.int64, (3, 4), (1,)), []),
    ],
    ids=str,
)
def test_a_shape_rule_refuses_attributes_that_only_a_damaged_file_has(primitive, shapes):
    with pytest.raises(ValueError):
        primitive.infer(*(TensorType(df.int32, shape) for shape in shapes))
