"""Getting workers for a Session's devices, and connecting them: Ray actors, or threads here."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from functools import cache, lru_cache, partial
from typing import Any

from dataflow.errors import UnavailableError
from dataflow.support import switches
from placement.topology import DRIVER
from workers.backends.base import Backend
from workers.backends.opening import open_backend
from workers.cluster import connection
from workers.devices import cores as host_cores
from workers.devices import libraries
from workers.devices.selection import Seat
from workers.devices.survey import Hardware
from workers.driver import watch
from workers.driver.worker_group import Crew, warn
from workers.runtime.worker import Settings, Worker
from workers.support.patience import patience
from workers.transport import one_host
from workers.transport.base import DriverTransport
from workers.transport.shared import Spins

# An actor may have died while no Session was using it, or die as it starts.
_LAUNCHES = 3


def on_ray(
    seats: Sequence[Seat], address: str | None, shared: bool
) -> tuple[Crew, DriverTransport]:
    # A bad setting is refused before anything starts.
    patience()
    connection.join(address)
    from workers.cluster import pool, remote
    from workers.transport.object_store import StoreDriverEnd

    here, launches = remote.here(), 1
    spread = any(seat.node not in ("", here) for seat in seats)
    while True:
        handles = pool.hire(seats)
        crew = Crew(handles, [str(seat.device.name) for seat in seats])
        connect: Callable[[], DriverTransport]
        if not shared:
            connect = partial(StoreDriverEnd, crew.session, [handle.actor for handle in handles])
        elif spread:
            connect = partial(_mesh, crew, seats, here)
        else:
            connect = partial(one_host.driver_end, crew.call, *_who_spins(seats))
        try:
            opened = _open(crew, connect, *_terms(seats))
            remote.known_pids.extend(pid for pid in crew.pids if pid not in remote.known_pids)
            return opened
        except UnavailableError:
            if launches == _LAUNCHES or watch.DIED not in crew.dead.values():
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


def _mesh(crew: Crew, seats: Sequence[Seat], here: str) -> DriverTransport:
    from workers.cluster import fleet
    from workers.transport.mesh import MeshDriverEnd

    hosts = {DRIVER: here} | {device: seat.node for device, seat in enumerate(seats)}
    addresses = {device: seat.address for device, seat in enumerate(seats)}
    addresses[DRIVER] = fleet.nodes()[here]["NodeManagerAddress"]
    return MeshDriverEnd(hosts, addresses, crew.call, crew.watch.patience)


def on_threads(seats: Sequence[Seat]) -> tuple[Crew, DriverTransport]:
    libraries.expose()
    alike: Counter[Hardware] = Counter()
    workers = []
    for seat in seats:
        workers.append(_local_worker(seat.hardware, alike[seat.hardware]))
        alike[seat.hardware] += 1
    return _open_locally(workers, [str(seat.device.name) for seat in seats], *_terms(seats))


def on_backends(backends: Sequence[Backend], limit: int = 1 << 60) -> tuple[Crew, DriverTransport]:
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
) -> tuple[Crew, DriverTransport]:
    crew = Crew([LocalHandle(worker) for worker in workers], names)
    # A thread that spins would keep Python's lock from the one that it waits for.
    nobody = dict.fromkeys(range(len(names)), False)
    return _open(crew, partial(one_host.driver_end, crew.call, nobody), limits, settings)


def _open(
    crew: Crew, connect: Callable[[], DriverTransport], limits: list[int], settings: list[Settings]
) -> tuple[Crew, DriverTransport]:
    with ExitStack() as undo:
        undo.callback(crew.close)
        transport = connect()
        undo.callback(transport.close)
        crew.open(transport, limits, settings)
        undo.pop_all()
    return crew, transport


def _terms(seats: Sequence[Seat]) -> tuple[list[int], list[Settings]]:
    simulated = [seat.hardware.kind == "GPU" and seat.hardware.identity == "cpu" for seat in seats]
    limits = [seat.device.memory for seat in seats]
    return limits, [Settings.current(simulated_gpu=each) for each in simulated]


def _who_spins(seats: Sequence[Seat]) -> tuple[dict[int, bool], Spins | None]:
    """A waiter may spin only on a core that no other device computes on."""
    if not switches.enabled("spin"):
        return dict.fromkeys(range(len(seats)), False), None
    usable = len(host_cores.usable())

    @lru_cache(64)
    def spare(devices: frozenset[int]) -> int:
        busy = [seats[device] for device in devices]
        return (
            usable - len({x for seat in busy for x in seat.cores}) - sum(not x.cores for x in busy)
        )

    users = Counter(core for seat in seats for core in seat.cores)
    has_room = spare(frozenset(range(len(seats)))) >= 0
    workers = [all(users[x] == 1 for x in seat.cores) if seat.cores else has_room for seat in seats]
    return dict(enumerate(workers)), lambda devices: spare(devices) > 0
