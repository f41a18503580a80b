"""A Session's devices, and all that is made again when they change: its workers and its plans."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace

from placement.pipeline import Options
from placement.strategies.mirrored import MirroredStrategy
from placement.topology import Topology
from workers.devices.selection import DeviceInfo, DevicesArgument, Seat
from workers.driver.hosting import Hosting
from workers.driver.reservations import Roster
from workers.driver.runner import Runner
from workers.driver.sampling import Sampler
from workers.driver.variables import Initial
from workers.planning.links import nominal
from workers.planning.planner import Planner
from workers.planning.plans import Plans
from workers.support.interrupts import uninterrupted


class Seating:
    plans: Plans

    def __init__(
        self,
        request: DevicesArgument,
        hosting: Hosting,
        options: Options,
        initial: Initial,
        *,
        timeout: float | None,
        log_placement: bool,
    ) -> None:
        self._hosting, self._options, self._log_placement = hosting, options, log_placement
        self.roster = Roster(request, on_cluster=hosting.join())
        seats = self.roster.seats
        self._first_names = [seat.device.name for seat in seats]
        with ExitStack() as undo:
            undo.callback(self.roster.close)
            self._options_for(seats)
            topology = self._topology(seats)
            self.runner = Runner(*hosting.launch(seats), initial, timeout)
            undo.callback(self.runner.close)
            self.runner.variables.keeps_spares = isinstance(options.strategy, MirroredStrategy)
            self.sampler = Sampler(self.runner)
            self._plan_for(seats, topology)
            self._describe(seats)
            undo.pop_all()

    def move(self, request: DevicesArgument) -> None:
        """Between steps, go to the seats that a request gets. If it fails, nothing changes."""
        runner, roster = self.runner, self.roster
        runner.settle()
        runner.drain()
        request = roster.request if request is None else request
        try:
            seats = roster.choose(request)
            if seats != roster.seats:
                self._options_for(seats)
                runner.variables.evacuate(lambda _, devices: devices)
                runner.crew.close()
                self._reseat(seats)
            roster.request = request
        finally:
            roster.keep(roster.seats)

    def regroup(self) -> str:
        """Replace a Crew that has a fault, once every variable has left it. Says what was done."""
        crew = self.runner.crew
        crew.close()
        gone = self.roster.drop_lost_hosts({crew.names[x]: how for x, how in crew.dead.items()})
        self._reseat(self.roster.seats)
        if gone:
            return f"The Session goes on without {', '.join(gone)}."
        return "A new worker has taken over." if crew.dead else "The workers have reconnected."

    def _reseat(self, seats: Sequence[Seat]) -> None:
        if seats != self._planned_seats:
            self._plan_for(seats, self._topology(seats))
        launched = self._hosting.launch(seats)
        with uninterrupted():
            self.runner.reseat(*launched)
            self._describe(seats)
            self.roster.seats = list(seats)
        if self.roster.closed:
            # Another thread closed the Session meanwhile, and saw only the last Crew.
            self.runner.crew.close()

    def _describe(self, seats: Sequence[Seat]) -> None:
        self.devices = tuple(map(DeviceInfo._of, seats, self.runner.crew.pids))

    def _options_for(self, seats: Sequence[Seat]) -> Options:
        """Raises if the strategy cannot work on these devices."""
        options, names = self._options, [seat.device.name for seat in seats]
        if options.strategy and set(names) < set(self._first_names):
            kept = [self._first_names.index(name) for name in names]
            options = replace(options, strategy=options.strategy._among(kept))
        if options.strategy:
            options.strategy._require(len(seats))
        return options

    def _topology(self, seats: Sequence[Seat]) -> Topology:
        return nominal(seats) if self._options.deterministic else self._hosting.measure(seats)

    def _plan_for(self, seats: Sequence[Seat], topology: Topology) -> None:
        """Forget all plans, and make the next ones for these devices."""
        variables, listeners = self.runner.variables, self.sampler.listeners
        planner = Planner(topology, self._options_for(seats), variables)
        if hasattr(self, "plans") and self.plans.review in listeners:
            listeners.remove(self.plans.review)
        soft = self._options.allow_soft_placement
        self.plans = Plans(planner, variables, log_placement=self._log_placement, soft=soft)
        if planner.refines:
            listeners.append(self.plans.review)
        self._planned_seats = seats
