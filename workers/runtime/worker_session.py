"""One Session's share of one worker: its variables, its programs, and the thread that runs them.

The driver calls the public methods, and changes nothing here while a run is in progress.
"""

from __future__ import annotations

import struct
import threading
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import cloudpickle
import numpy as np

from dataflow.core.shapes import TensorType
from dataflow.errors import DataflowError, ResourceExhaustedError
from dataflow.lowering.fills.fill import Fill
from dataflow.support.symbolic.size import bound
from placement.fusion.kernel import Kernel
from placement.schedule.program import Edge, Program
from placement.topology import DRIVER
from workers.backends.base import Backend, DiskFullError, Memory
from workers.runtime.assignment import Assignment
from workers.runtime.divided import LOGS
from workers.runtime.executor import Executor
from workers.runtime.filling import fill_all
from workers.runtime.functions import Functions
from workers.runtime.mailbox import Mailbox, Stopped
from workers.runtime.memory import Block, DeviceMemory, Key
from workers.runtime.rehearsal import rehearsed
from workers.runtime.slot_layout import SlotLayout, edge_of_sizes
from workers.support.headroom import TO_SEND, require_headroom
from workers.transport.base import (
    DONE,
    FAILED,
    NO_PAYLOAD,
    START,
    STOPPED,
    Payload,
    WindowedTransport,
    WorkerTransport,
)
from workers.transport.feed_ring import FeedRing
from workers.transport.shared import SharedWorkerEnd, Span

T = TypeVar("T")


@dataclass(frozen=True)
class Status:
    """What a worker says of its part in a run."""

    running: bool
    awaited: int | None  # the edge that it waits for
    severed: tuple[int, ...]  # the parties to which its connection has broken


class Extent(NamedTuple):
    """A range of a variable's bytes, and where it lies among those that are being copied."""

    key: Key
    whole: int  # the variable's size
    offset: int
    start: int
    stop: int


class WorkerSession:
    def __init__(
        self,
        name: str,
        backend: Backend,
        memory_limit: int,
        transport: WorkerTransport,
        device_lock: threading.Lock,
        before_compiling: Callable[[], None],
    ) -> None:
        self.transport = transport
        # Users' Python runs between the segments of a run, without the device's lock.
        self.call_function = Functions().call
        self._name, self._backend, self._lock = name, backend, device_lock
        self._before_compiling = before_compiling
        self._memory = DeviceMemory(backend, memory_limit)
        self._mailbox = Mailbox(transport, device_lock)
        self._variables: dict[Key, Block] = {}
        self._spans: Mapping[str, Span] = {}
        self._assignments: dict[int, Assignment] = {}
        # The programs that hold memory now, the least recently run first.
        self._executors: dict[int, Executor] = {}
        self._error: BaseException | None = None
        self._times = np.empty((0, 2))
        self._fetched: Payload = NO_PAYLOAD
        # The run that `complete` has committed here.
        self._completed = 0
        self._thread = threading.Thread(target=self._serve, name=f"dataflow {name}", daemon=True)

    def require_device(self) -> None:
        self._backend.require_device()

    def connect(self, stage: str, *arguments: Any) -> Any:
        """One round of a transport that needs several to connect."""
        return getattr(self.transport, stage)(*arguments)

    def start(self) -> None:
        self.transport.start()
        self._thread.start()

    def load(self, plan: int, assignment: Assignment) -> None:
        with self._lock:
            self._assignments[plan] = assignment
            self._evict([plan])
            self._executors[plan] = self._build(plan)

    def resize(self, plan: int, sizes: tuple[int, ...], capacities: tuple[int, ...]) -> None:
        """Give a program other slots, or have it build now what a run at these sizes would."""
        with self._lock:
            if capacities == self._assignments[plan].capacities:
                self._ready(plan, sizes)
            else:
                self._rebuild(plan, sizes=sizes, capacities=capacities)

    def unload(self, plans: Iterable[int]) -> None:
        with self._lock:
            for plan in plans:
                self._evict([plan])
                self._assignments.pop(plan, None)
            self.transport.slots(())

    def write_variables(self, extents: Iterable[Extent], data: np.ndarray | None) -> None:
        """With no `data`, the bytes are in the transport's window."""
        with self._lock:
            data = self._window() if data is None else data
            for key, whole, offset, start, stop in extents:
                self._backend.write(self._to_write(key, whole), data[start:stop], offset)

    def share_variables(self, spans: Mapping[str, Span]) -> None:
        """These, and no others, lie in the replicas' shared file from now on."""
        with self._lock:
            changed = {name for name, _ in spans.items() ^ self._spans.items()}
            for plan, assignment in self._assignments.items():
                used = {buffer.variable for buffer in assignment.program.buffers}
                if not used.isdisjoint(changed | spans.keys() if LOGS in changed else changed):
                    self._evict([plan])
            self._memory.release(self._variables.pop(x) for x in changed if x in self._variables)
            self._spans = spans
            self._memory.shared = {x: partial(self._map, span) for x, span in spans.items()}

    def accept_variables(self, sizes: Mapping[Key, int]) -> None:
        """Another replica has written these shared variables."""
        with self._lock:
            for key, nbytes in sizes.items():
                self._to_write(key, nbytes)

    def fill_variables(self, fills: Mapping[Key, Fill]) -> None:
        with self._lock:
            jobs = [(self._to_write(key, fill.nbytes), fill) for key, fill in fills.items()]
            self._before_compiling()
            self._making_room("its variables' initial values", fill_all, self._backend, jobs)

    def reserve_variables(self, types: Mapping[str, TensorType]) -> None:
        """Hold memory for values that one run leaves to another, whatever is evicted between."""
        with self._lock:
            for name in types.keys() - self._variables.keys():
                reserve = self._memory.variable, name, types[name].nbytes
                self._variables[name] = self._making_room("an asynchronous step", *reserve)

    def read_variables(self, extents: Sequence[Extent], to_window: bool) -> np.ndarray | None:
        with self._lock:
            data = (
                self._window()
                if to_window
                else self._making_room("a copy of its variables", _to_send, extents[-1].stop)
            )
            for key, _, offset, start, stop in extents:
                self._backend.read(self._variables[key].memory, data[start:stop], offset)
        return None if to_window else data

    def discard_variables(self, names: Iterable[Key]) -> None:
        with self._lock:
            self._memory.release(self._variables.pop(x) for x in names if x in self._variables)

    def error(self) -> BaseException | None:
        """Why the last run FAILED here."""
        return self._error

    def times(self) -> np.ndarray:
        return self._times

    def peak_bytes(self) -> int:
        return self._memory.peak

    def sources(self, kernels: Iterable[Kernel], sizes: Sequence[int] = ()) -> list[str]:
        with self._lock:
            self._before_compiling()
            return [self._backend.source(kernel, sizes) for kernel in kernels]

    def rehearse(self, program: Program, chosen: Sequence[int]) -> dict[int, float]:
        with self._lock:
            self._before_compiling()
            return rehearsed(program, chosen, self._backend, self._memory)

    def status(self) -> Status:
        """Answers even while the device is busy."""
        has_left = self._thread.ident is not None and not self._thread.is_alive()
        severed = (DRIVER,) if has_left else self.transport.severed()
        return Status(self._mailbox.running, self._mailbox.awaited, severed)

    def halt(self, run: int) -> Payload | None:
        """Run nothing more, but keep the variables. Gives the run's fetches, if it completed."""
        self._stop()
        if not self._mailbox.completed(run):
            return None
        return _copies(self._fetched)

    def complete(self, run: int, plan: int) -> Payload | None:
        """After `halt`: commit a run whose divided updates have begun, and give its fetches."""
        with self._lock:
            executor = self._executors.get(plan)
            is_done = self._mailbox.completed(run) or self._completed == run
            if not (executor and executor.complete(run, is_done)):
                return None
            self._completed = run
            return _copies(executor.all_fetches)

    def close(self, timeout: float) -> bool:
        """Whether all was freed in time. If not, it will be when the running kernel ends."""
        freeing = threading.Thread(target=self._free, daemon=True)
        freeing.start()
        freeing.join(timeout)
        return not freeing.is_alive()

    def _stop(self) -> None:
        if self._thread.ident is not None:
            self.transport.interrupt()
            self._thread.join()

    def _free(self) -> None:
        self._stop()
        with self._lock:
            self._evict(list(self._executors))
            self._memory.release(self._variables.values())
            self._variables.clear()
            self._fetched = NO_PAYLOAD
            self.transport.close()

    def _serve(self) -> None:
        while order := self._mailbox.begin():
            self._run(*order)

    def _run(self, kind: int, plan: int) -> None:
        report, fetches = DONE, NO_PAYLOAD
        with self._lock:
            try:
                self._mailbox.raise_if_stopped()
                self._backend.require_device()
                executor = self._ready(plan, self._assignments[plan].sizes and self._sizes(plan))
                if executor.relay:
                    self._mailbox.pass_on(executor.relay, kind, plan)
                if kind == START:
                    executor.run()
                else:
                    self._times = executor.run_timed()
                fetches, self._fetched = executor.fetches, executor.all_fetches
            except Stopped:
                report = STOPPED
            except BaseException as error:
                report, self._error = FAILED, portable(error, self._name)
            if report != DONE:
                # Queued kernels must not write into the next run's slots.
                with suppress(Exception):
                    if plan in self._executors:
                        self._executors[plan].roll_back()
                    self._backend.finish()
        assignment = self._assignments.get(plan)
        # The others go on without a worker that they have dropped.
        is_dropped = report == STOPPED and assignment is not None and assignment.may_lag
        peers = assignment.peers if assignment and not is_dropped else ()
        self._mailbox.end(report, fetches, peers)

    def _sizes(self, plan: int) -> tuple[int, ...]:
        """Those that came with the order to start."""
        assignment, executor = self._assignments[plan], self._executors.get(plan)
        edge, count = len(assignment.edges), len(assignment.sizes)
        slots = (
            executor.slots
            if executor
            else self.transport.slots([edge_of_sizes(assignment.edges, count)])
        )
        return struct.unpack(f"<{count}q", self._mailbox.peek(edge, slots[edge]).data)

    def _ready(self, plan: int, sizes: tuple[int, ...]) -> Executor:
        if sizes:
            built = self._executors.get(plan)
            if not (built and built.resize(sizes, self._before_compiling)):
                self._rebuild(plan, sizes=sizes)
        executor = self._executors.pop(plan, None) or self._build(plan)
        self._executors[plan] = executor
        return executor

    def _rebuild(self, plan: int, **changes: Any) -> None:
        """While the old program holds its temporaries, the new one takes those that suffice.

        That spares it the cost of touching fresh memory.
        """
        self._assignments[plan] = replace(self._assignments[plan], **changes)
        if self._memory.is_scarce:
            self._evict([plan])
        try:
            executor = self._build(plan)
        finally:
            self._evict([plan])
        self._executors[plan] = executor

    def _build(self, plan: int) -> Executor:
        assignment = self._assignments[plan]
        self._before_compiling()
        edges: Sequence[Edge] = assignment.edges
        if assignment.sizes:
            edges = SlotLayout(edges, len(assignment.sizes)).edges(assignment.capacities)
        ring = FeedRing(self.transport, edges, assignment.ringed) if assignment.ringed else None
        slots = self.transport.slots(
            [*edges, *(assignment.branch.joined if assignment.branch else ())]
        )
        what = f"a run that needs {bound(assignment.program.nbytes, assignment.sizes):,} bytes"
        parts = assignment, self._backend, self._memory, self._mailbox, slots, ring
        return self._making_room(what, Executor, *parts)

    def _map(self, span: Span) -> np.ndarray:
        assert isinstance(self.transport, SharedWorkerEnd)
        require_headroom(span.nbytes)
        return self.transport.variable(span)

    def _window(self) -> np.ndarray:
        assert isinstance(self.transport, WindowedTransport)
        return self._making_room("a copy of its variables", self.transport.window)

    def _to_write(self, key: Key, nbytes: int) -> Memory:
        if key not in self._variables:
            what = f"variable {key!r}" if isinstance(key, str) else f"a part of {key[0]!r}"
            self._variables[key] = self._making_room(what, self._memory.variable, key, nbytes)
        self._variables[key].version += 1
        return self._variables[key].memory

    def _making_room(self, what: str, attempt: Callable[..., T], *arguments: object) -> T:
        while True:
            try:
                return attempt(*arguments)
            except DiskFullError:
                raise
            except (ResourceExhaustedError, MemoryError) as error:
                if not self._executors:
                    raise ResourceExhaustedError(
                        f"{self._name} has no room for {what}. {error}"
                    ) from None
            self._evict([next(iter(self._executors))])

    def _evict(self, plans: Iterable[int]) -> None:
        for plan in plans:
            if plan in self._executors:
                self._executors.pop(plan).release()


def _copies(slots: Payload) -> Payload:
    return {edge: slot.copy() for edge, slot in slots.items()}


def _to_send(nbytes: int) -> np.ndarray:
    require_headroom(nbytes, TO_SEND)
    return np.zeros(nbytes, np.uint8)


def portable(error: BaseException, where: str) -> BaseException:
    """The error itself if it can travel to the driver, with a note of where an odd one arose."""
    note = f"On {where}:\n{''.join(traceback.format_tb(error.__traceback__))}".rstrip()
    try:
        copy = cloudpickle.loads(cloudpickle.dumps(error))
    except Exception:
        copy = DataflowError(f"{type(error).__name__}: {error}")
    if not isinstance(error, DataflowError):
        copy.add_note(note)
    return copy
