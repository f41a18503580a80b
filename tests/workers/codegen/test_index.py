import itertools
import random

from workers.codegen.index import Counter, Index, ravel, unravel
from workers.codegen.source import with_literal_sizes


def test_division_is_exact_for_every_value_of_the_counters():
    rng = random.Random(0)
    for _ in range(300):
        counters = {Counter(rng.randint(1, 5)): name for name in "ijk"}
        steps = [rng.choice([-6, -1, 0, 1, 2, 4, 6, 12]) for _ in counters]
        start, divisor = rng.randint(-9, 9), rng.choice([1, 2, 3, 4, 8, 12])
        index = (
            sum((c.index * step for c, step in zip(counters, steps, strict=True)), Index()) + start
        )
        # No dividend is negative, so C's division is Python's.
        parts = divmod(index, divisor)
        assert all(dividend.low >= 0 for part in parts for dividend in list(part.sums())[1:])
        text = with_literal_sizes(", ".join(part.c(counters) for part in parts))
        code = compile(text.replace("/", "//"), "", "eval")
        for values in itertools.product(*(range(counter.size) for counter in counters)):
            exact = start + sum(value * step for value, step in zip(values, steps, strict=True))
            assert eval(code, dict(zip("ijk", values, strict=True))) == divmod(exact, divisor)


def test_coordinates_that_are_joined_again_need_no_division():
    flat = Counter(60)
    assert ravel(unravel(flat.index, (3, 4, 5)), (3, 4, 5)) == flat.index
