"""The process's Ray actors, one for each device, which its Sessions share and reuse.

Import this only after `cluster.join`.
"""

from __future__ import annotations

import sys
import threading
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import astuple, replace
from functools import cache
from typing import Any, TypeAlias

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from workers.actor import Raised
from workers.crew import WorkerDied
from workers.devices import Seat
from workers.discovery.survey import Hardware

# Each is a process of some 150 MB, and takes a second or two to start again.
_IDLE_ACTORS = 8
# The object-store transport keeps one call open for each Session that is in a run.
_CALLS_AT_ONCE = 32

# The Ray job, what the actor drives, its cores, and which of several that are alike.
_Key: TypeAlias = tuple[str, Hardware, tuple[int, ...], int]

_lock = threading.Lock()
_handles: dict[_Key, ActorHandle] = {}


def hire(seats: Sequence[Seat]) -> list[ActorHandle]:
    context = ray.get_runtime_context()
    job = f"{context.get_node_id()}/{context.get_job_id()}"
    alike: Counter[tuple[Hardware, tuple[int, ...]]] = Counter()
    hired = []
    with _lock:
        for seat in seats:
            hardware = seat.hardware
            if hardware.identity == "cpu":
                hardware = replace(hardware, kind="CPU", simulated=None)
            key = job, hardware, seat.cores, alike[hardware, seat.cores]
            alike[hardware, seat.cores] += 1
            handle = _handles.pop(key) if key in _handles else ActorHandle(key)
            _handles[key] = handle
            handle.users += 1
            hired.append(handle)
        idle = [handle for handle in _handles.values() if not handle.users]
        for handle in idle[:-_IDLE_ACTORS]:
            handle.retire()
    return hired


class ActorHandle:
    def __init__(self, key: _Key) -> None:
        self._key = key
        self.users = 0
        _, hardware, cores, _ = key
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        options = _actor_class().options(scheduling_strategy=here, max_concurrency=_CALLS_AT_ONCE)
        self.actor = options.remote(list(sys.path), astuple(hardware), cores)

    def call(self, session: int, method: str, *arguments: Any) -> Future[Any]:
        answer: Future[Any] = Future()

        def pass_on(call: Future[Any]) -> None:
            error = call.exception()
            if isinstance(error, ray.exceptions.RayActorError):
                answer.set_exception(WorkerDied(str(error)))
            elif error is not None:
                answer.set_exception(error)
            elif isinstance(result := call.result(), Raised):
                answer.set_exception(result.error)
            else:
                answer.set_result(result)

        # A call after the user's own ray.shutdown() would start Ray again, with its defaults.
        if self._reachable():
            self.actor.call.remote(session, method, *arguments).future().add_done_callback(pass_on)
        else:
            answer.set_exception(WorkerDied("Ray has been shut down."))
        return answer

    def release(self, *, healthy: bool) -> None:
        with _lock:
            self.users -= 1
            if not healthy or _handles.get(self._key) is not self:
                self.retire()

    def retire(self) -> None:
        if _handles.get(self._key) is self:
            del _handles[self._key]
        if not self.users and self._reachable():
            with suppress(ray.exceptions.RayError):
                ray.kill(self.actor)

    def _reachable(self) -> bool:
        if not ray.is_initialized():
            return False
        context = ray.get_runtime_context()
        return self._key[0] == f"{context.get_node_id()}/{context.get_job_id()}"


@cache
def _actor_class() -> Any:
    # Being local, the class travels by value, and imports nothing until it has the driver's path.
    # Ray puts the working folder first, where a `workers.py` of the user's would hide ours.
    class Device:
        def __init__(self, path: list[str], hardware: tuple[Any, ...], cores: Any) -> None:
            sys.path[:] = path
            from workers import actor

            self._worker = actor.ActorWorker(actor.Hardware(*hardware), cores)

        def call(self, *arguments: Any) -> Any:
            return self._worker.call(*arguments)

        def relay(self, *arguments: Any) -> Any:
            return self._worker.relay(*arguments)

    return ray.remote(num_cpus=0)(Device)
