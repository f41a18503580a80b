import numpy as np
import pytest

import dataflow as df
from dataflow.core.shapes import TensorType
from dataflow.lowering import streams
from workers.session import LocalSession


class Counting:
    """Batches 0, 1 and 2, each of that value."""

    def __init__(self):
        self.position = 0

    def open(self, entropy):
        return Counting()

    def peek(self, count):
        if self.position + count > 3:
            raise df.errors.OutOfRangeError("No more.")
        return [[np.full(4, self.position + i, np.float32)] for i in range(count)]

    def advance(self, count):
        self.position += count

    def close(self):
        pass


def test_each_session_draws_once_for_each_run_that_needs_it():
    graph, source = df.get_default_graph(), Counting()
    (x,) = streams.draw(graph, source, [TensorType(df.float32, (None,))])
    rewind = streams.command(graph, source, lambda stream, fed: setattr(stream, "position", 0))
    total, other = df.reduce_sum(x), df.constant(7)
    devices = [df.LogicalDevice("CPU", driver="numpy")] * 2
    strategy = df.distribute.MirroredStrategy()
    with LocalSession(devices=devices, strategy=strategy) as a, LocalSession(devices=devices) as b:
        assert list(a.plan(total).shares.values()) == [2, 2]
        assert (a.run(other), a.run(total, {x: [5]})) == (7, 5)
        assert [a.run([total, total])[0] for _ in range(3)] == [0, 4, 8]
        with pytest.raises(df.errors.OutOfRangeError):
            a.run(total)
        assert b.run(total) == 0
        a.run(rewind)
        assert [a.run(total), a.run(total)] == [0, 4]
