"""Checks the buffers that a schedule really plans against the devices, and says what is too big."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from dataflow.core.shapes import TensorType
from dataflow.errors import ResourceExhaustedError
from dataflow.ir.nodes import Computation
from dataflow.support.symbolic.size import estimate
from placement.schedule.program import (
    HostCall,
    Launch,
    Program,
    Recv,
    Role,
    Send,
    values_read,
    values_written,
)
from placement.schedule.schedule import Schedule
from placement.topology import Topology

_TENSORS_NAMED = 5
# A weight of this part of a device leaves no room for its gradient and the optimiser's state.
_LARGE_PART = 4


class Refusal(ResourceExhaustedError):
    """With the schedule that came closest, for whoever would try another way."""

    def __init__(self, message: str, schedule: Schedule, overflow: float) -> None:
        super().__init__(message)
        self.schedule = schedule
        self.overflow = overflow  # the most that it needs of a device, as a multiple of its limit

    @property
    def if_split(self) -> str:
        """For a schedule that splits tensors: a line for the refusal of one that does not."""
        return (
            "With its tensors split between the devices, it would fit if each had "
            f"{math.ceil(self.overflow * 100) / 100:g} times its memory."
        )


def closest(refusals: Iterable[Refusal]) -> Refusal:
    return min(refusals, key=lambda refusal: refusal.overflow)


def is_hopeless(schedule: Schedule, topology: Topology) -> bool:
    """Whether its variables alone outweigh all the devices."""
    state = sum(estimate(home.type.nbytes) for home in schedule.homes.values())
    return bool(state > sum(device.memory for device in topology.devices))


class _Tensor(NamedTuple):
    op: str
    type: TensorType


def excess(schedule: Schedule, topology: Topology, room: Sequence[float]) -> float:
    """By how many bytes the schedule misses fitting. Zero if it fits."""
    over = 0.0
    for program in schedule.programs:
        largest = max((buffer.nbytes for buffer in program.buffers), default=0)
        over += max(program.nbytes - room[program.device], 0)
        over += max(largest - topology.devices[program.device].largest_allocation, 0)
    return over


def live_bytes(program: Program) -> list[int]:
    """The memory that holds something still needed, during each step."""
    passing = [buffer.role in (Role.TEMPORARY, Role.EDGE) for buffer in program.buffers]
    held = sum(b.nbytes for b, passes in zip(program.buffers, passing, strict=True) if not passes)
    live: dict[int, int] = {}
    totals = []
    for step in reversed(program.steps):
        reads, writes = values_read(step), values_written(step)
        for value in (*reads, *writes):
            if passing[value.buffer] and value.type.nbytes > live.get(value.buffer, 0):
                held += value.type.nbytes - live.get(value.buffer, 0)
                live[value.buffer] = value.type.nbytes
        totals.append(held)
        for buffer in {value.buffer for value in writes} - {value.buffer for value in reads}:
            held -= live.pop(buffer, 0)
    return totals[::-1]


def refusal(computation: Computation, schedule: Schedule, topology: Topology) -> Refusal:
    """The error for a run that fits nowhere, given the schedule that came closest."""

    def overflow(program: Program) -> float:
        device = topology.devices[program.device]
        largest = max((buffer.nbytes for buffer in program.buffers), default=0)
        return max(program.nbytes / device.memory, largest / device.largest_allocation)

    def described(op: str) -> str:
        return str(computation.ops[op].origin) if op in computation.ops else f"'{op}'"

    program = max(schedule.programs, key=overflow)
    device = topology.devices[program.device]
    tensors = sorted(dict.fromkeys(_tensors(program, schedule)), key=lambda x: -x.type.nbytes)
    op, type = tensors[0]
    asks = f"{described(op)} needs {type.nbytes:,} bytes for {type} on {device.name}"
    if type.nbytes > device.memory:
        lines = [f"{asks}, whose limit is {device.memory:,} bytes."]
    elif type.nbytes > device.largest_allocation:
        lines = [f"{asks}, whose limit for one allocation is {device.largest_allocation:,} bytes."]
    else:
        lines = [f"The run does not fit on {device.name}, whose limit is {device.memory:,} bytes."]
    variables = state_bytes(program)
    lines.append(f"It needs {program.nbytes:,} bytes there, {variables:,} of them for variables.")
    if len(devices := (topology.stands_for or topology).devices) > 1:
        limits = sum(each.memory for each in devices)
        lines.append(
            f"No other way was found to fit it on the {len(devices)} devices, which have "
            f"{limits:,} bytes in all."
        )
    lines.append("The largest tensors:")
    for op, type in tensors[:_TENSORS_NAMED]:
        lines.append(f"  {type.nbytes:,} bytes: {type}, {described(op)}")
    origins = (computation.ops[op].origin for op, _ in tensors if op in computation.ops)
    pinned = next((x for x in origins if x.request and not x.request.soft), None)
    if pinned and len(topology.devices) > 1:
        lines.append(f"{pinned} is pinned there. With soft=True, or no pin, it could move.")
    lines += _remedies(program, tensors[0], schedule, topology)
    return Refusal("\n".join(lines), schedule, overflow(program))


def state_bytes(program: Program) -> int:
    return sum(buffer.nbytes for buffer in program.buffers if buffer.variable is not None)


def _remedies(
    program: Program, largest: _Tensor, schedule: Schedule, topology: Topology
) -> Iterator[str]:
    device, state = topology.devices[program.device], state_bytes(program)
    homes = [schedule.homes[x.variable] for x in program.buffers if x.variable is not None]
    replicated = sum(x.type.nbytes for x in homes if len(x.devices) > 1 and not x.regions)
    # Under tensor parallelism, what a device gathers is only its lane's piece of a weight.
    is_weight = largest.op in schedule.homes or any(x.type.size == largest.type.size for x in homes)
    is_held_whole = (
        largest.op not in schedule.homes
        or largest.type.size == schedule.homes[largest.op].type.size
    )
    if largest.type.nbytes <= device.largest_allocation:
        yield f"It would fit with a memory_limit of {program.nbytes:,} bytes there."
    if is_weight and _LARGE_PART * largest.type.nbytes > min(
        device.memory, device.largest_allocation
    ):
        yield (
            "One weight is too large to hold whole. On enough devices, ShardedStrategy() splits "
            "it and its work."
            if is_held_whole
            else "Even a piece of one weight is too large. More devices would make it smaller."
        )
    elif largest.type.nbytes > min(device.memory, device.largest_allocation):
        yield (
            "One tensor is too large to hold whole. Make it smaller, or use more devices: if its "
            "ops allow, it is split under AutoStrategy, ShardedStrategy or no strategy."
        )
    elif replicated > program.nbytes / _LARGE_PART:
        yield "Each device holds all the variables. ShardedStrategy() would divide them."
    elif state > program.nbytes / 3:  # Their gradients may take as much again.
        total = sum(home.type.nbytes for home in schedule.homes.values())
        yield f"The variables alone take {total:,} bytes, so more devices would help the most."
    else:
        yield (
            "Most of it is not variables, so try a smaller batch, smaller examples, or a "
            "strategy's microbatches."
        )


def _tensors(program: Program, schedule: Schedule) -> Iterator[_Tensor]:
    for buffer in program.buffers:
        if buffer.variable is not None:
            whole = schedule.homes[buffer.variable].type
            yield _Tensor(buffer.variable, buffer.region.of(whole) if buffer.region else whole)
    for step in program.steps:
        if isinstance(step, Launch | HostCall):
            constants = (x for x in step.inputs if program.buffers[x.buffer].role is Role.CONSTANT)
            for value in (*values_written(step), *constants):
                if program.buffers[value.buffer].role is not Role.VARIABLE:
                    yield _Tensor(step.ops[-1], value.type)
        elif isinstance(step, Send | Recv) and step.value:
            role = program.buffers[step.value.buffer].role
            if isinstance(step, Recv) or role is Role.CONSTANT:
                yield _Tensor(schedule.edges[step.edge].op, step.value.type)
