"""The Session: a graph, its devices, and the values of its variables."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, Self, TypeVar

import numpy as np

from dataflow import switches
from dataflow.course import Courses, Run
from dataflow.errors import DataflowError, UnavailableError
from dataflow.graph import Graph, get_default_graph
from dataflow.passes.segment import Crossing, Segment
from dataflow.request import Request
from dataflow.streams import Streams
from placement.dashboard.writer import checked_folder
from placement.pipeline import Options
from placement.plan import Plan
from placement.strategies.base import Strategy
from placement.strategies.mirrored import MirroredStrategy
from placement.topology import Topology
from workers import cluster, launch, recovery
from workers.config import ConfigProto, check_arguments
from workers.crew import Crew
from workers.devices import DeviceInfo, DevicesArgument, Seat
from workers.initialiser import Initialiser
from workers.links import calibrated, nominal
from workers.outline import outline
from workers.planner import Planner
from workers.plans import Plans
from workers.recorder import Recorder
from workers.roster import Roster
from workers.runner import Runner
from workers.sampling import Sampler
from workers.segments import Segments
from workers.transport.base import DriverTransport

T = TypeVar("T")

# A run whose earlier segments' values went with a worker starts again, a few times at most.
_AGAIN = object()
_RESTARTS = 4


class ClosedSessionError(UnavailableError, RuntimeError):
    """Users catch it as either of its bases."""


class Session:
    """Runs parts of a graph on a set of devices. Runs from several threads take turns."""

    def __init__(
        self,
        *,
        devices: DevicesArgument = None,
        strategy: Strategy | None = None,
        address: str | None = None,
        graph: Graph | None = None,
        logdir: str | os.PathLike[str] | None = None,
        allow_soft_placement: bool = False,
        log_device_placement: bool = False,
        config: ConfigProto | None = None,
        transport: str = "auto",
        timeout: float | None = None,
        deterministic: bool = False,
    ) -> None:
        check_arguments(strategy, graph, config, transport, timeout)
        folder = None if logdir is None else checked_folder(logdir)
        config = config or ConfigProto()
        self._graph = graph or get_default_graph()
        self._graph._has_had_session = True
        self._address, self._transport = address, transport
        self._options = Options(
            strategy=strategy,
            allow_soft_placement=allow_soft_placement or config.allow_soft_placement,
            deterministic=deterministic,
        )
        self._log_placement = log_device_placement or config.log_device_placement
        devices = config._devices(address) if devices is None else devices
        self._roster = Roster(devices, on_cluster=self._is_on_cluster(address))
        seats = self._roster.seats
        self._first_names = [seat.device.name for seat in seats]
        try:
            self._options_for(seats)
            topology = self._topology(seats)
            crew, link = self._launch(seats, address, transport)
        except BaseException:
            self._roster.close()
            raise
        self._initialiser = Initialiser(self._graph)
        self._runner = Runner(crew, link, self._initialiser.first, timeout and float(timeout))
        self._sampler = Sampler(self._runner)
        self._segments = Segments(self._runner, timeout and float(timeout))
        self._courses = Courses(self._graph, _crossing(strategy, len(seats)))
        # The run in progress, if the driver has a part in it.
        self._run: Run | None = None
        self._plan_for(seats, topology)
        self._recorder = Recorder(folder, self._sampler, self._runner) if folder else None
        self._devices = tuple(map(DeviceInfo.of, topology.devices, crew.pids))
        self._streams = Streams()
        self._lock = threading.Lock()
        self._threads_inside: set[int] = set()
        self._pid = os.getpid()
        self._scopes: list[ExitStack] = []
        self._open = weakref.finalize(
            self, _close_in_background, self._runner, self._roster, self._lock, self._pid
        )
        # The workers end with the process, and at exit Ray may have gone first.
        self._open.atexit = False

    @property
    def graph(self) -> Graph:
        return self._graph

    @property
    def devices(self) -> list[DeviceInfo]:
        return list(self._devices)

    def list_devices(self) -> list[DeviceInfo]:
        return self.devices

    def run(self, fetches: Any, feed_dict: Mapping[Any, Any] | None = None) -> Any:
        """The values of `fetches`, nested as they are.

        A run that raises an error has changed no variable. After a timeout, Ctrl-C or a
        stopped worker it has changed either none, or all that it would have.
        """
        request = Request(self._graph, fetches, feed_dict)
        if self._graph._has_streams:
            with self._turn():
                self._streams.supply(request, consume=True)
        step, committed = partial(self._step, request), partial(self._committed, request)
        for _ in range(_RESTARTS):
            result = self._surviving(step, committed, overwrites=bool(request.initializes))
            if result is not _AGAIN:
                return result
        raise UnavailableError(f"Workers died {_RESTARTS} times in one run, which changed nothing.")

    def update_devices(self, devices: DevicesArgument = None) -> None:
        """Choose the devices again, from the hosts that the cluster has now.

        `devices` is as for a new Session, but None repeats this Session's last request. Variables
        keep their values. If the request cannot be met, nothing changes.
        """
        parts = self._runner, self._roster, self._reseat
        self._surviving(partial(recovery.move, *parts, devices, self._options_for))

    def plan(self, fetches: Any, feed_dict: Mapping[Any, Any] | None = None) -> Plan:
        """The Plan that `run` would use. Nothing runs."""
        request = Request(self._graph, fetches, feed_dict)
        with self._turn():
            if self._graph._has_streams:
                self._streams.supply(request, consume=False)
            plan, run = self._plan_or_run(request)
            parts: Sequence[tuple[Segment | None, Plan]]
            if plan:
                parts = [(None, plan)]
            elif run.segment.end is None:
                plan = self._plans.of(run.segment)
                parts = [(run.segment, plan)]
            else:
                plan, parts = outline(run, self._plans)
            for segment, part in parts if self._recorder else ():
                self._recorder.add_plan(part, request, segment)  # type: ignore[union-attr]
            return plan

    def close(self) -> None:
        """Free the devices' memory. A run in another thread ends with an error."""
        if not self._open.detach() or os.getpid() != self._pid:
            return
        with ExitStack() as closing:
            if self._recorder:
                closing.callback(self._recorder.close)
            closing.callback(self._streams.close)
            closing.callback(_close, self._runner, self._roster, self._lock)
            if self._runner.has_steps_in_progress and self._lock.acquire(blocking=False):
                closing.callback(self._lock.release)
                self._runner.drain()

    def as_default(self) -> Any:
        """A context in which `Tensor.eval` and `Operation.run` use this Session."""
        return self._graph._sessions.holding(self)

    def __enter__(self) -> Self:
        scope = ExitStack()
        scope.enter_context(self._graph.as_default())
        scope.enter_context(self.as_default())
        self._scopes.append(scope)
        return self

    def __exit__(self, *_: object) -> None:
        with self._scopes.pop():
            self.close()

    def _step(self, request: Request) -> Any:
        self._runner.settle()
        if request.initializes:
            self._initialiser.run(request, self._runner.variables)
            return request.pack(())
        plan, self._run = self._plan_or_run(request)
        if plan:
            arrays = self._run_plan(request, plan, None, request.feeds)
            return self._finish(request, arrays, bool(plan._schedule.written))
        self._segments.begin(self._plans, partial(self._run_plan, request))
        run = self._run
        arrays, self._run = run.complete(self._segments), None
        return self._finish(request, arrays, run.segment.writes)

    def _plan_or_run(self, request: Request) -> tuple[Plan | None, Any]:
        """The one plan that is all of the run, or else the Run, at its first segment."""
        if plan := self._plans.cached(request.key):
            return plan, None
        run = request.start(self._courses)
        if run.segment.is_plain:
            return self._plans.of(run.segment, request.key), None
        return None, run

    def _run_plan(
        self, request: Request, plan: Plan, segment: Segment | None, feeds: Sequence[np.ndarray]
    ) -> list[np.ndarray]:
        self._initialiser.before_writing(plan._schedule.written, self._runner.variables)
        if self._recorder:
            return self._recorder.run(request, plan, segment, feeds)
        return self._sampler.run(plan, feeds)

    def _finish(self, request: Request, arrays: Sequence[np.ndarray], updates: bool) -> Any:
        if self._recorder:
            return self._recorder.finish(request, arrays, updates)
        return request.pack(arrays)

    def _committed(self, request: Request, fetches: list[np.ndarray]) -> Any:
        """The workers finished a plan, though one of them died."""
        if self._run is None:
            return self._finish(request, fetches, updates=True)
        if self._segments.is_midway:
            return _AGAIN
        return self._finish(request, self._run.results(fetches), updates=True)

    def _held_variables(self) -> list[str]:
        """The variables that have a value so far."""
        return [name for name in self._graph._variables if name in self._runner.variables._places]

    def _read_variables(self, names: Collection[str]) -> dict[str, np.ndarray]:
        def read() -> dict[str, np.ndarray]:
            self._runner.settle()
            return self._runner.variables.read_all(names)

        return self._surviving(read)

    def _assign_variables(self, values: Mapping[str, np.ndarray]) -> None:
        def assign() -> None:
            self._runner.settle()
            self._initialiser.assign(values, self._runner.variables)

        self._surviving(assign, overwrites=True)

    @contextmanager
    def _turn(self) -> Iterator[None]:
        thread = threading.get_ident()
        if thread in self._threads_inside:
            raise UnavailableError(
                "The Session was used from inside one of its own calls, as by a signal handler. "
                "Have the handler set a flag, and act on it after `run` returns."
            )
        try:
            self._threads_inside.add(thread)
            with self._lock:
                self._require_open()
                yield
        finally:
            self._threads_inside.discard(thread)

    def _surviving(
        self,
        action: Callable[[], T],
        committed: Callable[[list[np.ndarray]], T] | None = None,
        overwrites: bool = False,
    ) -> T:
        """Do something with the workers, in turn with other threads, whoever dies meanwhile."""
        with self._turn():
            parts = self._runner, self._roster, self._reseat
            try:
                return recovery.attempt(*parts, action, committed, overwrites=overwrites)
            except DataflowError:
                # To a run in progress, closing looks like the workers' death.
                self._require_open()
                raise

    def _reseat(self, seats: Sequence[Seat]) -> None:
        if seats != self._seats:
            self._plan_for(seats, self._topology(seats))
        self._runner.reseat(*self._launch(seats, self._address, self._transport))
        self._devices = tuple(map(DeviceInfo.of, (x.device for x in seats), self._runner.crew.pids))
        if self._roster.closed:
            self._runner.crew.close()
            self._runner.close()

    def _options_for(self, seats: Sequence[Seat]) -> Options:
        """Raises if the strategy cannot work on these devices."""
        options, names = self._options, [seat.device.name for seat in seats]
        if options.strategy and set(names) < set(self._first_names):
            kept = [self._first_names.index(name) for name in names]
            options = replace(options, strategy=options.strategy._among(kept))
        if options.strategy:
            options.strategy._require(len(seats))
        return options

    def _plan_for(self, seats: Sequence[Seat], topology: Topology) -> None:
        """Forget all plans, and make the next ones for these devices."""
        planner = Planner(topology, self._options_for(seats), self._runner.variables)
        listeners = self._sampler.listeners
        listeners[:] = [x for x in listeners if not isinstance(getattr(x, "__self__", x), Plans)]
        self._plans = Plans(
            planner,
            self._runner.variables,
            log_placement=self._log_placement,
            soft=self._options.allow_soft_placement,
        )
        if planner.refines:
            listeners.append(self._plans.review)
        self._seats = seats

    def _topology(self, seats: Sequence[Seat]) -> Topology:
        if self._options.deterministic:
            return nominal(seats)
        return self._measure(seats, self._address, self._transport)

    def _is_on_cluster(self, address: str | None) -> bool:
        return (switches.enabled("ray") or address is not None) and cluster.join_if_shared(address)

    def _launch(
        self, seats: Sequence[Seat], address: str | None, transport: str
    ) -> tuple[Crew, DriverTransport]:
        if switches.enabled("ray") or address is not None or transport == "ray":
            return launch.on_ray(seats, address, shared=transport == "auto")
        return launch.on_threads(seats)

    def _measure(self, seats: Sequence[Seat], address: str | None, transport: str) -> Topology:
        return calibrated(seats, lambda some: self._launch(some, address, transport), transport)

    def _require_open(self) -> None:
        if not self._open.alive:
            raise ClosedSessionError("The Session is closed.") from None
        if os.getpid() != self._pid:
            raise UnavailableError("A Session cannot be used after a fork. Use a spawned process.")


class InteractiveSession(Session):
    """A Session that is the default one from its making until it is closed."""

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._defaults = self._graph._sessions.items
        self._defaults.append(self)

    def close(self) -> None:
        if self in self._defaults:
            self._defaults.remove(self)
        super().close()


class LocalSession(Session):
    """A Session whose workers are threads of this process, so that tests need no Ray."""

    def _is_on_cluster(self, address: str | None) -> bool:
        return False

    def _launch(
        self, seats: Sequence[Seat], address: str | None, transport: str
    ) -> tuple[Crew, DriverTransport]:
        return launch.on_threads(seats)

    def _measure(self, seats: Sequence[Seat], address: str | None, transport: str) -> Topology:
        return nominal(seats)


def _crossing(strategy: Strategy | None, devices: int) -> Crossing:
    # Other strategies would take a hidden variable for a part of the model.
    holds = strategy is None or isinstance(strategy, MirroredStrategy)
    return Crossing(holds and switches.enabled("held_values"), bool(strategy) and devices > 1)


def _close(runner: Runner, roster: Roster, lock: threading.Lock) -> None:
    roster.closed = True
    runner.crew.close()
    roster.close()
    # The workers' leaving ends a run in another thread, unless one of them is stuck.
    if lock.acquire(timeout=2):
        try:
            runner.close()
        finally:
            lock.release()


def _close_in_background(runner: Runner, roster: Roster, lock: threading.Lock, pid: int) -> None:
    """The garbage collector may have interrupted code that holds Ray's locks, or ours."""
    if os.getpid() == pid:
        threading.Thread(target=_close, args=(runner, roster, lock), daemon=True).start()
