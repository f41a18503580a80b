"""Whose value each buffer holds as a program goes on, and who reads it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from dataflow.core.shapes import TensorType
from placement.schedule.program import (
    Edge,
    HostCall,
    Launch,
    Program,
    Recv,
    Repeat,
    Role,
    Select,
    Send,
    Step,
    Value,
    values_read,
    values_written,
)


@dataclass
class Lifetime:
    """A value that is made in a run. Those alive in a step add up to its `live_bytes`."""

    op: str | None
    type: TensorType
    first: int
    last: int
    microbatch: int | None = None
    is_scratch: bool = False
    received: int | None = None  # the edge that brought it
    sent: list[int] = field(default_factory=list)
    readers: dict[str, None] = field(default_factory=dict)


def makers_of(launch: Launch) -> Sequence[str]:
    """The op of each instruction. A launch that the scheduler made for itself has just one."""
    count = len(launch.kernel.body)
    return launch.makers if len(launch.makers) == count else launch.ops[-1:] * count


def lifetimes(program: Program, edges: Sequence[Edge]) -> list[Lifetime]:
    found: list[Lifetime] = []
    held: dict[int, Lifetime] = {}

    def passes(value: Value) -> bool:
        return program.buffers[value.buffer].role in (Role.TEMPORARY, Role.EDGE)

    for at, step in enumerate(program.steps):
        for value, readers in zip(values_read(step), _readers(step), strict=False):
            if life := held.get(value.buffer):
                life.last = at
                life.readers |= dict.fromkeys(readers)
                if isinstance(step, Send):
                    life.sent.append(step.edge)
                elif isinstance(step, Launch) and life.received is not None:
                    life.microbatch = step.microbatch
        for value, life in zip(values_written(step), _made(step, at, edges), strict=True):
            if passes(value):
                if (old := held.get(value.buffer)) and old.last == at:
                    # It is written over where it lies, so the two take one buffer.
                    old.last -= 1
                held[value.buffer] = life
                found.append(life)
    return found


def _readers(step: Step) -> list[Sequence[str]]:
    """For each value that it reads, the ops that do."""
    if not isinstance(step, Launch):
        ops = step.ops if isinstance(step, HostCall | Repeat | Select) else ()
        return [ops] * len(values_read(step))
    readers: list[list[str]] = [[] for _ in step.inputs]
    for instruction, op in zip(step.kernel.body, makers_of(step), strict=True):
        for operand in instruction.operands:
            if operand < len(readers):
                readers[operand].append(op)
    return list(readers)


def _made(step: Step, at: int, edges: Sequence[Edge]) -> Iterator[Lifetime]:
    if isinstance(step, Launch):
        makers, first = makers_of(step), len(step.inputs)
        for number, value in zip(step.kernel.outputs, step.outputs, strict=True):
            yield Lifetime(makers[max(number - first, 0)], value.type, at, at, step.microbatch)
        if step.scratch:
            yield Lifetime(makers[-1], step.scratch.type, at, at, step.microbatch, is_scratch=True)
    elif isinstance(step, Recv) and step.value:
        yield Lifetime(edges[step.edge].op, step.value.type, at, at, received=step.edge)
    else:
        op = step.ops[-1] if isinstance(step, HostCall | Repeat) else None
        yield from (Lifetime(op, value.type, at, at) for value in values_written(step))
