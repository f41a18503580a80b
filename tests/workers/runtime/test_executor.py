"""The order in which a program's steps reach a device that has memory of its own."""

from dataclasses import replace

import numpy as np
import pytest

from placement.schedule.program import Recv, Send
from tests.workers.schedules import add, agreed_update, copies, running
from workers.backends.numpy import NumpyBackend


class Gpu(NumpyBackend):
    uses_host_memory = False

    def __init__(self):
        self.calls = []

    def start_read(self, memory, into):
        self.calls.append("start")
        held = memory.copy()
        return lambda: (self.calls.append("complete"), self.read(held, into))

    def prepare(self, calls):
        return [lambda x=x: (self.calls.append("launch"), x()) for x in super().prepare(calls)]


@pytest.mark.parametrize(
    ("disabled", "order"),
    [("", "launch start launch complete launch"), ("overlapped_copies", "launch launch launch")],
)
def test_kernels_are_queued_while_a_send_downloads(disabled, order, monkeypatch):
    monkeypatch.setenv("DATAFLOW_DISABLE", disabled)
    schedule, gpus = agreed_update(), [Gpu(), Gpu()]
    leader, follower = schedule.programs
    fed = next(step.value for step in leader.steps if isinstance(step, Recv))
    after = 1 + next(n for n, step in enumerate(leader.steps) if isinstance(step, Send))
    steps = (*leader.steps[:after], add(fed, fed, fed), *leader.steps[after:])
    schedule = replace(schedule, programs=(replace(leader, steps=steps), follower))
    with running(gpus) as runner:
        runner.run(schedule, [np.ones(4, np.float32)])
        assert gpus[0].calls == order.split()
        assert runner.run(schedule, [np.ones(4, np.float32)])[0][0] == 2
        assert copies(runner) == [4, 4]
