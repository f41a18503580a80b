"""The hosts of the cluster that this process has joined, and its host daemon on each.

Import this only after `connection.join`.
"""

from __future__ import annotations

import threading
import time
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from concurrent import futures
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

import ray

from workers.cluster import ray_internals, remote
from workers.cluster.host_daemon import HostDaemon
from workers.devices import isolation
from workers.devices.hosts import Host, core_unit
from workers.devices.survey import Survey
from workers.support.liveness import patience

# Starting a process on a busy host, and then listing and testing its devices.
_START_SECONDS = 30.0
_SURVEY_SECONDS = 2 * isolation.ITEM_SECONDS + isolation.TOTAL_SECONDS
# Ray counts a core as free only a moment after it has been given back.
_LAG_SECONDS = 1.5
_SILENT = "it does not answer"

_lock = threading.Lock()
_host_daemons: dict[str, remote.Remote] = {}
# The hosts that have been given up, and a call to each that ends if it is heard from again.
_silent: dict[str, Future[Any]] = {}


def host_daemon(node: str) -> remote.Remote:
    with _lock:
        if node not in _host_daemons or not _host_daemons[node].reachable():
            _host_daemons[node] = remote.Remote.start(node, HostDaemon, node)
        return _host_daemons[node]


def nodes() -> dict[str, dict[str, Any]]:
    """Ray's record of each living host: the driver's first, then by address."""
    remote.require_ray()
    living = [node for node in ray.nodes() if node["Alive"]]
    living.sort(key=lambda x: (x["NodeID"] != remote.here(), _by_parts(x["NodeManagerAddress"])))
    return {node["NodeID"]: node for node in living}


def discover(tasks: dict[str, int], **how: bool) -> list[Host]:
    """Every host, surveyed as `how` says. `tasks` numbers the hosts, and gains any new ones."""
    records = nodes()
    for node in records:
        tasks.setdefault(node, len(tasks))
    faults = dict.fromkeys(records, _SILENT) | _faults(records)
    sound = [node for node in records if not faults[node]]
    inventories = ask(dict.fromkeys(sound, ("inventory", how)), _SURVEY_SECONDS)
    hosts = []
    for node, record in records.items():
        name, found, cores = inventories.get(node, (record["NodeManagerHostname"], None, ()))
        offered = tuple(cores[: int(record["Resources"].get("CPU", 0))])
        fault = "" if found else faults[node] or _SILENT
        address = record["NodeManagerAddress"]
        found = found or Survey((), ())
        hosts.append(Host(name, found, offered, tasks[node], node, address, fault=fault))
    taken = _taken([host for host in hosts if not host.fault])
    names = Counter(host.name for host in hosts)
    return [
        replace(
            host,
            name=host.name if names[host.name] == 1 else f"{host.name} ({host.address})",
            taken=taken.get(host.node, frozenset()),
        )
        for host in sorted(hosts, key=lambda host: host.task)
    ]


def answering(wanted: Collection[str], silent: Collection[str]) -> set[str]:
    """Which of these hosts are there. Those known to be `silent` are not waited for again."""
    for node in silent:
        _silent[node] = host_daemon(node).call("fault")
    living = nodes()
    asked = [node for node in wanted if node in living and node not in silent]
    return set(ask(dict.fromkeys(asked, ("fault",)), patience()))


def ask(questions: Mapping[str, tuple[Any, ...]], seconds: float) -> dict[str, Any]:
    """Call a HostDaemon's method on several hosts. One that gives no answer in time is left out."""
    calls = {node: host_daemon(node).call(*question) for node, question in questions.items()}
    futures.wait(calls.values(), seconds)
    answers = {}
    for node, call in calls.items():
        if not call.done():
            _silent[node] = call
        elif call.exception():
            with _lock:
                if node in _host_daemons:
                    _host_daemons.pop(node).kill()
        else:
            answers[node] = call.result()
    return answers


def _taken(hosts: Sequence[Host]) -> dict[str, frozenset[str]]:
    """What other Sessions have claimed, and as many more cores as other Ray programs hold."""
    questions = {x.node: ("claimed", x.cores, x.survey.of_kind("GPU")) for x in hosts}
    deadline = time.monotonic() + _LAG_SECONDS
    while True:
        claims, free = ask(questions, patience()), ray_internals.free_cpus()
        busy = {}
        for host in hosts:
            claimed = frozenset().union(*claims.get(host.node, ()))
            unclaimed = [unit for unit in map(core_unit, host.cores) if unit not in claimed]
            busy[host.node] = unclaimed[free.get(host.node, 0) :]
        if not any(busy.values()) or time.monotonic() > deadline:
            return {node: theirs.union(busy[node]) for node, (theirs, _) in claims.items()}
        time.sleep(0.05)


def _faults(wanted: Collection[str]) -> dict[str, str]:
    """Why each host that answers cannot be used, or an empty text."""
    for node in [node for node, call in _silent.items() if call.done()]:
        del _silent[node]
    known = [node for node in wanted if node in _host_daemons and node not in _silent]
    faults = ask(dict.fromkeys(known, ("fault",)), patience())
    # A host daemon that has died gets one successor.
    rest = [node for node in wanted if node not in faults and node not in _silent]
    return faults | ask(dict.fromkeys(rest, ("fault",)), max(_START_SECONDS, patience()))


def _by_parts(address: str) -> list[str]:
    return [part.zfill(4) for part in address.replace(":", ".").split(".")]
