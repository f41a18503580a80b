"""Replicas on one host keep one copy of each large variable, and divide its update between them.

    each replica:  ... vote | Commit | its part of the first update, its part of the second ...

They would all launch the same kernel on the same bits, so any of them can do any part. That is also
what survives a death: a replica that is left finishes the dead one's parts. It has by then done its
own, so whatever an update reads must last to the end of the run. A small input that would not, such
as a count of steps, is copied aside.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from dataflow.primitives.elementwise import Elementwise
from dataflow.primitives.movement import Movement
from dataflow.primitives.sources import Constant, Iota, SizeConstant
from dataflow.support import switches
from dataflow.support.symbolic.size import varies
from placement.fusion.kernel import Kernel
from placement.schedule.program import (
    Buffer,
    Commit,
    Division,
    Launch,
    Program,
    Role,
    Step,
    Undo,
    Value,
    regions_of_steps,
    values_read,
    values_written,
)
from placement.schedule.schedule import Schedule
from placement.topology import Topology

# Half of a smaller update takes about as long as its launch.
_LEAST_BYTES = 128 << 10
_BY_ELEMENT = Elementwise, Movement, Constant, Iota, SizeConstant

# A kernel, and the variables that it writes.
_Update = tuple[Kernel, tuple[str | None, ...]]


def with_updates_divided(schedule: Schedule, topology: Topology) -> Schedule:
    programs = schedule.programs
    if (
        not 1 < len(programs) == len(topology.devices)
        or not _can_share(topology)
        or schedule.quorum
        # A replica that has given up the run has reversed those changes, and could not commit it.
        or any(isinstance(step, Undo) for program in programs for step in program.steps)
    ):
        return schedule
    updates = [dict(_divisible(program)) for program in programs]
    common = set(updates[0]).intersection(*updates[1:])
    if not common:
        return schedule
    division = Division(len(programs), max(len(topology.devices[0].processors), 1))
    divided = (
        _divided(program, {own[update] for update in common}, division)
        for program, own in zip(programs, updates, strict=True)
    )
    return replace(schedule, programs=tuple(divided))


def _can_share(topology: Topology) -> bool:
    """The driver must be on their host, to see that a dead worker writes no more."""
    first = topology.devices[0]
    return (
        switches.enabled("shared_variables")
        and topology.are_alike
        and first.driver in ("pocl", "intel")
        and first.schedule == "cpu"
        and topology.share_memory
        and not first.name.task
    )


def _divisible(program: Program) -> Iterator[tuple[_Update, int]]:
    """Each update that could be divided, and its place among the steps."""
    steps, buffers = program.steps, program.buffers
    commit = next((at for at, step in enumerate(steps) if isinstance(step, Commit)), len(steps))
    users = Counter(
        buffer
        for step in steps[commit:]
        for buffer in {x.buffer for x in (*values_read(step), *values_written(step))}
    )
    last_write, regions = _last_writes(program), regions_of_steps(steps)
    for at, step in enumerate(steps[commit:], commit):
        if (
            isinstance(step, Launch)
            and not regions[at]
            and all(buffers[x.buffer].role is Role.VARIABLE for x in step.outputs)
            and all(map(_is_large, step.outputs))
            and all(buffers[x.buffer].region is None for x in step.outputs)
            and all(users[x.buffer] == 1 for x in step.outputs)
            and all(isinstance(x.primitive, _BY_ELEMENT) for x in step.kernel.body)
            and all(_is_small(x) for x in step.inputs if last_write.get(x.buffer, at) > at)
        ):
            names = tuple(buffers[x.buffer].variable for x in step.outputs)
            yield (_canonical(step).kernel, names), at


def _canonical(launch: Launch) -> Launch:
    """With no input reshaped. Fusion leaves a reshape of a device's own term, and no other's."""
    kernel, count = launch.kernel, len(launch.kernel.inputs)
    read: dict[int, Value] = {}
    for value in (*(x for step in kernel.body for x in step.operands), *kernel.outputs):
        if (held := kernel.behind_reshapes(value)) < count:
            read[value] = Value(launch.inputs[held].buffer, kernel.type_of(value))
    kept = [x for x in range(count, count + len(kernel.body)) if x not in read]
    if len(kept) == len(kernel.body) or not read.keys().isdisjoint(kernel.outputs):
        return launch
    steps = [kernel.body[value - count] for value in kept]
    inputs = list(dict.fromkeys(read[x] for step in steps for x in step.operands if x in read))
    number = {value: n for n, value in enumerate(kept, len(inputs))}
    number |= {value: inputs.index(held) for value, held in read.items() if held in inputs}
    body = (replace(x, operands=tuple(map(number.__getitem__, x.operands))) for x in steps)
    outputs = tuple(map(number.__getitem__, kernel.outputs))
    kernel = Kernel(tuple(x.type for x in inputs), tuple(body), outputs)
    return replace(launch, kernel=kernel, inputs=tuple(inputs))


def _divided(program: Program, places: set[int], division: Division) -> Program:
    buffers, last_write = list(program.buffers), _last_writes(program)
    steps: list[Step] = []
    aside: dict[Value, Value] = {}
    for at, step in enumerate(program.steps):
        if at in places and isinstance(step, Launch):
            step = _canonical(step)
            for value in step.inputs:
                if last_write.get(value.buffer, at) > at and value not in aside:
                    aside[value] = Value(len(buffers), value.type)
                    buffers.append(Buffer(Role.TEMPORARY, value.type.nbytes))
                    copy = Kernel.copying(value.type)
                    steps.append(Launch(copy, (value,), (aside[value],), step.ops[-1:]))
            inputs = tuple(aside.get(value, value) for value in step.inputs)
            step = replace(step, inputs=inputs, division=division)
        elif aside:
            written = {value.buffer for value in values_written(step)}
            aside = {old: new for old, new in aside.items() if old.buffer not in written}
        steps.append(step)
    return replace(program, buffers=tuple(buffers), steps=tuple(steps))


def _last_writes(program: Program) -> dict[int, int]:
    return {x.buffer: at for at, step in enumerate(program.steps) for x in values_written(step)}


def _is_large(value: Value) -> bool:
    return not varies(value.type.nbytes) and value.type.nbytes >= _LEAST_BYTES


def _is_small(value: Value) -> bool:
    return not varies(value.type.nbytes) and value.type.nbytes < _LEAST_BYTES
