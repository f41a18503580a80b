"""Which variables the replicas keep one copy of, and where each lies in the file that they share.

A variable is shared while every plan that writes it divides its update. Once one does not, each
device has a copy of its own for good, so that two plans cannot move it back and forth.
"""

from __future__ import annotations

from collections.abc import Callable, Collection

from placement.schedule.schedule import Schedule
from workers.driver.watchdog import DIED, SILENT, STOPPED
from workers.driver.worker_group import WorkerGroup
from workers.runtime.divided import LOGS, divided_launches, log_bounds, variables_of
from workers.transport.base import Payload
from workers.transport.shared import SharedDriverEnd, Span


class SharedVariables:
    def __init__(self, worker_group: WorkerGroup) -> None:
        self._worker_group = worker_group
        self.spans: dict[str, Span] = {}
        # Those that the workers are known to have. Ctrl-C may leave them behind.
        self._announced = self.spans
        self._private: set[str] = set()

    def wanted_by(self, schedule: Schedule, is_excluded: Callable[[str], bool]) -> dict[str, Span]:
        """What `spans` must be for a schedule to run."""
        end = self._end
        if end is None or not schedule.programs:
            return self.spans
        launches = divided_launches(program := schedule.programs[0]).values()
        sizes: dict[str, int] = {}
        for names in (variables_of(launch, program) for launch in launches):
            if self._private.isdisjoint(names) and not any(map(is_excluded, names)):
                sizes |= {name: schedule.homes[name].type.nbytes for name in names}
        if sizes:
            sizes[LOGS] = log_bounds(launches)[-1]
        spans = dict(self.spans)
        new = {x: size for x, size in sizes.items() if x not in spans or spans[x].nbytes < size}
        try:
            spans |= zip(new, end.reserve(list(new.values())), strict=True)
        except OSError:
            sizes = {}  # as under `ulimit -f`
        undivided = (schedule.written - sizes.keys()) & spans.keys()
        self._private |= undivided
        return {name: span for name, span in spans.items() if name not in undivided}

    def adopt(self, spans: dict[str, Span]) -> None:
        """No device may hold a variable whose span changes."""
        old, self.spans = self._announced, spans
        if old is spans:
            return
        self._announced = {}
        everyone = range(len(self._worker_group.handles))
        self._worker_group.call("share_variables", dict.fromkeys(everyone, (spans,)))
        self._announced = spans
        assert self._end
        self._end.free(set(old.values()) - set(spans.values()))

    def release(self, names: Collection[str]) -> None:
        """Free the memory of variables that have left the devices."""
        if not self.spans.keys().isdisjoint(names) and not self._worker_group.fault:
            self.adopt({name: span for name, span in self.spans.items() if name not in names})

    def complete(self, run: int, plan: int) -> dict[int, Payload]:
        """Once the survivors have halted: if any replica began a run's updates, they end them all.

        Gives the run's fetches for each that has so committed it.
        """
        worker_group, end = self._worker_group, self._end
        if not (self.spans and end):
            return {}
        for device, how in worker_group.dead.items():
            # Any other has reported the end of its run.
            if how in (DIED, STOPPED, SILENT):
                end.kill(device)
        endings: dict[int, Payload | None] = {}
        for device in worker_group.living:
            endings |= worker_group.call("complete", {device: (run, plan)})
        return {device: fetches for device, fetches in endings.items() if fetches is not None}

    @property
    def _end(self) -> SharedDriverEnd | None:
        end = self._worker_group.transport
        return end if isinstance(end, SharedDriverEnd) and end.can_kill else None
