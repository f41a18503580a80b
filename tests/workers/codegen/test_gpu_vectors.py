"""A GPU's elementwise kernels move four elements at once, and claim only true alignment."""

import numpy as np
import pytest

from dataflow import dtypes
from dataflow.primitives import elementwise as each
from dataflow.primitives.indexing import Gather
from dataflow.primitives.movement import Slice
from dataflow.primitives.sources import Iota
from tests.workers.codegen.harness import backend, case, check, given, node, oclgrind_report


@pytest.fixture(autouse=True)
def _as_if_large(monkeypatch):
    monkeypatch.setenv("DATAFLOW_DISABLE", "generic_sizes")


def numbers(*shape, dtype=np.float32):
    return given(np.random.default_rng(shape).integers(-9, 9, shape).astype(dtype))


def columns(x, start, stop):
    return node(Slice(((0, None, 1), (start, stop, 1))), x)


def doubled(x):
    return case(node(each.add, x, x))


def by_aligned_accesses():
    """Each case, with its number of them."""
    rows = given(np.array([2, 0, 1, 2, 2]))
    return [
        (doubled(numbers(6, 2)), 2),
        (doubled(numbers(1030 * 4, dtype=dtypes.bfloat16.dtype)), 2),
        (doubled(numbers(7, 3)), 0),
        (case(node(each.add, numbers(5, 8), numbers(8))), 3),
        (case(node(each.less, numbers(5, 8), numbers(5, 1))), 2),
        (case(node(each.add, numbers(6, 6), numbers(6))), 0),
        (doubled(columns(numbers(3, 16), 4, 12)), 2),
        (doubled(columns(numbers(3, 16), 3, 11)), 1),
        (doubled(columns(numbers(3, 15), 4, 12)), 1),
        (doubled(node(Gather(0), numbers(3, 12), rows)), 2),
    ]


def cases():
    return [doubled(numbers(3, 4, dtype=np.float16)), *(x for x, _ in by_aligned_accesses())]


def test_they_agree_with_numpy():
    check(backend("gpu"), cases())


@pytest.mark.parametrize(("one", "count"), by_aligned_accesses())
def test_what_is_aligned_is_said_to_be(one, count):
    assert backend("gpu").source(one.kernel).count("4 *)(") == count


def draws():
    """Only the first two have four positions of one counter, with one count and one key."""
    one, several = given(np.int64((5 << 32) + 9)), numbers(5, 8, dtype=np.int64)

    def drawn(start, step=1, count=one, key=one):
        return case(
            node(each.Philox(), node(Iota(dtypes.int64, (5, 8), (8, step), start)), count, key)
        )

    unlike = drawn(2), drawn(0, step=2), drawn(0, count=several), drawn(0, key=several)
    return [drawn(0), drawn((1 << 40) + 4), *unlike]


def test_random_words_are_the_same_however_neighbours_share_a_block():
    check(backend("gpu"), draws())
    assert "philox_words(" in backend("gpu").source(draws()[0].kernel)


def test_oclgrind_finds_no_access_misaligned():
    assert oclgrind_report(__name__, "cases") == ""
