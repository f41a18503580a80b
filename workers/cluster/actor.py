"""A Worker in a process of its own, which it sets up for its one device."""

from __future__ import annotations

import os
import time
from dataclasses import dataclass
from functools import partial
from typing import Any

from threadpoolctl import threadpool_limits

from dataflow.support import system
from workers.backends import base
from workers.devices import libraries
from workers.devices.survey import Hardware
from workers.runtime.opening import open_backend
from workers.runtime.worker import FORWARDED_VARIABLES, Settings, Worker
from workers.runtime.worker_session import portable
from workers.support.liveness import WorkerDied
from workers.transport.base import Message

# A compiler leaves some 150 MB free on the heap. A quicker call than this has not run one.
_COMPILING, _BUILD_SECONDS = ("load", "fill_variables"), 0.2


@dataclass(frozen=True)
class Raised:
    """An error as a call's result. Ray would wrap one that was raised in a class of its own."""

    error: BaseException


class ActorWorker(Worker):
    def __init__(self, hardware: Hardware, cores: tuple[int, ...]) -> None:
        super().__init__(partial(_open_backend_here, hardware))
        if hardware.library:
            libraries.select(hardware.library, os.environ)
        if cores:
            system.confine(cores)
            threadpool_limits(len(cores))
            count = str(len(cores))
            os.environ.update(POCL_MAX_PTHREAD_COUNT=count, POCL_CPU_MAX_CU_COUNT=count)
            os.environ.pop("POCL_AFFINITY", None)
            if hardware.inline_device and len(cores) == 1:
                os.environ["POCL_DEVICES"] = hardware.inline_device

    def call(self, session: int, method: str, *arguments: Any) -> Any:
        began = time.process_time()
        try:
            return super().call(session, method, *arguments)
        except BaseException as error:
            # A user's function may call sys.exit, which must not end other Sessions' worker.
            return Raised(portable(error, f"the worker of pid {os.getpid()}"))
        finally:
            is_slow = time.process_time() - began > _BUILD_SECONDS
            if method == "close" or (method in _COMPILING and is_slow):
                # Calls come on several threads, and glibc keeps what each has freed.
                system.trim_heap()

    def relay(self, session: int, message: Message, wants_report: bool) -> Message | None:
        """A message of the object-store transport. One for a closed Session is dropped."""
        transport: Any = getattr(self._worker_sessions.get(session), "transport", None)
        return transport and transport.relay(message, wants_report)

    def _start_afresh(self) -> None:
        raise WorkerDied("Its device is lost, and only a new process can open it again.")

    def _adopt(self, settings: Settings) -> None:
        for name in FORWARDED_VARIABLES:
            os.environ.pop(name, None)
        os.environ.update(settings.environment)


def _open_backend_here(hardware: Hardware, settings: Settings) -> base.Backend:
    base.owns_process = True
    return open_backend(hardware, settings)
