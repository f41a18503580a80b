"""Where each variable's value is: on some devices, on the host, or not yet computed.

A value waits on the host, as an array or as a Fill, until a plan wants it, so initialising decides
no placement. Every change here leaves the value somewhere, however it is interrupted.

Devices may hold regions of a variable, and plans may cut it differently. Callers see it whole.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import nullcontext, suppress
from typing import TypeAlias

import numpy as np

from dataflow.errors import BadValueError, ResourceExhaustedError, UnavailableError
from dataflow.lowering.fills.fill import Fill, Value
from dataflow.lowering.fills.terms import part_of
from dataflow.primitives.boundary import Piece
from dataflow.support.progress import stage
from placement.schedule.schedule import Copy, Home, Schedule
from workers.driver import transfers
from workers.driver.shared_variables import SharedVariables
from workers.driver.transfers import Download, Upload
from workers.driver.worker_group import WorkerGroup, listed
from workers.runtime.filling import WORTH_A_KERNEL
from workers.runtime.memory import Key, key_of
from workers.support.interrupts import uninterrupted

# Gives a variable's first value, from its name and a way to read the other variables.
Initial: TypeAlias = Callable[[str, Callable[[str], Value]], Value]


def unwritten(name: str, _: object) -> np.ndarray:
    """The `Initial` of a Client whose variables have no first values of their own."""
    raise BadValueError(f"The variable {name!r} has no value. Write one first.")


class Variables:
    def __init__(
        self,
        worker_group: WorkerGroup,
        initial: Initial,
        drain: Callable[[], None],
        connect: Callable[[], None],
    ) -> None:
        """`drain` ends the steps in progress, before any value is looked at or moved.

        `connect` waits for workers that are still starting, and leads to `rebind`.
        """
        self._initial, self._drain, self._connect = initial, drain, connect
        self._places: dict[str, Home | Value] = {}
        # The bytes that the host and all the devices have between them.
        self.capacity = math.inf
        # The variables that went with a worker, and how. Only `assign` brings one back.
        self.lost: dict[str, str] = {}
        # Whether the host keeps what it gave a lone device to read, so that a death cannot lose it.
        self.keeps_spares = False
        # Those values, and every Fill that no plan has written over, since it takes no room.
        self._spares: dict[str, Value] = {}
        # Changes whenever a variable moves, so that a steady run has nothing to check.
        self.version = 0
        self.rebind(worker_group)

    def rebind(self, worker_group: WorkerGroup) -> None:
        """Use another WorkerGroup from now on. No variable may be on the last."""
        # What each worker may hold, stale copies included.
        self._held: list[set[Key]] = [set() for _ in worker_group.handles]
        # The copies of each variable that its latest writer keeps up to date.
        self._maintained: dict[str, set[Copy]] = {}
        self.shared = SharedVariables(worker_group)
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
        self._record({**values, **self._spares})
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
        return self.read_all([name])[name]

    def read_all(self, names: Collection[str]) -> dict[str, np.ndarray]:
        self.define(names)
        held = {x: value for x in names if isinstance(value := self._on_host(x), np.ndarray)}
        arrays = {name: _empty(self._places[name]) for name in names if name not in held}
        self.read_into(arrays)
        return arrays | {name: np.require(x, requirements="C") for name, x in held.items()}

    def read_into(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Each has its variable's type and shape, and any strides."""
        self.define(arrays)
        covers = {}
        for name, array in arrays.items():
            if isinstance(value := self._on_host(name), np.ndarray):
                array[...] = value
            elif isinstance(place := self._places[name], Home):
                covers[name] = place.cover()
            elif isinstance(place, Fill):
                self._compute(place, array)
        self._download(covers, arrays)

    def value(self, name: str) -> Value:
        """Like `read`, but it leaves a Fill as it is."""
        return self._values([name])[name]

    def define(self, names: Collection[str]) -> None:
        """Give their initial values to those that have none."""
        self._drain()
        if lost := [name for name in names if name in self.lost]:
            raise UnavailableError(self.loss(lost))
        for name in names:
            if name not in self._places:
                self._places[name] = self._initial(name, self.value)

    def assign(self, values: Mapping[str, Value]) -> None:
        for name, value in values.items():
            if value.nbytes > self.capacity:
                raise ResourceExhaustedError(
                    f"The variable {name!r} takes {value.nbytes:,} bytes, and the host and the "
                    f"devices have {self.capacity:,} between them."
                )
        self._replace(values)
        self._discard_stale()

    def overwrite(self, values: Mapping[str, Value]) -> None:
        """Like `assign`, but a variable that is on the devices stays there, and is written now."""
        homes = {x: place for x in values if isinstance(place := self._places.get(x), Home)}
        spares = {x: values[x] for x in homes.keys() & self._spares.keys()}
        version = self.version
        # Until every copy is whole again, these are the values.
        self._replace(values)
        self._upload(values, {name: home.copies for name, home in homes.items()})
        with uninterrupted():
            self._places.update(homes)
            self._spares |= {x: y for x, y in spares.items() if self._is_spared(y, homes[x])}
            if len(homes) == len(values):
                self.version = version

    def _replace(self, values: Mapping[str, Value]) -> None:
        self._drain()
        with uninterrupted():
            self._record(values)
            for name in values:
                self.lost.pop(name, None)
                self._spares.pop(name, None)

    def drop(self, names: Collection[str]) -> None:
        """Forget these variables, and free their memory once no loaded program uses it."""
        self._drain()
        for name in names:
            self._places.pop(name, None)
            self._spares.pop(name, None)
            self._maintained.pop(name, None)
            self.lost.pop(name, None)
        self.version += 1
        self._discard_stale()
        self.shared.release(names)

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
        self._share_for(schedule)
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
        with stage("loading weights") if missing else nullcontext():
            # By way of the host: the old home is freed before the new one fills.
            values = self._values(missing)
            self._record({**values, **staying})
            self._discard_stale()
            self._upload(values, missing)
        # Pieces that do not make up the variable are only a cache of the value on the host.
        self._record({name: home for name, home in targets.items() if home.cover()})
        self._keep_spares(values, schedule.written)

    def make_room(self, schedule: Schedule) -> bool:
        """Take off the devices every copy that a schedule does not use. False if there is none."""
        changes: dict[str, Home | Value] = {}
        leaving = []
        for name, home in self.homes().items():
            used = set(schedule.homes[name].copies) if name in schedule.homes else set()
            kept = Home.of(home.type, used & set(home.copies))
            if not kept.cover():
                leaving.append(name)
            elif kept != home:
                changes[name] = kept
        changes.update(self._values(leaving))
        self._record(changes)
        self._discard_stale()
        self.shared.release(leaving)
        return bool(changes)

    def _share_for(self, schedule: Schedule) -> None:
        """A variable that begins or ceases to be shared goes by way of the host."""
        spans = self.shared.wanted_by(schedule, is_hidden)
        if changed := {name for name, _ in spans.items() ^ self.shared.spans.items()}:
            self.version += 1
            self._record(self._values(changed & self.homes().keys()))
            self._discard_stale()
        self.shared.adopt(spans if changed else self.shared.spans)

    def _keep_spares(self, moved: Mapping[str, Value], written: Collection[str]) -> None:
        self._spares = {
            name: value
            for name, value in {**self._spares, **moved}.items()
            if name not in written
            and not is_hidden(name)
            and isinstance(home := self._places.get(name), Home)
            and self._is_spared(value, home)
        }

    def _is_spared(self, value: Value, home: Home) -> bool:
        is_exposed = self.keeps_spares and len(self._held) > 1 and _has_one_copy(home)
        return is_exposed or isinstance(value, Fill)

    def _only_on(self, device: int) -> list[str]:
        living = set(self._worker_group.living)
        others, homes = living - {device}, self._lasting_homes()
        return [name for name, x in homes.items() if x.cover(living) and not x.cover(others)]

    def _lasting_homes(self) -> dict[str, Home]:
        """The variables that only the devices hold, and that outlast a run."""
        homes = self.homes().items()
        return {x: home for x, home in homes if not is_hidden(x) and x not in self._spares}

    def _record(self, places: Mapping[str, Home | Value]) -> None:
        if places:
            self.version += 1
            self._places.update(places)

    def _on_host(self, name: str) -> Value | None:
        place = self._spares.get(name, self._places[name])
        return None if isinstance(place, Home) else place

    def _values(self, names: Collection[str]) -> dict[str, Value]:
        self.define(names)
        held = {x: value for x in names if (value := self._on_host(x)) is not None}
        return {**held, **self.read_all([name for name in names if name not in held])}

    def _assemble(self, covers: Mapping[str, Sequence[Copy]]) -> dict[str, np.ndarray]:
        arrays = {name: _empty(self._places[name]) for name in covers}
        self._download(covers, arrays)
        return arrays

    def _download(
        self, covers: Mapping[str, Sequence[Copy]], arrays: Mapping[str, np.ndarray]
    ) -> None:
        downloads = (
            Download(device, key_of(name, region), arrays[name][region.index if region else ...])
            for name, cover in covers.items()
            for device, region in cover
        )
        transfers.read(self._worker_group, downloads)

    def _upload(self, values: Mapping[str, Value], copies: Mapping[str, Iterable[Copy]]) -> None:
        uploads: list[Upload] = []
        accepted: dict[int, dict[Key, int]] = defaultdict(dict)
        for name, wanted in copies.items():
            holders: dict[Piece | None, list[int]] = {}
            for device, region in wanted:
                holders.setdefault(region, []).append(device)
                self._held[device].add(key_of(name, region))
            for region, devices in holders.items():
                part = part_of(values[name], region)
                if (key := key_of(name, region)) in self.shared.spans:
                    # They take turns, since a Fill is work for whoever writes it.
                    writer = devices.pop(len(uploads) % len(devices))
                    for device in devices:
                        accepted[device][key] = part.nbytes
                    devices = [writer]
                uploads.append(Upload(tuple(sorted(devices)), key, part))
        transfers.write(self._worker_group, uploads)
        if accepted:
            self._worker_group.call("accept_variables", {x: (y,) for x, y in accepted.items()})

    def _compute(self, fill: Fill, into: np.ndarray) -> None:
        """The first device computes a Fill's elements, if they are worth it and it has room."""
        if fill.is_portable and fill.flops >= WORTH_A_KERNEL and into.flags.c_contiguous:
            self._connect()
            # Should it be left there, it is discarded as stale.
            self._held[0].add(transfers.SCRATCH)
            with suppress(ResourceExhaustedError):
                transfers.compute(self._worker_group, fill, into)
                self._held[0].remove(transfers.SCRATCH)
                return
        into[...] = fill

    def _discard_stale(self) -> None:
        current: list[set[Key]] = [set() for _ in self._held]
        for name, home in self.homes().items():
            for device, region in home.copies:
                current[device].add(key_of(name, region))
        stale = {x: keys for x, held in enumerate(self._held) if (keys := held - current[x])}
        if not stale:
            return
        self.version += 1
        self._worker_group.call("discard_variables", {device: (x,) for device, x in stale.items()})
        for device, keys in stale.items():
            self._held[device] -= keys


def is_hidden(name: str) -> bool:
    """A name with a colon is no user's: it carries a value between the segments of one run."""
    return ":" in name


def _empty(like: Home | Value) -> np.ndarray:
    if isinstance(like, np.ndarray):
        return np.empty_like(like, order="C")
    return np.empty(like.type.shape, like.type.dtype.dtype)


def _has_one_copy(home: Home) -> bool:
    """Whether the loss of some one device would take a part of it."""
    devices = set(home.devices)
    return not all(home.cover(devices - {device}) for device in devices)
