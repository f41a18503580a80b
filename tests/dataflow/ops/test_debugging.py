import sys

import numpy as np
import pytest

import dataflow as df

Failed = df.errors.InvalidArgumentError
X = np.arange(10, dtype=np.float32).reshape(5, 2)


@pytest.fixture
def mirrored(local_session):
    devices = [df.LogicalDevice("CPU", driver="numpy")] * 2
    return local_session(devices=devices, strategy=df.distribute.MirroredStrategy())


@pytest.mark.parametrize(
    ("check", "others", "good", "bad"),
    [
        ("assert_equal", [1], 1, 2),
        ("assert_none_equal", [1], 2, 1),
        ("assert_less", [1], 0, 1),
        ("assert_less_equal", [1], 1, np.nan),
        ("assert_greater", [1], 2, 1),
        ("assert_greater_equal", [1], 1, 0),
        ("assert_near", [1], 1.000001, 1.0001),
        ("assert_positive", [], 1, 0),
        ("assert_non_negative", [], 0, -1),
        ("assert_negative", [], -1, 0),
        ("assert_non_positive", [], 0, 1),
    ],
)
def test_comparisons(run, check, others, good, bad):
    x = df.placeholder(df.float32, [None])
    op = getattr(df.debugging, check)(x, *others, message="Mine.")
    assert [run(op, {x: [good] * 2}), run(op, {x: []})] == [None, None]
    with pytest.raises(Failed, match=rf"{check} .*test_debugging.py:\d+.*Mine\..* x = \[{bad}"):
        run(op, {x: [good, bad]})


@pytest.mark.parametrize(
    ("check", "complaint"),
    [
        (lambda x: df.assert_less(x, 9), r"x = \[9.0\] and y = \[9.0\]"),
        (
            lambda x: df.Assert(x < 9, ["Rows:", x, x[:0]], 1),
            r"Rows: \[\[0.0 1.0\]\n \.\.\.\n.* \[\]",
        ),
        (lambda x: df.assert_less(x, 9, [df.constant("Text"), df.size(x)]), "Text 10"),
        (lambda x: df.check_numerics(1 / (x - 9), "Inverse"), "Inverse: .* 0 NaN and 1 Inf"),
    ],
)
def test_a_failure_on_one_replica_changes_no_variable(mirrored, check, complaint):
    x, total = df.placeholder(df.float32, [None, 2]), df.Variable(0.0)
    step = [total.assign_add(df.reduce_sum(x)), check(x)]
    mirrored.run(step, {x: X - 1})
    with pytest.raises(Failed, match=complaint):
        mirrored.run(step, {x: X})
    assert mirrored.run(total) == 35


def test_the_gradient_is_checked_too(run):
    x = df.placeholder(df.float32, [None])
    y = df.sqrt(df.debugging.assert_all_finite(x, "Mine"))
    assert run(y, {x: [0, 4]}).tolist() == [0, 2]
    with pytest.raises(Failed, match=r"check_numerics.*Mine \(in the gradient\)"):
        run(df.gradients(y, x), {x: [0, 4]})


def test_a_check_in_a_branch_not_taken_does_not_fail(run):
    flag, x = df.placeholder(df.bool, []), df.constant(np.nan)
    y = df.cond(flag, lambda: df.check_numerics(x, "Mine"), lambda: 1.0)
    assert run(y, {flag: False}) == 1
    with pytest.raises(Failed, match="1 NaN"):
        run(y, {flag: True})


def test_ranks_and_shapes(run):
    x, y, free = (df.placeholder(df.float32, shape) for shape in ([None, 2], [None], None))
    with pytest.raises(ValueError, match="must have rank 1, not 2"):
        df.assert_rank(x, 1)
    with pytest.raises(ValueError, match="has size 2 but 3"):
        df.debugging.assert_shapes([(x, ["N", 3])])
    checks = [
        df.assert_rank_at_least(free, 2),
        df.debugging.assert_shapes({x: "N.", y: [..., "N"]}),
    ]
    run(checks, {free: X, x: X, y: X[:, 0]})
    with pytest.raises(Failed, match="rank at least 2, not 1"):
        run(checks[0], {free: X[0]})
    with pytest.raises(Failed, match="has size 2 but 'N' is 5"):
        run(checks[1], {x: X, y: X[0]})


def test_print_shows_the_whole_batch_once_in_each_run(mirrored, capsys):
    x = df.placeholder(df.float32, [None, 2])
    op = df.print("x", {"a": [x[:, 0] * 2, "b"]}, df.constant("é"), output_stream=sys.stdout)
    mirrored.plan(op, {x: X})
    for rows in (5, 5, 1):
        mirrored.run(op, {x: X[:rows]})
    whole = "x {'a': [[0.0 4.0 8.0 12.0 16.0], 'b']} é\n"
    assert capsys.readouterr().out == whole * 2 + "x {'a': [[0.0], 'b']} é\n"


def test_the_older_print_passes_its_input_on_in_a_loop(run, capsys):
    x = df.constant(1.0)
    y = df.while_loop(lambda y: y < 9, lambda y: df.Print(y, [y], "y=", first_n=3) * 2, [x])
    assert run([y, df.gradients(y, x)[0]]) == [16, 16]
    assert capsys.readouterr().err == "y=1.0\ny=2.0\ny=4.0\n"


def test_a_comparison_of_known_values_fails_while_building(run):
    x, limit = df.placeholder(df.float32, [None, 3]), df.constant(5)
    for build in (
        lambda: df.assert_equal(np.eye(40), 0.0, message="Mine."),
        lambda: df.assert_equal(df.shape(x)[1], 4, ["Width"], message="Mine."),
        lambda: df.debugging.assert_positive([1, 0], message="Mine."),
        lambda: df.debugging.assert_near(1.0, 1.1, message="Mine."),
        lambda: df.debugging.assert_none_equal("a", "a", message="Mine."),
    ):
        with pytest.raises(Failed, match=r"Mine\. The condition"):
            build()
    # Neither a branch that is not taken nor a constant that is fed fails early.
    taken = df.placeholder(df.bool, [])
    run(df.cond(taken, lambda: df.assert_less(2, 1), df.no_op), {taken: False})
    with pytest.raises(Failed, match="x = 11"):
        run(df.assert_less(limit + 1, 9), {limit: 10})


@pytest.mark.parametrize(
    ("dtype", "large"),
    [(df.float16, 70_000), (df.float16, -7e4), (df.float32, 1e39), (df.complex64, 1e39j)],
)
def test_a_finite_feed_never_becomes_infinite(run, dtype, large):
    x = df.placeholder(dtype, [None])
    with pytest.raises(TypeError, match=rf"Cannot feed .* cannot be held by {dtype.name}"):
        run(x, {x: np.array([1, large] * 40)})
    np.testing.assert_array_equal(run(x, {x: [np.inf, np.nan, 1e-60]}), [np.inf, np.nan, 0])
