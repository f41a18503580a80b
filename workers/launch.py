"""Getting workers for a Session's devices, and connecting them: Ray actors, or threads here."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import cache, partial
from typing import Any

from dataflow import switches
from dataflow.errors import UnavailableError
from workers import cluster
from workers.backends.base import Backend
from workers.backends.opening import open_backend
from workers.crew import Crew
from workers.devices import Seat
from workers.discovery import cores as host_cores
from workers.discovery import libraries
from workers.discovery.survey import Hardware
from workers.transport.base import DriverTransport
from workers.transport.shared import SharedDriverEnd
from workers.worker import Settings, Worker


def on_ray(
    seats: Sequence[Seat], address: str | None, shared: bool
) -> tuple[Crew, DriverTransport]:
    cluster.join(address)
    from workers import pool
    from workers.transport.object_store import StoreDriverEnd

    replaced = False
    while True:
        handles = pool.hire(seats)
        crew = Crew(handles, [str(seat.device.name) for seat in seats])
        try:
            if shared:
                return _open(crew, SharedDriverEnd(*_who_spins(seats)), *_terms(seats))
            store = StoreDriverEnd(crew.session, [handle.actor for handle in handles])
            return _open(crew, store, *_terms(seats))
        except UnavailableError:
            # An actor may have died while no Session was using it.
            if replaced or not crew.dead:
                raise
            replaced = True
        except OSError as error:
            if not shared:
                raise
            warnings.warn(
                f"The workers cannot share memory with this process ({error}), so tensors go "
                "through Ray's object store, which is slower.",
                stacklevel=4,
            )
            shared = False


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
    return _open(crew, SharedDriverEnd([False] * len(names), False), limits, settings)


def _open(
    crew: Crew, transport: DriverTransport, limits: list[int], settings: list[Settings]
) -> tuple[Crew, DriverTransport]:
    try:
        crew.open(transport, limits, settings)
    except BaseException:
        transport.close()
        crew.close()
        raise
    return crew, transport


def _terms(seats: Sequence[Seat]) -> tuple[list[int], list[Settings]]:
    simulated = [seat.hardware.kind == "GPU" and seat.hardware.identity == "cpu" for seat in seats]
    limits = [seat.device.memory for seat in seats]
    return limits, [Settings.current(simulated_gpu=each) for each in simulated]


def _who_spins(seats: Sequence[Seat]) -> tuple[list[bool], bool]:
    """A waiter may spin only on a core that no other device computes on."""
    if not switches.enabled("spin"):
        return [False] * len(seats), False
    users = Counter(core for seat in seats for core in seat.cores)
    spare = len(host_cores.usable()) - len(users) - sum(not seat.cores for seat in seats)
    workers = [
        all(users[x] == 1 for x in seat.cores) if seat.cores else spare >= 0 for seat in seats
    ]
    return workers, spare > 0
