"""Where each variable's value is: on some devices, on the host, or not yet computed.

A value waits on the host until a plan wants it, so initialising decides no placement. Every change
here leaves the value somewhere, however it is interrupted.

Devices may hold regions of a variable, and plans may cut it differently. Callers see it whole.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from typing import TypeAlias

import numpy as np

from dataflow.core.shapes import TensorType
from dataflow.errors import BadValueError, ResourceExhaustedError, UnavailableError
from placement.schedule.schedule import Copy, Home, Schedule
from workers.driver.worker_group import WorkerGroup, listed
from workers.runtime.memory import Key, key_of
from workers.support.headroom import TO_SEND, require_headroom
from workers.support.interrupts import uninterrupted

# Gives a variable's first value, from its name and a way to read the other variables.
Initial: TypeAlias = Callable[[str, Callable[[str], np.ndarray]], np.ndarray]


def unwritten(name: str, _: object) -> np.ndarray:
    """The `Initial` of a Client whose variables have no first values of their own."""
    raise BadValueError(f"The variable {name!r} has no value. Write one first.")


class Variables:
    def __init__(
        self, worker_group: WorkerGroup, initial: Initial, drain: Callable[[], None]
    ) -> None:
        """`drain` ends the steps in progress, before any value is looked at or moved."""
        self._initial, self._drain = initial, drain
        self._places: dict[str, Home | np.ndarray] = {}
        # The variables that went with a worker, and how. Only `assign` brings one back.
        self.lost: dict[str, str] = {}
        # Whether the host keeps what it gave a lone device to read, so that a death cannot lose it.
        self.keeps_spares = False
        self._spares: dict[str, np.ndarray] = {}
        # Changes whenever a variable moves, so that a steady run has nothing to check.
        self.version = 0
        self.rebind(worker_group)

    def rebind(self, worker_group: WorkerGroup) -> None:
        """Use another WorkerGroup from now on. No variable may be on the last."""
        # What each worker may hold, stale copies included.
        self._held: list[set[Key]] = [set() for _ in worker_group.handles]
        # The copies of each variable that its latest writer keeps up to date.
        self._maintained: dict[str, set[Copy]] = {}
        self._worker_group, worker_group.only_copies_on = worker_group, self._only_on

    def evacuate(self, trusted: Callable[[str, Sequence[int]], Sequence[int]]) -> list[str]:
        """Bring each variable to the host from the devices that `trusted` picks among its home's.

        Gives those of which they lack a part. If reading fails, nothing has changed.
        """
        homes = self._lasting_homes()
        covers = {name: x.cover(trusted(name, x.devices)) for name, x in homes.items()}
        lost = [name for name, cover in covers.items() if not cover]
        values = self._assemble({name: cover for name, cover in covers.items() if cover})
        self.lost.update(dict.fromkeys(lost, self._worker_group.fault or ""))
        self._record(values | self._spares)
        self._spares = {}
        for name in self.homes():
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

    def knows(self, name: str) -> bool:
        return name in self._places or name in self.lost

    def forget(self) -> None:
        self._places.clear()
        self._spares.clear()

    def read(self, name: str) -> np.ndarray:
        return self._gather([name])[name]

    def read_all(self, names: Collection[str]) -> dict[str, np.ndarray]:
        return self._gather(names)

    def assign(self, values: Mapping[str, np.ndarray]) -> None:
        self._drain()
        with uninterrupted():
            self._record(values)
            for name in values:
                self.lost.pop(name, None)
                self._spares.pop(name, None)
        self._discard_stale()

    def drop(self, names: Collection[str]) -> None:
        """Forget these variables, and free their memory once no loaded program uses it."""
        self._drain()
        for name in names:
            self._places.pop(name, None)
            self._maintained.pop(name, None)
            self.lost.pop(name, None)
        self.version += 1
        self._discard_stale()

    def would_move(self, schedule: Schedule) -> bool:
        """Whether running this would copy a variable between devices, or oblige another to."""
        homes = self.homes()
        for name in schedule.homes.keys() & homes.keys():
            wanted = set(schedule.homes[name].copies)
            if not wanted <= set(homes[name].copies):
                return True
            if name in schedule.written and not self._maintained.get(name, wanted) <= wanted:
                return True
        return False

    def arrange(self, schedule: Schedule) -> None:
        """Put variables where a schedule needs them.

        Other copies of those that it writes are dropped beforehand, so the record is right whether
        or not the run commits. Those that it only reads keep theirs, so an evaluation leaves the
        training step's layout as it is.
        """
        self._drain()
        homes, targets, missing, staying = self.homes(), {}, {}, {}
        for name, home in schedule.homes.items():
            present = set(homes[name].copies) if name in homes else set()
            wanted = set(home.copies) | (set() if name in schedule.written else present)
            if name in schedule.written:
                self._maintained[name] = set(wanted)
            if wanted == present:
                continue
            targets[name] = Home.of(home.type, wanted)
            if (kept := Home.of(home.type, wanted & present)).cover():
                staying[name] = kept
                wanted -= present
            if wanted:
                missing[name] = wanted
        # By way of the host: the old home is freed before the new one fills.
        values = self._gather(missing)
        self._record(values | staying)
        self._discard_stale()
        uploads: dict[int, dict[Key, np.ndarray]] = {}
        for name, copies in missing.items():
            for device, region in copies:
                part = np.ascontiguousarray(values[name][region.index]) if region else values[name]
                uploads.setdefault(device, {})[key_of(name, region)] = part
                self._held[device].add(key_of(name, region))
        if uploads:
            require_headroom(spare=TO_SEND)
        self._worker_group.call("write_variables", {device: (x,) for device, x in uploads.items()})
        # Pieces that do not make up the variable are only a cache of the value on the host.
        self._record({name: home for name, home in targets.items() if home.cover()})
        if self.keeps_spares:
            self._keep_spares(values, schedule.written)

    def make_room(self, schedule: Schedule) -> bool:
        """Take off the devices every copy that a schedule does not use. False if there is none."""
        changes: dict[str, Home | np.ndarray] = {}
        leaving = []
        for name, home in self.homes().items():
            used = set(schedule.homes[name].copies) if name in schedule.homes else set()
            kept = Home.of(home.type, used & set(home.copies))
            if not kept.cover():
                leaving.append(name)
            elif kept != home:
                changes[name] = kept
        changes.update(self._gather(leaving))
        self._record(changes)
        self._discard_stale()
        return bool(changes)

    def _keep_spares(self, moved: Mapping[str, np.ndarray], written: Collection[str]) -> None:
        homes = self.homes()
        self._spares = {
            name: value
            for name, value in {**self._spares, **moved}.items()
            if name not in written
            and not is_hidden(name)
            and name in homes
            and len(self._held) > 1
            and _has_one_copy(homes[name])
        }

    def _only_on(self, device: int) -> list[str]:
        living = set(self._worker_group.living)
        others, homes = living - {device}, self._lasting_homes()
        return [name for name, x in homes.items() if x.cover(living) and not x.cover(others)]

    def _lasting_homes(self) -> dict[str, Home]:
        """The variables that only the devices hold, and that outlast a run."""
        homes = self.homes().items()
        return {x: home for x, home in homes if not is_hidden(x) and x not in self._spares}

    def _record(self, places: Mapping[str, Home | np.ndarray]) -> None:
        if places:
            self.version += 1
            self._places.update(places)

    def _gather(self, names: Collection[str]) -> dict[str, np.ndarray]:
        self._drain()
        if lost := [name for name in names if name in self.lost]:
            raise UnavailableError(self.loss(lost))
        for name in names:
            if name not in self._places:
                self._places[name] = self._initial(name, self.read)
        places = {name: self._spares.get(name, self._places[name]) for name in names}
        values = {name: x for name, x in places.items() if not isinstance(x, Home)}
        values |= self._assemble({n: x.cover() for n, x in places.items() if isinstance(x, Home)})
        return {name: np.require(value, requirements="C") for name, value in values.items()}

    def _assemble(self, covers: Mapping[str, Sequence[Copy]]) -> dict[str, np.ndarray]:
        homes = self.homes()
        asked: dict[int, dict[Key, TensorType]] = {}
        for name, cover in covers.items():
            for copy in cover:
                types = asked.setdefault(copy.device, {})
                types[key_of(name, copy.region)] = homes[name].type_of(copy)
        answers = self._read_from_devices(asked)
        values: dict[str, np.ndarray] = {}
        for name, cover in covers.items():
            type = homes[name].type
            for device, region in cover:
                part = answers[device].pop(key_of(name, region))
                if name not in values:
                    values[name] = np.empty(type.shape, type.dtype.dtype) if region else part
                if region:
                    values[name][region.index] = part
        return values

    def _read_from_devices(
        self, asked: Mapping[int, Mapping[Key, TensorType]]
    ) -> dict[int, dict[Key, np.ndarray]]:
        with suppress(ResourceExhaustedError):
            return self._worker_group.call(
                "read_variables", {x: (types,) for x, types in asked.items()}
            )
        # A worker that has no room to copy them all may have room for each in turn.
        answers: dict[int, dict[Key, np.ndarray]] = {device: {} for device in asked}
        for device, types in asked.items():
            for key, type in types.items():
                one = self._worker_group.call("read_variables", {device: ({key: type},)})
                answers[device] |= one[device]
        return answers

    def _discard_stale(self) -> None:
        current: list[set[Key]] = [set() for _ in self._held]
        for name, home in self.homes().items():
            for device, region in home.copies:
                current[device].add(key_of(name, region))
        stale = {x: keys for x, held in enumerate(self._held) if (keys := held - current[x])}
        self.version += bool(stale)
        self._worker_group.call("discard_variables", {device: (x,) for device, x in stale.items()})
        for device, keys in stale.items():
            self._held[device] -= keys


def is_hidden(name: str) -> bool:
    """A name with a colon is no user's: it carries a value between the segments of one run."""
    return ":" in name


def _has_one_copy(home: Home) -> bool:
    """Whether the loss of some one device would take a part of it."""
    devices = set(home.devices)
    return not all(home.cover(devices - {device}) for device in devices)
