"""Keeps the Schedules that ran lately loaded on the workers, with their variables in place."""

from __future__ import annotations

import itertools
from collections import OrderedDict
from collections.abc import Callable, Collection
from time import monotonic

from dataflow.errors import ResourceExhaustedError
from dataflow.support.gc_pause import collector_paused
from dataflow.support.progress import stage
from placement.schedule.schedule import Schedule
from workers.driver.loaded import Loaded
from workers.driver.variables import Variables
from workers.driver.worker_group import WorkerGroup
from workers.support.headroom import TO_SEND, require_headroom
from workers.transport.base import DriverTransport
from workers.transport.feed_ring import FeedsAhead

# Enough for training, evaluation and a few batch sizes of each. Temporaries are shared among them.
LOADED_SCHEDULES = 32


class Loader:
    def __init__(
        self,
        worker_group: WorkerGroup,
        transport: DriverTransport,
        variables: Variables,
        drain: Callable[[], None],
    ) -> None:
        self._worker_group, self._transport = worker_group, transport
        self._variables, self._drain = variables, drain
        # By identity, since comparing schedules costs more than running a small one.
        self._loaded: OrderedDict[int, Loaded] = OrderedDict()
        self._numbers = itertools.count()
        # The time spent on moving variables and building kernels, which is no part of a run's.
        self.seconds = 0.0

    def find(self, schedule: Schedule) -> Loaded | None:
        return self._loaded.get(id(schedule))

    def forget(self) -> None:
        self._loaded.clear()

    def unload_users_of(self, variables: Collection[str]) -> None:
        """A loaded program keeps its variables' memory. No step may be in progress."""
        for loaded in list(self._loaded.values()):
            if not loaded.schedule.homes.keys().isdisjoint(variables):
                self._unload(loaded)

    def prepare(
        self, schedule: Schedule, sizes: tuple[int, ...] = (), gpus: Collection[int] = ()
    ) -> Loaded:
        """Make a Schedule ready to run. In a steady run there is nothing to do.

        Later batches may be sent ahead to these `gpus`.
        """
        loaded = self._loaded.get(id(schedule)) or self._lay_out(schedule, sizes)
        self._loaded.move_to_end(id(schedule))
        if gpus and not (sizes or loaded.ahead):
            loaded.ahead = FeedsAhead(schedule, gpus, self._transport)
            loaded.on_workers &= not loaded.ahead.edges
        is_ready = loaded.on_workers and loaded.sizes == sizes
        if is_ready and loaded.arranged_at == self._variables.version:
            return loaded
        began = monotonic()
        try:
            if loaded.arranged_at != self._variables.version:
                with collector_paused():
                    self._variables.arrange(schedule)
                loaded.arranged_at = self._variables.version
            if loaded.sizes != sizes:
                self._resize(loaded, sizes)
            if not loaded.on_workers:
                require_headroom(spare=TO_SEND)
                with stage("compiling"):
                    self._worker_group.call("load", loaded.assignments())
                loaded.on_workers = True
        except (ResourceExhaustedError, MemoryError):
            if not loaded.on_workers:
                # Its slots, and what some workers did allocate, would crowd out smaller runs.
                self._unload(loaded)
            raise
        self.seconds += monotonic() - began
        return loaded

    def prepare_async(self, schedule: Schedule) -> Loaded:
        """Load an asynchronous step's parts, too."""
        loaded, overlap = self.prepare(schedule), schedule.overlap
        assert overlap
        if loaded.async_parts is None:
            loaded.async_parts = {
                step.worker: tuple(
                    Loaded.of(part, next(self._numbers), self._transport)
                    for part in (step.pull, step.compute, step.push)
                )
                for step in overlap.steps
            }
        if not loaded.is_async_loaded:
            self._drain()
            others = [x for x in self._loaded.values() if x.is_async_loaded]
            try:
                self._load_async(loaded)
                if others:
                    # Its reserved memory may have left too little for the largest of the others.
                    self._load_computes(max(others, key=_worker_bytes))
            except ResourceExhaustedError:
                self.release_async()
                self._load_async(loaded)
            loaded.is_async_loaded = True
        return loaded

    def release_async(self) -> bool:
        """Free what asynchronous steps hold, if there are any. None may be in progress."""
        self._release_async(self._loaded.values())
        return any(loaded.async_parts for loaded in self._loaded.values())

    def _resize(self, loaded: Loaded, sizes: tuple[int, ...]) -> None:
        """The workers get the sizes with the run, unless the slots move.

        They may then have to compile, which must not count towards a timeout.
        """
        if loaded.schedule.quorum:
            # A worker that lags would find the sizes of one run, and the feeds of another.
            self._drain()
        was_loaded = loaded.on_workers
        loaded.resize(sizes, self._transport)
        if was_loaded and (not loaded.on_workers or self._worker_group.timeout is not None):
            assert loaded.sizer
            arguments, loaded.on_workers = (loaded.number, sizes, loaded.sizer.capacities), False
            self._worker_group.call("resize", dict.fromkeys(loaded.fed, arguments))
            loaded.on_workers = True

    def _load_async(self, loaded: Loaded) -> None:
        overlap = loaded.schedule.overlap
        assert loaded.async_parts and overlap
        self._worker_group.call(
            "reserve_variables", {x.worker: (x.carried,) for x in overlap.steps}
        )
        self._load_computes(loaded)
        for pull, _, push in loaded.async_parts.values():
            self._worker_group.call("load", pull.assignments())
            self._worker_group.call("load", push.assignments())

    def _load_computes(self, loaded: Loaded) -> None:
        """The workers compile at the same time."""
        computes = [compute.assignments() for _, compute, _ in (loaded.async_parts or {}).values()]
        self._worker_group.call("load", {x: part for each in computes for x, part in each.items()})

    def _release_async(self, plans: Collection[Loaded]) -> None:
        for loaded in plans:
            loaded.is_async_loaded = False
        kept = set().union(*(x.carried for x in self._loaded.values() if x.is_async_loaded))
        for loaded in plans:
            for part in loaded.parts:
                self._worker_group.call("unload", dict.fromkeys(part.fed, ([part.number],)))
            if loaded.async_parts:
                freed = dict.fromkeys(loaded.async_parts, (loaded.carried - kept,))
                self._worker_group.call("discard_variables", freed)

    def _unload(self, loaded: Loaded) -> None:
        loaded.on_workers = False
        self._worker_group.call("unload", dict.fromkeys(loaded.fed, ([loaded.number],)))
        self._release_async([loaded])
        del self._loaded[id(loaded.schedule)]

    def _lay_out(self, schedule: Schedule, sizes: tuple[int, ...]) -> Loaded:
        if len(self._loaded) >= LOADED_SCHEDULES:
            self._unload(next(iter(self._loaded.values())))
        if sizes:
            loaded = Loaded.resizable(schedule, next(self._numbers), len(sizes), self._transport)
        else:
            loaded = Loaded.of(schedule, next(self._numbers), self._transport)
        self._loaded[id(schedule)] = loaded
        return loaded


def _worker_bytes(loaded: Loaded) -> int:
    """What an asynchronous step needs on its worker, beyond the memory reserved for it."""
    assert loaded.schedule.overlap
    (program,) = loaded.schedule.overlap.steps[0].compute.programs
    return sum(buffer.nbytes for buffer in program.buffers if buffer.variable is None)
