"""Starting one of our classes as a Ray actor on a chosen host, and calling it.

Import this only after `cluster.join`.
"""

from __future__ import annotations

import re
import sys
from collections import deque
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from typing import Any

import cloudpickle
import ray
from ray._private import worker as ray_worker
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from dataflow.errors import ResourceExhaustedError, UnavailableError
from workers.actors.actor import Raised
from workers.driver.watch import WorkerDied

# The object-store transport keeps one call open for each Session that is in a run.
_CALLS_AT_ONCE = 32

# The processes whose deaths a Session reports itself.
known_pids: deque[int] = deque(maxlen=4096)


def require_ray() -> None:
    """A call after the user's own ray.shutdown() would start Ray again, with its defaults."""
    if not ray.is_initialized():
        raise UnavailableError("Ray has been shut down, and this Session's workers with it.")


def here() -> str:
    require_ray()
    return str(ray.get_runtime_context().get_node_id())


def job() -> str | None:
    """Tells one connection to Ray from the next. None when there is none."""
    return f"{here()}/{ray.get_runtime_context().get_job_id()}" if ray.is_initialized() else None


def version() -> str:
    return metadata.version("dataflow-cl")


@dataclass(frozen=True)
class Remote:
    actor: Any
    job: str | None

    @classmethod
    def start(cls, node: str, kind: type, *arguments: Any) -> Remote:
        options = _actor_class().options(
            scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False),
            max_concurrency=_CALLS_AT_ONCE,
            # Ray would keep a record of each call, here and in its head, for its own dashboard.
            enable_task_events=False,
        )
        path = list(sys.path) if node == here() else None
        return cls(options.remote(path, version(), cloudpickle.dumps((kind, arguments))), job())

    def call(self, method: str, *arguments: Any) -> Future[Any]:
        answer: Future[Any] = Future()

        def pass_on(call: Future[Any]) -> None:
            if (error := call.exception()) is not None:
                answer.set_exception(translated(error))
            elif isinstance(result := call.result(), Raised):
                answer.set_exception(result.error)
            else:
                answer.set_result(result)

        if not self.reachable():
            answer.set_exception(WorkerDied("Ray has been shut down."))
            return answer
        try:
            self.actor.call.remote(method, *arguments).future().add_done_callback(pass_on)
        except ray.exceptions.RayError as error:
            # Large arguments go into the object store at once.
            answer.set_exception(translated(error))
        return answer

    def kill(self) -> None:
        if self.reachable():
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
    _hush_deaths()

    # Being local, the class travels by value, and imports nothing until its path is in order.
    # A `workers.py` of the user's may come first on that path.
    class Dataflow:
        def __init__(self, path: list[str] | None, wanted: str, recipe: bytes) -> None:
            import pickle
            from importlib import metadata

            if path:
                sys.path[:] = path
            self._fault = ""
            try:
                if (found := metadata.version("dataflow-cl")) != wanted:
                    self._fault = f"it has dataflow-cl {found}, and the driver has {wanted}"
                else:
                    from dataflow.upper_layers import claim_names

                    claim_names()
                    kind, arguments = pickle.loads(recipe)
                    self._inner = kind(*arguments)
            except ImportError as error:
                self._fault = f"dataflow-cl {wanted} cannot be imported there ({error})"

        def call(self, method: str, *arguments: Any) -> Any:
            if method == "fault":
                return self._fault
            if self._fault:
                raise ImportError(f"A worker cannot start on its host, since {self._fault}.")
            return getattr(self._inner, method)(*arguments)

        def relay(self, *arguments: Any) -> Any:
            return self._inner.relay(*arguments)

    return ray.remote(num_cpus=0)(Dataflow)


def _hush_deaths() -> None:
    """Ray prints a paragraph of guesses when a worker dies, and has no switch for just that."""
    show = ray_worker.print_to_stdstream

    def show_unless_ours(data: dict[str, Any], ignore_prefix: bool) -> None:
        said = data.get("pid") == "raylet" and " ".join(data["lines"])
        match = said and re.match(r"A worker died .*?Worker PID: (\d+)", said, re.DOTALL)
        if not (match and int(match[1]) in known_pids):
            show(data, ignore_prefix)

    ray_worker.print_to_stdstream = show_unless_ours
