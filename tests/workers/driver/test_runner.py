"""The executor, the commit protocol and the variable store, on threads."""

import os
import signal
import threading
import time

import numpy as np
import pytest

from dataflow import dtypes, errors
from dataflow.core.shapes import TensorType
from placement.schedule.program import Edge, Program, Recv, Send
from placement.schedule.schedule import Schedule
from tests.workers.schedules import agreed_update, copies, increment, running
from workers.backends.numpy import NumpyBackend
from workers.driver.loader import LOADED_SCHEDULES

ONES = [np.ones(4, np.float32)]


class Counting(NumpyBackend):
    """Keeps its own account of memory and copies, to check the worker's against."""

    def __init__(self, uses_host_memory=True):
        self.uses_host_memory = uses_host_memory
        self.blocks = {}
        self.peak = self.allocations = self.copies = self.compilations = 0

    def allocate(self, nbytes):
        memory = super().allocate(nbytes)
        self.blocks[id(memory)] = memory
        self.allocations += 1
        self.peak = max(self.peak, sum(block.nbytes for block in self.blocks.values()))
        return memory

    def wrap(self, host):
        assert self.uses_host_memory and host.ctypes.data % 128 == 0
        return host

    def release(self, memory):
        self.blocks.pop(id(memory), None)

    def write(self, memory, array, offset=0):
        self.copies += 1
        super().write(memory, array, offset)

    def prepare(self, calls):
        self.compilations += 1
        return super().prepare(calls)


def two():
    return [NumpyBackend(), NumpyBackend()]


@pytest.mark.parametrize(("host_memory", "copies_per_step"), [(True, 0), (False, 2)])
def test_a_steady_step_allocates_nothing(host_memory, copies_per_step):
    backends, schedule = [Counting(host_memory), Counting(host_memory)], agreed_update()

    def totals():
        return np.sum([(x.allocations, x.compilations, x.copies) for x in backends], axis=0)

    with running(backends) as runner:
        runner.run(schedule, ONES)
        before = totals()
        assert [runner.run(schedule, ONES)[0][0] for _ in range(3)] == [2, 4, 6]
        assert list(totals() - before) == [0, 0, 3 * copies_per_step]
        assert copies(runner) == [8, 8]
    assert not any(backend.blocks for backend in backends)


@pytest.mark.parametrize("where", ["before_send", "before_vote", "before_decision"])
def test_a_failure_reaches_the_caller_as_itself_and_changes_nothing(where):
    def fail():
        raise ZeroDivisionError("the original")

    with running(two()) as runner:
        runner.run(agreed_update(), ONES)
        with pytest.raises(ZeroDivisionError, match="the original") as caught:
            runner.run(agreed_update(**{where: fail}), ONES)
        assert where in caught.value.__notes__[0]
        assert copies(runner) == [2, 2]
        runner.run(agreed_update(), ONES)
        assert copies(runner) == [4, 4]


def test_an_error_that_cannot_be_pickled_keeps_its_message():
    def fail():
        raise ValueError("holds a lock", threading.Lock())

    with running(two()) as runner, pytest.raises(errors.DataflowError, match="holds a lock"):
        runner.run(agreed_update(before_vote=fail), ONES)


@pytest.mark.parametrize(
    ("where", "value"),
    [("before_send", 0), ("before_vote", 0), ("before_decision", 0), ("after_decision", 2)],
)
@pytest.mark.parametrize("cause", [errors.DeadlineExceededError, KeyboardInterrupt])
def test_an_abandoned_run_commits_everywhere_or_nowhere(where, value, cause):
    reached, gate = threading.Event(), threading.Event()

    def stall():
        reached.set()
        if cause is KeyboardInterrupt:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        gate.wait(30)

    with running(two(), timeout=30 if cause is KeyboardInterrupt else 0.5) as runner:
        with pytest.raises(cause):
            runner.run(agreed_update(**{where: stall}), ONES)
        assert reached.is_set()
        gate.set()
        assert copies(runner) == [value, value]
        assert runner.run(agreed_update(), [ONES[0] * 5])[0][0] == value
        assert copies(runner) == [value + 10] * 2


def test_interrupts_at_random_moments_never_split_the_replicas():
    schedule, rng, armed = agreed_update(), np.random.default_rng(0), False

    def interrupt(*_):
        if armed:
            raise KeyboardInterrupt

    previous = signal.signal(signal.SIGALRM, interrupt)
    try:
        with running(two(), timeout=20) as runner:
            runner.run(schedule, ONES)
            for delay in rng.uniform(1e-5, 1e-3, 300):
                try:
                    armed = True
                    signal.setitimer(signal.ITIMER_REAL, delay, 0.01)
                    while True:
                        runner.run(schedule, ONES)
                except KeyboardInterrupt:
                    armed = False
                first, second = copies(runner)
                assert first == second == runner.run(schedule, ONES)[0][0]
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


def test_a_send_never_waits_for_its_receiver():
    """Each device sends more messages than a pipe holds before it receives any."""
    count = 5000
    edges = tuple(Edge(n, n % 2, (1 - n % 2,), None) for n in range(2 * count))
    programs = tuple(
        Program(
            device,
            (),
            tuple(Send(x.index, None) for x in edges[device::2])
            + tuple(Recv(x.index, None) for x in edges[1 - device :: 2]),
        )
        for device in range(2)
    )
    schedule = Schedule(programs, edges, (), {}, frozenset())
    with running(two(), timeout=20) as runner:
        assert [runner.run(schedule, []) for _ in range(2)] == [[], []]


def test_variables_move_and_replicate_with_the_plans():
    with running(two()) as runner:
        on_first, on_second, on_both = increment(0), increment(1), agreed_update()
        order = [on_first, on_second, on_both, on_first, on_both, on_second]
        assert [runner.run(schedule, ONES)[0][0] for schedule in order] == [0, 1, 2, 4, 5, 7]
        assert runner.variables.homes()["v"].devices == (1,)


def test_cached_plans_never_hold_more_than_the_limit():
    backend, limit = Counting(), 10_000
    sizes = np.random.default_rng(0).integers(1, limit - 100, 12)
    schedules = [increment(0, temporary=int(size)) for size in sizes] * 3
    with running([backend], limit=limit) as runner:
        assert [runner.run(x, ONES)[0][0] for x in schedules] == list(range(len(schedules)))
        with pytest.raises(errors.ResourceExhaustedError, match=r"device 0.*limit is 10,000"):
            runner.run(increment(0, temporary=limit), ONES)
        assert runner.run(schedules[0], ONES)[0][0] == len(schedules)
        assert runner.peak_bytes() == [backend.peak]
    assert max(sizes) < backend.peak <= limit


def test_plans_share_their_temporaries():
    with running([NumpyBackend()]) as runner:
        for size in (5000, 4000, 3000):
            runner.run(increment(0, temporary=size), ONES)
        assert runner.peak_bytes() == [5000 + 16]


def test_unused_variables_give_way_to_the_limit():
    large, backend = TensorType(dtypes.float32, (1000,)), Counting()
    a, b = (increment(0, name, type=large, temporary=1) for name in "ab")
    with running([backend], limit=6000, type=large) as runner:
        feeds = [np.ones(1000, np.float32)]
        assert [runner.run(x, feeds)[0][0] for x in (a, b, a, b, a)] == [0, 0, 1, 1, 2]
    assert backend.peak <= 6000


def test_loaded_plans_and_open_files_are_bounded():
    with running([NumpyBackend()]) as runner:
        first = increment(0)
        runner.run(first, ONES)
        open_files = []
        for _ in range(2):
            for _ in range(LOADED_SCHEDULES + 1):
                runner.run(increment(0), ONES)
            open_files.append(len(os.listdir("/dev/fd")))
        assert open_files[1] <= open_files[0] + 2
        assert runner.run(first, ONES)[0][0] == 2 * LOADED_SCHEDULES + 3


def test_a_timed_run_orders_steps_across_devices():
    schedule = agreed_update(before_send=lambda: time.sleep(0.02))
    with running(two()) as runner:
        before = time.monotonic()
        runner.run(schedule, ONES, timed=True)
        after, times = time.monotonic(), runner.times()
        assert copies(runner) == [2, 2]
    for program in schedule.programs:
        flat = [before, *times[program.device].ravel(), after]
        assert len(flat) == 2 * len(program.steps) + 2 and flat == sorted(flat)
    (start, end), received = times[0][2], times[1][0, 1]
    assert start + 0.02 <= end <= received
