"""A Session's devices, and all that is made again when they change: its workers and its plans."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace

from placement.pipeline import Options
from placement.strategies.mirrored import MirroredStrategy
from placement.topology import Topology
from workers.devices.selection import DeviceBinding, DeviceInfo, DevicesArgument
from workers.driver.hosting import Hosting
from workers.driver.reservations import Reservations
from workers.driver.runner import Runner
from workers.driver.sampling import Sampler
from workers.driver.variables import Initial
from workers.planning.planner import Planner
from workers.planning.plans import Plans
from workers.support.interrupts import uninterrupted


class DeviceSet:
    plans: Plans

    def __init__(
        self,
        request: DevicesArgument,
        hosting: Hosting,
        topology_of: Callable[[Sequence[DeviceBinding]], Topology],
        options: Options,
        initial: Initial,
        *,
        timeout: float | None,
        log_placement: bool,
    ) -> None:
        self._hosting, self._options, self._log_placement = hosting, options, log_placement
        self._topology_of = topology_of
        self.reservations = Reservations(request, on_cluster=hosting.join())
        bindings = self.reservations.bindings
        self._first_names = [binding.device.name for binding in bindings]
        with ExitStack() as undo:
            undo.callback(self.reservations.close)
            self._options_for(bindings)
            topology = self._topology_of(bindings)
            self.runner = Runner(*hosting.launch(bindings), initial, timeout)
            undo.callback(self.runner.close)
            self.runner.variables.keeps_spares = isinstance(options.strategy, MirroredStrategy)
            self.sampler = Sampler(self.runner)
            self._plan_for(bindings, topology)
            self._describe(bindings)
            undo.pop_all()

    def move(self, request: DevicesArgument) -> None:
        """Between steps, go to the devices that a request gets. If it fails, nothing changes."""
        runner, reservations = self.runner, self.reservations
        runner.settle()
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

    def _rebind(self, bindings: Sequence[DeviceBinding]) -> None:
        if bindings != self._planned_bindings:
            self._plan_for(bindings, self._topology_of(bindings))
        launched = self._hosting.launch(bindings)
        with uninterrupted():
            self.runner.rebind(*launched)
            self._describe(bindings)
            self.reservations.bindings = list(bindings)
        if self.reservations.closed:
            # Another thread closed the Session meanwhile, and saw only the last WorkerGroup.
            self.runner.worker_group.close()

    def _describe(self, bindings: Sequence[DeviceBinding]) -> None:
        self.devices = tuple(map(DeviceInfo._of, bindings, self.runner.worker_group.pids))

    def _options_for(self, bindings: Sequence[DeviceBinding]) -> Options:
        """Raises if the strategy cannot work on these devices."""
        options, names = self._options, [binding.device.name for binding in bindings]
        if options.strategy and set(names) < set(self._first_names):
            kept = [self._first_names.index(name) for name in names]
            options = replace(options, strategy=options.strategy._among(kept))
        if options.strategy:
            options.strategy._require(len(bindings))
        return options

    def _plan_for(self, bindings: Sequence[DeviceBinding], topology: Topology) -> None:
        """Forget all plans, and make the next ones for these devices."""
        variables, listeners = self.runner.variables, self.sampler.listeners
        planner = Planner(topology, self._options_for(bindings), variables)
        if hasattr(self, "plans") and self.plans.review in listeners:
            listeners.remove(self.plans.review)
        soft = self._options.allow_soft_placement
        self.plans = Plans(planner, variables, log_placement=self._log_placement, soft=soft)
        if planner.refines:
            listeners.append(self.plans.review)
        self._planned_bindings = bindings
