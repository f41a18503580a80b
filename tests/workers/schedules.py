"""Small Schedules written by hand, with host calls that block or fail where a test wants."""

from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from dataflow import dtypes
from dataflow.core.shapes import TensorType
from dataflow.primitives import elementwise
from dataflow.primitives.base import Primitive
from placement.fusion.kernel import Instruction, Kernel
from placement.schedule.program import (
    Buffer,
    Commit,
    Edge,
    HostCall,
    Launch,
    Program,
    Recv,
    Role,
    Send,
    Value,
)
from placement.schedule.schedule import Home, Schedule
from placement.topology import DRIVER
from workers.driver import launch, transfers
from workers.driver.runner import Runner

FOUR = TensorType(dtypes.float32, (4,))


@dataclass(frozen=True)
class Hook(Primitive):
    function: Callable[[], object]

    def evaluate(self, *operands):
        self.function()


@contextmanager
def running(backends, *, limit=1 << 40, timeout=None, type=FOUR):
    """A Runner on threads, whose variables start as zeros."""
    worker_group, transport = launch.on_backends(backends, limit)
    runner = Runner(
        worker_group, transport, lambda *_: np.zeros(type.shape, type.dtype.dtype), timeout
    )
    try:
        yield runner
    finally:
        runner.close()


def add(a, b, result):
    kernel = Kernel((a.type, b.type), (Instruction(elementwise.add, (0, 1), a.type),), (2,))
    return Launch(kernel, (a, b), (result,), ("add",))


def variable(name, type=FOUR):
    return Buffer(Role.VARIABLE, type.nbytes, variable=name)


def slot(edge, type=FOUR):
    return Buffer(Role.EDGE, type.nbytes, edge=edge)


def agreed_update(**hooks):
    """Device 0 doubles the feed and sends it on. Both add it to `v`, device 0 leading.

    A hook is named for where it runs: before_send, before_vote, before_decision, after_decision.
    """

    def hook(name):
        return [HostCall(Hook(hooks[name]), (), (), (), name)] if name in hooks else []

    v, doubled, fed = (Value(number, FOUR) for number in range(3))
    leader = (
        Recv(0, fed),
        add(fed, fed, doubled),
        *hook("before_send"),
        Send(1, doubled),
        Recv(2, None),
        *hook("before_decision"),
        Send(3, None),
        Commit(),
        *hook("after_decision"),
        add(v, doubled, v),
    )
    follower = (
        Recv(1, doubled),
        Send(4, v),
        *hook("before_vote"),
        Send(2, None),
        Recv(3, None, decision=True),
        Commit(),
        add(v, doubled, v),
    )
    edges = (
        Edge(0, DRIVER, (0,), FOUR, argument=0),
        Edge(1, 0, (1,), FOUR),
        Edge(2, 1, (0,), None),
        Edge(3, 0, (1,), None),
        Edge(4, 1, (DRIVER,), FOUR, argument=0),
    )
    programs = (
        Program(0, (variable("v"), slot(1), slot(0)), leader),
        Program(1, (variable("v"), slot(1)), follower),
    )
    return Schedule(programs, edges, (FOUR,), {"v": Home(FOUR, (0, 1))}, frozenset("v"))


def increment(device, name="v", *, type=FOUR, temporary=0):
    """Fetches a variable and adds the feed to it, holding that many bytes of temporaries too."""
    v, fed = Value(0, type), Value(1, type)
    buffers = (variable(name, type), slot(0, type), Buffer(Role.TEMPORARY, temporary))
    steps = (Recv(0, fed), Send(1, v), Commit(), add(v, fed, v))
    edges = (
        Edge(0, DRIVER, (device,), type, argument=0),
        Edge(1, device, (DRIVER,), type, argument=0),
    )
    homes = {name: Home(type, (device,))}
    return Schedule((Program(device, buffers, steps),), edges, (type,), homes, frozenset([name]))


def copies(runner, name="v"):
    """The first element of the variable on each device that holds it."""
    runner.settle()
    home = runner.variables.homes()[name]
    held = {device: np.empty(home.type.shape, home.type.dtype.dtype) for device in home.devices}
    transfers.read(runner.worker_group, [transfers.Download(x, name, held[x]) for x in held])
    return [float(value[0]) for value in held.values()]
