"""Starting one of our classes as a Ray actor on a chosen host, and calling it.

On a cluster the calls are Ray's. In a private Ray they are `direct`, and outlive it.

Import this only after `connection.join`.
"""

from __future__ import annotations

import os
import re
import sys
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from importlib import metadata
from typing import Any, TypeVar

import cloudpickle
import psutil
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from dataflow.errors import ResourceExhaustedError, UnavailableError
from workers.cluster import direct, masks, private_ray, ray_internals, supervisor
from workers.cluster.actor import Raised
from workers.support.liveness import WorkerDied
from workers.support.threads import in_thread

T = TypeVar("T")

# The object-store transport keeps one call open for each Session that is in a run.
_CALLS_AT_ONCE = 32

# The processes whose deaths a Session reports itself.
known_pids: deque[int] = deque(maxlen=4096)


def require_ray() -> None:
    """A call after the user's own ray.shutdown() would start Ray again, with its defaults."""
    if not ray.is_initialized():
        raise UnavailableError("Ray has been shut down, and this Session's workers with it.")
    if why := private_ray.failure():
        raise supervisor.failed(why)


def here() -> str:
    require_ray()
    return str(ray.get_runtime_context().get_node_id())


def job() -> str | None:
    """Tells one connection to Ray from the next. None when there is none."""
    if not ray.is_initialized():
        return None
    context = ray.get_runtime_context()
    return f"{context.get_node_id()}/{context.get_job_id()}"


def origin() -> tuple[str | None, masks.Masks | None]:
    """What a new actor would start from: the job, and the script's GPU masks if it gets those."""
    return job(), masks.of(os.environ) if private_ray.joined() else None


def unless_ray_fails(function: Callable[[], T]) -> T:
    """Make a call that waits for Ray, in the script or in an actor."""
    private = private_ray.joined()
    failure = private.supervisor.failure if private else _raylet_failure
    if why := failure():
        raise supervisor.failed(why)
    return supervisor.result(in_thread(function), failure)


def _raylet_failure() -> str:
    pid = os.environ.get("DF_RAYLET_PID")
    return "its raylet has ended" if pid and not psutil.pid_exists(int(pid)) else ""


def version() -> str:
    return metadata.version("dataflow-cl")


@dataclass(frozen=True)
class Remote:
    actor: Any
    job: str | None
    caller: direct.Caller | None = None

    @classmethod
    def start(cls, node: str, kind: type, *arguments: Any) -> Remote:
        options = _actor_class().options(
            scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False),
            max_concurrency=_CALLS_AT_ONCE,
            # Ray would keep a record of each call, here and in its head, for its own dashboard.
            enable_task_events=False,
        )
        path, (in_job, gpus) = list(sys.path) if node == here() else None, origin()
        create = partial(
            options.remote, path, version(), gpus, cloudpickle.dumps((kind, arguments))
        )
        if not (private := private_ray.joined()):
            return cls(create(), in_job)
        by_ray = cls(unless_ray_fails(create), in_job)
        serving = by_ray.call("serve")

        def locate() -> direct.Endpoint:
            endpoint: direct.Endpoint = supervisor.result(serving, private.supervisor.failure)
            known_pids.append(endpoint.pid)
            private.end_with_script(endpoint.pid)
            return endpoint

        return cls(by_ray.actor, in_job, direct.Caller(in_thread(locate)))

    def call(self, method: str, *arguments: Any) -> Future[Any]:
        answer: Future[Any] = Future()

        def pass_on(call: Future[Any]) -> None:
            if (error := call.exception()) is not None:
                answer.set_exception(translated(error))
            elif isinstance(result := call.result(), Raised):
                answer.set_exception(result.error)
            else:
                answer.set_result(result)

        if self.caller:
            self.caller.call(method, *arguments).add_done_callback(pass_on)
        elif not self.reachable():
            answer.set_exception(WorkerDied("Ray has been shut down."))
        else:
            try:
                self.actor.call.remote(method, *arguments).future().add_done_callback(pass_on)
            except ray.exceptions.RayError as error:
                # Large arguments go into the object store at once.
                answer.set_exception(translated(error))
        return answer

    def kill(self) -> None:
        if self.caller:
            self.caller.kill()
        elif self.reachable():
            with suppress(ray.exceptions.RayError):
                ray.kill(self.actor)

    def reachable(self) -> bool:
        return self.job == job()


_DEATHS = (
    ray.exceptions.RayActorError,
    ray.exceptions.ActorUnschedulableError,
    # Ray kills workers when their host is nearly out of memory.
    ray.exceptions.OutOfMemoryError,
    ray.exceptions.NodeDiedError,
    ray.exceptions.LocalRayletDiedError,
    ray.exceptions.WorkerCrashedError,
    # A large result stays on the host that made it.
    ray.exceptions.ObjectLostError,
)


def translated(error: BaseException) -> BaseException:
    """What one of Ray's errors means to a Session."""
    if isinstance(error, ray.exceptions.RayTaskError):
        error = error.cause
    if isinstance(error, _DEATHS):
        return WorkerDied(str(error))
    if isinstance(error, ray.exceptions.ObjectStoreFullError | ray.exceptions.OutOfDiskError):
        return ResourceExhaustedError(f"Ray's object store has no room. {error}")
    return error


@cache
def _actor_class() -> Any:
    ray_internals.filter_raylet_messages(_is_reported_by_us)

    # Being local, the class travels by value, and imports nothing until its path is in order.
    # A `workers.py` of the user's may come first on that path.
    class Dataflow:
        def __init__(self, path: list[str] | None, wanted: str, gpus: Any, recipe: bytes) -> None:
            import pickle
            from importlib import metadata

            if path:
                sys.path[:] = path
            self._fault = ""
            try:
                if (found := metadata.version("dataflow-cl")) != wanted:
                    self._fault = f"it has dataflow-cl {found}, and the driver has {wanted}"
                else:
                    from dataflow.api.upper_layers import claim_names

                    claim_names()
                    from workers.cluster import masks

                    masks.adopt(gpus)
                    kind, arguments = pickle.loads(recipe)
                    self._inner = kind(*arguments)
            except ImportError as error:
                self._fault = f"dataflow-cl {wanted} cannot be imported there ({error})"

        def call(self, method: str, *arguments: Any) -> Any:
            if method == "fault":
                return self._fault
            if self._fault:
                raise ImportError(f"A worker cannot start on its host, since {self._fault}.")
            if method == "serve":
                from workers.cluster import direct

                return direct.serve(self.call)
            return getattr(self._inner, method)(*arguments)

        def relay(self, *arguments: Any) -> Any:
            return self._inner.relay(*arguments)

    return ray.remote(num_cpus=0)(Dataflow)


def _is_reported_by_us(message: str) -> bool:
    """Ray prints paragraphs of guesses when a process dies, and has no switch for just that."""
    match = re.match(r"A worker died .*?Worker PID: (\d+)", message, re.DOTALL)
    return bool((match and int(match[1]) in known_pids) or private_ray.failure())
