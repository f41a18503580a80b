"""Buffer assignment: temporaries whose live ranges do not overlap share a buffer.

The largest are given buffers first, and each later one takes the first that is free for all its
life. A buffer so never grows, and no small, long-lived value keeps a large one from its use.
Symbolic sizes are ranked by the example, and a buffer is as large as its largest value in each run.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import cast

from dataflow.support import switches
from dataflow.support.symbolic.arithmetic import larger
from dataflow.support.symbolic.size import estimate, varies
from placement.schedule.program import (
    Buffer,
    End,
    HostCall,
    Launch,
    ReceiveFirst,
    Recv,
    Repeat,
    Role,
    Select,
    Send,
    Step,
    Undo,
    Value,
    values_read,
    values_written,
)


@dataclass(eq=False)
class _LiveRange:
    """One slot, or several of which each is written over the last, element for element."""

    buffer: Buffer
    first: int
    last: int


def assign_buffers(
    slots: Sequence[Buffer],
    steps: Sequence[Step],
    overwritable: Mapping[int, list[Value]],
    uploaded: Iterable[int] = (),
) -> tuple[list[Buffer], dict[int, int]]:
    """The buffers, and the buffer of each slot.

    `overwritable` gives, by a launch's place among the steps, the inputs that it may write over.
    The `uploaded` slots follow no other in their buffers, so no kernel holds up their uploads.
    """
    reuses = switches.enabled("buffer_reuse")
    range_of = _live_ranges(slots, steps, overwritable if reuses else {})
    for slot in uploaded:
        range_of[slot].first = 0
    buffers: list[Buffer] = []
    number: dict[_LiveRange, int] = {}
    lives = dict.fromkeys(range_of.values())
    outgrowing = defaultdict[int, dict[int, None]](dict)
    occupancy = _Occupancy(len(steps))
    for life in sorted(lives, key=lambda x: -estimate(x.buffer.nbytes)) if reuses else ():
        if life.buffer.role is Role.TEMPORARY:
            number[life] = occupancy.allocate(life.first, life.last)
            if number[life] == len(buffers):
                buffers.append(life.buffer)
            elif varies(held := buffers[number[life]].nbytes) or varies(life.buffer.nbytes):
                outgrowing[number[life]] |= dict.fromkeys((held, life.buffer.nbytes))
    for at, sizes in outgrowing.items():
        buffers[at] = replace(buffers[at], nbytes=larger(*sizes))
    for life in lives:
        if life not in number:
            number[life] = len(buffers)
            buffers.append(life.buffer)
    return buffers, {slot: number[life] for slot, life in range_of.items()}


def with_buffers(step: Step, buffer_of: Callable[[int], int]) -> Step:
    """The step, with each of its values in another buffer."""

    def moved(value: Value) -> Value:
        return Value(buffer_of(value.buffer), value.type)

    if isinstance(step, Launch | HostCall):
        inputs, outputs = tuple(map(moved, step.inputs)), tuple(map(moved, step.outputs))
        if isinstance(step, HostCall):
            return replace(step, inputs=inputs, outputs=outputs)
        scratch, about = step.scratch and moved(step.scratch), (step.makers, step.microbatch)
        return Launch(step.kernel, inputs, outputs, step.ops, scratch, None, *about)
    if isinstance(step, Send | Recv | ReceiveFirst) and step.value:
        return replace(step, value=moved(step.value))
    if isinstance(step, Undo):
        return Undo(cast(Launch, with_buffers(step.launch, buffer_of)))
    if isinstance(step, Repeat):
        return replace(step, limit=moved(step.limit), blank=tuple(map(moved, step.blank)))
    if isinstance(step, Select):
        return replace(step, selector=moved(step.selector))
    return step


def _live_ranges(
    slots: Sequence[Buffer], steps: Sequence[Step], overwritable: Mapping[int, list[Value]]
) -> dict[int, _LiveRange]:
    used = [[x.buffer for x in (*values_read(step), *values_written(step))] for step in steps]
    last_use = {slot: position for position, each in enumerate(used) for slot in each}
    _last_through_loops(steps, used, last_use)
    range_of: dict[int, _LiveRange] = {}
    for position, step in enumerate(steps):
        spare = {
            value.buffer: value.type
            for value in overwritable.get(position, ())
            if last_use[value.buffer] == position and slots[value.buffer].role is Role.TEMPORARY
        }
        for output in step.outputs if isinstance(step, Launch) else ():
            kind = output.type.dtype, output.type.size
            donor = next((slot for slot, x in spare.items() if (x.dtype, x.size) == kind), None)
            is_new = slots[output.buffer].role is Role.TEMPORARY and output.buffer not in range_of
            if donor is not None and is_new:
                del spare[donor]
                range_of[output.buffer] = range_of[donor]
                range_of[donor].last = last_use[output.buffer]
        for slot in used[position]:
            if slot not in range_of:
                range_of[slot] = _LiveRange(slots[slot], position, last_use[slot])
    return range_of


def _last_through_loops(
    steps: Sequence[Step], used: Sequence[list[int]], last_use: dict[int, int]
) -> None:
    """A slot that a loop uses, and that was filled before it, is needed in its next iteration."""
    starts = {step.number: at for at, step in enumerate(steps) if isinstance(step, Repeat)}
    first_use = {x: at for at in reversed(range(len(used) if starts else 0)) for x in used[at]}
    for end, step in enumerate(steps if starts else ()):
        if isinstance(step, End) and step.block.arm is None:
            start = starts[step.block.number]
            for slot in {
                x for each in used[start + 1 : end] for x in each if first_use[x] <= start
            }:
                last_use[slot] = max(last_use[slot], end)


class _Occupancy:
    """Which buffers are taken at which steps: a segment tree whose entries have a bit for each."""

    def __init__(self, steps: int) -> None:
        self._leaves = 1 << steps.bit_length()
        self._throughout = [0] * (2 * self._leaves)  # taken for all of the entry's steps
        self._sometimes = [0] * (2 * self._leaves)  # taken for any of them

    def allocate(self, first: int, last: int) -> int:
        """Take the first buffer that is free from one step to the other, both included."""
        inner = list(self._covering(first, last))
        ends = first + self._leaves, last + self._leaves
        outer = {end >> shift for end in ends for shift in range(self._leaves.bit_length())}
        taken = 0
        for entry in inner:
            taken |= self._sometimes[entry]
        for entry in outer:
            taken |= self._throughout[entry]
        bit = ~taken & (taken + 1)
        for entry in inner:
            self._throughout[entry] |= bit
        for entry in (*inner, *outer):
            self._sometimes[entry] |= bit
        return bit.bit_length() - 1

    def _covering(self, first: int, last: int) -> Iterator[int]:
        """The fewest entries that hold those steps and no others."""
        low, high = first + self._leaves, last + self._leaves + 1
        while low < high:
            if low % 2:
                yield low
            if high % 2:
                yield high - 1
            low, high = (low + 1) // 2, high // 2
