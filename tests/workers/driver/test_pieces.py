"""Variables that lie in pieces on several devices."""

from itertools import pairwise

import numpy as np
import pytest

from dataflow import dtypes, errors
from dataflow.core.shapes import TensorType
from dataflow.ir.builder import Builder
from dataflow.ir.nodes import Computation
from dataflow.primitives.boundary import Fetch, Piece, Read, Slab, Write
from dataflow.primitives.elementwise import add
from placement.schedule.build import build_schedule
from placement.schedule.schedule import Copy, Home
from placement.schedule.verify import BadScheduleError, verify
from tests.placement.made_up import cpus
from tests.workers.schedules import running
from workers.backends.numpy import NumpyBackend

TABLE = TensorType(dtypes.float32, (6, 4))
VALUES = np.arange(24, dtype=np.float32).reshape(6, 4)


def cut(axis, *bounds):
    return [Piece(axis, start, stop, TABLE.shape[axis]) for start, stop in pairwise(bounds)]


def schedule(pieces, doubles=True):
    """Device `i` fetches piece `i` of the table, and perhaps doubles it."""
    emit = Builder()
    for device, piece in enumerate(pieces):
        value = emit.on(device)(Read("t", piece.of(TABLE) if piece else TABLE, piece))
        emit(Fetch(0, piece and Slab(piece.axis, piece.start, piece.stop)), value)
        if doubles:
            emit(Write("t", piece), emit(add, value, value))
    return build_schedule(Computation(tuple(emit.nodes), (), (TABLE,)), cpus(3))


@pytest.fixture
def runner():
    with running([NumpyBackend() for _ in range(3)], type=TABLE) as runner:
        runner.variables.assign({"t": VALUES})
        yield runner


def test_each_plan_gets_its_own_cut_and_callers_see_the_whole(runner):
    cuts = [cut(0, 0, 2, 6), [None], cut(1, 0, 1, 3, 4), cut(0, 0, 5, 6), [None, None]]
    for step, each in enumerate(list(map(schedule, cuts)) * 2):
        np.testing.assert_array_equal(runner.run(each, [])[0], VALUES * 2**step)
        np.testing.assert_array_equal(runner.variables.read("t"), VALUES * 2 ** (step + 1))


def test_a_plan_that_only_reads_leaves_the_pieces_where_they_are(runner, monkeypatch):
    training, evaluation = schedule(cut(0, 0, 2, 6)), schedule([None], doubles=False)
    runner.run(training, [])
    sent, call = [], runner.worker_group.call

    def noting(method, arguments):
        if "write" in method:
            sent.extend(x.key for extents, _ in arguments.values() for x in extents)
        return call(method, arguments)

    monkeypatch.setattr(runner.worker_group, "call", noting)
    for step in (1, 2):
        np.testing.assert_array_equal(runner.run(evaluation, [])[0], VALUES * 2**step)
        runner.run(training, [])
    assert sent == ["t", "t"]


def test_a_plan_may_read_only_one_piece(runner):
    first = schedule(cut(0, 0, 2), doubles=False)
    for step in range(2):
        np.testing.assert_array_equal(runner.run(first, [])[0][:2], VALUES[:2] * 2**step)
        runner.run(schedule(cut(0, 0, 3, 6)), [])


def test_a_plan_may_not_write_only_one_piece():
    with pytest.raises(BadScheduleError, match="Only a part of 't'"):
        verify(schedule(cut(0, 0, 2)))


def test_losing_one_piece_loses_the_variable(runner):
    runner.run(schedule(cut(0, 0, 2, 6)), [])
    assert [runner.worker_group.only_copies_on(device) for device in range(3)] == [["t"], ["t"], []]
    assert runner.variables.evacuate(lambda _, devices: [0]) == ["t"]
    with pytest.raises(errors.UnavailableError, match="No replica held 't'"):
        runner.variables.read("t")


def test_a_cover_may_come_from_overlapping_cuts():
    copies = [*map(Copy, (0, 1), cut(0, 0, 4, 6)), *map(Copy, (2, 3), cut(0, 0, 3, 6))]
    home = Home.of(TABLE, copies)
    assert [copy.device for copy in home.cover({0, 3})] == [0, 3]
    assert home.cover({1, 2}) == []
    assert home.bytes_on(1) == 32
