"""Where each variable's value is: on some devices, on the host, or not yet computed.

A value waits on the host until a plan wants it, so initialising decides no placement. Every change
here leaves the value somewhere, however it is interrupted.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from dataflow.errors import UnavailableError
from dataflow.shapes import TensorType
from placement.schedule import Home, Schedule
from workers.crew import Crew, listed

# Gives a variable's first value, from its name and a way to read the other variables.
Initial: TypeAlias = Callable[[str, Callable[[str], np.ndarray]], np.ndarray]


class Variables:
    def __init__(self, crew: Crew, initial: Initial) -> None:
        self._initial = initial
        self._places: dict[str, Home | np.ndarray] = {}
        # The variables that went with a worker, and how. Only `assign` brings one back.
        self.lost: dict[str, str] = {}
        # Changes whenever a variable moves, so that a steady run has nothing to check.
        self.version = 0
        self.reseat(crew)

    def reseat(self, crew: Crew) -> None:
        """Use another Crew from now on. No variable may be on the last."""
        # What each worker may hold, stale copies included.
        self._held: list[set[str]] = [set() for _ in crew.handles]
        self._crew, crew.at_stake = crew, self._only_on

    def evacuate(self, trusted: Callable[[str, Sequence[int]], Sequence[int]]) -> list[str]:
        """Bring each variable to the host from a device that `trusted` picks among its home's.

        Gives those for which it picks none. If reading fails, nothing has changed.
        """
        wanted: dict[int, dict[str, TensorType]] = {}
        lost = []
        for name, home in self.homes().items():
            if devices := trusted(name, home.devices):
                wanted.setdefault(devices[0], {})[name] = home.type
            else:
                lost.append(name)
        answers = self._crew.call("read_variables", {x: (types,) for x, types in wanted.items()})
        self.lost.update(dict.fromkeys(lost, self._crew.fault or ""))
        self._record({name: x for answer in answers.values() for name, x in answer.items()})
        for name in lost:
            del self._places[name]
        return lost

    def loss(self, names: Sequence[str]) -> str:
        causes = " ".join(dict.fromkeys(self.lost[name] for name in names))
        return (
            f"{causes} No replica held {listed(sorted(names))}. Restore a checkpoint or run the "
            "variables' initializer, and this Session goes on."
        )

    def homes(self) -> dict[str, Home]:
        return {name: place for name, place in self._places.items() if isinstance(place, Home)}

    def forget(self) -> None:
        self._places.clear()

    def read(self, name: str) -> np.ndarray:
        return self._gather([name])[name]

    def read_all(self, names: Collection[str]) -> dict[str, np.ndarray]:
        return self._gather(names)

    def assign(self, values: Mapping[str, np.ndarray]) -> None:
        self._record(values)
        for name in values:
            self.lost.pop(name, None)
        self._discard_stale()

    def would_move(self, schedule: Schedule) -> bool:
        """Whether running this would copy a variable from one device to another."""
        homes = self.homes()
        return any(
            name in homes and not set(home.devices) <= set(homes[name].devices)
            for name, home in schedule.homes.items()
        )

    def arrange(self, schedule: Schedule) -> None:
        """Put variables where a schedule needs them.

        Other copies of those that it writes are dropped beforehand, so the record is right whether
        or not the run commits.
        """
        homes, targets, missing = self.homes(), {}, {}
        for name, home in schedule.homes.items():
            present = set(homes[name].devices) if name in homes else set()
            devices = set(home.devices) | (set() if name in schedule.written else present)
            if devices != present:
                targets[name] = Home(home.type, tuple(sorted(devices)))
                if devices - present:
                    missing[name] = devices
        # By way of the host: the old home is freed before the new one fills.
        values = self._gather(missing)
        self._record(targets | values)
        self._discard_stale()
        parcels: dict[int, dict[str, np.ndarray]] = {}
        for name, devices in missing.items():
            for device in devices:
                parcels.setdefault(device, {})[name] = values[name]
                self._held[device].add(name)
        self._crew.call("write_variables", {device: (x,) for device, x in parcels.items()})
        self._record(targets)

    def make_room(self, schedule: Schedule) -> bool:
        """Take off the devices every copy that a schedule does not use. False if there is none."""
        homes = self.homes()
        changes: dict[str, Home | np.ndarray] = {}
        changes.update(self._gather([name for name in homes if name not in schedule.homes]))
        for name, home in schedule.homes.items():
            if name in homes and set(homes[name].devices) > set(home.devices):
                changes[name] = home
        self._record(changes)
        self._discard_stale()
        return bool(changes)

    def _only_on(self, device: int) -> list[str]:
        living = set(self._crew.living)
        return [name for name, x in self.homes().items() if living & set(x.devices) == {device}]

    def _record(self, places: Mapping[str, Home | np.ndarray]) -> None:
        if places:
            self.version += 1
            self._places.update(places)

    def _gather(self, names: Collection[str]) -> dict[str, np.ndarray]:
        if lost := [name for name in names if name in self.lost]:
            raise UnavailableError(self.loss(lost))
        for name in names:
            if name not in self._places:
                self._places[name] = self._initial(name, self.read)
        values = {}
        wanted: list[dict[str, TensorType]] = [{} for _ in self._held]
        for name in names:
            place = self._places[name]
            if isinstance(place, Home):
                wanted[place.devices[0]][name] = place.type
            else:
                values[name] = place
        asked = {device: (types,) for device, types in enumerate(wanted) if types}
        for answer in self._crew.call("read_variables", asked).values():
            values.update(answer)
        return {name: np.require(value, requirements="C") for name, value in values.items()}

    def _discard_stale(self) -> None:
        homes = self.homes()
        stale = {
            device: names
            for device, held in enumerate(self._held)
            if (names := {x for x in held if x not in homes or device not in homes[x].devices})
        }
        self._crew.call("discard_variables", {device: (x,) for device, x in stale.items()})
        for device, names in stale.items():
            self._held[device] -= names
