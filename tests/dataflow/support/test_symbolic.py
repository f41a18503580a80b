import itertools
import operator
import pickle
import random
from dataclasses import dataclass

import numpy as np
import pytest

from dataflow.support.symbolic.arithmetic import (
    common_factor,
    deferred,
    deferred_tuple,
    divides,
    larger,
    smaller,
    surely_less,
)
from dataflow.support.symbolic.example import (
    CoincidenceError,
    Example,
    SpecialisationError,
    estimating,
)
from dataflow.support.symbolic.formulas import compiled
from dataflow.support.symbolic.size import bound, estimate, symbol, symbols_in, varies

a, b = symbol(0), symbol(1)
POINTS = list(itertools.product((2, 3, 4, 5, 7, 8, 16, 33), repeat=2))
OPERATIONS = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod]


def random_size(rng, depth):
    """A size, and its value at each point by Python's own ints."""
    if not depth or rng.random() < 0.15:
        leaf = rng.choice([a, b, a, b, rng.randint(-4, 9)])
        return leaf, [bound(leaf, point) for point in POINTS]
    (x, xs), (y, ys) = random_size(rng, depth - 1), random_size(rng, depth - 1)
    operation = rng.choice([*OPERATIONS, *OPERATIONS, larger, smaller])
    if operation in OPERATIONS[3:] and (0 in ys or rng.random() < 0.6):
        y = rng.choice([2, 2, 3, 4, 8, -2])
        ys = [y] * len(POINTS)
    return operation(x, y), list(map(operation, xs, ys))


def test_arithmetic_agrees_with_ints():
    rng = random.Random(0)
    for _ in range(300):
        size, values = random_size(rng, 3)
        formula = compiled([size])
        assert [formula(point)[0] for point in POINTS] == values, size
        assert [bound(size, point) for point in POINTS[::9]] == values[::9]
        assert hash(pickle.loads(pickle.dumps(size))) == hash(size)


def test_what_is_sure_or_guarded_holds_at_other_sizes():
    rng, sure = random.Random(1), 0
    for _ in range(500):
        (x, xs), (y, ys) = random_size(rng, 2), random_size(rng, 2)
        if surely_less(x, y):
            sure += 1
            assert all(map(operator.lt, xs, ys)), (x, y)
        if 0 not in ys and divides(y, x):
            assert not any(map(operator.mod, xs, ys)), (x, y)
        compare, at = rng.choice([operator.lt, operator.le, operator.gt]), rng.randrange(len(xs))
        with Example(POINTS[at]) as example:
            answer = compare(x, y)
        holds = compiled([], example.conditions)
        for point, u, v in zip(POINTS, xs, ys, strict=True):
            assert (holds(point) is not None) == (compare(u, v) == answer), (x, y)
    assert sure > 50


def test_the_usual_identities_need_no_guard():
    with Example((5, 7)) as example:
        assert -(-a // 16) == (a + 15) // 16
        assert a // 2 // 2 == a // 4
        assert (a * b + b) * 12 // (a + 1) == 12 * b
        assert (a - 1) // a == 0 and -1 // a == -1
        assert 0 <= a % 8 < 8 and a // 2 < a and a - a // 2 > 0
        assert a * b * 3 > b and a != 1 and a
        assert larger(a, 2 * a, 1) == 2 * a and smaller(a, 1) == 1
        assert common_factor(6 * a * b, 4 * a * a) == 2 * a
    assert not example.conditions


def test_sizes_that_happen_to_meet_are_unequal_and_unguarded():
    with Example((64, 64)) as example:
        assert a != b and a != 64 and len({a, b, 64}) == 3
    assert not example.conditions and example.coincidence == a - 64


@pytest.mark.parametrize("test", [lambda: a - 4 == 1, lambda: bool(a - 5), lambda: a % 3 == 2])
def test_zero_one_and_remainders_are_guarded(test):
    with Example((9,)) as example:
        test()
    holds = compiled([], example.conditions)
    assert holds((10,)) is not None and holds((5,)) is None
    with Example((5,)), pytest.raises(CoincidenceError):
        test()


@pytest.mark.parametrize(
    "leak",
    [
        int,
        float,
        str,
        range,
        np.array,
        np.zeros,
        np.int64,
        "{:,}".format,
        lambda x: x / 2,
        lambda x: np.array([1, x]),
        lambda x: x * 0.5,
        lambda x: [0] * x,
        lambda x: "abc"[:x],
    ],
)
def test_the_example_never_leaks(leak):
    with Example((5,)), pytest.raises(SpecialisationError):
        leak(a)


def test_estimates_take_no_guard():
    with Example((5, 7)) as example:
        with estimating():
            assert a < b and a / 2 == 2.5 and str(a) == "5" and varies(a + 1)
        assert estimate(a * b) == 35
    assert not example.conditions


@dataclass(frozen=True)
class Box:
    content: object


def unboxed(box):
    return box.content


def test_sizes_are_found_and_bound_at_any_depth():
    plain = Box((1, "x"))
    value = {"k": [Box((a + 1, plain))], "called": deferred(unboxed, Box(b))}
    assert symbols_in(value) == {0, 1}
    result = bound(value, (2, 9))
    assert result == {"k": [Box((3, plain))], "called": 9} and result["k"][0].content[1] is plain
    assert compiled([value, deferred_tuple(divmod, 2, b, a)])((2, 9)) == (result, (4, 1))
    assert bound(a * b + a // 2, (2 * a, 3)) == 7 * a
