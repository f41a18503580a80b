"""Every op and its first two gradients on OpenCL, under both schedules, against NumPy."""

import numpy as np
import pytest

import dataflow as df
from tests.dataflow.oracle import Oracle
from tests.dataflow.rows import ROWS, derivatives

# Rows share a plan, and so a compilation, in batches.
BATCHES = [ROWS[start : start + 16] for start in range(0, len(ROWS), 16)]


@pytest.mark.parametrize("schedule", ["cpu", "gpu"])
@pytest.mark.parametrize("rows", BATCHES, ids=lambda rows: f"{rows[0]} to {rows[-1]}")
def test_ops_agree_with_numpy(rows, schedule, local_session, monkeypatch):
    monkeypatch.setenv("DATAFLOW_SCHEDULE", schedule)
    fetches, feeds = {}, {}
    for row in rows:
        result, its_feeds = row.built()
        fetches[row.name] = [result, *derivatives(result, its_feeds)]
        feeds |= its_feeds
    session = local_session(devices=1)
    assert session.devices[0].driver != "numpy"

    actual, expected = session.run(fetches, feeds), Oracle().run(fetches, feeds)

    for name in fetches:
        for ours, theirs in zip(actual[name], expected[name], strict=True):
            np.testing.assert_allclose(
                ours, theirs, rtol=1e-4, atol=1e-5, err_msg=name, strict=True
            )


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
