"""Turns one device's program into a flat list of calls with every argument bound.

All the deciding happens once, here: where the queue must drain, which tensors need a copy, and who
may still stop the run.
"""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import compress, dropwhile
from typing import TypeGuard

import numpy as np

from dataflow.core.shapes import Shape
from dataflow.primitives.base import Primitive
from dataflow.primitives.boundary import Check
from dataflow.support.symbolic.formulas import compiled
from dataflow.support.symbolic.size import estimate, symbols_in, varies
from placement.cost.steps import launch_work
from placement.schedule.program import (
    Commit,
    ControlStep,
    Edge,
    End,
    HostCall,
    Launch,
    ReceiveFirst,
    Recv,
    Repeat,
    Select,
    Send,
    Step,
    Undo,
    Value,
    When,
    values_written,
)
from placement.topology import DRIVER
from workers.backends.base import Backend, Call, Memory, OverlappingBackend
from workers.runtime.actions import call_on_host
from workers.runtime.assignment import Assignment, Branch
from workers.runtime.blocks import Action, Decider
from workers.runtime.early_uploads import EarlyUploads
from workers.runtime.kept import Keeping
from workers.runtime.mailbox import Mailbox, Relay
from workers.runtime.overlap import Overlap
from workers.runtime.sizing import Sizing
from workers.runtime.slot_layout import edge_of_sizes
from workers.support.headroom import require_headroom

# A run looks for a cancellation whenever its kernels have touched this many bytes: some
# milliseconds of work, against the microseconds that it costs to drain the queue and look.
_HOST_BYTES_PER_CHECK = 64 << 20
_GPU_BYTES_PER_CHECK = 4 << 30
# A worker that may be dropped expects to be, and is wanted for the next run: it looks more often.
_BACKUP_CHECKS = 16
# While a download is in progress, the host asks after it between so many launches.
_LAUNCHES_PER_POLL = 8
# Updates that need less than this fit in the headroom that allocation leaves.
_LEAST_UPDATE_BYTES = 8 << 20


class Binder:
    """Walks a program in order, knowing at each step what the steps before it have left."""

    def __init__(
        self,
        assignment: Assignment,
        backend: Backend,
        mailbox: Mailbox,
        slots: Mapping[int, np.ndarray],
        buffers: Mapping[int, Memory],
        wrapped: set[int],
        sizing: Sizing | None = None,
    ) -> None:
        self._assignment, self._backend, self._mailbox = assignment, backend, mailbox
        self._slots, self._buffers, self._sizing = slots, buffers, sizing
        # Gives the launches whose sizes are symbolic the values of those.
        self.resize: Callable[[Sequence[int]], bool] = lambda _: False
        self._edges = {edge.index: edge for edge in assignment.edges}
        self._slot_of = {number: assignment.program.buffers[number].edge for number in wrapped}
        self._leaders = frozenset(
            self._edges[step.edge].source
            for step in assignment.program.steps
            if isinstance(step, Recv) and step.decision
        )
        self.overlap = Overlap(backend) if isinstance(backend, OverlappingBackend) else None
        # The executor sets it, if feeds may come ahead of their runs.
        self.early: EarlyUploads | None = None
        # If a download may be in progress, the launches since the first began.
        self._overtaken: int | None = None
        # The buffers that a check reads, and for those that hold a feed now, its edge.
        checks = filter(_is_check, assignment.program.steps)
        self._checked = {value.buffer for step in checks for value in step.inputs}
        self._fed: dict[int, int] = {}
        self._is_prepared = False
        self._unchecked_bytes = 0
        self.queued = False
        self._allowed = _HOST_BYTES_PER_CHECK if backend.uses_host_memory else _GPU_BYTES_PER_CHECK
        self.decider = Decider(backend.finish, mailbox.pause)
        # What reverses a change to each buffer, and the changes that the run has made so far.
        self._undo_of: dict[int, Action] = {}
        self.undo_log: list[Action] = []
        # The loops around the step that is being bound.
        self._loops: list[int] = []
        fetches = [edge for edge in assignment.edges if DRIVER in edge.destinations]
        self.all_fetches = self._payload(edge.index for edge in fetches)
        device = assignment.program.device
        self.own_fetches = self._payload(x.index for x in fetches if x.source == device)
        self._voted_fetches = self._payload(
            x.index for x in fetches if x.source in assignment.votes_for
        )
        self.relay = assignment.branch and self._relay(assignment.branch)

    def bind(self, kept: Keeping) -> tuple[list[list[Action]], list[list[Action]]]:
        """Each step's actions: in a run that derives what is kept, and in a later one."""
        steps = self._assignment.program.steps
        calls = {at: self._call(step) for at, step in enumerate(steps) if isinstance(step, Launch)}
        undos = {at: step.launch for at, step in enumerate(steps) if isinstance(step, Undo)}
        calls |= {at: self._call(launch) for at, launch in undos.items()}
        packed = [replace(calls[at], is_packed=True) for at in kept.packed]
        prepared = self._prepared([*calls.values(), *packed])
        launches = dict(zip(calls, prepared, strict=False))
        self._undo_of = {x.outputs[0].buffer: launches[at] for at, x in undos.items()}
        bound, uploading = [], self.early and self.early.place(self._may_block)
        for at, step in enumerate(steps):
            pending: list[Action] = []
            if self.early and at == uploading:
                self.queued, pending = True, [self.early.upload_next]
            pending += self._flush() if self._may_block(step) else ()
            for value in values_written(step) if self._fed else ():
                self._fed.pop(value.buffer, None)
            match step:
                case Launch():
                    actions = self._launch(step, launches[at])
                case HostCall():
                    actions = self._sized_host_call(step)
                case Send():
                    actions = self._send(step)
                case Recv():
                    actions = self._receive(step)
                case ReceiveFirst():
                    actions = self._receive_first(step)
                case Commit():
                    actions = self._prepare_commit(self._assignment.peers)
                case Undo():
                    actions = iter(())
                case _:
                    actions = self._control(step)
            bound.append([*pending, *actions])
            if undos and isinstance(step, Commit):
                bound[-1].append(self.undo_log.clear)
        if self._overtaken is not None:
            bound[-1] += self._flush()
        later = list(bound)
        for at in kept.skipped:
            later[at] = [x for x in bound[at] if x is not launches[at]]
        for at, launch in zip(kept.packed, prepared[len(calls) :], strict=True):
            later[at] = [launch if x is launches[at] else x for x in bound[at]]
        return bound, later

    def _may_block(self, step: Step) -> bool:
        if isinstance(step, Recv):
            return self._edges[step.edge].source != DRIVER
        is_download = isinstance(step, Send) and step.value
        return not (isinstance(step, Launch) or is_download or _is_check(step))

    def _prepared(self, calls: Sequence[Call]) -> list[Action]:
        vary = [bool(self._sizing) and call.kernel.is_symbolic for call in calls]
        fixed = [call for call, is_symbolic in zip(calls, vary, strict=True) if not is_symbolic]
        launches = [iter(self._backend.prepare(fixed) if fixed else ())]
        if any(vary):
            resizable, self.resize = self._backend.prepare_resizable(list(compress(calls, vary)))
            launches.append(iter(resizable))
        return [next(launches[is_symbolic]) for is_symbolic in vary]

    def _payload(self, edges: Iterable[int]) -> dict[int, np.ndarray]:
        payload = {edge: self._slots[edge] for edge in edges}
        known = (self._edges[edge] for edge in payload if edge in self._edges)
        if self._sizing and any(varies(edge.nbytes) for edge in known):
            self._sizing.follow(payload)
        return payload

    def _relay(self, branch: Branch) -> Relay:
        sizes = [edge_of_sizes(self._assignment.edges, 0)] if self._sizing else []

        def slots(feeds: Sequence[Edge]) -> dict[int, np.ndarray]:
            return self._payload(edge.index for edge in (*sizes, *feeds))

        onward = {child: slots(feeds) for child, feeds in branch.children.items()}
        fetches = (x for x in self.all_fetches if self._edges[x].source in branch.subtree)
        return Relay(
            branch.parent, slots(branch.feeds) if onward else {}, onward, self._payload(fetches)
        )

    def _call(self, step: Launch) -> Call:
        return Call(
            step.kernel,
            tuple(self._buffers[value.buffer] for value in step.inputs),
            tuple(self._buffers[value.buffer] for value in step.outputs),
            None if step.scratch is None else self._buffers[step.scratch.buffer],
        )

    def _launch(self, step: Launch, launch: Action) -> Iterator[Action]:
        if (
            self._unchecked_bytes * (_BACKUP_CHECKS if self._assignment.may_lag else 1)
            >= self._allowed
        ):
            self._unchecked_bytes = 0
            if self.overlap and not (self._assignment.may_lag or self._loops):
                yield self.overlap.drain_if_slow
            else:
                yield from self._drain()
            yield self._mailbox.check
        if self.overlap and self._overtaken is not None:
            self._overtaken += 1
            if self._overtaken % _LAUNCHES_PER_POLL == 0:
                yield self.overlap.poll
        if self._loops:
            # Of a stack it touches only a row.
            touched = int(estimate(launch_work(step).nbytes))
            self._unchecked_bytes += touched
            self.decider.costs[self._loops[-1]] += touched / self._allowed
        elif not self._is_prepared:
            self._unchecked_bytes += sum(
                estimate(x.type.nbytes) for x in step.inputs + step.outputs
            )
        if undo := self._undo_of.get(step.outputs[0].buffer):
            yield partial(self.undo_log.append, undo)
        self.queued = True
        yield launch

    def _control(self, step: ControlStep) -> Iterator[Action]:
        match step:
            case Repeat():
                self.decider.add_loop(step, (yield from self._on_host(step.limit)))
                self._loops.append(step.number)
            case Select():
                yield partial(self.decider.select, step, (yield from self._on_host(step.selector)))
            case End() if step.block.arm is None:
                self._loops.pop()
        # What an iteration leaves queued meets the next, and a block may have been skipped.
        self.queued |= not isinstance(step, Select | When)

    def _on_host(self, value: Value, shape: Shape = None) -> Generator[Action, None, np.ndarray]:
        """An array that holds the value once these actions have run."""
        dtype, shape = value.type.dtype.dtype, shape or value.type.shape
        if (edge := self._slot_of.get(value.buffer)) is None:
            array = np.empty(shape, dtype)
            yield from self._read(value, array)
            return array
        if self._edges[edge].source == self._assignment.program.device:
            yield from self._drain()
        return np.ndarray(shape, dtype, self._slots[edge].data)

    def _sized_host_call(self, step: HostCall) -> Iterator[Action]:
        sizing, was_queued = self._sizing, self.queued
        parts = step.primitive, *(value.type.shape for value in step.inputs)
        call = partial(self._host_call, step)
        if self.overlap and _is_check(step):
            self._overtaken = self._overtaken or 0
            # A loop may write over a feed after the check, and before its next iteration.
            fed = [None if self._loops else self._fed.get(x.buffer) for x in step.inputs]
            call = partial(self._deferred_check, step, self.overlap, fed)
        if not (sizing and symbols_in(parts)):
            return call(*parts)
        formula = compiled(parts)

        def bind() -> list[Action]:
            self.queued = was_queued
            return list(call(*formula(sizing.sizes)))

        # The steps after it must know what it leaves queued.
        bind()
        return iter([sizing.late(bind)])

    def _host_call(self, step: HostCall, primitive: Primitive, *shapes: Shape) -> Iterator[Action]:
        operands = []
        for value, shape in zip(step.inputs, shapes, strict=True):
            operands.append((yield from self._on_host(value, shape)))
        outputs = [self._buffers[value.buffer] for value in step.outputs]
        self.queued |= bool(outputs)
        if self._assignment.may_lag:
            # The user's code must not see operands that a later run was overwriting.
            yield self._mailbox.check
        yield partial(call_on_host, step, primitive, operands, self._backend, outputs)

    def _deferred_check(
        self,
        step: HostCall,
        overlap: Overlap,
        fed: Sequence[int | None],
        primitive: Primitive,
        *shapes: Shape,
    ) -> Iterator[Action]:
        """Kernels never trap, so they need not wait for it. Feeds are read where they came."""
        operands, reads = [], []
        for value, edge, shape in zip(step.inputs, fed, shapes, strict=True):
            slot = None if edge is None else self._slots[edge].data
            operands.append(np.ndarray(shape, value.type.dtype.dtype, slot))
            if edge is None:
                reads.append((self._buffers[value.buffer], operands[-1]))
        check = partial(call_on_host, step, primitive, operands, self._backend, [])
        yield partial(overlap.download, reads, check)

    def _send(self, step: Send) -> Iterator[Action]:
        slots, edge = self._slots, step.edge
        payload = self._payload([edge])
        # Fetches travel with the report that ends the run.
        workers = tuple(x for x in self._edges[edge].destinations if x != DRIVER)
        if step.value and self.overlap:
            self._overtaken = self._overtaken or 0
            download, memory = self.overlap.download, self._buffers[step.value.buffer]
            send = partial(self._mailbox.send, edge, workers, payload)
            yield lambda: download([(memory, slots[edge])], send)
            return
        if step.value is None and self._loops:
            # No kernel may still be reading the slots that it says are free.
            payload = {}
            yield from self._drain()
        elif step.value is None:
            deciding = step.edge in self._assignment.decisions
            # A run that has committed is never made again, so its fetches must outlive any worker.
            # They go with the votes and the decision, and whoever commits has them all.
            payload = self.all_fetches if deciding else self._voted_fetches
            yield from self._prepare_commit(self._assignment.peers if deciding else self._leaders)
        elif self._is_in_slot(step.value, step.edge):
            yield from self._drain()
        else:
            self.queued, read, memory = False, self._backend.read, self._buffers[step.value.buffer]
            yield lambda: read(memory, slots[edge])
        if workers:
            yield partial(self._mailbox.send, edge, workers, payload)

    def _is_in_slot(self, value: Value, edge: int) -> bool:
        return self._slot_of.get(value.buffer) == self._edges[edge].slot

    def _flush(self) -> Iterator[Action]:
        if self.overlap and (self.queued or self._overtaken is not None):
            self._overtaken = None
            yield self.overlap.flush

    def _receive(self, step: Recv) -> Iterator[Action]:
        quorum, source = self._assignment.quorum, self._edges[step.edge].source
        if quorum and source in quorum.workers:
            yield partial(self._mailbox.unless_absent, source, list(self._arrival(step)))
        else:
            yield from self._arrival(step)

    def _arrival(self, step: Recv) -> Iterator[Action]:
        mailbox, quorum, slots = self._mailbox, self._assignment.quorum, self._slots
        slot = (self._sizing.whole_slots if self._sizing else slots)[step.edge]
        copies = step.value is not None and not self._is_in_slot(step.value, step.edge)
        if self.early and step.value and step.edge in self._assignment.ringed:
            self.queued, into = True, self._buffers[step.value.buffer]
            yield self.early.arrival(step.edge, into, slot)
            return
        # Feeds came with the order to start.
        if self._edges[step.edge].source != DRIVER:
            yield partial(mailbox.wait, step.edge, None if copies else slot)
        elif not copies:
            yield partial(mailbox.unload, step.edge, slot)
        elif step.value and step.value.buffer in self._checked and not self._assignment.may_lag:
            self._fed[step.value.buffer] = step.edge
            yield partial(mailbox.unload, step.edge, slot)
        if quorum and step.edge == quorum.arrivals:
            yield partial(mailbox.read_arrivals, step.edge, slot, quorum.workers)
        if step.value is None and self.all_fetches and not self._loops:
            yield partial(mailbox.unload_all, self.all_fetches)
        if copies and step.value:
            self.queued = True
            write: Callable[[Memory, np.ndarray], None] = self._backend.write
            memory, edge = self._buffers[step.value.buffer], step.edge
            # The next run refills the slots of a worker that lags.
            if self.overlap and not self._assignment.may_lag:
                write = self.overlap.backend.start_write
            yield lambda: write(memory, mailbox.take(edge, slots[edge]))

    def _receive_first(self, step: ReceiveFirst) -> Iterator[Action]:
        senders = {edge: self._edges[edge].source for edge in step.edges}
        first = partial(self._mailbox.wait_for_first, senders, step.count)
        write, memory = self._backend.write, self._buffers[step.value.buffer]
        self.queued = True
        yield lambda: write(memory, first())

    def _prepare_commit(self, may_abort: frozenset[int]) -> Iterator[Action]:
        """A vote, a decision or a commit. After the first, this device cannot abort by itself."""
        if not self._assignment.writes:
            return
        if not self._is_prepared:
            self._is_prepared, self._unchecked_bytes = True, 0
            yield from self._drain()
            if (nbytes := self._bytes_to_update()) >= _LEAST_UPDATE_BYTES:
                # A lack of memory after the commit would cost every replica at once.
                yield partial(require_headroom, nbytes)
            # Only the device that decides needs the latest news.
            yield self._mailbox.raise_if_stopped if self._leaders else self._mailbox.check
        yield partial(self._mailbox.accept_aborts_from, may_abort)

    def _bytes_to_update(self) -> int:
        updates = dropwhile(lambda x: not isinstance(x, Commit), self._assignment.program.steps)
        kernels = [step.kernel for step in updates if isinstance(step, Launch)]
        return max((estimate(self._backend.working_bytes(x)) for x in kernels), default=0)

    def _read(self, value: Value, into: np.ndarray) -> Iterator[Action]:
        self.queued = False
        yield partial(self._backend.read, self._buffers[value.buffer], into)

    def _drain(self) -> Iterator[Action]:
        yield from self._flush()
        if self.queued:
            self.queued = False
            yield self._backend.finish


def _is_check(step: Step) -> TypeGuard[HostCall]:
    return isinstance(step, HostCall) and isinstance(step.primitive, Check)
