"""A placement problem, and an answer to one."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

# The cost of a task on a device that cannot run it.
NEVER = math.inf


@dataclass(frozen=True, slots=True)
class Task:
    cost: tuple[float, ...]  # its time on each device
    memory: float = 0.0
    # Tasks of one group share a device. A task with none is a group by itself.
    group: int | None = None
    # A preference: what choosing each device adds to the score, though it delays nothing.
    bias: tuple[float, ...] | None = None


@dataclass(frozen=True, slots=True)
class Flow:
    """One value. It crosses to a device once, however many tasks there read it."""

    producer: int
    consumers: tuple[int, ...]
    size: float


@dataclass(frozen=True, slots=True)
class LinkCost:
    """A flow arrives `latency + size * pace` late, and adds `toll` to the score."""

    latency: float = 0.0
    pace: float = 1.0
    toll: float = 0.0


@dataclass(frozen=True, slots=True)
class Machine:
    """A device, as the search sees it."""

    lane: int  # devices of one lane share a processor, so they run one task at a time in all
    memory: float = math.inf
    overhead: float = 0.0  # added to the score if it has any task


@dataclass(frozen=True)
class Problem:
    """Tasks are listed after those that they read. Lanes are below the number of machines."""

    machines: tuple[Machine, ...]
    tasks: tuple[Task, ...]
    flows: tuple[Flow, ...]
    routes: tuple[tuple[LinkCost, ...], ...]  # by source, then destination

    @cached_property
    def inputs(self) -> list[list[tuple[int, float]]]:
        """For each task, each task that it reads and the size of the largest flow from it."""
        sizes: list[dict[int, float]] = [{} for _ in self.tasks]
        for flow in self.flows:
            for consumer in flow.consumers:
                known = sizes[consumer]
                known[flow.producer] = max(flow.size, known.get(flow.producer, 0.0))
        return [list(known.items()) for known in sizes]

    @cached_property
    def outputs(self) -> list[list[tuple[int, float]]]:
        readers: list[list[tuple[int, float]]] = [[] for _ in self.tasks]
        for task, inputs in enumerate(self.inputs):
            for producer, size in inputs:
                readers[producer].append((task, size))
        return readers

    @cached_property
    def arrivals(self) -> list[list[tuple[float, float]]]:
        """Latency and pace by destination, then source, in the form that inner loops want."""
        devices = range(len(self.machines))
        return [
            [
                (0.0, 0.0) if s == d else (self.routes[s][d].latency, self.routes[s][d].pace)
                for s in devices
            ]
            for d in devices
        ]

    @cached_property
    def group_of(self) -> list[int]:
        """Each task's index into `groups`."""
        number: dict[object, int] = {}
        keys = ((index,) if t.group is None else t.group for index, t in enumerate(self.tasks))
        return [number.setdefault(key, len(number)) for key in keys]

    @cached_property
    def groups(self) -> list[Group]:
        members: dict[int, list[int]] = {}
        for task, group in enumerate(self.group_of):
            members.setdefault(group, []).append(task)
        return [self._group(tasks) for tasks in members.values()]

    @cached_property
    def capacity(self) -> list[float]:
        # The margin only absorbs rounding in sums: 0.1 and 0.2 fit in 0.3.
        return [machine.memory * (1 + 1e-13) for machine in self.machines]

    @cached_property
    def has_tolls(self) -> bool:
        return any(route.toll for row in self.routes for route in row)

    def _group(self, members: list[int]) -> Group:
        tasks = [self.tasks[member] for member in members]
        memory = math.fsum(task.memory for task in tasks)
        cost = total([task.cost for task in tasks])
        biases = [task.bias for task in tasks if task.bias]
        room = zip(cost, self.capacity, strict=True)
        devices = tuple(d for d, (c, limit) in enumerate(room) if c < NEVER and memory <= limit)
        return Group(tuple(members), memory, cost, total(biases) if biases else None, devices)


@dataclass(frozen=True, slots=True)
class Group:
    tasks: tuple[int, ...]
    memory: float
    cost: tuple[float, ...]
    bias: tuple[float, ...] | None
    devices: tuple[int, ...]  # those that could take it if they were empty


@dataclass(frozen=True)
class Solution:
    """Each lane runs its tasks in `order`, each as early as it can."""

    devices: Sequence[int]
    order: Sequence[int]
    starts: Sequence[float]
    makespan: float
    score: float  # the makespan, with tolls, overheads and biases: what the search lowers


class InfeasibleError(Exception):
    """No assignment was found that obeys the problem."""

    def __init__(self, group: Group | None = None, *, proven: bool = True) -> None:
        self.group = group  # one that no device can take, if that is the cause
        self.proven = proven


def total(rows: Sequence[tuple[float, ...]]) -> tuple[float, ...]:
    """The sum for each device."""
    return rows[0] if len(rows) == 1 else tuple(map(sum, zip(*rows, strict=True)))
