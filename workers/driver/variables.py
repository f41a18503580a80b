"""Where each variable's value is: on some devices, on the host, or not yet computed.

A value waits on the host, as an array, a Fill or a range of a temporary file, until a plan wants
it, so initialising decides no placement. Values that leave the devices go to a Spool, and so never
gather in this process. Every change here leaves the value somewhere, however it is interrupted.

Devices may hold regions of a variable, and plans may cut it differently. Callers see it whole.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import nullcontext, suppress
from typing import NamedTuple, TypeAlias

import numpy as np

from dataflow.errors import BadValueError, ResourceExhaustedError, UnavailableError
from dataflow.lowering.fills.fill import Fill, HostValue, Value, copy_value
from dataflow.lowering.fills.terms import part_of
from dataflow.primitives.boundary import Piece
from dataflow.support.file_arrays import Array, FileArray
from dataflow.support.progress import stage
from dataflow.support.spool import Spool
from placement.schedule.schedule import Copy, Home, Schedule
from workers.driver import transfers
from workers.driver.shared_variables import SharedVariables
from workers.driver.transfers import Download, Upload
from workers.driver.worker_group import WorkerGroup, listed
from workers.runtime.filling import WORTH_A_KERNEL
from workers.runtime.memory import Key, key_of
from workers.support.interrupts import uninterrupted

# Gives a variable's first value, from its name and a way to read the other variables.
Initial: TypeAlias = Callable[[str, Callable[[str], Value]], HostValue]


def unwritten(name: str, _: object) -> np.ndarray:
    """The `Initial` of a Client whose variables have no first values of their own."""
    raise BadValueError(f"The variable {name!r} has no value. Write one first.")


class _Aside(NamedTuple):
    """How things stood before a replay, which sets and changes the variables in `names`."""

    names: frozenset[str]
    values: dict[str, HostValue]
    lost: dict[str, str]
    logged: set[str]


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
        self._places: dict[str, Home | HostValue] = {}
        # The bytes that the host and all the devices have between them.
        self.capacity = math.inf
        # The variables that went with a worker, and how. A replay or `assign` brings one back.
        self.lost: dict[str, str] = {}
        # Those whose values the journal's replay would end with.
        self.logged: set[str] = set()
        self._aside: _Aside | None = None
        # The hidden variables that went with a worker for good.
        self.lapsed: set[str] = set()
        # The sets of devices whose loss the variables should outlive.
        self.failure_domains: Sequence[frozenset[int]] = ()
        # What the host gave such a set alone to read, and every Fill that no plan has written
        # over, since it takes no room.
        self._spares: dict[str, HostValue] = {}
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

        Gives those of which they lack a part, and that no replay brings back. If a replay is
        needed it makes all that it can, so that they agree. If reading fails, nothing has changed.
        """
        self.rewind()
        homes = {name: x for name, x in self.homes().items() if name not in self._spares}
        covers = {name: x.cover(trusted(name, x.devices)) for name, x in homes.items()}
        if any(not covers[name] for name in self.logged & covers.keys()):
            covers |= {name: [] for name in self.logged & covers.keys()}
        values = self._assemble({name: cover for name, cover in covers.items() if cover}, Spool())
        gone = {name for name, cover in covers.items() if not cover}
        lapsed = set(filter(is_hidden, gone - self.logged))
        with uninterrupted():
            self.lost.update(dict.fromkeys(gone - lapsed, self._worker_group.fault or ""))
            self.lapsed |= lapsed
            self.logged &= self.lost.keys()
            self.version += 1
            self._places.update({**values, **self._spares})
            self._spares = {}
            for name in gone:
                del self._places[name]
        return sorted(gone - lapsed - self.logged)

    @property
    def awaits_replay(self) -> bool:
        return self._aside is not None or not self.logged.isdisjoint(self.lost)

    def begin_replay(self, names: frozenset[str]) -> None:
        """Set aside the values of these variables. `end_replay` or `rewind` puts them back."""
        self.rewind()
        values = self.host_values(names & self._places.keys())
        self._aside = _Aside(names, values, dict(self.lost), set(self.logged))

    def end_replay(self) -> None:
        """Those that were lost keep what the replay has made of them."""
        assert self._aside
        self._put_back(self._aside, self._aside.logged & self._aside.lost.keys())

    def rewind(self) -> None:
        """Undo any replay that was cut short."""
        if self._aside:
            self._put_back(self._aside, set())

    def give_up_hidden(self) -> None:
        """The run that wrote them has failed, so no replay need bring them back."""
        for name in list(filter(is_hidden, self.lost)):
            self.logged.discard(name)
            del self.lost[name]

    def is_exposed(self, home: Home) -> bool:
        """Whether some one failure would take a part of it."""
        devices = frozenset(home.devices)
        return any(devices & x and not home.cover(devices - x) for x in self.failure_domains)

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
        self.logged, self._aside = set(), None

    def read(self, name: str) -> np.ndarray:
        return self.read_all([name])[name]

    def read_all(self, names: Collection[str]) -> dict[str, np.ndarray]:
        self.define(names)
        held = {x: value for x in names if isinstance(value := self._on_host(x), np.ndarray)}
        arrays = {x: np.empty(*_layout(self._places[x])) for x in names if x not in held}
        self.read_into(arrays)
        return arrays | {name: np.require(x, requirements="C") for name, x in held.items()}

    def read_into(self, arrays: Mapping[str, Array]) -> None:
        """Each has its variable's type and shape, and any strides."""
        self.define(arrays)
        covers = {}
        for name, array in arrays.items():
            if isinstance(value := self._on_host(name), np.ndarray | FileArray):
                copy_value(value, array)
            elif isinstance(place := self._places[name], Home):
                covers[name] = place.cover()
            elif isinstance(place, Fill):
                self._compute(place, array)
        self._download(covers, arrays)

    def value(self, name: str) -> Value:
        """Like `read`, but it leaves a Fill as it is."""
        self.define([name])
        return value if isinstance(value := self._on_host(name), Fill) else self.read(name)

    def host_values(
        self, names: Collection[str], spool: Spool | None = None
    ) -> dict[str, HostValue]:
        """What the host has of each, or else a copy from the devices."""
        self.define(names)
        held = {x: value for x in names if (value := self._on_host(x)) is not None}
        homes = self.homes() if len(held) < len(names) else {}
        covers = {name: homes[name].cover() for name in names if name not in held}
        return {**held, **self._assemble(covers, spool or Spool())}

    def define(self, names: Collection[str]) -> None:
        """Give their initial values to those that have none."""
        self._drain()
        if lost := [name for name in names if name in self.lost]:
            raise UnavailableError(self.loss(lost))
        spool = Spool()
        for name in names:
            if name not in self._places:
                self._places[name] = spooled(self._initial(name, self.value), spool)

    def assign(self, values: Mapping[str, HostValue]) -> None:
        for name, value in values.items():
            if value.nbytes > self.capacity:
                raise ResourceExhaustedError(
                    f"The variable {name!r} takes {value.nbytes:,} bytes, and the host and the "
                    f"devices have {self.capacity:,} between them."
                )
        self._replace(values)
        self._discard_stale()

    def overwrite(self, values: Mapping[str, HostValue]) -> None:
        """Like `assign`, but a variable that is on the devices stays there, and is written now."""
        homes = {x: place for x in values if isinstance(place := self._places.get(x), Home)}
        spares = {x: values[x] for x, home in homes.items() if self._is_spared(values[x], home)}
        # A plan that writes a variable drops its spare, but only when it is next arranged.
        is_settled = len(homes) == len(values) and spares.keys() <= self._spares.keys()
        version = self.version
        # Until every copy is whole again, these are the values.
        self._replace(values)
        self._upload(values, {name: home.copies for name, home in homes.items()})
        with uninterrupted():
            self._places.update(homes)
            self._spares |= spares
            if is_settled:
                self.version = version

    def _replace(self, values: Mapping[str, HostValue]) -> None:
        self._drain()
        with uninterrupted():
            self._record(values)
            self.logged.difference_update(values)
            for name in values:
                self.lost.pop(name, None)
                self._spares.pop(name, None)

    def drop(self, names: Collection[str]) -> None:
        """Forget these variables, and free their memory once no loaded program uses it."""
        self._drain()
        with uninterrupted():
            self.version += 1
            self.logged.difference_update(names)
            for name in names:
                self._places.pop(name, None)
                self._spares.pop(name, None)
                self._maintained.pop(name, None)
                self.lost.pop(name, None)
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
            values = self.host_values(missing)
            self._record({**values, **staying})
            self._discard_stale()
            self._upload(values, missing)
        with uninterrupted():
            # Pieces that do not make up the variable are only a cache of the value on the host.
            self._record({name: home for name, home in targets.items() if home.cover()})
            self._keep_spares(values, schedule.written)

    def make_room(self, schedule: Schedule) -> bool:
        """Take off the devices every copy that a schedule does not use. False if there is none."""
        changes: dict[str, Home | HostValue] = {}
        leaving = []
        for name, home in self.homes().items():
            used = set(schedule.homes[name].copies) if name in schedule.homes else set()
            kept = Home.of(home.type, used & set(home.copies))
            # One that only its other copies made safe comes back with a spare.
            if not kept.cover() or (self.is_exposed(kept) and not self.is_exposed(home)):
                leaving.append(name)
            elif kept != home:
                changes[name] = kept
        changes.update(self.host_values(leaving))
        self._record(changes)
        self._discard_stale()
        self.shared.release(leaving)
        return bool(changes)

    def _share_for(self, schedule: Schedule) -> None:
        """A variable that begins or ceases to be shared goes by way of the host."""
        spans = self.shared.wanted_by(schedule, is_hidden)
        if changed := {name for name, _ in spans.items() ^ self.shared.spans.items()}:
            self.version += 1
            self._record(self.host_values(changed & self.homes().keys()))
            self._discard_stale()
        self.shared.adopt(spans if changed else self.shared.spans)

    def _keep_spares(self, moved: Mapping[str, HostValue], written: Collection[str]) -> None:
        self._spares = {
            name: value
            for name, value in {**self._spares, **moved}.items()
            if name not in written
            and not is_hidden(name)
            and isinstance(home := self._places.get(name), Home)
            and self._is_spared(value, home)
        }

    def _is_spared(self, value: HostValue, home: Home) -> bool:
        return isinstance(value, Fill) or self.is_exposed(home)

    def _only_on(self, device: int) -> list[str]:
        living = set(self._worker_group.living)
        safe = {*self._spares, *self.logged, *(self._aside.names if self._aside else ())}
        homes = {x: home for x, home in self.homes().items() if not (is_hidden(x) or x in safe)}
        others = living - {device}
        return [name for name, x in homes.items() if x.cover(living) and not x.cover(others)]

    def _put_back(self, aside: _Aside, rebuilt: set[str]) -> None:
        with uninterrupted():
            self.version += 1
            for name in aside.names - rebuilt:
                self._places.pop(name, None)
                self._spares.pop(name, None)
            self._places.update(aside.values)
            self.lost = {name: how for name, how in aside.lost.items() if name not in rebuilt}
            self.logged, self._aside = aside.logged, None

    def _record(self, places: Mapping[str, Home | HostValue]) -> None:
        if places:
            self.version += 1
            self._places.update(places)

    def _on_host(self, name: str) -> HostValue | None:
        place = self._spares.get(name, self._places[name])
        return None if isinstance(place, Home) else place

    def _assemble(self, covers: Mapping[str, Sequence[Copy]], spool: Spool) -> dict[str, Array]:
        arrays = {name: spool.empty(*_layout(self._places[name])) for name in covers}
        self._download(covers, arrays)
        return arrays

    def _download(self, covers: Mapping[str, Sequence[Copy]], arrays: Mapping[str, Array]) -> None:
        downloads = (
            Download(device, key_of(name, region), arrays[name][region.index if region else ...])
            for name, cover in covers.items()
            for device, region in cover
        )
        transfers.read(self._worker_group, downloads)

    def _upload(
        self, values: Mapping[str, HostValue], copies: Mapping[str, Iterable[Copy]]
    ) -> None:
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

    def _compute(self, fill: Fill, into: Array) -> None:
        """The first device computes a Fill's elements, if they are worth it and it has room."""
        if fill.is_portable and fill.flops >= WORTH_A_KERNEL:
            self._connect()
            # Should it be left there, it is discarded as stale.
            self._held[0].add(transfers.SCRATCH)
            with suppress(ResourceExhaustedError):
                transfers.compute(self._worker_group, fill, into)
                self._held[0].remove(transfers.SCRATCH)
                return
        copy_value(fill, into)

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


def spooled(value: HostValue, spool: Spool) -> HostValue:
    """An initial value. One that cannot be written is the graph's own, which keeps it anyway."""
    return spool.take(value) if isinstance(value, np.ndarray) and value.flags.writeable else value


def _layout(like: Home | HostValue) -> tuple[tuple[int, ...], np.dtype]:
    if isinstance(like, Home):
        return like.type.shape, like.type.dtype.dtype
    return like.shape, like.dtype
