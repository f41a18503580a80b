"""Scatters that change a variable where it lies."""

import numpy as np
import pytest

import dataflow as df
from tests.dataflow.oracle import Oracle
from tests.placement.strategies.models import numpy_devices

ROWS = 1000


def in_turn(table, ids, read_between=False):
    first = df.scatter_add(table, ids, df.ones([3, 2]))
    with df.control_dependencies([first]):
        rows = df.gather(first, ids) if read_between else df.fill([3, 2], 2.0)
        second = df.scatter_sub(table, ids + 1, rows)
    with df.control_dependencies([second]):
        return df.scatter_update(table, [7], [[5.0, 6.0]]).op


@pytest.mark.parametrize("strategy", [None, df.distribute.MirroredStrategy()], ids=str)
@pytest.mark.parametrize("read_between", [False, True])
def test_scatters_in_turn_need_no_copy_of_the_table(read_between, strategy, local_session):
    ids = df.placeholder(df.int32, [3])
    table = df.Variable(np.arange(2 * ROWS, dtype="f").reshape(ROWS, 2))
    step, feeds = in_turn(table, ids, read_between), {ids: [6, 7, 6]}
    session, oracle = local_session(devices=numpy_devices(2), strategy=strategy), Oracle()
    for runner in (session, oracle, session, oracle):
        runner.run(step, feeds)
    with pytest.raises(df.errors.InvalidArgumentError, match="1000 is outside"):
        session.run(step, {ids: [0, 1, ROWS - 1]})
    np.testing.assert_array_equal(session.run(table), oracle.run(table))
    buffers = [x for each in session.plan(step, feeds)._schedule.programs for x in each.buffers]
    assert any(x.nbytes >= 8 * ROWS and not x.variable for x in buffers) == read_between
