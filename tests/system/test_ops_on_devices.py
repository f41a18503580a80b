"""The op table on OpenCL, against the NumPy evaluator.

Compiling is the whole cost. The table checks the source that is generated, and other tests what
compilers make of it, so it is built without optimising, and by Intel's driver where there is one:
that takes an eighth of PoCL's usual time. Rows chosen by DATAFLOW_ROWS are built as for a user.
"""

import zlib

import numpy as np
import pyopencl
import pytest

import dataflow as df
from dataflow.primitives.elementwise import Elementwise
from tests.dataflow.oracle import Oracle
from tests.dataflow.rows import CHOSEN, batches
from tests.dataflow.rows.row import assert_same, blaming, program, report


@pytest.mark.parametrize("rows", batches(48))
def test_rows(rows, graph, local_session, monkeypatch):
    made = {row: program(row) for row in rows}
    feeds = {x: value for each in made.values() for x, value in each.feeds.items()}
    fetches = [each.fetches for each in made.values()]
    schedules, devices = ["cpu", "gpu"], 1
    if not CHOSEN:
        fetches = novel(graph, made.values())
        schedules = [schedules[zlib.crc32(rows[0].name.encode()) % 2]]
        devices = [df.LogicalDevice("CPU", driver=quickest_driver())]
        monkeypatch.setenv("PYOPENCL_BUILD_OPTIONS", "-cl-opt-disable")
        monkeypatch.setenv("DATAFLOW_DISABLE", "kernel_cache")
    expected, failures = Oracle().run(fetches, feeds), []

    for schedule in schedules:
        monkeypatch.setenv("DATAFLOW_SCHEDULE", schedule)
        session = local_session(devices=devices)
        assert session.devices[0].driver != "numpy"
        for row, ours, theirs in zip(rows, session.run(fetches, feeds), expected, strict=True):
            with blaming(failures, row):
                assert_same(ours, theirs, row.tolerance)
    report(failures)


def quickest_driver():
    names = [platform.name for platform in pyopencl.get_platforms()]
    return "intel" if any(name.startswith("Intel(R) OpenCL") for name in names) else None


def novel(graph, programs):
    """Every row's values, and the gradients that bring a new kind of primitive or window."""

    def kinds(tensors, feeds):
        primitives = (node.primitive for node in Oracle(graph).nodes(tensors, feeds))
        others = (each for each in primitives if not isinstance(each, Elementwise))
        return {(type(each), getattr(each, "window", None)) for each in others}

    seen = set().union(*(kinds(each.fetches[0], each.feeds) for each in programs))
    chosen = []
    for each in programs:
        chosen.append(each.fetches[:1])
        for order, tensors in enumerate(each.fetches[1:], 2):
            if new := kinds(tensors, each.feeds) - seen:
                seen |= new
                chosen[-1] = each.fetches[:order]
    return chosen


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_an_element_does_not_depend_on_the_size_of_its_neighbours(dtype, local_session):
    values = np.full((9, 32), 0.001, dtype)
    values[:, ::8] = np.array(
        [[1e7], [-1e10], [1e30], [np.inf], [-np.inf], [np.nan], [0], [1e-30], [-1]]
    )
    x = df.placeholder(dtype, values.shape)
    ops = df.sin, df.cos, df.exp, df.expm1, df.log, df.log1p, df.tanh, df.sigmoid, df.sqrt
    fetches = [*(op(x) for op in ops), x**x]
    actual, expected = (s.run(fetches, {x: values}) for s in (local_session(devices=1), Oracle()))
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-30)


@pytest.mark.parametrize("schedule", ["cpu", "gpu"])
def test_a_row_that_is_looked_up_often_keeps_its_gradient(schedule, local_session, monkeypatch):
    monkeypatch.setenv("DATAFLOW_SCHEDULE", schedule)
    table, rows = df.placeholder(df.float32, [3, 19]), df.placeholder(df.int32, [None])
    grad = df.convert_to_tensor(df.gradients(df.reduce_mean(df.gather(table, rows)) * 19, table)[0])
    feeds = {table: np.zeros((3, 19)), rows: np.arange(300_000) % 3 // 2 * 2}
    for session in local_session(devices=1), Oracle():
        np.testing.assert_allclose(session.run(grad, feeds).T, [[2 / 3, 0, 1 / 3]] * 19, rtol=1e-6)


def test_a_chain_of_views_keeps_its_kernels_small(local_session, monkeypatch, capsys):
    monkeypatch.setenv("DATAFLOW_DEBUG", "source")
    y = x = df.placeholder(df.int32, [2310])
    for shape in [[6, 35, 11], [10, 21, 11], [7, 15, 22]] * 4:
        y = df.reshape(df.transpose(df.reshape(y, shape)), [-1])
    feeds = {x: np.arange(2310)}
    np.testing.assert_array_equal(local_session(devices=1).run(y, feeds), Oracle().run(y, feeds))
    assert 0 < len(capsys.readouterr().err) < 100_000
