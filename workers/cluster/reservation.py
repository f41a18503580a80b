"""Keeps other jobs off the cores and GPUs that this process's Sessions use on a cluster.

A placement group tells Ray how many are taken, so that it schedules no other work on them, and
the host daemon claims them by name. Ray ends both when the driver dies. The Sessions of one
process share their workers, and so their reservations.

A Ray that the program started itself gets no placement group. The only other work there is the
program's own, which would wait for ever.

Import this only after `connection.join`.
"""

from __future__ import annotations

import threading
from collections.abc import Sequence
from concurrent import futures
from contextlib import suppress
from dataclasses import dataclass
from time import monotonic
from typing import Any

import ray
from ray.util.placement_group import placement_group, placement_group_table, remove_placement_group

from dataflow.errors import UnavailableError
from workers.cluster import fleet, ray_internals, remote
from workers.devices.hosts import core_unit, gpu_unit
from workers.devices.selection import DeviceBinding
from workers.support.liveness import patience

_GRANT_SECONDS = 4.0
_RELEASE_SECONDS = 2.0


@dataclass(eq=False)
class Reservation:
    node: str
    host_daemon: remote.Remote
    units: frozenset[str]
    group: Any = None
    users: int = 1


class Contested(UnavailableError):
    """Another job took a device between our looking and our claiming."""


_lock = threading.RLock()
_reservations: list[Reservation] = []


def reserve(bindings: Sequence[DeviceBinding]) -> list[Reservation]:
    wanted: dict[str, set[str]] = {}
    for binding in bindings:
        is_gpu = binding.hardware.kind == "GPU"
        units = [gpu_unit(binding.hardware)] if is_gpu else map(core_unit, binding.cores)
        wanted.setdefault(binding.node, set()).update(units)
    names = {binding.node: binding.device.host for binding in bindings}
    with _lock:
        held, new = [], []
        for node, needed in wanted.items():
            host_daemon = fleet.host_daemon(node)
            shared = [x for x in _reservations if x.host_daemon is host_daemon and x.units & needed]
            held += shared
            if rest := needed.difference(*(reservation.units for reservation in shared)):
                new.append(Reservation(node, host_daemon, frozenset(rest)))
        for reservation in held:
            reservation.users += 1
        _reservations.extend(new)
        try:
            _acquire(new, names)
        except BaseException:
            release(held + new)
            raise
    return held + new


def release(reservations: Sequence[Reservation]) -> None:
    with _lock:
        for reservation in reservations:
            reservation.users -= 1
        ended = [reservation for reservation in reservations if not reservation.users]
        calls = []
        for reservation in ended:
            _reservations.remove(reservation)
            calls.append(reservation.host_daemon.call("release", reservation.units))
            if reservation.group is not None and reservation.host_daemon.reachable():
                with suppress(ray.exceptions.RayError):
                    remove_placement_group(reservation.group)
        futures.wait(calls, _RELEASE_SECONDS)


def holds_every_core() -> bool:
    """Whether this process's Sessions leave Ray no CPU for anything else."""
    with _lock:
        held = sum(_bundle(x, {}).get("CPU", 0) for x in _reservations if x.group is not None)
    return held > 0 and held >= ray.cluster_resources().get("CPU", 0)


def _acquire(reservations: Sequence[Reservation], names: dict[str, str]) -> None:
    granted = fleet.ask({x.node: ("claim", sorted(x.units)) for x in reservations}, patience())
    if refused := [names[x.node] for x in reservations if not granted.get(x.node)]:
        raise Contested(f"Another job has just reserved devices on {', '.join(refused)}.")
    if ray_internals.started_here():
        return
    records = fleet.nodes()
    bundles = {x: _bundle(x, records.get(x.node, {}).get("Resources", {})) for x in reservations}
    for reservation, bundle in bundles.items():
        if bundle:
            where = [{"ray.io/node-id": reservation.node}]
            reservation.group = placement_group([bundle], bundle_label_selector=where)
    deadline = monotonic() + _GRANT_SECONDS
    for reservation, bundle in bundles.items():
        if bundle and not _is_granted(reservation.group, deadline):
            asked = " and ".join(f"{count:g} {kind}" for kind, count in bundle.items())
            raise UnavailableError(
                f"Ray cannot reserve {asked} on {names[reservation.node]}, since other work holds "
                "them. `ray status` shows it, and LogicalDevice('CPU', cores=...) asks for fewer."
            )


def _is_granted(group: Any, deadline: float) -> bool:
    """Ray never refuses a group. It says that it has no room for now, or else is only slow."""
    if group.wait(max(deadline - monotonic(), 1)):
        return True
    state = placement_group_table(group)["stats"]["scheduling_state"]
    return state not in ("NO_RESOURCES", "INFEASIBLE") and bool(group.wait(patience()))


def _bundle(reservation: Reservation, resources: dict[str, float]) -> dict[str, float]:
    """Ray does not know every vendor's GPUs. Those that it does not count are only claimed."""
    cores = sum(unit.startswith("core:") for unit in reservation.units)
    counts = {"CPU": cores, "GPU": min(len(reservation.units) - cores, resources.get("GPU", 0))}
    return {kind: count for kind, count in counts.items() if count}
