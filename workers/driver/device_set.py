"""A Client's devices, and all that is made again when they change: its workers and its plans."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property, partial

import psutil

from dataflow.support.progress import stage
from placement.pipeline import Options
from placement.plan import Plan
from placement.schedule.program import Program
from placement.topology import Topology
from workers.devices.selection import DeviceBinding, DeviceInfo, DevicesArgument
from workers.driver.deferred_runner import DeferredRunner
from workers.driver.hosting import Hosting
from workers.driver.launch import Started
from workers.driver.replay.journal import Journal
from workers.driver.reservations import Reservations
from workers.driver.runner import Runner
from workers.driver.sampling import Sampler
from workers.driver.variables import Initial
from workers.planning.planner import Planner
from workers.planning.plans import Plans
from workers.planning.predictions import Predictions, Seconds
from workers.planning.topology import rated
from workers.support.interrupts import uninterrupted

_REPEATABLE = Options(deterministic=True)


class DeviceSet:
    """Workers that are already running. The death of one is an error."""

    plans: Plans
    reservations: Reservations | None = None

    def __init__(
        self,
        runner: Runner,
        topology: Topology,
        options: Options = _REPEATABLE,
        on_plan: Callable[[Plan], None] = lambda _: None,
    ) -> None:
        self._adopt(runner, options, on_plan)
        self._plan_for(topology, options)

    @property
    def memories(self) -> list[int]:
        return [device.memory for device in self.plans.topology.devices]

    def want_predictions(self) -> None:
        """Someone will read the plans' times, so they should rest on measured rates."""

    def _adopt(self, runner: Runner, options: Options, on_plan: Callable[[Plan], None]) -> None:
        self.runner, self.sampler, self._on_plan = runner, Sampler(runner), on_plan
        self.predictions = Predictions(partial(_rehearse, runner), self.sampler.listeners)
        self.journal = Journal(runner)

    def _plan_for(self, topology: Topology, options: Options) -> None:
        """Forget all plans, and make the next ones for these devices."""
        listeners = self.sampler.listeners
        planner = Planner(topology, options, self.runner.variables)
        if "plans" in vars(self) and self.plans.review in listeners:
            listeners.remove(self.plans.review)
        self.plans = Plans(planner, self.predictions, self._on_plan)
        if planner.refines:
            listeners.append(self.plans.review)


@stage("compiling")
def _rehearse(runner: Runner, jobs: Mapping[int, tuple[Program, Sequence[int]]]) -> Seconds:
    """Nothing is timed beside a run, nor waits for one."""
    if runner.in_doubt is not None or runner.has_steps_in_progress:
        return {}
    return runner.worker_group.call("rehearse", jobs)


class ElasticDeviceSet(DeviceSet):
    """The devices that a request gets. Workers that die are replaced, or else left out.

    New workers on this host are not waited for. The first plan needs only the devices' measured
    rates, and the first run connects to the workers.
    """

    reservations: Reservations

    def __init__(
        self,
        request: DevicesArgument,
        hosting: Hosting,
        topology_of: Callable[[Sequence[DeviceBinding], bool], Topology],
        options: Options,
        initial: Initial,
        *,
        timeout: float | None,
        on_plan: Callable[[Plan], None],
    ) -> None:
        self._hosting, self._topology_of, self._options = hosting, topology_of, options
        on_cluster = hosting.join()
        defers = hosting.can_defer and not on_cluster
        self.reservations = Reservations(request, on_cluster=on_cluster, defers=defers)
        # Calibration takes seconds on a new machine, so it waits until rates decide or are shown.
        self._predicts = False
        self._hasty: Topology | None = None
        self._planned_bindings: list[DeviceBinding] | None = None
        bindings = self.reservations.bindings
        self._first_names = [binding.device.name for binding in bindings]
        self._describe(bindings, [None] * len(bindings))
        with ExitStack() as undo:
            undo.callback(self.reservations.close)
            self._options_for(bindings)
            self._started = started = hosting.start(bindings) if defers else Started()
            runner = DeferredRunner(self._connect, started.release, initial, timeout)
            undo.callback(runner.close)
            self._adopt(runner, options, on_plan)
            memories = (x.hardware.memory for x in bindings)
            runner.variables.capacity = psutil.virtual_memory().total + sum(memories)
            if started.is_up and self.reservations.is_proven:
                runner.connect()
            undo.pop_all()

    @property
    def memories(self) -> list[int]:
        return [binding.device.memory for binding in self.reservations.bindings]

    @cached_property
    def plans(self) -> Plans:  # type: ignore[override]
        self._plan_on(self._proven_bindings())
        return self.plans

    def want_predictions(self) -> None:
        self._predicts = True
        if self._hasty and self._hasty is self.plans.topology and self._planned_bindings:
            bindings = self._planned_bindings
            with stage("starting"):
                topology = self._topology_of(bindings, True)
            if topology != self._hasty:
                self._plan_for(topology, self._options_for(bindings))
            self._hasty = None

    def move(self, request: DevicesArgument) -> None:
        """Between steps, go to the devices that a request gets. If it fails, nothing changes."""
        runner, reservations = self.runner, self.reservations
        runner.connect()
        runner.drain()
        request = reservations.request if request is None else request
        try:
            bindings = reservations.choose(request)
            if bindings != reservations.bindings:
                self._options_for(bindings)
                runner.variables.evacuate(lambda _, devices: devices)
                runner.worker_group.close()
                self._rebind(bindings)
            reservations.request = request
        finally:
            reservations.keep(reservations.bindings)

    def regroup(self) -> str:
        """Replace a faulty WorkerGroup, once every variable has left it. Says what was done."""
        worker_group = self.runner.worker_group
        worker_group.close()
        gone = self.reservations.drop_lost_hosts(
            {worker_group.names[x]: how for x, how in worker_group.dead.items()}
        )
        self._rebind(self.reservations.bindings)
        if gone:
            return f"The Session goes on without {', '.join(gone)}."
        return (
            "A new worker has taken over." if worker_group.dead else "The workers have reconnected."
        )

    def _proven_bindings(self) -> list[DeviceBinding]:
        if self.reservations.prove():
            self._started.release()
        return self.reservations.bindings

    def _connect(self) -> None:
        self._rebind(self._proven_bindings())

    def _plan_on(self, bindings: list[DeviceBinding]) -> None:
        if bindings != self._planned_bindings:
            options = self._options_for(bindings)
            strategy, is_alone = options.strategy, len(bindings) == 1
            decides = not is_alone and (not strategy or strategy._needs_rates(rated(bindings)))
            with stage("starting"):
                topology = self._topology_of(bindings, is_urgent := self._predicts or decides)
                self._plan_for(topology, options)
            self._hasty = None if is_urgent else topology
            self._planned_bindings = bindings

    @stage("starting")
    def _rebind(self, bindings: list[DeviceBinding]) -> None:
        self._plan_on(bindings)
        launched = self._hosting.launch(bindings, self._started)
        with uninterrupted():
            self.runner.rebind(*launched)
            self.runner.variables.failure_domains = _failure_domains(bindings)
            self._describe(bindings, self.runner.worker_group.pids)
            self.reservations.bindings = list(bindings)
        if self.reservations.closed:
            # Another thread closed the Session meanwhile, and saw only the last WorkerGroup.
            self.runner.worker_group.close()

    def _describe(self, bindings: Sequence[DeviceBinding], pids: Sequence[int | None]) -> None:
        self.devices = tuple(map(DeviceInfo._of, bindings, pids))

    def _options_for(self, bindings: Sequence[DeviceBinding]) -> Options:
        """Raises if the strategy cannot work on these devices."""
        options, names = self._options, [binding.device.name for binding in bindings]
        if options.strategy and set(names) < set(self._first_names):
            kept = [self._first_names.index(name) for name in names]
            options = replace(options, strategy=options.strategy._among(kept))
        if options.strategy:
            options.strategy._require(len(bindings))
        return options


def _failure_domains(bindings: Sequence[DeviceBinding]) -> list[frozenset[int]]:
    """Each worker of the script's host, task 0, and each other host. A lone device has none."""
    tasks = [binding.device.name.task for binding in bindings]
    hosts = (frozenset(n for n, x in enumerate(tasks) if x == task) for task in set(tasks) if task)
    workers = (frozenset([number]) for number, task in enumerate(tasks) if not task)
    return [*workers, *hosts] if len(bindings) > 1 else []
