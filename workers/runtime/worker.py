"""The owner of one device. It lives in a Ray actor, or in the driver's own process."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from dataflow.errors import UnavailableError
from workers.backends.base import Backend, DeviceLostError
from workers.runtime.worker_session import WorkerSession
from workers.transport.base import Ticket

FORWARDED_VARIABLES = (
    "DATAFLOW_SCHEDULE",
    "DATAFLOW_DISABLE",
    "DATAFLOW_DEBUG",
    "DATAFLOW_PATIENCE",
)


@dataclass(frozen=True)
class Settings:
    """What a Session decides about a backend. Sessions that agree share one."""

    simulated_gpu: bool = False
    environment: tuple[tuple[str, str], ...] = ()
    tunes: bool = False

    @classmethod
    def current(cls, *, simulated_gpu: bool, tunes: bool = False) -> Settings:
        names = [name for name in FORWARDED_VARIABLES if name in os.environ]
        return cls(simulated_gpu, tuple((name, os.environ[name]) for name in names), tunes)


class Worker:
    def __init__(self, make_backend: Callable[[Settings], Backend]) -> None:
        self._make_backend = make_backend
        self._backends: dict[Settings, Backend] = {}
        self._worker_sessions: dict[int, WorkerSession] = {}
        # Held to use a backend, and never while waiting for another worker.
        self._device_lock = threading.Lock()

    def call(self, session: int, method: str, *arguments: Any) -> Any:
        """`load_driver`, `open`, `close`, or a method of the Session's WorkerSession."""
        if method == "load_driver":
            return self._load_driver(*arguments)
        if method == "open":
            return self._open(session, *arguments)
        if method == "close":
            closing = self._worker_sessions.pop(session, None)
            return (closing is None or closing.close(*arguments)) and not self._has_lost_device()
        if (worker_session := self._worker_sessions.get(session)) is None:
            raise UnavailableError("The Session is closed.")
        if method != "call_function":
            worker_session.require_device()
        return getattr(worker_session, method)(*arguments)

    def _open(self, session: int, name: str, limit: int, settings: Settings, ticket: Ticket) -> int:
        if self._has_lost_device():
            self._start_afresh()
        self._load_driver(settings)
        self._worker_sessions[session] = WorkerSession(
            name,
            self._backends[settings],
            limit,
            ticket.connect(),
            self._device_lock,
            partial(self._adopt, settings),
        )
        return os.getpid()

    def _load_driver(self, settings: Settings) -> None:
        """Another Session's run may hold the lock, so it is taken only if there is work to do."""
        if settings not in self._backends:
            with self._device_lock:
                if settings not in self._backends:
                    self._adopt(settings)
                    self._backends[settings] = self._make_backend(settings)

    def _has_lost_device(self) -> bool:
        try:
            for backend in list(self._backends.values()):
                backend.require_device()
        except DeviceLostError:
            return True
        return False

    def _start_afresh(self) -> None:
        """The driver's process cannot be replaced. A thread that has hung keeps the old lock."""
        self._backends, self._device_lock = {}, threading.Lock()

    def _adopt(self, settings: Settings) -> None:
        """In the driver's process, the environment is the user's to set."""
