"""One device's program, with its memory allocated and its steps bound.

A run is then `for action in actions: action()`, which allocates nothing and decides nothing.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from time import monotonic

import numpy as np

from dataflow.core.shapes import Size
from dataflow.errors import ResourceExhaustedError
from dataflow.support import switches
from dataflow.support.symbolic.example import Example
from dataflow.support.symbolic.size import estimate
from placement.schedule.program import Commit, Program, Role
from workers.backends.base import Backend, DeviceLostError, Memory, OverlappingBackend
from workers.runtime.assignment import Assignment
from workers.runtime.binder import Binder
from workers.runtime.divided import LOGS, DividedUpdates, divided_launches, variables_of
from workers.runtime.early_uploads import EarlyUploads
from workers.runtime.kept import Keeping, keeping, written_buffers
from workers.runtime.mailbox import Mailbox
from workers.runtime.memory import Block, DeviceMemory, key_of
from workers.runtime.sizing import Sizing
from workers.transport.feed_ring import FeedRing


class Executor:
    def __init__(
        self,
        assignment: Assignment,
        backend: Backend,
        memory: DeviceMemory,
        mailbox: Mailbox,
        slots: Mapping[int, np.ndarray],
        ring: FeedRing | None,
    ) -> None:
        self._backend, self._memory = backend, memory
        self._blocks: list[Block] = []
        self._wrapped: dict[int, Memory] = {}
        self._variables: dict[int, Block] = {}
        self._divided: DividedUpdates | None = None
        self._unpins: list[Callable[[], None]] = []
        self.slots, self._sizes = slots, assignment.sizes
        self._sizing = sizing = Sizing(assignment, slots) if assignment.sizes else None
        try:
            with Example(self._sizes) if sizing else nullcontext():
                kept, buffers = self._allocate_keeping(assignment.program, slots)
                if divided := self._divide(kept.program):
                    kept, buffers = (
                        replace(kept, program=divided.program),
                        buffers | divided.buffers,
                    )
                assignment = replace(assignment, program=kept.program)
                used, wrapped = sizing.slots if sizing else slots, set(self._wrapped)
                binder = Binder(assignment, backend, mailbox, used, buffers, wrapped, sizing)
                if ring:
                    binder.early = EarlyUploads(ring, kept.program, backend, mailbox)
                    self._blocks += binder.early.allocate(memory)
                    self._unpins.append(binder.early.pin())
                self._steps, self._later_steps = binder.bind(kept)
            if binder.overlap:
                self._pin_slots(binder.overlap.backend, assignment)
            self._resize_launches = binder.resize
            self._resize_launches(self._sizes)
        except BaseException:
            self.release()
            raise
        if divided:
            commit = kept.program.steps.index(Commit())
            self._steps[commit].append(lambda: divided.commit(mailbox.run))
            updates = slice(commit + 1, None)
            self._updates = binder.decider.nested(kept.program.steps[updates], self._steps[updates])
        written = written_buffers(kept.program)
        self._written = [block for n, block in self._variables.items() if n in written]
        self._sources = [block for n, block in self._variables.items() if n not in written]
        # The sum of the sources' versions when what is kept was derived from them.
        self._derived_at: int | None = None
        self._overlap = overlap = binder.overlap
        first = [overlap.begin_run] if overlap else []
        last = [backend.finish] * binder.queued + ([overlap.end_run] if overlap else [])
        self._nested = partial(binder.decider.nested, kept.program.steps)
        self._actions = self._later_actions = [*first, *self._nested(self._steps), *last]
        if kept.skipped or kept.packed:
            self._later_actions = [*first, *self._nested(self._later_steps), *last]
        else:
            self._sources = []
        self.fetches, self.all_fetches = binder.own_fetches, binder.all_fetches
        self.relay, self._undo_log = binder.relay, binder.undo_log

    def resize(self, sizes: tuple[int, ...], before_compiling: Callable[[], None]) -> bool:
        """Whether it can run at these values of its symbolic sizes. If not, it must be released."""
        if sizes != self._sizes:
            assert self._sizing
            self._sizes = ()
            if not self._sizing.has_fitted(sizes):
                before_compiling()
            if not self._sizing.fits(sizes) or self._resize_launches(sizes):
                return False
            self._sizing.resize(sizes)
            self._sizes = sizes
        return True

    def run(self) -> None:
        version = self._begin()
        for action in self._later_actions if version == self._derived_at else self._actions:
            action()
        if self._derived_at is None:
            self._backend.keep_code()
        self._derived_at = version

    def run_timed(self) -> np.ndarray:
        """Each step's start and end, by `time.monotonic`, which a host's processes share.

        The steps of a loop follow each other, and each lasts as long as all its iterations did.
        """
        version = self._begin()
        steps = self._later_steps if version == self._derived_at else self._steps
        seconds = [0.0] * len(steps)
        latest = began = monotonic()

        def timed(number: int) -> None:
            nonlocal latest
            for action in steps[number]:
                action()
            if self._overlap:
                # A send that waited for later steps would count as its receiver's delay.
                self._overlap.flush()
            self._backend.finish()
            before, latest = latest, monotonic()
            seconds[number] += latest - before

        for action in self._nested([[partial(timed, at)] for at in range(len(steps))]):
            action()
        ends = np.cumsum([began, *seconds])
        times = np.stack([ends[:-1], ends[1:]], 1)
        if self._derived_at is None:
            self._backend.keep_code()
        self._derived_at = version
        return times

    def roll_back(self) -> None:
        """After a run that did not commit, restore the variables that it had changed."""
        if self._overlap:
            self._overlap.drop()
        while self._undo_log:
            self._undo_log.pop()()

    def complete(self, run: int, is_done: bool) -> bool:
        """After a death: whether any replica began a run's divided updates. If so, end them."""
        if not (self._divided and self._divided.is_decided(run)):
            return False
        if not is_done:
            if self._divided.committed == run:
                raise DeviceLostError("it failed while updating variables")
            # It had voted, so it has all that its updates read.
            self._divided.commit(run)
            for action in (*self._updates, self._backend.finish):
                action()
        launches = [action for at in self._divided.places for action in self._steps[at]]
        self._divided.finish_others(run, launches)
        return True

    def release(self) -> None:
        if self._divided:
            self._divided.release()
            self._divided, self._updates = None, []
        self._steps, self._actions, self._later_steps, self._later_actions = [], [], [], []
        while self._unpins:
            self._unpins.pop()()
        while self._wrapped:
            self._backend.release(self._wrapped.popitem()[1])
        self._memory.release(self._blocks)
        self._blocks = []

    def _pin_slots(self, backend: OverlappingBackend, assignment: Assignment) -> None:
        device = assignment.program.device
        own = {x.slot for x in assignment.edges if device in (x.source, *x.destinations)}
        self._unpins.append(backend.pin(*(self.slots[edge] for edge in own)))

    def _begin(self) -> int:
        for block in self._written:
            block.version += 1
        return sum([block.version for block in self._sources])

    def _divide(self, program: Program) -> DividedUpdates | None:
        shared = self._memory.shared
        launches = {
            at: launch
            for at, launch in divided_launches(program).items()
            if variables_of(launch, program)[0] in shared
        }
        if launches:
            self._divided = DividedUpdates(program, launches, self._backend, shared[LOGS]())
        return self._divided

    def _allocate_keeping(
        self, program: Program, slots: Mapping[int, np.ndarray]
    ) -> tuple[Keeping, dict[int, Memory]]:
        if switches.enabled("kept_weights"):
            kept = keeping(program, lambda kernel: self._backend.packs(kernel, self._sizes))
            if (nbytes := estimate(kept.nbytes)) and self._memory.can_keep(nbytes):
                try:
                    return kept, self._allocate(kept.program, slots)
                except ResourceExhaustedError:
                    self.release()
        return Keeping(program), self._allocate(program, slots)

    def _allocate(self, program: Program, slots: Mapping[int, np.ndarray]) -> dict[int, Memory]:
        """Buffers that vary get room to grow, from half of the memory that would be left."""
        if not self._sizing:
            return self._allocate_within(program, slots, {})
        needed = sum(estimate(x.nbytes) for x in program.buffers if x.variable is None)
        if (spare := (self._memory.free - needed) // 2) > 0:
            try:
                return self._allocate_within(
                    program, slots, self._sizing.capacities(program, spare)
                )
            except ResourceExhaustedError:
                self.release()
        return self._allocate_within(program, slots, self._sizing.capacities(program, 0))

    def _allocate_within(
        self, program: Program, slots: Mapping[int, np.ndarray], capacities: Mapping[Size, int]
    ) -> dict[int, Memory]:
        in_place = self._backend.uses_host_memory and switches.enabled("zero_copy")
        buffers: dict[int, Memory] = {}
        temporaries: dict[int, int] = {}
        for number, buffer in enumerate(program.buffers):
            nbytes = capacities.get(buffer.nbytes, buffer.nbytes)
            if buffer.variable is not None:
                key = key_of(buffer.variable, buffer.region)
                self._blocks.append(self._memory.variable(key, buffer.nbytes))
                buffers[number], self._variables[number] = self._blocks[-1].memory, self._blocks[-1]
            elif buffer.role is Role.KEPT:
                self._blocks.append(self._memory.kept(nbytes))
                buffers[number] = self._blocks[-1].memory
            elif buffer.constant is not None:
                self._blocks.append(self._memory.allocate(buffer.nbytes))
                buffers[number] = self._blocks[-1].memory
                if buffer.nbytes:
                    self._backend.write(buffers[number], buffer.constant.value)
            elif buffer.role is Role.EDGE and buffer.edge is not None and in_place:
                buffers[number] = self._wrapped[number] = self._backend.wrap(slots[buffer.edge])
            else:
                temporaries[number] = nbytes
        blocks = self._memory.temporaries(list(temporaries.values()))
        self._blocks += blocks
        return buffers | {n: block.memory for n, block in zip(temporaries, blocks, strict=True)}
