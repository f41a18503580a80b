"""The process's Ray actors, one for each device, which its Sessions share and reuse.

Import this only after `connection.join`.
"""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Hashable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import Any, TypeAlias

from workers.cluster import fleet, remote
from workers.cluster.actor import ActorWorker
from workers.devices.selection import DeviceBinding
from workers.devices.survey import Hardware
from workers.support.liveness import is_stopped

# For each host. Each is a process of some 150 MB, and takes a second or two to start again.
_IDLE_ACTORS = 8

# `remote.origin`, the host, what the actor drives, its cores, and which of several alike.
_Key: TypeAlias = tuple[tuple[Hashable, ...], str, Hardware, tuple[int, ...], int]

_lock = threading.Lock()
_handles: dict[_Key, ActorHandle] = {}


def acquire(bindings: Sequence[DeviceBinding]) -> list[ActorHandle]:
    alike: Counter[tuple[str, Hardware, tuple[int, ...]]] = Counter()
    acquired, origin = [], remote.origin()
    with _lock:
        for binding in bindings:
            hardware = binding.hardware
            if hardware.identity == "cpu":
                hardware = replace(hardware, kind="CPU", simulated=None)
            sort = binding.node or remote.here(), hardware, binding.cores
            key = origin, *sort, alike[sort]
            alike[sort] += 1
            handle = _handles.pop(key) if key in _handles else ActorHandle(key)
            _handles[key] = handle
            handle.users += 1
            acquired.append(handle)
        idle: Counter[str] = Counter()
        for handle in reversed(list(_handles.values())):
            if not handle.users:
                idle[handle.node] += 1
                if idle[handle.node] > _IDLE_ACTORS or handle.origin != origin:
                    handle.retire()
    return acquired


class ActorHandle:
    def __init__(self, key: _Key) -> None:
        self._key = key
        self.users = 0
        self._first_call: Future[Any] | None = None
        self.origin, self.node, hardware, cores, _ = key
        self._host_daemon = None if self.node == remote.here() else fleet.host_daemon(self.node)
        self._remote = remote.Remote.start(self.node, ActorWorker, hardware, cores)
        self.actor = self._remote.actor

    @property
    def has_answered(self) -> bool:
        """Whether its start is over, for better or worse."""
        return self._first_call is not None and self._first_call.done()

    def call(self, session: int, method: str, *arguments: Any) -> Future[Any]:
        call = self._remote.call("call", session, method, *arguments)
        self._first_call = self._first_call or call
        return call

    def is_stopped(self, pid: int | None) -> Future[bool]:
        if self._host_daemon is not None:
            return self._host_daemon.call("is_stopped", pid)
        answer: Future[bool] = Future()
        answer.set_result(pid is not None and is_stopped(pid))
        return answer

    def release(self, *, healthy: bool) -> None:
        with _lock:
            self.users -= 1
            if not healthy or _handles.get(self._key) is not self:
                self.retire()

    def retire(self) -> None:
        if _handles.get(self._key) is self:
            del _handles[self._key]
        if not self.users:
            self._remote.kill()
