"""The order in which a program's steps reach a device that has memory of its own."""

from dataclasses import replace

import numpy as np
import pytest

from dataflow import dtypes
from dataflow.core.shapes import TensorType
from dataflow.errors import InvalidArgumentError
from dataflow.primitives.boundary import CheckRange
from placement.schedule.program import Commit, HostCall, Recv, Send
from tests.workers.schedules import add, agreed_update, copies, increment, running
from workers.backends.base import Reading
from workers.backends.numpy import NumpyBackend


class Gpu(NumpyBackend):
    """Its downloads end only when they are waited for, unless it is `prompt`."""

    uses_host_memory = False

    def __init__(self, prompt=False):
        self.calls, self.prompt, self.pinned = [], prompt, []

    def start_read(self, memory, into):
        self.calls.append("start")
        held = memory.copy()
        return Reading(
            lambda: self.prompt, lambda: (self.calls.append("complete"), self.read(held, into))
        )

    def start_write(self, memory, array):
        self.write(memory, array)

    def pin(self, *hosts):
        self.pinned.append(nbytes := sum(x.nbytes for x in hosts))
        return lambda: self.pinned.remove(nbytes)

    def flush(self):
        pass

    def prepare(self, calls):
        return [lambda x=x: (self.calls.append("launch"), x()) for x in super().prepare(calls)]


def with_launches_after_the_send(count):
    schedule = agreed_update()
    leader, follower = schedule.programs
    fed = next(step.value for step in leader.steps if isinstance(step, Recv))
    after = 1 + next(n for n, step in enumerate(leader.steps) if isinstance(step, Send))
    steps = (*leader.steps[:after], *[add(fed, fed, fed)] * count, *leader.steps[after:])
    return replace(schedule, programs=(replace(leader, steps=steps), follower))


def test_kernels_are_queued_while_a_send_downloads():
    schedule, gpus = with_launches_after_the_send(1), [Gpu(), Gpu()]
    with running(gpus) as runner:
        runner.run(schedule, [np.ones(4, np.float32)])
        assert gpus[0].calls == ["launch", "start", "launch", "complete", "launch"]
        assert runner.run(schedule, [np.ones(4, np.float32)])[0][0] == 2
        assert copies(runner) == [4, 4]
        assert gpus[0].pinned
    assert not gpus[0].pinned


def test_a_timed_run_ends_each_send_within_its_step():
    gpus = [Gpu(), Gpu()]
    with running(gpus) as runner:
        runner.run(with_launches_after_the_send(1), [np.ones(4, np.float32)], timed=True)
        assert gpus[0].calls == ["launch", "start", "complete", "launch", "launch"]


def test_a_download_that_has_ended_is_sent_among_the_later_kernels():
    gpus = [Gpu(prompt=True), Gpu()]
    with running(gpus) as runner:
        runner.run(with_launches_after_the_send(40), [np.ones(4, np.float32)])
        assert gpus[0].calls.index("complete") < 12
        assert copies(runner) == [2, 2]


@pytest.mark.parametrize("computed", [False, True])
def test_a_check_of_indices_stops_the_commit_and_holds_no_kernel_back(computed):
    type, gpu = TensorType(dtypes.int32, (4,)), Gpu()
    schedule = increment(0, type=type)
    (program,) = schedule.programs
    receive, update = program.steps[0], program.steps[-1]
    double = add(*[receive.value] * 3)
    check = HostCall(CheckRange("Index", 10), (receive.value,), (), (), "gather")
    steps = (receive, *[double] * computed, check, double, program.steps[1], Commit(), update)
    schedule = replace(schedule, programs=(replace(program, steps=steps),))
    with running([gpu], type=type) as runner:
        runner.run(schedule, [np.full(4, 4, np.int32)])
        # Fed indices are not read back at all.
        first = ["launch", "start"] * computed + ["launch", "start", "complete"]
        assert gpu.calls[: len(first)] == first
        before = copies(runner)
        with pytest.raises(InvalidArgumentError, match="gather: Index 10 is outside"):
            runner.run(schedule, [np.full(4, 5 if computed else 10, np.int32)])
        assert copies(runner) == before
        runner.run(schedule, [np.full(4, 4, np.int32)])
        assert copies(runner) == [2 * before[0]]
