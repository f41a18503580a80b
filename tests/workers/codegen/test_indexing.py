"""Scatters, sorts, searches and scans against their NumPy definitions, in both schedules."""

import numpy as np
import pytest

from dataflow.primitives import elementwise as each
from dataflow.primitives.indexing import Gather, Scatter, ScatterAdd
from dataflow.primitives.scan import Scan
from dataflow.primitives.sorting import ArgSort, Search
from tests.workers.codegen.harness import (
    SCHEDULES,
    backend,
    case,
    check,
    given,
    node,
    oclgrind_report,
)
from workers.backends.base import Call

rng = np.random.default_rng


def whole(*shape, dtype="float32", low=-50, high=50):
    """Whole numbers, whose sums are exact in any order, and which often tie."""
    return rng([high, *shape]).integers(low, high, shape).astype(dtype)


def scatter(combine, shape, indices, axis=0, start=0, dtype="float32"):
    updates = whole(*shape[:axis], *indices.shape, *shape[axis + 1 :], dtype=dtype)
    operands = whole(*shape, dtype=dtype), updates, indices
    return case(node(Scatter(combine, axis, start), *map(given, operands)), rtol=0, atol=0)


def scatters():
    few = np.array([[3, -1, 0, 3], [7, 6, 3, 2**40]])
    yield scatter(None, (7, 19), few)
    yield scatter(None, (2, 4, 19), few, axis=1, start=3)
    yield scatter(None, (7, 19), np.array(5))
    yield scatter(each.multiply, (7,), few.astype(np.int32), dtype="int8")
    # One row takes most of these, so that whole bundles of sorted updates are for it.
    many = np.where(whole(1100) > -30, 2, whole(1100, low=-2, high=9)).astype(np.int32)
    yield scatter(None, (7, 2), many)
    yield scatter(each.add, (2, 7, 2), many, axis=1, start=1)
    lists = np.stack([many, many[::-1]])
    yield case(node(ScatterAdd(1, 7, 1), given(whole(2, 1100, 2)), given(lists)))
    lists = given(whole(3, 5, dtype="int64", low=-1, high=5))
    rows = node(Gather(2, 1), given(whole(3, 2, 4, 19)), lists)
    yield case(rows)
    yield case(node(ScatterAdd(2, 4, 1), given(whole(3, 2, 5, 19)), lists))


def awkward(*shape):
    values = whole(*shape) / 4
    odd = np.array([np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 1e-42, -1e-42], np.float32)
    return np.where(whole(*shape, high=60) > 40, rng(0).choice(odd, shape), values)


def sorts():
    for shape, keep in [((5, 1), None), ((3, 20), None), ((3, 20), 4), ((2, 300), 70)]:
        for descending in (False, True):
            yield case(node(ArgSort(descending, keep), given(awkward(*shape))))
    yield case(node(ArgSort(True, 5), given(awkward(2, 300))))
    yield case(node(ArgSort(), given(whole(2, 300, dtype="int64") << 30)))
    for length in (1, 2, 21):
        rows, values = given(np.sort(awkward(2, length))), given(awkward(2, 30))
        yield case(node(Search(), rows, values))
        yield case(node(Search(True), rows, values))


def scans():
    yield case(node(Scan("sum", 0), given(whole(1100))))
    yield case(node(Scan("sum", 1, reverse=True), given(whole(2, 40, 19))))
    yield case(node(Scan("product", 1, True, True), given(whole(2, 9, dtype="int16"))))
    terms = whole(40, 19) * 20
    terms[:3, 0], terms[:35, 1], terms[7, 2], terms[7, 3] = -np.inf, -np.inf, np.inf, np.nan
    yield case(node(Scan("logsumexp", 0, exclusive=True), given(terms)))
    factors, terms = given(whole(2, 70, low=-1, high=2)), given(whole(2, 70))
    yield case(node(Scan("recurrence", 1, reverse=True), factors, terms))


FAMILIES = (scatters, sorts, scans)


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.__name__)
def test_kernels_agree_with_numpy(family, schedule):
    check(backend(schedule), family())


def everything():
    return [one for family in FAMILIES for one in family()]


def test_oclgrind_finds_nothing():
    assert oclgrind_report("tests.workers.codegen.test_indexing", "everything") == ""


def test_several_cores_share_long_work():
    row, indices = given(awkward(30_001)), whole(9000, dtype="int32", low=-5, high=900)
    cases = [case(node(ArgSort(True, keep), row)) for keep in (None, 3, 7000)]
    cases += [scatter(each.add, (rows, 19), indices) for rows in (800, 40_000)]
    cases += [case(node(Scan("sum", 0, reverse=True), given(whole(50_001))))]
    check(backend("cpu", compute_units=5), cases)


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_long_running_sum_is_compensated(schedule):
    tenths = given(np.full(200_000, 0.1, np.float32))
    check(backend(schedule), [case(node(Scan("sum", 0), tenths), rtol=1e-6)])


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("rows", [7, 300_000])
def test_a_long_scattered_sum_is_compensated(schedule, rows):
    tenths = np.full((50_000, 2), 0.1, np.float32)
    operands = np.ones((rows, 2), np.float32), tenths, np.ones(len(tenths), np.int32)
    check(backend(schedule), [case(node(Scatter(each.add), *map(given, operands)), rtol=1e-6)])


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_scatter_into_its_own_table_touches_only_its_rows(schedule):
    """The table claims 76 MB and has 532 bytes, so that touching the rest would crash."""
    device, indices = backend(schedule), np.array([5, 1, 5])
    table, updates = whole(7, 19), whole(3, 19)
    claimed = np.empty((1_000_000, 19), np.float32)
    kernel = case(node(Scatter(), *map(given, (claimed, updates, indices)))).kernel
    buffers = tuple(device.allocate(array.nbytes) for array in (table, updates, indices))
    for buffer, array in zip(buffers, (table, updates, indices), strict=True):
        device.write(buffer, array)
    device.prepare([Call(kernel, buffers, buffers[:1])])[0]()
    device.read(buffers[0], result := np.empty_like(table))
    np.testing.assert_array_equal(result, Scatter().evaluate(table, updates, indices))
