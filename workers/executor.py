"""Turns one device's program into a flat list of calls with every argument bound.

All the deciding happens once, here: which buffers are the transport's own memory, where the queue
must drain, and who may still stop the run. A step is then `for action in actions: action()`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from time import monotonic
from typing import TypeAlias

import numpy as np

from dataflow import switches
from dataflow.errors import DataflowError, ResourceExhaustedError
from dataflow.reference import evaluate_primitive
from placement.program import (
    Commit,
    Edge,
    HostCall,
    Launch,
    Program,
    ReceiveFirst,
    Recv,
    Role,
    Send,
    Value,
)
from placement.schedule import Quorum, Schedule
from placement.topology import DRIVER
from workers.backends.base import Backend, Call, Memory
from workers.kept import Keeping, keeping, written_buffers
from workers.mailbox import Mailbox
from workers.memory import Block, DeviceMemory, key_of

Action: TypeAlias = Callable[[], object]

# A run looks for a cancellation whenever its kernels have touched this many bytes: some
# milliseconds of work, against the microseconds that it costs to drain the queue and look.
_HOST_BYTES_PER_CHECK = 64 << 20
_CARD_BYTES_PER_CHECK = 4 << 30
# A worker that may be dropped expects to be, and is wanted for the next run: it looks more often.
_LAGGARDS_CHECKS = 16


@dataclass(frozen=True)
class Assignment:
    """One device's part in a Schedule."""

    program: Program
    edges: tuple[Edge, ...]
    peers: frozenset[int]
    decisions: frozenset[int]  # the edges by which a leader commits the others
    writes: bool  # whether the run, on any device, writes a variable
    quorum: Quorum | None = None

    @property
    def may_lag(self) -> bool:
        return self.quorum is not None and self.program.device in self.quorum.workers

    @classmethod
    def all_of(cls, schedule: Schedule) -> list[Assignment]:
        devices = frozenset(program.device for program in schedule.programs)
        decisions = frozenset(
            step.edge
            for program in schedule.programs
            for step in program.steps
            if isinstance(step, Recv) and step.decision
        )
        writes, quorum = bool(schedule.written), schedule.quorum
        spare = frozenset(quorum.workers if quorum else ())
        assignments = []
        for program in schedule.programs:
            peers = devices - (spare if program.device in spare else {program.device})
            assignments.append(cls(program, schedule.edges, peers, decisions, writes, quorum))
        return assignments


class Executor:
    """A program that is ready to run: compiled, with its memory allocated."""

    def __init__(
        self,
        assignment: Assignment,
        backend: Backend,
        memory: DeviceMemory,
        mailbox: Mailbox,
        slots: Mapping[int, np.ndarray],
    ) -> None:
        self._backend, self._memory = backend, memory
        self._blocks: list[Block] = []
        self._wrapped: dict[int, Memory] = {}
        self._variables: dict[int, Block] = {}
        try:
            kept, buffers = self._allocate_keeping(assignment.program, slots)
            assignment = replace(assignment, program=kept.program)
            binder = _Binder(assignment, backend, mailbox, slots, buffers, set(self._wrapped))
            self._steps, self._later_steps = binder.bind(kept)
        except BaseException:
            self.release()
            raise
        written = written_buffers(kept.program)
        self._written = [block for n, block in self._variables.items() if n in written]
        self._sources = [block for n, block in self._variables.items() if n not in written]
        # The sum of the sources' versions when what is kept was derived from them.
        self._derived_at: int | None = None
        last = [backend.finish] if binder.queued else []
        self._actions = self._later_actions = [*chain(*self._steps), *last]
        if kept.skipped or kept.packed:
            self._later_actions = [*chain(*self._later_steps), *last]
        else:
            self._sources = []
        self.fetches, self.all_fetches = binder.own_fetches, binder.all_fetches

    def run(self) -> None:
        version = self._begin()
        for action in self._later_actions if version == self._derived_at else self._actions:
            action()
        self._derived_at = version

    def run_timed(self) -> np.ndarray:
        """Each step's start and end, by `time.monotonic`, which a host's processes share."""
        times, version = np.empty((len(self._steps), 2)), self._begin()
        steps = self._later_steps if version == self._derived_at else self._steps
        for number, step in enumerate(steps):
            start = monotonic()
            for action in step:
                action()
            self._backend.finish()
            times[number] = start, monotonic()
        self._derived_at = version
        return times

    def release(self) -> None:
        self._steps, self._actions, self._later_steps, self._later_actions = [], [], [], []
        while self._wrapped:
            self._backend.release(self._wrapped.popitem()[1])
        self._memory.release(self._blocks)
        self._blocks = []

    def _begin(self) -> int:
        for block in self._written:
            block.version += 1
        return sum([block.version for block in self._sources])

    def _allocate_keeping(
        self, program: Program, slots: Mapping[int, np.ndarray]
    ) -> tuple[Keeping, dict[int, Memory]]:
        if switches.enabled("kept_weights"):
            kept = keeping(program, self._backend.packs)
            if kept.nbytes and self._memory.can_keep(kept.nbytes):
                try:
                    return kept, self._allocate(kept.program, slots)
                except ResourceExhaustedError:
                    self.release()
        return Keeping(program), self._allocate(program, slots)

    def _allocate(self, program: Program, slots: Mapping[int, np.ndarray]) -> dict[int, Memory]:
        in_place = self._backend.uses_host_memory and switches.enabled("zero_copy")
        buffers: dict[int, Memory] = {}
        temporaries: dict[int, int] = {}
        for number, buffer in enumerate(program.buffers):
            if buffer.variable is not None:
                key = key_of(buffer.variable, buffer.region)
                self._blocks.append(self._memory.variable(key, buffer.nbytes))
                buffers[number], self._variables[number] = self._blocks[-1].memory, self._blocks[-1]
            elif buffer.role is Role.KEPT:
                self._blocks.append(self._memory.kept(buffer.nbytes))
                buffers[number] = self._blocks[-1].memory
            elif buffer.constant is not None:
                self._blocks.append(self._memory.allocate(buffer.nbytes))
                buffers[number] = self._blocks[-1].memory
                if buffer.nbytes:
                    self._backend.write(buffers[number], buffer.constant.value)
            elif buffer.role is Role.EDGE and buffer.edge is not None and in_place:
                buffers[number] = self._wrapped[number] = self._backend.wrap(slots[buffer.edge])
            else:
                temporaries[number] = buffer.nbytes
        blocks = self._memory.temporaries(list(temporaries.values()))
        self._blocks += blocks
        return buffers | {n: block.memory for n, block in zip(temporaries, blocks, strict=True)}


class _Binder:
    """Walks a program in order, knowing at each step what the steps before it have left."""

    def __init__(
        self,
        assignment: Assignment,
        backend: Backend,
        mailbox: Mailbox,
        slots: Mapping[int, np.ndarray],
        buffers: Mapping[int, Memory],
        wrapped: set[int],
    ) -> None:
        self._assignment, self._backend, self._mailbox = assignment, backend, mailbox
        self._slots, self._buffers = slots, buffers
        self._edges = {edge.index: edge for edge in assignment.edges}
        self._slot_of = {number: assignment.program.buffers[number].edge for number in wrapped}
        self._leaders = frozenset(
            self._edges[step.edge].source
            for step in assignment.program.steps
            if isinstance(step, Recv) and step.decision
        )
        self._overlaps = not backend.uses_host_memory and switches.enabled("overlapped_copies")
        # The rest of each send whose download has begun. Kernels are queued before it, and nothing
        # else is, so a device never waits for another while it owes one.
        self._owed: list[Action] = []
        self._pledged = False
        self._unchecked_bytes = 0
        self.queued = False
        fetches = [edge for edge in assignment.edges if DRIVER in edge.destinations]
        self.all_fetches = {edge.index: slots[edge.index] for edge in fetches}
        device = assignment.program.device
        self.own_fetches = {x.index: slots[x.index] for x in fetches if x.source == device}

    def bind(self, kept: Keeping) -> tuple[list[list[Action]], list[list[Action]]]:
        """Each step's actions: in a run that derives what is kept, and in a later one."""
        steps = self._assignment.program.steps
        calls = {at: self._call(step) for at, step in enumerate(steps) if isinstance(step, Launch)}
        packed = [replace(calls[at], is_packed=True) for at in kept.packed]
        prepared = self._backend.prepare([*calls.values(), *packed]) if calls else []
        launches = dict(zip(calls, prepared, strict=False))
        bound = []
        for at, step in enumerate(steps):
            goes_ahead = isinstance(step, Launch) or (isinstance(step, Send) and step.value)
            owed = [] if goes_ahead else list(self._pay())
            match step:
                case Launch():
                    actions = self._launch(step, launches[at])
                case HostCall():
                    actions = self._host_call(step)
                case Send():
                    actions = self._send(step)
                case Recv():
                    actions = self._receive(step)
                case ReceiveFirst():
                    actions = self._receive_first(step)
                case Commit():
                    actions = self._pledge(self._assignment.peers)
            bound.append([*owed, *actions])
        if self._owed:
            bound[-1] += self._pay()
        later = list(bound)
        for at in kept.skipped:
            later[at] = [x for x in bound[at] if x is not launches[at]]
        for at, launch in zip(kept.packed, prepared[len(calls) :], strict=True):
            later[at] = [launch if x is launches[at] else x for x in bound[at]]
        return bound, later

    def _call(self, step: Launch) -> Call:
        return Call(
            step.kernel,
            tuple(self._buffers[value.buffer] for value in step.inputs),
            tuple(self._buffers[value.buffer] for value in step.outputs),
            None if step.scratch is None else self._buffers[step.scratch.buffer],
        )

    def _launch(self, step: Launch, launch: Action) -> Iterator[Action]:
        allowed = _HOST_BYTES_PER_CHECK if self._backend.uses_host_memory else _CARD_BYTES_PER_CHECK
        if self._unchecked_bytes * (_LAGGARDS_CHECKS if self._assignment.may_lag else 1) >= allowed:
            self._unchecked_bytes = 0
            yield from self._drain()
            yield self._mailbox.check
        if not self._pledged:
            self._unchecked_bytes += sum(x.type.nbytes for x in step.inputs + step.outputs)
        self.queued = True
        yield launch

    def _host_call(self, step: HostCall) -> Iterator[Action]:
        operands = []
        for value in step.inputs:
            dtype, shape = value.type.dtype.dtype, value.type.shape
            edge = self._slot_of.get(value.buffer)
            if edge is None:
                operands.append(np.empty(shape, dtype))
                yield from self._read(value, operands[-1])
            else:
                operands.append(np.ndarray(shape, dtype, self._slots[edge].data))
                if self._edges[edge].source == self._assignment.program.device:
                    yield from self._drain()
        outputs = [self._buffers[value.buffer] for value in step.outputs]
        self.queued |= bool(outputs)
        if self._assignment.may_lag:
            # The user's code must not see operands that a later run was overwriting.
            yield self._mailbox.check
        yield partial(_call_on_host, step, operands, self._backend, outputs)

    def _send(self, step: Send) -> Iterator[Action]:
        slot = self._slots[step.edge]
        cargo = {step.edge: slot}
        if step.value is None:
            deciding = step.edge in self._assignment.decisions
            # A run that has committed is never made again, so its fetches must outlive any worker.
            # They go with the votes and the decision, and whoever commits has them all.
            cargo = self.all_fetches if deciding else self.own_fetches
            yield from self._pledge(self._assignment.peers if deciding else self._leaders)
        elif self._slot_of.get(step.value.buffer) == step.edge:
            yield from self._drain()
        elif self._overlaps:
            download = _Download(self._backend, self._buffers[step.value.buffer], slot)
            self._owed.append(download.complete)
            yield download.start
        else:
            yield from self._read(step.value, slot)
        # Fetches travel with the report that ends the run.
        workers = tuple(x for x in self._edges[step.edge].destinations if x != DRIVER)
        send = partial(self._mailbox.send, step.edge, workers, cargo)
        if workers and self._owed:
            self._owed.append(send)
        elif workers:
            yield send

    def _pay(self) -> Iterator[Action]:
        owed, self._owed = self._owed, []
        return iter(owed)

    def _receive(self, step: Recv) -> Iterator[Action]:
        quorum, source = self._assignment.quorum, self._edges[step.edge].source
        if quorum and source in quorum.workers:
            yield partial(self._mailbox.unless_absent, source, list(self._arrival(step)))
        else:
            yield from self._arrival(step)

    def _arrival(self, step: Recv) -> Iterator[Action]:
        mailbox, quorum, slot = self._mailbox, self._assignment.quorum, self._slots[step.edge]
        copies = step.value is not None and self._slot_of.get(step.value.buffer) != step.edge
        # Feeds came with the order to start.
        if self._edges[step.edge].source != DRIVER:
            yield partial(mailbox.wait, step.edge, None if copies else slot)
        elif not copies:
            yield partial(mailbox.unload, step.edge, slot)
        if quorum and step.edge == quorum.roll:
            yield partial(mailbox.read_roll, step.edge, slot, quorum.workers)
        if step.value is None and self.all_fetches:
            yield partial(mailbox.unload_all, self.all_fetches)
        if copies and step.value:
            self.queued = True
            write, memory, edge = self._backend.write, self._buffers[step.value.buffer], step.edge
            yield lambda: write(memory, mailbox.take(edge, slot))

    def _receive_first(self, step: ReceiveFirst) -> Iterator[Action]:
        senders = {edge: self._edges[edge].source for edge in step.edges}
        first = partial(self._mailbox.wait_for_first, senders, step.count)
        write, memory = self._backend.write, self._buffers[step.value.buffer]
        self.queued = True
        yield lambda: write(memory, first())

    def _pledge(self, heeded: frozenset[int]) -> Iterator[Action]:
        """A vote, a decision or a commit. The first is this device's last chance to give up."""
        if not self._assignment.writes:
            return
        if not self._pledged:
            self._pledged, self._unchecked_bytes = True, 0
            yield from self._drain()
            # Only the device that decides needs the latest news.
            yield self._mailbox.raise_if_stopped if self._leaders else self._mailbox.check
        yield partial(self._mailbox.heed_only, heeded)

    def _read(self, value: Value, into: np.ndarray) -> Iterator[Action]:
        self.queued = False
        yield partial(self._backend.read, self._buffers[value.buffer], into)

    def _drain(self) -> Iterator[Action]:
        yield from self._pay()
        if self.queued:
            self.queued = False
            yield self._backend.finish


class _Download:
    def __init__(self, backend: Backend, memory: Memory, into: np.ndarray) -> None:
        self._start = partial(backend.start_read, memory, into)

    def start(self) -> None:
        self._complete = self._start()

    def complete(self) -> None:
        self._complete()


def _call_on_host(
    step: HostCall, operands: list[np.ndarray], backend: Backend, outputs: list[Memory]
) -> None:
    try:
        if not outputs:
            step.primitive.evaluate(*operands)
            return
        result = evaluate_primitive(step.primitive, step.outputs[0].type, operands)
    except DataflowError as error:
        raise type(error)(f"{step.described}: {error}") from None
    except Exception as error:
        error.add_note(f"In {step.described}")
        raise
    backend.write(outputs[0], np.require(result, requirements="C"))
