"""Getting workers for a Client's devices, and connecting them: Ray actors, or threads here."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cache, lru_cache, partial
from typing import TYPE_CHECKING, Any

from dataflow.errors import UnavailableError
from dataflow.support import switches
from placement.topology import DRIVER
from workers.backends.base import Backend
from workers.cluster import connection
from workers.devices import cores as host_cores
from workers.devices import libraries
from workers.devices.selection import DeviceBinding
from workers.devices.survey import Hardware
from workers.driver import watchdog
from workers.driver.worker_group import WorkerGroup, warn
from workers.runtime.opening import open_backend
from workers.runtime.worker import Settings, Worker
from workers.support.interrupts import uninterrupted
from workers.support.liveness import patience
from workers.transport import one_host
from workers.transport.base import DriverTransport
from workers.transport.shared import Spins

if TYPE_CHECKING:
    from workers.cluster.pool import ActorHandle

# An actor may have died while no Session was using it, or die as it starts.
_LAUNCHES = 3


@dataclass
class Started:
    """Actors that have been asked for, until a WorkerGroup takes them over."""

    bindings: Sequence[DeviceBinding] = ()
    handles: list[ActorHandle] = field(default_factory=list)
    # What the environment said at that time.
    settings: list[Settings] = field(default_factory=list)

    @property
    def is_up(self) -> bool:
        return all(handle.has_answered for handle in self.handles)

    def take(self) -> list[ActorHandle]:
        handles, self.handles = self.handles, []
        return handles

    def release(self) -> None:
        for handle in self.take():
            handle.release(healthy=True)


def start_actors(bindings: Sequence[DeviceBinding], address: str | None, tunes: bool) -> Started:
    # A bad setting is refused before anything starts.
    patience()
    connection.join(address)
    from workers.cluster import pool

    started = Started(bindings, pool.acquire(bindings), _settings(bindings, tunes))
    with uninterrupted():
        for handle, settings in zip(started.handles, started.settings, strict=True):
            # If this fails, so does `open`, whose error is reported.
            if not handle.has_answered:
                handle.call(0, "load_driver", settings)
    return started


def on_ray(
    bindings: Sequence[DeviceBinding],
    address: str | None,
    shared: bool,
    tunes: bool,
    started: Started | None = None,
) -> tuple[WorkerGroup, DriverTransport]:
    if started is None or started.bindings != bindings:
        started = start_actors(bindings, address, tunes)
    connection.join(address)
    from workers.cluster import pool, remote
    from workers.cluster.object_store import StoreDriverEnd

    here, launches = remote.here(), 1
    spread = any(binding.node not in ("", here) for binding in bindings)
    if any(handle.origin[0] != remote.job() for handle in started.handles):
        # They belong to a Ray that has since failed.
        started.release()
    while True:
        handles = started.take() or pool.acquire(bindings)
        worker_group = WorkerGroup(handles, [str(binding.device.name) for binding in bindings])
        connect: Callable[[], DriverTransport]
        if not shared:
            connect = partial(
                StoreDriverEnd, worker_group.session, [handle.actor for handle in handles]
            )
        elif spread:
            connect = partial(_mesh, worker_group, bindings, here)
        else:
            connect = partial(one_host.driver_end, worker_group.call, *_who_spins(bindings))
        try:
            opened = _open(worker_group, connect, _limits(bindings), started.settings)
            remote.known_pids.extend(
                pid for pid in worker_group.pids if pid not in remote.known_pids
            )
            return opened
        except UnavailableError:
            if launches == _LAUNCHES or watchdog.DIED not in worker_group.dead.values():
                raise
            launches += 1
        except OSError as error:
            if not shared:
                raise
            what = "reach each other directly" if spread else "share memory with this process"
            warn(
                f"The workers cannot {what} ({error}), so tensors go through Ray's object store, "
                "which is slower."
            )
            shared = False


def _mesh(
    worker_group: WorkerGroup, bindings: Sequence[DeviceBinding], here: str
) -> DriverTransport:
    from workers.cluster import fleet
    from workers.transport.mesh import MeshDriverEnd

    hosts = {DRIVER: here} | {device: binding.node for device, binding in enumerate(bindings)}
    addresses = {device: binding.address for device, binding in enumerate(bindings)}
    addresses[DRIVER] = fleet.nodes()[here]["NodeManagerAddress"]
    return MeshDriverEnd(hosts, addresses, worker_group.call, worker_group.watchdog.patience)


def on_threads(
    bindings: Sequence[DeviceBinding], tunes: bool = False
) -> tuple[WorkerGroup, DriverTransport]:
    libraries.expose()
    alike: Counter[Hardware] = Counter()
    workers = []
    for binding in bindings:
        workers.append(_local_worker(binding.hardware, alike[binding.hardware]))
        alike[binding.hardware] += 1
    names = [str(binding.device.name) for binding in bindings]
    return _open_locally(workers, names, _limits(bindings), _settings(bindings, tunes))


def on_backends(
    backends: Sequence[Backend], limit: int = 1 << 60
) -> tuple[WorkerGroup, DriverTransport]:
    """Threads again, on backends that the caller has made."""
    workers = [Worker(partial(lambda backend, _: backend, backend)) for backend in backends]
    names = [f"device {number}" for number in range(len(backends))]
    return _open_locally(workers, names, [limit] * len(names), [Settings()] * len(names))


class LocalHandle:
    def __init__(self, worker: Worker) -> None:
        self._call: Callable[..., Any] = worker.call

    def call(self, session: int, method: str, *arguments: Any) -> Future[Any]:
        answer: Future[Any] = Future()
        try:
            answer.set_result(self._call(session, method, *arguments))
        except Exception as error:
            answer.set_exception(error)
        return answer

    def is_stopped(self, pid: int | None) -> Future[bool]:
        answer: Future[bool] = Future()
        answer.set_result(False)
        return answer

    def release(self, *, healthy: bool) -> None:
        """A thread cannot be killed, and ends when its kernel does."""


@cache
def _local_worker(hardware: Hardware, which: int) -> Worker:
    return Worker(partial(open_backend, hardware))


def _open_locally(
    workers: Sequence[Worker], names: list[str], limits: list[int], settings: list[Settings]
) -> tuple[WorkerGroup, DriverTransport]:
    worker_group = WorkerGroup([LocalHandle(worker) for worker in workers], names)
    # A thread that spins would keep Python's lock from the one that it waits for.
    nobody = dict.fromkeys(range(len(names)), False)
    return _open(
        worker_group, partial(one_host.driver_end, worker_group.call, nobody), limits, settings
    )


def _open(
    worker_group: WorkerGroup,
    connect: Callable[[], DriverTransport],
    limits: list[int],
    settings: list[Settings],
) -> tuple[WorkerGroup, DriverTransport]:
    with ExitStack() as undo:
        undo.callback(worker_group.close)
        transport = connect()
        undo.callback(transport.close)
        worker_group.open(transport, limits, settings)
        undo.pop_all()
    return worker_group, transport


def _limits(bindings: Sequence[DeviceBinding]) -> list[int]:
    return [binding.device.memory for binding in bindings]


def _settings(bindings: Sequence[DeviceBinding], tunes: bool) -> list[Settings]:
    def of(hardware: Hardware) -> Settings:
        is_gpu = hardware.kind == "GPU"
        simulated = is_gpu and hardware.identity == "cpu"
        return Settings.current(simulated_gpu=simulated, tunes=tunes and is_gpu)

    return [of(binding.hardware) for binding in bindings]


def _who_spins(bindings: Sequence[DeviceBinding]) -> tuple[dict[int, bool], Spins | None]:
    """A waiter may spin only on a core that no other device computes on."""
    if not switches.enabled("spin"):
        return dict.fromkeys(range(len(bindings)), False), None
    usable = len(host_cores.usable())

    @lru_cache(64)
    def spare(devices: frozenset[int]) -> int:
        busy = [bindings[device] for device in devices]
        return (
            usable
            - len({x for binding in busy for x in binding.cores})
            - sum(not x.cores for x in busy)
        )

    users = Counter(core for binding in bindings for core in binding.cores)
    has_room = spare(frozenset(range(len(bindings)))) >= 0
    workers = [
        all(users[x] == 1 for x in binding.cores) if binding.cores else has_room
        for binding in bindings
    ]
    return dict(enumerate(workers)), lambda devices: spare(devices) > 0
