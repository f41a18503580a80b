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
class Holding:
    node: str
    host_daemon: remote.Remote
    units: frozenset[str]
    group: Any = None
    users: int = 1


class Contested(UnavailableError):
    """Another job took a device between our looking and our claiming."""


_lock = threading.RLock()
_holdings: list[Holding] = []


def reserve(bindings: Sequence[DeviceBinding]) -> list[Holding]:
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
            shared = [x for x in _holdings if x.host_daemon is host_daemon and x.units & needed]
            held += shared
            if rest := needed.difference(*(holding.units for holding in shared)):
                new.append(Holding(node, host_daemon, frozenset(rest)))
        for holding in held:
            holding.users += 1
        _holdings.extend(new)
        try:
            _acquire(new, names)
        except BaseException:
            release(held + new)
            raise
    return held + new


def release(holdings: Sequence[Holding]) -> None:
    with _lock:
        for holding in holdings:
            holding.users -= 1
        ended = [holding for holding in holdings if not holding.users]
        calls = []
        for holding in ended:
            _holdings.remove(holding)
            calls.append(holding.host_daemon.call("release", holding.units))
            if holding.group is not None and holding.host_daemon.reachable():
                with suppress(ray.exceptions.RayError):
                    remove_placement_group(holding.group)
        futures.wait(calls, _RELEASE_SECONDS)


def holds_every_core() -> bool:
    """Whether this process's Sessions leave Ray no CPU for anything else."""
    with _lock:
        held = sum(_bundle(x, {}).get("CPU", 0) for x in _holdings if x.group is not None)
    return held > 0 and held >= ray.cluster_resources().get("CPU", 0)


def _acquire(holdings: Sequence[Holding], names: dict[str, str]) -> None:
    granted = fleet.ask({x.node: ("claim", sorted(x.units)) for x in holdings}, patience())
    if refused := [names[x.node] for x in holdings if not granted.get(x.node)]:
        raise Contested(f"Another job has just reserved devices on {', '.join(refused)}.")
    if ray_internals.started_here():
        return
    records = fleet.nodes()
    bundles = {x: _bundle(x, records.get(x.node, {}).get("Resources", {})) for x in holdings}
    for holding, bundle in bundles.items():
        if bundle:
            where = [{"ray.io/node-id": holding.node}]
            holding.group = placement_group([bundle], bundle_label_selector=where)
    deadline = monotonic() + _GRANT_SECONDS
    for holding, bundle in bundles.items():
        if bundle and not _is_granted(holding.group, deadline):
            asked = " and ".join(f"{count:g} {kind}" for kind, count in bundle.items())
            raise UnavailableError(
                f"Ray cannot reserve {asked} on {names[holding.node]}, since other work holds "
                "them. `ray status` shows it, and LogicalDevice('CPU', cores=...) asks for fewer."
            )


def _is_granted(group: Any, deadline: float) -> bool:
    """Ray never refuses a group. It says that it has no room for now, or else is only slow."""
    if group.wait(max(deadline - monotonic(), 1)):
        return True
    state = placement_group_table(group)["stats"]["scheduling_state"]
    return state not in ("NO_RESOURCES", "INFEASIBLE") and bool(group.wait(patience()))


def _bundle(holding: Holding, resources: dict[str, float]) -> dict[str, float]:
    """Ray does not know every vendor's GPUs. Those that it does not count are only claimed."""
    cores = sum(unit.startswith("core:") for unit in holding.units)
    counts = {"CPU": cores, "GPU": min(len(holding.units) - cores, resources.get("GPU", 0))}
    return {kind: count for kind, count in counts.items() if count}
